"""Keeps the summaries and metrics of traces that contain third-party steps consistent with all of their spans.

A trace is reconciled as its spans arrive, which updates its turns. Its calls are added to the metrics only after an
idle timeout, because a later span may describe the same call or name its agent, and a counter cannot be corrected.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from operator import attrgetter

import orjson

from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.finding_evidence import TurnEvidence, collect_third_party_evidence
from adktrace.sidecar.storage.label_metrics import get_counted_totals
from adktrace.sidecar.storage.reconciliation import ReconciledTrace, reconcile_trace
from adktrace.sidecar.storage.span_labels import collect_labels
from adktrace.sidecar.storage.span_text import extract_texts
from adktrace.sidecar.storage.span_tree import SpanNode
from adktrace.sidecar.storage.sqlite.batches import get_end_position, load_trace_spans
from adktrace.sidecar.storage.sqlite.finding_rows import count_due_findings, update_findings
from adktrace.sidecar.storage.sqlite.sql import execute_in, insert_rows
from adktrace.sidecar.storage.sqlite.step_rows import StepRows
from adktrace.sidecar.storage.sqlite.text_index import replace_trace_document, save_documents
from adktrace.sidecar.storage.sqlite.transaction import Transaction, process_idle_turns
from adktrace.sidecar.storage.sqlite.turn_rows import TurnRow, load_turns
from adktrace.sidecar.storage.trace_ledger import TraceLedger
from adktrace.sidecar.storage.turn_summary import LOST_AFTER_SECONDS, THIRD_PARTY_IDLE_SECONDS
from adktrace.sidecar.translators.annotations import build_summary_attributes, serialize_attributes

# Reconciling reads the whole trace. On arrival, a trace may read this many spans in total, plus a multiple of its size.
_FREE_READS = 5000
_READS_PER_SPAN = 3
_READS_PER_SPAN_AT_END = 6
# The idle timeout of a large unfinished trace grows with its size, so that the total work stays linear.
_SPANS_PER_IDLE_SECOND = 100
_MAX_IDLE_TIMEOUTS = 6
"""A trace that is never idle is counted after this many idle timeouts."""
_MAX_TRACES_PER_PASS = 500
_MAX_SPANS_PER_PASS = 10_000


@dataclass(slots=True)
class TraceRow:
    """A row of `third_party_traces`. schema_2.sql describes the columns."""

    trace_id: bytes
    first_batch: int = 0
    last_batch: int = 0
    span_count: int = 0
    read_count: int = 0
    is_stale: bool = False
    turn_id: str = ""
    start_ns: int = 0
    updated_at: float = 0.0
    pending_since: float | None = None
    due_at: float | None = None


_get_column_values = attrgetter(*(field.name for field in fields(TraceRow)))


def find_trace_rows(db: sqlite3.Connection, trace_ids: Iterable[bytes]) -> dict[bytes, TraceRow]:
    """Return the rows of those `trace_ids` that contain a third-party step."""
    return {
        row[0]: TraceRow(*row) for row in execute_in(db, "SELECT * FROM third_party_traces WHERE trace_id", trace_ids)
    }


def ingest_third_party_spans(
    transaction: Transaction, spans: Sequence[ParsedSpan], rows: Mapping[bytes, TraceRow], position: int
) -> dict[bytes, int]:
    """Reconcile the traces of `rows` with the new `spans`, which will be stored as the batch at `position`.

    The first-party steps of `spans` must be in their turns already. Each third-party step is annotated in place.

    Returns:
        The row id of each inferred turn, by trace id.
    """
    new_spans: defaultdict[bytes, list[ParsedSpan]] = defaultdict(list)
    for parsed in spans:
        if parsed.span.trace_id in rows:
            new_spans[parsed.span.trace_id].append(parsed)
    for trace_id, trace_spans in new_spans.items():
        row = rows[trace_id]
        row.span_count += len(trace_spans)
        row.last_batch, row.first_batch = position, row.first_batch or position
        reads_per_span = _READS_PER_SPAN_AT_END if _may_end_turn(trace_spans, row) else _READS_PER_SPAN
        row.is_stale = row.read_count + row.span_count > _FREE_READS + reads_per_span * row.span_count
    updated_rows = [rows[trace_id] for trace_id in new_spans]
    traces = _reconcile_traces(transaction, [row for row in updated_rows if not row.is_stale], new_spans)
    for row in updated_rows:
        trace = traces.get(row.trace_id)
        _annotate_spans(new_spans[row.trace_id], trace, row.turn_id)
        row.read_count += row.span_count if trace else 0
        _restart_idle_timeout(row, transaction.now, is_ended=bool(trace and row.turn_id in trace.ended_turn_ids))
    _save_rows(transaction.db, updated_rows)
    return _update_turns(transaction, updated_rows, traces)


def process_idle_timeouts(transaction: Transaction) -> bool:
    """Count idle traces' calls and idle turns' findings, then process idle turns. Return whether more may be due."""
    query = "SELECT * FROM third_party_traces WHERE due_at <= ? ORDER BY due_at LIMIT ?"
    due_rows = [TraceRow(*row) for row in transaction.db.execute(query, (transaction.now, _MAX_TRACES_PER_PASS))]
    rows = _take_one_pass(due_rows)
    _count_calls(transaction, rows, is_forced=False)
    count_due_findings(transaction)
    # A turn is counted only after its trace, which may update it.
    return len(rows) < len(due_rows) or len(rows) == _MAX_TRACES_PER_PASS or process_idle_turns(transaction)


def count_expiring_traces(transaction: Transaction, last_position: int) -> None:
    """Count every call of the traces that start by `last_position`. Call it before deleting those batches."""
    query = "SELECT * FROM third_party_traces WHERE due_at IS NOT NULL AND first_batch <= ? ORDER BY due_at"
    count_traces(transaction, [TraceRow(*row) for row in transaction.db.execute(query, (last_position,))])


def count_traces(transaction: Transaction, rows: Sequence[TraceRow]) -> None:
    """Count every call of the traces of `rows` without waiting for their idle timeouts."""
    while chunk := _take_one_pass(rows):
        _count_calls(transaction, chunk, is_forced=True)
        rows = rows[len(chunk) :]


def delete_trace_rows(db: sqlite3.Connection, condition: str, *values: object) -> None:
    """Delete the rows of `third_party_traces` that meet the SQL `condition`, with their ledgers."""
    deleted = db.execute(f"DELETE FROM third_party_traces WHERE {condition} RETURNING trace_id", values).fetchall()
    execute_in(db, "DELETE FROM trace_ledgers WHERE trace_id", [trace_id for (trace_id,) in deleted])


def _take_one_pass(rows: Sequence[TraceRow]) -> Sequence[TraceRow]:
    span_count = 0
    for index, row in enumerate(rows):
        if span_count >= _MAX_SPANS_PER_PASS:
            return rows[:index]
        span_count += row.span_count
    return rows


def _may_end_turn(spans: Iterable[ParsedSpan], row: TraceRow) -> bool:
    return any(
        not parsed.span.parent_id
        or (parsed.record is not None and parsed.record.origin == "turn")
        or parsed.span.start_ns <= row.start_ns
        for parsed in spans
    )


def _restart_idle_timeout(row: TraceRow, now: float, is_ended: bool) -> None:
    timeout_seconds = max(THIRD_PARTY_IDLE_SECONDS, 0 if is_ended else row.span_count / _SPANS_PER_IDLE_SECOND)
    row.updated_at, row.pending_since = now, row.pending_since or now
    latest_time = row.pending_since + _MAX_IDLE_TIMEOUTS * timeout_seconds
    # A turn's own deadline is rounded in the same way, so its calls and its invocation are counted together.
    row.due_at = round(now + timeout_seconds if is_ended else min(now + timeout_seconds, latest_time))


def _reconcile_traces(
    transaction: Transaction, rows: Sequence[TraceRow], new_spans: Mapping[bytes, list[ParsedSpan]]
) -> dict[bytes, ReconciledTrace]:
    stored_spans, first_positions = load_trace_spans(transaction.db, {row.trace_id for row in rows})
    traces = {}
    for row in rows:
        spans = stored_spans[row.trace_id] + new_spans.get(row.trace_id, [])
        traces[row.trace_id] = trace = reconcile_trace(spans, int(transaction.now * NANOSECONDS_PER_SECOND))
        row.first_batch, row.span_count = first_positions.get(row.trace_id, row.first_batch), len(spans)
        row.start_ns = min((parsed.span.start_ns for parsed in spans if parsed.span.duration_ns is not None), default=0)
        step_turn_ids = (node.turn_id for node in trace.nodes if node.record and not node.parsed.is_first_party)
        row.turn_id = trace.turn.turn_id if trace.turn else next(step_turn_ids, "")
    return traces


def _annotate_spans(spans: Sequence[ParsedSpan], trace: ReconciledTrace | None, default_turn_id: str) -> None:
    nodes = {node.span.span_id: node for node in trace.nodes} if trace else {}
    for parsed in spans:
        if parsed.is_first_party or parsed.record is None:
            continue
        node = nodes.get(parsed.span.span_id)
        if trace and node and node.record:
            parsed.raw += trace.serialize_annotations(node, node.record)
        else:
            parsed.record.turn_id = default_turn_id
            parsed.raw += serialize_attributes(build_summary_attributes(parsed.record))


def _update_turns(
    transaction: Transaction, rows: Sequence[TraceRow], traces: Mapping[bytes, ReconciledTrace]
) -> dict[bytes, int]:
    """Write `traces` to their turns, restart the turn timeouts of `rows`, and return inferred turns' row ids."""
    db = transaction.db
    ledgers = _load_ledgers(db, traces)
    additions = {trace_id: trace.sum_first_party_additions() for trace_id, trace in traces.items()}
    turn_ids = {row.turn_id for row in rows} | {trace_id.hex() for trace_id in traces}
    turn_ids = turn_ids.union(*additions.values(), *(ledger.turn_additions for ledger in ledgers.values()))
    nodes_by_trace = {trace_id: trace.group_nodes_by_turn() for trace_id, trace in traces.items()}
    stored_turns = load_turns(db, turn_ids.union(*nodes_by_trace.values()))
    inferred_ids = [trace.turn.turn_id for trace in traces.values() if trace.turn]
    turns = transaction.load_or_create_turns(dict.fromkeys([*stored_turns, *inferred_ids]))
    changed_ledgers = {}
    evidence: dict[tuple[int, int | bytes], TurnEvidence] = {}
    for row in rows:
        trace_id = row.trace_id
        if trace := traces.get(trace_id):
            ledger, trace_additions = ledgers[trace_id], additions[trace_id]
            for turn_id in (ledger.turn_additions.keys() | trace_additions.keys()) & turns.keys():
                ledger.replace_addition(turns[turn_id], trace_additions.get(turn_id))
                turns[turn_id].tools |= trace.first_party_tools.get(turn_id, set())
                turns[turn_id].last_batch = max(turns[turn_id].last_batch, row.last_batch)
                changed_ledgers[trace_id] = ledger
            if trace.turn:
                summary = turns[trace.turn.turn_id]
                # An imported turn is already counted when it is reconciled, by label too.
                summary.counted_totals = get_counted_totals(trace.turn) or summary.counted_totals
                summary.replace_summary(trace.turn)
            elif (stored_turn := turns.get(trace_id.hex())) and stored_turn.is_third_party:
                _delete_turn(db, turns.pop(trace_id.hex()), trace_id)
            for turn_id, part in collect_third_party_evidence(trace.calls).items():
                if turn_id in turns:
                    evidence[turns[turn_id].row_id, trace_id] = part
        if turn := turns.get(row.turn_id):
            turn.last_batch = max(turn.last_batch, row.last_batch)
    _add_labels_and_text(db, turns, nodes_by_trace)
    transaction.save_turns(turns.values())
    update_findings(transaction, turns.values(), evidence)
    _save_ledgers(db, changed_ledgers)
    inferred_turns = {row.trace_id: turn for row in rows if (turn := turns.get(row.trace_id.hex()))}
    # A turn is found through its segments, and the steps of a new one may all be in earlier batches.
    db.executemany(
        "UPDATE pieces SET turn = ? WHERE trace_id = ? AND turn IS NULL",
        [(turn.row_id, trace_id) for trace_id, turn in inferred_turns.items() if turn.turn_id not in stored_turns],
    )
    return {trace_id: turn.row_id for trace_id, turn in inferred_turns.items()}


