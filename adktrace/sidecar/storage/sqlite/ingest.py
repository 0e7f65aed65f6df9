"""Stores received spans: drops duplicates, then measures, summarizes and indexes the rest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from adktrace.metrics.definitions import SIDECAR_SPANS
from adktrace.metrics.recording import record_step_metrics
from adktrace.semconv.attributes import IMPORTED, METERED
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import WriteResult
from adktrace.sidecar.storage.finding_evidence import EVIDENCE_STEPS, TurnEvidence
from adktrace.sidecar.storage.label_metrics import get_counted_totals
from adktrace.sidecar.storage.span_labels import parse_labels
from adktrace.sidecar.storage.span_text import extract_texts
from adktrace.sidecar.storage.sqlite.batches import get_end_position, save_batch
from adktrace.sidecar.storage.sqlite.deduplication import load_stored_span_ids
from adktrace.sidecar.storage.sqlite.finding_rows import update_findings
from adktrace.sidecar.storage.sqlite.score_rows import ingest_scores
from adktrace.sidecar.storage.sqlite.sql import insert_rows
from adktrace.sidecar.storage.sqlite.step_rows import StepRows, link_permissions_to_tools
from adktrace.sidecar.storage.sqlite.text_index import append_document, save_documents
from adktrace.sidecar.storage.sqlite.third_party_traces import TraceRow, find_trace_rows, ingest_third_party_spans
from adktrace.sidecar.storage.sqlite.tombstones import find_erased_spans
from adktrace.sidecar.storage.sqlite.transaction import Transaction, record_unfinished_turns
from adktrace.sidecar.storage.turn_summary import LOST, RunningTurn

# Reading a turn decompresses every batch that contains one of its spans, so batches are small.
MAX_BATCH_SPANS = 1024
MAX_BATCH_BYTES = 1 << 20


def ingest_requests(transaction: Transaction, requests: Sequence[Iterable[ParsedSpan | None]]) -> list[WriteResult]:
    """Store the spans of `requests` and return one result for each. None stands for a span with invalid ids."""
    results = [WriteResult() for _ in requests]
    pending: list[tuple[ParsedSpan, WriteResult]] = []
    size_bytes = 0
    for spans, result in zip(requests, results, strict=True):
        for parsed in spans:
            if parsed is None:
                result.rejected += 1
                continue
            pending.append((parsed, result))
            size_bytes += len(parsed.raw)
            if len(pending) >= MAX_BATCH_SPANS or size_bytes >= MAX_BATCH_BYTES:
                _ingest_batch(transaction, pending)
                pending, size_bytes = [], 0
    _ingest_batch(transaction, pending)
    for label in ("accepted", "duplicate", "rejected"):
        transaction.metric_delta.counts[SIDECAR_SPANS, label] += sum(getattr(result, label) for result in results)
    return results


def record_live_reports(transaction: Transaction, reports: Sequence[RunningTurn], outcome: str) -> None:
    """Apply `reports` with `outcome`, RUNNING or LOST, and update the findings of the turns whose tasks they affect."""
    turns = record_unfinished_turns(transaction, reports, outcome)
    update_findings(transaction, [turn for turn in turns if outcome == LOST or turn.findings], {})


def _ingest_batch(transaction: Transaction, pending: list[tuple[ParsedSpan, WriteResult]]) -> None:
    stored_ids_by_trace = load_stored_span_ids(transaction.db, [parsed.span for parsed, _ in pending])
    erased_spans = find_erased_spans(transaction.db, [parsed for parsed, _ in pending])
    trace_rows = find_trace_rows(transaction.db, stored_ids_by_trace)
    new_spans = []
    segments: defaultdict[tuple[bytes, str], list[bytes]] = defaultdict(list)
    for parsed, result in pending:
        span, record = parsed.span, parsed.record
        stored_ids = stored_ids_by_trace[span.trace_id]
        if span.span_id in stored_ids or (erased_spans and (span.trace_id, span.span_id) in erased_spans):
            result.duplicate += 1
            continue
        result.accepted += 1
        stored_ids.add(span.span_id)
        new_spans.append(parsed)
        if parsed.is_first_party and record is not None:
            segments[span.trace_id, record.turn_id].append(span.span_id)
        else:
            segments[span.trace_id, ""].append(span.span_id)
            # Only reconciliation finds the turn to which the labels of another library's span belong.
            if span.trace_id not in trace_rows and (record is not None or parse_labels(span.attributes)):
                trace_rows[span.trace_id] = TraceRow(span.trace_id)
    if new_spans:
        _store_new_spans(transaction, new_spans, segments, trace_rows)


def _store_new_spans(
    transaction: Transaction,
    spans: list[ParsedSpan],
    segments: dict[tuple[bytes, str], list[bytes]],
    trace_rows: dict[bytes, TraceRow],
) -> None:
    db, delta = transaction.db, transaction.metric_delta
    position = get_end_position(db) + len(spans)
    turns = transaction.load_or_create_turns({turn_id: None for _, turn_id in segments if turn_id})
    unfinalized_turns = [turn for turn in turns.values() if not turn.is_finalized]
    step_rows = StepRows(position)
    evidence: defaultdict[tuple[int, int | bytes], TurnEvidence] = defaultdict(TurnEvidence)
    texts_by_turn: defaultdict[str, list[str]] = defaultdict(list)
    link_permissions_to_tools(db, position, spans)
    # Root spans usually come last. Adding a root first finalizes its turn, so the other spans need no ranking.
    for parsed in reversed(spans):
        span, record = parsed.span, parsed.record
        if record is None or not parsed.is_first_party:
            continue
        turn = turns.get(record.turn_id)
        if turn is not None:
            turn.add_step(span, record, True)
            if record.step in EVIDENCE_STEPS:
                evidence[turn.row_id, position].add_step(span, record)
            if texts := extract_texts(parsed, turn):
                texts_by_turn[turn.turn_id] += texts
        step_rows.add_step(span, record, None if turn is None else turn.row_id)
        if span.attributes.get(METERED) is not True:
            record_step_metrics(delta, record, span.service, span.duration_ns, span.trace_id)
        elif turn is not None and IMPORTED in span.attributes:
            # The sidecar that first received the span has counted it by label.
            turn.counted_totals = get_counted_totals(turn)
    segment_rows = []
    for (trace_id, turn_id), span_ids in segments.items():
        if (turn := turns.get(turn_id)) is not None:
            turn.trace_ids.add(trace_id)
            turn.last_batch = position
        segment_rows.append((position, trace_id, turn and turn.row_id, b"".join(span_ids)))
    save_documents(db, [append_document(turns[turn_id], texts) for turn_id, texts in texts_by_turn.items()])
    transaction.save_turns(turns.values())
    newly_finalized_ids = {turn.row_id for turn in unfinalized_turns if turn.is_finalized}
    update_findings(transaction, turns.values(), evidence, newly_finalized_ids, can_discard=not trace_rows)
    if trace_rows:
        row_ids = ingest_third_party_spans(transaction, spans, trace_rows, position)
        segment_rows = [
            (position, trace_id, row_id or row_ids.get(trace_id), span_ids)
            for _, trace_id, row_id, span_ids in segment_rows
        ]
    insert_rows(db, "INSERT INTO pieces (batch, trace_id, turn, span_ids)", segment_rows)
    step_rows.save_rows(transaction)
    save_batch(db, position, spans, transaction.now)
    ingest_scores(transaction, spans, position)
