"""The `scores` table, which holds a score until its turn arrives and then locates the score's span."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Sequence

from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.scores import ReceivedScore, apply_score, find_scores
from adktrace.sidecar.storage.sqlite.batches import read_trace_spans
from adktrace.sidecar.storage.sqlite.ids import pack_id, split_ids, unpack_id
from adktrace.sidecar.storage.sqlite.sql import execute_in, fetch_value, insert_rows
from adktrace.sidecar.storage.sqlite.transaction import Transaction
from adktrace.sidecar.storage.sqlite.turn_rows import load_turns

_COLUMNS = ", ".join(ReceivedScore._fields)


def ingest_scores(transaction: Transaction, spans: Sequence[ParsedSpan], position: int) -> None:
    """Store the scores in `spans`, the saved batch at `position`, and apply each score whose turn is now stored."""
    db, scores = transaction.db, list(find_scores(spans))
    insert_rows(db, f"INSERT INTO scores (batch, {_COLUMNS})", [(position, *score) for score in scores])
    if not fetch_value(db, "SELECT 1 FROM scores INDEXED BY pending_scores WHERE turn IS NULL LIMIT 1"):
        return
    target_ids = {score.target_id for score in scores} | {parsed.record.turn_id for parsed in spans if parsed.record}
    target_ids.update(map(bytes.hex, {parsed.span.trace_id for parsed in spans}))
    rows = execute_in(db, f"SELECT id, batch, {_COLUMNS} FROM scores WHERE turn IS NULL AND target_id", target_ids)
    pending_scores = {(row[0], row[1]): ReceivedScore._make(row[2:]) for row in rows}
    turn_ids = _resolve_targets(db, {(score.target_id, score.target_span_id) for score in pending_scores.values()})
    turns = transaction.load_or_create_turns(set(turn_ids.values()))
    for (score_id, score_position), score in pending_scores.items():
        if turn := turns.get(turn_ids.get((score.target_id, score.target_span_id), "")):
            apply_score(turn, score, transaction.metric_delta)
            # Erasure finds a score through its turn, so retention must not delete the turn first.
            turn.last_batch = max(turn.last_batch, score_position)
            db.execute("UPDATE scores SET turn = ? WHERE id = ?", (turn.row_id, score_id))
            if score.has_own_trace:
                db.execute("UPDATE pieces SET turn = ? WHERE trace_id = ?", (turn.row_id, score.trace_id))
    transaction.save_turns(turns.values())


def find_score_trace_ids(db: sqlite3.Connection, turn_row_ids: Collection[int]) -> set[bytes]:
    """Return the traces that contain a score of the turns with `turn_row_ids`."""
    return {trace_id for (trace_id,) in execute_in(db, "SELECT trace_id FROM scores WHERE turn", turn_row_ids)}


def load_score_spans(db: sqlite3.Connection, turn_row_id: int) -> list[ParsedSpan]:
    """Return the spans that contain a score of the turn with `turn_row_id`."""
    keys_by_position: defaultdict[int, set[tuple[bytes, bytes]]] = defaultdict(set)
    for position, trace_id, span_id in execute_in(
        db, "SELECT batch, trace_id, span_id FROM scores WHERE turn", [turn_row_id]
    ):
        keys_by_position[position].add((trace_id, span_id))
    return [
        parsed
        for position, keys in keys_by_position.items()
        for parsed in read_trace_spans(db, position, {trace_id for trace_id, _ in keys})
        if (parsed.span.trace_id, parsed.span.span_id) in keys
    ]


def _resolve_targets(db: sqlite3.Connection, targets: set[tuple[str, bytes]]) -> dict[tuple[str, bytes], str]:
    """Return the turn id of each of `targets`, a turn or trace id with a span id, whose turn is stored."""
    target_ids = {target_id for target_id, _ in targets}
    stored_ids = load_turns(db, target_ids).keys()
    turn_ids_by_span: defaultdict[str, dict[bytes, str]] = defaultdict(dict)
    query = "SELECT trace_id, turn_id, span_ids FROM pieces JOIN turns ON turns.id = turn WHERE trace_id"
    for trace_id, turn_id, span_ids in execute_in(db, query, map(pack_id, target_ids - stored_ids)):
        turn_ids_by_span[trace_id.hex()] |= dict.fromkeys(split_ids(span_ids, 8), unpack_id(turn_id))
    default_ids = {id: id for id in stored_ids}
    for trace_id, trace_turn_ids in turn_ids_by_span.items():
        if len(distinct_ids := set(trace_turn_ids.values())) == 1:
            default_ids[trace_id] = distinct_ids.pop()
    return {
        (target_id, span_id): turn_id
        for target_id, span_id in targets
        if (turn_id := turn_ids_by_span[target_id].get(span_id) or default_ids.get(target_id))
    }
