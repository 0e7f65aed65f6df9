"""Deletes the oldest spans by age and by size, and returns their space to the file system."""

import sqlite3

from adktrace.sidecar.storage.sqlite.batches import get_end_position, get_start_position
from adktrace.sidecar.storage.sqlite.database import PAGE_SIZE, Database
from adktrace.sidecar.storage.sqlite.deduplication import unindex_segments
from adktrace.sidecar.storage.sqlite.ids import PARTITION_BITS
from adktrace.sidecar.storage.sqlite.label_rows import delete_unused_labels
from adktrace.sidecar.storage.sqlite.sql import fetch_rows, fetch_value, get_last_id
from adktrace.sidecar.storage.sqlite.step_rows import STEP_TABLES
from adktrace.sidecar.storage.sqlite.text_index import delete_documents, reclaim_index_space
from adktrace.sidecar.storage.sqlite.third_party_traces import count_expiring_traces, delete_trace_rows
from adktrace.sidecar.storage.sqlite.transaction import Transaction
from adktrace.sidecar.storage.turn_summary import MAX_INT64

_MAX_SPANS_PER_PASS = 50_000
_MAX_PAGES_PER_PASS = 4096
# The most WAL space that deleting one span or moving one page needs. On a nearly full disk, a pass does less.
_WAL_BYTES_PER_ITEM = 4 * PAGE_SIZE


def delete_expired_spans(database: Database, transaction: Transaction, cutoff_time: float) -> bool:
    """Delete a bounded number of spans that arrived by `cutoff_time` or exceed the disk budget.

    Return whether more remain to be deleted.
    """
    db, budget = database.write_connection, database.budget
    # In SQLite 3.37, a merge omits the deletions of its own transaction, so it comes first.
    is_merging = reclaim_index_space(db)
    used_bytes = _get_used_bytes(db)
    excess_bytes = used_bytes - budget.database_bytes
    # Deleting slightly more than necessary amortizes the fixed cost of a pass.
    bytes_to_free = excess_bytes + budget.wal_bytes // 2 if excess_bytes > 0 else 0
    # Spans differ in size and in their index rows. Stopping at the lower of two estimates avoids deleting too many.
    target_count = (get_end_position(db) - get_start_position(db)) * bytes_to_free / used_bytes
    max_count = _limit_by_free_space(_MAX_SPANS_PER_PASS, database)
    last_position, latest_arrival, last_row_id = 0, cutoff_time, get_last_id(db, "turns")
    deleted_count, has_more = 0, False
    batches = db.execute("SELECT id, spans, arrived, last_turn, length(request) FROM batches ORDER BY id")
    for position, span_count, arrived_at, batch_last_row_id, size_bytes in batches:
        is_expired = arrived_at <= cutoff_time or (bytes_to_free > 0 and deleted_count < target_count)
        if not is_expired or deleted_count >= max_count:
            last_row_id, has_more = batch_last_row_id, is_expired
            break
        last_position, latest_arrival = position, max(latest_arrival, arrived_at)
        deleted_count += span_count
        # Indexes and summaries take about as much space as the spans themselves.
        bytes_to_free -= 2 * size_bytes
    batches.close()
    if last_position:
        count_expiring_traces(transaction, last_position)
        _delete_batches(db, last_position)
    db.execute("DELETE FROM tool_hours WHERE heard < ?", (latest_arrival - 1,))
    _delete_turns(db, last_row_id, latest_arrival)
    return has_more or is_merging or (last_position > 0 and _get_used_bytes(db) > budget.database_bytes)


def release_free_pages(database: Database, is_ingesting: bool) -> bool:
    """Shrink the database file, outside any transaction. Return whether more pages remain to be released.

    While `is_ingesting`, free pages are about to be reused, so moving a moderate number of them would be wasted work.
    """
    db, budget = database.write_connection, database.budget
    page_count, free_count = fetch_value(db, "PRAGMA page_count"), fetch_value(db, "PRAGMA freelist_count")
    is_within_budget = page_count * PAGE_SIZE <= budget.database_bytes + budget.wal_bytes
    if not free_count or (is_ingesting and free_count < page_count // 4 and is_within_budget):
        return False
    max_count = _limit_by_free_space(_MAX_PAGES_PER_PASS, database)
    db.executescript(f"PRAGMA incremental_vacuum({max_count}); PRAGMA wal_checkpoint(TRUNCATE)")
    return bool(free_count > max_count)


def _limit_by_free_space(max_count: int, database: Database) -> int:
    return max(1, min(max_count, database.get_free_bytes() // _WAL_BYTES_PER_ITEM))


def _get_used_bytes(db: sqlite3.Connection) -> int:
    return int(fetch_value(db, "PRAGMA page_count") - fetch_value(db, "PRAGMA freelist_count")) * PAGE_SIZE


def _delete_batches(db: sqlite3.Connection, last_position: int) -> None:
    db.execute("DELETE FROM batches WHERE id <= ?", (last_position,))
    delete_trace_rows(db, "last_batch <= ?", last_position)
    for table in ("pieces", *STEP_TABLES):
        # Rows are in batch order, so finding the first retained row needs no index.
        query = f"SELECT id FROM {table} WHERE batch > ? ORDER BY id LIMIT 1"
        first_retained_id = fetch_value(db, query, last_position) or MAX_INT64
        if table == "pieces":
            unindex_segments(db, first_retained_id)
        db.execute(f"DELETE FROM {table} WHERE id < ?", (first_retained_id,))


def _delete_turns(db: sqlite3.Connection, last_row_id: int, cutoff_time: float) -> None:
    """Delete the turns up to `last_row_id` that have no span left and no update after `cutoff_time`."""
    expired_turns = """FROM turns WHERE id <= ? AND heard <= ?
        AND last_batch < coalesce((SELECT min(id) FROM batches), 1 << 62)
        AND (due IS NULL OR outcome = 'running')"""
    values = (last_row_id, cutoff_time)
    delete_documents(db, (id for (id,) in fetch_rows(db, f"SELECT id {expired_turns} AND document_count", values)))
    if not db.execute(f"DELETE {expired_turns}", values).rowcount:
        return
    db.execute(
        "DELETE FROM shapes WHERE last_turn <= :row AND id NOT IN (SELECT shape FROM turns WHERE id <= :row)",
        {"row": last_row_id},
    )
    delete_unused_labels(db, last_row_id)
    partition = -1
    while (partition := fetch_value(db, "SELECT min(era) FROM lookups WHERE era > ?", partition)) is not None:
        if partition > last_row_id >> PARTITION_BITS:
            break
        row_id_range = (partition << PARTITION_BITS, (partition + 1) << PARTITION_BITS)
        if not fetch_value(db, "SELECT 1 FROM turns WHERE id >= ? AND id < ?", *row_id_range):
            db.execute("DELETE FROM lookups WHERE era = ?", (partition,))
