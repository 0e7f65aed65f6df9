"""Permission requests from tools in real turns, and SessionPrompter."""

import asyncio
import sys

import pytest

from adktrace import (
    Approval,
    DatabaseSessionService,
    FileAccess,
    InMemorySessionService,
    LlmAgent,
    Permissions,
    Runner,
    SessionPrompter,
    ToolAccess,
    ToolContext,
)
from adktrace.testing import RecordingMonitor, ScriptedModel, call, say
from tests.permissions.helpers import decide_access

SESSION_IDS = {"user_id": "ada", "session_id": "monday"}


async def run_file_request(path, mode, *, prepare=None, session=SESSION_IDS, **options):
    """Run a turn whose tool requests `mode` access to `path`. Return the tool outcome and `decided_by`."""

    async def access_file(ctx: ToolContext) -> dict:
        """Request access to a file."""
        if prepare:
            prepare(ctx.files_dir)
        return {} if await ctx.request_permission(FileAccess(path, mode), "To test") else {"error": "Declined."}

    monitor = RecordingMonitor()
    agent = LlmAgent(name="assistant", model=ScriptedModel([call("access_file"), say("Done.")]), tools=[access_file])
    assert (await Runner(agent, app_name="app", monitors=[monitor], **options).run("Go", **session)).text == "Done."
    (tool,), (permission,) = monitor.of_kind("tool"), monitor.of_kind("permission")
    assert (permission.parent_id, permission.outcome) == (tool.id, tool.outcome)
    return tool.outcome, permission.detail.decided_by


async def test_only_the_sandbox_is_allowed_without_a_prompter(tmp_path):
    assert await run_file_request(tmp_path / "a", "read") == ("denied", "no_prompter")
    assert await run_file_request("a", "write") == ("ok", "sandbox")


async def test_grant_does_not_override_a_deny_rule_or_cover_another_mode(tmp_path):
    path, shared_services = tmp_path / "a", {"session_service": InMemorySessionService()}
    granting_policy = Permissions(prompter=lambda request: Approval(True, "global"))
    assert await run_file_request(path, "read", permissions=granting_policy, **shared_services) == ("ok", "user")
    assert await run_file_request(path, "read", **shared_services) == ("ok", "grant")
    assert await run_file_request(path, "write", **shared_services) == ("denied", "no_prompter")
    denying_policy = Permissions(deny=[FileAccess(f"{tmp_path}/**", "read")])
    assert await run_file_request(path, "read", permissions=denying_policy, **shared_services) == ("denied", "rule")


@pytest.mark.parametrize("path", ["../tuesday/a", "link/a", "link/../a"])
async def test_dot_segments_and_symlinks_cannot_escape_the_sandbox(tmp_path, path):
    outcome = await run_file_request(path, "write", prepare=lambda files_dir: (files_dir / "link").symlink_to(tmp_path))
    assert outcome == ("denied", "no_prompter")


@pytest.fixture(params=["memory", "database"])
async def sessions(request, tmp_path):
    in_memory = request.param == "memory"
    service = InMemorySessionService() if in_memory else DatabaseSessionService(f"sqlite:///{tmp_path}/sessions.db")
    yield service
    await service.close()


async def start_prompting_turn(sessions, path):
    prompter = SessionPrompter(sessions, app_name="app")
    options = {
        "permissions": Permissions(prompter=prompter),
        "session_service": sessions,
        "files_root": path.parent / "f",
    }
    turn = asyncio.create_task(run_file_request(path, "write", **options))
    async with asyncio.timeout(60):
        while not (pending := await prompter.pending(**SESSION_IDS)):
            await asyncio.sleep(0.01)
    return prompter, turn, *pending


async def test_prompt_is_not_visible_to_other_sessions(sessions, tmp_path):
    prompter, turn, request = await start_prompting_turn(sessions, tmp_path / "a")
    assert (request.access, request.tool_name) == (FileAccess(str(tmp_path.resolve() / "a"), "write"), "access_file")
    for other_prompter, session in [
        (prompter, {**SESSION_IDS, "session_id": "tuesday"}),
        (prompter, {**SESSION_IDS, "user_id": "grace"}),
        (SessionPrompter(sessions, app_name="other"), SESSION_IDS),
    ]:
        assert not await other_prompter.pending(**session)
        assert not await other_prompter.answer(request.id, True, **session)
    with pytest.raises(TypeError, match="True, False or an Approval"):
        await prompter.answer(request.id, "false", **SESSION_IDS)
    assert await prompter.answer(request.id, False, **SESSION_IDS)
    assert not await prompter.answer(request.id, True, **SESSION_IDS)
    assert await turn == ("denied", "user")


async def test_request_can_be_answered_from_another_thread(sessions, tmp_path):
    prompter, turn, request = await start_prompting_turn(sessions, tmp_path / "a")
    assert await asyncio.to_thread(asyncio.run, prompter.answer(request.id, True, **SESSION_IDS))
    assert await turn == ("ok", "user")


WORKER_SCRIPT = """
import asyncio, sys
from adktrace import DatabaseSessionService, SessionPrompter

async def main():
    sessions = DatabaseSessionService(sys.argv[1])
    prompter = SessionPrompter(sessions, app_name="app")
    (request,) = await prompter.pending(user_id="ada", session_id="monday")
    assert await prompter.answer(request.id, True, user_id="ada", session_id="monday")
    await sessions.close()

asyncio.run(main())
"""


@pytest.mark.parametrize("sessions", ["database"], indirect=True)
async def test_request_can_be_answered_from_another_process(sessions, tmp_path):
    _, turn, _ = await start_prompting_turn(sessions, tmp_path / "a")
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WORKER_SCRIPT, f"sqlite:///{tmp_path}/sessions.db"
    )
    assert await worker.wait() == 0
    assert await turn == ("ok", "user")


async def test_timed_out_request_is_no_longer_pending(sessions):
    prompter = SessionPrompter(sessions, app_name="app")
    decision = await decide_access(Permissions(prompter=prompter, timeout=0.2), ToolAccess("deploy"), None, sessions)
    assert decision.decided_by == "timeout"
    assert not await prompter.pending(**SESSION_IDS)


async def test_app_name_mismatch_is_reported():
    prompter = SessionPrompter(InMemorySessionService(), app_name="other")
    assert "runner's app_name" in str((await decide_access(Permissions(prompter=prompter), ToolAccess("deploy"))).error)


@pytest.mark.parametrize(
    ("error", "expected_outcome"),
    [(KeyError("cache"), "error"), (PermissionError(13, "Read-only"), "error"), (PermissionError("No."), "denied")],
)
async def test_exception_after_a_denial_is_an_error_unless_it_reports_the_denial(error, expected_outcome):
    async def read_file(ctx: ToolContext):
        assert not await ctx.request_permission(FileAccess("/srv/a"))
        raise error

    monitor = RecordingMonitor()
    agent = LlmAgent("assistant", ScriptedModel([call("read_file"), say("Done.")]), tools=[read_file])
    await Runner(agent, monitors=[monitor]).run("Go")
    [step] = monitor.of_kind("tool")
    assert step.outcome == expected_outcome
    assert (step.error is not None and "in read_file" in step.error.stack) == (expected_outcome == "error")
