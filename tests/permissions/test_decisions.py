import asyncio
import contextvars
import functools
import os
import subprocess
import sys
import threading

import pytest

from adktrace.core.permissions import Approval, FileAccess, ToolAccess, WebAccess
from adktrace.runtime.permissions import Decision, Permissions
from adktrace.services.sessions.in_memory import InMemorySessionService
from tests.permissions.helpers import create_request, decide_access, get_matching_effects

NOTES = FileAccess("notes.txt", "write")
DEPLOY = ToolAccess("deploy")


def create_prompter(prompter_result):
    return lambda request: prompter_result


async def test_decision_follows_the_order_of_precedence(tmp_path):
    sessions = InMemorySessionService()

    async def get_decision(forced=False, **rules):
        return await decide_access(Permissions(**rules), NOTES, tmp_path, sessions, forced=forced)

    assert await get_decision() == Decision(True, "sandbox")
    assert await get_decision(forced=True) == Decision(False, "no_prompter")
    assert await get_decision(forced=True, allow=[NOTES]) == Decision(True, "rule", "allow write notes.txt")
    assert await get_decision(allow=[NOTES], ask=[NOTES]) == Decision(False, "no_prompter", "ask write notes.txt")
    decision = await get_decision(ask=[NOTES], prompter=create_prompter(Approval(True, "session", "grace")))
    assert decision == Decision(True, "user", "ask write notes.txt", "grace")
    assert await get_decision(forced=True, ask=[NOTES]) == Decision(True, "grant", approver="grace")
    assert await get_decision(deny=[NOTES], allow=[NOTES]) == Decision(False, "rule", "deny write notes.txt")


@pytest.mark.parametrize(("scope", "allowed_count"), [(None, 0), ("session", 1), ("user", 2), ("global", 3)])
async def test_grant_applies_only_within_its_scope(scope, allowed_count):
    sessions = InMemorySessionService()
    await decide_access(Permissions(prompter=create_prompter(Approval(True, scope))), DEPLOY, None, sessions)
    requesters = [{}, {"session": "tuesday"}, {"user": "grace"}, {"app": "other"}]
    allowed = [
        (await decide_access(Permissions(), DEPLOY, None, sessions, **requester)).allowed for requester in requesters
    ]
    assert allowed == [True] * allowed_count + [False] * (4 - allowed_count)


async def test_grant_applies_to_one_literal_resource(tmp_path):
    sessions = InMemorySessionService()
    for access in (FileAccess(tmp_path / "*", "read"), WebAccess("https://example.com/a")):
        await decide_access(Permissions(prompter=create_prompter(Approval(True, "session"))), access, None, sessions)
    expected = {
        FileAccess(f"{tmp_path}/x/../*", "read"): True,
        FileAccess(tmp_path / "a", "read"): False,
        WebAccess("https://EXAMPLE.com:443/a", "get"): True,
        WebAccess("https://example.com/a", "POST"): False,
        WebAccess("https://example.com/a/b"): False,
    }
    assert {
        access: (await decide_access(Permissions(), access, None, sessions)).allowed for access in expected
    } == expected


async def test_denial_stores_no_grant():
    sessions = InMemorySessionService()
    decision = await decide_access(
        Permissions(prompter=create_prompter(Approval(False, "global"))), DEPLOY, None, sessions
    )
    assert decision == Decision(False, "user")
    assert not (await decide_access(Permissions(), DEPLOY, None, sessions)).allowed


async def test_prompter_receives_the_resolved_access(tmp_path):
    prompted_accesses = []
    permissions = Permissions(prompter=lambda request: prompted_accesses.append(request.access) or True)
    (tmp_path / "link").symlink_to(tmp_path.parent / "secret")
    await decide_access(permissions, FileAccess("link"), tmp_path)
    await decide_access(permissions, WebAccess("https://example.com@other.test/a/../b?q=1"))
    assert prompted_accesses == [
        FileAccess(str(tmp_path.resolve().parent / "secret")),
        WebAccess("https://other.test/b?q=1", "GET"),
    ]


@pytest.mark.parametrize(
    "prompter_result", ["no", "yes", 1, None, [True], Approval("no"), Approval(1), Approval(True, "ever")]
)
async def test_invalid_prompter_result_denies_the_request(prompter_result):
    decision = await decide_access(Permissions(prompter=create_prompter(prompter_result)), DEPLOY)
    assert (decision.allowed, decision.decided_by) == (False, "error")


async def approve_request(request, note=""):
    return True


class ApprovingPrompter:
    async def __call__(self, request):
        return True


@pytest.mark.parametrize(
    "prompter",
    [approve_request, ApprovingPrompter(), functools.partial(approve_request, note="x"), lambda r: approve_request(r)],
)
async def test_async_callables_are_accepted_as_prompters(prompter):
    assert await decide_access(Permissions(prompter=prompter), DEPLOY) == Decision(True, "user")


