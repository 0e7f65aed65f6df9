"""Every panel, against a Prometheus and a Jaeger that two sidecars under the demo have fed."""

import json
import random
import re
import time
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from genai_prices import Usage, calc_price
from playwright.sync_api import sync_playwright

from adktrace.core.pending_requests import PendingRequest
from adktrace.semconv.live_report import LiveReport, LiveStep, encode_report
from adktrace.semconv.pending_snapshots import ReportedSnapshot
from dashboards.queries import FORWARDING_LOSS_RESULTS
from tests.dashboards.fleet_prometheus import FleetPrometheus
from tests.dashboards.grafana import BOARDS, get_expression, get_panel, interpolate_variables
from tests.dashboards.promtool import run_promtool
from tests.support.jaeger import Jaeger
from tests.support.programs import require_program, wait_until
from tests.support.sidecar import SidecarProcess, run_command
from tests.support.spans import TurnSpans, build_request, encode_key_values

DEMO, UNPRICED = "support-desk", "in-house-8b"
# test_releases.py covers the Releases dashboard.
PANELS = {
    f"{name}: {item['title']}": item
    for name, board in BOARDS.items()
    for item in board["panels"]
    if item.get("datasource", {}).get("type") == "prometheus" and name != "releases"
    # tests/server covers these.
    if not item["title"].startswith("Server: ")
}
# The sidecars are healthy here. test_alerts.py and test_real_rare_events.py cover non-zero values.
ZERO = {"health: Sidecars down", "health: Backlog now", "health: Backlog", "health: Lost in forwarding"}


def send_failures(sidecar):
    """Send the failures that the demo does not produce, under another service name."""
    turn = TurnSpans(random.Random(3))
    turn.add_artifact(outcome="error")
    turn.add_step("task", "run_task export", {"adktrace.task.kind": "export"}, "error")
    score = encode_key_values({"gen_ai.evaluation.name": "thumbs", "gen_ai.evaluation.score.value": 1})
    turn.add_root().events.add(name="gen_ai.evaluation.result", attributes=score)
    turn.add_plain_span("has no id").span_id = b""
    sidecar.send(build_request(turn.spans, service="shop"))


def report_open_step(sidecar, sequence):
    report = LiveReport("process", sequence, "shop", [LiveStep("invocation", "clerk", "stalled", 90.0)])
    sidecar.send(encode_report(report).SerializeToString(), "/v1/logs")


def report_pending_request(sidecar):
    now = time.time()
    snapshot = ReportedSnapshot("shop", now, [PendingRequest("request", "turn", "refund", now - 60, now + 3600)])
    sidecar.send(
        encode_report(LiveReport("inbox", 1, "shop", pending_snapshots=[snapshot])).SerializeToString(), "/v1/logs"
    )


def search_jaeger(jaeger, **query):
    return (
        httpx.get(f"{jaeger.url}/api/traces", params=query, timeout=60, trust_env=False)
        .raise_for_status()
        .json()["data"]
    )


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    directory, start_time = tmp_path_factory.mktemp("stack"), time.time()
    with ExitStack() as exit_stack:
        jaeger = exit_stack.enter_context(Jaeger(directory))
        sidecars = [
            exit_stack.enter_context(SidecarProcess(directory / name, "--forward", jaeger.forward_url)) for name in "ab"
        ]
        prometheus = exit_stack.enter_context(FleetPrometheus(directory, sidecars))
        for sidecar, turns in zip(sidecars, (25, 7), strict=True):
            demo = run_command("demo", "--to", sidecar.url, "--turns", turns, "--exit")
            assert demo.returncode == 0, demo.stderr
        send_failures(sidecars[0])
        report_open_step(sidecars[0], 0)
        for sidecar in sidecars:
            report_pending_request(sidecar)
            sidecar.wait_until_forwarded()
        accepted = sum(sidecar.read_metric("adktrace_sidecar_spans_total", result="accepted") for sidecar in sidecars)

        def fetch_all_spans():
            traces = [
                trace for service in (DEMO, "shop") for trace in search_jaeger(jaeger, service=service, limit=999)
            ]
            spans = [
                {tag["key"]: tag["value"] for tag in span["tags"]}
                | {"trace": trace["traceID"], "service": trace["processes"][span["processID"]]["serviceName"]}
                for trace in traces
                for span in trace["spans"]
            ]
            return spans if len(spans) == accepted else None

        spans = wait_until(fetch_all_spans)
        prometheus.wait_for_scrape()
        yield SimpleNamespace(
            jaeger=jaeger, sidecars=sidecars, prometheus=prometheus, spans=spans, start_time=start_time
        )


def filter_steps(stack, step, **attributes):
    """Return Jaeger's spans of the kind `step`. A double underscore stands for a dot."""
    expected = {"adktrace.step": step} | {key.replace("__", "."): value for key, value in attributes.items()}
    return [span for span in stack.spans if expected.items() <= span.items()]


