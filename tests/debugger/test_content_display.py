"""Browser tests of transcripts, text direction, stack traces, tool results, deleted artifacts and paused updates."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from adktrace import InMemorySessionService, LlmAgent, Runner, TracingMonitor
from adktrace.semconv import attributes as names
from adktrace.semconv.live_report import LiveStep
from adktrace.testing import ScriptedModel, calls, say
from tests.debugger.helpers import get_past_time_ns, send_live_report, send_turns
from tests.support.spans import TurnSpans

HEBREW_WORDS = ("ההזמנה", "הגיעה")
GET_LEFT_EDGES = """(element, words) => words.map((word) => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (!walker.nextNode().data.includes(word));
  const range = new Range(), offset = walker.currentNode.data.indexOf(word);
  range.setStart(walker.currentNode, offset);
  range.setEnd(walker.currentNode, offset + word.length);
  return range.getBoundingClientRect().left;
})"""


def run_turn(sidecar, script, message, tools=(), is_traced=True, session_service=None, **ids):
    """Run one turn on another thread, because Playwright occupies this thread's event loop."""
    monitor = TracingMonitor(sidecar.endpoint, capture_content=True, live=False)
    agent = LlmAgent(name="clerk", model=ScriptedModel(script), tools=list(tools))
    runner = Runner(agent, session_service=session_service, monitors=[monitor] if is_traced else [])
    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(runner.run_sync, message, **ids).result()
    monitor.flush()
    return result


def test_transcript_marks_the_turns_that_are_not_stored(page, sidecar):
    options = {"session_service": InMemorySessionService(), "user_id": "traveller", "session_id": "gaps"}
    for number in range(1, 7):
        run_turn(sidecar, [say(f"Reply {number}")], f"Message {number}", is_traced=number in (2, 5, 6), **options)
    page.goto(f"{sidecar.url}/session?session=gaps")
    expect(page.locator(".metadata")).to_contain_text("3 of at least 6")
    expect(page.locator(".ordinal")).to_have_text(["2", "5", "6"])
    expect(page.locator(".missing-turns")).to_contain_text(["Turn 1 is", "Turns 3\N{EN DASH}4 are"])
    expected = [f"{kind} {number}" for number in (2, 5, 6) for kind in ("Message", "Reply")]
    expect(page.locator(".message p")).to_have_text(expected)
    session = sidecar.get("/api/session", session="gaps", after=1, limit=1)
    [entry] = session["turns"]
    assert (session["missing_turns"], entry["number"], entry["missing_before"]) == (3, 5, 2)


def test_transcript_without_a_root_message_uses_the_model_calls(sidecar, rng):
    turn = TurnSpans(rng)
    history = [
        {"role": role, "content": text} for role, text in [("user", "Old"), ("assistant", "Ok"), ("user", "New")]
    ]
    for start, reply in enumerate(["Checking", "Done"]):
        messages = {names.INPUT_MESSAGES: json.dumps(history), names.OUTPUT_MESSAGES: json.dumps([reply])}
        turn.add_model_call(attributes=messages, start=start)
    send_turns(sidecar, turn)
    [entry] = sidecar.get("/api/session", session=turn.session)["turns"]
    assert entry["messages"] == [{"role": "user", "text": "New"}, {"role": "assistant", "text": "Done"}]


def parse_order(text: str) -> dict:
    """Parse an order."""
    return json.loads(text)


def count_stock() -> int:
    """Count the stock."""
    return 3


def test_stack_opens_at_the_application_frame_and_results_name_their_tools(page, sidecar):
    script = [calls([("parse_order", {"text": "?"}), ("count_stock", {})]), say("Sorry.")]
    result = run_turn(sidecar, script, "Hi", [parse_order, count_stock])
    page.goto(f"{sidecar.url}/turns/{result.turn_id}")
    expect(page.locator(".raising-frame")).to_contain_text("in parse_order")
    expect(page.locator(".raising-frame")).to_be_in_viewport()
    visible_stack = page.locator(".stack").inner_text()
    assert ("/runtime/" in visible_stack, "decoder.py" in visible_stack) == (False, False)
    page.locator(".stack summary").last.click()
    assert "decoder.py" in page.locator(".stack").inner_text()
    page.get_by_role("treeitem", name="chat").last.click()
    expected = ["tool · result of parse_order", "tool · result of count_stock"]
    expect(page.locator(".message.tool .message-role")).to_have_text(expected)


@pytest.mark.parametrize(
    ("template", "left_to_right"),
    [
        ("A-1007 {0} {1}", ["{1}", "{0}", "A-1007"]),
        ("{0} 1007-B {1}", ["{1}", "1007", "-B", "{0}"]),
        ("We got this note {0} A-1007 {1} today", ["note", "{1}", "A-1007", "{0}", "today"]),
    ],
)
def test_right_to_left_text_is_in_reading_order(page, sidecar, rng, template, left_to_right):
    text, turn = template.format(*HEBREW_WORDS), TurnSpans(rng)
    parts = [
        {"type": "text", "content": f"Hello\n{text}"},
        {"type": "tool_call", "name": "a", "arguments": {"q": text}},
    ]
    turn.add_model_call(attributes={names.INPUT_MESSAGES: json.dumps([{"role": "assistant", "parts": parts}])})
    send_turns(sidecar, turn)
    page.set_viewport_size({"width": 1000, "height": 900})
    page.goto(f"{sidecar.url}/turns/{turn.turn_id}")
    for element in (page.locator(".message p"), page.locator(".message pre")):
        assert text in element.text_content()
        edges = element.evaluate(GET_LEFT_EDGES, [word.format(*HEBREW_WORDS) for word in left_to_right])
        assert edges == sorted(edges)


def test_deleted_artifact_is_marked_until_it_is_saved_again(page, sidecar, rng):
    turn = TurnSpans(rng, user="deleter", start_ns=get_past_time_ns(5))
    for start, (operation, version, name) in enumerate(
        [("save", 0, "a"), ("delete", None, "a"), ("save", 0, "a"), ("save", 0, "b"), ("delete", None, "b")]
    ):
        turn.add_artifact(operation, version, name, start=start, end=start + 1)
    send_turns(sidecar, turn)
    page.goto(f"{sidecar.url}/artifacts?user=deleter")
    expect(page.locator("tbody td:first-child")).to_have_text(["b deleted", "a"])
    page.get_by_role("link", name="b", exact=True).click()
    expect(page.locator(".heading .badge")).to_have_text("deleted")


def test_selected_text_pauses_updates_with_a_notice(page, sidecar):
    send_live_report(sidecar, "selecting", 1, LiveStep("tool", "first_tool", "running", 2, location="b.py:1 in g"))
    page.goto(f"{sidecar.url}/live")
    page.get_by_text("b.py:1 in g").select_text()
    expect(page.get_by_role("status")).to_have_text("Updates are paused while text is selected.")
    send_live_report(sidecar, "selecting", 2)
    with page.expect_response("**/live"):
        pass
    assert page.evaluate("getSelection().toString()") == "b.py:1 in g"
    page.get_by_role("heading", level=1).click()
    expect(page.get_by_role("status")).to_have_count(0)
    expect(page.get_by_text("first_tool")).to_have_count(0)
