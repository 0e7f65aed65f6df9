"""The `tombstones` table, and the physical deletion of the rows that it marks."""

import time
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.span_rows import SpanRow
from adktrace.sidecar.storage.clickhouse.sql import split_into_chunks
from adktrace.sidecar.storage.erasure import TombstoneKind, compute_tombstone, find_erased_spans

_PART_REMOVAL_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.1


def count_tombstones(db: Database) -> int:
    """Return a number that grows with every erasure."""
    return int(db.fetch_column(t"SELECT count() FROM tombstones")[0])


def save_tombstones(db: Database, ids: Iterable[tuple[TombstoneKind, bytes | str]]) -> None:
    """Mark `ids` as erased."""
    db.insert_rows("tombstones", {"digest": "FixedString(16)"}, [(compute_tombstone(*id),) for id in ids])


def find_erased_turn_ids(db: Database, turn_ids: Iterable[str]) -> set[str]:
    """Return those of `turn_ids` that were erased."""
    ids_by_digest = {compute_tombstone("turn", id): id for id in turn_ids}
    return {ids_by_digest[digest] for digest in _find_tombstones(db, ids_by_digest)}


def exclude_erased_rows(db: Database, rows: Sequence[SpanRow]) -> list[SpanRow]:
    """Return those of `rows` that belong to nothing erased."""
    turn_ids = find_erased_turn_ids(db, {row.turn_id for row in rows if row.report})
    spans = find_erased_spans([row.parsed for row in rows if row.parsed], partial(_find_tombstones, db))
    return [row for row in rows if row.turn_id not in turn_ids and (row.key[0], row.key[2]) not in spans]


def purge_rows(db: Database, rows: Collection[SpanRow], turn_ids: Iterable[str] = ()) -> None:
    """Delete `rows`, and the summaries of those of their turns and of `turn_ids` that were erased."""
    candidate_ids = {*turn_ids, *(row.turn_id or row.key[0].hex() for row in rows)}
    # A repeated erasure finds the user by the spans, so they are deleted last.
    for chunk in split_into_chunks(find_erased_turn_ids(db, candidate_ids)):
        db.execute_statement(t"ALTER TABLE turns DELETE WHERE turn_id IN {chunk}")
    for keys in split_into_chunks(row.key[0] + row.key[2] for row in rows):
        db.execute_statement(t"ALTER TABLE spans DELETE WHERE concat(trace_id, span_id) IN {keys}")


def wait_for_part_removal(db: Database) -> None:
    """Return once the data parts that deletions have replaced are removed from the disk."""
    query = (
        t"SELECT concat(table, '/', name) FROM system.parts WHERE database = currentDatabase() AND _state != 'Active'"
    )
    parts, deadline = set(db.fetch_column(query)), time.monotonic() + _PART_REMOVAL_TIMEOUT_SECONDS
    while parts:
        if time.monotonic() > deadline:
            raise UnavailableError("ClickHouse has not removed the erased data yet, because a query still reads it.")
        time.sleep(_POLL_INTERVAL_SECONDS)
        parts &= set(db.fetch_column(query))


def _find_tombstones(db: Database, digests: Iterable[bytes]) -> set[bytes]:
    return {
        digest
        for chunk in split_into_chunks(digests)
        for digest in db.fetch_column(t"SELECT digest FROM tombstones WHERE digest IN {chunk:Array(FixedString(16))}")
    }
