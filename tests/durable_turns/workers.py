"""A worker process that starts refund turns, answers their requests and resumes them, until it is killed."""

import asyncio
import os
import random
from itertools import count

from adktrace import DatabaseSessionService, FunctionTool, LlmAgent, Permissions, Runner, ToolAccess, ToolContext
from tests.durable_turns.helpers import PlanModel


def append_line(path, *words):
    """Append one line with a single write, so that it is complete or absent after a kill."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{' '.join(words)}\n".encode())
    os.close(descriptor)


def create_runner(sessions, log_path):
    """Create a runner whose turns call `notify`, a guarded `refund`, and an agent whose tool `pay` asks from inside."""

    async def apply_effect(name, ctx):
        append_line(log_path, "effect", ctx.session_id, name)
        await asyncio.sleep(0.003)
        return "applied"

    async def notify(ctx: ToolContext):
        return await apply_effect("notify", ctx)

    async def refund(ctx: ToolContext):
        return await apply_effect("refund", ctx)

    async def pay(ctx: ToolContext):
        return await apply_effect("pay", ctx) if await ctx.request_permission(ToolAccess("bank")) else "denied"

    async def look_up():
        return "found"

    cashier = LlmAgent("cashier", PlanModel(("pay", {})), tools=[pay])
    model = PlanModel(("look_up", {}), [("notify", {}), ("refund", {})], ("cashier", {"request": "Pay."}))
    agent = LlmAgent("shop", model, tools=[FunctionTool(look_up, idempotent=True), notify, refund, cashier])
    return Runner(
        agent, session_service=sessions, permissions=Permissions(ask=[ToolAccess("refund")], suspend_for=3600)
    )


async def resume_turn(runner, log_path, turn_id, session_id):
    for request in (await runner.resume(turn_id, session_id=session_id)).pending_approvals:
        append_line(log_path, "suspended", session_id, request.tool_name)


async def answer_and_resume(runner, log_path):
    """Approve every pending request and resume every resumable turn. Return whether there was a turn to resume."""
    for request in await runner.approvals.list_pending():
        if await runner.approvals.answer(request.id, True, user_id="user", session_id=request.session_id):
            append_line(log_path, "approved", request.session_id, request.tool_name)
    requests = await runner.approvals.list_resumable()
    for request in requests:
        await resume_turn(runner, log_path, request.turn_id, request.session_id)
    return bool(requests)


def run_worker(url, log_path, seed, is_ready):
    async def serve_turns():
        runner, generator = create_runner(DatabaseSessionService(url), log_path), random.Random(seed)
        await runner.approvals.list_pending()
        is_ready.set()
        for index in count():
            if not await answer_and_resume(runner, log_path) or generator.random() < 0.2:
                result = await runner.run("Refund me.", session_id=f"{seed}-{index}")
                for request in result.pending_approvals:
                    append_line(log_path, "suspended", result.session_id, request.tool_name)

    asyncio.run(serve_turns())
