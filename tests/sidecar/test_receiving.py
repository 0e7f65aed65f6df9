import gzip
import json
import zlib

import grpc
import pytest
from google.rpc.status_pb2 import Status
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace.export import SpanExportResult

from tests.sidecar.clients import (
    GZIP,
    JSON,
    PROTOBUF,
    SPANS_METRIC,
    capture_grpc_error,
    create_sdk_span,
    export_grpc,
    post_request,
    start_upload,
    to_json,
)
from tests.support.spans import TurnSpans, build_request, decode_spans


def split_into_chunks(body):
    return (body[start : start + 100] for start in range(0, len(body), 100))


def compress_as_two_members(body):
    return gzip.compress(body[:50]) + gzip.compress(body[50:])


SENDERS = {
    "grpc": export_grpc,
    "grpc gzip": lambda sidecar, request: export_grpc(sidecar, request, compression=grpc.Compression.Gzip),
    "grpc deflate": lambda sidecar, request: export_grpc(sidecar, request, compression=grpc.Compression.Deflate),
    "protobuf": post_request,
    "protobuf gzip": lambda sidecar, request: post_request(sidecar, gzip.compress(request), PROTOBUF | GZIP),
    "protobuf gzip members": lambda sidecar, request: post_request(
        sidecar, compress_as_two_members(request), PROTOBUF | GZIP
    ),
    "protobuf deflate": lambda sidecar, request: post_request(
        sidecar, zlib.compress(request), PROTOBUF | {"content-encoding": "Deflate"}
    ),
    "trailing slash": lambda sidecar, request: post_request(sidecar, request, path="/v1/traces/"),
    "json": lambda sidecar, request: post_request(
        sidecar, to_json(request), {"content-type": "Application/JSON; charset=utf-8"}
    ),
    "json chunked": lambda sidecar, request: post_request(sidecar, split_into_chunks(to_json(request)), JSON),
    "json gzip chunked": lambda sidecar, request: post_request(
        sidecar, split_into_chunks(gzip.compress(to_json(request))), JSON | GZIP
    ),
}


@pytest.mark.parametrize("transport", SENDERS)
def test_all_transports_and_encodings_store_identical_spans_once(sidecar, rng, transport):
    turn = TurnSpans(rng).add_typical_steps()
    request = build_request(turn.spans, service=transport)
    for _ in range(2):
        SENDERS[transport](sidecar, request)
        stored = decode_spans(sidecar.http.get(f"/api/turns/{turn.turn_id}/export?format=protobuf").content)
        assert sorted(stored, key=str) == sorted(turn.spans, key=str)
        assert sidecar.read_metric("adktrace_model_tokens_total", service=transport) == 330


@pytest.mark.parametrize(
    "exporter",
    [
        lambda sidecar: GrpcExporter(sidecar.endpoint, insecure=True, timeout=60),
        lambda sidecar: GrpcExporter(sidecar.endpoint, insecure=True, timeout=60, compression=grpc.Compression.Gzip),
        lambda sidecar: HttpExporter(f"{sidecar.url}/v1/traces", timeout=60),
        lambda sidecar: HttpExporter(f"{sidecar.url}/v1/traces", timeout=60, compression=Compression.Gzip),
    ],
)
def test_sdk_exporter_delivers_span(sidecar, exporter):
    before = sidecar.read_metric(SPANS_METRIC, result="accepted")
    assert exporter(sidecar).export([create_sdk_span(note="x" * 5000)]) is SpanExportResult.SUCCESS
    assert sidecar.read_metric(SPANS_METRIC, result="accepted") == before + 1


def test_spans_with_invalid_ids_are_rejected_as_partial_success(sidecar, rng):
    turn = TurnSpans(rng).add_typical_steps()
    turn.add_tool_call().span_id = bytes(8)
    turn.add_tool_call().trace_id = b"short"
    request, before = build_request(turn.spans), sidecar.read_metric(SPANS_METRIC, result="rejected")
    for response in (
        export_grpc(sidecar, request),
        ExportTraceServiceResponse.FromString(sidecar.send(request).content),
    ):
        assert response.partial_success.rejected_spans == 2
        assert "trace id of 16 bytes" in response.partial_success.error_message
    assert post_request(sidecar, to_json(request), JSON).json()["partialSuccess"]["rejectedSpans"] == "2"
    assert len(sidecar.get(f"/api/turns/{turn.turn_id}")["spans"]) == 8
    assert sidecar.read_metric(SPANS_METRIC, result="rejected") == before + 6


@pytest.mark.parametrize("path", ["/v1/traces", "/v1/logs"])
def test_empty_request_succeeds_with_response_in_request_encoding(sidecar, path):
    for headers, body in ((PROTOBUF, b""), (JSON, b"{}")):
        response = post_request(sidecar, body, headers, path)
        assert (response.status_code, response.content) == (200, body)
        assert response.headers["content-type"] == headers["content-type"]


