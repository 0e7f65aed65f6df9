"""What sidecars and MetricsMonitor show of suspended turns."""

import asyncio
import os
import time

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from adktrace import InMemorySessionService, MetricsMonitor, TracingMonitor
from adktrace.core.pending_requests import PendingRequest, PendingSnapshot
from adktrace.runtime.permissions import pending_poller
from adktrace.semconv.live_report import LiveReport, encode_report
from adktrace.semconv.pending_snapshots import limit_snapshot
from tests.durable_turns.helpers import IDS, LOOK_UP, REFUND, Shop, approve_and_resume, create_runner
from tests.support.programs import wait_until
from tests.support.sidecar import Metrics, SidecarProcess, run_command

PENDING, OLDEST = "adktrace_pending_approvals", "adktrace_oldest_pending_approval_seconds"


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("observation")) as process:
        yield process


@pytest.fixture
def frequent_polls(monkeypatch):
    monkeypatch.setattr(pending_poller, "FIRST_POLL_DELAY_SECONDS", 0)
    monkeypatch.setattr(pending_poller, "POLL_INTERVAL_SECONDS", 0.05)


def create_shop_runner(monitors, sessions=None, **options):
    return create_runner(Shop().create_agent(LOOK_UP, REFUND), sessions, monitors=monitors, **options)


def assert_counted_once(metrics, service):
    assert metrics.sum_by_label("adktrace_invocations_total", "outcome", service=service) == {"ok": 1}
    assert metrics.sum_by_label("adktrace_tool_calls_total", "tool", service=service) == {"look_up": 1, "refund": 1}
    assert metrics.sum_samples("adktrace_model_calls_total", service=service) == 3
    assert metrics.sum_samples("adktrace_invocation_duration_seconds_count", service=service) == 1
    assert metrics.sum_samples("adktrace_permission_decisions_total", service=service, tool="refund") == 1
    assert metrics.sum_samples("adktrace_permission_wait_seconds_sum", service=service) >= 0.2
    assert metrics.sum_samples(PENDING, service=service) == 0


async def test_sidecar_shows_and_counts_one_turn(sidecar):
    monitor = TracingMonitor(sidecar.endpoint, service_name="one", live=False)
    async with create_shop_runner([monitor], labels={"version": "1"}) as runner:
        result = await runner.run("hi", **IDS)
        assert monitor.flush(60)
        turn = sidecar.get(f"/api/turns/{result.turn_id}")
        assert (turn["outcome"], turn["tool_calls"], turn["approvals"][0]["status"]) == ("suspended", 1, "pending")
        [pending] = sidecar.get("/api/approvals", service="one")["approvals"]
        assert (pending["request_id"], pending["user_id"]) == (result.pending_approvals[0].id, "u")
        assert result.turn_id in sidecar.http.get("/permissions").text
        metrics = sidecar.scrape_metrics()
        assert metrics.sum_samples(PENDING, service="one", tool="refund") == 1
        assert metrics.sum_samples("adktrace_invocations_total", service="one") == 0
        await asyncio.sleep(0.2)
        await approve_and_resume(runner)
    assert monitor.flush(60)

    [summary] = sidecar.get("/api/turns", service="one")["turns"]
    turn = sidecar.get(f"/api/turns/{result.turn_id}")
    first, second = turn["parts"]
    assert (summary["outcome"], summary["tool_calls"], summary["model_calls"]) == ("ok", 2, 3)
    assert summary["duration_ms"] == pytest.approx(first["duration_ms"] + second["duration_ms"])
    assert sum(turn["time_split"].values()) == pytest.approx(summary["duration_ms"])
    assert (first["outcome"], second["outcome"], second["wait_ms"] >= 200) == ("suspended", "ok", True)
    assert first["process"].endswith(f":{os.getpid()}")
    assert [(item["status"], item["approver"]) for item in turn["approvals"]] == [("allowed", "lead")]
    page = sidecar.http.get(f"/turns/{result.turn_id}").raise_for_status().text
    assert "Resumed" in page
    assert "refund: allowed by lead, waited" in run_command("show", result.turn_id, "--url", sidecar.url).stdout
    metrics = sidecar.scrape_metrics()
    assert_counted_once(metrics, "one")
    assert metrics.sum_by_label("adktrace_label_turns_total", "outcome", service="one") == {"ok": 1}
    latency_ms = 1000 * metrics.sum_samples("adktrace_invocation_duration_seconds_sum", service="one")
    assert second["duration_ms"] < latency_ms <= summary["duration_ms"]


