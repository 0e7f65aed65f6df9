import asyncio
import gc
import stat
import sys

import pytest

from adktrace import (
    AgentTool,
    Approval,
    Blob,
    CallbackContext,
    Content,
    DatabaseSessionService,
    FileAccess,
    FunctionTool,
    InMemorySessionService,
    InvocationContext,
    Part,
    Permissions,
    ReadonlyContext,
    RunConfig,
    SessionPrompter,
    TaskSpec,
    ToolAccess,
    ToolContext,
    WebAccess,
)
from adktrace.testing import call, say
from tests.runtime.helpers import RecordingRunner, create_agent, create_tool_agent, get_request_texts, get_tool_results


def get_public_names(context_type):
    return {name for name in dir(context_type) if not name.startswith("_")}


def test_each_context_extends_the_previous_one_and_has_no_delete_method():
    assert (
        get_public_names(ReadonlyContext)
        < get_public_names(CallbackContext)
        < get_public_names(ToolContext)
        < get_public_names(InvocationContext)
    )
    assert not get_public_names(CallbackContext) & {"list_artifacts", "request_permission", "spawn_task", "files_dir"}
    assert not [name for name in get_public_names(InvocationContext) if "delete" in name]


async def test_allow_all_context_grants_permissions_and_stores_artifacts():
    ctx = ToolContext.allow_all()
    assert await ctx.request_permission(FileAccess("/anywhere", "delete"), "why", force_prompt=True)
    assert (ctx.session_key, ctx.turn_id, ctx.files_key, await ctx.spawn_task(TaskSpec(kind="any"))) == ("",) * 4
    assert (await ctx.save_artifact("a", Part(text="x")), await ctx.list_artifacts()) == (0, ["a"])
    assert ctx.files_dir.is_dir()


async def test_artifacts_are_versioned_recorded_as_steps_and_deleted_by_the_runner():
    async def use_artifacts(ctx: ToolContext):
        versions = [await ctx.save_artifact(name, Part(text=name)) for name in ("r.md", "r.md", "user:p")]
        return [versions, await ctx.load_artifact("r.md", 5), await ctx.list_artifacts()]

    agent = create_tool_agent(use_artifacts, instruction="{artifact.r.md?}")
    runner = RecordingRunner(agent)
    assert get_tool_results(await runner.run_turn()) == [{"result": [[0, 1, 0], None, ["r.md", "user:p"]]}]
    assert [request.instruction for request in agent.model.requests] == ["", "r.md"]
    assert await runner.delete_artifact("r.md", user_id="u", session_id="s")
    runner.assert_tree("""
        invocation a
          agent a
            artifact r.md
            model m
            tool use_artifacts
              artifact r.md
              artifact r.md
              artifact user:p
              artifact r.md
              artifact
            artifact r.md
            model m
        artifact r.md
    """)
    details = [step.detail for step in runner.monitor.of_kind("artifact")]
    assert [(detail.operation, detail.scope, detail.version, detail.missing) for detail in details[2:5]] == [
        ("save", "session", 1, False),
        ("save", "user", 0, False),
        ("load", "session", None, True),
    ]
    assert runner.monitor.contexts[runner.monitor.steps[-1].id].turn_id == ""


async def test_session_named_user_does_not_collide_with_the_user_scope():
    async def use_artifacts(ctx: ToolContext):
        return [await ctx.load_artifact("user:n"), await ctx.save_artifact("n", Part(text="x"))]

    runner = RecordingRunner(create_tool_agent(use_artifacts))
    for session_id in ("user", "other"):
        assert get_tool_results(await runner.run_turn(session_id=session_id)) == [{"result": [None, 0]}]


async def test_input_blobs_are_saved_as_session_artifacts():
    agent = create_agent("a", say("ok"))
    runner, blobs = (
        RecordingRunner(agent),
        [Blob(b"1", "image/png", "cat.png"), Blob(b"2", name="user:prefs"), Blob(b"3")],
    )
    message = Content(role="user", parts=[Part(inline_data=blob) for blob in blobs])
    turn = await runner.run_turn(message, config=RunConfig(save_input_blobs_as_artifacts=True))
    names = await runner.artifact_service.list((await runner.load_session()).key)
    assert list(names) == ["cat.png", f"upload_{turn.invocation_id}_2", "user_prefs"]
    assert all(name in get_request_texts(agent)[0] for name in names)
    assert not any(part.inline_data for part in (await runner.load_session()).events[0].content.parts)


async def get_files_dir(ctx: ToolContext):
    return ctx.files_dir


async def test_session_directories_are_private_distinct_and_inside_files_root(tmp_path):
    root = tmp_path / "files"
    runner = RecordingRunner(create_tool_agent(get_files_dir), files_root=root)
    ids = [("a/b", "c"), ("a", "b/c"), ("..", ".."), ("A", "/x"), ("a", "/x")]
    directories = {
        root / get_tool_results(await runner.run_turn(user_id=user, session_id=session))[0]["result"]
        for user, session in ids
    }
    assert [len(path.resolve().relative_to(root).parts) for path in directories] == [3] * len(ids)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))} == {0o700}


