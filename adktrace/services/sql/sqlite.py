"""The SQLite backend. Its liveness lock is a file lock, which the operating system frees when the process dies."""

import asyncio
import json
import os
import shutil
import sqlite3
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from time import monotonic
from typing import Any

from filelock import AsyncFileLock, FileLock, Timeout

from adktrace.services.sql.backend import Params, SqlExecutor

BUSY_TIMEOUT_SECONDS = 60

_CHECKPOINT_RETRY_SECONDS = 0.05
_PRIMARY_CODE_MASK = 0xFF
_OUTAGE_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PROTOCOL,
}


class _SqliteConnection:
    """Blocks the pool's thread, so that an entire operation costs one thread switch."""

    def __init__(self, driver: sqlite3.Connection) -> None:
        self._driver = driver

    async def fetch_rows(self, statement: str, params: Params) -> Sequence[Any]:
        if "keys" in params:
            statement = statement.replace("IN :keys", "IN (SELECT value FROM json_each(:keys))")
            params = {**params, "keys": json.dumps(params["keys"])}
        return self._driver.execute(statement, params).fetchall()

    async def execute_statement(self, statement: str, params: Params) -> int:
        return self._driver.execute(statement, params).rowcount

    async def execute_batch(self, statement: str, rows: Sequence[Params]) -> None:
        self._driver.executemany(statement, rows)

    async def close(self) -> None:
        self._driver.close()


class _FileLivenessLock:
    is_lost = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file_lock = FileLock(path, thread_local=False)
        self._file_lock.acquire()

    async def release(self) -> None:
        self._file_lock.release()
        self._path.unlink(missing_ok=True)


class SqliteBackend:
    """The Backend for the SQLite file at `path`, or for a temporary file if `path` is ":memory:"."""

    dialect = "sqlite"
    max_connections = 1  # SQLite allows one writer at a time, and a queue is fairer than its busy handler.
    begin_write_statement = "BEGIN IMMEDIATE"
    begin_snapshot_statement = "BEGIN"
    row_lock_clause = ""

    def __init__(self, path: str) -> None:
        self.durable = path != ":memory:"
        if not self.durable:
            directory = mkdtemp(prefix="adktrace-")
            weakref.finalize(self, _delete_temporary_directory, directory, os.getpid())
            path = f"{directory}/temporary.db"
        self._path = Path(path).expanduser().resolve()
        if self._path.is_dir():
            raise ValueError(
                f"url must name a file, but {self._path} is a directory. Use {self._path / 'sessions.db'}."
            )
        self._lock_directory = self._path.with_name(f"{self._path.name}-locks")

    async def open_connection(self) -> _SqliteConnection:
        """Open a connection that syncs every commit to disk."""
        driver = sqlite3.connect(self._path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None)
        driver.row_factory = sqlite3.Row
        try:
            driver.execute("PRAGMA synchronous = FULL")
        except sqlite3.Error as error:
            driver.close()
            error.args = (f"Cannot open the database {self._path}: {error}.",)
            raise
        return _SqliteConnection(driver)

    @asynccontextmanager
    async def prepare_storage(self) -> AsyncIterator[None]:
        """Create the file with owner-only permissions, and hold the setup lock for the block."""
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._lock_directory.mkdir(0o700, exist_ok=True)
        # Switching to WAL mode fails immediately if another process is doing the same.
        async with self._create_setup_lock():
            # Never open an existing file: closing the descriptor would release this process's SQLite locks on it.
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
            if not self._path.stat().st_size:
                self._path.chmod(0o600)
            yield

    async def apply_settings(self, sql: SqlExecutor) -> None:
        """Enable WAL mode."""
        await sql.fetch_value("PRAGMA journal_mode = WAL")

    async def purge_deleted_rows(self, sql: SqlExecutor) -> None:
        """Rebuild the file and truncate the WAL. Raise TimeoutError if another connection's reads prevent that."""
        # `secure_delete` would miss the old copies of rows that were updated or moved before it was enabled.
        await sql.execute_statement("VACUUM")
        deadline = monotonic() + BUSY_TIMEOUT_SECONDS
        # The first column is nonzero if the checkpoint was blocked. A concurrent checkpoint blocks it without a wait.
        while await sql.fetch_value("PRAGMA wal_checkpoint(TRUNCATE)"):
            if monotonic() > deadline:
                raise TimeoutError(
                    f"The rows were deleted, but remain in the files of {self._path} because another connection has "
                    "an open transaction. End that transaction and call delete_user again."
                )
            await asyncio.sleep(_CHECKPOINT_RETRY_SECONDS)

    async def acquire_lock(self, sql: SqlExecutor, key: str) -> None:
        """Do nothing, because a write transaction locks the entire database."""

    async def acquire_liveness_lock(self, process_id: int) -> _FileLivenessLock:
        """Lock the file of `process_id`, after deleting the lock files of dead processes."""
        async with self._create_setup_lock():
            for path in self._lock_directory.glob("*.process"):
                _delete_if_unlocked(path)
            return _FileLivenessLock(self._lock_directory / f"{process_id}.process")

    async def is_process_alive(self, sql: SqlExecutor, process_id: int) -> bool:
        """Return whether the file of `process_id` is locked."""
        return not _delete_if_unlocked(self._lock_directory / f"{process_id}.process")

    def is_connection_error(self, error: Exception) -> bool:
        """Return False, because SQLite has no server."""
        return False

    def is_outage_error(self, error: Exception) -> bool:
        """Return whether `error` is a busy timeout, a full disk or an I/O error."""
        primary_code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
        return primary_code in _OUTAGE_CODES or isinstance(error, OSError)

    def _create_setup_lock(self) -> AsyncFileLock:
        return AsyncFileLock(self._lock_directory / "setup", run_in_executor=False)


def _delete_if_unlocked(path: Path) -> bool:
    """Delete the lock file `path` unless a process has locked it, and return whether it was unlocked."""
    try:
        with FileLock(path, blocking=False):
            pass
    except Timeout:
        return False
    path.unlink(missing_ok=True)
    return True


def _delete_temporary_directory(directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child must not delete its parent's database.
        shutil.rmtree(directory, ignore_errors=True)
