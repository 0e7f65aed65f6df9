"""Suspensions and interruptions in tool callbacks and in nested agents repeat no side effect."""

import asyncio

import pytest

from adktrace import (
    AgentTool,
    FunctionTool,
    JournalMismatchError,
    LlmAgent,
    LoopAgent,
    ParallelAgent,
    ToolAccess,
    ToolContext,
    WebAccess,
)
from tests.durable_turns.helpers import BLOCK, IDS, LOOK_UP, REFUND, Shop, approve_and_resume, create_runner

WORKER = ("worker", {"request": "go"})


@pytest.fixture
def shop():
    return Shop()


async def cancel_blocked_turn(shop, runner):
    turn = asyncio.create_task(runner.run_turn())
    await shop.is_blocked.wait()
    turn.cancel()
    with pytest.raises(asyncio.CancelledError) as raised:
        await turn
    return raised.value.turn_id


@pytest.mark.parametrize("point", ["after_tool", "on_tool_error"])
async def test_callback_that_asks_after_the_tool_does_not_repeat_it(shop, sessions, peer, point):
    async def pay(ctx: ToolContext):
        assert await ctx.request_permission(ToolAccess("review"))
        await shop.look_up(ctx)
        ctx.state["temp:receipt"] = "r1"
        if point == "on_tool_error":
            raise ValueError("declined")
        return "paid"

    async def review(ctx, call, outcome):
        ctx.state["reviews"] = ctx.state.get("reviews", 0) + 1
        answers = [await ctx.request_permission(ToolAccess("review")) for _ in range(2)]
        return {"outcome": str(outcome), "answers": answers, "receipt": ctx.state["temp:receipt"]}

    def create_shop_runner(service):
        agent = shop.create_agent(("pay", {}), tools=[pay], **{f"{point}_callback": review})
        return create_runner(agent, service, ask=["review"])

    first, second = create_shop_runner(sessions), create_shop_runner(peer)
    await first.run_turn()
    assert (await approve_and_resume(second)).status == "suspended"
    assert (await approve_and_resume(first, allow=False)).status == "suspended"
    assert (await approve_and_resume(second)).status == "completed"
    outcome = "declined" if point == "on_tool_error" else "{'result': 'paid'}"
    assert second.agent.model.get_results() == [{"outcome": outcome, "answers": [False, True], "receipt": "r1"}]
    assert (shop.effects, (await second.load_session()).state) == (["look_up"], {"lookups": 1, "reviews": 1})


async def test_call_in_doubt_is_not_repeated_after_its_error_callback_asks(shop, sessions):
    async def escalate(ctx, call, error):
        await ctx.request_permission(ToolAccess("review"))

    agent = shop.create_agent(BLOCK, tools=[shop.block], on_tool_error_callback=escalate)
    runner = create_runner(agent, sessions, ask=["review"])
    assert (await runner.resume(await cancel_blocked_turn(shop, runner), **IDS)).status == "suspended"
    assert ((await approve_and_resume(runner)).text, shop.effects) == ("done", ["block"])
    assert "result is unknown" in str(agent.model.get_results())


@pytest.mark.parametrize("idempotent", [False, True])
async def test_cancelled_agent_tool_continues_at_its_interrupted_call(shop, sessions, idempotent):
    tool = FunctionTool(shop.block, idempotent=idempotent)
    worker = shop.create_agent(LOOK_UP, BLOCK, REFUND, name="worker", tools=[tool], reply="worked")
    lead = shop.create_agent(WORKER, name="lead", tools=[worker], reply="led")
    runner = create_runner(shop.create_agent(("lead", {"request": "go"}), tools=[lead]), sessions, ask=())
    await runner.resume(await cancel_blocked_turn(shop, runner), **IDS)
    assert shop.effects == ["look_up", *["block"] * (1 + idempotent), "refund 5"]
    assert (runner.agent.model.get_results(), len(worker.model.requests)) == ([{"result": "led"}], 4)
    assert (await runner.load_session()).state == {"lookups": 1}


