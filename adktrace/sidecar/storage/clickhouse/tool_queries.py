"""Aggregates tool calls and their failures, exactly for any period."""

from collections import defaultdict
from typing import override

from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.step_queries import get_active_period, match_steps, select_steps
from adktrace.sidecar.storage.intervals import TREND_INTERVALS
from adktrace.sidecar.storage.queries import StepFilter
from adktrace.sidecar.storage.results.base import StepRef, to_datetime
from adktrace.sidecar.storage.results.steps import FailureVariant, ToolReport
from adktrace.sidecar.storage.tool_report import (
    MAX_VARIANTS,
    FailureTotal,
    ToolCounts,
    ToolFailureIndex,
    build_tool_report,
)

type _Tool = tuple[str, str]

_IS_FAILURE = t"outcome = 'error'"


def get_tool_report(db: Database, params: StepFilter) -> ToolReport:
    """Return the tool report for `params`."""
    first_ns, last_ns = params.get_bounds_ns()
    rows = db.fetch_rows(t"""
        SELECT service, tool, count(), countIf(outcome = 'error'), countIf(outcome = 'denied'),
            minIf(time_ns, outcome = 'error'), maxIf(time_ns, outcome = 'error')
        {select_steps(db, "tool", match_steps(params, first_ns, last_ns))} GROUP BY service, tool
    """)
    failure_times_ns = [time_ns for row in rows if row[3] for time_ns in row[5:]]
    start_ns, end_ns = get_active_period(db, first_ns, last_ns, max(failure_times_ns, default=0))
    period = (min(start_ns, min(failure_times_ns, default=0) or start_ns), end_ns)
    index = _FailureIndex()
    if failure_times_ns:
        index.load_failures(db, params, first_ns, last_ns, period)
    return build_tool_report([ToolCounts(*row[:5]) for row in rows], index, period)


class _FailureIndex(ToolFailureIndex):
    """Fetches the aggregates of all tools at once, because each query scans the period."""

    def __init__(self) -> None:
        self._groups: defaultdict[_Tool, dict[FailureTotal, tuple[StepRef, list[FailureVariant]]]] = defaultdict(dict)
        self._run_starts_ns: dict[_Tool, int] = {}
        self._interval_counts: defaultdict[_Tool, list[int]] = defaultdict(lambda: [0] * TREND_INTERVALS)

    def load_failures(
        self, db: Database, params: StepFilter, first_ns: int, last_ns: int, period: tuple[int, int]
    ) -> None:
        """Aggregate the failures from `first_ns` through `last_ns`, and chart them over `period`."""
        failures = select_steps(db, "tool", _IS_FAILURE, match_steps(params, first_ns, last_ns))
        rows = db.fetch_rows(t"""
            SELECT service, tool, error_type, location, codes, sum(total), count(), max(last.1), min(first),
                argMax((message, total, last), last),
                groupArraySorted({MAX_VARIANTS})((-toInt64(total), -last.1, (message, total, last)))
            FROM (
                SELECT service, tool, details['error_type'] AS error_type, details['location'] AS location,
                    details['codes'] AS codes, details['message'] AS message, count() AS total,
                    min((time_ns, span_id, turn_id)) AS first, max((time_ns, span_id, turn_id)) AS last
                {failures} GROUP BY service, tool, error_type, location, codes, message
            ) GROUP BY service, tool, error_type, location, codes ORDER BY error_type, location, codes
        """)
        for service, tool, *totals, first, latest, most_frequent in rows:
            variants = list(dict.fromkeys([latest, *(variant for _, _, variant in most_frequent)]))[:MAX_VARIANTS]
            self._groups[service, tool][FailureTotal(*totals)] = (
                _to_step_ref(*first),
                [FailureVariant(message, count, _to_step_ref(*last)) for message, count, last in variants],
            )
        interval = t"intDiv(time_ns - {period[0]}, {(period[1] - period[0]) // TREND_INTERVALS + 1})"
        query = t"SELECT service, tool, clamp({interval}, 0, {TREND_INTERVALS - 1}) AS index, count() {failures}"
        for service, tool, index, count in db.fetch_rows(t"{query} GROUP BY service, tool, index"):
            self._interval_counts[service, tool][index] = count
        is_until_end = match_steps(params, 0, last_ns)
        rows = db.fetch_rows(t"""
            SELECT service, tool, min(time_ns)
            FROM (SELECT service, tool, time_ns {select_steps(db, "tool", _IS_FAILURE, is_until_end)}) AS failures
            LEFT JOIN (
                SELECT service, tool, max(time_ns) AS success_ns, 1 AS has_success
                {select_steps(db, "tool", t"outcome = 'ok'", is_until_end)} GROUP BY service, tool
            ) AS successes USING (service, tool)
            WHERE NOT has_success OR time_ns > success_ns GROUP BY service, tool
        """)
        self._run_starts_ns = {(service, tool): time_ns for service, tool, time_ns in rows}

    @override
    def list_groups(self, tool: ToolCounts) -> list[FailureTotal]:
        return list(self._groups[tool[:2]])

    @override
    def list_variants(self, tool: ToolCounts, group: FailureTotal) -> list[FailureVariant]:
        return self._groups[tool[:2]][group][1]

    @override
    def get_first_failure(self, tool: ToolCounts, group: FailureTotal) -> StepRef:
        return self._groups[tool[:2]][group][0]

    @override
    def find_run_start_ns(self, tool: ToolCounts) -> int | None:
        return self._run_starts_ns.get(tool[:2])

    @override
    def count_by_interval(self, tool: ToolCounts, first_ns: int, last_ns: int) -> list[int]:
        return self._interval_counts[tool[:2]]


def _to_step_ref(time_ns: int, span_id: bytes, turn_id: str) -> StepRef:
    return StepRef(turn_id or None, span_id.hex(), to_datetime(time_ns))
