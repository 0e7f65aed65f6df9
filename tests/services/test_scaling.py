"""The cost of a turn, measured in database operations rather than time."""

import gc
import sqlite3
import tracemalloc

import pytest

from adktrace import LlmAgent, Runner
from adktrace.services.sessions import sql_reader
from adktrace.testing import ScriptedModel, say
from tests.services.helpers import KEY, append_events, build_event, execute_sql
from tests.support.programs import wait_until

COPIES = "WITH RECURSIVE copies(n) AS (SELECT 100 UNION ALL SELECT n + 1 FROM copies WHERE n < 5099)"
INSERT_EVENTS = f"{COPIES} INSERT INTO adktrace_events (session_id, number, body)"
LONG_HISTORY = f"{INSERT_EVENTS} SELECT 1, 3 * n + number, body FROM copies, adktrace_events WHERE number < 3"
MANY_SESSIONS = [
    f"{COPIES} INSERT INTO adktrace_sessions SELECT n, 'key ' || n, user_key, body FROM copies, adktrace_sessions",
    f"{INSERT_EVENTS} SELECT n, number, body FROM copies, adktrace_events WHERE number < 3",
    f"{COPIES} INSERT INTO adktrace_state SELECT n || scope, name_key, revision, body FROM copies, adktrace_state",
]


def create_runner(sessions, **options):
    agent = LlmAgent(name="agent", model=ScriptedModel([say("Yes.")], repeat=True), **options)
    return Runner(agent, session_service=sessions)


@pytest.fixture
def url(url, request):
    """A dedicated database, so that its statistics count only this test."""
    return request.getfixturevalue("postgres").create_database() if url.startswith("postgres") else url


@pytest.fixture
def work_counter(url, monkeypatch):
    """A function that returns PostgreSQL's rows read or SQLite's VM steps. Close the service before calling it."""
    steps, sqlite_connect = [], sqlite3.connect

    def connect_with_step_counter(*arguments, **options):
        connection = sqlite_connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    def count_rows_read():
        other_connections = (
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        wait_until(lambda: not execute_sql(url, other_connections))
        return execute_sql(url, "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables")[0][0]

    if url.startswith("postgres"):
        return count_rows_read
    monkeypatch.setattr(sqlite3, "connect", connect_with_step_counter)
    return steps.__len__


async def test_turn_cost_is_independent_of_session_count_and_history_length(url, create_service, work_counter):
    sessions = create_service(url)
    runner = create_runner(sessions)

    async def measure_turn_cost(turn_count):
        await sessions.close()
        before = work_counter()
        for count in range(turn_count):
            await runner.run("Well?", session_id="monday", state={"count": count, "user:count": count})
        await sessions.close()
        return work_counter() - before

    await runner.run("Well?", session_id="monday", state={"count": 0})
    for statement in (LONG_HISTORY, *MANY_SESSIONS):
        execute_sql(url, statement)
    first_turn_cost = await measure_turn_cost(1)
    assert first_turn_cost > 10_000, "a process reads the history once"
    assert await measure_turn_cost(4) - first_turn_cost < 5000


async def test_events_outside_history_window_are_not_decoded(url, create_service, monkeypatch):
    await create_runner(create_service(url)).run("Well?", session_id="monday")
    execute_sql(url, LONG_HISTORY)
    await create_runner(create_service(url), history_window=0).run("Well?", session_id="monday")
    await create_runner(create_service(url), history_window=0).run("Well?", session_id="monday")
    decoded, decode_event = [], sql_reader.decode_event
    monkeypatch.setattr(sql_reader, "decode_event", lambda body: decoded.append(body) or decode_event(body))
    await create_runner(create_service(url), history_window=2).run("Well?", session_id="monday")
    assert 4 <= len(decoded) <= 6


@pytest.mark.parametrize(
    "value",
    [
        [{"id": 1000 + index, "sku": f"A{index}", "tags": ["new"]} for index in range(200)],
        [[index / 2] for index in range(500)],
        {f"key{index}": f"v{index}" for index in range(500)},
        "x" * 20_000 + "😀",
    ],
    ids=["records", "lists", "keys", "text"],
)
async def test_cache_limit_bounds_decoded_memory(tmp_path, create_service, monkeypatch, value):
    limit_bytes, sessions = 1024 * 1024, create_service(tmp_path / "test.db")
    monkeypatch.setattr(sql_reader, "MAX_CACHE_BYTES", limit_bytes)
    keys = [KEY._replace(session_id=str(index)) for index in range(25)]
    for key in keys:
        await append_events(sessions, build_event(state_delta={"value": value}), key=key)
    tracemalloc.start()
    try:
        for key in keys:
            await sessions.get(key)
        gc.collect()
        assert limit_bytes / 8 < tracemalloc.get_traced_memory()[0] < limit_bytes
    finally:
        tracemalloc.stop()
