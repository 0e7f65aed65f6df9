import asyncio
import random
from collections import Counter

import pytest

from adktrace import BaseAgent, ToolContext
from adktrace.runtime.streaming import MAX_UNREAD_EVENTS
from adktrace.testing import call, calls, fail, say
from tests.runtime.helpers import BlockingTool, RecordingRunner, create_agent


async def test_streamed_text_is_not_duplicated_in_the_result_or_history():
    runner = RecordingRunner(create_agent("a", say("one two three")))
    async with runner.stream("hi", user_id="u", session_id="s") as events:
        received = [(event.text, event.partial) async for event in events]
    assert received == [("one ", True), ("two ", True), ("three", True), ("one two three", False)]
    assert events.result.text == "one two three"
    assert [event.text for event in (await runner.load_session()).events] == ["hi", "one two three"]
    assert runner.monitor.of_kind("model")[0].detail.streamed


async def test_closing_a_stream_cancels_the_turn_and_unlocks_the_session():
    runner = RecordingRunner(create_agent("a", say("one two three"), say("again")))
    async with runner.stream("hi", user_id="u", session_id="s") as events:
        await anext(events)
    runner.assert_tree("""
        invocation a [cancelled]
          agent a [cancelled]
            model m [cancelled]
    """)
    assert (await runner.run_turn()).text == "again"


async def test_closing_a_stream_cancels_a_running_tool():
    blocking_tool = BlockingTool()
    async with RecordingRunner(create_agent("a", call("wait_for_release"), tools=[blocking_tool])).stream("hi"):
        await blocking_tool.started.wait()
    assert blocking_tool.cancelled


async def test_turn_exception_propagates_even_if_no_event_is_read():
    runner = RecordingRunner(create_agent("a", fail(RuntimeError("down")), repeat=True))
    async with runner.stream("hi") as events:
        with pytest.raises(RuntimeError, match="down"):
            await anext(events)
    with pytest.raises(RuntimeError, match="down"):
        async with runner.stream("hi"):
            await asyncio.sleep(0)


async def test_slow_consumer_applies_backpressure():
    class EmittingAgent(BaseAgent):
        emit_count = 0

        async def run(self, ctx):
            for self.emit_count in range(1, 1001):
                await ctx.emit("x", partial=True)

    agent = EmittingAgent("a")
    async with RecordingRunner(agent).stream("hi") as events:
        for _ in range(2000):
            await asyncio.sleep(0)
        assert agent.emit_count == MAX_UNREAD_EVENTS + 1
        assert len([event async for event in events]) == 1000


async def test_step_trees_stay_consistent_under_concurrency_and_random_cancellation():
    rng = random.Random(1)

    async def list_after_delay(ctx: ToolContext):
        await asyncio.sleep(rng.random() / 200)
        await ctx.list_artifacts()

    runner = RecordingRunner(
        create_agent(
            "a", calls([("list_after_delay", {})] * 3), say("one two three"), repeat=True, tools=[list_after_delay]
        )
    )

    async def read_events():
        async with runner.stream("go") as events:
            async for _ in events:
                pass

    async def run_cancellable_turn():
        task = asyncio.create_task(read_events())
        if rng.random() < 0.5:
            for _ in range(rng.randrange(2, 14)):
                await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait([task])

    await asyncio.gather(*(run_cancellable_turn() for _ in range(200)))
    steps, contexts = {step.id: step for step in runner.monitor.steps}, runner.monitor.contexts
    assert len(steps) == len(runner.monitor.steps) == len(runner.monitor.started)
    assert set(runner.get_outcomes("invocation")) == {"ok", "cancelled"}
    parent_kinds = {"agent": "invocation", "model": "agent", "tool": "agent", "artifact": "tool"}
    for step in steps.values():
        if step.kind != "invocation":
            assert steps[step.parent_id].kind == parent_kinds[step.kind]
            assert contexts[step.parent_id].turn_id == contexts[step.id].turn_id
    step_counts = Counter(ctx.turn_id for ctx in contexts.values())
    assert {
        step_counts[contexts[step.id].turn_id] for step in runner.monitor.of_kind("invocation") if step.outcome == "ok"
    } == {10}
