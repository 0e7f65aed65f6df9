"""Invariants that other agent runtimes have violated, tested on the in-memory and the durable services."""

import asyncio
import subprocess
import sys

import pytest

from adktrace import (
    Approval,
    Compaction,
    DatabaseSessionService,
    FileAccess,
    InMemorySessionService,
    McpToolset,
    ModelCallLimitError,
    ObjectStoreArtifactService,
    ParallelAgent,
    Part,
    Permissions,
    RunConfig,
    SequentialAgent,
    SessionPrompter,
    TaskSpec,
    ToolContext,
)
from adktrace.testing import ScriptedModel, call, calls, fail, say
from tests.mcp_tools.conftest import SERVER_COMMAND
from tests.runtime.helpers import (
    BlockingTool,
    RecordingRunner,
    create_agent,
    create_tool_agent,
    get_request_texts,
    get_tool_results,
)


@pytest.fixture(params=["in memory", "durable"])
async def services(request, tmp_path):
    options = {"session_service": InMemorySessionService(), "files_root": tmp_path / "files"}
    if request.param == "durable":
        options["session_service"] = DatabaseSessionService(f"sqlite:///{tmp_path}/sessions.db")
        options["artifact_service"] = ObjectStoreArtifactService(tmp_path / "artifacts")
    yield options
    await options["session_service"].close()


async def test_nested_state_is_immutable(services):
    runner = RecordingRunner(create_agent("a", say("ok"), repeat=True), **services)
    await runner.run_turn(state={"cart": {"items": [{"n": 1}]}})
    await runner.run_turn()
    for ctx in runner.monitor.contexts.values():
        with pytest.raises(TypeError):
            ctx.state["cart"]["items"][0]["n"] = 2


async def write_state(key: str, ctx: ToolContext):
    ctx.state[key] = 1
    await asyncio.sleep(0)


async def test_temp_keys_are_not_persisted(services):
    runner = RecordingRunner(
        create_tool_agent(write_state, {"key": "temp:written"}, output_key="temp:reply"), **services
    )
    await runner.run_turn(state={"temp:initial": 1, "persistent": 1})
    session = await runner.load_session()
    assert (session.state, "'temp:initial'" in repr(session)) == ({"persistent": 1}, False)
    assert [key for event in session.events for key in event.state_delta or ()] == ["persistent"]


async def test_parallel_tool_calls_both_persist_their_state_changes(services):
    parallel_calls = calls([("write_state", {"key": "first"}), ("write_state", {"key": "second"})])
    runner = RecordingRunner(create_agent("a", parallel_calls, say("ok"), tools=[write_state]), **services)
    await runner.run_turn()
    assert (await runner.load_session()).state == {"first": 1, "second": 1}


async def test_model_call_limit_is_shared_by_all_agents_in_a_turn(services):
    runner = RecordingRunner(
        SequentialAgent("pipeline", sub_agents=[create_agent(name, say("ok")) for name in "abc"]), **services
    )
    with pytest.raises(ModelCallLimitError):
        await runner.run_turn(config=RunConfig(max_model_calls=2))
    assert runner.get_outcomes("model") == ["ok", "ok"]


async def test_sequential_agent_passes_each_reply_to_the_next_sub_agent(services):
    second = create_agent("second", say("ok"))
    await RecordingRunner(
        SequentialAgent("pipeline", sub_agents=[create_agent("first", say("a draft")), second]), **services
    ).run_turn()
    assert "a draft" in get_request_texts(second)[-1]


async def test_parallel_branch_exception_propagates(services):
    branches = [create_agent("succeeding", say("ok")), create_agent("failing", fail(KeyError("missing_key")))]
    with pytest.raises(KeyError, match="missing_key"):
        await RecordingRunner(ParallelAgent("parallel", sub_agents=branches), **services).run_turn()


async def test_streamed_text_is_not_duplicated(services):
    runner = RecordingRunner(create_agent("a", say("one two")), **services)
    async with runner.stream("hi", user_id="u", session_id="s") as events:
        assert [event.text async for event in events if event.partial] == ["one ", "two"]
    assert (events.result.text, [event.text for event in (await runner.load_session()).events]) == (
        "one two",
        ["hi", "one two"],
    )


async def test_every_message_is_either_summarized_or_retained(services):
    summarizer = ScriptedModel([say("FIRST SUMMARY"), say("SECOND SUMMARY")])
    agent = create_agent("a", say("ok"), repeat=True, compaction=Compaction(4, 1, model=summarizer))
    runner = RecordingRunner(agent, **services)
    for number in range(6):
        await runner.run_turn(f"<{number}>")
    first, second, last = (
        *(request.contents[0].text for request in summarizer.requests),
        "".join(get_request_texts(agent)),
    )
    assert [[number for number in range(6) if f"<{number}>" in text] for text in (first, second, last)] == [
        [0, 1],
        [2, 3],
        [4, 5],
    ]
    assert ("FIRST SUMMARY" in second, "SECOND SUMMARY" in last) == (True, True)


