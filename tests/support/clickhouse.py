"""The embedded ClickHouse engine. A process can run only one, so tests share it and have a database each."""

import atexit
import shutil
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

lazy import chdb

from adktrace.sidecar.storage.clickhouse.location import ClickHouseLocation

_database_names = set()


@cache
def start_engine():
    """Return the engine's directory, and a connection that keeps it running until the process exits."""
    directory = Path(tempfile.mkdtemp(prefix="adktrace-clickhouse-")).resolve()
    connection = chdb.connect(str(directory))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    atexit.register(connection.close)
    return directory, connection


def run_query(sql, output_format="TabSeparatedRaw"):
    return start_engine()[1].query(sql, output_format).bytes()


def get_location(key):
    """Return the database that `key`, such as a test's temporary directory, identifies."""
    name = f"test_{blake2b(str(key).encode(), digest_size=8).hexdigest()}"
    _database_names.add(name)
    return ClickHouseLocation.from_directory(start_engine()[0], name)


@contextmanager
def drop_new_databases():
    """Drop the databases that the block creates, because every table has background tasks."""
    earlier_names = set(_database_names)
    yield
    for name in _database_names - earlier_names:
        _database_names.remove(name)
        run_query(f"DROP DATABASE IF EXISTS {name} SYNC")


def read_database_bytes(location):
    """Return the files of the database at `location`, followed by every row that its tables hold."""
    parts = []
    query = f"SELECT name, data_paths[1] FROM system.tables WHERE database = '{location.database}' AND has_own_data"
    for table, directory in (line.split("\t") for line in run_query(query).decode().splitlines()):
        parts.append(run_query(f"SELECT * FROM {location.database}.{table}", "RowBinary"))
        for path in Path(directory).rglob("*"):
            # A background merge may remove a file.
            with suppress(FileNotFoundError, IsADirectoryError):
                parts.append(path.read_bytes())
    return b"".join(parts)
