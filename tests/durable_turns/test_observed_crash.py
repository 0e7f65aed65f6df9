"""What a sidecar shows after a process is killed during a resumed part and a background task."""

import asyncio
import sys
from pathlib import Path

from adktrace import DatabaseSessionService, FunctionTool, TaskSpec, ToolContext, TracingMonitor
from tests.durable_turns.helpers import BLOCK, IDS, REFUND, Shop, create_runner
from tests.support.programs import run_process, wait_until
from tests.support.sidecar import SidecarProcess

PROGRAM = """
import asyncio, sys
from tests.durable_turns.helpers import approve_and_resume
from tests.durable_turns.test_observed_crash import create_blocking_runner

async def main():
    await approve_and_resume(create_blocking_runner(*sys.argv[1:], should_block=True))

asyncio.run(main())
"""


def create_blocking_runner(database, endpoint, should_block=False):
    async def start_task(ctx: ToolContext):
        await ctx.spawn_task(TaskSpec(kind="wait", title="Wait"))

    async def wait_forever(params, ctx):
        await asyncio.Event().wait()

    async def block():
        if should_block:
            await asyncio.Event().wait()

    tools = [start_task, FunctionTool(block, idempotent=True)]
    agent = Shop().create_agent(REFUND, ("start_task", {}), BLOCK, tools=tools)
    sessions, monitors = DatabaseSessionService(database), [TracingMonitor(endpoint)]
    return create_runner(agent, sessions, monitors=monitors, task_kinds={"wait": wait_forever})


async def test_killed_part_and_task_remain_in_the_resumed_turn(tmp_path):
    with SidecarProcess(tmp_path) as sidecar:
        arguments = [str(tmp_path / "sessions.db"), sidecar.endpoint]
        async with create_blocking_runner(*arguments) as runner:
            turn_id = (await runner.run("hi", **IDS)).turn_id
            path, command = f"/api/turns/{turn_id}", [sys.executable, "-c", PROGRAM, *arguments]
            with run_process(command, tmp_path / "program.log", cwd=Path(__file__).parents[2]) as process:
                wait_until(lambda: {"block", "wait"} <= {step["name"] for step in sidecar.get("/api/live")["steps"]})
                wait_until(lambda: (turn := sidecar.get(path))["outcome"] == "running" and turn["tool_calls"] == 2)
                process.kill()
            wait_until(lambda: (turn := sidecar.get(path))["outcome"] == "lost" and turn["findings"])
            assert (await runner.resume(turn_id, **IDS)).status == "completed"
        await runner.session_service.close()

        turn = wait_until(lambda: (turn := sidecar.get(path))["outcome"] == "ok" and turn)
        assert [part["outcome"] for part in turn["parts"]] == ["suspended", "lost", "ok"]
        assert (turn["tool_calls"], [finding["kind"] for finding in turn["findings"]]) == (3, ["task_failed"])
        assert sidecar.scrape_metrics().sum_by_label("adktrace_invocations_total", "outcome", origin="turn") == {
            "ok": 1
        }
        # Only the task is still lost.
        wait_until(lambda: "block" not in {step["name"] for step in sidecar.get("/api/live")["steps"]})
