import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.storage.sqlite import migrations
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.storage.helpers import build_turn_spans, get_samples, read_stored_spans, write_spans

CURRENT_MIGRATIONS = migrations.MIGRATIONS
CURRENT_VERSION = len(CURRENT_MIGRATIONS)

# The migration fails if it runs twice. Its small cache spills uncommitted pages into the WAL.
MIGRATION_START = "PRAGMA cache_size = 1; CREATE TABLE backup AS SELECT * FROM batches; DELETE FROM batches;"
MIGRATION_END = "INSERT INTO batches SELECT * FROM backup;"

KILLED_PROGRAM = f"""
import os, signal, sys
from pathlib import Path
from adktrace.sidecar.storage.sqlite import migrations
from adktrace.sidecar.storage.sqlite.store import SqliteStore

def kill_at(point):
    if point == sys.argv[2]:
        os.kill(os.getpid(), signal.SIGKILL)

def migrate(db):
    db.executescript({MIGRATION_START!r})
    kill_at("during migration")
    db.executescript({MIGRATION_END!r})
    db.set_trace_callback(lambda statement: statement == "COMMIT" and kill_at("before commit"))

def audit_event(event, args):
    if event in ("open", "os.rename") and str(args[0]).endswith(migrations.TEMPORARY_FORMAT_FILE):
        kill_at("after commit" if event == "open" else "before format file rename")

migrations.MIGRATIONS += (migrate,)
sys.addaudithook(audit_event)
SqliteStore(Path(sys.argv[1]))
"""


def copy_batches(db):
    db.executescript(MIGRATION_START + MIGRATION_END)


def read_versions(directory):
    with closing(sqlite3.connect(directory / "spans.db")) as db:
        [(database_version,)] = db.execute("PRAGMA user_version")
    return database_version, int((directory / "format").read_text())


def read_contents(directory):
    with SqliteStore(directory) as store:
        return read_stored_spans(store), get_samples(store)


def run_killed_migration(directory, kill_point):
    process = subprocess.run([sys.executable, "-c", KILLED_PROGRAM, directory, kill_point], timeout=120)
    assert process.returncode == -signal.SIGKILL


@pytest.fixture
def contents(tmp_path, rng):
    """The contents of a store in `tmp_path` that has the current format."""
    with SqliteStore(tmp_path) as store:
        write_spans(store, build_turn_spans(rng, 200))
    return read_contents(tmp_path)


def test_migration_is_applied_once(tmp_path, contents, monkeypatch):
    monkeypatch.setattr(migrations, "MIGRATIONS", (*CURRENT_MIGRATIONS, copy_batches))
    assert [read_contents(tmp_path) for _ in range(2)] == [contents] * 2
    assert read_versions(tmp_path) == (CURRENT_VERSION + 1, CURRENT_VERSION + 1)


def test_failed_migration_is_rolled_back(tmp_path, contents, monkeypatch):
    def fail_migration(db):
        db.executescript(f"{MIGRATION_START} SELECT * FROM missing_table")

    with monkeypatch.context() as patch:
        patch.setattr(migrations, "MIGRATIONS", (*CURRENT_MIGRATIONS, fail_migration))
        with pytest.raises(StartupError, match="missing_table"):
            SqliteStore(tmp_path)
    assert read_versions(tmp_path) == (CURRENT_VERSION, CURRENT_VERSION)
    assert read_contents(tmp_path) == contents


@pytest.mark.parametrize(
    ("kill_point", "is_committed"),
    [
        ("during migration", False),
        ("before commit", False),
        ("after commit", True),
        ("before format file rename", True),
    ],
)
def test_sigkill_during_upgrade_loses_nothing(tmp_path, contents, monkeypatch, kill_point, is_committed):
    run_killed_migration(tmp_path, kill_point)
    if is_committed:
        with pytest.raises(StartupError, match=f"format {CURRENT_VERSION + 1}"):
            SqliteStore(tmp_path)
    else:
        assert read_contents(tmp_path) == contents
    assert read_versions(tmp_path) == (CURRENT_VERSION + is_committed, CURRENT_VERSION)

    monkeypatch.setattr(migrations, "MIGRATIONS", (*CURRENT_MIGRATIONS, copy_batches))
    assert read_contents(tmp_path) == contents
    assert read_versions(tmp_path) == (CURRENT_VERSION + 1, CURRENT_VERSION + 1)
    assert not (tmp_path / migrations.TEMPORARY_FORMAT_FILE).exists()


def test_sigkill_during_creation_leaves_a_usable_store(tmp_path, rng, monkeypatch):
    run_killed_migration(tmp_path, "during migration")
    monkeypatch.setattr(migrations, "MIGRATIONS", (*CURRENT_MIGRATIONS, copy_batches))
    with SqliteStore(tmp_path) as store:
        assert write_spans(store, build_turn_spans(rng, 1)).accepted == 8
    assert read_versions(tmp_path) == (CURRENT_VERSION + 1, CURRENT_VERSION + 1)
