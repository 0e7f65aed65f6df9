"""Clients that send requests to a sidecar, and a reader of its memory usage."""

import json
import socket
from base64 import b64decode
from contextlib import contextmanager
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from tests.support.programs import skip_missing_dependency

MIB = 1 << 20
PROTOBUF = {"content-type": "application/x-protobuf"}
JSON = {"content-type": "application/json"}
ZSTD = {"content-encoding": "zstd"}
GZIP = {"content-encoding": "gzip"}
EXPORT_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
SPANS_METRIC = "adktrace_sidecar_spans_total"


def export_grpc(sidecar, request, credentials=None, **options):
    """Send serialized spans over gRPC, with no retry."""
    address = sidecar.endpoint
    with grpc.secure_channel(address, credentials) if credentials else grpc.insecure_channel(address) as channel:
        call = channel.unary_unary(EXPORT_METHOD)
        return ExportTraceServiceResponse.FromString(call(request, timeout=120, **options))


def capture_grpc_error(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error
    raise AssertionError("Expected the call to raise grpc.RpcError.")


def post_request(sidecar, body, headers=PROTOBUF, path="/v1/traces"):
    return sidecar.http.post(path, content=body, headers=headers)


def to_document(message, **options):
    """Convert `message` to OTLP/JSON, which is protobuf's JSON mapping with hexadecimal ids."""

    def convert_ids_to_hex(fields):
        return {key: b64decode(value).hex() if key.endswith(("Id", "_id")) else value for key, value in fields.items()}

    return json.loads(json.dumps(MessageToDict(message, **options)), object_hook=convert_ids_to_hex)


def to_json(request):
    return json.dumps(to_document(ExportTraceServiceRequest.FromString(request), use_integers_for_enums=True)).encode()


def create_sdk_span(**attributes):
    """Create an ended OpenTelemetry SDK span with `attributes`."""
    provider = TracerProvider(resource=Resource({"service.name": "shop"}), shutdown_on_exit=False)
    span = provider.get_tracer("shop").start_span("checkout", attributes=attributes)
    span.end()
    return span


@contextmanager
def start_upload(sidecar, length, body_prefix=b""):
    """Yield the socket of a POST request that has declared `length` bytes and sent only `body_prefix`."""
    request_head = "POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-protobuf\r\n"
    with socket.create_connection(("127.0.0.1", sidecar.http_port), timeout=60) as connection:
        connection.sendall(f"{request_head}Content-Length: {length}\r\n\r\n".encode() + body_prefix)
        yield connection


def read_peak_memory(sidecar):
    """Return the peak resident set size of `sidecar`, in bytes."""
    status = Path(f"/proc/{sidecar.process.pid}/status")
    if not status.exists():
        skip_missing_dependency("Linux's /proc")
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
