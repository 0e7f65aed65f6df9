"""Writes the counts of tool calls by hour, and the start times that make a shorter period exact."""

import sqlite3
from collections import defaultdict

from adktrace.otlp.span import MAX_TIME_NS, Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import UNKNOWN
from adktrace.sidecar.storage.intervals import HOUR_NS
from adktrace.sidecar.storage.sqlite.sql import insert_rows, to_json_list


class ToolCallRows:
    """Collects the tool calls of the batch at `position`."""

    def __init__(self, position: int) -> None:
        self._position = position
        self._times_ns: defaultdict[tuple[int, str, str, str], list[int]] = defaultdict(list)

    def add_call(self, span: Span, record: StepRecord) -> None:
        """Add the tool step `span`."""
        time_ns = min(span.start_ns, MAX_TIME_NS)
        self._times_ns[time_ns // HOUR_NS, span.service, record.tool or UNKNOWN, record.outcome].append(time_ns)

    def save_counts(self, db: sqlite3.Connection, updated_at: int) -> None:
        """Add the calls to the table `tool_hours`."""
        rows = [(*key, len(times_ns), updated_at) for key, times_ns in self._times_ns.items()]
        upsert = "ON CONFLICT DO UPDATE SET calls = calls + excluded.calls, heard = excluded.heard"
        insert_rows(db, "INSERT INTO tool_hours", rows, upsert)

    def save_times(self, db: sqlite3.Connection) -> None:
        """Add the calls to the table `tool_calls`."""
        rows = []
        for (_, *labels), times_ns in self._times_ns.items():
            last_ns = max(times_ns)
            rows.append((None, self._position, *labels, last_ns, to_json_list(last_ns - time for time in times_ns)))
        insert_rows(db, "INSERT INTO tool_calls", rows)
