import json
import random
from base64 import b64encode, encodebytes

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from pydantic import BaseModel

from adktrace import (
    Blob,
    Content,
    FunctionCall,
    Part,
    ReadonlyContext,
    Runner,
    Step,
    TaskSpec,
    ToolContext,
    ToolDetail,
    TracingMonitor,
    WebAccess,
)
from adktrace.redaction.binary import remove_binary
from adktrace.redaction.sanitize import remove_url_queries
from adktrace.testing import call, calls, say
from adktrace.tracing.content import MAX_ATTRIBUTE_LENGTH, build_content_attributes
from adktrace.tracing.export.encoding import write_attributes
from tests.tracing.receiver import find_span, format_tree, get_attributes
from tests.tracing.turns import ONE_TOOL_TREE, create_agent, create_runner, do_work, run_and_flush

PRIVATE = "my-diagnosis"
KEY = "sk-" + "Zq7x" * 9
EDGE_CASE_STRINGS = ["a\0b", "a\ud800b", "é" * 5_000_000]


def get_exported_bytes(receiver):
    return b"".join(request.SerializeToString() for request in receiver.requests)


async def test_content_is_not_exported_by_default(monitor_factory, receiver):
    class Order(BaseModel):
        quantity: int

    async def save_note(text: str, ctx: ToolContext) -> dict:
        ctx.state["note"] = text
        url = f"https://example.test/find?q={text}#{text}"
        await ctx.request_permission(WebAccess(url), f"Fetch {url}")
        await ctx.save_artifact("note.txt", Part(text=text))
        await runner.tasks.wait(await ctx.spawn_task(TaskSpec("index", text, {"text": text})))
        return {"error": {"about": text}}

    def validate_order(text: str):
        try:
            Order(quantity=text)
        except ValueError as error:
            raise RuntimeError(f"Bad order: {error}") from error

    def fetch_page(text: str):
        raise OSError(f"404 for 'https://example.test:8/a?q={text}', retried with url: /b?q={text}")

    def count_items(number: int):
        return number

    names = ["save_note", "validate_order", "fetch_page", "unknown_tool"]
    requested = [
        *((name, {"text": PRIVATE}) for name in names),
        ("count_items", {"number": PRIVATE}),
        ("count_items", PRIVATE),
    ]
    agent = create_agent(
        [calls(requested), say(PRIVATE)],
        instruction=PRIVATE,
        tools=[save_note, validate_order, fetch_page, count_items],
    )
    monitor = monitor_factory()
    runner = Runner(agent, monitors=[monitor], task_kinds={"index": lambda params, ctx: params})
    spans = await run_and_flush(runner, monitor, receiver, PRIVATE, state={"seed": PRIVATE})
    assert format_tree(spans).count("[error]") == 5
    assert find_span(spans, "execute_tool fetch_page").status.message.endswith(
        "example.test:8/a', retried with url: /b"
    )
    assert PRIVATE.encode() not in get_exported_bytes(receiver)


@pytest.mark.parametrize("capture_content", [False, True])
async def test_credentials_and_binary_data_are_never_exported(monitor_factory, receiver, capture_content):
    async def do_work(password: str, ctx: ToolContext):
        ctx.state["user:api_key"] = password
        await ctx.request_permission(WebAccess(f"https://ada:{password}@example.test/"), f"Use {KEY}")
        await ctx.save_artifact(KEY, Part(text="x"))
        raise ValueError(f"{'.' * 480} {KEY} was refused")

    monitor = monitor_factory(capture_content=capture_content)
    message = Content("user", [Part(text=f"Use {KEY}"), Part(inline_data=Blob(b"PIXELS", "image/png"))])
    runner = create_runner(do_work, monitor, args={"password": "hunter2"})
    assert len(await run_and_flush(runner, monitor, receiver, message, user_id=KEY)) == 7
    assert [
        text for text in (b"Zq7x", b"hunter2", b"PIXELS", b"UElYRUxT") if text in get_exported_bytes(receiver)
    ] == []


