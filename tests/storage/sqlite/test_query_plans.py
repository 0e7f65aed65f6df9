"""Indexed queries execute about as many SQLite instructions in a small store as in one twice its size."""

import random

import pytest

from adktrace.sidecar.storage.queries import ArtifactQuery, OverviewQuery, PermissionQuery, SessionQuery, TurnQuery
from adktrace.sidecar.storage.sqlite.block_writer import save_missing_block
from adktrace.sidecar.storage.sqlite.ids import PARTITION_BITS
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.storage.helpers import write_spans
from tests.support.spans import TurnSpans

BLOCK_SIZE = 1 << PARTITION_BITS
TARGET = TurnSpans(random.Random(0), user="target").add_typical_steps()

QUERIES = {
    "turn id": lambda store: store.get_turn(TARGET.turn_id),
    "invocation id": lambda store: store.find_turns(TARGET.invocation_id),
    "trace id": lambda store: store.find_turns(TARGET.trace_id.hex()),
    "first page": lambda store: store.list_turns(TurnQuery()).turns,
    "old page": lambda store: store.list_turns(TurnQuery(cursor=f"{TARGET.start_ns + 1}-0")).turns,
    "rare user": lambda store: store.list_turns(TurnQuery(user="target")).turns,
    "session": lambda store: store.get_session(SessionQuery(session=TARGET.session)),
    "permissions": lambda store: store.list_permission_decisions(PermissionQuery()).decisions,
    "artifact": lambda store: store.get_artifact_history(
        ArtifactQuery(name="report.md", user="target", session=TARGET.session)
    ),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    rng = random.Random(1)
    with SqliteStore(tmp_path_factory.mktemp("small")) as small, SqliteStore(tmp_path_factory.mktemp("large")) as large:
        for store, turn_count in ((small, BLOCK_SIZE + 200), (large, 2 * BLOCK_SIZE + 200)):
            write_spans(store, TARGET.spans)
            turns = [TurnSpans(rng) for _ in range(turn_count)]
            for turn in turns[::10]:
                turn.add_permission()
                turn.add_artifact()
            for turn in turns:
                turn.add_root()
            write_spans(store, [span for turn in turns for span in turn.spans])
            store.submit_write(lambda transaction: save_missing_block(transaction.db)).result()
        yield small, large


def get_pooled_connection(store):
    """Return the connection that every query uses as long as only one thread reads."""
    with store.open_snapshot() as db:
        return db


def count_instructions(store, query):
    ticks = []
    assert query(store)
    db = get_pooled_connection(store)
    db.set_progress_handler(lambda: ticks.append(1), 1)
    query(store)
    db.set_progress_handler(None, 1)
    return len(ticks)


@pytest.mark.parametrize("name", QUERIES)
def test_instruction_count_does_not_grow_with_store_size(stores, name):
    small_count, large_count = (count_instructions(store, QUERIES[name]) for store in stores)
    # A lookup by checksum probes each partition once.
    assert large_count < 1.1 * small_count + 30


def test_totals_read_no_row_of_a_stored_block(stores):
    small_count, large_count = (
        count_instructions(store, lambda store: store.get_overview(OverviewQuery())) for store in stores
    )
    assert large_count - small_count < BLOCK_SIZE
