import asyncio

import pytest

from adktrace import AgentTool, LlmAgent, Runner
from adktrace.testing import ScriptedModel, call, say
from tests.runtime.helpers import create_agent, create_tool_agent, get_tool_results


async def test_script_continues_across_turns_and_restarts_only_with_repeat():
    non_repeating, repeating = (
        Runner(create_agent("a", say("1"), say("2"), repeat=repeat)) for repeat in (False, True)
    )
    assert [await repeating.ask("x") for _ in range(5)] == list("12121")
    assert [await non_repeating.ask("x") for _ in range(2)] == list("12")
    with pytest.raises(RuntimeError, match="repeat=True"):
        await non_repeating.ask("x")


async def test_concurrent_turns_each_receive_the_full_script():
    async def yield_to_loop():
        await asyncio.sleep(0)

    runner = Runner(create_tool_agent(yield_to_loop))
    turns = await asyncio.gather(*(runner.run("x") for _ in range(20)))
    assert {(turn.text, len(get_tool_results(turn))) for turn in turns} == {("done", 1)}


async def test_agents_in_one_turn_share_a_script():
    model = ScriptedModel([call("b", {"request": "x"}), say("inner"), say("outer")], repeat=True)
    runner = Runner(LlmAgent("a", model, tools=[AgentTool(LlmAgent("b", model))]))
    assert [await runner.ask("x") for _ in range(2)] == ["outer"] * 2
