"""The client side of an export: creates the transport for an endpoint, and parses its responses."""

from collections.abc import Callable

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from adktrace.otlp.transport import Endpoint, Transport


def import_transport_class(endpoint: Endpoint) -> Callable[[Endpoint], Transport]:
    """Import and return the transport class for `endpoint.protocol`."""
    # Function-level imports load only the protocol in use, on the calling thread and under the locks that it holds.
    if endpoint.protocol == "grpc":
        from adktrace.otlp.grpc_transport import GrpcTransport

        return GrpcTransport
    from adktrace.otlp.http_transport import HttpTransport

    return HttpTransport


def create_transport(endpoint: Endpoint) -> Transport:
    """Return a transport for `endpoint`. It connects on first use, and imports no module after this call.

    Raises:
        ValueError: A certificate or key file in `endpoint.tls` cannot be loaded.
    """
    return import_transport_class(endpoint)(endpoint)


def parse_partial_success(response: bytes, span_count: int) -> tuple[int, str]:
    """Return how many of the request's `span_count` spans the receiver rejected, and its error message."""
    try:
        partial_success = ExportTraceServiceResponse.FromString(response).partial_success
    except DecodeError:
        return 0, ""
    return min(max(partial_success.rejected_spans, 0), span_count), partial_success.error_message
