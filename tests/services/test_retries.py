"""Background writes and reconnection are retried during an outage, and not after a permanent error."""

import asyncio
import sqlite3
import uuid
from contextlib import closing
from functools import partial

import pytest

from adktrace.core.backoff import Backoff
from adktrace.services.sessions.sql_schema import SESSION_SCHEMA
from adktrace.services.sql import database, sqlite
from tests.services.helpers import build_task, execute_sql, increment_counter
from tests.support.programs import wait_until

create_database = partial(database.Database, schema=SESSION_SCHEMA)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(database, "_RETRY_BACKOFF", Backoff(0.001, 0.001))


async def test_permanent_error_is_logged_and_not_retried(url, create_service, caplog):
    attempts = []

    async def write_to_missing_table(sql):
        attempts.append(sql)
        await sql.execute_statement("DELETE FROM missing_table")

    service = create_service(url, create_database)
    await asyncio.wrap_future(service.run_with_retry(write_to_missing_table, ordering_key="key"))
    await asyncio.sleep(0.1)
    assert len(attempts) == 1
    assert [(record.levelname, "will not be retried" in record.message) for record in caplog.records] == [
        ("ERROR", True)
    ]


async def test_write_to_locked_file_is_retried_and_logged_once(tmp_path, create_service, caplog, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_SECONDS", 0)
    url, attempts = f"sqlite:///{tmp_path}/test.db", []

    async def insert_row(sql):
        attempts.append(sql)
        await sql.execute_statement("INSERT INTO items VALUES (1)")

    service = create_service(url, create_database)
    await service.run_operation(lambda sql: sql.execute_statement("CREATE TABLE items (id INTEGER)"))
    with closing(sqlite3.connect(tmp_path / "test.db")) as lock_owner:
        lock_owner.execute("BEGIN IMMEDIATE")
        await asyncio.wrap_future(service.run_with_retry(insert_row, ordering_key="key"))
        wait_until(lambda: len(attempts) >= 5)
    assert wait_until(lambda: execute_sql(url, "SELECT id FROM items")) == [(1,)]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


async def test_liveness_lock_is_reacquired_by_next_turn_after_permanent_error(postgres, create_service, caplog):
    role, admin_url = f"role_{uuid.uuid4().hex}", postgres.create_database()
    execute_sql(admin_url, f"CREATE ROLE {role} LOGIN SUPERUSER")
    sessions = create_service(admin_url.replace("tester@", f"{role}@"))
    await sessions.tasks.save_task(build_task())
    execute_sql(admin_url, f"ALTER ROLE {role} NOLOGIN")
    execute_sql(admin_url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'")
    wait_until(lambda: "Reconnecting to PostgreSQL failed" in caplog.text)
    execute_sql(admin_url, f"ALTER ROLE {role} LOGIN")
    await increment_counter(sessions)
    query = f"SELECT count(*) FROM pg_stat_activity WHERE usename = '{role}' AND state = 'idle in transaction'"
    assert execute_sql(admin_url, query) == [(1,)]
