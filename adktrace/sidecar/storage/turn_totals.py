"""Builds the overview and the breakdown from the totals that a backend accumulated."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

from adktrace.otlp.span import MAX_TIME_NS
from adktrace.sidecar.storage.queries import BreakdownQuery
from adktrace.sidecar.storage.results.base import to_datetime, to_milliseconds
from adktrace.sidecar.storage.results.groups import Breakdown, BreakdownGroup
from adktrace.sidecar.storage.results.turns import Interval, Overview
from adktrace.sidecar.storage.turn_reports import get_usage_values, sum_usage, to_usage, to_usage_by_model
from adktrace.sidecar.storage.turn_summary import ModelUsage

# Below this mean length, merging sorted runs is faster than searching in each of them.
_MIN_SEARCHED_RUN_LENGTH = 60

GROUP_SORT_VALUES: dict[str, Callable[[BreakdownGroup], float]] = {
    "cost": lambda group: group.priced_cost_usd,
    "turns": lambda group: group.turns,
    "errors": lambda group: group.errors,
    "duration": lambda group: group.p95_ms or 0,
    "tokens": lambda group: group.reported_input_tokens + group.reported_output_tokens,
}


@dataclass(slots=True)
class TurnTotals:
    """Totals over a group of turns."""

    turns: int = 0
    errors: int = 0
    first_ns: int = MAX_TIME_NS
    usage: ModelUsage = field(default_factory=ModelUsage)
    duration_runs: list[Sequence[int]] = field(default_factory=list)
    """The durations of the finished turns in nanoseconds, as non-empty sorted sequences."""
    percentiles_ns: tuple[int, int] | None = None
    """The p50 and p95 of those durations, from a backend that calculates them instead of returning the runs."""


def build_overview(
    totals_by_start: Mapping[int, TurnTotals],
    step_ns: int,
    usage_by_model: Mapping[str, ModelUsage],
    percentiles_ns: tuple[int, int] | None = None,
) -> Overview:
    """Return the overview of consecutive intervals of `step_ns`, whose totals are keyed by their start time."""
    intervals = [
        Interval(
            to_datetime(start_ns),
            to_datetime(start_ns + step_ns),
            totals.turns,
            totals.errors,
            *_calculate_percentiles(totals.duration_runs, totals.percentiles_ns),
        )
        for start_ns, totals in totals_by_start.items()
    ]
    p50_ms, p95_ms = _calculate_percentiles(
        [run for totals in totals_by_start.values() for run in totals.duration_runs], percentiles_ns
    )
    return Overview(
        turns=sum(interval.turns for interval in intervals),
        errors=sum(interval.errors for interval in intervals),
        p50_ms=p50_ms,
        p95_ms=p95_ms,
        usage=to_usage(sum_usage(usage_by_model)),
        models=to_usage_by_model(usage_by_model),
        intervals=intervals,
        partial=False,
    )


def build_breakdown(totals_by_key: Mapping[str | None, TurnTotals], params: BreakdownQuery) -> Breakdown:
    """Return the groups of `totals_by_key`, sorted and limited as `params` specifies."""
    groups = [
        BreakdownGroup(
            *get_usage_values(totals.usage),
            key,
            totals.turns,
            totals.errors,
            *_calculate_percentiles(totals.duration_runs, totals.percentiles_ns),
            to_datetime(totals.first_ns),
        )
        for key, totals in totals_by_key.items()
    ]
    get_value = GROUP_SORT_VALUES[params.sort]
    groups.sort(key=lambda group: (-get_value(group), -group.turns, group.key or ""))
    return Breakdown(groups[: params.limit], len(groups))


def _calculate_percentiles(
    runs: Sequence[Sequence[int]], known_ns: tuple[int, int] | None
) -> tuple[float | None, float | None]:
    """Return the nearest-rank p50 and p95 of the durations in the sorted `runs`, in milliseconds."""
    if known_ns:
        return to_milliseconds(known_ns[0]), to_milliseconds(known_ns[1])
    if not runs:
        return None, None
    count = sum(map(len, runs))
    ranks = (-(-count // 2), -(-count * 95 // 100))
    if count < _MIN_SEARCHED_RUN_LENGTH * len(runs):
        ordered = sorted(chain.from_iterable(runs))
        p50_ns, p95_ns = (ordered[rank - 1] for rank in ranks)
    else:
        candidates = range(max(run[-1] for run in runs))
        p50_ns, p95_ns = (
            bisect_left(candidates, rank, key=lambda value: sum(map(bisect_right, runs, repeat(value), strict=False)))
            for rank in ranks
        )
    return to_milliseconds(p50_ns), to_milliseconds(p95_ns)
