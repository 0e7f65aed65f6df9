"""Writes the tables that index steps across turns: tool calls, permission decisions and waits, and artifact uses."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from adktrace.metrics.recording import get_artifact_outcome
from adktrace.otlp.span import MAX_TIME_NS, Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import NANOSECONDS_PER_SECOND, UNKNOWN
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.error_codes import find_error_codes
from adktrace.sidecar.storage.span_fields import (
    calculate_overlap_ns,
    get_artifact_key,
    get_permission_fields,
    get_raising_location,
    get_span_error,
)
from adktrace.sidecar.storage.sqlite.ids import compute_checksum, pack_id
from adktrace.sidecar.storage.sqlite.sql import execute_in, fetch_value, insert_rows
from adktrace.sidecar.storage.sqlite.tool_call_rows import ToolCallRows
from adktrace.sidecar.storage.sqlite.transaction import Transaction

STEP_TABLES = ("permission_waits", "tool_calls", "tool_failures", "permissions", "artifact_uses", "scores")
"""The tables whose rows are deleted together with their batch."""


class StepRows:
    """Collects the index rows of the batch at `position`."""

    def __init__(self, position: int) -> None:
        self._position = position
        self._rows_by_table: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._tool_calls = ToolCallRows(position)

    def add_step(self, span: Span, record: StepRecord, turn_row_id: int | None) -> None:
        """Add the rows for `span`, if its kind of step is indexed."""
        if record.step == "tool" and record.outcome != "suspended":
            self._tool_calls.add_call(span, record)
            if record.outcome == "error":
                self._append_row("tool_failures", span, turn_row_id, _get_failure_columns(span, record))
        elif record.step == "permission" and record.decision:
            wait_ns = record.get_total_duration_ns(span.duration_ns)
            self._append_row("permissions", span, turn_row_id, (*get_permission_fields(span, record), wait_ns))
        elif record.step == "artifact" and record.operation != "list":
            self._append_row("artifact_uses", span, turn_row_id, _get_artifact_columns(span, record))

    def save_rows(self, transaction: Transaction) -> None:
        """Insert the collected rows in `transaction`."""
        for table, rows in self._rows_by_table.items():
            # Steps are added last to first, and row ids must follow the order of arrival.
            insert_rows(transaction.db, f"INSERT INTO {table}", rows[::-1])
        self._tool_calls.save_counts(transaction.db, int(transaction.now))
        self._tool_calls.save_times(transaction.db)

    def _append_row(self, table: str, span: Span, turn_row_id: int | None, columns: tuple[Any, ...]) -> None:
        time_ns = min(span.start_ns, MAX_TIME_NS)
        row = (None, self._position, turn_row_id, span.span_id, time_ns, span.service, *columns)
        self._rows_by_table[table].append(row)


def link_permissions_to_tools(db: sqlite3.Connection, position: int, spans: Sequence[ParsedSpan]) -> None:
    """Fill in the missing tool names and permission waits in the records of `spans`, before they are measured.

    The runtime sets the tool name on a permission span and the wait on a tool span. Other senders may set only the
    permission span's parent.
    """
    unlinked = [
        (parsed.span, record)
        for parsed in spans
        if (record := parsed.record) and record.step == "permission" and parsed.is_first_party and not record.tool
    ]
    if not unlinked and not fetch_value(db, "SELECT 1 FROM permission_waits LIMIT 1"):
        return
    tool_steps = {
        parsed.span.trace_id + parsed.span.span_id: (parsed.span, record)
        for parsed in spans
        if (record := parsed.record) and record.step == "tool" and parsed.is_first_party
    }
    rows = []
    for span, record in unlinked:
        parent_key = span.trace_id + span.parent_id[:8]
        if parent_key in tool_steps:
            record.tool = tool_steps[parent_key][1].tool
        if span.duration_ns:
            rows.append((None, position, parent_key, span.start_ns, span.duration_ns))
    insert_rows(db, "INSERT INTO permission_waits", rows)
    waits: defaultdict[bytes, list[tuple[int, int]]] = defaultdict(list)
    query = "SELECT parent, start_ns, wait_ns FROM permission_waits WHERE parent"
    for parent_key, start_ns, wait_ns in execute_in(db, query, tool_steps):
        waits[parent_key].append((start_ns, start_ns + wait_ns))
    for parent_key, intervals in waits.items():
        span, record = tool_steps[parent_key]
        if not record.permission_wait:
            record.permission_wait = calculate_overlap_ns(span, intervals) / NANOSECONDS_PER_SECOND


def _get_failure_columns(span: Span, record: StepRecord) -> tuple[str, ...]:
    error_type, message = get_span_error(span, record)
    return record.tool or UNKNOWN, error_type, message, get_raising_location(span), find_error_codes(message)


def _get_artifact_columns(span: Span, record: StepRecord) -> tuple[Any, ...]:
    app, user_id, session_id, name = get_artifact_key(span, record)
    return (
        compute_checksum(user_id, session_id, name),
        app,
        pack_id(user_id),
        pack_id(session_id),
        name,
        record.operation,
        get_artifact_outcome(record),
        record.version,
        record.size,
    )
