"""Decides which measures differ significantly between two groups of turns.

The turn is the unit of observation, because the calls of one turn are not independent. Every test needs only sums,
so a comparison takes the same time for any number of turns.
"""

from collections.abc import Mapping, Sequence
from math import erfc, exp, isclose, lgamma, sqrt
from typing import NamedTuple

from adktrace.sidecar.storage.results.comparison import Verdict

MIN_TURNS = 30
FAMILY_ERROR_RATE = 0.04
"""Over all measures together. The margin to the promised 5% covers the normal approximation."""

_LOG_TEST_WEIGHT = 0.8
_NEGLIGIBLE_FRACTION = 1e-12


class Sample(NamedTuple):
    """The size and mean of a sample, and its sum of squared deviations from that mean."""

    size: int
    mean: float
    squared_deviations: float


class Evidence(NamedTuple):
    """The result of one two-sided test."""

    p_value: float
    difference: float
    """The candidate's value minus the baseline's."""


class MeasureEvidence(NamedTuple):
    """The tests of one measure. The first tests the reported values, and there are none if it has too few turns."""

    evidence: Sequence[Evidence]
    is_higher_better: bool = False


def summarize_values(size: int, total: float, sum_squares: float) -> Sample:
    """Return the sample of `size` values with the sum `total`."""
    mean = total / size if size else 0
    return Sample(size, mean, max(sum_squares - total * mean, 0))


def summarize_ratio(size: int, sum_x: float, sum_y: float, sum_xx: float, sum_yy: float, sum_xy: float) -> Sample:
    """Return a sample whose mean is `sum_x / sum_y`, with the cluster-robust variance of that ratio (delta method)."""
    if not sum_y:
        return Sample(0, 0, 0)
    ratio = sum_x / sum_y
    return Sample(size, ratio, max(sum_xx - 2 * ratio * sum_xy + ratio**2 * sum_yy, 0) * (size / sum_y) ** 2)


def compare_means(baseline: Sample, candidate: Sample) -> list[Evidence]:
    """Test for equal means. Return no evidence if a sample is smaller than MIN_TURNS."""
    if min(baseline.size, candidate.size) < MIN_TURNS:
        return []
    if isclose(baseline.mean, candidate.mean):
        return [Evidence(1, 0)]
    difference, samples = candidate.mean - baseline.mean, (baseline, candidate)
    inverse_sizes = 1 / baseline.size + 1 / candidate.size
    total_deviations = baseline.squared_deviations + candidate.squared_deviations + difference**2 / inverse_sizes
    pooled_variance = total_deviations / (baseline.size + candidate.size - 1) * inverse_sizes
    welch_variance = sum(sample.squared_deviations / (sample.size - 1) / sample.size for sample in samples)
    # With skew and unequal sizes, the first is too small if the smaller sample has an outlier, and the second if not.
    return [Evidence(erfc(abs(difference) / sqrt(2 * max(pooled_variance, welch_variance))), difference)]


def compare_skewed_means(
    baseline: Sample, candidate: Sample, baseline_logs: Sample, candidate_logs: Sample
) -> list[Evidence]:
    """Test the means, which a change in the tail moves, and the mean logarithms, which outliers cannot mask."""
    mean_evidence, log_evidence = compare_means(baseline, candidate), compare_means(baseline_logs, candidate_logs)
    if not (mean_evidence and log_evidence):
        return mean_evidence
    weights = (1 - _LOG_TEST_WEIGHT, _LOG_TEST_WEIGHT)
    return [
        Evidence(min(evidence.p_value / weight, 1), evidence.difference)
        for evidence, weight in zip(mean_evidence + log_evidence, weights, strict=True)
    ]


def compare_proportions(
    baseline_events: int, baseline_size: int, candidate_events: int, candidate_size: int
) -> list[Evidence]:
    """Test for equal proportions with Fisher's exact test, which holds for rare events too."""
    if min(baseline_size, candidate_size) < MIN_TURNS:
        return []
    difference = candidate_events / candidate_size - baseline_events / baseline_size
    groups = (candidate_events, candidate_size), (baseline_events, baseline_size)
    higher_group, lower_group = groups if difference > 0 else groups[::-1]
    return [Evidence(min(2 * _sum_hypergeometric_tail(*higher_group, *lower_group), 1), difference)]


def _sum_hypergeometric_tail(events: int, size: int, other_events: int, other_size: int) -> float:
    """Return the probability that at least `events` of all events are in the first group by chance."""
    total_events, probability = events + other_events, 0.0
    log_outcomes = _log_binomial(size + other_size, total_events)
    for count in range(events, min(size, total_events) + 1):
        term = exp(_log_binomial(size, count) + _log_binomial(other_size, total_events - count) - log_outcomes)
        probability += term
        if term <= probability * _NEGLIGIBLE_FRACTION:
            break
    return probability


def _log_binomial(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def get_p_value(measure: MeasureEvidence) -> float | None:
    """Return the p-value of `measure` before the correction for other measures, or None if it was not tested."""
    return min((evidence.p_value for evidence in measure.evidence), default=None)


def decide_verdicts(measures: Mapping[str, MeasureEvidence]) -> dict[str, Verdict]:
    """Return the verdict of each of `measures`, with Holm's correction for testing them all."""
    p_values = {name: p_value for name, measure in measures.items() if (p_value := get_p_value(measure)) is not None}
    verdicts: dict[str, Verdict] = {name: "unchanged" if name in p_values else "insufficient_data" for name in measures}
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        threshold = FAMILY_ERROR_RATE / (len(p_values) - rank)
        if p_values[name] > threshold:
            break
        verdicts[name] = _decide_direction(measures[name], threshold)
    return verdicts


def _decide_direction(measure: MeasureEvidence, threshold: float) -> Verdict:
    def is_regression(evidence: Evidence) -> bool:
        return evidence.difference < 0 if measure.is_higher_better else evidence.difference > 0

    if any(is_regression(evidence) for evidence in measure.evidence if evidence.p_value <= threshold):
        return "worse"
    # A cheaper typical turn is no improvement if the mean cost rose.
    return "unchanged" if is_regression(measure.evidence[0]) else "better"
