"""Creates the database, upgrades its schema, and keeps the tables' TTL equal to the retention period.

ClickHouse has no transactions, so a migration consists of statements that can be repeated, and its version is recorded
after the last one. Replicas can therefore start at the same time, or stop at any point.
"""

import re
import string
from importlib.resources import files
from math import ceil
from string.templatelib import Template

from adktrace.semconv.values import MAX_SECONDS, NANOSECONDS_PER_SECOND
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.turn_summary import LOST_AFTER_SECONDS

MIGRATIONS: tuple[str, ...] = (files(__package__).joinpath("schema_1.sql").read_text(),)
"""The script at index n upgrades schema version n to n + 1. Only append to this list."""

# Parts are synced to disk, so the parts that they replace, which may hold erased data, can be removed at once.
_TABLE_SETTINGS = """
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, old_parts_lifetime = 0,
    cleanup_delay_period = 1, max_cleanup_delay_period = 5, cleanup_delay_period_random_add = 0,
    materialize_ttl_recalculate_only = 1
"""
_VERSION_TABLE = """
    CREATE TABLE IF NOT EXISTS schema_versions (version UInt32) ENGINE = ${engine_prefix}MergeTree ORDER BY version
"""
_ARRIVAL_TIMES = {
    "spans": "toDateTime(arrived_at)",
    "turns": "toDateTime(arrived_at)",
    "id_index": "toDateTime(arrived_on + 2)",
}
# A DateTime wraps around in 2106, which would expire every row.
_MAX_TTL_SECONDS = 30 * 365 * 86_400


def prepare_database(db: Database) -> None:
    """Create or upgrade the database of `db`, and select it. Raise StartupError if its schema is newer."""
    engine_query = t"SELECT engine FROM system.databases WHERE name = {db.location.database}"
    if not (engines := db.fetch_column(engine_query)):
        db.execute_statement(build_create_database(db.location.database, db.location.cluster))
        engines = db.fetch_column(engine_query)
    if db.location.cluster and engines != ["Replicated"]:
        raise StartupError(f"{db.location} exists and is not replicated. Remove `cluster`, or name another database.")
    db.select_database(is_replicated=engines == ["Replicated"])

    _run_script(db, _VERSION_TABLE)
    [stored_version] = db.fetch_column(t"SELECT max(version) FROM schema_versions")
    if stored_version > len(MIGRATIONS):
        raise StartupError(
            f"{db.location} has schema version {stored_version}, but this release supports up to version "
            f"{len(MIGRATIONS)}. Upgrade to a newer adktrace, or name another database."
        )
    for version, script in enumerate(MIGRATIONS[stored_version:], stored_version + 1):
        _run_script(db, script)
        db.insert_rows("schema_versions", {"version": "UInt32"}, [(version,)])
    _apply_retention(db)


def build_create_database(name: str, cluster: str | None) -> Template:
    """Return the statement that creates the database `name`. On `cluster`, every node is a replica of all the data."""
    statement = t"CREATE DATABASE IF NOT EXISTS {name:Identifier}"
    if cluster is None:
        return statement
    # ON CLUSTER accepts no parameter. ClickHouseLocation restricts the characters of both names.
    engine = f"Replicated('/clickhouse/databases/{name}', 'all', '{{shard}}-{{replica}}')"
    return Template(f"CREATE DATABASE IF NOT EXISTS `{name}` ON CLUSTER `{cluster}` ENGINE = {engine}")


def list_statements(script: str, is_replicated: bool) -> list[str]:
    """Return the statements of the migration `script`."""
    text = string.Template(re.sub(r"(?m)^ *--.*\n", "", script)).substitute(
        engine_prefix="Replicated" if is_replicated else "",
        table_settings=_TABLE_SETTINGS,
        lost_after_seconds=LOST_AFTER_SECONDS,
        max_duration_ns=MAX_SECONDS * NANOSECONDS_PER_SECOND,
    )
    return [statement for statement in text.split(";") if statement.strip()]


def _run_script(db: Database, script: str) -> None:
    for statement in list_statements(script, db.is_replicated):
        db.execute_statement(Template(statement))


def _apply_retention(db: Database) -> None:
    seconds = ceil(min(db.options.retention_seconds, _MAX_TTL_SECONDS))
    query = t"SELECT name, engine_full FROM system.tables WHERE database = currentDatabase()"
    for table, definition in db.fetch_rows(query):
        if table in _ARRIVAL_TIMES and f"toIntervalSecond({seconds})" not in definition:
            # A table definition would store a parameter as a cast expression.
            ttl = f"{_ARRIVAL_TIMES[table]} + toIntervalSecond({seconds})"
            db.execute_statement(Template(f"ALTER TABLE {table} MODIFY TTL {ttl}"))
