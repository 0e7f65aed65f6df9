"""Schema migrations on SQLite and PostgreSQL, with a second migration appended to each real schema."""

import signal
from functools import partial

import pytest

from adktrace import DatabaseMemoryService
from adktrace.services.sql.database import Database
from tests.services.helpers import KEY, append_events, build_event, execute_sql
from tests.services.schemas import DATA_TABLES, SCHEMAS, extend_schema
from tests.support.programs import wait_until

with_each_schema = pytest.mark.parametrize("schema_name", SCHEMAS)


@pytest.fixture(autouse=True)
async def stored_data(url, create_service):
    """One session with one event, also indexed in memory."""
    sessions, memory = create_service(url), create_service(url, DatabaseMemoryService)
    await append_events(sessions, build_event("tea", state_delta={"cups": 1}))
    await memory.add_session(await sessions.get(KEY))
    await sessions.close()
    await memory.close()


@pytest.fixture
def migrator(url, create_service):
    """A function that opens the database with a schema, and returns the row count of `migration_log`."""

    async def apply_schema(schema):
        database = create_service(url, partial(Database, schema=schema))
        return await database.run_operation(lambda sql: sql.fetch_value("SELECT count(*) FROM migration_log"))

    return apply_schema


def read_versions(url):
    return dict(execute_sql(url, "SELECT part, version FROM adktrace_schema"))


def read_rows(url):
    return [execute_sql(url, f"SELECT * FROM {table}") for table in DATA_TABLES.values()]


def get_expected_versions(migrated_name=None):
    return {name: len(schema.migrations) + (name == migrated_name) for name, schema in SCHEMAS.items()}


@with_each_schema
async def test_pending_migration_is_applied_once_and_preserves_rows(url, migrator, schema_name):
    original_rows = read_rows(url)
    assert [await migrator(extend_schema(SCHEMAS[schema_name])) for _ in range(2)] == [1, 1]
    assert (read_versions(url), read_rows(url)) == (get_expected_versions(schema_name), original_rows)


async def test_new_database_runs_all_migrations_in_order(url, migrator):
    migrations = [
        ["CREATE TABLE first_name (value INTEGER)"],
        ["ALTER TABLE first_name RENAME TO migration_log"],
        ["INSERT INTO migration_log VALUES (1), (2)"],
    ]
    assert await migrator(SCHEMAS["sessions"]._replace(name="new", migrations=migrations)) == 2
    assert read_versions(url)["new"] == 3


async def test_failed_migration_rolls_back_all_pending_migrations(url, migrator):
    async def raise_error(sql):
        raise ValueError("conversion failed")

    original_rows, schema = read_rows(url), extend_schema(SCHEMAS["sessions"])
    with pytest.raises(ValueError, match="conversion failed"):
        await migrator(schema._replace(migrations=[*schema.migrations, ["DELETE FROM adktrace_events", raise_error]]))
    assert (read_versions(url), read_rows(url)) == (get_expected_versions(), original_rows)
    assert await migrator(schema) == 1


@with_each_schema
async def test_sigkill_during_migration_loses_nothing(url, migrator, spawn_process, create_service, schema_name):
    original_rows, process = read_rows(url), spawn_process("migrate_schema", url, schema_name, "block")
    assert process.stdout.readline() == "ready\n"
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "migrating\n"
    process.kill()
    assert process.wait() == -signal.SIGKILL

    session = await create_service(url).get(KEY)
    assert ([event.text for event in session.events], session.state) == (["tea"], {"cups": 1})
    assert len(await create_service(url, DatabaseMemoryService).search("app", "ada", "tea")) == 1
    assert read_versions(url) == get_expected_versions()
    assert await migrator(extend_schema(SCHEMAS[schema_name])) == 1
    assert (read_versions(url), read_rows(url)) == (get_expected_versions(schema_name), original_rows)


def test_concurrent_processes_apply_migration_once(url, spawn_process):
    original_rows = read_rows(url)
    first = spawn_process("migrate_schema", url, "sessions", "block")
    others = [spawn_process("migrate_schema", url, "sessions", "run") for _ in range(2)]
    assert [process.stdout.readline() for process in (first, *others)] == ["ready\n"] * 3
    print(file=first.stdin, flush=True)
    assert first.stdout.readline() == "migrating\n"
    for process in others:
        process.stdin.close()
    if url.startswith("postgres"):
        query = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        wait_until(lambda: len(execute_sql(url, query)) == 2)
    first.stdin.close()
    assert [process.stdout.read() for process in (first, *others)] == ["1\n"] * 3
    assert (read_versions(url), read_rows(url)) == (get_expected_versions("sessions"), original_rows)


@with_each_schema
async def test_older_release_rejects_migrated_database_without_modification(url, migrator, schema_name):
    await migrator(extend_schema(SCHEMAS[schema_name]))
    original_rows, expected_versions = read_rows(url), get_expected_versions(schema_name)
    with pytest.raises(RuntimeError, match=f"{schema_name} schema version {expected_versions[schema_name]}.*Upgrade"):
        await migrator(SCHEMAS[schema_name])
    assert (read_versions(url), read_rows(url)) == (expected_versions, original_rows)
