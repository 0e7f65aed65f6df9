"""The forwarding cursors and sampled traces. Every stored span is counted once for each destination."""

import sqlite3
from collections.abc import Collection, Mapping, Sequence

from adktrace.metrics.definitions import FORWARDED_SPANS
from adktrace.sidecar.storage.base import FORWARDING_RESULTS, Checkpoint
from adktrace.sidecar.storage.sqlite.batches import get_end_position, get_start_position
from adktrace.sidecar.storage.sqlite.sql import execute_in, fetch_value, insert_rows
from adktrace.sidecar.storage.sqlite.transaction import Transaction
lazy from adktrace.sidecar.storage.results.steps import Delivery


def get_cursor(db: sqlite3.Connection, destination: str) -> int:
    """Return the cursor of `destination`. A new destination starts before the oldest stored span."""
    position = fetch_value(db, "SELECT position FROM cursors WHERE destination = ?", destination)
    return get_start_position(db) if position is None else int(position)


def get_backlog_size(db: sqlite3.Connection, destination: str) -> int:
    """Return the number of spans after the cursor of `destination`."""
    return get_end_position(db) - get_cursor(db, destination)


def get_delivery(db: sqlite3.Connection, trace_id: bytes, destinations: Sequence[str]) -> Delivery:
    """Return whether `trace_id` is stored, and whether each cursor of `destinations` has passed its last batch."""
    position = fetch_value(db, "SELECT max(batch) FROM pieces WHERE trace_id = ?", trace_id)
    is_stored = position is not None
    return Delivery(is_stored, {name: is_stored and get_cursor(db, name) >= position for name in destinations})


def get_sampled_trace_ids(db: sqlite3.Connection, destination: str, trace_ids: Collection[bytes]) -> set[bytes]:
    """Return those of `trace_ids` that were sampled for `destination`."""
    rows = execute_in(db, "SELECT trace_id, destination FROM kept_traces WHERE trace_id", trace_ids)
    return {trace_id for trace_id, row_destination in rows if row_destination == destination}


def register_destination(transaction: Transaction, destination: str) -> None:
    """Create the counters of `destination` at zero."""
    for result in FORWARDING_RESULTS:
        transaction.metric_delta.counts[FORWARDED_SPANS, destination, result] += 0


def save_checkpoints(transaction: Transaction, destination: str, checkpoints: Sequence[Checkpoint]) -> None:
    """Apply those of `checkpoints` that lie after the cursor of `destination`."""
    saved_position = get_cursor(transaction.db, destination)
    for checkpoint in checkpoints:
        if checkpoint.position <= saved_position:
            continue
        _advance_cursor(transaction, destination, checkpoint.position, checkpoint.result_counts)
        rows = [(trace_id, destination, checkpoint.position) for trace_id in checkpoint.sampled_trace_ids]
        insert_rows(transaction.db, "INSERT OR REPLACE INTO kept_traces", rows)
        if checkpoint.backfilled_count:
            transaction.metric_delta.counts[FORWARDED_SPANS, destination, "recalled"] += checkpoint.backfilled_count


def skip_expired_spans(transaction: Transaction, destinations: Sequence[str]) -> None:
    """Advance the cursors of `destinations` past deleted spans, and count those spans as expired."""
    db = transaction.db
    start_position = get_start_position(db)
    for destination in destinations:
        db.execute("INSERT OR IGNORE INTO cursors VALUES (?, ?)", (destination, start_position))
        expired_count = start_position - get_cursor(db, destination)
        _advance_cursor(transaction, destination, start_position, {"expired": expired_count})
    db.execute("DELETE FROM kept_traces WHERE position <= ?", (start_position,))


def _advance_cursor(
    transaction: Transaction, destination: str, position: int, result_counts: Mapping[str, int]
) -> None:
    """Move the cursor to `position`, and count at most the spans that it passes.

    If retention moved the cursor in the meantime, it counted those spans as expired, and they must not count again.
    """
    remaining_count = position - get_cursor(transaction.db, destination)
    if remaining_count <= 0:
        return
    transaction.db.execute(
        "INSERT INTO cursors VALUES (?, ?) ON CONFLICT DO UPDATE SET position = excluded.position",
        (destination, position),
    )
    for result, span_count in result_counts.items():
        increment = min(span_count, remaining_count)
        transaction.metric_delta.counts[FORWARDED_SPANS, destination, result] += increment
        remaining_count -= increment
