import asyncio
import threading

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from adktrace import MetricsMonitor, ModelError, Runner, TracingMonitor
from adktrace.testing import fail, say
from tests.support.sidecar import Metrics, SidecarProcess
from tests.tracing.receiver import find_span, get_attributes
from tests.tracing.turns import create_agent, create_runner, do_work, run_and_flush, run_every_kind_of_step


def scrape_registry(registry):
    return Metrics(generate_latest(registry).decode())


def get_sample_values(metrics):
    """Return the value of every agent metric sample."""
    samples = [sample for sample in metrics.samples if "service" in sample.labels and "open_step" not in sample.name]
    return {(sample.name, *sorted(sample.labels.items())): sample.value for sample in samples}


async def run_turns_with_every_outcome(*monitors):
    async def wait_forever():
        started.set()
        await asyncio.Event().wait()

    await run_every_kind_of_step(*monitors)
    with pytest.raises(ModelError):
        await Runner(create_agent([fail(ModelError("Down"))]), "shop", monitors=monitors).run("Go")
    cached = create_agent([say("Never.")], before_model_callback=lambda ctx, request: "Cached.")
    await Runner(cached, "shop", monitors=monitors).run("Go")
    async with Runner(create_agent([say("A b c.")], "odd \0 \ud800"), "shop", monitors=monitors).stream("Go") as events:
        assert [event async for event in events]
    started = asyncio.Event()
    turn = asyncio.create_task(create_runner(wait_forever, *monitors).run("Go"))
    await started.wait()
    turn.cancel()
    await asyncio.wait([turn])


async def test_metrics_are_exact_without_sidecar():
    registry = CollectorRegistry()
    await run_every_kind_of_step(MetricsMonitor(registry))
    metrics = scrape_registry(registry)
    assert metrics.sum_by_label("adktrace_invocations_total", "origin", service="shop", outcome="ok") == {
        "turn": 1,
        "task": 1,
    }
    assert metrics.sum_by_label("adktrace_model_calls_total", "outcome", model="gpt-4o") == {"ok": 4, "error": 1}
    tokens = "adktrace_model_tokens_total"
    assert metrics.sum_by_label(tokens, "kind", direction="input") == {"plain": 67, "cache_read": 30, "cache_write": 10}
    assert metrics.sum_by_label(tokens, "kind", direction="output") == {"plain": 18, "reasoning": 5}
    assert metrics.sum_samples("adktrace_model_cost_usd_total") == pytest.approx((77 * 2.5 + 30 * 1.25 + 23 * 10) / 1e6)
    assert metrics.sum_by_label("adktrace_tool_calls_total", "tool") == {
        "publish_post": 1,
        "erase_data": 1,
        "unknown": 1,
    }
    assert metrics.sum_by_label("adktrace_tool_calls_total", "outcome") == {"ok": 1, "denied": 1, "error": 1}
    assert metrics.sum_by_label("adktrace_permission_decisions_total", "decided_by") == {"user": 1, "rule": 1}
    assert metrics.sum_by_label("adktrace_artifact_operations_total", "outcome") == {"ok": 2, "missing": 1}
    assert metrics.sum_samples("adktrace_artifact_version_bucket", le="0.0") == 1
    assert metrics.sum_samples("adktrace_artifact_size_bytes_sum") == len("hello")
    assert metrics.sum_by_label("adktrace_tasks_total", "outcome", kind="index") == {"ok": 1}


async def test_sidecar_metrics_match_and_exclude_metered_steps(receiver, tmp_path, monkeypatch):
    registry = CollectorRegistry()
    monkeypatch.setenv("ADKTRACE_TOKEN", "a-token-for-this-test")
    with (
        SidecarProcess(tmp_path / "metered", token="a-token-for-this-test") as metered,
        SidecarProcess(tmp_path / "unmarked") as unmarked,
    ):
        monitors = [TracingMonitor(metered.endpoint), TracingMonitor(receiver.endpoint)]
        await run_turns_with_every_outcome(MetricsMonitor(registry), *monitors)
        assert all(monitor.flush(60) for monitor in monitors)
        for span in receiver.spans:
            span.attributes.remove(next(pair for pair in span.attributes if pair.key == "adktrace.metered"))
        for request in receiver.requests:
            unmarked.send(request.SerializeToString())

        in_process = scrape_registry(registry)
        assert in_process.sum_by_label("adktrace_invocations_total", "outcome") == {"ok": 4, "error": 1, "cancelled": 1}
        assert get_sample_values(unmarked.scrape_metrics()) == get_sample_values(in_process)
        assert get_sample_values(metered.scrape_metrics()) == {}
        assert metered.read_metric("adktrace_sidecar_spans_total", result="accepted") == len(receiver.spans)
        assert metered.get("/api/turns") == unmarked.get("/api/turns")
        assert len(metered.get("/api/turns")["turns"]) == 5


@pytest.mark.parametrize("order", [1, -1])
async def test_spans_are_marked_and_exemplars_reference_them_in_either_order(monitor_factory, receiver, order):
    registry, monitor = CollectorRegistry(), monitor_factory()
    spans = await run_and_flush(
        create_runner(do_work, *[monitor, MetricsMonitor(registry)][::order]), monitor, receiver
    )
    assert [get_attributes(span)["adktrace.metered"] for span in spans] == [True] * 5
    samples = [sample for family in registry.collect() for sample in family.samples]
    trace_id = find_span(spans, "invoke_runner clerk").trace_id.hex()
    assert {sample.exemplar.labels["trace_id"] for sample in samples if sample.exemplar} == {trace_id}
    service = get_attributes(receiver.requests[0].resource_spans[0].resource)["service.name"]
    assert {sample.labels["service"] for sample in samples} == {service}


async def test_monitors_that_share_a_registry_count_each_step_once():
    shared, other = CollectorRegistry(), CollectorRegistry()
    await create_runner(do_work, MetricsMonitor(shared), MetricsMonitor(shared), MetricsMonitor(other)).run("Go")
    await create_runner(do_work, MetricsMonitor(shared, service_name="till")).run("Go")
    assert scrape_registry(shared).sum_by_label("adktrace_tool_calls_total", "service") == {"shop": 1, "till": 1}
    assert scrape_registry(other).sum_by_label("adktrace_tool_calls_total", "service") == {"shop": 1}


def test_counts_are_exact_across_threads_and_scrapes():
    registry = CollectorRegistry()
    monitor = MetricsMonitor(registry)

    async def run_turns():
        runner = create_runner(do_work, monitor)
        for _ in range(200):
            await runner.run("Go")

    threads = [threading.Thread(target=asyncio.run, args=(run_turns(),)) for _ in range(4)]
    for thread in threads:
        thread.start()
    totals = []
    while any(thread.is_alive() for thread in threads):
        totals.append(scrape_registry(registry).sum_samples("adktrace_model_calls_total"))
    assert totals == sorted(totals)
    assert scrape_registry(registry).sum_samples("adktrace_model_calls_total") == 1600


async def test_label_cardinality_is_capped_and_totals_are_preserved():
    registry = CollectorRegistry()
    monitor = MetricsMonitor(registry)
    for number in range(520):
        await Runner(create_agent([say("Hi")], f"agent{number}"), monitors=[monitor]).run("Go")
    [family] = [family for family in registry.collect() if family.name == "adktrace_invocations"]
    by_agent = {sample.labels["agent"]: sample.value for sample in family.samples}
    assert (len(by_agent), by_agent["other"], sum(by_agent.values())) == (501, 20, 520)
