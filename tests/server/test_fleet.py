"""One server behind three sidecars: its pages, API, commands and metrics."""

import html
import json
import re
import time
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from adktrace.sidecar.debugger import api, pages
from tests.dashboards.fleet_prometheus import FleetPrometheus
from tests.dashboards.grafana import BOARDS, get_expression
from tests.server.helpers import create_sidecar, find_turn
from tests.support.programs import wait_until
from tests.support.sidecar import ServerProcess, run_command
from tests.support.spans import TurnSpans, build_request

DEMO = "support-desk"
LABEL_FLAGS = ("--label", "tenant=app.tenant")


def write_prices(directory, input_price):
    path = directory / "prices.toml"
    path.write_text(f'[models."in-house"]\ninput = {input_price}\noutput = 0\n')
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with ServerProcess(directory, "--prices", write_prices(directory, 5), "--label", "tenant=app.region") as process:
        yield process


@pytest.fixture(scope="module")
def sidecars(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sidecars")
    flags = ("--prices", write_prices(directory, 2), *LABEL_FLAGS)
    with ExitStack() as stack:
        yield [
            stack.enter_context(create_sidecar(directory / name, server, *flags, protocol=protocol))
            for name, protocol in (("a", "grpc"), ("b", "http"), ("c", "grpc"))
        ]


@pytest.fixture(scope="module")
def demo_sidecar(sidecars):
    demo = run_command("demo", "--to", sidecars[0].url, "--turns", 25, "--exit")
    assert demo.returncode == 0, demo.stderr
    sidecars[0].wait_until_forwarded()
    return sidecars[0]


@pytest.fixture(scope="module")
def requests_by_route(demo_sidecar):
    """The URLs to request for each route that takes parameters, without the prefix /api."""
    turn = demo_sidecar.get("/api/turns", service=DEMO, outcome="ok", sort="cost")["turns"][0]
    turn_id, detail = turn["turn_id"], demo_sidecar.get(f"/api/turns/{turn['turn_id']}")
    span = detail["spans"][0]
    artifact_url = html.unescape(re.search(r'href="(/artifact\?.*?)"', demo_sidecar.http.get("/artifacts").text)[1])
    session = f"session={turn['session_id']}&user={turn['user_id']}"
    filters = ["", "&outcome=error", "&q=refund", "&sort=duration", "&finding=task_failed", "&tool_outcome=error"]
    return {
        "/": ["/"],
        "/turns": [f"/turns?service={DEMO}{filter}" for filter in filters],
        "/turns/{id:path}": [f"/turns/{turn_id}", f"/turns/{span['trace_id']}"],
        "/turns/{id:path}/export": [f"/turns/{turn_id}/export"],
        "/export": [f"/export?id={turn_id}"],
        "/pane": [f"/pane?turn={turn_id}&step={span['span_id']}"],
        "/breakdown": [f"/breakdown?service={DEMO}&by={by}" for by in ("user", "model", "version")],
        "/compare": [f"/compare?service={DEMO}&by=user&baseline={turn['user_id']}&candidate=nobody"],
        "/session": [f"/session?{session}"],
        "/session/state": [f"/session/state?{session}"],
        "/find": [f"/find?id={id}" for id in (turn_id, turn_id[-12:], turn["session_id"], turn["user_id"])],
        "/artifact": [artifact_url],
        "/traces/{trace_id}/delivery": [f"/traces/{span['trace_id']}/delivery"],
        **{path: [f"{path}?service={DEMO}"] for path in ("/overview", "/tools", "/permissions", "/denials")},
    }


# These depend on the order of arrival, on the time of the request, or on forwarding.
INCOMPARABLE_ROUTES = ("/permissions", "/live", "/traces/{trace_id}/delivery", "/turns/{id:path}/export")


@pytest.mark.parametrize("route", [route.path.removeprefix("/api") for route in api.router.routes])
def test_api_route_responds_as_the_sidecar_does(server, demo_sidecar, requests_by_route, route):
    for url in requests_by_route.get(route, [route]):
        document = server.get(f"/api{url}")
        if route not in INCOMPARABLE_ROUTES:
            assert document == demo_sidecar.get(f"/api{url}"), url


@pytest.mark.parametrize("route", [route.path for route in pages.router.routes if route.path != "/turns"])
def test_page_responds(server, requests_by_route, route):
    for url in requests_by_route.get(route, [route]):
        assert server.http.get(url, follow_redirects=True).status_code == 200, url


def test_commands_read_from_the_server(server, demo_sidecar, tmp_path):
    def run_on_server(*arguments):
        result = run_command(*arguments, "--url", server.url)
        assert (result.returncode, result.stderr if arguments[0] != "export" else "") == (0, ""), result.stdout
        return result.stdout

    turns = json.loads(run_on_server("turns", "--service", DEMO, "--json"))["turns"]
    assert turns == demo_sidecar.get("/api/turns", service=DEMO, limit=50)["turns"]
    assert turns[0]["turn_id"] in run_on_server("show", turns[0]["turn_id"])
    assert turns[0]["turn_id"] in run_on_server("export", turns[0]["turn_id"])
    assert "describes a server" in run_on_server("doctor", "--endpoint", server.endpoint, "--timeout", 60)


def test_session_spread_over_three_sidecars_reads_whole(server, sidecars, page, rng):
    start_ns = time.time_ns()
    turns = [TurnSpans(rng, session="spread", start_ns=start_ns + index * 10**9) for index in range(4)]
    for sidecar, turn in zip(sidecars, turns, strict=False):
        sidecar.send(build_request(turn.add_typical_steps().spans))
    for index, span in enumerate(turns[3].add_typical_steps().spans):
        sidecars[index % 3].send(build_request([span]))
    sidecars[1].http.post(
        f"/api/turns/{turns[0].turn_id}/scores", json={"name": "thumbs", "value": 1}
    ).raise_for_status()
    for sidecar in sidecars:
        sidecar.wait_until_forwarded()

    page.goto(server.url)
    page.get_by_label("Find by id").fill("spread")
    page.keyboard.press("Enter")
    links = page.get_by_role("region", name="Turns").locator("a.row-link")
    expect(links).to_have_count(4)
    assert [link.get_attribute("href") for link in links.all()] == [f"/turns/{turn.turn_id}" for turn in turns]
    expect(page.locator("tbody tr").last).to_contain_text("1,200")
    expect(page.locator(".missing-turns")).to_have_count(0)
    links.last.click()
    expect(page.get_by_role("treeitem")).to_have_count(8)
    page.goto(f"{server.url}/turns/{turns[0].turn_id}")
    expect(page.locator("main")).to_contain_text("thumbs")


def build_third_party_turn(rng):
    turn = TurnSpans(rng)
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "in-house",
        "gen_ai.usage.input_tokens": 1_000_000,
        "gen_ai.usage.output_tokens": 1,
        "gen_ai.input.messages": "My card is lost in Lisbon.",
        "app.tenant": "acme",
        "app.region": "west",
    }
    turn.add_plain_span("chat in-house", attributes, parent=b"")
    return turn.trace_id.hex(), build_request(turn.spans, scope="library")