def filter_turns(stack, **attributes):
    return filter_steps(stack, "invocation", adktrace__invocation__origin="turn", **attributes)


def query_panel_chart(stack, item):
    step = 5
    return stack.prometheus.query_chart(item, int(stack.start_time), int(time.time()) + step + 1, step)


@pytest.mark.parametrize("name", PANELS)
def test_a_panel_has_data(stack, name):
    item, sequence = PANELS[name], iter(range(time.time_ns(), 2**63))

    def query_results():
        # A step counts as open only while its process goes on reporting it.
        report_open_step(stack.sidecars[0], next(sequence))
        if item["targets"][0]["range"]:
            return [(labels, max(values)) for labels, values in query_panel_chart(stack, item)]
        return stack.prometheus.query(get_expression(item))

    rows = wait_until(lambda: [row for row in query_results() if row[1] > 0 or name in ZERO], interval=0.2)
    for labels, _ in rows:
        assert set(re.findall(r"{{(\w+)}}", item["targets"][0]["legendFormat"])) == set(labels)


def calculate_list_price(call):
    usage = Usage(
        input_tokens=call.get("gen_ai.usage.input_tokens", 0),
        output_tokens=call.get("gen_ai.usage.output_tokens", 0),
        cache_read_tokens=call.get("gen_ai.usage.cache_read.input_tokens", 0),
        cache_write_tokens=call.get("gen_ai.usage.cache_write.input_tokens", 0),
    )
    return float(calc_price(usage, call["gen_ai.request.model"]).total_price)


def test_stat_panels_match_span_counts(stack):
    def sum_attribute(spans, attribute):
        return sum(span.get(attribute, 0) for span in spans)

    calls, saves = filter_steps(stack, "model"), filter_steps(stack, "artifact", adktrace__artifact__operation="save")
    saves = [span for span in saves if span["adktrace.outcome"] == "ok"]
    input_tokens = sum_attribute(calls, "gen_ai.usage.input_tokens")
    expected = {
        "overview: Turns": 25 + 7 + 1,
        "overview: Failed turns": len(filter_turns(stack, adktrace__outcome="error")) / len(filter_turns(stack)),
        "overview: Cost": sum(calculate_list_price(span) for span in calls if span["gen_ai.request.model"] != UNPRICED),
        "overview: Unpriced calls": sum(
            span["gen_ai.request.model"] == UNPRICED or span["adktrace.outcome"] == "cancelled" for span in calls
        ),
        "overview: Denials": len(filter_steps(stack, "permission", adktrace__permission__outcome="denied")),
        "models: Model calls": len(calls),
        "models: Input tokens": input_tokens,
        "models: Output tokens": sum_attribute(calls, "gen_ai.usage.output_tokens"),
        "models: Cache hit rate": sum_attribute(calls, "gen_ai.usage.cache_read.input_tokens") / input_tokens,
        "models: Truncated answers": sum("length" in span.get("gen_ai.response.finish_reasons", "") for span in calls),
        "tools: Tool calls": len(filter_steps(stack, "tool")),
        "tools: Failed calls": len(filter_steps(stack, "tool", adktrace__outcome="error")),
        "tools: Permission requests": len(filter_steps(stack, "permission")),
        "tools: Prompts timed out": len(filter_steps(stack, "permission", adktrace__permission__decided_by="timeout")),
        "artifacts: Versions saved": len(saves),
        "artifacts: Bytes saved": sum_attribute(saves, "adktrace.artifact.size"),
        "artifacts: Misses": len(filter_steps(stack, "artifact", adktrace__artifact__missing=True)),
        "artifacts: Tasks": len(filter_steps(stack, "task")),
        "health: Sidecars up": 2,
        "health: Spans accepted": len(stack.spans),
        "health: Spans rejected": 1,
    }
    assert {name: stack.prometheus.query_stat(PANELS[name]) for name in expected} == pytest.approx(expected, rel=1e-9)


def test_bar_totals_match_span_counts(stack):
    bar_totals = {
        labels["outcome"]: sum(heights)
        for labels, heights in query_panel_chart(stack, get_panel("tools", "Calls by outcome"))
    }
    assert bar_totals == Counter(span["adktrace.outcome"] for span in filter_steps(stack, "tool"))


