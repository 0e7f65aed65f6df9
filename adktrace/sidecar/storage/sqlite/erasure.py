"""Finds a user's turns and traces, and deletes their rows.

Every table must be in exactly one of TURN_TABLES, TRACE_TABLES, STEP_TABLES, CUSTOM_TABLES and RETAINED_TABLES. A test
compares them with the schema.
"""

import sqlite3
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Set
from dataclasses import dataclass, field
from itertools import chain

from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import ErasureResult, SpanBatch
from adktrace.sidecar.storage.erasure import build_user_id_patterns, has_user_id, select_erased_span_ids
from adktrace.sidecar.storage.reconciliation import reconcile_trace
from adktrace.sidecar.storage.span_text import extract_texts
from adktrace.sidecar.storage.sqlite.batches import erase_batch_spans, read_trace_spans
from adktrace.sidecar.storage.sqlite.ids import PARTITION_BITS, compute_checksum, pack_id, split_ids
from adktrace.sidecar.storage.sqlite.score_rows import find_score_trace_ids
from adktrace.sidecar.storage.sqlite.sql import execute_in, fetch_rows, fetch_value
from adktrace.sidecar.storage.sqlite.step_rows import STEP_TABLES
from adktrace.sidecar.storage.sqlite.text_index import TEXT_TABLES, append_document, delete_documents, save_documents
from adktrace.sidecar.storage.sqlite.third_party_traces import count_traces, find_trace_rows
from adktrace.sidecar.storage.sqlite.tombstones import save_tombstones
from adktrace.sidecar.storage.sqlite.transaction import Transaction, process_idle_turns
from adktrace.sidecar.storage.sqlite.turn_lookup import ROWS_WITH_CHECKSUM, load_turn_spans
from adktrace.sidecar.storage.sqlite.turn_rows import TurnRow, load_turns, load_turns_by_row
from adktrace.sidecar.storage.turn_summary import MAX_INT64

TURN_TABLES = {"turns": "id", "turn_evidence": "turn", "session_turns": "turn", "finding_counts": "turn"}
"""Rows are deleted with their turn. The value is an indexed column that holds the turn's row id."""
TRACE_TABLES = {"kept_traces": "trace_id", "third_party_traces": "trace_id", "trace_ledgers": "trace_id"}
"""Rows are deleted with their trace. The value is an indexed column that holds the trace id."""
CUSTOM_TABLES = (
    "batches",
    "pieces",
    "long_traces",
    "lookups",
    "turn_labels",
    "turn_blocks",
    "turn_columns",
    *TEXT_TABLES,
)
"""The functions below, the eraser and the triggers of `turns` erase these."""
RETAINED_TABLES = ("shapes", "tool_hours", "series", "cursors", "probe", "tombstones", "sqlite_sequence")
"""These hold totals, names of services, agents, tools and models, or bookkeeping, but no user id and no content."""

SPAN_STEP_TABLES = tuple(table for table in STEP_TABLES if table not in ("permission_waits", "tool_calls"))
"""The step tables that have the columns `turn` and `span_id`. Like `tool_hours`, `tool_calls` holds only totals."""

_STEP_ROWS_PER_COMMIT = 20_000


@dataclass(slots=True)
class _Trace:
    spans: list[ParsedSpan] = field(default_factory=list)
    turn_row_ids: dict[bytes, int | None] = field(default_factory=dict)
    """By span id."""
    positions: set[int] = field(default_factory=set)
    erased_ids: set[bytes] = field(default_factory=set)


def find_user_turn_rows(db: sqlite3.Connection, user_id: str) -> list[int]:
    """Return the row ids of the turns of `user_id`."""
    query = f"SELECT id FROM turns WHERE id IN ({ROWS_WITH_CHECKSUM}) AND user_id = ?"
    return [row_id for (row_id,) in fetch_rows(db, query, (compute_checksum(user_id), pack_id(user_id)))]


def find_user_traces(db: sqlite3.Connection, batch: SpanBatch, user_ids: Set[str]) -> set[bytes]:
    """Return the traces that have a span with one of `user_ids` in `batch`, whether or not it belongs to a turn."""
    if not any(pattern in batch.request for pattern in build_user_id_patterns(user_ids)):
        return set()
    spans = read_trace_spans(db, batch.position, None)
    return {parsed.span.trace_id for parsed in spans if has_user_id(parsed, user_ids)}


