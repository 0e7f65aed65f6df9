import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from adktrace.metrics import definitions
from adktrace.metrics.aggregation import MAX_SERIES, MetricAggregator
from adktrace.metrics.recording import MetricDelta, record_step_metrics
from adktrace.semconv.step_record import StepRecord


def record_tool_calls(aggregator, tools, now=0, agent="clerk", service="shop"):
    delta = MetricDelta()
    for tool in tools:
        record_step_metrics(delta, StepRecord("tool", agent=agent, tool=tool), service, 10**6)
    return aggregator.apply_delta(delta, now)


def count_calls_by_label(label, aggregator):
    calls = Counter()
    for series in aggregator.get_series():
        if series.metric is definitions.TOOL_CALLS:
            calls[series.labels[series.metric.labels.index(label)]] += series.total
    return calls


def test_label_values_over_limit_collapse_to_other():
    aggregator = MetricAggregator()
    record_tool_calls(aggregator, [f"tool{n}" for n in range(600)] + ["tool0"])
    calls = count_calls_by_label("tool", aggregator)
    assert (len(calls), calls["other"], calls["tool0"]) == (501, 100, 2)


def test_series_limit_preserves_service_label():
    aggregator = MetricAggregator()
    for agent in range(100):
        record_tool_calls(aggregator, map(str, range(100)), agent=str(agent))
    assert (
        sum(series.metric is definitions.TOOL_CALLS for series in aggregator.get_series()) == MAX_SERIES["counter"] + 1
    )
    assert count_calls_by_label("service", aggregator) == {"shop": 10_000}


def test_idle_label_value_is_evicted_only_at_limit():
    aggregator = MetricAggregator(max_label_values=2, idle_seconds=100)
    record_tool_calls(aggregator, ["idle", "busy"])
    record_tool_calls(aggregator, ["busy", "early"], now=50)
    record_tool_calls(aggregator, ["busy"], now=120)
    assert count_calls_by_label("tool", aggregator) == {"idle": 1, "busy": 3, "other": 1}

    changes = record_tool_calls(aggregator, ["late"], now=121)
    assert count_calls_by_label("tool", aggregator) == {"busy": 3, "late": 1, "other": 2}
    assert {series.labels[-1] for series in changes.removed} == {"idle", "ok"}
    overflow_series = [
        (series.labels, series.total) for series in aggregator.get_series() if series.evicted and not series.buckets
    ]
    assert overflow_series == [(("shop", "other", "other", "ok"), 1)]


@given(st.integers(0, 2**32))
def test_totals_are_exact_and_changes_reproduce_all_series(seed):
    rng = random.Random(seed)
    aggregator, stored = MetricAggregator(max_label_values=3, idle_seconds=5), {}
    for now in range(40):
        names = [str(now // 4 + rng.randrange(3)) for _ in range(4)]
        changes = record_tool_calls(aggregator, names[:2], now, *names[2:])
        for series in changes.removed:
            stored.pop((series.metric, series.labels, series.evicted), None)
        stored |= {(series.metric, series.labels, series.evicted): series.total for series in changes.updated}

    assert stored == {
        (series.metric, series.labels, series.evicted): series.total for series in aggregator.get_series()
    }
    assert (
        count_calls_by_label("tool", aggregator).total()
        == sum(sum(series.buckets) for series in aggregator.get_series())
        == 80
    )
    assert all(
        len(count_calls_by_label(label, aggregator).keys() - {"other"}) <= 3 for label in ("tool", "agent", "service")
    )
