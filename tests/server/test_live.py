"""Live steps, lost turns and sampling notices on their way from applications and sidecars to a server."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from adktrace.sidecar.forwarding.sampling import is_in_sample
from tests.forwarding.receiver import Receiver
from tests.server.helpers import create_sidecar, find_turn, list_open_steps, report_open_tools
from tests.sidecar.test_live_end_to_end import find_source_location, get_open_steps, run_hanging_app, wait_for_tool_step
from tests.support.programs import wait_until
from tests.support.sidecar import run_command
from tests.support.spans import TurnSpans, build_request


@pytest.fixture(scope="module")
def sidecar(server, tmp_path_factory):
    with create_sidecar(tmp_path_factory.mktemp("sidecar"), server, protocol="http") as process:
        yield process


@pytest.mark.parametrize("service", ["forwarded", "direct"])
def test_open_step_is_listed_with_its_pod_until_it_ends(server, sidecar, service):
    endpoint = (sidecar if service == "forwarded" else server).endpoint
    with run_hanging_app(endpoint, "wait_for_input", service, OTEL_RESOURCE_ATTRIBUTES="k8s.pod.name=agent-7") as app:
        step = wait_for_tool_step(server, service, "running")
        assert (step["pod"], step["location"]) == ("agent-7", find_source_location("wait_for_input"))
        assert ">agent-7</td>" in server.http.get("/live").text
        assert "agent-7" in run_command("live", "--url", server.url, env={"COLUMNS": "300"}).stdout
        wait_until(lambda: find_turn(server, step["turn_id"], outcome="running"))
        app.communicate(b"\n", 60)
    wait_until(lambda: find_turn(server, step["turn_id"], outcome="ok", model_calls=2))
    wait_until(lambda: not get_open_steps(server, service))


def test_turn_lost_during_an_outage_arrives_after_a_sidecar_restart(server, sidecar, rng):
    turn = TurnSpans(rng)
    server.kill()
    report_open_tools(sidecar, turn)
    expected = wait_until(lambda: find_turn(sidecar, turn.turn_id, outcome="lost"))
    sidecar.restart()
    server.start()
    actual = wait_until(lambda: find_turn(server, turn.turn_id, outcome="lost"))
    assert (actual["user_id"], actual["session_id"]) == (turn.user, turn.session)
    assert [span["name"] for span in actual["live_steps"]] == [span["name"] for span in expected["live_steps"]] != []
    assert "tools.py:7 in search" in server.http.get(f"/turns/{turn.turn_id}").text


def test_turn_is_lost_when_its_whole_pod_stops(server, sidecar, rng):
    turn = TurnSpans(rng)
    report_open_tools(sidecar, turn)
    [step] = wait_until(lambda: list_open_steps(server, turn))
    sidecar.kill()
    assert step["pod"] == "pod-a"
    wait_until(lambda: find_turn(server, turn.turn_id, outcome="lost"))
    assert [step["status"] for step in list_open_steps(server, turn)] == ["lost"]
    sidecar.start().send(build_request(turn.add_typical_steps().spans))
    wait_until(lambda: find_turn(server, turn.turn_id, outcome="ok") and not list_open_steps(server, turn))


def test_other_destinations_receive_no_live_steps(server, sidecar, tmp_path, rng):
    turn = TurnSpans(rng)
    with Receiver("http") as receiver:
        flags = ("--forward", receiver.url, "--forward", f"grpc://{sidecar.endpoint}")
        with create_sidecar(tmp_path, server, *flags) as source:
            report_open_tools(source, turn)
            wait_until(lambda: list_open_steps(server, turn) and receiver.requests)
    assert not list_open_steps(sidecar, turn)
    for request in receiver.requests:
        assert request.headers[":path"] == "/v1/traces"
        assert not ExportTraceServiceRequest.FromString(request.body).resource_spans


def test_server_says_that_a_sidecar_samples(server, tmp_path, rng):
    turns = [TurnSpans(rng) for _ in range(50)]
    sampled = next(turn for turn in turns if is_in_sample(turn.turn_id, 0.1))
    unsampled = next(turn for turn in turns if not is_in_sample(turn.turn_id, 0.1))
    assert server.get("/api/sampling") == {"sidecars": []}
    assert "Only a sample" not in server.http.get("/").text
    with create_sidecar(tmp_path, server, "--sample", "10%", pod="<b>pod-s") as source:
        report_open_tools(source, sampled, unsampled)
        wait_until(lambda: find_turn(server, sampled.turn_id) and list_open_steps(server, unsampled))
        source.send(build_request(sampled.add_typical_steps().spans + unsampled.add_typical_steps().spans))
        score = {"name": "thumbs", "value": 1}
        source.http.post(f"/api/turns/{sampled.turn_id}/scores", json=score).raise_for_status()
        source.wait_until_forwarded()
    assert [item["name"] for item in find_turn(server, sampled.turn_id, outcome="ok")["scores"]] == ["thumbs"]
    [notice] = server.restart().get("/api/sampling")["sidecars"]
    assert (notice["pod"], notice["ratio"]) == ("<b>pod-s", 0.1)
    assert "&lt;b&gt;pod-s</bdi> (10%" in server.http.get("/").text
    assert server.read_metric("adktrace_server_sampled_sidecars") == 1
    assert "only a sample" in run_command("turns", "--url", server.url).stderr
    # Its spans never arrive, so storing it as running would make it a lost turn.
    assert not find_turn(server, unsampled.turn_id)
