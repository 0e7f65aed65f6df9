import asyncio

import pytest

from adktrace import AgentTool, Part, TaskSpec, ToolContext
from adktrace.testing import call, say
from tests.runtime.helpers import (
    BlockingTool,
    RecordingRunner,
    create_agent,
    create_tool_agent,
    get_request_texts,
    get_tool_results,
)


async def start_task(ctx: ToolContext):
    return await ctx.spawn_task(TaskSpec(kind="job", title="A job", params={"n": 2}))


def create_task_runner(handler, **options):
    return RecordingRunner(create_tool_agent(start_task), task_kinds={"job": handler}, **options)


async def run_spawning_turn(runner):
    return get_tool_results(await runner.run_turn())[0]["result"]


@pytest.mark.parametrize("by_transfer", [True, False])
async def test_background_agent_shares_files_and_reports_its_result_once(by_transfer):
    task_context = {}

    async def save_findings(ctx: ToolContext):
        task_context.update(
            files_key=ctx.files_key, session_key=ctx.session_key, files_dir=ctx.files_dir, topic=ctx.state["topic"]
        )
        ctx.state["private"] = 1
        await ctx.save_artifact("findings.md", Part(text="findings"))

    async def inspect_context(ctx: ToolContext):
        return [
            await ctx.list_artifacts(),
            ctx.files_dir == task_context["files_dir"],
            ctx.async_agents,
            "private" in ctx.state,
        ]

    researcher = create_agent(
        "researcher", call("save_findings"), say("research complete"), tools=[save_findings], background=True
    )
    first_call = (
        call("transfer_to_agent", {"agent_name": "researcher"})
        if by_transfer
        else call("researcher", {"request": "hi"})
    )
    agent_options = (
        {"sub_agents": [researcher], "tools": [inspect_context]}
        if by_transfer
        else {"tools": [inspect_context, AgentTool(researcher)]}
    )
    runner = RecordingRunner(
        create_agent("a", first_call, say("started"), call("inspect_context"), say("ok"), say("ok"), **agent_options)
    )
    turn = await runner.run_turn(state={"topic": "pricing"})
    task = await runner.tasks.wait(get_tool_results(turn)[0]["task_id"])
    assert (turn.text, task.status, task.result, get_request_texts(researcher, 0)) == (
        "started",
        "completed",
        "research complete",
        ["hi"],
    )
    assert (task_context["files_key"], task_context["session_key"], task_context["topic"]) == (
        "u/s",
        f"u/task-{task.id}",
        "pricing",
    )
    runner.assert_tree(f"""
        invocation a
          agent a
            model m
            tool {first_call.parts[0].function_call.name}
            model m
        task agent
          invocation researcher
            agent researcher
              model m
              tool save_findings
                artifact findings.md
              model m
    """)
    assert {ctx.turn_id for ctx in runner.monitor.contexts.values()} == {turn.turn_id}
    assert runner.monitor.of_kind("task")[0].detail.launched_by == runner.monitor.started[3].id
    assert get_tool_results(await runner.run_turn()) == [{"result": [["findings.md"], True, ["researcher"], False]}]
    await runner.run_turn()
    assert "".join(get_request_texts(runner.agent)).count("research complete") == 1


async def test_background_agent_runs_inline_if_max_concurrent_tasks_is_zero():
    researcher = create_agent("researcher", say("findings"), background=True)
    runner = RecordingRunner(create_tool_agent(AgentTool(researcher), {"request": "search"}), max_concurrent_tasks=0)
    assert get_tool_results(await runner.run_turn()) == [{"result": "findings"}]
    assert await run_spawning_turn(create_task_runner(print, max_concurrent_tasks=0)) == ""


async def test_task_that_awaits_a_cancelled_future_fails():
    async def run_task(params, ctx):
        future = asyncio.Future()
        future.cancel()
        await future

    runner = create_task_runner(run_task)
    task = await runner.tasks.wait(await run_spawning_turn(runner))
    assert (task.status, runner.get_outcomes("task")) == ("failed", ["error"])


async def test_progress_concurrency_limit_and_cancellation():
    blocking_tool = BlockingTool()

    async def run_task(params, ctx):
        await ctx.report_progress(0.5, "half")
        await blocking_tool()
        return params["n"] * 2

    runner = create_task_runner(run_task, max_concurrent_tasks=1)
    first, second, third = [await run_spawning_turn(runner) for _ in range(3)]
    await blocking_tool.started.wait()
    tasks = await runner.tasks.list(user_id="u", session_id="s")
    assert [(task.status, task.progress) for task in tasks] == [("running", 0.5), ("pending", None), ("pending", None)]
    with pytest.raises(TimeoutError):
        await runner.tasks.wait(first, timeout=0.01)
    cancel_results = [await runner.tasks.cancel(task_id) for task_id in (second, first, first, "unknown")]
    assert cancel_results == [True, True, False, False]
    assert (blocking_tool.cancelled, (await runner.tasks.get(first)).status) == (True, "cancelled")
    blocking_tool.release.set()
    assert (await runner.tasks.wait(third)).result == 4
    assert runner.get_outcomes("task") == ["cancelled", "cancelled", "ok"]


async def test_task_failure_is_recorded_and_reported_to_the_agent():
    runner = create_task_runner(lambda params, ctx: 1 / 0)
    task = await runner.tasks.wait(await run_spawning_turn(runner))
    assert (task.status, runner.get_outcomes("task")) == ("failed", ["error"])
    await runner.run_turn()
    assert "ZeroDivisionError" in "".join(get_request_texts(runner.agent))
    await runner.close()


async def test_unregistered_task_kind_returns_an_error():
    assert (
        "tasks.register"
        in get_tool_results(await RecordingRunner(create_tool_agent(start_task)).run_turn())[0]["error"]
    )


async def test_close_interrupts_unfinished_tasks_and_they_are_not_rerun():
    blocking_tool = BlockingTool()
    runner = create_task_runner(lambda params, ctx: blocking_tool())
    task_id = await run_spawning_turn(runner)
    await blocking_tool.started.wait()
    await runner.close(timeout=0)
    assert (await runner.tasks.get(task_id)).status == "interrupted"
    next_runner = RecordingRunner(
        create_agent("a", say("ok")), session_service=runner.session_service, task_kinds={"job": print}
    )
    await next_runner.run_turn()
    assert ("interrupted" in "".join(get_request_texts(next_runner.agent)), next_runner.get_outcomes("task")) == (
        True,
        [],
    )


async def sleep_briefly(params, ctx):
    await asyncio.sleep(0.02)


def test_run_sync_waits_for_background_tasks():
    runner = create_task_runner(sleep_briefly, max_concurrent_tasks=1)
    runner.run_sync("go")
    runner.run_sync("go")
    assert [task.status for task in asyncio.run(runner.tasks.list())] == ["completed"] * 2


def test_loop_shutdown_marks_a_task_interrupted_and_logs_it(caplog):
    runner = create_task_runner(lambda params, ctx: asyncio.sleep(60))
    task_id = asyncio.run(run_spawning_turn(runner))
    assert (asyncio.run(runner.tasks.get(task_id)).status, runner.get_outcomes("task")) == (
        "interrupted",
        ["cancelled"],
    )
    assert task_id in caplog.text