@pytest.mark.parametrize(("index", "cost_usd", "tenant"), [(0, 2, "acme"), (1, 2, "acme"), (None, 5, "west")])
def test_first_receiver_decides_cost_and_labels(server, sidecars, rng, index, cost_usd, tenant):
    receiver, turn = server if index is None else sidecars[index], TurnSpans(rng)
    turn.add_model_call(1_000_000, 1, "in-house")
    turn.add_root()
    trace_id, request = build_third_party_turn(rng)
    receiver.send(build_request(turn.spans) + request)
    assert wait_until(lambda: find_turn(server, turn.turn_id))["cost_usd"] == cost_usd
    document = wait_until(lambda: find_turn(server, trace_id))
    assert (document["cost_usd"], document["labels"]) == (cost_usd, {"tenant": tenant})
    assert "Lisbon" not in server.http.get(f"/api/turns/{trace_id}/export").text


def test_metrics_describe_only_the_server(server, demo_sidecar, tmp_path):
    metrics = server.scrape_metrics()
    assert all(sample.name.startswith("adktrace_server_") for sample in metrics.samples)
    sent_count = demo_sidecar.read_metric("adktrace_sidecar_forwarded_spans_total", result="sent")
    assert metrics.sum_samples("adktrace_server_spans_total", result="accepted") >= sent_count > 0
    assert "adktrace_server_" not in demo_sidecar.http.get("/metrics").text
    panels = [panel for panel in BOARDS["health"]["panels"] if panel["title"].startswith("Server: ")]
    assert len(panels) == 3
    with FleetPrometheus(tmp_path, [server]) as prometheus:
        wait_until(lambda: all(prometheus.query(get_expression(panel)) for panel in panels))
