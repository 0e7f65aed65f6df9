"""The Releases dashboard, against a Prometheus that scraped two releases."""

import random
import time

import pytest

from tests.dashboards.fleet_prometheus import FleetPrometheus
from tests.dashboards.grafana import BOARDS, get_expression, get_panel
from tests.support.releases import send_release
from tests.support.sidecar import SidecarProcess

MEASURES = {
    "Failed turns": "error_rate",
    "Cost per turn": "cost_usd",
    "Model calls per turn": "model_calls",
    "Cache hit rate": "cache_hit_rate",
    "Failed tool calls": "tool_error_rate",
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("releases"), random.Random(1)
    with SidecarProcess(directory, "--metric-label", "tenant") as sidecar:
        send_release(sidecar, rng, "1.0", 40, age_seconds=100)
        with FleetPrometheus(directory, [sidecar]) as prometheus:
            send_release(sidecar, rng, "1.1", duration_factor=5, cached_fraction=0, error_count=15)
            prometheus.wait_for_scrape()
            yield sidecar, prometheus


def query_ranking(prometheus, title, label):
    rows = prometheus.query(get_expression(get_panel("releases", title), label=label))
    return {labels[label]: value for labels, value in rows}


@pytest.mark.parametrize("label", ["version", "tenant"])
def test_rankings_match_the_comparison(stack, label):
    sidecar, prometheus = stack
    comparison = sidecar.get("/api/compare", by=label)
    keys = {side: comparison[side]["key"] for side in ("baseline", "candidate")}
    assert query_ranking(prometheus, "Turns", label) == {key: comparison[side]["turns"] for side, key in keys.items()}
    for title, name in MEASURES.items():
        expected = {key: comparison["metrics"][name][side] for side, key in keys.items()}
        assert query_ranking(prometheus, title, label) == pytest.approx(expected), title


def test_every_panel_has_a_series_for_each_version(stack):
    _, prometheus = stack
    assert prometheus.query_api("label/label/values") == ["tenant", "version"]
    durations = query_ranking(prometheus, "Turn duration, p95", "version")
    assert durations["1.1"] > 3 * durations["1.0"]
    for panel in BOARDS["releases"]["panels"]:
        assert panel["targets"][0]["legendFormat"] == "{{service}} / {{$label}}"
        rows = prometheus.query_chart(panel, int(time.time()) - 300, int(time.time()) + 6, 5)
        assert {(labels["service"], labels["version"]) for labels, _ in rows} == {("shop", "1.0"), ("shop", "1.1")}
