"""Compares the turns that have two values of a label."""

from math import exp
from operator import attrgetter
from typing import Any, NamedTuple

from adktrace.sidecar.debugger import significance
from adktrace.sidecar.debugger.significance import MeasureEvidence, Sample
from adktrace.sidecar.debugger.urls import add_group_filter
from adktrace.sidecar.storage.base import TraceReader
from adktrace.sidecar.storage.queries import BreakdownQuery, ComparisonQuery, TurnFilter, TurnQuery
from adktrace.sidecar.storage.results.comparison import ComparedGroup, Comparison, MeasureComparison
from adktrace.sidecar.storage.results.groups import GroupStatistics, Moments, RatioMoments
from adktrace.sidecar.storage.results.turns import TurnSummary

_EXAMPLE_COUNT = 3
_MICRODOLLARS_PER_DOLLAR = 10**6
_SCORE_PREFIX = "score:"
_EXAMPLE_FILTERS: dict[str, dict[str, str]] = {
    "duration_ms": {"sort": "duration"},
    "cost_usd": {"sort": "cost"},
    "model_calls": {"sort": "tokens"},
    "error_rate": {"outcome": "error"},
    "tool_error_rate": {"tool_outcome": "error"},
    "cache_hit_rate": {"sort": "tokens"},
}
"""For each built-in measure, the parameters that list the turns that show it best."""


class _Observation(NamedTuple):
    """One measure in one group."""

    sample: Sample
    typical: float | None = None
    log_sample: Sample | None = None


def compare_groups(reader: TraceReader, params: ComparisonQuery) -> Comparison:
    """Return the comparison that `params` selects."""
    keys = _select_keys(reader, params)
    turn_filter = TurnFilter.model_validate(_get_turn_filters(params))
    statistics_by_key = reader.get_group_statistics(turn_filter, params.by, [key for key in keys if key is not None])
    baseline, candidate = (statistics_by_key.get(key or "", GroupStatistics()) for key in keys)
    metrics = _compare_measures(baseline, candidate, params.lower_is_better)
    groups = ComparedGroup(keys[0], baseline.turns, []), ComparedGroup(keys[1], candidate.turns, [])
    comparison = Comparison(params.by, *groups, metrics, _select_example_measure(metrics))
    for group in groups:
        if group.turns:
            filters = build_example_filters(params, comparison, group, comparison.example_measure)
            group.examples = _list_turns(reader, filters) or _list_turns(
                reader, _build_group_filters(params, group.key)
            )
    return comparison


def build_example_filters(
    params: ComparisonQuery, comparison: Comparison, group: ComparedGroup, measure_name: str
) -> dict[str, Any]:
    """Return the parameters of the list of those turns of `group` that show the measure `measure_name` best."""
    filters = _build_group_filters(params, group.key)
    if measure_name in _EXAMPLE_FILTERS:
        return _EXAMPLE_FILTERS[measure_name] | filters
    name = measure_name.removeprefix(_SCORE_PREFIX)
    name = name if name in _EXAMPLE_FILTERS else measure_name
    measure, is_lower_better = comparison.metrics[measure_name], name in params.lower_is_better
    means = [mean for mean in (measure.baseline, measure.candidate) if mean is not None]
    return filters | {"score": [*params.score, f"{name}{'>' if is_lower_better else '<'}{sum(means) / len(means):.6g}"]}


def _get_turn_filters(params: ComparisonQuery) -> dict[str, Any]:
    return {name: value for name, value in params.to_dict().items() if name in TurnFilter.model_fields}


def _build_group_filters(params: ComparisonQuery, key: str | None) -> dict[str, Any]:
    return add_group_filter(_get_turn_filters(params), params.by, key)


def _list_turns(reader: TraceReader, filters: dict[str, Any]) -> list[TurnSummary]:
    return reader.list_turns(TurnQuery.model_construct(**filters, limit=_EXAMPLE_COUNT)).turns


