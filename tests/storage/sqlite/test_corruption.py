import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.storage.base import CorruptionError
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.database import PAGE_SIZE
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.storage.helpers import FakeClock, corrupt_stored_batch, write_spans
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans

CORRUPTION_MESSAGE = r"^The data in .* is corrupt: .+\. Restore the directory"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("original"), random.Random(3)
    turns = [TurnSpans(rng).add_typical_steps() for _ in range(300)]
    with SqliteStore(directory, StoreOptions(clock=FakeClock())) as store:
        for start in range(0, 300, 100):
            write_spans(store, [span for turn in turns[start : start + 100] for span in turn.spans])
    return directory, turns


@pytest.fixture
def data_directory(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


def zero_root_page(directory, table):
    with closing(sqlite3.connect(directory / "spans.db")) as db:
        [(page,)] = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", (table,))
    with (directory / "spans.db").open("r+b") as file:
        file.seek((page - 1) * PAGE_SIZE)
        file.write(bytes(PAGE_SIZE))


@pytest.mark.parametrize("size", [0, 50, PAGE_SIZE, 20 * PAGE_SIZE + 7])
def test_truncated_database_is_rejected_without_modification(data_directory, size):
    start = (data_directory / "spans.db").read_bytes()[:size]
    (data_directory / "spans.db").write_bytes(start)
    with pytest.raises(StartupError, match=CORRUPTION_MESSAGE):
        SqliteStore(data_directory)
    assert (data_directory / "spans.db").read_bytes() == start


@pytest.mark.parametrize("state", ["'[1'", "'[1]'", "CAST(x'5bff5d' AS TEXT)"])
def test_undecodable_series_raises_startup_error(data_directory, state):
    with closing(sqlite3.connect(data_directory / "spans.db")) as db, db:
        db.execute(f"UPDATE series SET state = {state} WHERE rowid = 2")
    with pytest.raises(StartupError, match=CORRUPTION_MESSAGE):
        SqliteStore(data_directory)


def test_corruption_during_write_fails_it_and_is_logged_once(data_directory, rng, caplog):
    zero_root_page(data_directory, "pieces_by_trace")
    with SqliteStore(data_directory, StoreOptions(clock=FakeClock())) as store:
        with pytest.raises(UnavailableError, match=CORRUPTION_MESSAGE):
            write_spans(store, TurnSpans(rng).add_typical_steps().spans)
        store.close()
    assert [record.getMessage().count("is corrupt") for record in caplog.records] == [1]


def test_checksum_mismatch_raises_corruption_error(data_directory, original):
    first, last = original[1][0], original[1][-1]
    corrupt_stored_batch(data_directory, 800)
    with SqliteStore(data_directory, StoreOptions(clock=FakeClock())) as store:
        with pytest.raises(CorruptionError):
            store.get_turn(first.turn_id)
        with pytest.raises(CorruptionError):
            store.read_batches(0)
        assert len(store.get_turn(last.turn_id).spans) == 8
        assert store.get_health_error() is None


@pytest.mark.parametrize("table", ["batches", "pieces", "turns", "shapes", "lookups", "series", "sqlite_sequence"])
def test_zeroed_table_is_reported_as_corruption(data_directory, table):
    zero_root_page(data_directory, table)
    clock = FakeClock()
    try:
        with SqliteStore(data_directory, StoreOptions(retention_seconds=100, clock=clock)) as store:
            clock.now += 200
            health_error = wait_until(lambda: store.get_health_error())
    except StartupError as error:
        health_error = str(error)
    assert "is corrupt" in health_error
