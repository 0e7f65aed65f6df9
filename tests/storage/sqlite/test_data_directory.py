import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from adktrace.sidecar.storage.write_queue import MAX_QUEUED_BYTES
from tests.storage.helpers import build_turn_spans, read_stored_spans, sum_samples, write_spans
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans, build_request


def test_data_directory_is_private(tmp_path, rng):
    tmp_path.chmod(0o755)
    with SqliteStore(tmp_path) as store:
        write_spans(store, TurnSpans(rng).add_typical_steps().spans)
        assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [tmp_path, *tmp_path.iterdir()]} == {0}


def test_shared_directory_keeps_its_mode(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    SqliteStore(tmp_path).close()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, tmp_path / "spans.db")] == [0o755, 0o600]


def test_locked_directory_raises_startup_error(store, tmp_path):
    with pytest.raises(StartupError, match="Another sidecar is using"):
        SqliteStore(tmp_path)


def test_newer_format_file_is_rejected_without_modification(tmp_path):
    SqliteStore(tmp_path).close()
    (tmp_path / "format").write_text("99\n")
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}
    with pytest.raises(StartupError, match="format 99"):
        SqliteStore(tmp_path)
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()} == before


def test_newer_database_without_format_file_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "spans.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(StartupError, match="format 99"):
        SqliteStore(tmp_path)


def test_unusable_directory_is_named_in_the_error(tmp_path):
    (tmp_path / "data").touch()
    with pytest.raises(StartupError, match=r"Cannot use .*data"):
        SqliteStore(tmp_path / "data")


def test_full_queue_raises_unavailable_error(store, rng):
    turn = TurnSpans(rng)
    turn.add_tool_call(attributes={"filler": "x" * MAX_QUEUED_BYTES})
    release = threading.Event()
    store.submit_write(lambda _: release.wait())
    large = store.write_request(build_request(turn.spans))
    with pytest.raises(UnavailableError, match="busy"):
        store.write_request(b"")
    release.set()
    assert large.result().accepted == 1


def test_a_failed_commit_counts_nothing_and_the_store_recovers(store, rng):
    def limit_pages(pages):
        store.submit_write(
            lambda transaction: transaction.db.execute(f"PRAGMA max_page_count = {pages}").fetchall()
        ).result()

    spans = build_turn_spans(rng, 200)
    limit_pages(1)
    with pytest.raises(UnavailableError, match="disk is full"):
        write_spans(store, spans)
    assert "disk is full" in store.get_health_error()
    assert sum_samples(store, "model_calls_total") == 0

    limit_pages(10**6)
    wait_until(lambda: store.get_health_error() is None)
    assert write_spans(store, spans).accepted == len(read_stored_spans(store)) == 1600
    assert sum_samples(store, "model_calls_total") == 600
