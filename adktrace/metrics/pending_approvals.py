"""The gauges of pending approvals, shared by MetricsMonitor and the sidecar."""

from collections import Counter
from collections.abc import Iterable

from prometheus_client.metrics_core import Metric as Family

from adktrace.metrics.aggregation import MAX_LABEL_LENGTH, MAX_LABEL_VALUES
from adktrace.metrics.definitions import OLDEST_PENDING_APPROVAL, PENDING_APPROVALS
from adktrace.metrics.exposition import create_family
from adktrace.semconv.values import OTHER

type RequestGroup = tuple[str, str, float, int]
"""A service, a tool, the Unix time of the oldest request, and the number of requests."""


def build_approval_gauges(
    groups: Iterable[RequestGroup], now: float, max_series: int = MAX_LABEL_VALUES
) -> list[Family]:
    """Return the families for the number of requests in `groups`, and for the age of the oldest at the time `now`."""
    counts: Counter[tuple[str, str]] = Counter()
    max_ages: dict[tuple[str, str], float] = {}
    for service, tool, created_at, request_count in sorted(groups):
        key = (service[:MAX_LABEL_LENGTH], tool[:MAX_LABEL_LENGTH])
        if key not in counts and len(counts) >= max_series:
            key = (OTHER, OTHER)
        counts[key] += request_count
        max_ages[key] = max(max_ages.get(key, 0), round(now - created_at, 3))
    families = [create_family(PENDING_APPROVALS), create_family(OLDEST_PENDING_APPROVAL)]
    for gauge, values in zip(families, (counts.items(), max_ages.items()), strict=True):
        for key, value in values:
            gauge.add_sample(gauge.name, dict(zip(PENDING_APPROVALS.labels, key, strict=True)), value)
    return families
