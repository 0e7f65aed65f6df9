"""Versions the storage format, and upgrades older databases.

`PRAGMA user_version` is the authoritative version: it commits together with each migration. The `format` file repeats
it, so that a newer store can be rejected without opening the database, which could modify it. That file is written
after the commit. A crash can therefore leave it behind the database, but never ahead, and the next start updates it.
"""

import os
import sqlite3
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.storage.sqlite.sql import fetch_value
from adktrace.sidecar.storage.sqlite.tool_migration import index_tool_calls
from adktrace.sidecar.storage.sqlite.turn_migration import index_turns

FORMAT_FILE = "format"
TEMPORARY_FORMAT_FILE = "format.tmp"


def _create_initial_schema(db: sqlite3.Connection) -> None:
    db.executescript(files(__package__).joinpath("schema.sql").read_text())


def _upgrade_to_format_2(db: sqlite3.Connection) -> None:
    db.executescript(files(__package__).joinpath("schema_2.sql").read_text())
    index_tool_calls(db)
    index_turns(db)


MIGRATIONS: tuple[Callable[[sqlite3.Connection], None], ...] = (_create_initial_schema, _upgrade_to_format_2)
"""The migration at index n upgrades format n to n + 1. Only append to this list. A migration must not commit."""


def check_format_file(directory: Path) -> None:
    """Raise StartupError if the format file in `directory` names a version that this release cannot read."""
    version = _read_format_file(directory)
    if version and version not in map(str, range(1, len(MIGRATIONS) + 1)):
        raise _create_format_error(directory, version)


def read_format_version(db: sqlite3.Connection, directory: Path) -> int:
    """Return the format version of `db`, which is 0 if it is new. Raise StartupError if it is not supported."""
    version: int = fetch_value(db, "PRAGMA user_version")
    if not 0 <= version <= len(MIGRATIONS):
        raise _create_format_error(directory, version)
    return version


def apply_migrations(db: sqlite3.Connection, directory: Path, current_version: int) -> None:
    """Apply each migration after `current_version` in its own transaction, then update the format file.

    `db` must have `autocommit=True`, because `executescript` would otherwise commit the open transaction. After an
    exception the caller must close `db`, which rolls the failed migration back.
    """
    for version, migrate in enumerate(MIGRATIONS[current_version:], current_version + 1):
        db.execute("BEGIN IMMEDIATE")
        migrate(db)
        db.execute(f"PRAGMA user_version = {version}")
        db.execute("COMMIT")
    if _read_format_file(directory) != str(len(MIGRATIONS)):
        _write_format_file(directory, len(MIGRATIONS))


def _read_format_file(directory: Path) -> str:
    path = directory / FORMAT_FILE
    return path.read_text(errors="replace").strip() if path.exists() else ""


def _write_format_file(directory: Path, version: int) -> None:
    temporary_path = directory / TEMPORARY_FORMAT_FILE
    temporary_path.touch(mode=0o600)
    with temporary_path.open("w") as file:
        print(version, file=file, flush=True)
        os.fsync(file.fileno())
    temporary_path.replace(directory / FORMAT_FILE)


def _create_format_error(directory: Path, version: object) -> StartupError:
    return StartupError(
        f"{directory} contains data in format {version!s:.20}, but this release supports up to format "
        f"{len(MIGRATIONS)}. Upgrade to a newer adktrace, or pass another --data."
    )
