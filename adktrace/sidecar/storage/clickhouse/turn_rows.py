"""Reads and writes the table `turns`."""

from collections.abc import Iterable, Sequence
from string.templatelib import Template
from typing import Any, NamedTuple

import orjson

from adktrace.semconv.values import UNKNOWN
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.sql import match_ids, split_into_chunks
from adktrace.sidecar.storage.turn_summary import (
    LOST_AFTER_SECONDS,
    Finding,
    ModelUsage,
    PendingSummary,
    Turn,
    TurnScore,
)

USAGE_COLUMNS = ("model_calls", "input_tokens", "output_tokens", "costs", "uncounted_calls", "unpriced_calls")
"""The arrays with the fields of ModelUsage, in order."""

IS_FINISHED = t"outcome NOT IN ('running', 'lost', 'suspended')"

TURN_ORDER = t"cityHash64(turn_id) % 1000000000000000000"
"""Orders turns that have the same start time. It is the second part of a page cursor."""

_NAME, _NAMES = "LowCardinality(String)", "Array(LowCardinality(String))"
_SUMMARY_COLUMN_TYPES = {
    "outcome": _NAME,
    "turn_id": "String",
    "start_ns": "Int64",
    "duration_ns": "Nullable(Int64)",
    "service": _NAME,
    "agent": _NAME,
    "session_id": "String",
    "user_id": "String",
    "invocation_ids": "Array(String)",
    "trace_ids": "Array(FixedString(16))",
    "tools": _NAMES,
    **dict.fromkeys(("tool_calls", "tool_errors", "denials"), "UInt32"),
    "models": _NAMES,
    **dict.fromkeys(USAGE_COLUMNS, "Array(UInt64)"),
    "pending": "String",
    "parts": "String",
    "labels": f"Map({_NAME}, {_NAME})",
    "tool_outcomes": f"Array(Tuple({_NAME}, {_NAME}))",
    "cache_read_tokens": "UInt64",
    "findings": f"Array(Tuple(kind {_NAME}, message String, span_id String))",
    "scores": f"Array(Tuple(name {_NAME}, time_ns Int64, value Float64, comment String))",
}
_COLUMN_TYPES = _SUMMARY_COLUMN_TYPES | {
    "task_ids": "Array(String)",
    "lost_tools": _NAMES,
    "open_tools": _NAMES,
    "pending_until_ns": "Int64",
    "arrived_at": "UInt32",
    "version": "UInt128",
    "active_at": "UInt32",
    "search_text": "String",
    "evidence": "String",
    "is_deleted": "UInt8",
}
_COLUMNS_AFTER_OUTCOME = Template(", ".join(list(_SUMMARY_COLUMN_TYPES)[1:]))


class TurnRow(NamedTuple):
    """One version of a turn's summary."""

    turn: Turn
    arrived_at: int
    version: int
    active_at: int = 0
    search_text: str = ""
    evidence: str = ""
    is_deleted: bool = False


def insert_turn_rows(db: Database, rows: Iterable[TurnRow]) -> None:
    """Store `rows`."""
    db.insert_rows("turns", _COLUMN_TYPES, list(map(_encode_row, rows)))


def select_outcome(db: Database) -> Template:
    """Return the expression for a turn's current outcome. An idle turn becomes lost without a write."""
    return t"if(outcome = 'running' AND active_at <= {int(db.options.clock() - LOST_AFTER_SECONDS)}, 'lost', outcome)"


def select_turns(db: Database, condition: Template) -> Template:
    """Return the FROM and WHERE clauses for the unexpired turns that meet `condition`."""
    return t"FROM turns FINAL WHERE arrived_at > {db.get_expiry_time()} AND ({condition})"


def fetch_turns(db: Database, condition: Template, clauses: Template = t"") -> list[Turn]:
    """Return the turns that meet `condition`. `clauses` may order and limit them."""
    return [turn for _, turn in fetch_keyed_turns(db, t"0", condition, clauses)]


def fetch_keyed_turns(db: Database, key: Template, condition: Template, clauses: Template) -> list[tuple[Any, Turn]]:
    """Return the results of `fetch_turns`, each after its value of the expression `key`."""
    query = t"SELECT {key}, {select_outcome(db)}, {_COLUMNS_AFTER_OUTCOME} {select_turns(db, condition)} {clauses}"
    return [(row[0], _decode_turn(row[1:])) for row in db.fetch_rows(query)]


def load_turns(db: Database, turn_ids: Iterable[str]) -> dict[str, Turn]:
    """Return the stored turns among `turn_ids`, keyed by turn id."""
    conditions = (t"{match_ids(chunk)} AND turn_id IN {chunk}" for chunk in split_into_chunks(turn_ids))
    return {turn.turn_id: turn for condition in conditions for turn in fetch_turns(db, condition)}


def _encode_row(row: TurnRow) -> tuple[Any, ...]:
    turn = row.turn
    open_steps = (step for part in turn.parts for step in part.steps)
    usage = [usage.to_list() for usage in turn.usage.values()]
    return (
        turn.outcome,
        turn.turn_id,
        turn.start_ns,
        turn.duration_ns,
        turn.service,
        turn.agent,
        turn.session_id,
        turn.user_id,
        sorted(turn.invocation_ids),
        sorted(turn.trace_ids),
        sorted(turn.tools),
        turn.tool_calls,
        turn.tool_errors,
        turn.denials,
        list(turn.usage),
        *(zip(*usage, strict=True) if usage else [()] * len(USAGE_COLUMNS)),
        "" if turn.pending is None else orjson.dumps(turn.pending.to_stored_fields()).decode(),
        turn.encode_parts_and_requests() or "",
        turn.labels,
        sorted(turn.tool_outcomes),
        turn.cache_read_tokens,
        turn.findings,
        [(name, *score) for name, score in turn.scores.items()],
        sorted(turn.task_ids),
        [step.name or UNKNOWN for step in turn.lost_steps if step.step == "tool"],
        [step.name or UNKNOWN for step in open_steps if step.step == "tool"],
        turn.pending_until_ns or 0,
        *row[1:],
    )


def _decode_turn(values: Sequence[Any]) -> Turn:
    fields = dict(zip(_SUMMARY_COLUMN_TYPES, values, strict=True))
    usage = zip(fields.pop("models"), *map(fields.pop, USAGE_COLUMNS), strict=True)
    fields["usage"] = {model: ModelUsage(*sums) for model, *sums in usage}
    fields["pending"] = (
        PendingSummary.from_stored_fields(orjson.loads(fields["pending"])) if fields["pending"] else None
    )
    fields["findings"] = list(map(Finding._make, fields["findings"]))
    fields["scores"] = {name: TurnScore(*score) for name, *score in fields["scores"]}
    set_names = ("invocation_ids", "trace_ids", "tools", "tool_outcomes")
    parts = fields.pop("parts")
    fields |= {name: set(fields[name]) for name in set_names}
    turn = Turn(**fields)
    if parts:
        turn.decode_parts_and_requests(parts)
    return turn
