"""Durable ingest, against Jaeger on Badger; and what a sidecar needs to start, to idle and to keep a span."""

import time
from pathlib import Path
from statistics import median

from adktrace.otlp.requests import split_request
from adktrace.sidecar.forwarding.backlog import StoredSpan
from adktrace.sidecar.forwarding.jaeger import encode_post_spans_request
from benchmarks.load import SPANS_PER_REQUEST, LoadGenerator
from benchmarks.report import format_duration, format_megabytes, print_table
from benchmarks.senders import (
    create_grpc_connector,
    get_directory_size,
    measure_ingest_rate,
    read_memory_bytes,
    send_all,
)
from tests.support.jaeger import Jaeger
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess

PASSES = 3
WARM_UP_REQUESTS, REQUESTS = 20, 400
SPANS = REQUESTS * SPANS_PER_REQUEST

_POST_SPANS = "/jaeger.api_v2.CollectorService/PostSpans"


def run_benchmark(directory: Path) -> None:
    load = LoadGenerator(1)
    warm_up, requests = list(load.generate_requests(WARM_UP_REQUESTS)), list(load.generate_requests(REQUESTS))
    translated = [list(map(convert_for_jaeger, part)) for part in (warm_up, requests)]
    adktrace_results, jaeger_rates = [], []
    for number in range(PASSES):
        adktrace_results.append(_measure_sidecar(directory / f"sidecar-{number}", warm_up, requests))
        jaeger_rates.append(measure_jaeger(directory / f"jaeger-{number}", *translated))
    rate, size, ready, idle = map(median, zip(*adktrace_results, strict=True))
    rows = [
        ["Jaeger on Badger, spans a second", f"{median(jaeger_rates):,.0f}"],
        ["adktrace, spans a second", f"{rate:,.0f} ({rate / median(jaeger_rates):.1f}x)"],
        ["a span on the wire", f"{sum(map(len, requests)) / SPANS:.0f} bytes"],
        ["a span on disk, with indexes", f"{size:.0f} bytes"],
        ["sidecar ready after", format_duration(ready)],
        ["memory when idle", format_megabytes(idle)],
    ]
    print_table("Ingest", ["measure", "result"], rows)


def _measure_sidecar(directory: Path, warm_up: list[bytes], requests: list[bytes]) -> tuple[float, ...]:
    started = time.perf_counter()
    with SidecarProcess(directory) as sidecar:
        ready = time.perf_counter() - started
        time.sleep(2)
        idle = read_memory_bytes(sidecar)
        send_all(create_grpc_connector(sidecar.endpoint), warm_up)
        rate = measure_ingest_rate(sidecar, create_grpc_connector(sidecar.endpoint), requests, SPANS)
    return rate, get_directory_size(sidecar.data) / ((WARM_UP_REQUESTS + REQUESTS) * SPANS_PER_REQUEST), ready, idle


def measure_jaeger(directory: Path, warm_up: list[bytes], requests: list[bytes]) -> float:
    """Return spans per second. Jaeger acknowledges before it stores, so wait for its saved-spans counter."""
    with Jaeger(directory, on_disk=True, flags=[f"--collector.queue-size={2 * SPANS}"]) as jaeger:
        connect, sent = create_grpc_connector(jaeger.forward_url.removeprefix("jaeger://"), _POST_SPANS), 0
        for part in (warm_up, requests):
            sent += len(part) * SPANS_PER_REQUEST
            started = time.perf_counter()
            send_all(connect, part)
            wait_until(lambda sent=sent: jaeger.read_counter("jaeger_spans_saved_by_svc_total") >= sent, 600, 0.2)
        return SPANS / (time.perf_counter() - started)


def convert_for_jaeger(request: bytes) -> bytes:
    spans = [StoredSpan(0, 0, source, raw) for source, raw_spans in split_request(request) for raw in raw_spans]
    return encode_post_spans_request(spans)