async def test_metrics_monitor_counts_one_turn():
    registry = CollectorRegistry()
    async with create_shop_runner([MetricsMonitor(registry, service_name="local")]) as runner:
        await runner.run("hi", **IDS)
        await asyncio.sleep(0.2)
        assert registry.get_sample_value(OLDEST, {"service": "local", "tool": "refund"}) >= 0.2
        await approve_and_resume(runner)
    assert_counted_once(Metrics(generate_latest(registry).decode()), "local")


@pytest.mark.parametrize("action", ["resume", "delete"])
async def test_pending_count_follows_another_process(sidecar, frequent_polls, action):
    sessions, registry = InMemorySessionService(), CollectorRegistry()
    monitors = [TracingMonitor(sidecar.endpoint, service_name=action), MetricsMonitor(registry, service_name=action)]
    other_runner = create_shop_runner([], sessions)

    def get_counts():
        local_count = registry.get_sample_value(PENDING, {"service": action, "tool": "refund"}) or 0
        return sidecar.read_metric(PENDING, service=action), local_count

    async with create_shop_runner(monitors, sessions) as runner:
        await runner.run("hi", **IDS)
        await other_runner.run("hi", user_id="other", session_id="s")
        await asyncio.to_thread(wait_until, lambda: get_counts() == (2, 2))
        assert monitors[0].flush(60)
        await (approve_and_resume(other_runner) if action == "resume" else other_runner.delete_user("u"))
        await asyncio.to_thread(wait_until, lambda: get_counts() == (1, 1))
    assert [item["is_turn_stored"] for item in sidecar.get("/api/approvals", service=action)["approvals"]] == [False]


async def test_expired_request_is_not_pending(sidecar):
    monitor = TracingMonitor(sidecar.endpoint, service_name="expiry", live=False)
    async with create_shop_runner([monitor], suspend_for=0.1) as runner:
        path = f"/api/turns/{(await runner.run('hi', **IDS)).turn_id}"
    assert monitor.flush(60)
    wait_until(lambda: sidecar.get(path)["approvals"][0]["status"] == "expired")
    assert sidecar.read_metric(PENDING, service="expiry") == 0


async def test_erased_user_has_no_pending_request(sidecar):
    monitor = TracingMonitor(sidecar.endpoint, service_name="erasure", live=False)
    async with create_shop_runner([monitor]) as runner:
        result = await runner.run("hi", user_id="erased", session_id="s")
    assert monitor.flush(60)
    now = time.time()
    send_snapshot(
        sidecar, "erasure", [PendingRequest(result.pending_approvals[0].id, result.turn_id, "refund", now, now + 600)]
    )
    assert sidecar.read_metric(PENDING, service="erasure") == 1
    assert run_command("erase", "--user", "erased", "--url", sidecar.url).returncode == 0
    assert sidecar.get("/api/approvals", service="erasure") == {"approvals": [], "total": 0}


def send_snapshot(sidecar, service, requests):
    snapshot = limit_snapshot(PendingSnapshot("app", time.time(), requests))
    report = LiveReport(service, 1, service, pending_snapshots=[snapshot])
    sidecar.send(encode_report(report).SerializeToString(), "/v1/logs")


def test_requests_beyond_the_list_are_counted_and_invalid_ones_are_skipped(sidecar):
    now = time.time()
    requests = [PendingRequest(f"r{index}", f"t{index}", "<b>", now - 60, now + 600) for index in range(1500)]
    send_snapshot(sidecar, "many", [PendingRequest("invalid", "t", "<b>", "soon", None), *requests])
    assert (
        sidecar.read_metric(PENDING, service="many") == sidecar.get("/api/approvals", service="many")["total"] == 1500
    )
    assert "&lt;b&gt;" in sidecar.http.get("/permissions", params={"service": "many"}).text
