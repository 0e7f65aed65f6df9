"""Forwarding to rotel, an OpenTelemetry collector written in Rust, which exports the spans that it parsed."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from adktrace.otlp.client import create_transport
from adktrace.sidecar.config import SidecarSettings
from adktrace.sidecar.config.destinations import parse_destination
from adktrace.sidecar.forwarding.client import build_endpoint
from tests.forwarding.harness import (
    build_turn_spans,
    get_backlog_size,
    get_span_ids,
    open_forwarding_store,
    wait_for_results,
)
from tests.forwarding.receiver import Receiver
from tests.storage.helpers import write_spans
from tests.support.programs import find_free_port, is_listening, require_python, run_process, wait_until
from tests.support.spans import TurnSpans, build_request, encode_key_values


@pytest.fixture(scope="module")
def rotel(tmp_path_factory):
    program = Path(require_python("rotel")).parents[1] / "wheel" / "rotel" / "rotel-agent"
    ports = {"grpc": find_free_port(), "http": find_free_port()}
    with Receiver("http") as sink:
        command = [program, "start", *(f"--otlp-{name}-endpoint=127.0.0.1:{port}" for name, port in ports.items())]
        command += [f"--otlp-exporter-endpoint={sink.url}", "--otlp-exporter-protocol=http"]
        with run_process(command, tmp_path_factory.mktemp("rotel") / "rotel.log", env={}):
            wait_until(lambda: all(map(is_listening, ports.values())))
            yield {name: f"{name}://127.0.0.1:{port}" for name, port in ports.items()}, sink


@pytest.fixture(params=["grpc", "http"])
def url(request, rotel):
    return rotel[0][request.param]


def wait_for_relayed_spans(rotel, spans):
    expected_ids = set(get_span_ids(spans))
    wait_until(lambda: expected_ids <= set(get_span_ids(rotel[1].spans)))
    return sorted((span for span in rotel[1].spans if span.span_id in expected_ids), key=lambda span: span.span_id)


def test_every_span_is_parsed(tmp_path, rotel, url, rng):
    turn = TurnSpans(rng)
    detailed_span = turn.add_tool_call(attributes={"nested": {"a": [1, 0.5, True, b"\xff", "é"]}}, outcome="error")
    detailed_span.events.add(
        name="exception", time_unix_nano=5, attributes=encode_key_values({"exception.type": "KeyError"})
    )
    detailed_span.links.add(trace_id=turn.trace_id, span_id=turn.root_id)
    spans = [detailed_span, *build_turn_spans(rng, 150)]
    with open_forwarding_store(tmp_path, url) as store:
        write_spans(store, spans)
        assert wait_for_results(store) == {"sent": 1201}
    assert wait_for_relayed_spans(rotel, spans) == sorted(spans, key=lambda span: span.span_id)


def test_oversized_span_blocks_no_other_span(tmp_path, rotel, rng):
    turn = TurnSpans(rng)
    before, _, after = (
        turn.add_tool_call(),
        turn.add_tool_call(attributes={"page": "x" * 5_000_000}),
        turn.add_tool_call(),
    )
    with open_forwarding_store(tmp_path, rotel[0]["grpc"]) as store:
        write_spans(store, turn.spans)
        assert wait_for_results(store) == {"sent": 2, "refused": 1}
    assert len(wait_for_relayed_spans(rotel, [before, after])) == 2


def test_gzip_requests_are_accepted(rotel, url, rng):
    spans = build_turn_spans(rng, 1)
    endpoint = build_endpoint(parse_destination(url), SidecarSettings.load())
    with closing(create_transport(replace(endpoint, use_gzip=True))) as transport:
        transport.send(build_request(spans), 60)
    assert len(wait_for_relayed_spans(rotel, spans)) == 8


@pytest.mark.parametrize("mismatch", ["path", "jaeger", "tls", "grpc to http", "http to grpc"])
def test_wrong_url_loses_no_spans(tmp_path, rotel, rng, caplog, mismatch):
    urls, _ = rotel
    invalid_urls = {
        "path": f"{urls['http']}/api",
        "jaeger": urls["grpc"].replace("grpc", "jaeger"),
        "tls": urls["http"].replace("http", "https"),
        "grpc to http": urls["http"].replace("http", "grpc"),
        "http to grpc": urls["grpc"].replace("grpc", "http"),
    }
    with open_forwarding_store(tmp_path, invalid_urls[mismatch]) as store:
        write_spans(store, build_turn_spans(rng, 1))
        wait_until(lambda: "wait on disk" in caplog.text or not get_backlog_size(store))
        assert get_backlog_size(store) == 8
