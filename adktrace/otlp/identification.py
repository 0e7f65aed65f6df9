"""The exchanges in which a sidecar or a server identifies itself to a sender.

The messages have only a field that OTLP does not define. Any other receiver therefore reads the request as an export
without spans, and a collector forwards neither. A sidecar authenticates the request like every export.
"""

from collections.abc import Callable
from dataclasses import replace

from adktrace.otlp.export_errors import ExportError
from adktrace.otlp.transport import HTTP_TRACES_PATH, Endpoint

# Field 2047, length-delimited.
IDENTIFY_REQUEST = b"\xfa\x7f\x11adktrace.identify"
IDENTIFY_RESPONSE = b"\xfa\x7f\x10adktrace.sidecar"
"""A server responds with this too, because an application can treat it as a sidecar."""
IDENTIFY_SERVER_REQUEST = b"\xfa\x7f\x18adktrace.identify_server"
IDENTIFY_SERVER_RESPONSE = b"\xfa\x7f\x0fadktrace.server"
FORWARDED_HEADER = "adktrace-forwarded"
"""A header of every OTLP request that a sidecar forwards."""

_ACCESS_ERROR_MARKERS = ("ADKTRACE_", "--allow-host")
_GRPC_HEALTH_PATH = "/grpc.health.v1.Health/Check"
_GRPC_HEALTH_REQUEST = b"\x0a\x08adktrace"
_RELEASE_0_1_ERRORS = (
    "NOT_FOUND: There is no such service.",
    "HTTP 404 The sidecar takes /v1/traces and /v1/logs only.",
)


def identify_sidecar(traces_endpoint: Endpoint, send_request: Callable[[Endpoint, bytes], bytes]) -> bool:
    """Return whether the receiver at `traces_endpoint` is a sidecar. No span or log record is sent.

    Raises:
        ExportError: The receiver is unavailable, so its identity is unknown.
    """
    endpoint = replace(traces_endpoint, use_gzip=False)
    try:
        if send_request(endpoint, IDENTIFY_REQUEST) == IDENTIFY_RESPONSE:
            return True
    except ExportError as error:
        if error.failure == "transient":
            raise
        return error.failure == "unauthorized" and any(marker in str(error) for marker in _ACCESS_ERROR_MARKERS)
    return _identify_release_0_1(endpoint, send_request)


def _identify_release_0_1(endpoint: Endpoint, send_request: Callable[[Endpoint, bytes], bytes]) -> bool:
    """Recognize a sidecar of release 0.1 by its error for an unknown service or path."""
    if endpoint.protocol == "grpc":
        path, request = _GRPC_HEALTH_PATH, _GRPC_HEALTH_REQUEST
    elif HTTP_TRACES_PATH in endpoint.path:
        path, request = endpoint.path.replace(HTTP_TRACES_PATH, "/v1/identify"), IDENTIFY_REQUEST
    else:
        return False
    try:
        send_request(replace(endpoint, path=path), request)
    except ExportError as error:
        if error.failure == "transient":
            # Some receivers close the connection for an unknown path. This raises only if the receiver is unavailable.
            send_request(endpoint, IDENTIFY_REQUEST)
        return str(error) in _RELEASE_0_1_ERRORS
    return False
