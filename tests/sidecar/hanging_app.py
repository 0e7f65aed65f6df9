"""An application whose only turn blocks in the tool named by its first argument, until it reads a line from stdin."""

import asyncio
import sys

from adktrace import LlmAgent, Permissions, Runner, ToolAccess, ToolContext, TracingMonitor
from adktrace.testing import ScriptedModel, call, say


async def wait_for_input():
    await asyncio.to_thread(sys.stdin.readline)  # in wait_for_input


async def request_approval(ctx: ToolContext):
    await ctx.request_permission(ToolAccess("refund"), "Refund the order")  # in request_approval


async def block_loop():
    sys.stdin.readline()  # in block_loop


tool, service, stalled_after = sys.argv[1:]
agent = LlmAgent(
    "clerk", ScriptedModel([call(tool), say("Done.")]), tools=[wait_for_input, request_approval, block_loop]
)
monitor = TracingMonitor(service_name=service, stalled_after=float(stalled_after))
permissions = Permissions(prompter=lambda request: bool(sys.stdin.readline()))
Runner(agent, "shop", monitors=[monitor], permissions=permissions).run_sync("Go", user_id="ada", session_id="monday")
