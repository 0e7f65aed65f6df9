"""Schema versions and migrations.

To change a schema, append a migration to its `Schema.migrations`. Never edit a released migration: a new database runs
all of them in order, so that new and upgraded databases are identical.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adktrace.services.serialization import hash_key
from adktrace.services.sql.backend import Operation, SqlExecutor

type MigrationStep = str | Mapping[str, str] | Operation[None]
"""A statement, a statement for each dialect that needs one, or a function that converts data.

Statements write the column types that differ between dialects as `{serial}`, `{bytes}` and `{key}`. A step must not
commit. On PostgreSQL each statement is subject to the statement timeout, so convert a large table in batches.
"""

type Migration = Sequence[MigrationStep]

_COLUMN_TYPES = {
    "sqlite": {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "bytes": "BLOB", "key": "TEXT"},
    "postgresql": {"serial": "BIGSERIAL PRIMARY KEY", "bytes": "BYTEA", "key": 'TEXT COLLATE "C"'},
}
_FIND_VERSION_TABLE = {
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = 'adktrace_schema'",
    "postgresql": "SELECT 1 FROM pg_class WHERE relname = 'adktrace_schema' AND pg_table_is_visible(oid)",
}
_CREATE_VERSION_TABLE = "CREATE TABLE adktrace_schema (part TEXT PRIMARY KEY, version INTEGER NOT NULL)"
_SET_VERSION = """INSERT INTO adktrace_schema (part, version) VALUES (:name, :version)
    ON CONFLICT (part) DO UPDATE SET version = excluded.version"""


class Schema(NamedTuple):
    """The tables of one service. Several schemas may share a database, each with its own version.

    Attributes:
        name: The key of the schema's row in the table `adktrace_schema`.
        migrations: The migrations in order. The one at index N upgrades version N to N + 1, and version 0 is empty.
    """

    name: str
    migrations: Sequence[Migration]


async def migrate_schema(sql: SqlExecutor, schema: Schema) -> None:
    """Apply the pending migrations of `schema` and store its version, all in one transaction.

    Concurrent callers are serialized by a lock that precedes the version check, so each migration is applied once.

    Raises:
        RuntimeError: The stored version is not one of the versions of `schema`.
    """
    latest_version = len(schema.migrations)
    async with sql.begin_transaction():
        await sql.acquire_lock(hash_key("schema"))
        if not await sql.fetch_value(_FIND_VERSION_TABLE[sql.backend.dialect]):
            await sql.execute_statement(_CREATE_VERSION_TABLE)
        version = await sql.fetch_value("SELECT version FROM adktrace_schema WHERE part = :name", name=schema.name)
        if version is not None and version not in range(1, latest_version + 1):
            raise RuntimeError(
                f"The database has {schema.name} schema version {version}, but this adktrace release supports up to "
                f"version {latest_version}. Upgrade adktrace, or use another database. The database was not modified."
            )
        if version != latest_version:
            for migration in schema.migrations[version or 0 :]:
                for step in migration:
                    await _apply_step(sql, step)
            await sql.execute_statement(_SET_VERSION, name=schema.name, version=latest_version)


async def _apply_step(sql: SqlExecutor, step: MigrationStep) -> None:
    dialect = sql.backend.dialect
    if callable(step):
        await step(sql)
    elif statement := step if isinstance(step, str) else step.get(dialect):
        await sql.execute_statement(statement.format_map(_COLUMN_TYPES[dialect]))
