"""Builds PromQL from the metrics' definitions, so that a name or a label cannot drift."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from adktrace.metrics.definitions import LABEL_VALUE, SIDECAR_SPANS, Metric
from dashboards.increase import build_increase_query

LabelValues = str | tuple[str, ...]

TRUNCATION_REASONS = ("length", "max_tokens")
"""The finish reasons of a response that reached the output token limit."""
FORWARDING_LOSS_RESULTS = ("refused", "expired")


@dataclass(frozen=True, slots=True)
class QueryBuilder:
    """Builds queries over `window`, summed over all sidecars. `by` is a space-separated list of grouping labels."""

    window: str
    up: str = "up"
    variables: Mapping[str, str] = field(default_factory=dict)
    """Label patterns that filter every metric that has the label."""

    def build_increase(self, metric: Metric, by: str = "", **labels: LabelValues) -> str:
        """Return the query for the increase of the counter `metric`."""
        return self._build_aggregated_increase(metric, "", by, self._build_matchers(metric, labels))

    def build_increase_or_zero(self, metric: Metric, **labels: LabelValues) -> str:
        """Like `build_increase`, but zero when the counter has no series."""
        return _add_zero_fallback(self.build_increase(metric, "", **labels), f"max_over_time({self.up}[{self.window}])")

    def build_ratio(
        self, metric: Metric, numerator_labels: Mapping[str, LabelValues], by: str = "", **labels: LabelValues
    ) -> str:
        """Return the query for the fraction of the increase that matches `numerator_labels`."""
        numerator = (
            self.build_increase(metric, by, **labels, **numerator_labels)
            if by
            else self.build_increase_or_zero(metric, **labels, **numerator_labels)
        )
        return f"{numerator} / ({self.build_increase(metric, by, **labels)} > 0)"

    def build_quantile(self, quantile: float, metric: Metric, by: str = "", **labels: LabelValues) -> str:
        buckets = self._build_aggregated_increase(metric, "_bucket", f"{by} le", self._build_matchers(metric, labels))
        # The comparison drops the NaN of a window in which nothing happened.
        return f"histogram_quantile({quantile}, {buckets}) >= 0"

    def build_sum(self, metric: Metric, by: str = "") -> str:
        """Return the query for the sum of a histogram's observations."""
        return self._build_aggregated_increase(metric, "_sum", by, self._build_matchers(metric, {}))

    def build_count_above(self, bound: float, metric: Metric, by: str = "") -> str:
        """Return the query for the number of observations above the bucket boundary `bound`."""
        if bound not in metric.buckets:
            raise ValueError(f"{metric.name} has no bucket that ends at {bound}.")
        matchers = self._build_matchers(metric, {})
        up_to_bound = self._build_aggregated_increase(metric, "_bucket", by, [*matchers, f'le="{float(bound)}"'])
        return f"({self._build_aggregated_increase(metric, '_count', by, matchers)} - {up_to_bound})"

    def build_gauge(self, metric: Metric, by: str = "", **labels: LabelValues) -> str:
        """Return the query for the current value of a gauge."""
        return _build_aggregation("sum", metric, by, self._build_selector(metric, labels))

    def build_gauge_or_zero(self, metric: Metric, **labels: LabelValues) -> str:
        """Like `build_gauge`, but zero when the gauge has no series."""
        return _add_zero_fallback(self.build_gauge(metric, "", **labels), self.up)

    def build_shared_gauge(self, metric: Metric, by: str = "", combine: str = "sum") -> str:
        """Return the query for a gauge whose series every target reports, aggregated with `combine`."""
        deduplicated = _build_aggregation("max", metric, " ".join(metric.labels), self._build_selector(metric, {}))
        return _build_aggregation(combine, metric, by, deduplicated)

    def build_peak(self, metric: Metric, by: str, combine: str = "sum") -> str:
        """Return the query for each series' maximum in the window, aggregated with `combine`."""
        return _build_aggregation(
            combine, metric, by, f"max_over_time({self._build_selector(metric, {})}[{self.window}])"
        )

    def build_sidecar_up(self) -> str:
        """Return `up` for the targets in a job named after adktrace, and those that served sidecar metrics."""
        instance = "".join(f', instance=~"{value}"' for label, value in self.variables.items() if label == "instance")
        served_metrics = f'last_over_time({SIDECAR_SPANS.name}{{result="accepted"{instance}}}[1d])'
        return f'(up{{job=~".*adktrace.*"{instance}}} or ({self.up} and on (job, instance) {served_metrics}))'

    def _build_selector(self, metric: Metric, labels: Mapping[str, LabelValues]) -> str:
        return metric.name + "{" + ", ".join(self._build_matchers(metric, labels)) + "}"

    def _build_aggregated_increase(self, metric: Metric, suffix: str, by: str, matchers: list[str]) -> str:
        metric_labels = (*metric.labels, "le") if suffix == "_bucket" else metric.labels
        increase = build_increase_query(metric.name + suffix, matchers, metric_labels, self.window, self.up)
        # The value of a turn label is exposed under the name that the `label` matcher selects.
        return _build_aggregation("sum", metric, by, increase).replace(LABEL_VALUE, self.variables.get("label", ""))

    def _build_matchers(self, metric: Metric, labels: Mapping[str, LabelValues]) -> list[str]:
        _check_labels(metric, set(labels))
        variable_matchers = [
            (label, (value,)) for label, value in self.variables.items() if label in (*metric.labels, "instance")
        ]
        return [
            f'{label}="{values}"' if isinstance(values, str) else f'{label}=~"{"|".join(values)}"'
            for label, values in (*variable_matchers, *labels.items())
        ]


def _build_aggregation(operator: str, metric: Metric, by: str, expression: str) -> str:
    _check_labels(metric, set(by.split()) - {"le", "instance"})
    return f"{operator} by ({', '.join(by.split())}) ({expression})" if by else f"{operator}({expression})"


def _add_zero_fallback(expression: str, up: str) -> str:
    # The value is unknown, not zero, when no target is up.
    return f"({expression} or 0 * max({up} == 1))"


def _check_labels(metric: Metric, labels: set[str]) -> None:
    if unknown := labels.difference(metric.labels):
        raise ValueError(f"{metric.name} has no label {', '.join(sorted(unknown))}.")
