"""Looks up turns and their spans by id."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from string.templatelib import Template

from adktrace.otlp.requests import read_span
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import MAX_MATCHES, TurnWithSpans
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.row_set import RowSet
from adktrace.sidecar.storage.clickhouse.span_rows import RowKey, SpanRow, fetch_span_rows, match_scores, match_traces
from adktrace.sidecar.storage.clickhouse.sql import match_ids, split_into_chunks
from adktrace.sidecar.storage.clickhouse.turn_rows import TURN_ORDER, fetch_turns, load_turns
from adktrace.sidecar.storage.turn_spans import find_related_turn_ids, select_turn_spans
from adktrace.sidecar.storage.turn_summary import Turn


def find_turns(db: Database, id: str) -> list[Turn]:
    """Return the turns with the turn, invocation or trace id `id`, oldest first. Third-party turns can share one."""
    trace_ids = [bytes.fromhex(id)] if len(id) == 32 and not id.strip("0123456789abcdefABCDEF") else []
    ids = [id, id.lower()]
    condition = t"""{match_ids([*ids, *trace_ids])}
        AND (turn_id IN {ids} OR has(invocation_ids, {id}) OR hasAny(trace_ids, {trace_ids:Array(FixedString(16))}))"""
    turns = fetch_turns(db, condition, t"ORDER BY turn_id NOT IN {ids}, start_ns, {TURN_ORDER} LIMIT {MAX_MATCHES}")
    return (
        [turn for turn in turns if turn.turn_id == id]
        or [turn for turn in turns if turn.turn_id in ids]
        or [turn for turn in turns if id in turn.invocation_ids]
        or turns
    )


def find_turns_by_trace(db: Database, trace_id: bytes) -> list[Turn]:
    """Return the turns that have a span in `trace_id`, oldest first."""
    return fetch_oldest_turns(db, t"{match_ids([trace_id])} AND has(trace_ids, {trace_id:FixedString(16)})")


def list_turns_with_pending_requests(db: Database, now_ns: int) -> list[Turn]:
    """Return the turns whose `pending_until_ns` is after `now_ns`, oldest first."""
    return fetch_turns(db, t"pending_until_ns > {now_ns}", t"ORDER BY start_ns, {TURN_ORDER}")


def fetch_oldest_turns(db: Database, condition: Template) -> list[Turn]:
    """Return up to MAX_MATCHES turns that meet `condition`, oldest first."""
    return fetch_turns(db, condition, t"ORDER BY start_ns, {TURN_ORDER} LIMIT {MAX_MATCHES}")


def get_turn(db: Database, id: str) -> TurnWithSpans | None:
    """Return the first result of `find_turns` for `id`, with its spans and related turns."""
    if not (turns := find_turns(db, id)):
        return None
    turn = turns[0]
    row_set, related_ids = load_row_set(db, [turn]), []
    if row_set.traces or row_set.rows_by_turn.keys() != {turn.turn_id}:
        find_by_invocation, find_by_trace = partial(_find_turns_by_invocation, db), partial(find_turns_by_trace, db)
        related_ids = find_related_turn_ids(turn, find_by_invocation, find_by_trace)
    score_spans = [row.parsed for row in row_set.group_score_rows()[turn.turn_id] if row.parsed]
    return TurnWithSpans(turn, list_turn_spans(row_set, turn), related_ids, score_spans)


def load_row_set(db: Database, turns: Collection[Turn]) -> RowSet:
    """Return the rows of the traces of `turns`, and their scores."""
    ids: list[str | bytes] = [turn.turn_id for turn in turns]
    ids += [trace_id for turn in turns for trace_id in turn.trace_ids]
    rows: dict[RowKey, SpanRow] = {}
    for chunk in split_into_chunks(ids):
        turn_ids, trace_ids = [id for id in chunk if isinstance(id, str)], [id for id in chunk if isinstance(id, bytes)]
        condition = t"{match_ids(chunk)} AND ({match_traces(trace_ids)} OR {match_scores(turn_ids, trace_ids)})"
        rows |= {row.key: row for row in fetch_span_rows(db, condition)}
    return RowSet([rows[key] for key in sorted(rows)])


def list_turn_spans(row_set: RowSet, turn: Turn) -> list[ParsedSpan]:
    """Return the spans of `turn` in `row_set`, ordered by start time."""
    spans: list[ParsedSpan] = []
    other_step_ids: set[bytes] = set()
    for trace_id in turn.trace_ids:
        if (trace := row_set.traces.get(trace_id)) is None:
            spans += row_set.spans[trace_id].values()
            other_step_ids.update(
                id for id, other in row_set.get_step_turn_ids(trace_id).items() if other != turn.turn_id
            )
            continue
        nodes = {node.span.span_id: node for node in trace.nodes}
        for parsed in trace.get_turn_spans(turn.turn_id):
            if parsed.record and not parsed.is_first_party:
                annotations = trace.serialize_annotations(nodes[parsed.span.span_id], parsed.record)
                span, raw = read_span(parsed.source, parsed.raw + annotations)
                parsed = replace(parsed, span=span, raw=raw)
            spans.append(parsed)
    return select_turn_spans(turn.turn_id, spans, other_step_ids)


def load_turn_spans(db: Database, turn: Turn) -> list[ParsedSpan]:
    """Return the spans of `turn`, ordered by start time."""
    return list_turn_spans(load_row_set(db, [turn]), turn)


def load_spans_by_turn(db: Database, turn_ids: Collection[str]) -> dict[str, list[ParsedSpan]]:
    """Return the spans of each stored turn among `turn_ids`, keyed by turn id."""
    turns = load_turns(db, turn_ids)
    row_set = load_row_set(db, turns.values())
    return {turn_id: list_turn_spans(row_set, turn) for turn_id, turn in turns.items()}


def get_span_ids(db: Database, trace_ids: Collection[bytes]) -> set[tuple[bytes, bytes]]:
    """Return the (trace id, span id) pairs of the spans of `trace_ids`."""
    return {
        (trace_id, span_id)
        for chunk in split_into_chunks(id for id in trace_ids if len(id) == 16)
        for trace_id, span_id in db.fetch_rows(t"""
            SELECT trace_id, span_id FROM spans
            WHERE {match_ids(chunk)} AND {match_traces(chunk)}
                AND kind != 'report' AND arrived_at > {db.get_expiry_time()}
        """)
    }


def _find_turns_by_invocation(db: Database, invocation_id: str) -> list[Turn]:
    return fetch_oldest_turns(db, t"{match_ids([invocation_id])} AND has(invocation_ids, {invocation_id})")