def _add_labels_and_text(
    db: sqlite3.Connection, turns: Mapping[str, TurnRow], nodes_by_trace: Mapping[bytes, Mapping[str, list[SpanNode]]]
) -> None:
    """Give `turns` the labels of their third-party spans, and index the text of those spans."""
    documents = []
    for trace_id, nodes_by_turn in nodes_by_trace.items():
        for turn_id in nodes_by_turn.keys() & turns.keys():
            turn = turns[turn_id]
            spans = [node.parsed for node in nodes_by_turn[turn_id] if not node.parsed.is_first_party]
            if not turn.is_third_party:
                turn.labels = collect_labels((parsed.span for parsed in spans), ()) | turn.labels
            documents.append(replace_trace_document(turn, trace_id, chain.from_iterable(map(extract_texts, spans))))
    save_documents(db, documents)


def _delete_turn(db: sqlite3.Connection, turn: TurnRow, trace_id: bytes) -> None:
    """Delete the inferred `turn`, whose steps proved to be inside a first-party turn."""
    db.execute("DELETE FROM turns WHERE id = ?", (turn.row_id,))
    db.execute("UPDATE scores SET turn = NULL WHERE turn = ?", (turn.row_id,))
    db.execute("UPDATE pieces SET turn = NULL WHERE trace_id = ? AND turn = ?", (trace_id, turn.row_id))


