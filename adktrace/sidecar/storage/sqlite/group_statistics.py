"""Computes the sums from which groups of turns are compared."""

import json
import sqlite3
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, compress
from math import log, sumprod
from operator import itemgetter, not_
from typing import Any

from adktrace.sidecar.storage.queries import TurnFilter
from adktrace.sidecar.storage.results.groups import GroupStatistics, Moments, RatioMoments
from adktrace.sidecar.storage.sqlite.blocks import BlockRows, separate_rollups
from adktrace.sidecar.storage.sqlite.grouping import Grouping
from adktrace.sidecar.storage.sqlite.selection import TurnSelection

_COLUMN_NAMES = (
    *("duration", "is_error", "cost", "unpriced_calls", "calls"),
    *("tool_errors", "tool_calls", "cache_read_tokens"),
)


def compute_group_statistics(
    db: sqlite3.Connection, params: TurnFilter, by: str, keys: Collection[str | None]
) -> dict[str | None, GroupStatistics]:
    """Return the sums over the finished turns that match `params`, for each of the values `keys` of `by`."""
    grouping, selection = Grouping(db, by), TurnSelection(db, params)
    selection.exclude_unfinished_turns()
    selection.exclude_replays(by)
    statistics = {key: GroupStatistics() for key in keys}
    rollup_name = _get_rollup_name(grouping)
    for chunk in selection.scan_chunks([*_COLUMN_NAMES, "input_tokens", "scores", *grouping.column_names, rollup_name]):
        rollups, remaining_rows = separate_rollups(chunk, rollup_name)
        for key, fields in chain.from_iterable(map(json.loads, rollups)):
            if key in statistics:
                _add_fields(statistics[key], fields)
        for rows, getters in grouping.group_parts(remaining_rows):
            if selected := [(statistics[key], getters[key]) for key in statistics.keys() & getters.keys()]:
                _add_part(rows, selected)
    return statistics


def build_statistics_rollup(grouping: Grouping, rows: BlockRows) -> dict[str, bytes]:
    """Return the column that holds the sums over `rows` for each key of `grouping`, which must be by a label."""
    [(_, getters)] = grouping.group_parts([rows])
    statistics = {key: GroupStatistics() for key in getters}
    _add_part(rows, [(statistics[key], getter) for key, getter in getters.items()])
    # Sums of squares can exceed the 64 bits that orjson supports.
    return {_get_rollup_name(grouping): json.dumps([(key, asdict(sums)) for key, sums in statistics.items()]).encode()}


def _get_rollup_name(grouping: Grouping) -> str:
    return f"statistics by {grouping.by}"


def _add_fields(sums: Any, fields: Mapping[str, Any]) -> None:
    """Add `fields`, a result of `asdict`, to the dataclass `sums`."""
    for name, value in fields.items():
        if name == "scores":
            for score_name, score_fields in value.items():
                _add_fields(sums.scores.setdefault(score_name, Moments()), score_fields)
        elif isinstance(value, dict):
            _add_fields(getattr(sums, name), value)
        else:
            setattr(sums, name, getattr(sums, name) + value)


def _add_part(rows: BlockRows, groups: Sequence[tuple[GroupStatistics, itemgetter[Any]]]) -> None:
    # Cached tokens are not stored by model, so their denominator is that of the whole turn.
    columns = [*map(rows.get_integers, _COLUMN_NAMES), rows.select_values(rows.block.get_integers("input_tokens"))]
    scores = {name: rows.select_values(values) for name, values in rows.block.get_scores().items()}
    for statistics, getter in groups:
        _add_columns(statistics, list(map(getter, columns)))
        for name, column in scores.items():
            if values := [value for value in getter(column) if value is not None]:
                statistics.scores.setdefault(name, Moments()).add_values(values)


def _add_columns(statistics: GroupStatistics, columns: Sequence[Sequence[int]]) -> None:
    durations_ns, error_flags, costs, unpriced_calls, calls, *ratios = columns
    statistics.turns += len(error_flags)
    statistics.errors += sum(error_flags)
    _add_millionths(statistics.duration_ms, statistics.log_duration, durations_ns[bisect_left(durations_ns, 0) :])
    priced_costs = list(compress(costs, map(not_, unpriced_calls))) if any(unpriced_calls) else costs
    _add_millionths(statistics.cost_microdollars, statistics.log_cost, priced_costs)
    statistics.model_calls.add_values(calls)
    _add_ratios(statistics.tool_errors, *ratios[:2])
    _add_ratios(statistics.cache_read_tokens, *ratios[2:])


def _add_millionths(moments: Moments, log_moments: Moments, values: Sequence[int]) -> None:
    scaled_values = [value / 1e6 for value in values]
    moments.add_values(scaled_values)
    log_moments.add_values(list(map(log, filter(None, scaled_values))))


def _add_ratios(moments: RatioMoments, numerators: Sequence[int], denominators: Sequence[int]) -> None:
    if not all(denominators):
        numerators, denominators = list(compress(numerators, denominators)), list(filter(None, denominators))
    moments.denominator.add_values(denominators)
    if any(numerators):
        moments.numerator.add_values(numerators)
        moments.sum_products += sumprod(numerators, denominators)
    else:
        moments.numerator.count += len(numerators)