async def test_session_keys_escape_separators():
    async def get_keys(ctx: ToolContext):
        return [ctx.session_key, ctx.files_key]

    runner = RecordingRunner(create_tool_agent(get_keys))
    assert get_tool_results(await runner.run_turn(user_id="a/b", session_id="c")) == [{"result": ["a%2Fb/c"] * 2}]
    assert get_tool_results(await runner.run_turn(user_id="a", session_id="b/c")) == [{"result": ["a/b%2Fc"] * 2}]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_DATA_HOME applies only to Linux.")
async def test_files_root_defaults_to_xdg_data_home_with_database_sessions(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    runner = RecordingRunner(
        create_tool_agent(get_files_dir), session_service=DatabaseSessionService(f"sqlite:///{tmp_path}/sessions.db")
    )
    assert get_tool_results(await runner.run_turn()) == [{"result": str(tmp_path.resolve() / "adktrace/files/app/u/s")}]
    await runner.session_service.close()


def test_temporary_files_dir_is_deleted_on_garbage_collection():
    ctx = ToolContext.allow_all()
    path = ctx.files_dir
    del ctx
    gc.collect()
    assert not path.exists()


async def save_report(ctx: ToolContext):
    allowed = await ctx.request_permission(FileAccess("r.md", "write"), "Save", force_prompt=True)
    return {"saved": True} if allowed else {"error": "The user declined."}


@pytest.mark.parametrize(
    ("prompter", "outcome_suffix", "decided_by"),
    [
        (lambda request: True, "", "user"),
        (lambda request: False, " [denied]", "user"),
        (None, " [denied]", "no_prompter"),
    ],
)
async def test_denied_permission_sets_the_tool_outcome_to_denied(prompter, outcome_suffix, decided_by):
    runner = RecordingRunner(create_tool_agent(save_report), permissions=prompter and Permissions(prompter=prompter))
    await runner.run_turn()
    runner.assert_tree(f"""
        invocation a
          agent a
            model m
            tool save_report{outcome_suffix}
              permission file{outcome_suffix}
            model m
    """)
    detail = runner.monitor.of_kind("permission")[0].detail
    assert (detail.decided_by, detail.tool, detail.forced, detail.reason) == (decided_by, "save_report", True, "Save")


async def test_tool_outcome_is_ok_if_a_later_request_is_allowed():
    async def request_both_paths(ctx: ToolContext):
        return [await ctx.request_permission(FileAccess(path, "read"), "Read") for path in ("../outside", "inside")]

    runner = RecordingRunner(create_tool_agent(request_both_paths))
    assert get_tool_results(await runner.run_turn()) == [{"result": [False, True]}]
    assert runner.get_outcomes("tool") == ["ok"]


@pytest.mark.parametrize(
    ("required_access", "rules"),
    [
        ((), {"deny": [ToolAccess("delete_*")]}),
        ([WebAccess("https://example.com/")], {}),
        (lambda args: FileAccess(args["path"], "delete"), {"deny": [FileAccess("x", "delete")]}),
    ],
)
async def test_denied_tool_is_not_called(required_access, rules):
    deleted_paths = []
    tool = FunctionTool(lambda path: deleted_paths.append(path), name="delete_file", permissions=required_access)
    runner = RecordingRunner(create_tool_agent(tool, {"path": "x"}), permissions=Permissions(**rules))
    assert "denied" in get_tool_results(await runner.run_turn())[0]["error"]
    assert (deleted_paths, runner.get_outcomes("tool"), runner.get_outcomes("permission")) == (
        [],
        ["denied"],
        ["denied"],
    )


async def test_permission_wait_is_recorded_on_every_enclosing_tool_step():
    async def approve_after_delay(request):
        await asyncio.sleep(0.02)
        return True

    outer = create_agent(
        "outer", call("a", {"request": "go"}), say("ok"), tools=[AgentTool(create_tool_agent(save_report))]
    )
    runner = RecordingRunner(outer, permissions=Permissions(prompter=approve_after_delay))
    await runner.run_turn()
    assert [0 < step.detail.permission_wait <= step.duration for step in runner.monitor.of_kind("tool")] == [True, True]


async def test_approvals_are_scoped_to_the_requesting_session():
    sessions = InMemorySessionService()
    permissions = Permissions(prompter=SessionPrompter(sessions, app_name="app"))
    runner = RecordingRunner(create_tool_agent(save_report), session_service=sessions, permissions=permissions)

    async def wait_for_request():
        while not (pending := await runner.approvals.pending(user_id="u", session_id="s")):
            await asyncio.sleep(0.001)
        return pending[0]

    for _ in range(2):
        turn = asyncio.create_task(runner.run_turn())
        request = await wait_for_request()
        assert not await runner.approvals.pending(user_id="u", session_id="t")
        assert not await runner.approvals.answer(request.id, True, user_id="u", session_id="t")
        assert await runner.approvals.answer(request.id, Approval(True, "session", "ada"), user_id="u", session_id="s")
        assert get_tool_results(await turn) == get_tool_results(await runner.run_turn()) == [{"saved": True}]
        await runner.approvals.revoke("session", user_id="u", session_id="s")
    assert [step.detail.decided_by for step in runner.monitor.of_kind("permission")] == ["user", "grant"] * 2
