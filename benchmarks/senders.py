"""Sends prepared requests from several threads, each on its own connection."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import grpc
import httpx

from tests.support.sidecar import SidecarProcess

SENDERS = 4
OTLP_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"

Send = Callable[[bytes], object]
Connect = Callable[[], AbstractContextManager[Send]]


def create_grpc_connector(address: str, method: str = OTLP_EXPORT) -> Connect:
    @contextmanager
    def connect() -> Iterator[Send]:
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            yield partial(channel.unary_unary(method), timeout=60)

    return connect


def create_http_connector(url: str, headers: dict[str, str]) -> Connect:
    @contextmanager
    def connect() -> Iterator[Send]:
        with httpx.Client(headers=headers, timeout=60, trust_env=False) as client:
            yield lambda body: client.post(f"{url}/v1/traces", content=body).raise_for_status()

    return connect


def send_all(connect: Connect, requests: Iterable[bytes], senders: int = SENDERS) -> float:
    """Send `requests` from `senders` threads, and return the elapsed seconds."""
    request_iterator = iter(list(requests))

    def send_requests(_: int) -> None:
        with connect() as send:
            for request in request_iterator:
                send(request)

    started = time.perf_counter()
    with ThreadPoolExecutor(senders) as pool:
        list(pool.map(send_requests, range(senders)))
    return time.perf_counter() - started


def get_accepted_span_count(sidecar: SidecarProcess) -> int:
    return round(sidecar.read_metric("adktrace_sidecar_spans_total", result="accepted"))


def measure_ingest_rate(
    sidecar: SidecarProcess, connect: Connect, requests: Iterable[bytes], spans: int, senders: int = SENDERS
) -> float:
    before = get_accepted_span_count(sidecar)
    seconds = send_all(connect, requests, senders)
    if (stored := get_accepted_span_count(sidecar) - before) != spans:
        raise RuntimeError(f"The sidecar stored {stored} of {spans} spans.")
    return spans / seconds


def read_memory_bytes(sidecar: SidecarProcess, field: str = "VmRSS") -> int:
    """Return the resident bytes, or their peak if `field` is "VmHWM". Linux only."""
    status = Path(f"/proc/{sidecar.process.pid}/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def get_directory_size(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