@pytest.mark.parametrize("variable", ["CAPTURE_CONTENT", "CAPTURE_MESSAGE_CONTENT"])
async def test_standard_variable_enables_content_capture(receiver, monkeypatch, variable):
    async def add_item(item: str, ctx: ToolContext) -> dict:
        ctx.state["cart"] = [item]
        return {"size": 1}

    monkeypatch.setenv(f"OTEL_INSTRUMENTATION_GENAI_{variable}", "True")
    monitor = TracingMonitor(receiver.endpoint)
    agent = create_agent([call("add_item", {"item": "tea"}), say("Added.")], instruction="Sell.", tools=[add_item])
    spans = await run_and_flush(Runner(agent, monitors=[monitor]), monitor, receiver, "Tea", state={"cart": []})
    tool, model, root = (get_attributes(spans[index]) for index in (1, 2, 4))
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"item": "tea"}
    assert json.loads(tool["gen_ai.tool.call.result"]) == {"size": 1}
    assert json.loads(tool["adktrace.state.changes"]) == {"cart": {"before": [], "after": ["tea"]}}
    assert json.loads(model["gen_ai.system_instructions"]) == [{"type": "text", "content": "Sell."}]
    tool_call_part = {"type": "tool_call", "id": "call_1_0", "name": "add_item", "arguments": {"item": "tea"}}
    assert json.loads(model["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Tea"}]},
        {"role": "assistant", "parts": [tool_call_part]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "call_1_0", "response": {"size": 1}}]},
    ]
    reply = [{"role": "assistant", "parts": [{"type": "text", "content": "Added."}], "finish_reason": "stop"}]
    assert json.loads(model["gen_ai.output.messages"]) == json.loads(root["gen_ai.output.messages"]) == reply

    monitor = TracingMonitor(receiver.endpoint, capture_content=False)
    spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert "gen_ai.input.messages" not in get_attributes(spans[-1])


@pytest.mark.parametrize("text", EDGE_CASE_STRINGS, ids=["NUL", "surrogate", "10 MB"])
async def test_edge_case_values_do_not_drop_spans(monitor_factory, receiver, caplog, text):
    async def do_work(value: str, ctx: ToolContext):
        ctx.state[text[:500]] = {text: [text, 2**70]}
        raise ValueError(text)

    monitor = monitor_factory(capture_content=True)
    script = [call("do_work", {"value": text}, input_tokens=2**70, output_tokens=float("nan")), say(text)]
    runner = Runner(create_agent(script, tools=[do_work]), text[:500], monitors=[monitor])
    spans = await run_and_flush(runner, monitor, receiver, text, user_id=text[:500], session_id=text[:500])
    assert format_tree(spans) == ONE_TOOL_TREE.replace("do_work", "do_work [error]")
    assert len(get_exported_bytes(receiver)) < 2**20
    assert caplog.records == []


async def test_oversized_tool_attributes_do_not_drop_span(receiver):
    async def do_work():
        span = trace.get_current_span()
        span.set_attributes({"nan": float("nan"), "bytes": b"\xff", "object": object(), "lone": "\ud800"})
        span.set_attributes({f"big{number}": "x" * 10**7 for number in range(5)})
        span.add_event("big", {f"big{number}": "x" * 10**7 for number in range(5)})
        span.record_exception(ValueError(KEY))

    monitor = TracingMonitor(receiver.endpoint)
    spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert format_tree(spans) == ONE_TOOL_TREE
    tool = find_span(spans, "execute_tool do_work")
    assert (get_attributes(tool)["bytes"], tool.dropped_attributes_count) == ("<bytes>", 3)
    assert get_attributes(tool.events[1])["exception.message"] == "[REDACTED]"


async def test_long_history_retains_newest_messages(receiver):
    monitor = TracingMonitor(receiver.endpoint, capture_content=True)
    runner = Runner(create_agent([say("Yes.")]), monitors=[monitor])
    for number in range(20):
        spans = await run_and_flush(runner, monitor, receiver, f"{number} " + "word " * 2000, session_id="long")
    messages = json.loads(get_attributes(spans[-3])["gen_ai.input.messages"])
    assert f"{39 - len(messages) + 1} earlier messages" in messages[0]["parts"][0]["content"]
    assert messages[-1]["parts"][0]["content"].startswith("19 word")