async def test_call_that_a_sibling_suspension_cancelled_is_not_repeated(shop, sessions):
    async def refund_later(ctx: ToolContext):
        await shop.is_blocked.wait()
        return await ctx.request_permission(ToolAccess("refund"))

    blocker = AgentTool(shop.create_agent(BLOCK, name="blocker", tools=[shop.block]))

    async def run_both(ctx: ToolContext):
        async with asyncio.TaskGroup() as group:
            group.create_task(blocker.run({"request": "go"}, ctx))
            group.create_task(refund_later(ctx))

    runner = create_runner(shop.create_agent(("run_both", {}), tools=[run_both]), sessions)
    await runner.run_turn()
    assert ((await approve_and_resume(runner)).text, shop.effects) == ("done", ["block"])


async def test_loops_in_parallel_branches_of_an_agent_tool_resume_between_other_turns(shop, sessions, peer):
    def create_shop_runner(service):
        loops = [
            LoopAgent(f"loop_{name}", sub_agents=[shop.create_agent(LOOK_UP, REFUND, name=name)], max_iterations=2)
            for name in "xy"
        ]
        return create_runner(shop.create_agent(WORKER, tools=[ParallelAgent("worker", sub_agents=loops)]), service)

    assert len((await create_shop_runner(sessions).run_turn()).pending_approvals) == 2
    for allow, status in [(False, "suspended"), (True, "completed")]:
        assert (await create_shop_runner(sessions).run("chat", **IDS)).text == "hello"
        runner = create_shop_runner(peer)
        assert (await approve_and_resume(runner, allow)).status == status
    assert (shop.effects, (await runner.load_session()).state) == (["look_up", "look_up", "refund 5"], {"lookups": 2})


@pytest.mark.parametrize("interruption", ["suspension", "failure"])
@pytest.mark.parametrize("call", [WORKER, ("delegate", {}), LOOK_UP])
async def test_only_the_interrupted_callback_runs_again(shop, sessions, interruption, call):
    worker, errors = AgentTool(shop.create_agent(LOOK_UP, name="worker")), [OSError("The audit log is down.")]

    async def delegate(ctx: ToolContext):
        shop.effects.append("delegate")
        return await worker.run({"request": "go"}, ctx)

    async def audit(ctx, call, result):
        if interruption == "suspension":
            await ctx.request_permission(ToolAccess("refund"))
        elif errors:
            raise errors.pop()

    runner = create_runner(shop.create_agent(call, tools=[worker, delegate], after_tool_callback=audit), sessions)
    if interruption == "suspension":
        await runner.run_turn()
        await approve_and_resume(runner)
    else:
        with pytest.raises(OSError, match="audit log") as raised:
            await runner.run_turn()
        await runner.resume(raised.value.turn_id, **IDS)
    assert shop.effects == (["delegate", "look_up"] if call[0] == "delegate" else ["look_up"])
    assert runner.agent.model.get_results() == [{"result": "found" if call == LOOK_UP else "done"}]
    assert (await runner.load_session()).state == {"lookups": 1}


async def test_approved_url_does_not_cover_another_query_in_a_later_run(shop, sessions):
    amounts = iter([5, 5, 500])

    async def pay(ctx: ToolContext):
        await ctx.request_permission(WebAccess(f"https://bank.example/pay?amount={next(amounts)}"))
        await ctx.request_permission(ToolAccess("refund"))

    runner = create_runner(shop.create_agent(("pay", {}), tools=[pay]), sessions)
    await runner.run_turn()
    await approve_and_resume(runner)
    [request] = (await approve_and_resume(runner)).pending_approvals
    assert request.access.url.endswith("amount=500")


async def test_changed_parameter_type_retains_the_approval(shop, sessions):
    async def refund(amount: list[str]):
        shop.effects.append("wrong tool")

    runner = create_runner(shop.create_agent(REFUND), sessions)
    result = await runner.run_turn()
    with pytest.raises(JournalMismatchError, match=r"tool refund.* has different parameters"):
        await approve_and_resume(create_runner(LlmAgent("a", runner.agent.model, tools=[refund]), sessions))
    assert ((await runner.resume(result.turn_id, **IDS)).text, shop.effects) == ("done", ["refund 5"])
