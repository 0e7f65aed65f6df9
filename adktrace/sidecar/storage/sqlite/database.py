"""Opens and locks the data directory, pools the connections to its database, and detects corruption."""

import shutil
import sqlite3
from collections.abc import Iterator
from compression.zstd import ZstdError
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from filelock import FileLock, Timeout
from orjson import JSONDecodeError

from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.storage.base import CorruptionError
from adktrace.sidecar.storage.sqlite.migrations import (
    FORMAT_FILE,
    TEMPORARY_FORMAT_FILE,
    apply_migrations,
    check_format_file,
    read_format_version,
)
from adktrace.sidecar.storage.sqlite.sql import fetch_value

PAGE_SIZE = 4096

_STORE_FILES = (FORMAT_FILE, TEMPORARY_FORMAT_FILE, "lock", "spans.db", "spans.db-shm", "spans.db-wal")


class DiskBudget(NamedTuple):
    """Divides `max_disk_bytes` between the database file and its write-ahead log (WAL)."""

    max_disk_bytes: int

    @property
    def wal_bytes(self) -> int:
        """The size limit of the WAL."""
        return min(self.max_disk_bytes // 8, 64 << 20)

    @property
    def reserved_bytes(self) -> int:
        """The disk space that ingestion leaves free, because deleting spans also needs space."""
        return min(self.wal_bytes, 16 << 20)

    @property
    def database_bytes(self) -> int:
        """The limit minus the space for the WAL and for the spans that arrive between two retention passes."""
        return self.max_disk_bytes - 3 * self.wal_bytes


class Database:
    """The migrated database in `directory`. It holds an exclusive lock on `directory` until it is closed."""

    def __init__(self, directory: Path, budget: DiskBudget) -> None:
        self.directory, self.budget = directory, budget
        self._path = directory / "spans.db"
        self._idle_readers: SimpleQueue[sqlite3.Connection] = SimpleQueue()
        with ExitStack() as cleanup:
            try:
                self._prepare_directory()
                cleanup.enter_context(FileLock(directory / "lock", timeout=0, mode=0o600, thread_local=False))
                self._prepare_database_file()
                # Closing any descriptor of the file releases SQLite's locks, so this one outlives the connections.
                self.file_descriptor = cleanup.enter_context(self._path.open("r+b", buffering=0)).fileno()
                self.write_connection = cleanup.enter_context(closing(self._open_connection()))
                version = read_format_version(self.write_connection, directory)
                self._configure_write_connection(is_new=version == 0)
                apply_migrations(self.write_connection, directory, version)
            except Timeout:
                raise StartupError(f"Another sidecar is using {directory}. Stop it, or pass another --data.") from None
            except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
                if is_corruption_error(error):
                    raise StartupError(str(CorruptionError(directory, error))) from None
                raise StartupError(f"Cannot use {directory} for data: {error}. Pass another --data.") from None
            self._cleanup = cleanup.pop_all()

    @contextmanager
    def open_snapshot(self) -> Iterator[sqlite3.Connection]:
        """Yield a read-only connection that sees one committed state. The WAL cannot shrink while it is open."""
        try:
            db = self._idle_readers.get_nowait()
        except Empty:
            db = self._open_connection()
            db.executescript("PRAGMA query_only = ON; PRAGMA cache_size = -1000; PRAGMA temp_store = MEMORY")
        try:
            db.execute("BEGIN")
            yield db
        except Exception as error:
            if is_corruption_error(error):
                raise CorruptionError(self.directory, error) from None
            raise
        finally:
            roll_back_transaction(db)
            self._idle_readers.put(db)

    def get_wal_size(self) -> int:
        """Return the size of the WAL file in bytes."""
        return self._path.with_name(f"{self._path.name}-wal").stat().st_size

    def get_free_bytes(self) -> int:
        """Return the disk space that remains after the WAL is checkpointed. Only the writer may call it."""
        growth: int = fetch_value(self.write_connection, "PRAGMA page_count") * PAGE_SIZE - self._path.stat().st_size
        return shutil.disk_usage(self._path).free - max(growth, 0)

    def close(self) -> None:
        """Close the idle connections and release the directory lock."""
        while not self._idle_readers.empty():
            self._idle_readers.get().close()
        self._cleanup.close()

    def _prepare_directory(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        check_format_file(self.directory)
        # A shared directory, such as /tmp, keeps its mode. The store's files are private in either case.
        if all(path.name in _STORE_FILES for path in self.directory.iterdir()):
            self.directory.chmod(0o700)

    def _prepare_database_file(self) -> None:
        format_path = self.directory / FORMAT_FILE
        if not self._path.exists():
            # With a stale format file, a crash before the first write would look like a truncated database.
            format_path.unlink(missing_ok=True)
        elif format_path.exists() and not self._path.stat().st_size:
            # SQLite would treat the empty file as a new database, and discard its WAL.
            raise StartupError(str(CorruptionError(self.directory, "spans.db is empty")))
        self._path.touch(mode=0o600)

    def _open_connection(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, autocommit=True, check_same_thread=False, timeout=1)

    def _configure_write_connection(self, is_new: bool) -> None:
        if is_new:
            self.write_connection.executescript(f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL")
        self.write_connection.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            PRAGMA fullfsync = ON;
            PRAGMA secure_delete = FAST;
            PRAGMA temp_store = MEMORY;
            PRAGMA cache_size = -32000;
            PRAGMA wal_autocheckpoint = {self.budget.wal_bytes // PAGE_SIZE // 2};
            PRAGMA journal_size_limit = {self.budget.wal_bytes};
        """)


def roll_back_transaction(db: sqlite3.Connection) -> None:
    """Roll back the transaction of `db`, unless SQLite already did so after an error."""
    if db.in_transaction:
        db.execute("ROLLBACK")


class UnreadableRowError(Exception):
    """A row does not have the format in which it was written."""


def is_corruption_error(error: BaseException) -> bool:
    """Return whether `error`, raised while accessing the database, means that stored data is corrupt."""
    if not isinstance(error, sqlite3.DatabaseError):
        return isinstance(error, UnreadableRowError | ZstdError | JSONDecodeError | UnicodeDecodeError)
    # The sqlite3 module's error for invalid UTF-8 has no error code, so only its message identifies it.
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or str(error).startswith("Could not decode")
