"""Background tasks that suspend for an approval."""

import pytest

from adktrace import JournalMismatchError, LlmAgent, TaskSpec, ToolAccess, ToolContext
from tests.durable_turns.helpers import IDS, LOOK_UP, REFUND, Shop, approve_and_resume, create_runner


def create_task_runner(shop, sessions, kind="agent", has_refund=True):
    async def start_task(ctx: ToolContext):
        return await ctx.spawn_task(TaskSpec(kind, params={"agent": "worker", "request": "go"}))

    async def handle_task(params, ctx):
        ctx.state["lookups"] = ctx.state.get("lookups", 0) + 1
        if await ctx.request_permission(ToolAccess("refund")):
            await shop.refund(5)
        return "done"

    worker = shop.create_agent(LOOK_UP, REFUND, name="worker", background=True)
    if not has_refund:
        worker = LlmAgent("worker", worker.model, tools=[shop.look_up], background=True)
    agent = shop.create_agent(("start_task", {}), tools=[start_task, worker])
    return create_runner(agent, sessions, task_kinds={"handler": handle_task}, labels={"team": "eu"})


async def suspend_task(shop, sessions, kind="agent"):
    async with create_task_runner(shop, sessions, kind) as runner:
        assert (await runner.run_turn()).status == "completed"
    [task] = await runner.tasks.list()
    assert (task.status, task.done, runner.get_outcomes("task")) == ("suspended", False, ["suspended"])
    return task


@pytest.mark.parametrize("kind", ["agent", "handler"])
async def test_suspended_task_outlives_its_process_and_resumes_once(sessions, peer, kind):
    shop = Shop()
    task = await suspend_task(shop, sessions, kind)
    await sessions.close()
    async with create_task_runner(shop, peer) as runner, create_task_runner(shop, sessions) as competitor:
        [request] = await runner.approvals.list_pending(labels={"team": "eu"})
        assert (request.task_id, request.session_id, await runner.tasks.get(task.id)) == (task.id, "s", task)
        assert (await approve_and_resume(runner)).text == "done"
        await competitor.resume(request.turn_id, **IDS)
        record = await runner.tasks.wait(task.id, 30)
    assert (record.status, record.result) == ("completed", "done")
    assert (shop.effects.count("refund 5"), shop.effects.count("look_up")) == (1, kind == "agent")
    assert (await runner.load_session(task.session.session_id)).state == {"lookups": 1}
    assert await runner.approvals.list_resumable() == []


@pytest.mark.parametrize("action", ["cancel", "delete_session", "delete_user"])
async def test_ending_a_suspended_task_withdraws_its_request(sessions, action):
    shop = Shop()
    task, runner = await suspend_task(shop, sessions), create_task_runner(shop, sessions)
    if action == "cancel":
        assert await runner.tasks.cancel(task.id)
        assert (await runner.tasks.get(task.id)).status == "cancelled"
    else:
        await (runner.delete_user("u") if action == "delete_user" else sessions.delete(task.parent))
        assert (await runner.tasks.list(), await sessions.get(task.session)) == ([], None)
    assert await runner.approvals.list_pending() == []


async def test_changed_code_of_a_task_fails_the_resume_and_retains_the_approval(sessions):
    shop = Shop()
    task = await suspend_task(shop, sessions)
    async with create_task_runner(shop, sessions, has_refund=False) as runner:
        with pytest.raises(JournalMismatchError, match="agent worker > model call 2 > tool refund"):
            await approve_and_resume(runner)
        assert (await runner.tasks.get(task.id)).status == "suspended"
    async with create_task_runner(shop, sessions) as runner:
        await runner.resume(task.turn_id, **IDS)
        assert (await runner.tasks.wait(task.id, 30)).status == "completed"
    assert shop.effects == ["look_up", "refund 5"]
