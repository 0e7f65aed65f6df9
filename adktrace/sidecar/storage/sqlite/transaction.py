"""One write transaction, and the turn updates that come from live reports and idle timeouts."""

import sqlite3
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil

from adktrace.metrics.recording import MetricDelta, record_step_metrics
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.storage.label_metrics import record_label_metrics
from adktrace.sidecar.storage.sqlite import turn_rows
from adktrace.sidecar.storage.sqlite.sql import get_last_id
from adktrace.sidecar.storage.sqlite.tombstones import find_erased_turn_ids
from adktrace.sidecar.storage.sqlite.turn_rows import SELECT_TURNS, TurnRow, get_lookup_ids, parse_turn_row
from adktrace.sidecar.storage.turn_summary import (
    LOST,
    LOST_AFTER_SECONDS,
    RUNNING,
    THIRD_PARTY_IDLE_SECONDS,
    RunningTurn,
)

_MAX_IDLE_TURNS_PER_PASS = 2000


@dataclass(slots=True)
class Transaction:
    """The open transaction on `db`, its Unix time `now`, and the metric changes that commit with it."""

    db: sqlite3.Connection
    now: float
    metric_label_names: Mapping[str, str] = field(default_factory=dict)
    """The result of `get_metric_label_names`."""
    metric_delta: MetricDelta = field(default_factory=MetricDelta)
    _indexed_ids: dict[int, set[str]] = field(default_factory=dict)

    def load_or_create_turns(self, turn_ids: Collection[str]) -> dict[str, TurnRow]:
        """Return a summary for each of `turn_ids`. Save them before the next call, which would reuse new row ids."""
        turns = turn_rows.load_turns(self.db, turn_ids)
        self._indexed_ids = {turn.row_id: get_lookup_ids(turn) for turn in turns.values()}
        row_id, now_ns = get_last_id(self.db, "turns"), int(self.now * NANOSECONDS_PER_SECOND)
        for turn_id in turn_ids:
            if turn_id not in turns:
                row_id += 1
                turns[turn_id] = TurnRow(turn_id, now_ns, row_id=row_id)
        return turns

    def save_turns(self, turns: Collection[TurnRow]) -> None:
        """Write `turns` and restart their idle timeouts."""
        for turn in turns:
            if turn.outcome == RUNNING or (turn.needs_counting and turn.pending and turn.pending.is_root_presumed):
                turn.idle_deadline = ceil(self.now + LOST_AFTER_SECONDS)
            else:
                turn.idle_deadline = round(self.now + THIRD_PARTY_IDLE_SECONDS) if turn.needs_counting else None
            if turn.labels:
                turn.counted_totals = record_label_metrics(
                    self.metric_delta, turn, turn.counted_totals, self.metric_label_names
                )
        turn_rows.save_turns(self.db, turns, int(self.now), self._indexed_ids)


def record_unfinished_turns(transaction: Transaction, reports: Sequence[RunningTurn], outcome: str) -> list[TurnRow]:
    """Apply `reports` with `outcome`, RUNNING or LOST, and return their turns. Create the missing ones."""
    erased_ids = find_erased_turn_ids(transaction.db, [report.turn_id for report in reports])
    reports = [report for report in reports if report.turn_id not in erased_ids]
    turns = transaction.load_or_create_turns(dict.fromkeys(report.turn_id for report in reports))
    for report in reports:
        turns[report.turn_id].apply_live_report(report, int(transaction.now * NANOSECONDS_PER_SECOND), outcome)
    transaction.save_turns(turns.values())
    return list(turns.values())


def process_idle_turns(transaction: Transaction) -> bool:
    """Count idle finished third-party turns, and mark idle running turns as lost. Return whether more may be due."""
    rows = transaction.db.execute(f"{SELECT_TURNS} WHERE due <= ? LIMIT ?", (transaction.now, _MAX_IDLE_TURNS_PER_PASS))
    turns = [parse_turn_row(row) for row in rows]
    for turn in turns:
        if turn.needs_counting and turn.pending is not None:
            turn.pending.is_counted = True
            record = StepRecord("invocation", turn.outcome, turn.agent, origin="turn")
            trace_id = min(turn.trace_ids, default=b"")
            record_step_metrics(transaction.metric_delta, record, turn.service, turn.duration_ns, trace_id)
        else:
            turn.outcome = LOST
    transaction.save_turns(turns)
    return len(turns) == _MAX_IDLE_TURNS_PER_PASS
