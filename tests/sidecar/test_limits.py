import gzip
import threading
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from tests.sidecar.clients import (
    EXPORT_METHOD,
    GZIP,
    JSON,
    MIB,
    PROTOBUF,
    SPANS_METRIC,
    ZSTD,
    capture_grpc_error,
    create_sdk_span,
    export_grpc,
    post_request,
    read_peak_memory,
    start_upload,
    to_json,
)
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans, build_request


def build_padded_request(size):
    """Build a valid request of `size` bytes that consists of one unknown field."""
    return b"\x7a" + bytes((size - 5) >> shift & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21)) + bytes(size - 5)


@contextmanager
def exhaust_memory_limit(sidecar):
    """Use up the capacity for large requests with two incomplete uploads, and yield a 503 response."""
    with ExitStack() as uploads:

        def probe_for_rejection():
            # The probe may arrive before an upload's last bytes and get it rejected, so each attempt restarts them.
            uploads.close()
            for _ in range(2):
                uploads.enter_context(start_upload(sidecar, 40 * MIB, bytes(39 * MIB)))
            for _ in range(10):
                sidecar.get("/healthz")
            return (response := post_request(sidecar, build_padded_request(4 * MIB))).status_code == 503 and response

        yield wait_until(probe_for_rejection)


def test_size_limit_is_exact(sidecar):
    at_limit, oversized = build_padded_request(64 * MIB), build_padded_request(64 * MIB + 1)
    assert post_request(sidecar, at_limit).status_code == 200
    assert post_request(sidecar, gzip.compress(at_limit, 1), PROTOBUF | GZIP).status_code == 200
    frames = zstd.compress(at_limit[:MIB]) + zstd.compress(at_limit[MIB:])
    assert post_request(sidecar, frames, PROTOBUF | ZSTD).status_code == 200
    assert post_request(sidecar, frames[:-1], PROTOBUF | ZSTD).status_code == 400
    assert not export_grpc(sidecar, at_limit).HasField("partial_success")
    for response in (
        post_request(sidecar, iter([oversized])),
        post_request(sidecar, gzip.compress(oversized, 1), PROTOBUF | GZIP),
        post_request(sidecar, zstd.compress(oversized), PROTOBUF | ZSTD),
    ):
        assert response.status_code == 413
        assert "64 MiB after decompression" in Status.FromString(response.content).message
    assert capture_grpc_error(export_grpc, sidecar, oversized).code() is grpc.StatusCode.RESOURCE_EXHAUSTED


def test_logs_have_lower_size_limit(sidecar):
    assert [
        post_request(sidecar, build_padded_request(8 * MIB + excess), path="/v1/logs").status_code for excess in (0, 1)
    ] == [200, 413]


def test_oversized_content_length_is_rejected_before_body_is_sent(sidecar):
    with start_upload(sidecar, 64 * MIB + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_decompression_bombs_and_rejected_requests_use_bounded_memory(tmp_path):
    bomb, malformed_body = gzip.compress(bytes(16 * MIB)) * 256, b"\xff" * 20 * MIB
    with SidecarProcess(tmp_path) as sidecar, ThreadPoolExecutor(4) as pool:
        idle_bytes = read_peak_memory(sidecar)
        responses = pool.map(lambda headers: post_request(sidecar, bomb, headers | GZIP), [PROTOBUF, JSON] * 2)
        assert [response.status_code for response in responses] == [413] * 4
        assert post_request(sidecar, zstd.compress(bytes(256 * MIB)) * 16, PROTOBUF | ZSTD).status_code == 413
        error = capture_grpc_error(export_grpc, sidecar, bytes(300 * MIB), compression=grpc.Compression.Gzip)
        assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        # Clients would retry a response that has a retry delay.
        assert "google.rpc.retryinfo-bin" not in dict(error.trailing_metadata())
        for _ in range(12):
            assert post_request(sidecar, malformed_body).status_code == 400
            assert capture_grpc_error(export_grpc, sidecar, malformed_body).code() is grpc.StatusCode.INVALID_ARGUMENT
        assert read_peak_memory(sidecar) - idle_bytes < 200 * MIB


@pytest.mark.parametrize("wrap_value", [lambda value: [value], lambda value: {"key": value}])
def test_nesting_limit_is_equal_in_all_encodings(sidecar, rng, wrap_value):
    value = "deep"
    for _ in range(30):
        value = wrap_value(value)
    allowed = build_request([TurnSpans(rng).add_tool_call(attributes={"nested": value})])
    too_deep = build_request([TurnSpans(rng).add_tool_call(attributes={"nested": [value]})])
    assert (
        post_request(sidecar, allowed).status_code == post_request(sidecar, to_json(allowed), JSON).status_code == 200
    )
    for response in (
        post_request(sidecar, too_deep),
        post_request(sidecar, to_json(too_deep), JSON),
        post_request(sidecar, b"[" * 10**6, JSON),
    ):
        assert response.status_code == 400
        assert b"30 levels" in response.content


def test_overloaded_sidecar_returns_retry_delay_and_accepts_small_requests(sidecar, rng):
    with exhaust_memory_limit(sidecar) as response:
        assert response.headers["retry-after"] == "1"
        error = capture_grpc_error(export_grpc, sidecar, build_padded_request(4 * MIB))
        assert error.code() is grpc.StatusCode.UNAVAILABLE
        trailers, status_retry_info = dict(error.trailing_metadata()), RetryInfo()
        Status.FromString(trailers["grpc-status-details-bin"]).details[0].Unpack(status_retry_info)
        assert RetryInfo.FromString(trailers["google.rpc.retryinfo-bin"]) == status_retry_info
        assert status_retry_info.retry_delay.seconds == 1
        assert sidecar.send(build_request(TurnSpans(rng).add_typical_steps().spans)).status_code == 200
        assert sidecar.get("/healthz") == {"status": "ok"}
    wait_until(lambda: post_request(sidecar, build_padded_request(4 * MIB)).status_code == 200)


@pytest.mark.parametrize(
    "exporter",
    [
        lambda sidecar: GrpcExporter(sidecar.endpoint, insecure=True, timeout=120),
        lambda sidecar: HttpExporter(f"{sidecar.url}/v1/traces", timeout=120),
    ],
)
def test_sdk_exporter_honors_retry_delay_and_delivers(sidecar, caplog, exporter):
    before = sidecar.read_metric(SPANS_METRIC, result="accepted")
    with ThreadPoolExecutor(1) as pool:
        with exhaust_memory_limit(sidecar):
            export_future = pool.submit(exporter(sidecar).export, [create_sdk_span(filler="x " * 2 * MIB)])
            wait_until(lambda: "retrying in" in caplog.text)
        assert export_future.result() is SpanExportResult.SUCCESS
    assert "retrying in 1.00s" in caplog.text
    assert sidecar.read_metric(SPANS_METRIC, result="accepted") == before + 1


def test_stalled_grpc_clients_do_not_block_others(sidecar):
    release_event = threading.Event()
    with grpc.insecure_channel(sidecar.endpoint) as channel:
        stalled = [channel.stream_unary(EXPORT_METHOD).future(iter(release_event.wait, True)) for _ in range(3)]
        try:
            assert channel.unary_unary(EXPORT_METHOD)(b"", timeout=50) == b""
            assert not any(call.done() for call in stalled)
        finally:
            release_event.set()
        assert {call.code() for call in stalled} == {grpc.StatusCode.INVALID_ARGUMENT}
