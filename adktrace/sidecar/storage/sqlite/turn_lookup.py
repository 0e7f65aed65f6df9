"""Looks up turns and their spans by id."""

import sqlite3
from collections.abc import Collection
from functools import partial

from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import MAX_LOST_TURNS, MAX_MATCHES, TurnWithSpans
from adktrace.sidecar.storage.reconciliation import reconcile_trace
from adktrace.sidecar.storage.sqlite.batches import load_trace_spans, read_trace_spans
from adktrace.sidecar.storage.sqlite.ids import PARTITION_BITS, compute_checksum, pack_id, split_ids, unpack_id
from adktrace.sidecar.storage.sqlite.score_rows import load_score_spans
from adktrace.sidecar.storage.sqlite.sql import execute_in, fetch_value
from adktrace.sidecar.storage.sqlite.third_party_traces import find_trace_rows
from adktrace.sidecar.storage.sqlite.turn_rows import SELECT_TURNS, TurnRow, load_turns, parse_turn_rows
from adktrace.sidecar.storage.turn_spans import find_related_turn_ids, select_turn_spans
from adktrace.sidecar.storage.turn_summary import Turn

ROWS_WITH_CHECKSUM = f"""
    WITH RECURSIVE eras (era) AS (
        SELECT min(era) FROM lookups
        UNION ALL SELECT era + 1 FROM eras WHERE era < (SELECT max(id) FROM turns) >> {PARTITION_BITS}
    )
    SELECT turn FROM eras CROSS JOIN lookups USING (era) WHERE checksum = ?
"""
"""A subquery for the turn rows that may have an invocation, task, session or user id. It takes the id's checksum."""


def find_turns(db: sqlite3.Connection, id: str) -> list[TurnRow]:
    """Return the turns with the turn, invocation or trace id `id`, oldest first. Third-party turns can share one."""
    by_turn_id = load_turns(db, [id]) or load_turns(db, [id.lower()])
    return (
        list(by_turn_id.values()) or _find_turns_by_invocation(db, id) or find_turns_by_trace(db, pack_id(id.lower()))
    )


def find_turns_by_trace(db: sqlite3.Connection, trace_id: bytes | str) -> list[TurnRow]:
    """Return the turns that have a span in `trace_id`, oldest first."""
    query = f"{SELECT_TURNS} WHERE turns.id IN (SELECT turn FROM pieces WHERE trace_id = ?) LIMIT {MAX_MATCHES}"
    return parse_turn_rows(db.execute(query, (trace_id,)).fetchall())


def list_lost_turn_ids(db: sqlite3.Connection) -> list[str]:
    """Return the ids of the newest lost turns."""
    query = "SELECT turn_id FROM turns INDEXED BY lost_turns WHERE outcome = 'lost' ORDER BY id DESC LIMIT ?"
    return [unpack_id(turn_id) for (turn_id,) in db.execute(query, (MAX_LOST_TURNS,))]


def list_turns_with_pending_requests(db: sqlite3.Connection, now_ns: int) -> list[TurnRow]:
    """Return the turns whose `pending_until_ns` is after `now_ns`, oldest first."""
    return parse_turn_rows(db.execute(f"{SELECT_TURNS} WHERE pending_until_ns > ?", (now_ns,)).fetchall())


def get_turn(db: sqlite3.Connection, id: str) -> TurnWithSpans | None:
    """Return the first result of `find_turns` for `id`, with its spans and related turns."""
    if not (turns := find_turns(db, id)):
        return None
    turn = turns[0]
    related_ids = find_related_turn_ids(turn, partial(_find_turns_by_invocation, db), partial(find_turns_by_trace, db))
    return TurnWithSpans(turn, load_turn_spans(db, turn), related_ids, load_score_spans(db, turn.row_id))


def load_turn_spans(db: sqlite3.Connection, turn: Turn) -> list[ParsedSpan]:
    """Return the spans of `turn`, ordered by start time."""
    row_id = fetch_value(db, "SELECT id FROM turns WHERE turn_id = ?", pack_id(turn.turn_id))
    positions, other_step_ids = set[int](), set[bytes]()
    third_party_ids = find_trace_rows(db, turn.trace_ids).keys()
    first_party_ids = turn.trace_ids - third_party_ids
    query = "SELECT batch, turn, span_ids FROM pieces WHERE trace_id"
    for position, segment_row_id, span_ids in execute_in(db, query, first_party_ids):
        if segment_row_id in (row_id, None):
            positions.add(position)
        else:
            other_step_ids.update(split_ids(span_ids, 8))
    spans = [parsed for position in sorted(positions) for parsed in read_trace_spans(db, position, first_party_ids)]
    for trace_spans in load_trace_spans(db, third_party_ids)[0].values():
        spans += reconcile_trace(trace_spans).get_turn_spans(turn.turn_id)
    return select_turn_spans(turn.turn_id, spans, other_step_ids)


def load_spans_by_turn(db: sqlite3.Connection, turn_ids: Collection[str]) -> dict[str, list[ParsedSpan]]:
    """Return the spans of each stored turn among `turn_ids`, keyed by turn id."""
    return {turn_id: load_turn_spans(db, turn) for turn_id, turn in load_turns(db, turn_ids).items()}


def get_span(db: sqlite3.Connection, turn: Turn, span_id: str) -> ParsedSpan | None:
    """Return the span of `turn` with the hexadecimal `span_id`, reading as few batches as possible."""
    if find_trace_rows(db, turn.trace_ids):
        return next((parsed for parsed in load_turn_spans(db, turn) if parsed.span.span_id.hex() == span_id), None)
    query = "SELECT batch, trace_id, span_ids FROM pieces WHERE trace_id"
    for position, trace_id, span_ids in execute_in(db, query, turn.trace_ids):
        if span_id in span_ids.hex():
            for parsed in read_trace_spans(db, position, {trace_id}):
                if parsed.span.span_id.hex() == span_id:
                    return parsed
    return None


def get_span_ids(db: sqlite3.Connection, trace_ids: Collection[bytes]) -> set[tuple[bytes, bytes]]:
    """Return the (trace id, span id) pairs of the segments of `trace_ids`."""
    segments = execute_in(db, "SELECT trace_id, span_ids FROM pieces WHERE trace_id", trace_ids)
    return {(trace_id, span_id) for trace_id, span_ids in segments for span_id in split_ids(span_ids, 8)}


def _find_turns_by_invocation(db: sqlite3.Connection, invocation_id: str) -> list[TurnRow]:
    query = f"{SELECT_TURNS} WHERE turns.id IN ({ROWS_WITH_CHECKSUM}) ORDER BY turns.id LIMIT {MAX_MATCHES}"
    candidates = parse_turn_rows(db.execute(query, (compute_checksum(invocation_id),)).fetchall())
    return [turn for turn in candidates if invocation_id in turn.invocation_ids]
