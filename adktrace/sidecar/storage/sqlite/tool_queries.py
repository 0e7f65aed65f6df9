"""Aggregates tool calls and their failures, exactly for any period."""

import sqlite3
from typing import override

from adktrace.sidecar.storage.intervals import HOUR_NS, TREND_INTERVALS
from adktrace.sidecar.storage.queries import StepFilter
from adktrace.sidecar.storage.results.base import StepRef, to_datetime
from adktrace.sidecar.storage.results.steps import FailureVariant, ToolReport
from adktrace.sidecar.storage.sqlite.sql import WhereClause, fetch_rows
from adktrace.sidecar.storage.sqlite.step_queries import build_step_filter, fetch_steps, get_active_period
from adktrace.sidecar.storage.tool_report import (
    MAX_VARIANTS,
    FailureTotal,
    ToolCounts,
    ToolFailureIndex,
    build_tool_report,
)


def get_tool_report(db: sqlite3.Connection, params: StepFilter) -> ToolReport:
    """Return the tool report for `params`."""
    first_ns, last_ns = params.get_bounds_ns()
    where = build_step_filter(params, "time_ns", first_ns, last_ns)
    oldest_ns, latest_ns = db.execute(
        f"SELECT min(time_ns), max(time_ns) FROM tool_failures WHERE {where}", where.values
    ).fetchone()
    start_ns, end_ns = get_active_period(db, first_ns, last_ns, latest_ns or 0)
    period = (min(start_ns, oldest_ns or start_ns), end_ns)
    return build_tool_report(_count_calls(db, params, first_ns, last_ns), _FailureIndex(db, first_ns, last_ns), period)


def _count_calls(db: sqlite3.Connection, params: StepFilter, first_ns: int, last_ns: int) -> list[ToolCounts]:
    """Sum the hours that lie inside the period, and count the single calls of the two hours at its ends."""
    edge_hours = (first_ns // HOUR_NS, last_ns // HOUR_NS)
    where = build_step_filter(params, "hour", *edge_hours)
    query = f"""
        WITH counts AS MATERIALIZED (
            SELECT service, tool, outcome, iif(hour NOT IN (?, ?), calls, (
                SELECT count(*) FROM tool_calls AS c CROSS JOIN json_each(offsets_ns)
                WHERE (c.service, c.tool, c.outcome) = (h.service, h.tool, h.outcome)
                AND last_ns >= hour * {HOUR_NS} AND last_ns < (hour + 1) * {HOUR_NS} AND last_ns - value BETWEEN ? AND ?
            )) AS call_count FROM tool_hours AS h WHERE {where}
        )
        SELECT service, tool, sum(call_count), sum(call_count * (outcome = 'error')),
            sum(call_count * (outcome = 'denied'))
        FROM counts WHERE call_count GROUP BY service, tool
    """
    return [ToolCounts(*row) for row in fetch_rows(db, query, [*edge_hours, first_ns, last_ns, *where.values])]


class _FailureIndex(ToolFailureIndex):
    def __init__(self, db: sqlite3.Connection, first_ns: int, last_ns: int) -> None:
        self._db, self._first_ns, self._last_ns = db, first_ns, last_ns

    @override
    def list_groups(self, tool: ToolCounts) -> list[FailureTotal]:
        where = self._build_filter(tool)
        query = f"""
            SELECT error_type, location, codes, count(*), count(DISTINCT message), max(time_ns)
            FROM tool_failures INDEXED BY tool_failures_by_tool WHERE {where} GROUP BY error_type, location, codes
        """
        return [FailureTotal(*row) for row in fetch_rows(self._db, query, where.values)]

    @override
    def list_variants(self, tool: ToolCounts, group: FailureTotal) -> list[FailureVariant]:
        where = self._build_filter(tool, group)
        # With max(), SQLite takes the other columns from the row that has the maximum.
        query = f"""
            message, total FROM (
                SELECT turn, span_id, max(time_ns) AS time_ns, message, count(*) AS total
                FROM tool_failures WHERE {where} GROUP BY message
            ) ORDER BY time_ns = ? DESC, total DESC, time_ns DESC LIMIT {MAX_VARIANTS}
        """
        rows = fetch_steps(self._db, query, [*where.values, group.last_ns])
        return [
            FailureVariant(message, count, StepRef(turn_id, span_id.hex(), to_datetime(time_ns)))
            for turn_id, span_id, time_ns, message, count in rows
        ]

    @override
    def get_first_failure(self, tool: ToolCounts, group: FailureTotal) -> StepRef:
        where = self._build_filter(tool, group)
        query = f"id FROM tool_failures WHERE {where} ORDER BY time_ns LIMIT 1"
        [(turn_id, span_id, time_ns, _)] = fetch_steps(self._db, query, where.values)
        return StepRef(turn_id, span_id.hex(), to_datetime(time_ns))

    @override
    def find_run_start_ns(self, tool: ToolCounts) -> int | None:
        # The calls of one row lie within one hour, so a row that ends over an hour after the period has none in it.
        query = f"""
            WITH successes AS NOT MATERIALIZED (
                SELECT last_ns, offsets_ns FROM tool_calls WHERE service = :service AND tool = :tool AND outcome = 'ok'
            )
            SELECT min(time_ns) FROM tool_failures WHERE service = :service AND tool = :tool AND time_ns <= :end
            AND time_ns > (
                SELECT coalesce(max(last_ns - value), -1) FROM successes CROSS JOIN json_each(offsets_ns)
                WHERE last_ns >= coalesce((SELECT max(last_ns) FROM successes WHERE last_ns <= :end), 0)
                AND last_ns <= :end + {HOUR_NS} AND last_ns - value <= :end
            )
        """
        values = {"service": tool.service, "tool": tool.tool, "end": self._last_ns}
        start_ns: int | None = self._db.execute(query, values).fetchone()[0]
        return start_ns

    @override
    def count_by_interval(self, tool: ToolCounts, first_ns: int, last_ns: int) -> list[int]:
        where, counts = self._build_filter(tool), [0] * TREND_INTERVALS
        query = f"SELECT (time_ns - ?) / ? AS slot, count(*) FROM tool_failures WHERE {where} GROUP BY slot"
        values = [first_ns, (last_ns - first_ns) // TREND_INTERVALS + 1, *where.values]
        for index, count in fetch_rows(self._db, query, values) if tool.errors else ():
            counts[min(max(index, 0), TREND_INTERVALS - 1)] += count
        return counts

    def _build_filter(self, tool: ToolCounts, group: FailureTotal | None = None) -> WhereClause:
        where = WhereClause()
        where.add_condition("service = ? AND tool = ?", tool.service, tool.tool)
        where.add_condition("time_ns BETWEEN ? AND ?", self._first_ns, self._last_ns)
        if group is not None:
            where.add_condition("error_type = ? AND location = ? AND codes = ?", *group[:3])
        return where
