"""Resuming a turn that crashed, failed or was cancelled, and code that does not match its journal."""

import asyncio
from contextlib import suppress

import pytest

from adktrace import (
    BaseAgent,
    FunctionTool,
    JournalMismatchError,
    LlmAgent,
    ModelError,
    ParallelAgent,
    SequentialAgent,
    SessionLostError,
    TaskSpec,
    ToolContext,
)
from adktrace.runtime import playback
from adktrace.testing import call, fail, say
from tests.durable_turns.helpers import BLOCK, IDS, LOOK_UP, REFUND, PlanModel, Shop, approve_and_resume, create_runner
from tests.runtime.helpers import create_agent


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def crash(url, create_service, shop, monkeypatch):
    """Return a function that abandons a turn once `shop.block` runs, as if its process had died there.

    The function resumes the turn through a second service, and returns that runner and the result.
    """
    turns = []

    async def crash_and_resume(create_tree, *, ask=(), is_ready=None, before_resume=None, **options):
        services = [create_service(url), create_service(url)]
        first, second = (create_runner(create_tree(), service, ask=ask, **options) for service in services)
        if ask:
            await first.run_turn()
        turns.append(asyncio.create_task(approve_and_resume(first) if ask else first.run_turn()))
        await shop.is_blocked.wait()
        session = await second.load_session()
        turn_id = session.events[0].turn_id
        while is_ready and not is_ready((await services[1].journals.read_journal(session.key, turn_id)).entries):
            await asyncio.sleep(0.02)
        # A task of the abandoned turn may use the service again. That must not restore the lock that `close` releases.
        monkeypatch.setattr(services[0]._database._get_or_create_pool(), "_process_id", 1)  # noqa: SLF001
        await services[0].close()
        if before_resume:
            await before_resume(second)
        return second, await second.resume(turn_id, **IDS)

    yield crash_and_resume
    for turn in turns:
        turn.cancel()
        with suppress(asyncio.CancelledError, SessionLostError):
            await turn


@pytest.mark.parametrize("idempotent", [False, True])
async def test_call_in_flight_runs_again_only_if_it_is_idempotent(shop, crash, idempotent):
    tool = FunctionTool(shop.block, idempotent=idempotent)
    runner, result = await crash(lambda: shop.create_agent(LOOK_UP, BLOCK, tools=[tool]))
    assert (result.text, shop.effects) == ("done", ["look_up", *["block"] * (1 + idempotent)])
    assert len(runner.agent.model.requests) == 1
    assert ("unblocked" if idempotent else "result is unknown") in str(runner.agent.model.get_results()[1])


async def test_approved_call_in_flight_is_not_repeated(shop, crash):
    runner, result = await crash(lambda: shop.create_agent(BLOCK, tools=[shop.block]), ask=["block"])
    assert (result.status, shop.effects, await runner.approvals.list_resumable()) == ("completed", ["block"], [])


async def test_completed_parallel_call_retains_its_result_and_merges_its_write(shop, crash):
    def append_note(ctx: ToolContext):
        ctx.state["user:notes"] = [*ctx.state.get("user:notes", []), "first"]
        return "noted"

    async def talk(runner):
        await runner.run_turn("chat", state={"user:notes": ["second"]})

    runner, _ = await crash(
        lambda: shop.create_agent([("append_note", {}), BLOCK], tools=[append_note, shop.block]),
        is_ready=lambda entries: any(kind == "tool" for kind, _, _ in entries),
        before_resume=talk,
    )
    assert runner.agent.model.get_results()[0] == {"result": "noted"}
    assert (await runner.load_session()).state == {"user:notes": ["second", "first"]}


@pytest.mark.parametrize("ask", [[], ["refund"]])
async def test_calls_inside_an_agent_tool_are_not_repeated(shop, crash, ask):
    def create_tree():
        worker = shop.create_agent(REFUND, BLOCK, name="worker", tools=[shop.block])
        return shop.create_agent(("worker", {"request": "go"}), tools=[worker])

    runner, _ = await crash(create_tree, ask=ask)
    assert shop.effects == ["refund 5", "block"]
    assert ("done" if ask else "result is unknown") in str(runner.agent.model.get_results())


async def test_idempotent_call_spawns_its_task_once(shop, crash):
    async def spawn_and_block(ctx: ToolContext):
        await ctx.spawn_task(TaskSpec("noop"))
        return await shop.block()

    tool = FunctionTool(spawn_and_block, idempotent=True)
    runner, _ = await crash(
        lambda: shop.create_agent(("spawn_and_block", {}), tools=[tool]), task_kinds={"noop": lambda params, ctx: None}
    )
    assert len(await runner.tasks.list()) == 1


