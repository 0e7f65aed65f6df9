import random

import pytest

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.storage.sqlite import eraser, erasure, unused_bytes
from adktrace.sidecar.storage.sqlite.step_rows import STEP_TABLES
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.storage.helpers import build_turn_spans, read_recoverable_bytes, write_spans
from tests.support.spans import TurnSpans, build_request

MARKER = b"deleted-data-3318"


def test_every_table_is_classified_once(tmp_path):
    with SqliteStore(tmp_path) as store, store.open_snapshot() as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
    groups = (erasure.TURN_TABLES, erasure.TRACE_TABLES, STEP_TABLES, erasure.CUSTOM_TABLES, erasure.RETAINED_TABLES)
    assert sorted(table for group in groups for table in group) == sorted(tables)


@pytest.mark.parametrize("seed", range(3))
def test_previously_deleted_rows_are_overwritten_and_others_are_intact(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(unused_bytes, "_PAGES_PER_PASS", 100)
    rng = random.Random(seed)

    def build_value(is_deleted):
        size = rng.choice([20, 300, 1500, 4200, 9000]) + rng.randrange(500)
        return rng.randbytes(4) + (MARKER * (size // len(MARKER)) if is_deleted else rng.randbytes(size))

    def insert_and_delete_rows(transaction):
        # Without secure_delete, every kind of unused byte holds old data.
        db = transaction.db
        db.execute("PRAGMA secure_delete = OFF")
        db.execute("CREATE TABLE scratch (id INTEGER PRIMARY KEY, value BLOB UNIQUE, is_deleted)")
        for _ in range(4):
            rows = [(rng.getrandbits(60), build_value(index % 2), index % 2) for index in range(200)]
            db.executemany("INSERT INTO scratch VALUES (?, ?, ?)", rows)
            db.execute("DELETE FROM scratch WHERE is_deleted")
        return db.execute("SELECT * FROM scratch ORDER BY value").fetchall()

    with SqliteStore(tmp_path) as store:
        expected_rows = store.submit_write(insert_and_delete_rows).result()
        assert MARKER in read_recoverable_bytes(tmp_path)
        store.erase_user("nobody")
        assert MARKER not in read_recoverable_bytes(tmp_path)
        # Pages that the writer had cached must not bring the old bytes back.
        store.submit_write(lambda transaction: transaction.db.execute("UPDATE scratch SET is_deleted = 1")).result()
        assert MARKER not in read_recoverable_bytes(tmp_path)
    with SqliteStore(tmp_path) as store, store.open_snapshot() as db:
        assert db.execute("SELECT id, value, 0 FROM scratch ORDER BY value").fetchall() == expected_rows


def test_spans_are_stored_between_the_steps_of_an_erasure(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(unused_bytes, "_PAGES_PER_PASS", 10)
    writes = []

    def write_and_zero_bytes(*arguments):
        assert all(write.done() for write in writes)
        writes.append(store.write_request(build_request(TurnSpans(rng, "bob").add_typical_steps().spans)))
        return unused_bytes.zero_unused_bytes(*arguments)

    monkeypatch.setattr(eraser, "zero_unused_bytes", write_and_zero_bytes)
    with SqliteStore(tmp_path) as store:
        write_spans(store, build_turn_spans(rng, 100))
        assert store.erase_user("ada").turns == 100
        assert len(writes) > 1
        assert {write.result().accepted for write in writes} == {8}


def test_open_reader_fails_the_erasure_until_it_is_repeated(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(eraser, "_READER_TIMEOUT_SECONDS", 0)
    with SqliteStore(tmp_path) as store:
        write_spans(store, TurnSpans(rng, MARKER.decode()).add_typical_steps().spans)
        with store.open_snapshot() as db:
            db.execute("SELECT * FROM turns").fetchall()
            with pytest.raises(UnavailableError, match="a reader"):
                store.erase_user(MARKER.decode())
        store.erase_user(MARKER.decode())
        assert MARKER not in read_recoverable_bytes(tmp_path)