def erase_rows(
    transaction: Transaction, user_ids: Set[str], turn_row_ids: Collection[int] = (), trace_ids: Collection[bytes] = ()
) -> ErasureResult:
    """Erase the turns with `turn_row_ids`, and the spans and turns of `user_ids` in their traces and in `trace_ids`."""
    db = transaction.db
    turns = {turn.row_id: turn for turn in load_turns_by_row(db, list(turn_row_ids))}
    traces: dict[bytes, _Trace] = {}
    # An erased trace can contain further turns, which can have further traces.
    while (
        new_ids := find_score_trace_ids(db, turns).union(trace_ids, *(turn.trace_ids for turn in turns.values()))
        - traces.keys()
    ):
        # Metric totals include the calls whose idle timeout has not elapsed yet.
        count_traces(transaction, [row for row in find_trace_rows(db, new_ids).values() if row.due_at is not None])
        traces |= _select_spans(db, new_ids, user_ids, turns)

    # Metric totals include a finished turn whose idle timeout has not elapsed yet.
    execute_in(db, "UPDATE turns SET due = 0 WHERE due NOT NULL AND id", turns)
    while process_idle_turns(transaction):
        pass
    _erase_spans(db, traces, turns.keys())
    for trace_id, trace in traces.items():
        _erase_segments(db, trace_id, trace, turns.keys())
    _delete_turns(db, turns.values())
    _reindex_turns(
        transaction, {id for trace in traces.values() if trace.erased_ids for id in trace.turn_row_ids.values()}
    )
    return ErasureResult(len(turns), sum(len(trace.erased_ids) for trace in traces.values()))


def delete_orphaned_steps(transaction: Transaction, table: str, after_id: int) -> int | None:
    """Delete the rows of deleted turns among a bounded number of rows of `table` after `after_id`.

    A step's row can be written with a later batch than its span, and can then outlive its turn.

    Returns:
        The next `after_id`, or None at the end of the table.
    """
    query = f"SELECT id FROM {table} WHERE id > ? ORDER BY id LIMIT 1 OFFSET {_STEP_ROWS_PER_COMMIT}"
    last_id: int | None = fetch_value(transaction.db, query, after_id)
    transaction.db.execute(
        f"""DELETE FROM {table} WHERE id > ? AND id <= ? AND turn NOT NULL
        AND NOT EXISTS (SELECT 1 FROM turns WHERE turns.id = turn)""",
        (after_id, last_id or MAX_INT64),
    )
    return last_id


def delete_stale_lookups(transaction: Transaction, user_ids: Set[str]) -> None:
    """Delete the checksums of `user_ids` that retention left behind when it deleted their turns."""
    last_partition = fetch_value(transaction.db, "SELECT max(era) FROM lookups") or 0
    first_partition = fetch_value(transaction.db, "SELECT min(era) FROM lookups") or 0
    transaction.db.executemany(
        "DELETE FROM lookups WHERE era = ? AND checksum = ? AND NOT EXISTS (SELECT 1 FROM turns WHERE id = turn)",
        [(era, compute_checksum(id)) for era in range(first_partition, last_partition + 1) for id in user_ids],
    )


def _select_spans(
    db: sqlite3.Connection, trace_ids: Set[bytes], user_ids: Set[str], erased_turns: dict[int, TurnRow]
) -> dict[bytes, _Trace]:
    """Load `trace_ids` and select the spans to erase. Add the turns that are erased with them to `erased_turns`."""
    traces = {trace_id: _Trace() for trace_id in trace_ids}
    query = "SELECT trace_id, batch, turn, span_ids FROM pieces WHERE trace_id"
    for trace_id, position, row_id, span_ids in execute_in(db, query, trace_ids):
        traces[trace_id].positions.add(position)
        traces[trace_id].turn_row_ids |= dict.fromkeys(split_ids(span_ids, 8), row_id)
    for position in set[int]().union(*(trace.positions for trace in traces.values())):
        for parsed in read_trace_spans(db, position, trace_ids):
            traces[parsed.span.trace_id].spans.append(parsed)
    for trace_id in find_trace_rows(db, trace_ids):
        _assign_reconciled_turns(db, traces[trace_id])

    for trace in traces.values():
        row_ids = trace.turn_row_ids
        turns = load_turns_by_row(db, list(filter(None, set(row_ids.values()))))
        erased_turns |= {turn.row_id: turn for turn in turns if turn.user_id in user_ids}
        other_row_ids = {turn.row_id for turn in turns if turn.user_id and turn.row_id not in erased_turns}
        trace.erased_ids = select_erased_span_ids(
            trace.spans,
            user_ids,
            {span_id for span_id, row_id in row_ids.items() if row_id in erased_turns},
            {span_id for span_id, row_id in row_ids.items() if row_id in other_row_ids},
        )
        retained_row_ids = other_row_ids | {
            row_ids.get(parsed.span.span_id) for parsed in trace.spans if parsed.span.span_id not in trace.erased_ids
        }
        erased_turns |= {turn.row_id: turn for turn in turns if turn.row_id not in retained_row_ids}
    return traces


def _assign_reconciled_turns(db: sqlite3.Connection, trace: _Trace) -> None:
    """Take the turns of the spans of `trace` from reconciliation. Segments have only what was known on arrival."""
    nodes = reconcile_trace(trace.spans).nodes
    turns = load_turns(db, {node.turn_id for node in nodes})
    for node in nodes:
        turn = turns.get(node.turn_id) if node.record else None
        trace.turn_row_ids[node.span.span_id] = None if turn is None else turn.row_id


