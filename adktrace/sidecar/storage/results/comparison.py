"""The result of comparing two groups of turns."""

from typing import Literal

from adktrace.sidecar.storage.results.base import result_model
from adktrace.sidecar.storage.results.turns import TurnSummary

Verdict = Literal["better", "worse", "unchanged", "insufficient_data"]


@result_model
class MeasureComparison:
    """One measure in both groups."""

    baseline: float | None
    """The mean per turn, or the rate. Null if no turn has the measure."""
    candidate: float | None
    verdict: Verdict
    """`better` and `worse` are statistically significant. `insufficient_data` means under 30 turns on a side."""
    baseline_turns: int
    """The number of turns that have the measure."""
    candidate_turns: int
    p_value: float | None
    """Before the correction for testing several measures."""
    baseline_typical: float | None = None
    """For duration and cost, the geometric mean of the positive values, which outliers barely move."""
    candidate_typical: float | None = None


@result_model
class ComparedGroup:
    """The finished turns that have one value of the label."""

    key: str | None
    """Null if the label has too few values to choose a default."""
    turns: int
    examples: list[TurnSummary]
    """The turns that best show `example_measure`."""


@result_model
class Comparison:
    """Two groups of turns, side by side."""

    by: str
    baseline: ComparedGroup
    candidate: ComparedGroup
    metrics: dict[str, MeasureComparison]
    """By measure or score name. A score that has the name of a built-in measure gets the prefix `score:`."""
    example_measure: str
    """The measure with the strongest regression, or else the strongest improvement, or else `duration_ms`."""
