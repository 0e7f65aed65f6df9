import asyncio

import pytest

from adktrace import LlmAgent, ModelTimeoutError, RetryPolicy, Runner
from adktrace.testing import ScriptedModel, say


async def run_turn(*, delay, model_timeout):
    model = ScriptedModel([say("Done.", delay=delay)])
    async with Runner(LlmAgent("agent", model, model_timeout=model_timeout, retry=RetryPolicy(attempts=1))) as runner:
        return (await runner.run("Hello.")).text


async def test_concurrent_calls_each_have_their_own_timeout():
    results = await asyncio.gather(
        run_turn(delay=0.3, model_timeout=60),
        run_turn(delay=60, model_timeout=0.05),
        run_turn(delay=0.3, model_timeout=60),
        run_turn(delay=60, model_timeout=0.1),
        return_exceptions=True,
    )

    assert results[::2] == ["Done.", "Done."]
    assert [type(result) for result in results[1::2]] == [ModelTimeoutError, ModelTimeoutError]


async def test_call_times_out_after_the_deadline_of_a_completed_call_has_passed():
    assert await run_turn(delay=0, model_timeout=0.01) == "Done."
    await asyncio.sleep(0.05)

    with pytest.raises(ModelTimeoutError):
        await run_turn(delay=60, model_timeout=0.05)


def test_call_times_out_on_a_second_event_loop_while_the_first_is_open():
    with asyncio.Runner() as first, asyncio.Runner() as second:
        assert first.run(run_turn(delay=0, model_timeout=0.01)) == "Done."

        with pytest.raises(ModelTimeoutError):
            second.run(run_turn(delay=60, model_timeout=0.05))
