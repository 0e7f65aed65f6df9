"""Tests that apply only to the database session service."""

import asyncio
import gc
import signal
import sqlite3
import threading
from dataclasses import replace

import asyncpg
import pytest

from adktrace.core.permissions import Approval
from adktrace.services.sessions import sql_reader
from adktrace.services.sessions.sql_service import DatabaseSessionService
from adktrace.services.types import SessionLostError
from tests.services.helpers import (
    KEY,
    append_events,
    build_event,
    build_request,
    build_task,
    execute_sql,
    increment_counter,
)
from tests.support.programs import wait_until


async def test_concurrent_processes_create_schema_serialize_turns_and_exit_without_close(
    url, spawn_process, create_service
):
    processes = [spawn_process("increment_concurrently", url, 10) for _ in range(4)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
    for process in processes:
        process.stdin.close()
    assert [process.wait(120) for process in processes] == [0] * 4
    assert [item.text for item in (await create_service(url).get(KEY)).events] == [str(n + 1) for n in range(40)]


async def test_killed_process_releases_session_tasks_and_prompts(url, spawn_process, create_service):
    process, sessions = spawn_process("hold_session_task_and_prompt", url), create_service(url)
    assert process.stdout.readline() == "holding\n"
    turn, waiter = (
        asyncio.create_task(increment_counter(sessions)),
        asyncio.create_task(sessions.tasks.wait_for_task("t1")),
    )
    await asyncio.sleep(0.3)
    assert await sessions.prompts.list_pending_requests(KEY) == [build_request()]
    assert (turn.done(), waiter.done()) == (False, False)
    process.kill()
    await turn
    assert (await waiter).status == "interrupted"
    assert not await sessions.prompts.answer_request(KEY, "r1", Approval(True))
    assert not await sessions.tasks.request_cancel("t1")
    assert await sessions.prompts.list_pending_requests(KEY) == []
    async with sessions.open(KEY) as session:
        assert session.state == {"stored": True, "count": 1}
        assert [item.status for item in session.unreported_tasks] == ["interrupted"]


async def test_forked_child_writes_after_parent_exits(url, spawn_process, create_service):
    assert spawn_process("write_before_and_after_fork", url).stdout.readline() == "done\n"
    sessions = create_service(url)
    assert [item.text for item in (await sessions.get(KEY)).events] == ["before", "parent", "orphan"]
    assert await sessions.list("app", "ada") == ["monday", "child"]


async def test_finalizing_service_in_forked_child_keeps_parent_connected(url, spawn_process, create_service):
    assert spawn_process("save_task_and_fork", url, False).stdout.readline() == "forked\n"
    assert (await create_service(url).tasks.get_task("t1")).status == "running"


async def test_forked_child_does_not_hold_liveness_lock_of_killed_parent(tmp_path, spawn_process, create_service):
    parent = spawn_process("save_task_and_fork", tmp_path / "x.db", True)
    assert parent.stdout.readline() == "forked\n"
    parent.kill()
    parent.wait()
    assert (await create_service(tmp_path / "x.db").tasks.get_task("t1")).status == "interrupted"


async def test_stale_lock_owner_cannot_write(url, create_service):
    first, second = create_service(url), create_service(url)
    async with first.open(KEY) as stale:
        await first.close()
        async with second.open(KEY) as session:
            for item in (build_event("stale"), build_event("stale", state_delta={"app:x": 1})):
                with pytest.raises(SessionLostError):
                    await stale.append(item)
            await session.append(build_event("fresh"))
    result = await first.get(KEY)
    assert ([item.text for item in result.events], result.state) == (["fresh"], {})


async def test_final_status_of_interrupted_task_is_reported(url, create_service):
    first, second = create_service(url), create_service(url)
    await first.tasks.save_task(build_task())
    await first.close()
    assert (await second.tasks.wait_for_task("t1")).status == "interrupted"
    await append_events(second, build_event(reported_tasks=("t1",)))
    await first.tasks.save_task(replace(build_task(), status="completed"))
    async with second.open(KEY) as session:
        assert [item.status for item in session.unreported_tasks] == ["completed"]


async def test_session_lock_is_fair_between_processes(url, create_service):
    busy, other = create_service(url), create_service(url)
    async with busy.open(KEY):
        waiting_turn = asyncio.create_task(append_events(other, build_event("other")))
        backlog = asyncio.gather(*(append_events(busy, build_event("busy")) for _ in range(5)))
        await asyncio.to_thread(wait_until, lambda: len(execute_sql(url, "SELECT 1 FROM adktrace_tickets")) == 2)
    await asyncio.gather(waiting_turn, backlog)
    assert (await busy.get(KEY)).events[0].text == "other"
    assert execute_sql(url, "SELECT 1 FROM adktrace_tickets") == []


async def test_event_and_state_change_commit_atomically(url, create_service):
    sessions = create_service(url)
    async with sessions.open(KEY) as session:
        execute_sql(url, "ALTER TABLE adktrace_state RENAME TO hidden")
        with pytest.raises((sqlite3.Error, asyncpg.PostgresError)) as error_info:
            await session.append(build_event(state_delta={"card": "private"}))
        execute_sql(url, "ALTER TABLE hidden RENAME TO adktrace_state")
        await session.append(build_event("next"))
    assert "private" not in str(error_info.value)
    assert [item.text for item in (await sessions.get(KEY)).events] == ["next"]


async def test_newer_schema_is_rejected_without_modification(url, create_service):
    await append_events(create_service(url), build_event())
    execute_sql(url, "UPDATE adktrace_schema SET version = 99")
    with pytest.raises(RuntimeError, match=r"version 2.*Upgrade"):
        await append_events(create_service(url), build_event())
    assert execute_sql(url, "SELECT version, (SELECT count(*) FROM adktrace_events) FROM adktrace_schema") == [(99, 1)]


async def test_events_are_decoded_once_until_evicted(url, create_service, monkeypatch):
    sessions = create_service(url)
    await append_events(sessions, build_event("one"))
    before = await sessions.get(KEY)
    await append_events(create_service(url), build_event("two", state_delta={"a": 1}))
    after = await sessions.get(KEY)
    assert after.events[0] is before.events[0]
    monkeypatch.setattr(sql_reader, "MAX_CACHE_BYTES", 0)
    await append_events(sessions, key=KEY._replace(user_id="bob"))
    reloaded = await sessions.get(KEY)
    assert reloaded == after
    assert reloaded.events[0] is not before.events[0]


@pytest.mark.parametrize("next_user", ["ada", "bob"])
async def test_cache_is_cleared_after_database_restore(url, create_service, next_user):
    sessions, key = create_service(url), KEY._replace(user_id=next_user)
    await append_events(sessions, build_event("old", state_delta={"a": "old", "user:a": "old", "app:a": "old"}))
    assert len((await sessions.get(KEY)).state) == 3
    for table in ("sessions", "events", "state"):
        execute_sql(url, f"DELETE FROM adktrace_{table}")
    if url.startswith("postgres"):
        execute_sql(url, "ALTER SEQUENCE adktrace_sessions_id_seq RESTART")
        other_connections = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        execute_sql(url, f"SELECT pg_terminate_backend(pid, 60000) {other_connections} AND state = 'idle'")
    else:
        execute_sql(url, "DELETE FROM sqlite_sequence")
        await sessions.close()
    await append_events(create_service(url), build_event("new", state_delta={"app:b": "new"}), key=key)
    result = await sessions.get(key)
    assert ([item.text for item in result.events], result.state) == (["new"], {"app:b": "new"})


async def test_concurrent_writes_to_distinct_shared_keys_are_all_stored(url, create_service):
    services, read_barrier = [create_service(url) for _ in range(3)], asyncio.Barrier(9)

    async def write_shared_keys(number):
        async with services[number % 3].open(KEY._replace(session_id=str(number))) as session:
            await read_barrier.wait()
            await session.append(build_event(state_delta={f"user:{number}": number, f"app:{number}": number}))

    await asyncio.gather(*map(write_shared_keys, range(9)))
    expected = {f"{scope}:{number}": number for scope in ("user", "app") for number in range(9)}
    assert [(await item.get(KEY._replace(session_id="0"))).state for item in services] == [expected] * 3


async def test_locked_file_does_not_block_other_database(tmp_path, create_service):
    locked, other = create_service(tmp_path / "a.db"), create_service(tmp_path / "b.db")
    await increment_counter(locked)
    competing_connection = sqlite3.connect(tmp_path / "a.db")
    competing_connection.execute("BEGIN IMMEDIATE")
    waiting_turn = asyncio.create_task(increment_counter(locked))
    await increment_counter(other)
    assert not waiting_turn.done()
    competing_connection.close()
    await waiting_turn
    assert (await locked.get(KEY)).state == {"count": 2}


def test_finalized_service_stops_its_thread(url):
    before, sessions = set(threading.enumerate()), DatabaseSessionService(url)
    asyncio.run(increment_counter(sessions))
    assert set(threading.enumerate()) - before
    del sessions
    wait_until(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)


async def test_suspended_process_loses_lock_and_cannot_write_after_resume(postgres, spawn_process, create_service):
    url = postgres.create_schema()
    process, sessions = spawn_process("write_after_resume", url), create_service(url)
    assert process.stdout.readline() == "holding\n"
    process.send_signal(signal.SIGSTOP)
    await append_events(sessions, build_event("fresh"))
    process.send_signal(signal.SIGCONT)
    process.stdin.close()
    assert process.stdout.readline() == "SessionLostError\n"
    assert [item.text for item in (await sessions.get(KEY)).events] == ["fresh"]


def test_closed_or_finalized_service_leaves_no_connection(postgres):
    url = postgres.create_database()
    other_connections = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    sessions = DatabaseSessionService(url)
    asyncio.run(increment_counter(sessions))
    asyncio.run(sessions.close())
    wait_until(lambda: not execute_sql(url, other_connections))
    asyncio.run(increment_counter(sessions))
    assert execute_sql(url, f"{other_connections} AND state = 'idle in transaction' AND backend_xmin IS NULL") == [(1,)]
    del sessions
    wait_until(lambda: gc.collect() >= 0 and not execute_sql(url, other_connections))
