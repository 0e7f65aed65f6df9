import asyncio
import gc
import weakref
from contextvars import ContextVar

import pytest

from adktrace import (
    Content,
    FunctionCall,
    GenerationConfig,
    LlmAgent,
    ModelError,
    ModelResponse,
    ModelTimeoutError,
    Part,
    RetryPolicy,
    Usage,
)
from adktrace.testing import ScriptedModel, call, fail, say
from tests.runtime.helpers import RecordingRunner, assert_calls_have_responses, create_agent

NO_DELAY_RETRY = RetryPolicy(initial_delay=0)


def fail_retryably(**options):
    return fail(ModelError("busy", retryable=True, **options))


class StubModel:
    name, provider = "m", "test"

    def __init__(self, *responses):
        self.responses, self.requests = list(responses), []

    async def generate(self, request, on_text=None):
        self.requests.append(request)
        response = self.responses.pop(0)
        return await response(on_text) if callable(response) else ModelResponse(Content("model", response))


async def test_each_attempt_is_a_step_and_the_fallback_model_runs_last():
    fallback_model = ScriptedModel([fail_retryably(), say("recovered", input_tokens=1)], name="fallback")
    runner = RecordingRunner(
        create_agent(
            "a", fail_retryably(usage=Usage(5)), repeat=True, retry=NO_DELAY_RETRY, fallback_model=fallback_model
        )
    )
    turn = await runner.run_turn()
    assert (turn.text, turn.usage) == ("recovered", Usage(16))
    runner.assert_tree("""
        invocation a
          agent a
            model m [error]
            model m [error]
            model m [error]
            model fallback [error]
            model fallback
    """)
    details = [step.detail for step in runner.monitor.of_kind("model")]
    assert [(detail.attempt, detail.fallback) for detail in details] == [(n, n > 3) for n in range(1, 6)]


async def test_non_retryable_error_is_not_retried():
    runner = RecordingRunner(create_agent("a", fail(ModelError("bad key")), say("never")))
    with pytest.raises(ModelError, match="bad key"):
        await runner.run_turn()
    assert runner.get_outcomes("model") == ["error"]


def test_retry_delay_doubles_and_honours_retry_after():
    policy = RetryPolicy(attempts=9, initial_delay=1, max_delay=10)
    for attempt, max_delay in enumerate([1, 2, 4, 8, 10], 1):
        assert max_delay * 0.75 <= policy.delay_after(attempt, fail_retryably().error) <= max_delay
    assert policy.delay_after(1, fail_retryably(retry_after=7).error) == 7
    assert policy.delay_after(1, fail_retryably(retry_after=11).error) is None


async def test_retry_waits_for_retry_after_and_is_cancellable():
    runner = RecordingRunner(create_agent("a", fail_retryably(retry_after=50), say("early"), retry=NO_DELAY_RETRY))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(runner.run_turn(), 0.1)
    assert (runner.get_outcomes("model"), runner.get_outcomes("agent")) == (["error"], ["cancelled"])


async def test_unresponsive_model_raises_model_timeout_error():
    runner = RecordingRunner(
        create_agent("a", say("late", delay=60), repeat=True, model_timeout=0.01, retry=NO_DELAY_RETRY)
    )
    with pytest.raises(ModelTimeoutError, match="model_timeout"):
        await runner.run_turn()
    assert runner.get_outcomes("model") == ["error"] * 3


async def test_stalled_stream_is_retried_and_emits_a_restart_event():
    async def stall_stream(on_text):
        await on_text("Hel")
        await asyncio.sleep(60)

    runner = RecordingRunner(
        LlmAgent("a", StubModel(stall_stream, [Part("Hello")]), retry=NO_DELAY_RETRY, model_timeout=0.02)
    )
    async with runner.stream("hi") as events:
        received = [(event.text, event.restarts) async for event in events]
    assert (received, events.result.text) == ([("Hel", False), ("", True), ("Hello", False)], "Hello")


async def test_backpressure_does_not_count_towards_model_timeout():
    runner = RecordingRunner(create_agent("a", say("word " * 300), model_timeout=0.01))
    async with runner.stream("hi") as events:
        await asyncio.sleep(0.1)
        assert len([event async for event in events]) == 301


@pytest.mark.parametrize(
    ("response", "text"),
    [(say("Once upon", finish_reason="length"), "Once upon"), (call("x", finish_reason="content_filter"), "")],
)
async def test_truncated_or_filtered_response_sets_finish_reason_and_runs_no_tool(response, text):
    runner = RecordingRunner(create_agent("a", response))
    turn = await runner.run_turn()
    assert (turn.text, turn.finish_reason, runner.get_outcomes("tool")) == (text, response.finish_reason, [])


async def test_request_includes_provider_data_config_and_generated_call_ids():
    thought = Part("hm", thought=True, provider_data={"signature": "abc"})
    call_without_id = Part(function_call=FunctionCall("x"), provider_data={"signature": "def"})
    model, config = (
        StubModel([thought, call_without_id, call_without_id], [Part("a")], [Part("b")]),
        GenerationConfig(temperature=0),
    )
    runner = RecordingRunner(LlmAgent("a", model, generation_config=config))
    await runner.run_turn()
    await runner.run_turn()
    request = model.requests[-1]
    assert [part.provider_data["signature"] for part in request.contents[1].parts] == ["abc", "def", "def"]
    assert len({function_call.id for function_call in request.contents[1].function_calls} - {""}) == 2
    assert request.config == config
    assert_calls_have_responses(request.contents)


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelled_timeout_timer_does_not_retain_context_variables(streamed):
    variable, runner = ContextVar("value"), RecordingRunner(create_agent("a", say("two words")))

    async def run_turn_with_variable():
        variable.set(value := asyncio.Event())
        if streamed:
            async with runner.stream("hi") as events:
                assert [event async for event in events]
        else:
            await runner.run_turn()
        return weakref.ref(value)

    # The loop discards cancelled timers at the head of its heap. An earlier timer occupies that position.
    earlier_timer = asyncio.get_running_loop().call_later(60, int)
    value_ref = await asyncio.create_task(run_turn_with_variable())
    await asyncio.sleep(0)
    gc.collect()
    assert value_ref() is None
    earlier_timer.cancel()


async def test_model_that_returns_str_raises_type_error():
    class StrReturningModel:
        name = provider = "plain"

        async def generate(self, request, on_text=None):
            return "Hello"

    with pytest.raises(TypeError, match=r"plain must return a ModelResponse, got str"):
        await RecordingRunner(LlmAgent("a", StrReturningModel())).run_turn()
