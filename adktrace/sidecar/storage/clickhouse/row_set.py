"""Relates a set of rows to their traces and turns. Every result depends only on that set, not on its order."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.clickhouse.span_rows import SpanRow, StepColumns
from adktrace.sidecar.storage.clickhouse.step_columns import build_step_columns
from adktrace.sidecar.storage.reconciliation import ReconciledTrace, reconcile_trace

_NO_STEP = StepColumns()


class RowSet:
    """What `rows` describe. `load_related_rows` returns a set from which every summary is complete.

    Attributes:
        spans: The distinct spans, by trace id and span id.
        rows_by_trace: The rows with a span.
        rows_by_turn: The rows that name a first-party turn.
        traces: The traces that need reconciliation.
        linked_trace_ids: The traces whose turns depend on all of the trace's spans.
        score_rows: The rows with a score, by the id of its target.
    """

    def __init__(self, rows: Collection[SpanRow]) -> None:
        self.spans: defaultdict[bytes, dict[bytes, ParsedSpan]] = defaultdict(dict)
        self.rows_by_trace: defaultdict[bytes, list[SpanRow]] = defaultdict(list)
        self.rows_by_turn: defaultdict[str, list[SpanRow]] = defaultdict(list)
        self.score_rows: defaultdict[str, list[SpanRow]] = defaultdict(list)
        self.linked_trace_ids: set[bytes] = set()
        reconciled_ids = set()
        for row in rows:
            if row.turn_id:
                self.rows_by_turn[row.turn_id].append(row)
            if parsed := row.parsed:
                trace_id, start_ns, span_id = row.key
                self.rows_by_trace[trace_id].append(row)
                # Copies of a span have separate rows if their start times differ.
                if start_ns < self.spans[trace_id].setdefault(span_id, parsed).span.start_ns:
                    self.spans[trace_id][span_id] = parsed
                if row.scores:
                    self.score_rows[row.scores[0].target_id].append(row)
                    self.linked_trace_ids.update(row.list_linked_trace_ids())
                if row.needs_reconciliation:
                    reconciled_ids.add(trace_id)
        self.linked_trace_ids = (self.linked_trace_ids | reconciled_ids) & self.spans.keys()
        self.traces: dict[bytes, ReconciledTrace] = {
            id: reconcile_trace(list(self.spans[id].values()), get_first_arrival_ns(self.rows_by_trace[id]))
            for id in sorted(reconciled_ids)
        }
        self._records = {
            (id, node.span.span_id): node.record for id, trace in self.traces.items() for node in trace.nodes
        }

    def get_record(self, parsed: ParsedSpan) -> StepRecord | None:
        """Return the record of `parsed` after reconciliation."""
        return self._records.get((parsed.span.trace_id, parsed.span.span_id), parsed.record)

    def get_step_turn_ids(self, trace_id: bytes) -> dict[bytes, str]:
        """Return the turn of each step of `trace_id` that has one, by span id."""
        records = ((span_id, self.get_record(parsed)) for span_id, parsed in self.spans[trace_id].items())
        return {span_id: record.turn_id for span_id, record in records if record and record.turn_id}

    def is_duplicate(self, row: SpanRow) -> bool:
        """Return whether `row` is not the copy of its span that counts."""
        return row.parsed is not None and self.spans[row.key[0]][row.key[2]] is not row.parsed

    def build_step_columns(self, row: SpanRow) -> StepColumns:
        """Return the columns that `row` must have."""
        if row.report:
            return StepColumns(row.turn_id, user_id=row.report.turn.user_id)
        if (parsed := row.parsed) is None or (record := self.get_record(parsed)) is None:
            return _NO_STEP
        if self.is_duplicate(row):
            return StepColumns(row.turn_id, step=record.step)
        if record.step == "permission" and not record.tool:
            parent = self.spans[parsed.span.trace_id].get(parsed.span.parent_id)
            if parent and parent.record and parent.is_first_party and parent.record.step == "tool":
                record = replace(record, tool=parent.record.tool)
        return build_step_columns(parsed.span, record)

    def group_score_rows(self) -> defaultdict[str, list[SpanRow]]:
        """Return, by turn id, the score rows whose target is the turn, one of its spans, or a trace of only it."""
        rows_by_turn: defaultdict[str, list[SpanRow]] = defaultdict(list)
        trace_ids = {trace_id.hex(): trace_id for trace_id in self.linked_trace_ids}
        for target_id, rows in self.score_rows.items():
            trace_id = trace_ids.get(target_id)
            turn_ids = self.get_step_turn_ids(trace_id) if trace_id else {}
            distinct_ids = set(turn_ids.values())
            if target_id in self.rows_by_turn or target_id in distinct_ids:
                distinct_ids = {target_id}
            default_id = distinct_ids.pop() if len(distinct_ids) == 1 else ""
            for row in rows:
                if turn_id := turn_ids.get(row.scores[0].target_span_id, default_id):
                    rows_by_turn[turn_id].append(row)
        return rows_by_turn


def get_first_arrival_ns(rows: Iterable[SpanRow]) -> int:
    """Return the start time of a turn of `rows` if none of its spans has a valid one."""
    return min(row.arrived_at for row in rows) * NANOSECONDS_PER_SECOND