@pytest.mark.parametrize("error", [ValueError, TimeoutError, StopIteration, SystemExit, asyncio.CancelledError])
async def test_prompter_exception_denies_the_request(error):
    def raise_error(request):
        raise error

    async def raise_error_async(request):
        raise error

    for prompter in (raise_error, raise_error_async):
        decision = await decide_access(Permissions(prompter=prompter), DEPLOY)
        assert (decision.allowed, decision.decided_by) == (False, "error")


async def test_sync_prompter_runs_in_a_thread_with_the_callers_context():
    released, caller = threading.Event(), contextvars.ContextVar("caller")
    caller.set("grace")
    asyncio.get_running_loop().call_later(0.05, released.set)
    permissions = Permissions(prompter=lambda request: Approval(released.wait(30), by=caller.get()))
    assert await decide_access(permissions, DEPLOY) == Decision(True, "user", approver="grace")


async def test_approval_after_the_timeout_is_ignored():
    sessions, released = InMemorySessionService(), threading.Event()

    def approve_after_release(request):
        return Approval(released.wait(30), "global")

    async def approve_on_cancel(request):
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            return Approval(True, "global")

    for prompter in (approve_after_release, approve_on_cancel):
        decision = await decide_access(Permissions(prompter=prompter, timeout=0.02), DEPLOY, None, sessions)
        assert decision == Decision(False, "timeout")
    released.set()
    await asyncio.sleep(0.05)
    assert not (await decide_access(Permissions(), DEPLOY, None, sessions)).allowed


async def test_cancelling_a_request_cancels_its_prompt():
    prompt_started, prompt_cancelled = asyncio.Event(), asyncio.Event()

    async def block_until_cancelled(request):
        prompt_started.set()
        try:
            await asyncio.sleep(60)
        finally:
            prompt_cancelled.set()

    decision_task = asyncio.create_task(decide_access(Permissions(prompter=block_until_cancelled), DEPLOY))
    await prompt_started.wait()
    decision_task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await decision_task
    assert prompt_cancelled.is_set()


async def test_on_prompt_is_called_only_if_the_prompter_is_called():
    prompts = []
    for permissions in (
        Permissions(),
        Permissions(allow=[DEPLOY], prompter=approve_request),
        Permissions(prompter=approve_request),
    ):
        await permissions.decide(create_request(DEPLOY), None, InMemorySessionService(), lambda: prompts.append(1))
    assert prompts == [1]


BLOCKED_PROMPTER_SCRIPT = """
import asyncio
from tests.permissions.helpers import Permissions, decide_access
from adktrace import ToolAccess

permissions = Permissions(prompter=lambda request: input() == "y", timeout=0.2)
assert asyncio.run(decide_access(permissions, ToolAccess("deploy"))).decided_by == "timeout"
"""


@pytest.mark.parametrize("on_terminal", [False, True])
def test_prompter_blocked_in_input_does_not_block_process_exit(pytestconfig, on_terminal):
    master_fd, slave_fd = os.openpty()
    stream = slave_fd if on_terminal else subprocess.PIPE
    command = [sys.executable, "-c", BLOCKED_PROMPTER_SCRIPT]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdin=stream, stdout=stream) as process:
        assert process.wait(60) == 0
    os.close(master_fd)
    os.close(slave_fd)


@pytest.mark.parametrize(
    ("rule", "name", "expected"),
    [
        ("deploy", "deploy", "both"),
        ("deploy", "deploy_all", "neither"),
        ("github_*", "github_merge", "both"),
        ("deploy", "Deploy", "deny"),
        ("admin.*", "admin_reset", "deny"),
    ],
)
async def test_tool_rule_matching(rule, name, expected):
    assert await get_matching_effects(ToolAccess(rule), ToolAccess(name)) == expected


def test_only_deny_and_ask_rules_guard_a_tool():
    permissions = Permissions(allow=[ToolAccess("a")], ask=ToolAccess("b"), deny=(ToolAccess(name) for name in "c"))
    assert [permissions.guards_tool(name) for name in "abcd"] == [False, True, True, False]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"deny": [ToolAccess("a, b")]}, "a rule for each"),
        ({"deny": [ToolAccess(approve_request)]}, "name must be a str"),
        ({"deny": "deploy"}, "ToolAccess"),
        ({"prompter": True}, "must be a function"),
        ({"prompter": ApprovingPrompter}, "an instance"),
        ({"timeout": 0}, "None for no limit"),
        ({"timeout": "30"}, "number of seconds"),
        ({"timeout": float("nan")}, "number of seconds"),
    ],
)
def test_invalid_options_raise_with_the_fix(options, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        Permissions(**options)
