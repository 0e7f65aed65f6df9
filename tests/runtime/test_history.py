import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace import Compaction, Content, ModelResponse, Part, Usage
from adktrace.testing import ScriptedModel, call, fail, say
from tests.runtime.helpers import (
    RecordingRunner,
    assert_calls_have_responses,
    create_agent,
    create_tool_agent,
    get_request_texts,
)


async def send_ping():
    return "pong"


@pytest.mark.parametrize(("window", "expected"), [(0, ["3"]), (1, ["2", "", "", "done", "3"])])
async def test_history_window_retains_complete_turns(window, expected):
    agent = create_tool_agent(send_ping, history_window=window)
    runner = RecordingRunner(agent)
    for message in "123":
        await runner.run_turn(message)
    assert get_request_texts(agent, -2) == expected


async def test_summary_replaces_older_messages_in_later_turns():
    summarizer = ScriptedModel([say("SUMMARY", input_tokens=7)], name="summarizer")
    agent = create_agent(
        "a", say("ok"), repeat=True, compaction=Compaction(max_messages=4, keep_messages=1, model=summarizer)
    )
    runner = RecordingRunner(agent)
    await runner.run_turn("1")
    await runner.run_turn("2")
    runner.monitor.__init__()
    turn = await runner.run_turn("3")
    assert ([event.text for event in turn.events], turn.usage) == (["ok"], Usage(7))
    runner.assert_tree("""
        invocation a
          agent a
            model summarizer
            model m
    """)
    await runner.run_turn("4")
    summary, *rest = get_request_texts(agent)
    assert (summary.endswith("SUMMARY"), rest) == (True, ["3", "ok", "4"])


async def test_exceeding_max_input_tokens_triggers_compaction():
    compaction = Compaction(keep_messages=1, max_input_tokens=100)
    agent = create_agent("a", say("big", input_tokens=101), say("SUMMARY"), say("small"), compaction=compaction)
    runner = RecordingRunner(agent)
    await runner.run_turn()
    assert ((await runner.run_turn()).text, len(get_request_texts(agent))) == ("small", 2)


@pytest.mark.parametrize("summary_response", [fail(RuntimeError()), say(" "), say("half", finish_reason="length")])
async def test_failed_compaction_retains_all_messages(summary_response):
    compaction = Compaction(max_messages=2, keep_messages=1, model=ScriptedModel([summary_response]))
    agent = create_agent("a", say("ok"), repeat=True, compaction=compaction)
    runner = RecordingRunner(agent)
    await runner.run_turn("1")
    await runner.run_turn("2")
    assert get_request_texts(agent) == ["1", "ok", "2"]


class EchoModel:
    """A model that returns the full transcript as its summary, so only the runtime can drop a message."""

    name = provider = "echo"

    async def generate(self, request, on_text=None):
        return ModelResponse(Content("model", [Part(request.contents[0].text)]))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.integers(1, 4), st.integers(1, 4))
def test_compaction_retains_each_message_once_and_pairs_calls_with_responses(
    calls_by_turn, keep_messages, extra_messages
):
    async def echo_marker(marker: str):
        return marker.upper()

    script, markers = [], []
    for turn, count in enumerate(calls_by_turn):
        script += [*(call("echo_marker", {"marker": f"<c{turn}.{n}>"}) for n in range(count)), say(f"<a{turn}>")]
        markers += [f"<u{turn}>", *(f"<{c}{turn}.{n}>" for n in range(count) for c in "cC"), f"<a{turn}>"]
    agent = create_agent(
        "a",
        *script,
        tools=[echo_marker],
        compaction=Compaction(keep_messages + extra_messages, keep_messages, model=EchoModel()),
    )

    async def run_turns():
        runner = RecordingRunner(agent)
        for turn in range(len(calls_by_turn)):
            await runner.run_turn(f"<u{turn}>")

    asyncio.run(run_turns())
    for request in agent.model.requests:
        assert_calls_have_responses(request.contents)
        assert len(request.contents) <= keep_messages + extra_messages + 1
    last_request = repr(agent.model.requests[-1].contents)
    assert [last_request.count(marker) for marker in markers[:-1]] == [1] * (len(markers) - 1)


async def test_before_model_callback_also_filters_the_compaction_request():
    def redact_request(ctx, request):
        request.contents = [content for content in request.contents if "secret" not in content.text]
        return "Blocked." if any("stop" in content.text for content in request.contents) else None

    summarizer = ScriptedModel([say("SUMMARY")], repeat=True)
    compaction = Compaction(max_messages=2, keep_messages=1, model=summarizer)
    runner = RecordingRunner(
        create_agent("a", say("ok"), repeat=True, compaction=compaction, before_model_callback=redact_request)
    )
    for message in ("a secret", "stop", "more"):
        await runner.run_turn(message)
    assert [request.contents[0].text for request in summarizer.requests] == ["[assistant] said: ok\n"]
    assert sum(bool(event.summarizes_through) for event in (await runner.load_session()).events) == 1


async def test_compaction_accepts_callback_messages_with_any_role():
    def prepend_system_message(ctx, request):
        request.contents = [Content("system", [Part("Be brief.")]), *request.contents]

    summarizer = ScriptedModel([say("SUMMARY")])
    compaction = Compaction(max_messages=2, keep_messages=1, model=summarizer)
    runner = RecordingRunner(
        create_agent("a", say("ok"), repeat=True, compaction=compaction, before_model_callback=prepend_system_message)
    )
    for message in "12":
        await runner.run_turn(message)
    assert summarizer.requests[0].contents[0].text == "[system] said: Be brief.\n[user] said: 1\n[assistant] said: ok\n"