async def test_session_named_user_does_not_collide_with_the_user_scope(services):
    async def save_artifacts(ctx: ToolContext):
        initial_names = await ctx.list_artifacts()
        return [initial_names, [await ctx.save_artifact(name, Part(text=name)) for name in ("n", "user:n")]]

    runner = RecordingRunner(create_tool_agent(save_artifacts), **services)
    tool_results = [
        get_tool_results(await runner.run_turn(session_id=session))[0]["result"] for session in ("user", "other")
    ]
    assert tool_results == [[[], [0, 0]], [["user:n"], [0, 1]]]


async def test_mcp_error_result_sets_the_tool_outcome_to_error():
    agent = create_agent(
        "a", call("raise_error"), say("ok"), tools=[McpToolset(command=SERVER_COMMAND, args=["stdio"])]
    )
    async with RecordingRunner(agent) as runner:
        assert "closed" in get_tool_results(await runner.run_turn())[0]["error"]
    assert runner.get_outcomes("tool") == ["error"]


async def request_file_access(path, mode, permissions, services):
    async def access_file(ctx: ToolContext):
        if not (ctx.files_dir / "link").is_symlink():
            (ctx.files_dir / "link").symlink_to(ctx.files_dir.parent)
        return await ctx.request_permission(FileAccess(path, mode))

    runner = RecordingRunner(create_tool_agent(access_file), permissions=permissions, **services)
    [tool_result] = get_tool_results(await runner.run_turn())
    return tool_result["result"], runner.monitor.of_kind("permission")[0].detail.decided_by


@pytest.mark.parametrize("path", ["/elsewhere/x", "../x", "link/x"])
async def test_paths_outside_the_sandbox_are_denied_without_a_prompter(services, path):
    assert await request_file_access(path, "write", None, services) == (False, "no_prompter")
    assert await request_file_access("x", "write", None, services) == (True, "sandbox")


async def test_grant_does_not_override_a_deny_rule_or_cover_another_mode(services):
    granting_permissions = Permissions(prompter=lambda request: Approval(True, remember="user"))
    denying_permissions = Permissions(deny=[FileAccess("/data/**")])
    assert await request_file_access("/data/x", "read", granting_permissions, services) == (True, "user")
    assert await request_file_access("/data/x", "read", None, services) == (True, "grant")
    assert await request_file_access("/data/x", "read", denying_permissions, services) == (False, "rule")
    assert await request_file_access("/data/x", "write", None, services) == (False, "no_prompter")


async def test_prompt_is_not_visible_to_other_sessions(services):
    prompter = SessionPrompter(services["session_service"], app_name="app")
    request_task = asyncio.create_task(request_file_access("/data/x", "read", Permissions(prompter=prompter), services))
    while not (pending := await prompter.pending(user_id="u", session_id="s")):
        await asyncio.sleep(0.001)
    for other in ({"user_id": "u", "session_id": "t"}, {"user_id": "v", "session_id": "s"}):
        assert not await prompter.pending(**other)
        assert not await prompter.answer(pending[0].id, True, **other)
    assert await prompter.answer(pending[0].id, False, user_id="u", session_id="s")
    assert await request_task == (False, "user")


async def start_task(ctx: ToolContext):
    return await ctx.spawn_task(TaskSpec("job"))


async def test_another_runner_can_cancel_a_running_task(services):
    blocking_tool = BlockingTool()
    runner, other = (
        RecordingRunner(create_tool_agent(start_task), task_kinds={"job": lambda *_: blocking_tool()}, **services),
        RecordingRunner(create_agent("a"), **services),
    )
    [spawn_result] = get_tool_results(await runner.run_turn())
    await blocking_tool.started.wait()
    assert await other.tasks.cancel(spawn_result["result"])
    assert ((await other.tasks.wait(spawn_result["result"])).status, blocking_tool.cancelled) == ("cancelled", True)


KILLED_TASK_SCRIPT = """
import asyncio, os, signal, sys
from adktrace import DatabaseSessionService
from tests.runtime.test_invariants import RecordingRunner, create_tool_agent, start_task
async def main():
    turn_ended = asyncio.Event()
    async def kill_process(params, ctx):
        await turn_ended.wait()
        os.kill(os.getpid(), signal.SIGKILL)
    sessions = DatabaseSessionService(sys.argv[1])
    agent, task_kinds = create_tool_agent(start_task), {"job": kill_process}
    async with RecordingRunner(agent, session_service=sessions, task_kinds=task_kinds) as runner:
        await runner.run_turn()
        turn_ended.set()
asyncio.run(main())
"""


async def test_interrupted_task_is_not_rerun_after_a_restart(tmp_path, pytestconfig):
    url, task_runs = f"sqlite:///{tmp_path}/sessions.db", []
    assert subprocess.run([sys.executable, "-c", KILLED_TASK_SCRIPT, url], cwd=pytestconfig.rootpath).returncode == -9
    sessions = DatabaseSessionService(url)
    async with RecordingRunner(
        create_agent("a", say("ok")), session_service=sessions, task_kinds={"job": lambda *_: task_runs.append(1)}
    ) as runner:
        await runner.run_turn()
    assert ([task.status for task in await runner.tasks.list()], task_runs) == (["interrupted"], [])
    assert "ended as interrupted" in "".join(get_request_texts(runner.agent))
    await sessions.close()
