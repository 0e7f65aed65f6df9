"""The sidecar through each of its interfaces, on inputs of other sizes and forms than the main load."""

import gzip
import json
import random
import re
from base64 import b64decode
from functools import partial
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from playwright.sync_api import Page, sync_playwright

from adktrace.metrics.aggregation import MAX_LABEL_VALUES
from benchmarks.load import SPANS_PER_REQUEST, LoadGenerator
from benchmarks.report import format_duration, measure_median_seconds, print_table
from benchmarks.senders import create_grpc_connector, create_http_connector, measure_ingest_rate
from benchmarks.turn import PEERS, run_turns
from tests.support.jaeger import Jaeger
from tests.support.programs import require_program
from tests.support.sidecar import SidecarProcess, run_command
from tests.support.spans import TurnSpans, build_request, decode_spans
from tests.tracing.receiver import Receiver

REQUESTS = 100

_PROTOBUF = {"content-type": "application/x-protobuf"}


def run_benchmark(directory: Path) -> None:
    print_table("Ingest in other forms", ["input", "spans a second"], _measure_ingest_variants(directory))
    with SidecarProcess(directory / "reading") as sidecar, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        print_table(
            "Reading small and large turns", ["interface", "8 spans", "10,000 spans"], _measure_reads(sidecar, page)
        )
    with SidecarProcess(directory / "scraping") as sidecar:
        print_table("Scrapes", ["values of each label", "lines", "time"], _measure_scrapes(sidecar))


def _measure_ingest_variants(directory: Path) -> list[tuple[str, str]]:
    load, spans, rates = LoadGenerator(2), REQUESTS * SPANS_PER_REQUEST, {}
    with SidecarProcess(directory / "forms") as sidecar:
        rate, connect_grpc = partial(measure_ingest_rate, sidecar), create_grpc_connector(sidecar.endpoint)
        rate(connect_grpc, load.generate_requests(10), 10 * SPANS_PER_REQUEST)
        rates["gRPC"] = rate(connect_grpc, load.generate_requests(REQUESTS), spans)
        for name, headers, encode in (
            ("HTTP, protobuf", _PROTOBUF, bytes),
            ("HTTP, protobuf with gzip", _PROTOBUF | {"content-encoding": "gzip"}, gzip.compress),
            ("HTTP, JSON", {"content-type": "application/json"}, _convert_to_json),
        ):
            rates[name] = rate(
                create_http_connector(sidecar.url, headers), map(encode, load.generate_requests(REQUESTS)), spans
            )
        for senders in (4, 32):
            singles = [load.build_request([span]) for _ in range(500) for span in load.generate_turn()]
            rates[f"one span a request, {senders} senders"] = rate(connect_grpc, singles, len(singles), senders)
        for peer in PEERS:
            requests = _record_peer_requests(peer)
            rates[f"spans of {peer}"] = rate(
                connect_grpc, requests, sum(len(decode_spans(request)) for request in requests)
            )
    with Receiver() as receiver, Jaeger(directory / "jaeger") as jaeger:
        for name, url in (("OTLP", f"grpc://127.0.0.1:{receiver.port}"), ("Jaeger", jaeger.forward_url)):
            with SidecarProcess(directory / name, "--forward", url) as sidecar:
                rate = partial(measure_ingest_rate, sidecar, create_grpc_connector(sidecar.endpoint))
                rate(load.generate_requests(10), 10 * SPANS_PER_REQUEST)
                rates[f"gRPC, while forwarding to {name}"] = rate(load.generate_requests(REQUESTS), spans)
    return [(name, f"{rate:,.0f}") for name, rate in rates.items()]


def _convert_to_json(request: bytes) -> bytes:
    text = json.dumps(MessageToDict(ExportTraceServiceRequest.FromString(request), use_integers_for_enums=True))
    ids = r'("(?:traceId|spanId|parentSpanId)": ")([^"]+)'
    return re.sub(ids, lambda match: match[1] + b64decode(match[2]).hex(), text).encode()


def _record_peer_requests(peer: str) -> list[bytes]:
    """Record the requests that `peer` sends, and return copies with new trace ids."""
    with Receiver() as receiver:
        run_turns(receiver.endpoint, peer, "stock", rounds=1, turns=40)
    request = ExportTraceServiceRequest(
        resource_spans=[one for sent in receiver.requests for one in sent.resource_spans]
    )
    spans = [span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans]
    copies = []
    for copy in range(REQUESTS):
        for span in spans:
            span.trace_id = copy.to_bytes(2) + span.trace_id[2:]
        copies.append(request.SerializeToString())
    return copies


def _measure_reads(sidecar: SidecarProcess, page: Page) -> list[list[str]]:
    rng = random.Random(4)
    small, large = TurnSpans(rng).add_typical_steps(), TurnSpans(rng)
    for step in range(4999):
        large.add_model_call(start=2 * step, end=2 * step + 1)
        large.add_tool_call(start=2 * step + 1, end=2 * step + 2)
    large.add_artifact()
    large.add_root(end=10_000)
    sidecar.send(build_request(small.spans + large.spans))

    def request_path(path: str) -> None:
        sidecar.http.get(path).raise_for_status()

    def open_in_browser(id: str) -> None:
        page.goto(f"{sidecar.url}/turns/{id}")
        page.evaluate("new Promise(painted => requestAnimationFrame(() => setTimeout(painted)))")

    def run_cli_command(*arguments: str) -> None:
        run_command(*arguments, "--url", sidecar.url).check_returncode()

    interfaces = {
        "`/api/turns/{id}`": lambda id: request_path(f"/api/turns/{id}"),
        "`/turns/{id}`": lambda id: request_path(f"/turns/{id}"),
        "that page, painted in Chromium": open_in_browser,
        "`/api/turns/{id}/export`": lambda id: request_path(f"/api/turns/{id}/export"),
        "`adktrace show`": partial(run_cli_command, "show"),
        "`adktrace show --json`": partial(run_cli_command, "show", "--json"),
    }
    return [
        [name, *(format_duration(measure_median_seconds(partial(read, turn.turn_id), 5)) for turn in (small, large))]
        for name, read in interfaces.items()
    ]


def _measure_scrapes(sidecar: SidecarProcess) -> list[list[str]]:
    rng, rows = random.Random(5), []
    for values in (5, MAX_LABEL_VALUES):
        for number in range(values):
            turn = TurnSpans(rng, agent=f"agent-{number}")
            turn.add_model_call(model=f"model-{number}", attributes={"gen_ai.response.time_to_first_chunk": 0.1})
            turn.add_tool_call(f"tool_{number}")
            turn.add_permission(tool=f"tool_{number}")
            turn.add_artifact()
            turn.add_step("task", f"run_task kind-{number}")
            turn.add_root()
            sidecar.send(build_request(turn.spans, service=f"service-{number}"))
        scrape = partial(sidecar.http.get, "/metrics", headers={"accept": "application/openmetrics-text;version=1.0.0"})
        rows.append(
            [str(values), f"{len(scrape().text.splitlines()):,}", format_duration(measure_median_seconds(scrape, 5))]
        )
    return rows
