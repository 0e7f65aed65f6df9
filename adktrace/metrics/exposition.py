"""Conversion of series to prometheus-client metric families."""

import time
from collections.abc import Collection, Iterable
from itertools import accumulate

from prometheus_client.metrics_core import Metric as Family
from prometheus_client.samples import Exemplar
from prometheus_client.utils import floatToGoString

from adktrace.metrics.aggregation import Series
from adktrace.metrics.definitions import LABEL_VALUE, METRICS, NEW_TOTALS, NEW_TOTALS_SECONDS, SERVER_METRICS, Metric

_STEP_COUNTERS = {
    metric
    for metric in METRICS.values()
    if metric.type == "counter" and metric.scale == 1 and "service" in metric.labels
}


def create_family(metric: Metric) -> Family:
    """Return an empty metric family for `metric`."""
    return Family(metric.name.removesuffix("_total"), metric.help, metric.type)


def build_families(all_series: Iterable[Series]) -> list[Family]:
    """Return one family for each counter and histogram, with the samples of `all_series`."""
    families = {
        metric: create_family(metric)
        for metric in METRICS.values()
        if metric.type != "gauge" and metric not in SERVER_METRICS
    }
    bounds = {metric: [*map(floatToGoString, metric.buckets), "+Inf"] for metric in families}
    for series in all_series:
        metric = series.metric
        name, add_sample = families[metric].name, families[metric].add_sample
        labels = dict(zip(metric.labels, series.labels, strict=True))
        if LABEL_VALUE in labels:
            labels[labels["label"]] = labels.pop(LABEL_VALUE)
        if series.evicted:
            labels["retired"] = "true"
        if metric.type == "counter":
            add_sample(metric.name, labels, series.total / metric.scale)
        else:
            for bucket, (bound, count) in enumerate(zip(bounds[metric], accumulate(series.buckets), strict=True)):
                add_sample(f"{name}_bucket", {**labels, "le": bound}, count, exemplar=_get_exemplar(series, bucket))
            add_sample(f"{name}_count", labels, sum(series.buckets))
            add_sample(f"{name}_sum", labels, series.total / metric.scale)
    return list(families.values())


def build_new_totals_family(all_series: Collection[Series]) -> Family:
    """Return the gauge with which a query distinguishes a new target's first events from an old target's history."""
    family = create_family(NEW_TOTALS)
    started_at = min((series.created for series in all_series), default=0)
    if time.time() - started_at <= NEW_TOTALS_SECONDS:
        # If the totals move to another target, the label identifies them and the value orders the targets.
        count = sum(series.total for series in all_series if series.metric in _STEP_COUNTERS)
        family.add_sample(family.name, {"started_at": f"{started_at:.6f}"}, count)
    return family


def _get_exemplar(series: Series, bucket: int) -> Exemplar | None:
    if bucket not in series.exemplars:
        return None
    trace_id, value, timestamp = series.exemplars[bucket]
    return Exemplar({"trace_id": trace_id}, value / series.metric.scale, timestamp)
