"""The committed queries and the denial alert, on histories that plain increase() gets wrong."""

import random

import pytest

from tests.dashboards.grafana import get_expression, get_panel
from tests.dashboards.promtool import build_expectation, build_series, run_rule_tests

DENIALS = get_panel("tools", "Denials")


def build_denials(values, tool="refund", **labels):
    base_labels = {"service": "shop", "tool": tool, "resource_kind": "tool", "outcome": "denied", "decided_by": "rule"}
    return build_series("adktrace_permission_decisions_total", values, **base_labels | labels)


def build_up(values="1x60", **labels):
    return build_series("up", values, **labels)


def build_new_totals(values, started_at="1", **labels):
    return build_series("adktrace_new_totals", values, started_at=started_at, **labels)


# Each has its series, and the denials that the ten minutes before some minutes must show.
HISTORIES = {
    "the first denial ever": ([build_up(), build_denials("_x20 1x40")], {19: 0, 20: 1, 29: 1, 30: 0}),
    "the first denial of a target that is itself new": (
        [build_up("_x20 1x40"), build_denials("_x21 1x39")],
        {20: 0, 21: 1, 31: 0},
    ),
    "a series born at five": ([build_up(), build_denials("_x20 5 6x39")], {20: 5, 21: 6, 30: 1, 31: 0}),
    "the first scrape of an old sidecar": (
        [build_up("_x20 1x40"), build_denials("_x20 900x4 901x35")],
        {19: None, 20: 0, 24: 0, 25: 1, 34: 1, 35: 0},
    ),
    "events before the first scrape of a new sidecar": (
        [build_up("_x20 1x40"), build_new_totals("_x20 30 40x7 stale"), build_denials("_x20 30 40x39")],
        {19: None, 20: 30, 21: 40, 29: 40, 30: 10, 31: 0},
    ),
    "a new sidecar that moves to another address": (
        [
            *(build_up("_x20 1x1 stale"), build_new_totals("_x20 30 40 stale"), build_denials("_x20 30 40 stale")),
            build_up("_x24 1x36", instance="b"),
            build_new_totals("_x24 40 41x3 stale", instance="b"),
            build_denials("_x24 40 41x35", instance="b"),
        ],
        {24: 40, 25: 41, 30: 11, 31: 1, 33: 1, 35: 0},
    ),
    "two new sidecars": (
        [
            *(build_up("_x20 1x40"), build_new_totals("_x20 30x8 stale"), build_denials("_x20 30x40")),
            build_up("_x20 1x40", instance="b"),
            build_new_totals("_x20 5x8 stale", "2", instance="b"),
            build_denials("_x20 5x40", instance="b"),
        ],
        {20: 35, 30: 0},
    ),
    "an old sidecar that refused scrapes at first": (
        [build_up("0x19 1x40"), build_denials("_x20 900x40")],
        {20: 0, 25: 0, 31: 0},
    ),
    "a restart": ([build_up("1x19 0 1x39"), build_denials("900x19 stale 900x39")], {20: 0, 21: 0, 30: 0, 31: 0}),
    "the first denial just after a restart": (
        [build_up("1x19 0 1x39"), build_denials("_x21 1x39")],
        {20: 0, 21: 1, 30: 1, 31: 0},
    ),
    "denials in a gap inside the window": (
        [build_up("1x19 0x3 1x36"), build_denials("900x19 stale _x3 903x36")],
        {24: 3, 28: 3},
    ),
    "a long outage of the sidecar's port": (
        [build_up("1x9 0x29 1x20"), build_denials("900x9 stale _x29 999 1000x19")],
        {30: None, 40: 0, 41: 1, 51: 0},
    ),
    "a long outage of Prometheus": (
        [build_up("1x9 _x30 1x20"), build_denials("900x9 _x30 999x20")],
        {40: 0, 45: 0, 51: 0},
    ),
    "a series born in a long outage": ([build_up("1x9 _x30 1x20"), build_denials("_x40 99x20")], {40: 0, 45: 0}),
    "a pod that comes back at another address": (
        [
            build_up("1x19 stale"),
            build_denials("900x19 stale"),
            build_up("_x22 1x38", instance="b"),
            build_denials("_x22 900x38", instance="b"),
        ],
        {22: 0, 28: 0, 33: 0},
    ),
    "a target whose other labels change": (
        [
            build_up("1x19 stale", v="1"),
            build_denials("900x19 stale", v="1"),
            build_up("_x20 1x40", v="2"),
            build_denials("_x20 900x40", v="2"),
        ],
        {20: 0, 25: 0, 31: 0},
    ),
    "a target with a service label of its own": (
        [build_up(service="web"), build_denials("_x20 1x40", service="web", exported_service="shop")],
        {20: 1, 30: 0},
    ),
    "a pod that came and went": ([build_up("_x21 1x3 stale"), build_denials("_x22 1 2x1 stale")], {28: 2, 33: 0}),
    "a new, an old and a busy sidecar": (
        [
            *(build_up(), build_denials("_x20 1x40")),
            *(build_up("_x20 1x40", instance="b"), build_denials("_x20 900x40", instance="b")),
            *(build_up(instance="c", job="pods"), build_denials("0+2x60", instance="c", job="pods")),
        ],
        {19: 20, 20: 21, 30: 20},
    ),
    "idle values that retire": (
        [
            build_up(),
            build_denials("900x19 stale"),
            build_denials("50x24 stale", "export"),
            build_denials("_x20 900x4 950x35", "other", retired="true"),
        ],
        {20: 0, 25: 0, 31: 0},
    ),
    "a value that retires soon after the first scrape": (
        [
            build_up("_x20 1x40"),
            build_denials("_x20 900x2 stale"),
            build_denials("_x23 900x37", "other", retired="true"),
            build_denials("_x23 1x37", "export"),
        ],
        {22: 0, 23: 1, 29: 1, 33: 0},
    ),
    "totals that start again at the window's edge": ([build_up(), build_denials("900x19 2x40")], {29: 2, 30: 0}),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_panel_and_alert_count_exact_increase(name, tmp_path):
    inputs, expected_counts = HISTORIES[name]
    checks = [
        build_expectation(get_expression(DENIALS, "10m"), minute, value) for minute, value in expected_counts.items()
    ]
    # Rules run on the minute, where Prometheus 2 takes both ends of a window. That adds nothing to these counts.
    firing = 'max(ALERTS{alertname="AdktracePermissionDenied", alertstate="firing"})'
    checks += [build_expectation(firing, minute, 1 if value else None) for minute, value in expected_counts.items()]
    run_rule_tests(tmp_path, {"input_series": inputs, "promql_expr_test": checks}, with_rules=True)


def test_counter_reset_inside_window_is_estimated(tmp_path):
    check = build_expectation(f"abs({get_expression(DENIALS, '10m')} - (5 + 2)) < bool 1", 25, 1)
    run_rule_tests(
        tmp_path, {"input_series": [build_up(), build_denials("900x17 905x1 2x40")], "promql_expr_test": [check]}
    )


@pytest.mark.parametrize("gap", ["0x3", "_x4"], ids=["failed scrapes", "no scrapes"])
def test_scrape_gap_is_not_attributed_to_one_bar(gap, tmp_path):
    inputs = [build_up(f"1x9 {gap} 1x9"), build_denials("0+5x9 _x4 70+5x9")]
    bars = get_expression(get_panel("tools", "Denials by tool"), "1m")
    checks = [build_expectation(f"sum({bars})", minute, None if 10 <= minute <= 14 else 5) for minute in range(1, 20)]
    run_rule_tests(tmp_path, {"input_series": inputs, "promql_expr_test": checks})


def test_first_observation_has_a_quantile(tmp_path):
    buckets = [
        build_series(
            "adktrace_permission_wait_seconds_bucket", values, service="shop", tool="refund", outcome="denied", le=le
        )
        for le, values in (("10.0", "_x20 0x9"), ("30.0", "_x20 1x9"), ("+Inf", "_x20 1x9"))
    ]
    p95 = f"max({get_expression(get_panel('tools', 'Wait for permission, p95'), '1m')})"
    checks = [build_expectation(p95, 20, 29), build_expectation(p95, 21, None)]
    run_rule_tests(tmp_path, {"input_series": [build_up(), *buckets], "promql_expr_test": checks})


def generate_fleet(rng, minutes):
    """The series of a few sidecars, and for each of them its true total at every minute in which it was scraped."""
    inputs, fleet = [], []
    for instance in "abc":
        scraped = set(range(rng.choice([0, rng.randrange(minutes)]), rng.choice([minutes, rng.randrange(minutes)])))
        for _ in range(rng.randrange(3)):
            start = rng.randrange(minutes)
            scraped -= set(range(start, start + rng.randrange(1, 12)))
        missed = rng.choice(["0", "_"])
        inputs.append(
            build_up(
                " ".join("1" if minute_index in scraped else missed for minute_index in range(minutes)),
                instance=instance,
            )
        )
        totals = dict.fromkeys(scraped, 0)
        for tool in ("refund", "export"):
            total, values = rng.choice([0, 0, 900]), []
            for minute_index in range(minutes):
                total += rng.choice([0] * 8 + [1, 3])
                values.append(str(total) if total and minute_index in scraped else "stale")
                if minute_index in scraped:
                    totals[minute_index] += total
            inputs.append(build_denials(" ".join(values), tool, instance=instance))
        fleet.append(totals)
    return inputs, fleet


def compute_observed_increase(totals, minute, window):
    """The growth from the last scrape just before the window, or else the first one in it, to the last one in it."""
    start = minute - window
    inside = sorted(minute_index for minute_index in totals if start < minute_index <= minute)
    baselines = [minute_index for minute_index in (start, start - 1) if minute_index in totals] + inside
    return totals[inside[-1]] - totals[baselines[0]] if inside else 0


def test_random_fleet_totals_are_exact(tmp_path):
    rng, tests = random.Random(6), []
    for _ in range(25):
        inputs, fleet = generate_fleet(rng, 40)
        checks = [
            build_expectation(
                f"{get_expression(DENIALS, f'{window}m')} or vector(0)",
                minute,
                sum(compute_observed_increase(totals, minute, window) for totals in fleet),
            )
            for window in (1, 10, 60)
            for minute in rng.sample(range(40), 10)
        ]
        tests.append({"input_series": inputs, "promql_expr_test": checks})
    run_rule_tests(tmp_path, *tests)