ANY_TEXT = st.text(st.characters(exclude_categories=()))


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | ANY_TEXT,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANY_TEXT, inner, max_size=3),
        max_leaves=5,
    ),
    st.sampled_from([1, 1, 1, 5000]),
)
def test_content_is_always_bounded_json(value, repeat_count):
    step = Step(
        1,
        None,
        "tool",
        "do_work",
        ToolDetail(FunctionCall("do_work"), result={"value": [value] * repeat_count}),
        0,
        "ok",
    )
    text = build_content_attributes(ReadonlyContext(), step)["gen_ai.tool.call.result"]
    assert json.loads(text.encode()).keys() == {"value"}
    assert len(text) < 8 * MAX_ATTRIBUTE_LENGTH


@pytest.mark.parametrize("fragment", ["/", "a:/", " /a", "=/", ":/", "(/", "a?", "("])
def test_query_removal_terminates_on_repetitive_text(fragment):
    assert remove_url_queries("Why? " + fragment * 1_000_000 + " http://a/?b").endswith(" http://a/")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("GET https://a.test:8/b?name=ada failed", "GET https://a.test:8/b failed"),
        ("url='/search?q=ada#top', next", "url='/search', next"),
        ("with url: /v1/a=b?q=ada (Caused by", "with url: /v1/a=b (Caused by"),
        ("Why?http://a/#ada", "Why?http://a/"),
        ("Is it and/or?Yes, issue #4", "Is it and/or?Yes, issue #4"),
    ],
)
def test_query_removal_applies_only_to_urls(text, expected):
    assert remove_url_queries(text) == expected


async def test_binary_tool_results_are_replaced(monitor_factory, receiver):
    random_bytes = random.Random(1).randbytes(30_000)

    async def do_work():
        texts = [
            f"See data:image/png;base64,{b64encode(random_bytes[:30]).decode()} here",
            encodebytes(random_bytes).decode(),
        ]
        return {"files": [random_bytes, random_bytes[:300], random_bytes[:20], b"\x89PNG\r\n\x1a\n1"], "texts": texts}

    monitor = monitor_factory(capture_content=True)
    spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    result = json.loads(get_attributes(find_span(spans, "execute_tool do_work"))["gen_ai.tool.call.result"])
    assert result["files"] == ["<binary>…", "<binary>", "<binary>", "<binary>"]
    assert result["texts"][0] == "See data:image/png;base64,<binary> here"
    assert result["texts"][1].rstrip("…") == "<binary>"


@pytest.mark.parametrize("text", ["call_Zq7xZq7xZq7xZq7xZq7x", "0f" * 200, "-" * 300, "a/b_c" * 80, "b'plain' \\x"])
def test_ids_hashes_and_paths_are_not_classified_as_binary(text):
    assert remove_binary(text) == text


async def test_masked_ids_remain_distinct(monitor_factory, receiver):
    monitor = monitor_factory()
    runner = create_runner(do_work, monitor)
    for user in (KEY + "1", KEY + "2", KEY + "1", "x" * 2000 + "1", "x" * 2000 + "2"):
        spans = await run_and_flush(runner, monitor, receiver, user_id=user, session_id=user)
    for name in ("user.id", "gen_ai.conversation.id"):
        assert len({get_attributes(span)[name] for span in spans}) == 4
    assert b"Zq7x" not in get_exported_bytes(receiver)


async def test_integer_over_64_bits_retains_its_digits(monitor_factory, receiver):
    number = 92001901755477000123

    def track_parcel(parcel: int) -> dict:
        return {"parcel": parcel}

    monitor = monitor_factory(capture_content=True)
    spans = await run_and_flush(create_runner(track_parcel, monitor, args={"parcel": number}), monitor, receiver)
    attributes = get_attributes(find_span(spans, "execute_tool track_parcel"))
    assert attributes["gen_ai.tool.call.arguments"] == attributes["gen_ai.tool.call.result"] == f'{{"parcel":{number}}}'


def test_custom_attribute_over_64_bits_is_exported_as_its_digits():
    span = Span()
    write_attributes(span.attributes, {"parcel": 2**64})
    assert get_attributes(span) == {"parcel": "18446744073709551616"}
