"""Seeded simulations of the error rates of the comparison's tests."""

import random
from math import comb, log, sumprod

import pytest

from adktrace.sidecar.debugger.significance import (
    MeasureEvidence,
    compare_means,
    compare_proportions,
    compare_skewed_means,
    decide_verdicts,
    summarize_ratio,
    summarize_values,
)

DISTRIBUTIONS = {
    "lognormal": lambda rng: rng.lognormvariate(0, 0.6),
    "very skewed": lambda rng: rng.lognormvariate(0, 1.5),
    "pareto": lambda rng: rng.paretovariate(1.2),
    "rare loops": lambda rng: rng.lognormvariate(0, 0.4) * (92 if rng.random() < 0.01 else 1),
    "some free turns": lambda rng: rng.lognormvariate(0, 0.5) * (rng.random() > 0.05),
}
POPULATION_SIZE = 5000


def summarize(values):
    return summarize_values(len(values), sum(values), sumprod(values, values))


def summarize_pairs(pairs):
    x, y = zip(*pairs, strict=True)
    return summarize_ratio(len(x), sum(x), sum(y), sumprod(x, x), sumprod(y, y), sumprod(x, y))


def compare_skewed(baseline, candidate):
    logs = ([log(value) for value in values if value] for values in (baseline, candidate))
    return compare_skewed_means(summarize(baseline), summarize(candidate), *map(summarize, logs))


def generate_turn(rng, draw):
    """Return independent measures, which is the worst case. The calls of one turn fail or hit the cache together."""
    tool_calls, tokens = min(int(rng.paretovariate(1.3)), 60), rng.lognormvariate(7, 1)
    return {
        "duration": draw(rng),
        "cost": draw(rng),
        "calls": 1 + int(rng.expovariate(0.5)),
        "error": rng.random() < 0.05,
        "tool_errors": (tool_calls * (rng.random() < 0.08), tool_calls),
        "cache": (0.9 * tokens * (rng.random() < 0.7), tokens),
        "score": rng.random() < 0.9,
    }


def generate_population(rng, distribution):
    turns = [generate_turn(rng, DISTRIBUTIONS[distribution]) for _ in range(POPULATION_SIZE)]
    return [tuple(turn.values()) for turn in turns]


def simulate_release(rng, population, sizes, cost_factor=1):
    columns = (zip(*rng.choices(population, k=size), strict=True) for size in sizes)
    duration, cost, calls, errors, tool_errors, cache, score = zip(*columns, strict=True)
    evidence = {
        "duration": compare_skewed(*duration),
        "cost": compare_skewed(cost[0], [value * cost_factor for value in cost[1]]),
        "calls": compare_means(*map(summarize, calls)),
        "errors": compare_proportions(sum(errors[0]), sizes[0], sum(errors[1]), sizes[1]),
        "tool_errors": compare_means(*map(summarize_pairs, tool_errors)),
        "cache": compare_means(*map(summarize_pairs, cache)),
        "score": compare_means(*map(summarize, score)),
    }
    return decide_verdicts({name: MeasureEvidence(items) for name, items in evidence.items()})


@pytest.mark.parametrize("sizes", [(30, 30), (200, 200), (500, 35)], ids=str)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_identical_releases_are_flagged_at_most_5_percent_of_the_time(distribution, sizes):
    rng = random.Random(f"{distribution} {sizes}")
    population = generate_population(rng, distribution)
    results = [simulate_release(rng, population, sizes) for _ in range(500)]
    assert sum(bool({"better", "worse"} & set(verdicts.values())) for verdicts in results) <= 25


@pytest.mark.parametrize("distribution", ["lognormal", "some free turns"])
def test_30_percent_cost_increase_is_flagged_at_least_90_percent_of_the_time(distribution):
    rng = random.Random(distribution)
    population = generate_population(rng, distribution)
    results = [simulate_release(rng, population, (200, 200), 1.3) for _ in range(1000)]
    assert sum(verdicts["cost"] == "worse" for verdicts in results) >= 900


def decide_verdict(evidence):
    return decide_verdicts({"measure": MeasureEvidence(evidence)})["measure"]


def test_an_outlier_does_not_mask_a_regression():
    rng = random.Random(1)
    baseline, candidate = ([rng.lognormvariate(mean, 0.3) for _ in range(200)] for mean in (0, 0.3))
    assert decide_verdict(compare_skewed([*baseline, 1000], candidate)) == "worse"


def test_a_higher_mean_is_never_better():
    baseline = [1.0, 1.1] * 200
    assert decide_verdict(compare_skewed(baseline, [0.5] * 399 + [1000])) == "unchanged"
    assert decide_verdict(compare_skewed(baseline, [0.5] * 360 + [50] * 40)) == "worse"


def test_failures_in_one_turn_are_one_observation():
    baseline = [(0, 2)] * 200
    assert decide_verdict(compare_means(*map(summarize_pairs, (baseline, [*baseline, (60, 60)])))) == "unchanged"
    assert decide_verdict(compare_means(*map(summarize_pairs, (baseline, baseline + [(1, 2)] * 60)))) == "worse"


def test_constant_samples_and_small_samples():
    assert decide_verdict(compare_skewed([0.1] * 30, [0.1] * 3001)) == "unchanged"
    assert decide_verdict(compare_skewed([0.2] * 30, [0.1] * 30)) == "better"
    assert decide_verdict(compare_skewed([0] * 30, [0.1] * 30)) == "worse"
    assert decide_verdict(compare_skewed([0.1] * 29, [9] * 300)) == "insufficient_data"


def test_proportion_test_matches_the_hypergeometric_distribution():
    expected = 2 * sum(comb(30, count) * comb(1000, 7 - count) for count in range(5, 8)) / comb(1030, 7)
    assert compare_proportions(2, 1000, 5, 30)[0].p_value == pytest.approx(expected)
    assert compare_proportions(5, 30, 2, 1000)[0].p_value == pytest.approx(expected)
    assert compare_proportions(0, 50, 0, 50)[0].p_value == pytest.approx(1)
    assert decide_verdict(compare_proportions(10_000, 10**6, 11_000, 10**6)) == "worse"
