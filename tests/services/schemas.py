"""The services' schemas, extended with a second migration for the migration tests."""

from adktrace.services.memory.sql_service import MEMORY_SCHEMA
from adktrace.services.sessions.sql_schema import SESSION_SCHEMA

SCHEMAS = {"sessions": SESSION_SCHEMA, "memory": MEMORY_SCHEMA}
DATA_TABLES = {"sessions": "adktrace_events", "memory": "adktrace_memories"}


def extend_schema(schema, *middle_steps):
    """Return `schema` with a migration that is not idempotent, and that runs `middle_steps` while rows are missing."""
    table = DATA_TABLES[schema.name]

    async def log_migration(sql):
        await sql.execute_statement("INSERT INTO migration_log (dialect) VALUES (:name)", name=sql.backend.dialect)

    migration = [
        "CREATE TABLE migration_log (id {serial}, dialect {key} NOT NULL, padding {bytes})",
        f"CREATE TABLE row_backup AS SELECT * FROM {table}",
        f"DELETE FROM {table}",
        # Exceeds SQLite's page cache, so that uncommitted pages reach the disk.
        {"sqlite": "INSERT INTO migration_log (dialect, padding) VALUES ('padding', zeroblob(8000000))"},
        *middle_steps,
        "DELETE FROM migration_log WHERE dialect = 'padding'",
        f"INSERT INTO {table} SELECT * FROM row_backup",
        log_migration,
    ]
    return schema._replace(migrations=[*schema.migrations, migration])
