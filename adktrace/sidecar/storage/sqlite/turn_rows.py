"""Reads and writes turn summaries, with their label sets (table `shapes`) and id index (table `lookups`)."""

import sqlite3
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import orjson

from adktrace.semconv.values import UNKNOWN
from adktrace.sidecar.storage.label_metrics import CountedTotals, get_counted_totals
from adktrace.sidecar.storage.span_labels import limit_labels
from adktrace.sidecar.storage.sqlite.ids import (
    PARTITION_BITS,
    compute_checksum,
    pack_id,
    pack_ids,
    split_ids,
    unpack_id,
    unpack_ids,
)
from adktrace.sidecar.storage.sqlite.label_rows import save_labels
from adktrace.sidecar.storage.sqlite.sql import JSON_LIST, execute_in, fetch_rows, insert_rows, to_json_list
from adktrace.sidecar.storage.turn_summary import LOST, Finding, ModelUsage, PendingSummary, Turn, TurnScore

SELECT_TURNS = """
    SELECT turns.id, turn_id, start_ns, duration_ns, outcome, service, agent, session_id, user_id, invocation_ids,
        trace_ids, tools, tool_calls, tool_errors, denials, models, usage, draft, due, last_batch, findings, scores,
        (SELECT labels FROM turn_labels WHERE turn_labels.id = labels_id), tool_outcomes, cache_read_tokens,
        document_count, parts
    FROM turns CROSS JOIN shapes ON shapes.id = shape
"""

type _LabelSet = tuple[str, str, frozenset[str], frozenset[str]]


@dataclass(slots=True, kw_only=True)
class TurnRow(Turn):
    """A turn with the columns that only this backend uses. They depend on arrival order, so `==` ignores them."""

    row_id: int = field(compare=False)
    idle_deadline: int | None = field(default=None, compare=False)
    """The Unix time at which the turn is counted or marked as lost, unless it is updated first."""
    last_batch: int = field(default=0, compare=False)
    document_count: int = field(default=0, compare=False)
    counted_totals: CountedTotals | None = field(default=None, compare=False)
    """The totals that the label metrics include."""


def parse_turn_row(row: Sequence[Any]) -> TurnRow:
    """Convert a `row` of SELECT_TURNS."""
    row_id, turn_id, start_ns, duration_ns, outcome, service, agent, session_id, user_id, invocation_ids = row[:10]
    trace_ids, tools, tool_calls, tool_errors, denials, models, usage, pending, idle_deadline, last_batch = row[10:20]
    findings, scores, labels, tool_outcomes, cache_read_tokens, document_count, parts = row[20:]
    usage_by_model = zip(orjson.loads(models), orjson.loads(usage), strict=True)
    turn = TurnRow(
        turn_id=unpack_id(turn_id),
        start_ns=start_ns,
        duration_ns=duration_ns,
        outcome=outcome,
        service=service,
        agent=agent,
        session_id=unpack_id(session_id),
        user_id=unpack_id(user_id),
        invocation_ids=unpack_ids(invocation_ids),
        trace_ids=set(split_ids(trace_ids, 16)),
        tools=set(orjson.loads(tools)),
        tool_calls=tool_calls,
        tool_errors=tool_errors,
        denials=denials,
        usage={model: ModelUsage(*values) for model, values in usage_by_model},
        pending=None if pending is None else PendingSummary.from_stored_fields(orjson.loads(pending)),
        findings=list(map(Finding._make, orjson.loads(findings))) if findings else [],
        scores={name: TurnScore(*score) for name, score in orjson.loads(scores).items()} if scores else {},
        row_id=row_id,
        idle_deadline=idle_deadline,
        last_batch=last_batch,
        labels=orjson.loads(labels) if labels else {},
        cache_read_tokens=cache_read_tokens,
        document_count=document_count,
    )
    if parts:
        turn.decode_parts_and_requests(parts)
    pairs = map(tuple, orjson.loads(tool_outcomes)) if tool_outcomes else ((tool, "ok") for tool in turn.tools)
    turn.tool_outcomes = set(pairs) - _get_lost_tool_outcomes(turn)
    turn.counted_totals = get_counted_totals(turn)
    return turn


def encode_tool_outcomes(turn: Turn) -> str | None:
    """Return the value of the column `tool_outcomes`, which includes the calls that were open when `turn` was lost."""
    pairs = turn.tool_outcomes | _get_lost_tool_outcomes(turn) if turn.parts else turn.tool_outcomes
    return None if pairs == {(tool, "ok") for tool in turn.tools} else orjson.dumps(sorted(pairs)).decode()


def _get_lost_tool_outcomes(turn: Turn) -> set[tuple[str, str]]:
    return {(step.name or UNKNOWN, LOST) for step in turn.lost_steps if step.step == "tool"}


