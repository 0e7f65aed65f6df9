"""Results about groups of turns: a breakdown, and the sums from which two groups are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from math import sumprod

from adktrace.sidecar.storage.results.base import result_model
from adktrace.sidecar.storage.results.turns import Usage


@result_model
class BreakdownGroup(Usage):
    """Totals over the turns that share a value. The fields that it shares with Usage are described there."""

    key: str | None
    """The value. Null for the turns that have none."""
    turns: int
    errors: int
    p50_ms: float | None
    p95_ms: float | None
    first_started_at: datetime
    """The start time of the oldest turn."""


@result_model
class Breakdown:
    """Totals by label, user, agent, model or service."""

    groups: list[BreakdownGroup]
    """A turn that called several models is in the group of each, with only that model's tokens and cost."""
    group_count: int
    """The number of groups before `limit` is applied."""


@dataclass(slots=True)
class Moments:
    """The size, sum and sum of squares of a sample."""

    count: int = 0
    sum: float = 0
    sum_squares: float = 0

    def add_values(self, values: Sequence[float]) -> None:
        """Add `values` to the sample."""
        self.count += len(values)
        self.sum += sum(values)
        self.sum_squares += sumprod(values, values)


@dataclass(slots=True)
class RatioMoments:
    """The moments of pairs of a numerator and a positive denominator, one pair for each turn."""

    numerator: Moments = field(default_factory=Moments)
    denominator: Moments = field(default_factory=Moments)
    sum_products: float = 0


@dataclass(slots=True)
class GroupStatistics:
    """Additive sums over the finished turns of one group."""

    turns: int = 0
    errors: int = 0
    duration_ms: Moments = field(default_factory=Moments)
    log_duration: Moments = field(default_factory=Moments)
    """Of the natural logarithms of the positive durations."""
    cost_microdollars: Moments = field(default_factory=Moments)
    """Over the turns whose calls are all priced."""
    log_cost: Moments = field(default_factory=Moments)
    """Of the natural logarithms of the positive costs. Free turns would dominate the variance."""
    model_calls: Moments = field(default_factory=Moments)
    tool_errors: RatioMoments = field(default_factory=RatioMoments)
    """Of tool calls."""
    cache_read_tokens: RatioMoments = field(default_factory=RatioMoments)
    """Of input tokens."""
    scores: dict[str, Moments] = field(default_factory=dict)
