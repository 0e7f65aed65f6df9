"""Conformance tests for the grant, task and prompt stores of all session backends."""

import asyncio
from dataclasses import replace

import pytest

from adktrace.core.permissions import Approval, FileAccess, ToolAccess, WebAccess
from adktrace.services.types import SessionKey
from tests.services.helpers import KEY, append_events, build_event, build_request, build_task
from tests.support.programs import wait_until_async

SESSION_KEYS = [
    KEY,
    SessionKey("app", "ada", "tuesday"),
    SessionKey("app", "bob", "monday"),
    SessionKey("b", "ada", "x"),
]


@pytest.mark.parametrize(("scope", "covered_count"), [("session", 1), ("user", 2), ("global", 3)])
async def test_grant_applies_within_its_scope(sessions, peer, scope, covered_count):
    resource = "read \0" + "x" * 70_000
    await sessions.grants.add_grant(KEY, scope, resource, None)
    await sessions.grants.add_grant(KEY, scope, resource, "on-call")
    result = [await peer.grants.find_grant(key, resource) for key in SESSION_KEYS]
    assert result == [Approval(True, scope, "on-call")] * covered_count + [None] * (4 - covered_count)
    assert await peer.grants.find_grant(KEY, resource + "y") is None
    await sessions.grants.revoke_grants(KEY, scope)
    assert await peer.grants.find_grant(KEY, resource) is None


async def test_delete_session_removes_its_grants_and_ended_tasks(sessions):
    await sessions.grants.add_grant(KEY, "user", "file", None)
    await sessions.grants.add_grant(KEY, "session", "file", None)
    await sessions.tasks.save_task(replace(build_task("ended"), status="completed"))
    await sessions.tasks.save_task(build_task("running"))
    assert (await sessions.grants.find_grant(KEY, "file")).remember == "session"
    await sessions.delete(KEY)
    assert (await sessions.grants.find_grant(KEY, "file")).remember == "user"
    assert await sessions.tasks.list_tasks("app") == [build_task("running")]


async def test_task_session_is_unlisted_and_deleted_with_parent(sessions, peer):
    ended, running = replace(build_task("ended"), status="completed"), build_task("running")
    for item in (ended, running):
        await sessions.tasks.save_task(item)
    for key in (KEY, ended.session, running.session, KEY._replace(session_id="task-list")):
        await append_events(sessions, build_event(), key=key)
    assert await peer.list("app", "ada") == ["monday", "task-list"]
    await peer.delete(KEY)
    assert [await sessions.get(item.session) is None for item in (ended, running)] == [True, False]


async def test_tasks_are_listed_oldest_first(sessions, peer):
    tasks = [build_task(f"t{n}\0", key, created_at=10.0 - n) for n, key in enumerate(SESSION_KEYS)]
    for item in tasks:
        await sessions.tasks.save_task(item)
    assert await peer.tasks.list_tasks("app") == tasks[2::-1]
    assert await peer.tasks.list_tasks("app", "ada") == tasks[1::-1]
    assert await peer.tasks.list_tasks(*KEY) == tasks[:1]
    assert await peer.tasks.list_tasks("app", session_id="monday") == [tasks[2], tasks[0]]
    assert (await peer.tasks.get_task("t1\0"), await peer.tasks.get_task("unknown")) == (tasks[1], None)


async def test_waiters_receive_final_task_record(sessions, peer):
    await sessions.tasks.save_task(build_task())
    waiters = [asyncio.create_task(service.tasks.wait_for_task("t1")) for service in (peer, peer, sessions)]
    thread_waiter = asyncio.create_task(asyncio.to_thread(asyncio.run, sessions.tasks.wait_for_task("t1")))
    await sessions.tasks.save_task(replace(build_task(), progress=0.5, progress_message="half"))
    assert (await peer.tasks.get_task("t1")).progress == 0.5
    waiters.pop(0).cancel()
    ended = replace(build_task(), status="completed", result={"a": [1]}, ended_at=2.0)
    await sessions.tasks.save_task(ended)
    assert await asyncio.gather(*waiters, thread_waiter, peer.tasks.wait_for_task("t1")) == [ended] * 4
    with pytest.raises(KeyError):
        await peer.tasks.wait_for_task("unknown")


async def test_cancel_request_affects_only_its_task(sessions, peer):
    await sessions.tasks.save_task(build_task())
    await sessions.tasks.save_task(build_task("t2"))
    first, second = (asyncio.create_task(sessions.tasks.wait_for_cancel(name)) for name in ("t1", "t2"))
    assert await peer.tasks.request_cancel("t1")
    await sessions.tasks.save_task(replace(build_task(), progress=0.5))
    await first
    await sessions.tasks.wait_for_cancel("t1")
    assert second.cancel()
    await sessions.tasks.save_task(replace(build_task(), status="cancelled"))
    assert not await peer.tasks.request_cancel("t1")
    assert not await peer.tasks.request_cancel("unknown")


async def test_ended_task_is_reported_once_to_parent_session(sessions, peer):
    ended = replace(build_task(), status="failed", error="No.")
    await sessions.tasks.save_task(ended)
    await sessions.tasks.save_task(build_task("running"))
    for key, expected in [(SESSION_KEYS[1], []), (KEY, [ended]), (KEY, [ended])]:
        async with peer.open(key) as session:
            assert list(session.unreported_tasks) == expected
    await append_events(peer, build_event(reported_tasks=("t1",)))
    await sessions.tasks.save_task(ended)
    async with sessions.open(KEY) as session:
        assert not session.unreported_tasks


@pytest.mark.parametrize("access", [FileAccess("a\0"), WebAccess("http://127.0.0.1/", "POST"), ToolAccess("rm")])
async def test_prompt_is_scoped_to_session_and_first_approval_is_accepted(sessions, peer, access):
    prompt_task = asyncio.create_task(sessions.prompts.ask(build_request(access=access)))
    assert await wait_until_async(lambda: peer.prompts.list_pending_requests(KEY)) == [build_request(access=access)]
    for key in SESSION_KEYS[1:]:
        assert await peer.prompts.list_pending_requests(key) == []
        assert not await peer.prompts.answer_request(key, "r1", Approval(True))
    approvals = [Approval(n % 2 == 0, "user", str(n)) for n in range(6)]
    accepted = await asyncio.gather(
        *(asyncio.to_thread(asyncio.run, peer.prompts.answer_request(KEY, "r1", approval)) for approval in approvals)
    )
    assert accepted.count(True) == 1
    assert await peer.prompts.list_pending_requests(KEY) == []
    assert await prompt_task == approvals[accepted.index(True)]


async def test_cancelled_prompt_is_deleted(sessions, peer):
    prompt_task = asyncio.create_task(sessions.prompts.ask(build_request()))
    await wait_until_async(lambda: peer.prompts.list_pending_requests(KEY))
    prompt_task.cancel()
    await asyncio.wait([prompt_task])
    assert await peer.prompts.list_pending_requests(KEY) == []
    assert not await peer.prompts.answer_request(KEY, "r1", Approval(True))
