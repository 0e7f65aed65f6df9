import shutil
from types import SimpleNamespace

import pytest

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.database import DiskBudget
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from adktrace.sidecar.storage.sqlite.text_index import reclaim_index_space
from tests.storage.helpers import FakeClock, build_turn_spans, find_turn, read_stored_spans, sum_samples, write_spans
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans

MIB = 1 << 20


def get_directory_size(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


def test_expiry_empties_every_table_and_shrinks_the_file(tmp_path, rng, clock):
    with SqliteStore(tmp_path, StoreOptions(retention_seconds=100, clock=clock)) as store:
        failing_turn = TurnSpans(rng)
        failing_turn.add_permission()
        failing_turn.add_tool_call(outcome="error")
        write_spans(store, build_turn_spans(rng, 2000) + failing_turn.spans)
        assert get_directory_size(tmp_path) > MIB
        clock.now += 200
        wait_until(lambda: get_directory_size(tmp_path) < MIB // 2)
        # The text index is merged over several maintenance passes.
        wait_until(lambda: not store.submit_write(lambda transaction: reclaim_index_space(transaction.db)).result())
        with store.open_snapshot() as db:
            tables = [
                name for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage")
            ]
            filled = {name for name in tables if db.execute(f"SELECT 1 FROM {name}").fetchone()}
        assert filled == {"series", "sqlite_sequence", "text_sizes", "turn_text_config", "turn_text_data"}
        with store.open_snapshot() as db:
            # An empty text index has two records of bookkeeping.
            assert db.execute("SELECT count(*) FROM turn_text_data").fetchone() == (2,)


@pytest.mark.parametrize("padding_bytes", [0, 2000])
def test_disk_limit_is_enforced_and_unsent_spans_count_as_expired(tmp_path, rng, padding_bytes):
    with SqliteStore(tmp_path, StoreOptions(max_disk_bytes=4 * MIB, destinations=("remote",))) as store:
        sent = 0
        while sent * (100 + padding_bytes) < 8 * MIB:
            turn = TurnSpans(rng)
            for _ in range(50):
                turn.add_tool_call(attributes={"noise": rng.randbytes(padding_bytes)})
            sent += write_spans(store, turn.spans + build_turn_spans(rng, 0 if padding_bytes else 60)).accepted
            assert get_directory_size(tmp_path) <= 4 * MIB
        store.close()
    with SqliteStore(tmp_path, StoreOptions(destinations=("remote",))) as store:
        retained_count = len(read_stored_spans(store))
        assert find_turn(store, turn.turn_id).tool_calls == 50
        assert sent // 10 < retained_count < sent
        assert (
            sum_samples(store, "sidecar_forwarded_spans_total", destination="remote", result="expired")
            == sent - retained_count
        )
        assert store.get_backlog_size("remote") == retained_count


def test_lower_disk_limit_deletes_a_bounded_excess(tmp_path, rng):
    with SqliteStore(tmp_path) as store:
        for _ in range(40):
            turns = [TurnSpans(rng) for _ in range(100)]
            write_spans(store, [span for turn in turns for span in (turn.add_permission(), turn.add_root())])
    options = StoreOptions(max_disk_bytes=get_directory_size(tmp_path))
    budget = DiskBudget(options.max_disk_bytes)
    with SqliteStore(tmp_path, options) as store:
        wait_until(lambda: get_directory_size(tmp_path) <= budget.database_bytes + budget.wal_bytes)
        assert 8000 * 0.4 < len(read_stored_spans(store)) < 8000 * 0.7


def test_retention_frees_space_on_a_full_disk(tmp_path, rng, monkeypatch):
    clock, disk = FakeClock(), 3 * MIB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk - get_directory_size(tmp_path)))
    with SqliteStore(tmp_path, StoreOptions(retention_seconds=100, max_disk_bytes=8 * MIB, clock=clock)) as store:

        def fill_disk():
            for _ in range(200):
                write_spans(store, [TurnSpans(rng).add_tool_call(attributes={"noise": rng.randbytes(50_000)})])

        with pytest.raises(UnavailableError, match="No space left"):
            fill_disk()
        assert disk // 2 < get_directory_size(tmp_path) < disk - MIB // 2
        clock.now += 200
        wait_until(lambda: store.get_health_error() is None)
        assert write_spans(store, build_turn_spans(rng, 1)).accepted == 8


def test_turns_with_spans_are_retained_when_the_clock_moves_backwards(tmp_path, rng, clock):
    with SqliteStore(tmp_path, StoreOptions(max_disk_bytes=2 * MIB, clock=clock)) as store:
        turns = []
        for number in range(40):
            clock.now -= 1000
            turns.append(TurnSpans(rng, agent=f"clerk{number}"))
            write_spans(store, [turns[-1].add_tool_call(attributes={"noise": rng.randbytes(50_000)})])
        listed = {turn.trace_id for turn in turns if find_turn(store, turn.turn_id)}
        assert listed >= {span.trace_id for span in read_stored_spans(store)} != set()


def test_steps_without_a_turn_expire(tmp_path, rng, clock):
    with SqliteStore(tmp_path, StoreOptions(retention_seconds=100, clock=clock)) as store:
        turn = TurnSpans(rng)
        turn.turn_id = ""
        write_spans(store, [turn.add_tool_call(), turn.add_permission(tool="")])

        def count_rows():
            with store.open_snapshot() as db:
                return [len(db.execute(f"SELECT * FROM {table}").fetchall()) for table in tables]

        tables = ("tool_hours", "permission_waits")
        assert count_rows() == [1, 1]
        clock.now += 200
        wait_until(lambda: count_rows() == [0, 0])