def _erase_spans(db: sqlite3.Connection, traces: dict[bytes, _Trace], erased_row_ids: Set[int]) -> None:
    """Remove the selected spans of `traces` from their batches, and delete their rows in STEP_TABLES."""
    keys = {trace_id + span_id for trace_id, trace in traces.items() for span_id in trace.erased_ids}
    # A step row has no trace id. Its turn distinguishes equal span ids of different traces.
    step_keys = {(trace.turn_row_ids.get(id), id) for trace in traces.values() for id in trace.erased_ids}
    execute_in(db, "DELETE FROM permission_waits WHERE parent", keys)
    for position in set[int]().union(*(trace.positions for trace in traces.values() if trace.erased_ids)):
        erase_batch_spans(db, position, keys)
        for table in SPAN_STEP_TABLES:
            id_range = (_find_first_row_id(db, table, position), _find_first_row_id(db, table, position + 1))
            rows = db.execute(f"SELECT id, turn, span_id FROM {table} WHERE id >= ? AND id < ?", id_range).fetchall()
            execute_in(db, f"DELETE FROM {table} WHERE id", [row[0] for row in rows if row[1:] in step_keys])

    # A third-party tool failure is indexed after the idle timeout, so its row may belong to a later batch.
    # This search has no index, so the rows of erased turns are left to `delete_orphaned_steps`.
    tool_span_ids = [
        parsed.span.span_id
        for trace in traces.values()
        for parsed in trace.spans
        if not parsed.is_first_party and parsed.record and parsed.record.step == "tool"
        if (id := parsed.span.span_id) in trace.erased_ids and trace.turn_row_ids.get(id) not in erased_row_ids
    ]
    rows = execute_in(db, "SELECT id, turn, span_id FROM tool_failures WHERE span_id", tool_span_ids)
    execute_in(db, "DELETE FROM tool_failures WHERE id", [row[0] for row in rows if row[1:] in step_keys])


def _find_first_row_id(db: sqlite3.Connection, table: str, position: int) -> int:
    """Return the lowest id from which all rows of `table`, which is in batch order, are at or after `position`."""
    end_id = (fetch_value(db, f"SELECT max(id) FROM {table}") or 0) + 1
    query = f"SELECT batch FROM {table} WHERE id >= ? ORDER BY id LIMIT 1"
    return bisect_left(range(end_id), position, key=lambda row_id: fetch_value(db, query, row_id) or 0)


def _erase_segments(db: sqlite3.Connection, trace_id: bytes, trace: _Trace, erased_row_ids: Set[int]) -> None:
    # Deduplication relies on the number of unindexed segments, so it must index the remaining ones again.
    db.execute("DELETE FROM long_traces WHERE key BETWEEN ? AND ?", (trace_id, trace_id + b"\xff" * 8))
    if len(trace.erased_ids) == len(trace.spans):
        db.execute("DELETE FROM pieces WHERE trace_id = ?", (trace_id,))
        for table, column in TRACE_TABLES.items():
            db.execute(f"DELETE FROM {table} WHERE {column} = ?", (trace_id,))
        save_tombstones(db, "trace", [trace_id])
        return
    segments = db.execute("SELECT id, turn, span_ids FROM pieces WHERE trace_id = ?", (trace_id,)).fetchall()
    for segment_id, row_id, span_ids in segments:
        retained_ids = b"".join(id for id in split_ids(span_ids, 8) if id not in trace.erased_ids)
        if retained_ids:
            values = (retained_ids, None if row_id in erased_row_ids else row_id, segment_id)
            db.execute("UPDATE pieces SET span_ids = ?, turn = ?, indexed = 0 WHERE id = ?", values)
        else:
            db.execute("DELETE FROM pieces WHERE id = ?", (segment_id,))
    save_tombstones(db, "shared_trace", [trace_id])
    save_tombstones(db, "span", (trace_id + span_id for span_id in trace.erased_ids))


def _reindex_turns(transaction: Transaction, row_ids: Set[int | None]) -> None:
    """Rebuild the search documents of those turns with `row_ids` that remain, from their remaining spans."""
    db = transaction.db
    for turn in load_turns_by_row(db, list(filter(None, row_ids))):
        delete_documents(db, [turn.row_id])
        save_documents(db, [append_document(turn, chain.from_iterable(map(extract_texts, load_turn_spans(db, turn))))])
        db.execute("UPDATE turns SET document_count = ? WHERE id = ?", (turn.document_count, turn.row_id))


def _delete_turns(db: sqlite3.Connection, turns: Collection[TurnRow]) -> None:
    save_tombstones(db, "turn", (turn.turn_id for turn in turns))
    delete_documents(db, (turn.row_id for turn in turns))
    row_ids_by_partition: defaultdict[int, list[int]] = defaultdict(list)
    for turn in turns:
        row_ids_by_partition[turn.row_id >> PARTITION_BITS].append(turn.row_id)
    # A summary does not list its task ids, so each partition of `lookups` is scanned.
    for partition, row_ids in row_ids_by_partition.items():
        execute_in(db, f"DELETE FROM lookups WHERE era = {partition} AND turn", row_ids)
    for table, column in TURN_TABLES.items():
        execute_in(db, f"DELETE FROM {table} WHERE {column}", (turn.row_id for turn in turns))