def _count_calls(transaction: Transaction, rows: Sequence[TraceRow], is_forced: bool) -> None:
    if not rows:
        return
    db, traces = transaction.db, _reconcile_traces(transaction, rows, {})
    if stale_rows := [row for row in rows if row.is_stale]:
        _update_turns(transaction, stale_rows, {row.trace_id: traces[row.trace_id] for row in stale_rows})
    ledgers, step_rows = _load_ledgers(db, traces), StepRows(get_end_position(db))
    turns = load_turns(db, {call.record.turn_id for trace in traces.values() for call in trace.calls})
    for row in rows:
        trace, lost_at = traces[row.trace_id], row.updated_at + LOST_AFTER_SECONDS
        is_complete = is_forced or transaction.now >= lost_at
        row.is_stale, row.pending_since, row.due_at = False, None, None
        for call in trace.calls:
            if not (is_complete or trace.is_call_final(call)):
                row.due_at = lost_at
            elif ledgers[row.trace_id].count_call(call, transaction.metric_delta):
                turn = turns.get(call.record.turn_id)
                step_rows.add_step(call.nodes[0].span, call.record, None if turn is None else turn.row_id)
    step_rows.save_rows(transaction)
    _save_ledgers(db, ledgers)
    _save_rows(db, rows)


def _load_ledgers(db: sqlite3.Connection, trace_ids: Collection[bytes]) -> dict[bytes, TraceLedger]:
    stored = dict(execute_in(db, "SELECT trace_id, ledger FROM trace_ledgers WHERE trace_id", trace_ids))
    return {trace_id: TraceLedger(**orjson.loads(stored.get(trace_id, "{}"))) for trace_id in trace_ids}


def _save_ledgers(db: sqlite3.Connection, ledgers: Mapping[bytes, TraceLedger]) -> None:
    rows = [(trace_id, orjson.dumps(ledger).decode()) for trace_id, ledger in ledgers.items()]
    insert_rows(db, "INSERT OR REPLACE INTO trace_ledgers", rows)


def _save_rows(db: sqlite3.Connection, rows: Iterable[TraceRow]) -> None:
    insert_rows(db, "INSERT OR REPLACE INTO third_party_traces", list(map(_get_column_values, rows)))
