"""Aggregates turns exactly: the overview, breakdowns, and the statistics from which groups are compared."""

from collections.abc import Collection, Sequence
from string.templatelib import Template
from typing import Any

from adktrace.core.labels import REPLAY_LABEL
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.sql import join_sql
from adktrace.sidecar.storage.clickhouse.turn_filters import match_turns
from adktrace.sidecar.storage.clickhouse.turn_rows import IS_FINISHED, USAGE_COLUMNS, select_turns
from adktrace.sidecar.storage.intervals import get_interval_starts
from adktrace.sidecar.storage.queries import BreakdownQuery, TurnFilter
from adktrace.sidecar.storage.replays import includes_replays
from adktrace.sidecar.storage.results.groups import Breakdown, GroupStatistics, Moments, RatioMoments
from adktrace.sidecar.storage.results.turns import Overview
from adktrace.sidecar.storage.turn_summary import MAX_INT64, ModelUsage
from adktrace.sidecar.storage.turn_totals import TurnTotals, build_breakdown, build_overview

_USAGE = [Template(name) for name in USAGE_COLUMNS]
# quantileExact rounds a rank up. On negated values with the opposite level, that gives the nearest-rank percentile.
_TOTALS = t"""
    count() AS turn_count, countIf(outcome = 'error') AS error_count, min(start_ns),
    countIf({IS_FINISHED} AND duration_ns IS NOT NULL) AS duration_count,
    quantilesExactIf(0.5, 0.05)(-assumeNotNull(duration_ns), {IS_FINISHED} AND duration_ns IS NOT NULL) AS quantiles
"""
_GROUP_COLUMNS = {"user": t"user_id", "agent": t"agent", "service": t"service"}
_SORT_VALUES = {
    "cost": t"sum_costs",
    "turns": t"turn_count",
    "errors": t"error_count",
    "duration": t"if(duration_count > 0, -quantiles[2], 0)",
    "tokens": t"sum_input_tokens + sum_output_tokens",
}
# In picodollars, 64 bits hold only 18 million dollars.
_USAGE_SUMS = join_sql(", ", (t"sum(toUInt128(group_{name})) AS sum_{name}" for name in _USAGE))
_GROUP_USAGE = join_sql(", ", (t"group_{name}" for name in _USAGE))


def get_overview(db: Database, params: TurnFilter) -> Overview:
    """Return the totals of the turns that match `params`."""
    turns = select_turns(db, _match_counted_turns(db, params))
    [(last_ns, *values)] = db.fetch_rows(t"SELECT max(start_ns), {_TOTALS} {turns}")
    if not (totals := _parse_totals(values)).turns:
        return build_overview({}, 0, {})
    starts = get_interval_starts(totals.first_ns, last_ns)
    rows = db.fetch_rows(t"SELECT start_ns - start_ns % {starts.step} AS start, {_TOTALS} {turns} GROUP BY start")
    totals_by_start = {start_ns: _parse_totals(values) for start_ns, *values in rows}
    totals_by_start = {start_ns: totals_by_start.get(start_ns) or TurnTotals() for start_ns in starts}
    return build_overview(totals_by_start, starts.step, sum_usage_by_model(db, turns), totals.percentiles_ns)


def sum_usage_by_model(db: Database, turns: Template) -> dict[str, ModelUsage]:
    """Return the usage of `turns`, which is a query from its FROM clause on."""
    query = t"SELECT key, {_USAGE_SUMS} FROM {_group_turns(turns, 'model')} WHERE key != '' GROUP BY key"
    return {model: ModelUsage(*sums) for model, *sums in db.fetch_rows(query)}


def get_breakdown(db: Database, params: BreakdownQuery) -> Breakdown:
    """Return the totals of the turns that match `params`, for each value of `params.by`."""
    rows = db.fetch_rows(t"""
        SELECT key, count() OVER (), {_USAGE_SUMS}, {_TOTALS}
        FROM {_group_turns(select_turns(db, _match_counted_turns(db, params, params.by)), params.by)} GROUP BY key
        ORDER BY {_SORT_VALUES[params.sort]} DESC, turn_count DESC, key LIMIT {params.limit or MAX_INT64}
    """)
    breakdown = build_breakdown({row[0] or None: _parse_totals(row[8:], ModelUsage(*row[2:8])) for row in rows}, params)
    breakdown.group_count = rows[0][1] if rows else 0
    return breakdown