def test_log_records_other_than_live_reports_are_rejected(sidecar):
    request = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [{}, {"event_name": "x"}]}]}])
    response = ExportLogsServiceResponse.FromString(sidecar.send(request.SerializeToString(), "/v1/logs").content)
    assert response.partial_success.rejected_log_records == 2


@pytest.mark.parametrize(
    ("path", "headers", "body", "status", "expected_message"),
    [
        ("/v1/traces", PROTOBUF, b"\xff\xff", 400, "not an OTLP trace request"),
        ("/v1/logs", PROTOBUF, b"\xff\xff", 400, "not an OTLP logs request"),
        ("/v1/traces", PROTOBUF | GZIP, b"plain", 400, "not valid gzip"),
        ("/v1/traces", PROTOBUF | GZIP, gzip.compress(b"x" * 100, mtime=0)[:-4], 400, "is truncated"),
        ("/v1/traces", JSON, b'{"resourceSpans": [', 400, "not JSON"),
        ("/v1/traces", JSON, b'{"resourceSpans": {}}', 400, "resourceSpans must be a JSON list"),
        ("/v1/traces", {"content-type": "text/plain"}, b"{}", 415, "Content-Type must be"),
        ("/v1/traces", PROTOBUF | {"content-encoding": "br"}, b"", 415, "Content-Encoding must be"),
        ("/v1/metrics", PROTOBUF, b"", 404, "must be /v1/traces or /v1/logs"),
    ],
)
def test_error_response_is_status_message_that_names_cause(sidecar, path, headers, body, status, expected_message):
    response = post_request(sidecar, body, headers, path)
    is_protobuf = headers["content-type"] == PROTOBUF["content-type"]
    assert response.status_code == status
    assert expected_message in (
        Status.FromString(response.content).message if is_protobuf else response.json()["message"]
    )


def test_get_on_export_path_returns_405(sidecar):
    response = sidecar.http.get("/v1/traces")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_malformed_grpc_message_returns_invalid_argument(sidecar):
    assert capture_grpc_error(export_grpc, sidecar, b"\xff\xff").code() is grpc.StatusCode.INVALID_ARGUMENT


def test_interrupted_upload_stores_nothing(sidecar, rng):
    turn = TurnSpans(rng).add_typical_steps()
    request = build_request(turn.spans)
    with start_upload(sidecar, len(request) + 1, request):
        pass
    sidecar.send(b"")
    assert sidecar.http.get(f"/api/turns/{turn.turn_id}").status_code == 404
    assert "Traceback" not in sidecar.log


def test_invalid_numbers_do_not_corrupt_metrics(sidecar, rng):
    turn = TurnSpans(rng)
    turn.add_model_call(100, 10)
    turn.add_model_call(-5, float("nan"), start=9, end=3)
    turn.add_model_call(2**62, float("inf"), model='a\0\n"b')
    turn.add_root()
    assert post_request(sidecar, to_json(build_request(turn.spans, service="odd")), JSON).json() == {}
    metrics = sidecar.scrape_metrics()
    assert metrics.sum_samples("adktrace_model_calls_total", service="odd") == 3
    assert metrics.sum_samples("adktrace_model_tokens_total", service="odd") == 110
    assert metrics.sum_samples("adktrace_model_unpriced_calls_total", service="odd") == 2
    assert metrics.sum_samples("adktrace_model_duration_seconds_sum", service="odd") == pytest.approx(0.002)
    response = sidecar.http.get(f"/api/turns/{turn.turn_id}")
    assert len(json.loads(response.text, parse_constant=pytest.fail)["spans"]) == 4


def test_grpc_health_service_reports_status_by_service_name(sidecar):
    with grpc.insecure_channel(sidecar.endpoint) as channel:
        health = HealthStub(channel)
        for service in ("", "opentelemetry.proto.collector.trace.v1.TraceService"):
            assert health.Check(HealthCheckRequest(service=service)).status == HealthCheckResponse.SERVING
        assert capture_grpc_error(health.Check, HealthCheckRequest(service="other")).code() is grpc.StatusCode.NOT_FOUND
        assert next(health.Watch(HealthCheckRequest(service="other"))).status == HealthCheckResponse.SERVICE_UNKNOWN


def test_openmetrics_response_includes_exemplars(sidecar, rng):
    turn = TurnSpans(rng).add_typical_steps()
    sidecar.send(build_request(turn.spans))
    response = sidecar.http.get("/metrics", headers={"accept": "application/openmetrics-text; version=1.0.0"})
    assert f'# {{trace_id="{turn.trace_id.hex()}"}}' in response.text
    assert response.text.endswith("# EOF\n")
    assert response.headers["content-encoding"] == "gzip"
