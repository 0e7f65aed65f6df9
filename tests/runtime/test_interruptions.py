"""Turns whose tools hang, whose cancellation is suppressed, or whose stream is not read."""

import asyncio
import subprocess
import sys
import threading
from contextlib import suppress

import anyio
import pytest

from adktrace import (
    BaseAgent,
    FunctionTool,
    LlmAgent,
    Permissions,
    RunConfig,
    StreamTimeoutError,
    ToolAccess,
    ToolContext,
    WebAccess,
)
from adktrace.runtime.streaming import MAX_UNREAD_EVENTS
from adktrace.testing import ScriptedModel, call, calls, say
from tests.runtime.helpers import BlockingTool, RecordingRunner, create_agent, create_tool_agent
from tests.runtime.test_cancellation import cancel_turn_after_start


@pytest.mark.parametrize(
    "location",
    ["tool", "parallel tools", "model", "agent", "instruction", "before_agent", "after_model", "before_tool"],
)
async def test_no_tool_starts_after_a_suppressed_cancellation(location):
    blocking_tool, charges = BlockingTool(), []

    async def suppress_cancellation():
        with suppress(asyncio.CancelledError):
            await blocking_tool()

    async def charge_card():
        charges.append(1)

    async def build_instruction(ctx):
        await suppress_cancellation()
        return "Charge."

    class SuppressingModel(ScriptedModel):
        async def generate(self, request, on_text=None):
            await suppress_cancellation()
            return await super().generate(request, on_text)

    class SuppressingAgent(BaseAgent):
        async def run(self, ctx):
            await suppress_cancellation()
            await ctx.run(self.sub_agents[0])

    script, options = [call("charge_card"), say("Charged.")], {}
    if location in ("tool", "parallel tools"):
        script.insert(0, calls([("suppress_cancellation", {})] * len(location.split())))
    elif location == "instruction":
        options["instruction"] = build_instruction
    elif "_" in location:
        options[f"{location}_callback"] = lambda *_: suppress_cancellation()
    model = (SuppressingModel if location == "model" else ScriptedModel)(script)
    agent = LlmAgent("a", model, tools=[suppress_cancellation, charge_card], **options)
    runner = RecordingRunner(SuppressingAgent("root", sub_agents=[agent]) if location == "agent" else agent)
    await cancel_turn_after_start(runner, blocking_tool)
    assert (charges, runner.get_outcomes("invocation")) == ([], ["cancelled"])


async def test_result_of_a_tool_that_suppresses_a_timeout_is_stored():
    async def look_up(ctx: ToolContext):
        ctx.actions.skip_summarization = True
        deadline.reschedule(0)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "unavailable"

    runner = RecordingRunner(create_tool_agent(look_up))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            await runner.run_turn()
    [response] = (await runner.load_session()).events[2].content.function_responses
    assert response.response == {"result": "unavailable"}


async def test_anyio_cancel_scope_handles_a_suppressed_cancellation():
    async def look_up():
        scope.cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    runner = RecordingRunner(create_tool_agent(look_up))
    with anyio.CancelScope() as scope:
        await runner.run_turn()
    assert (scope.cancelled_caught, runner.get_outcomes("model")) == (True, ["ok"])


async def test_turn_runs_in_the_cleanup_of_a_cancelled_task():
    async def run_turn_in_cleanup():
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        return await RecordingRunner(create_agent("a", say("done"))).ask("hi")

    assert await asyncio.create_task(run_turn_in_cleanup()) == "done"


@pytest.mark.parametrize("source", ["rule", "declaration", "tool"])
async def test_model_is_told_that_a_call_cancelled_at_its_prompt_did_not_run(source):
    blocking_tool, access = BlockingTool(), WebAccess("https://example.test/")

    async def deploy(ctx: ToolContext):
        await ctx.request_permission(access)

    tool = FunctionTool(deploy, permissions=[access] if source == "declaration" else [])
    rules = [ToolAccess("deploy")] if source == "rule" else []
    permissions = Permissions(ask=rules, prompter=lambda request: blocking_tool())
    runner = RecordingRunner(create_tool_agent(tool), permissions=permissions)
    await cancel_turn_after_start(runner, blocking_tool)
    await runner.run_turn()
    [response] = runner.agent.model.requests[-1].contents[2].function_responses
    assert response.response["error"].endswith("did not run.")
    [step] = runner.monitor.of_kind("permission")
    assert (step.outcome, step.detail.allowed, step.detail.decided_by) == ("cancelled", None, "cancelled")


async def test_hung_sync_tools_do_not_delay_another_runner():
    release, started = threading.Event(), threading.Semaphore(0)

    def fetch_page():
        started.release()
        release.wait()

    def add_numbers():
        return 3

    runner = RecordingRunner(create_agent("a", calls([("fetch_page", {})] * 300), tools=[fetch_page]))
    try:
        async with runner.stream("hi"):
            assert await asyncio.to_thread(lambda: all(started.acquire(timeout=60) for _ in range(300)))
        async with asyncio.timeout(60):
            assert await RecordingRunner(create_tool_agent(add_numbers)).ask("hi") == "done"
    finally:
        release.set()


def test_hung_sync_tool_does_not_block_exit():
    program = """
import asyncio, threading
from adktrace import LlmAgent, Runner
from adktrace.testing import ScriptedModel, call

started = threading.Event()

def fetch_page():
    started.set()
    threading.Event().wait()

async def main():
    async with Runner(LlmAgent("a", ScriptedModel([call("fetch_page")]), tools=[fetch_page])).stream("hi"):
        await asyncio.to_thread(started.wait)

asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


async def test_unread_stream_releases_its_session_and_raises_after_the_queued_events():
    runner = RecordingRunner(create_agent("a", say("word " * 1000), say("next")))
    async with runner.stream("hi", "u", "s", config=RunConfig(stream_timeout=0.05)) as events:
        await anext(events)
        async with asyncio.timeout(60):
            assert (await runner.run_turn()).text == "next"
        assert {(await anext(events)).text for _ in range(MAX_UNREAD_EVENTS)} == {"word "}
        with pytest.raises(StreamTimeoutError, match="stream_timeout"):
            await anext(events)
    assert runner.get_outcomes("invocation") == ["cancelled", "ok"]


async def test_stream_timeout_does_not_apply_while_the_turn_is_not_blocked():
    async def sleep_briefly():
        await asyncio.sleep(0.1)

    runner = RecordingRunner(create_tool_agent(sleep_briefly))
    async with runner.stream("hi", config=RunConfig(stream_timeout=0.01)) as events:
        await asyncio.sleep(0.15)
        assert [event.text async for event in events][-1] == "done"


@pytest.mark.parametrize("timeout", [0, -1, "30", float("nan")])
def test_invalid_stream_timeout_is_rejected(timeout):
    with pytest.raises(ValueError, match="stream_timeout"):
        RunConfig(stream_timeout=timeout)