def get_group_statistics(
    db: Database, params: TurnFilter, by: str, keys: Collection[str | None]
) -> dict[str | None, GroupStatistics]:
    """Return the sums over the finished turns that match `params`, for each of the values `keys` of `by`."""
    turns = _group_turns(select_turns(db, t"{_match_counted_turns(db, params, by)} AND {IS_FINISHED}"), by)
    is_selected = t"key IN {[key or '' for key in keys]}"
    has_duration, is_priced = t"duration_ns IS NOT NULL", t"group_unpriced_calls = 0"
    milliseconds, microdollars = t"assumeNotNull(duration_ns) / 1e6", t"group_costs / 1e6"
    aggregates = [
        _select_moments(milliseconds, has_duration),
        _select_moments(t"log({milliseconds})", t"{milliseconds} > 0 AND {has_duration}"),
        _select_moments(microdollars, is_priced),
        _select_moments(t"log({microdollars})", t"{microdollars} > 0 AND {is_priced}"),
        _select_moments(t"group_model_calls"),
        _select_ratio_moments(t"tool_errors", t"tool_calls"),
        # Cached tokens are not stored by model, so their denominator is that of the whole turn.
        _select_ratio_moments(t"cache_read_tokens", t"arraySum(input_tokens)"),
    ]
    statistics = {key: GroupStatistics() for key in keys}
    query = t"""SELECT key, count(), countIf(outcome = 'error'), {join_sql(", ", aggregates)}
        FROM {turns} WHERE {is_selected} GROUP BY key"""
    for key, turn_count, error_count, *moments in db.fetch_rows(query):
        group = statistics[key or None] = GroupStatistics(turn_count, error_count)
        group.duration_ms, group.log_duration, group.cost_microdollars, group.log_cost, group.model_calls = (
            Moments(*sums) for sums in moments[:5]
        )
        group.tool_errors, group.cache_read_tokens = (
            RatioMoments(Moments(*numerator), Moments(*denominator), products)
            for numerator, denominator, products in moments[5:]
        )
    query = t"""SELECT key, score.name, {_select_moments(t"score.value")}
        FROM (SELECT key, arrayJoin(scores) AS score FROM {turns} WHERE {is_selected}) GROUP BY key, score.name"""
    for key, name, moments in db.fetch_rows(query):
        statistics[key or None].scores[name] = Moments(*moments)
    return statistics


def _match_counted_turns(db: Database, params: TurnFilter, by: str = "") -> Template:
    condition = match_turns(db, params)
    return condition if includes_replays(params, by) else t"{condition} AND labels[{REPLAY_LABEL}] = ''"


def _group_turns(turns: Template, by: str) -> Template:
    """Return a table with a row for each of `turns` and each of its values `key` of `by`, with that group's usage."""
    if by == "model":
        arrays = join_sql(", ", (t"{name} AS group_{name}" for name in _USAGE))
        return t"(SELECT *, key, {_GROUP_USAGE} FROM (SELECT * {turns}) LEFT ARRAY JOIN models AS key, {arrays})"
    key = _GROUP_COLUMNS.get(by) or t"labels[{by.removeprefix('label:')}]"
    sums = join_sql(", ", (t"total_{name} AS group_{name}" for name in _USAGE))
    return t"(SELECT *, {key} AS key, {sums} {turns})"


def _select_moments(value: Template, condition: Template = t"1") -> Template:
    value = t"toFloat64({value})"
    return t"(countIf({condition}), sumKahanIf({value}, {condition}), sumKahanIf({value} * {value}, {condition}))"


def _select_ratio_moments(numerator: Template, denominator: Template) -> Template:
    condition = t"{denominator} > 0"
    products = t"sumKahanIf(toFloat64({numerator}) * {denominator}, {condition})"
    return t"({_select_moments(numerator, condition)}, {_select_moments(denominator, condition)}, {products})"


def _parse_totals(values: Sequence[Any], usage: ModelUsage | None = None) -> TurnTotals:
    turn_count, error_count, first_ns, duration_count, quantiles = values
    percentiles_ns = (-quantiles[0], -quantiles[1]) if duration_count else None
    return TurnTotals(turn_count, error_count, first_ns, usage or ModelUsage(), percentiles_ns=percentiles_ns)