def load_turns(db: sqlite3.Connection, turn_ids: Collection[str]) -> dict[str, TurnRow]:
    """Return the stored turns among `turn_ids`, keyed by turn id."""
    rows = execute_in(db, f"{SELECT_TURNS} WHERE turn_id", map(pack_id, turn_ids))
    return {turn.turn_id: turn for turn in map(parse_turn_row, rows)}


def load_turns_by_row(db: sqlite3.Connection, row_ids: list[int]) -> list[TurnRow]:
    """Return the turns with `row_ids`, oldest first."""
    return parse_turn_rows(fetch_rows(db, f"{SELECT_TURNS} WHERE turns.id IN {JSON_LIST}", [to_json_list(row_ids)]))


def parse_turn_rows(rows: Sequence[Sequence[Any]]) -> list[TurnRow]:
    """Convert `rows` of SELECT_TURNS, and sort them oldest first."""
    return sorted(map(parse_turn_row, rows), key=lambda turn: (turn.start_ns, turn.row_id))


def save_turns(
    db: sqlite3.Connection, turns: Collection[TurnRow], updated_at: int, indexed_ids: Mapping[int, Set[str]]
) -> None:
    """Insert or replace `turns`. `indexed_ids` maps a row id to the ids that `lookups` already has for it."""
    for turn in turns:
        turn.collapse_excess_models()
        turn.labels = limit_labels(turn.labels)
    label_sets = [(turn.service, turn.agent, frozenset(turn.tools), frozenset(turn.usage)) for turn in turns]
    last_row_id = max((turn.row_id for turn in turns), default=0)
    label_set_ids = _save_label_sets(db, set(label_sets), updated_at, last_row_id)
    labels_ids = save_labels(db, [turn.labels for turn in turns], last_row_id)
    rows, lookup_rows = [], []
    for turn, label_set, labels_id in zip(turns, label_sets, labels_ids, strict=True):
        rows.append(
            (
                turn.row_id,
                pack_id(turn.turn_id),
                turn.start_ns,
                turn.duration_ns,
                turn.outcome,
                label_set_ids[label_set],
                pack_id(turn.session_id),
                pack_id(turn.user_id),
                pack_ids(turn.invocation_ids),
                b"".join(sorted(turn.trace_ids)),
                turn.tool_calls,
                turn.tool_errors,
                turn.denials,
                orjson.dumps([turn.usage[model].to_list() for model in sorted(turn.usage)]).decode(),
                None if turn.pending is None else orjson.dumps(turn.pending.to_stored_fields()).decode(),
                turn.idle_deadline,
                updated_at,
                turn.last_batch,
                orjson.dumps(turn.findings, default=list).decode() if turn.findings else None,
                orjson.dumps(turn.scores, default=list).decode() if turn.scores else None,
                labels_id,
                encode_tool_outcomes(turn),
                turn.cache_read_tokens,
                turn.document_count,
                turn.encode_parts_and_requests(),
                turn.pending_until_ns,
            )
        )
        partition = turn.row_id >> PARTITION_BITS
        new_ids = get_lookup_ids(turn).difference(indexed_ids.get(turn.row_id, ()))
        lookup_rows += [(partition, compute_checksum(id), turn.row_id) for id in new_ids]
    insert_rows(db, "INSERT OR REPLACE INTO turns", rows)
    insert_rows(db, "INSERT OR IGNORE INTO lookups", lookup_rows)


def get_lookup_ids(turn: Turn) -> set[str]:
    """Return the ids under which `lookups` indexes `turn`."""
    return {turn.session_id, turn.user_id, *turn.invocation_ids, *turn.task_ids}


def encode_name_line(name: str) -> str:
    """Return the substring that a label set's tool or model list contains if and only if it includes `name`."""
    return f"\n  {orjson.dumps(name).decode()}"


def _save_label_sets(
    db: sqlite3.Connection, label_sets: set[_LabelSet], updated_at: int, last_row_id: int
) -> dict[_LabelSet, int]:
    by_columns = {(*labels[:2], _encode_names(labels[2]), _encode_names(labels[3])): labels for labels in label_sets}
    saved_rows = insert_rows(
        db,
        "INSERT INTO shapes (service, agent, tools, models, heard, last_turn)",
        [(*columns, updated_at, last_row_id) for columns in by_columns],
        """ON CONFLICT DO UPDATE SET heard = excluded.heard, last_turn = max(last_turn, excluded.last_turn)
        RETURNING id, service, agent, tools, models""",
    )
    return {by_columns[row[1:]]: row[0] for row in saved_rows}


def _encode_names(names: frozenset[str]) -> str:
    """Return `names` as a sorted JSON array with one name per line."""
    return orjson.dumps(sorted(names), option=orjson.OPT_INDENT_2).decode()
