"""Cumulative metric series, with cardinality limits."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from adktrace.metrics.definitions import LABEL_VALUE, Metric
from adktrace.metrics.recording import MetricDelta, SeriesKey
from adktrace.semconv.values import OTHER

MAX_LABEL_VALUES = 500
MAX_LABEL_LENGTH = 200
MAX_SERIES = {"counter": 5000, "histogram": 1000}

SeriesId = tuple[Metric, tuple[str, ...], bool]


@dataclass(slots=True, eq=False)
class Series:
    """The cumulative value of one metric for one set of label values."""

    metric: Metric
    labels: tuple[str, ...]
    created: float
    updated: float
    evicted: bool = False
    """True for the overflow series of evicted label values. It increases on eviction, not on new measurements."""
    total: int = 0
    """A counter's value or a histogram's sum."""
    buckets: list[int] = field(default_factory=list)
    """Non-cumulative bucket counts. The last is the +Inf bucket."""
    exemplars: dict[int, tuple[str, int, float]] = field(default_factory=dict)
    """By bucket index: the trace id, value and timestamp of the latest sample."""


@dataclass(slots=True)
class SeriesChanges:
    """The series that one delta updated or removed."""

    updated: set[Series] = field(default_factory=set)
    removed: set[Series] = field(default_factory=set)


class MetricAggregator:
    """Accumulates deltas into series. Not thread-safe.

    Args:
        series: The initial series, such as those loaded from storage.
        max_label_values: The maximum number of values of each unbounded label. Further values become "other".
        idle_seconds: The time after which an unused label value may be evicted in favor of a new one.
    """

    def __init__(
        self, series: Iterable[Series] = (), max_label_values: int = MAX_LABEL_VALUES, idle_seconds: float = inf
    ) -> None:
        self._max_label_values = max_label_values
        self._idle_seconds = idle_seconds
        self._next_eviction_time = 0.0
        self._rebuild_index(list(series))

    def get_series(self) -> list[Series]:
        """Return all series, including overflow series."""
        return list(self._series.values())

    def apply_delta(self, delta: MetricDelta, now: float) -> SeriesChanges:
        """Add `delta` at the Unix time `now`, and return the series that changed."""
        changes = SeriesChanges()
        for key, amount in delta.counts.items():
            self._resolve_series(key, now, changes).total += amount
        for key, samples in delta.samples.items():
            _observe_samples(self._resolve_series(key, now, changes), samples, now)
        return changes

    def _rebuild_index(self, all_series: list[Series]) -> None:
        self._series: dict[SeriesId, Series] = {}
        self._series_counts: Counter[Metric] = Counter()
        self._label_values: defaultdict[str, set[str]] = defaultdict(set)
        for series in all_series:
            self._insert_series(series)

    def _insert_series(self, series: Series) -> Series:
        self._series[series.metric, series.labels, series.evicted] = series
        self._series_counts[series.metric] += 1
        for label, value in _get_unbounded_label_values(series):
            self._label_values[label].add(value)
        return series

    def _resolve_series(self, key: SeriesKey, now: float, changes: SeriesChanges) -> Series:
        metric, labels = key[0], key[1:]
        series = self._series.get((metric, labels, False))
        if series is None:
            labels = tuple(value[:MAX_LABEL_LENGTH] for value in labels)
            limited_labels = self._apply_cardinality_limits(metric, labels)
            if limited_labels != labels and self._evict_idle_values(now, changes):
                limited_labels = self._apply_cardinality_limits(metric, labels)
            series = self._get_or_create_series(metric, limited_labels, False, now)
        series.updated = now
        changes.updated.add(series)
        return series

    def _get_or_create_series(self, metric: Metric, labels: tuple[str, ...], evicted: bool, now: float) -> Series:
        buckets = [0] * (len(metric.buckets) + 1) if metric.buckets else []
        existing = self._series.get((metric, labels, evicted))
        return existing or self._insert_series(Series(metric, labels, now, now, evicted, buckets=buckets))

    def _apply_cardinality_limits(self, metric: Metric, labels: tuple[str, ...]) -> tuple[str, ...]:
        labels_at_limit = [
            label
            for label, name, value in zip(metric.labels, _get_limit_names(metric, labels), labels, strict=True)
            if value not in self._label_values[name] and len(self._label_values[name]) >= self._max_label_values
        ]
        labels = _collapse_labels(metric, labels, labels_at_limit)
        # The service label is collapsed last, so that sums by service stay exact for as long as possible.
        limit = MAX_SERIES[metric.type]
        for threshold, collapsed_labels in (
            (limit, set(metric.unbounded_labels) - {"service"}),
            (limit + limit // 5, {"service"}),
        ):
            if self._series_counts[metric] >= threshold and (metric, labels, False) not in self._series:
                labels = _collapse_labels(metric, labels, collapsed_labels)
        return labels

    def _evict_idle_values(self, now: float, changes: SeriesChanges) -> bool:
        if now < self._next_eviction_time:
            return False
        last_used_at: dict[tuple[str, str], float] = {}
        for series in self._series.values():
            for pair in _get_unbounded_label_values(series):
                last_used_at[pair] = max(last_used_at.get(pair, 0.0), 0.0 if series.evicted else series.updated)
        idle_pairs = {pair for pair, used_at in last_used_at.items() if now - used_at > self._idle_seconds}
        oldest_use = min((used_at for pair, used_at in last_used_at.items() if pair not in idle_pairs), default=now)
        self._next_eviction_time = oldest_use + self._idle_seconds
        evicted_series = {
            series for series in self._series.values() if idle_pairs.intersection(_get_unbounded_label_values(series))
        }
        self._rebuild_index([series for series in self._series.values() if series not in evicted_series])
        for series in evicted_series:
            collapsed_labels = [
                pair[0].partition("=")[0]
                for pair in _get_unbounded_label_values(series)
                if pair[0] != "service" or pair in idle_pairs
            ]
            overflow_series = self._get_or_create_series(
                series.metric, _collapse_labels(series.metric, series.labels, collapsed_labels), True, now
            )
            overflow_series.total += series.total
            overflow_series.buckets = [
                sum(counts) for counts in zip(overflow_series.buckets, series.buckets, strict=True)
            ]
            changes.updated.add(overflow_series)
        changes.updated -= evicted_series
        changes.removed |= evicted_series
        return bool(evicted_series)


def _get_limit_names(metric: Metric, labels: tuple[str, ...]) -> tuple[str, ...]:
    """Return, for each label, the name under which its values are limited. Each turn label has a limit of its own."""
    if LABEL_VALUE not in metric.labels:
        return metric.labels
    key = labels[metric.labels.index("label")]
    return tuple(f"{label}={key}" if label == LABEL_VALUE else label for label in metric.labels)


def _get_unbounded_label_values(series: Series) -> list[tuple[str, str]]:
    metric = series.metric
    rows = zip(metric.labels, _get_limit_names(metric, series.labels), series.labels, strict=True)
    return [(name, value) for label, name, value in rows if label in metric.unbounded_labels and value != OTHER]


def _collapse_labels(metric: Metric, labels: tuple[str, ...], collapsed_labels: Iterable[str]) -> tuple[str, ...]:
    label_names = set(collapsed_labels).intersection(metric.unbounded_labels)
    return tuple(OTHER if label in label_names else value for label, value in zip(metric.labels, labels, strict=True))


def _observe_samples(series: Series, samples: list[tuple[int, bytes]], now: float) -> None:
    bounds, scale, buckets = series.metric.buckets, series.metric.scale, series.buckets
    latest_samples = {}
    total = 0
    for sample in samples:
        bucket = bisect_left(bounds, sample[0] / scale)
        buckets[bucket] += 1
        total += sample[0]
        latest_samples[bucket] = sample
    series.total += total
    for bucket, (value, trace_id) in latest_samples.items():
        if trace_id:
            series.exemplars[bucket] = (trace_id.hex(), value, now)
