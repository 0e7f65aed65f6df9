"""Rare events from real sidecars, through a real Prometheus."""

import random
import time
from contextlib import closing

from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.dashboards.fleet_prometheus import FleetPrometheus
from tests.dashboards.grafana import get_panel
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans, build_request

DECISIONS = "adktrace_permission_decisions_total"
DENIALS, BY_TOOL = get_panel("tools", "Denials"), get_panel("tools", "Denials by tool")


def send_denials(sidecar, rng, tool, times=1):
    turn = TurnSpans(rng)
    sidecar.send(build_request([turn.add_permission(tool=tool) for _ in range(times)]))


def store_old_denials(directory, rng, tool, times):
    """Create the data directory of a sidecar that counted these denials an hour ago."""
    turn = TurnSpans(rng)
    with closing(SqliteStore(directory / "data", StoreOptions(clock=lambda: time.time() - 3600))) as store:
        store.write_request(build_request([turn.add_permission(tool=tool) for _ in range(times)])).result()


def sum_bars_by_tool(prometheus, since):
    """Return the total height of each tool's bars."""
    step = 5
    bars = prometheus.query_chart(BY_TOOL, int(since), int(time.time()) + step + 1, step)
    return {labels["tool"]: sum(heights) for labels, heights in bars}


def get_alerting_tools(prometheus):
    firing = prometheus.query('ALERTS{alertname="AdktracePermissionDenied", alertstate="firing"}')
    return {labels["tool"] for labels, _ in firing}


def test_first_denial_is_counted_but_not_history_or_restarts(tmp_path):
    rng, start_time = random.Random(1), time.time()
    store_old_denials(tmp_path / "old", rng, "export", 900)
    with (
        SidecarProcess(tmp_path / "old") as old,
        SidecarProcess(tmp_path / "new") as new,
        FleetPrometheus(tmp_path, [old, new]) as prometheus,
    ):
        assert prometheus.query_sum(DECISIONS) == 900
        assert prometheus.query_stat(DENIALS) == 0

        send_denials(new, rng, "refund")
        prometheus.wait_for_scrape()
        assert prometheus.query_sum(f"increase({DECISIONS}[1h])") == 0
        assert prometheus.query_stat(DENIALS) == 1
        assert wait_until(lambda: get_alerting_tools(prometheus)) == {"refund"}

        old.kill()
        wait_until(lambda: prometheus.query_stat(get_panel("health", "Sidecars down")) == 1)
        assert prometheus.query_stat(DENIALS) == 1
        old.start()
        send_denials(old, rng, "refund")
        prometheus.wait_for_scrape()
        assert prometheus.query_stat(DENIALS) == 2
        assert sum_bars_by_tool(prometheus, start_time) == {"refund": 2}
        assert get_alerting_tools(prometheus) == {"refund"}
        assert prometheus.query_sum(DECISIONS) == 902


def test_retired_series_does_not_count_as_increase(tmp_path):
    rng, start_time = random.Random(2), time.time()
    store_old_denials(tmp_path, rng, "export", 900)
    with (
        SidecarProcess(tmp_path, "--max-label-values", "1", "--retention", "1s") as sidecar,
        FleetPrometheus(tmp_path, [sidecar]) as prometheus,
    ):
        send_denials(sidecar, rng, "refund")
        prometheus.wait_for_scrape()
        assert prometheus.query_sum(DECISIONS + '{retired="true"}') == 900
        assert prometheus.query_sum(DECISIONS) == 901
        assert prometheus.query_stat(DENIALS) == 1
        assert sum_bars_by_tool(prometheus, start_time) == {"refund": 1}
        assert wait_until(lambda: get_alerting_tools(prometheus)) == {"refund"}


def test_events_before_first_scrape_of_new_sidecar_are_counted(tmp_path):
    rng, start_time = random.Random(3), time.time()
    with SidecarProcess(tmp_path) as sidecar:
        send_denials(sidecar, rng, "refund", 30)
        with FleetPrometheus(tmp_path, [sidecar]) as prometheus:
            send_denials(sidecar, rng, "refund", 10)
            prometheus.wait_for_scrape()
            assert prometheus.query_stat(DENIALS) == 40
            assert sum_bars_by_tool(prometheus, start_time) == {"refund": 40}
