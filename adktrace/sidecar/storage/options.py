"""The options of a store."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from adktrace.metrics.aggregation import MAX_LABEL_VALUES

MIN_DISK_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class StoreOptions:
    """The retention limits, metric cardinality limit, forwarding destinations and clock of a store."""

    retention_seconds: float = 7 * 86_400
    max_disk_bytes: int = 10 << 30
    max_label_values: int = MAX_LABEL_VALUES
    destinations: tuple[str, ...] = ()
    """The names of the forwarding cursors. They become metric labels, so they must not contain a secret."""
    clock: Callable[[], float] = time.time
    metric_labels: tuple[str, ...] = ()
    """The keys of the labels by which turns are counted, beside `version`."""