def _select_keys(reader: TraceReader, params: ComparisonQuery) -> tuple[str | None, str | None]:
    """Return the baseline and the candidate, by default the two values that were introduced last."""
    baseline, candidate = params.baseline, params.candidate
    if baseline and candidate:
        return baseline, candidate
    # Two values that were both in use at `since` have no order within the period.
    filters = _get_turn_filters(params) | {"since": None}
    keys = _list_keys(reader, params.by, filters)
    candidate = candidate or next((key for key in keys if key != baseline), None)
    if baseline or not candidate:
        return baseline, candidate
    if params.by == "version" and not params.service and len(reader.get_filter_values().services) > 1:
        # The previous version is that of the same service.
        for turn in _list_turns(reader, _build_group_filters(params, candidate))[:1]:
            keys = _list_keys(reader, params.by, filters | {"service": turn.service})
    older_keys = keys[keys.index(candidate) + 1 :] if candidate in keys else []
    return next((key for key in older_keys or keys if key != candidate), None), candidate


def _list_keys(reader: TraceReader, by: str, filters: dict[str, Any]) -> list[str]:
    """Return the values of `by`, the most recently introduced first."""
    groups = reader.get_breakdown(BreakdownQuery.model_validate(filters | {"by": by})).groups
    return [group.key for group in sorted(groups, key=attrgetter("first_started_at"), reverse=True) if group.key]


def _compare_measures(
    baseline: GroupStatistics, candidate: GroupStatistics, lower_is_better: list[str]
) -> dict[str, MeasureComparison]:
    built_in = _observe_measures(baseline), _observe_measures(candidate)
    pairs = {name: (built_in[0][name], built_in[1][name]) for name in built_in[0]}
    higher_is_better = {"cache_hit_rate"}
    for score in sorted(baseline.scores.keys() | candidate.scores.keys()):
        name = _SCORE_PREFIX + score if score in built_in[0] else score
        before, after = (
            _Observation(_summarize(group.scores.get(score, Moments()))) for group in (baseline, candidate)
        )
        pairs[name] = before, after
        if score not in lower_is_better:
            higher_is_better.add(name)
    evidence = {name: MeasureEvidence(_test_pair(*pair), name in higher_is_better) for name, pair in pairs.items()}
    error_counts = baseline.errors, baseline.turns, candidate.errors, candidate.turns
    evidence["error_rate"] = MeasureEvidence(significance.compare_proportions(*error_counts))
    verdicts = significance.decide_verdicts(evidence)
    return {
        name: MeasureComparison(
            baseline=before.sample.mean if before.sample.size else None,
            candidate=after.sample.mean if after.sample.size else None,
            verdict=verdicts[name],
            baseline_turns=before.sample.size,
            candidate_turns=after.sample.size,
            p_value=significance.get_p_value(evidence[name]),
            baseline_typical=before.typical,
            candidate_typical=after.typical,
        )
        for name, (before, after) in pairs.items()
    }


def _observe_measures(group: GroupStatistics) -> dict[str, _Observation]:
    return {
        "duration_ms": _observe_skewed_measure(group.duration_ms, group.log_duration),
        "cost_usd": _observe_skewed_measure(group.cost_microdollars, group.log_cost, _MICRODOLLARS_PER_DOLLAR),
        "model_calls": _Observation(_summarize(group.model_calls)),
        "error_rate": _Observation(significance.summarize_values(group.turns, group.errors, group.errors)),
        "tool_error_rate": _observe_ratio(group.tool_errors),
        "cache_hit_rate": _observe_ratio(group.cache_read_tokens),
    }


def _observe_skewed_measure(values: Moments, logs: Moments, divisor: int = 1) -> _Observation:
    log_sample = _summarize(logs)
    return _Observation(_summarize(values, divisor), exp(log_sample.mean) / divisor if logs.count else None, log_sample)


def _observe_ratio(moments: RatioMoments) -> _Observation:
    x, y = moments.numerator, moments.denominator
    return _Observation(
        significance.summarize_ratio(y.count, x.sum, y.sum, x.sum_squares, y.sum_squares, moments.sum_products)
    )


def _summarize(moments: Moments, divisor: int = 1) -> Sample:
    return significance.summarize_values(moments.count, moments.sum / divisor, moments.sum_squares / divisor**2)


def _test_pair(before: _Observation, after: _Observation) -> list[significance.Evidence]:
    if before.log_sample and after.log_sample:
        return significance.compare_skewed_means(before.sample, after.sample, before.log_sample, after.log_sample)
    return significance.compare_means(before.sample, after.sample)


def _select_example_measure(metrics: dict[str, MeasureComparison]) -> str:
    changed = [name for name, measure in metrics.items() if measure.verdict in ("better", "worse")]
    return min(
        changed, key=lambda name: (metrics[name].verdict != "worse", metrics[name].p_value), default="duration_ms"
    )
