"""Cancellation of a turn whose tools or models suppress or replace CancelledError."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest

from adktrace import LlmAgent, ModelError
from adktrace.testing import ScriptedModel, call, say
from tests.runtime.helpers import BlockingTool, RecordingRunner, create_agent, create_tool_agent


async def cancel_turn_after_start(runner, blocking_tool):
    turn = asyncio.create_task(runner.run_turn())
    await blocking_tool.started.wait()
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn


async def test_tool_cleanup_error_does_not_suppress_cancellation():
    blocking_tool = BlockingTool()

    async def run_query():
        try:
            await blocking_tool()
        finally:
            raise ConnectionError("Could not roll back.")

    runner = RecordingRunner(create_tool_agent(run_query))
    await cancel_turn_after_start(runner, blocking_tool)
    assert (runner.get_outcomes("model"), runner.get_outcomes("tool")) == (["ok"], ["cancelled"])


async def test_model_cleanup_error_does_not_start_the_fallback_model():
    blocking_tool, fallback = BlockingTool(), ScriptedModel([say("Too late.")])

    class ErrorWrappingModel(ScriptedModel):
        async def generate(self, request, on_text=None):
            try:
                await blocking_tool()
            except BaseException as error:
                raise ModelError("The request was interrupted.") from error

    await cancel_turn_after_start(
        RecordingRunner(LlmAgent("a", ErrorWrappingModel([]), fallback_model=fallback)), blocking_tool
    )
    assert fallback.requests == []


async def test_closing_a_stream_cancels_the_turn_if_a_tool_suppresses_cancellation():
    blocking_tool = BlockingTool()

    async def suppress_cancellation():
        with suppress(BaseException):
            await blocking_tool()

    runner = RecordingRunner(create_tool_agent(suppress_cancellation))
    async with runner.stream("hi"):
        await blocking_tool.started.wait()
    assert (runner.get_outcomes("model"), runner.get_outcomes("invocation")) == (["ok"], ["cancelled"])


async def test_task_group_error_and_timeout_in_a_tool_do_not_cancel_the_turn():
    async def raise_connection_error():
        raise ConnectionError

    async def run_task_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(raise_connection_error())

    async def exceed_timeout():
        async with asyncio.timeout(0):
            await BlockingTool()()

    runner = RecordingRunner(
        create_agent(
            "a", call("run_task_group"), call("exceed_timeout"), say("done"), tools=[run_task_group, exceed_timeout]
        )
    )
    assert ((await runner.run_turn()).text, runner.get_outcomes("tool")) == ("done", ["error", "error"])


@pytest.mark.parametrize("tool_name", ["send_sigterm", "start_task"])
def test_system_exit_from_a_signal_handler_propagates(tool_name):
    program = """
import signal, sys
from adktrace import LlmAgent, Runner, TaskSpec, ToolContext
from adktrace.testing import ScriptedModel, call, say

async def send_sigterm():
    signal.raise_signal(signal.SIGTERM)

async def start_task(ctx: ToolContext):
    await ctx.spawn_task(TaskSpec(kind="work", title="Work"))

async def run_task(params, ctx):
    await send_sigterm()

signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
agent = LlmAgent("assistant", ScriptedModel([call(sys.argv[1]), say("Done.")]), tools=[send_sigterm, start_task])
Runner(agent, task_kinds={"work": run_task}).run_sync("Go")
"""
    assert subprocess.run([sys.executable, "-c", program, tool_name], timeout=120).returncode == 7