def test_variable_values_filter_panels(stack):
    def list_variable_values(board, name, service=".*"):
        (variable,) = [item for item in BOARDS[board]["templating"]["list"] if item["name"] == name]
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        return stack.prometheus.query_api(
            f"label/{label}/values", **{"match[]": interpolate_variables(selector, service=service)}
        )

    query_stat = stack.prometheus.query_stat
    assert list_variable_values("overview", "job") == ["adktrace"]
    assert (
        list_variable_values("overview", "service") == list_variable_values("invocation", "service") == ["shop", DEMO]
    )
    assert list_variable_values("overview", "agent", "shop") == ["clerk"]
    assert query_stat(PANELS["overview: Turns"], service=DEMO) == 25 + 7
    for agent in list_variable_values("models", "agent", DEMO):
        assert query_stat(PANELS["models: Model calls"], agent=agent) == len(
            filter_steps(stack, "model", gen_ai__agent__name=agent)
        )
    accepted = {
        item: query_stat(PANELS["health: Spans accepted"], instance=item)
        for item in list_variable_values("health", "instance")
    }
    assert accepted == {
        sidecar.url.removeprefix("http://"): sidecar.read_metric("adktrace_sidecar_spans_total", result="accepted")
        for sidecar in stack.sidecars
    }
    assert query_stat(PANELS["health: Sidecars up"], instance=min(accepted)) == 1


@pytest.mark.parametrize("name", [name for name, item in PANELS.items() if item["targets"][0].get("exemplar")])
def test_panel_exemplars_resolve_to_traces(stack, name):
    result = stack.prometheus.query_api(
        "query_exemplars", query=get_expression(PANELS[name]), start=stack.start_time, end=time.time()
    )
    trace_ids = {exemplar["labels"]["trace_id"] for series in result for exemplar in series["exemplars"]}
    assert trace_ids
    assert all(stack.jaeger.fetch_trace(trace_id)["spans"] for trace_id in trace_ids)


def search_table(stack, title, search_id=""):
    """Return the trace ids in the Invocation dashboard's table `title`, queried as Grafana does."""
    (target,) = get_panel("invocation", title)["targets"]
    tags = dict(pair.split("=") for pair in interpolate_variables(target["tags"], id=search_id).split())
    period = {"start": int(stack.start_time * 1e6), "end": int(time.time() * 1e6)}
    service = interpolate_variables(target["service"], service=DEMO)
    traces = search_jaeger(stack.jaeger, service=service, tags=json.dumps(tags), limit=target["limit"], **period)
    return {trace["traceID"] for trace in traces}


def list_guide_links(address_variable):
    links = re.findall(
        rf"\]\((\${{{address_variable}:.*?)\)", get_panel("invocation", "Find a turn")["options"]["content"]
    )
    assert len(links) == 2
    return links


def test_jaeger_ui_links_find_the_trace(stack):
    (turn, *_) = filter_turns(stack)
    period = {"__from": str(int(stack.start_time * 1000)), "__to": str(int(time.time() * 1000))}
    ids = turn["adktrace.turn.id"], turn["adktrace.invocation.id"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        for link, search_id in zip(list_guide_links("jaeger_ui"), ids, strict=True):
            page.goto(interpolate_variables(link, jaeger_ui=stack.jaeger.url, service=DEMO, id=search_id, **period))
            page.locator(f"a[href*='/trace/{turn['trace']}']").first.wait_for(timeout=60_000)
            expected_traces = {span["trace"] for span in stack.spans if search_id in span.values()}
            assert 1 <= page.locator(".ResultItem").count() <= len(expected_traces)


def test_id_resolves_to_traces_and_debugger_page(stack):
    (task, *_) = filter_steps(stack, "invocation", adktrace__invocation__origin="task")
    turn_id, invocation_id = task["adktrace.turn.id"], task["adktrace.invocation.id"]
    turn_trace_ids = {span["trace"] for span in stack.spans if span.get("adktrace.turn.id") == turn_id}
    assert len(turn_trace_ids) > 1
    assert search_table(stack, "Traces of this turn", turn_id) == turn_trace_ids
    assert search_table(stack, "Trace of this invocation", invocation_id) == {task["trace"]}
    assert search_table(stack, "Traces of this turn", "0" * 32) == set()
    assert stack.jaeger.fetch_trace(
        interpolate_variables(get_panel("invocation", "Trace")["targets"][0]["query"], trace=task["trace"])
    )

    for link in list_guide_links("debugger"):
        path = interpolate_variables(link, debugger="", id=invocation_id, trace=task["trace"])
        pages = [sidecar.http.get(path, follow_redirects=True) for sidecar in stack.sidecars]
        assert [turn_id in page.text for page in pages if page.status_code == 200] == [True]


def test_failed_invocations_are_listed_without_an_id(stack):
    failed = {span["trace"] for span in filter_steps(stack, "invocation", adktrace__outcome="error")}
    assert failed
    assert search_table(stack, "Failed invocations") == failed


def test_loss_results_match_sidecar_label_values(stack):
    results = {labels["result"] for labels, _ in stack.prometheus.query("adktrace_sidecar_forwarded_spans_total")}
    assert results - {"sent", "sampled_out", "recalled", "erased"} == set(FORWARDING_LOSS_RESULTS)


def test_promtool_accepts_the_exposition(stack):
    run_promtool("check", "metrics", stdin=stack.sidecars[0].http.get("/metrics").text)