async def test_crash_in_one_branch_repeats_no_call_of_another(shop, crash):
    def create_tree():
        worker = shop.create_agent([REFUND, BLOCK], name="worker", tools=[shop.block])
        return ParallelAgent("a", sub_agents=[worker, shop.create_agent(LOOK_UP, name="other")])

    _, result = await crash(create_tree, is_ready=lambda entries: sum(entry[0] == "tool" for entry in entries) == 2)
    assert (result.status, sorted(shop.effects)) == ("completed", ["block", "look_up", "refund 5"])


async def test_cancelled_turn_is_resumed(shop, sessions):
    runner = create_runner(shop.create_agent([LOOK_UP, REFUND, BLOCK], tools=[shop.block]), sessions)
    turn = asyncio.create_task(runner.run_turn())
    await shop.is_blocked.wait()
    turn.cancel()
    with pytest.raises(asyncio.CancelledError) as raised:
        await turn
    assert (await runner.resume(raised.value.turn_id, **IDS)).status == "suspended"
    await approve_and_resume(runner)
    assert shop.effects == ["look_up", "block", "refund 5"]
    assert (await runner.load_session()).state == {"lookups": 1}


async def test_failed_turn_retries_only_the_failed_step(shop, sessions):
    agent = create_agent("a", call("look_up"), fail(ModelError("down")), say("done"), tools=[shop.look_up])
    runner = create_runner(agent, sessions)
    with pytest.raises(ModelError) as raised:
        await runner.run_turn()
    assert ((await runner.resume(raised.value.turn_id, **IDS)).text, shop.effects) == ("done", ["look_up"])


async def test_error_that_a_custom_agent_handled_is_replayed(shop, sessions):
    class Fallback(BaseAgent):
        async def run(self, ctx):
            try:
                await ctx.run(self.sub_agents[0])
            except ModelError as error:
                shop.effects.append(f"{error} {error.status}")
                await ctx.run(self.sub_agents[1])

    primary = create_agent("primary", fail(ModelError("down", status=400)))
    runner = create_runner(Fallback("a", sub_agents=[primary, shop.create_agent(REFUND, name="backup")]), sessions)
    await runner.run_turn()
    await approve_and_resume(runner)
    assert shop.effects == ["down 400", "down 400", "refund 5"]


def create_changed_tree(shop, change):
    def refund(cents: int):
        shop.effects.append("wrong tool")

    first = shop.create_agent(LOOK_UP, name="first")
    second = shop.create_agent(REFUND, name="second", instruction="New." if change == "instruction" else "Old.")
    sub_agents = {
        "removed_tool": [first, LlmAgent("second", PlanModel(), tools=[shop.look_up])],
        "changed_parameters": [first, LlmAgent("second", PlanModel(), tools=[refund])],
        "inserted_agent": [first, shop.create_agent(LOOK_UP, name="inserted"), second],
        "reordered_agents": [second, first],
        "removed_agent": [first],
    }
    return SequentialAgent(
        "renamed" if change == "renamed_root" else "a", sub_agents=sub_agents.get(change, [first, second])
    )


@pytest.mark.parametrize(
    ("change", "step"),
    [
        ("removed_tool", "agent second > model call 1 > tool refund"),
        ("changed_parameters", "tool refund"),
        ("inserted_agent", "agent inserted"),
        ("reordered_agents", "agent first"),
        ("removed_agent", "agent second"),
        ("renamed_root", "agent a"),
    ],
)
async def test_changed_code_fails_without_any_effect(shop, monkeypatch, change, step):
    monkeypatch.setattr(playback, "_POLL_INTERVAL_SECONDS", 0.01)
    original = create_runner(create_changed_tree(shop, None))
    result = await original.run_turn()
    session = await original.load_session()
    with pytest.raises(JournalMismatchError, match=step) as raised:
        await approve_and_resume(create_runner(create_changed_tree(shop, change), original.session_service))
    assert (raised.value.turn_id, shop.effects, await original.load_session()) == (result.turn_id, ["look_up"], session)

    runner = create_runner(create_changed_tree(shop, "instruction"), original.session_service)
    assert (await runner.resume(result.turn_id, **IDS)).status == "completed"
    assert shop.effects == ["look_up", "refund 5"]


async def test_mismatch_inside_an_agent_tool_is_not_a_tool_error(shop):
    def create_tree(worker):
        return shop.create_agent(("worker", {"request": "go"}), tools=[worker])

    original = create_runner(create_tree(shop.create_agent(REFUND, name="worker")))
    await original.run_turn()
    with pytest.raises(JournalMismatchError, match="tool refund"):
        await approve_and_resume(create_runner(create_tree(LlmAgent("worker", PlanModel())), original.session_service))
