"""Unary gRPC calls on a blocking socket.

grpcio is not used here. Its native threads and locks are not fork-safe, so a child of a process that has used it can
deadlock while it holds the GIL, and that process may be the application itself.
"""

import codecs
import gzip
import socket
import struct
import zlib
from base64 import b64decode
from collections import deque
from contextlib import ExitStack, suppress
from math import ceil
from time import monotonic
from urllib.parse import unquote

from google.protobuf.message import DecodeError
from google.rpc.code_pb2 import Code
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from h2.errors import ErrorCodes
from h2.exceptions import H2Error

from adktrace.otlp.export_errors import classify_grpc_error, classify_http_error
from adktrace.otlp.grpc_proxy import open_socket
from adktrace.otlp.http2 import Http2Connection, Http2Response
from adktrace.otlp.tls import create_ssl_context
from adktrace.otlp.transport import MAX_RESPONSE_BYTES, USER_AGENT, Endpoint

_MESSAGE_PREFIX = struct.Struct(">?I")
"""The compression flag and the length of a gRPC message."""
_MAX_TIMEOUT_MILLISECONDS = 99_999_999
_GZIP_WINDOW_BITS = 31
_STATUS_NAMES = {str(number): name for name, number in Code.items()}
_RESET_STATUS_NAMES: dict[int, str] = {
    ErrorCodes.REFUSED_STREAM: "UNAVAILABLE",
    ErrorCodes.CANCEL: "CANCELLED",
    ErrorCodes.ENHANCE_YOUR_CALM: "RESOURCE_EXHAUSTED",
    ErrorCodes.INADEQUATE_SECURITY: "PERMISSION_DENIED",
}


class GrpcTransport:
    """Calls the method `endpoint.path`, and reuses the connection between calls."""

    def __init__(self, endpoint: Endpoint) -> None:
        # The first connection would otherwise import this codec, outside the caller's fork lock.
        codecs.lookup("idna")
        self._endpoint = endpoint
        self._ssl_context = create_ssl_context(endpoint.tls) if endpoint.tls else None
        if self._ssl_context:
            self._ssl_context.set_alpn_protocols(["h2"])
        # A deque's operations are atomic. A lock could be inherited by a forked child in the locked state.
        self._idle_connections: deque[Http2Connection] = deque()
        self._is_closed = False

    def send(self, request: bytes, timeout_seconds: float) -> bytes:
        """Return the serialized response to `request`, or raise ExportError."""
        deadline = monotonic() + timeout_seconds
        message = gzip.compress(request, 1) if self._endpoint.use_gzip else request
        body = _MESSAGE_PREFIX.pack(self._endpoint.use_gzip, len(message)) + message
        timeout_header = ("grpc-timeout", f"{min(ceil(timeout_seconds * 1000), _MAX_TIMEOUT_MILLISECONDS)}m")
        try:
            with ExitStack() as cleanup:
                connection = self._take_idle_connection() or self._open_connection(timeout_seconds)
                cleanup.callback(connection.close)
                response = connection.send_request([*_build_headers(self._endpoint), timeout_header], body, deadline)
                cleanup.pop_all()
        except TimeoutError:
            raise classify_grpc_error("DEADLINE_EXCEEDED", f"No response within {timeout_seconds:g} s") from None
        except (OSError, H2Error) as error:
            raise classify_grpc_error("UNAVAILABLE", str(error) or type(error).__name__) from None
        self._idle_connections.append(connection)
        if self._is_closed:
            self.close()
        return _parse_response(response)

    def close(self) -> None:
        """Close the idle connection. A call in progress closes its connection when it ends."""
        self._is_closed = True
        with suppress(IndexError):
            while True:
                self._idle_connections.pop().close()

    def _take_idle_connection(self) -> Http2Connection | None:
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            return None
        with suppress(OSError, H2Error):
            if connection.is_reusable():
                return connection
        connection.close()
        return None

    def _open_connection(self, timeout_seconds: float) -> Http2Connection:
        with ExitStack() as cleanup:
            connected_socket = cleanup.enter_context(open_socket(self._endpoint, timeout_seconds))
            connected_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._ssl_context:
                connected_socket = self._ssl_context.wrap_socket(connected_socket, server_hostname=self._endpoint.host)
            cleanup.pop_all()
        return Http2Connection(connected_socket)


def _build_headers(endpoint: Endpoint) -> list[tuple[str, str]]:
    metadata = {"user-agent": USER_AGENT, **endpoint.read_headers()}
    return [
        (":method", "POST"),
        (":scheme", "https" if endpoint.tls else "http"),
        (":path", endpoint.path),
        (":authority", metadata.pop("host", endpoint.address)),
        *(
            metadata
            | {
                "content-type": "application/grpc",
                "te": "trailers",
                "grpc-encoding": "gzip" if endpoint.use_gzip else "identity",
                "grpc-accept-encoding": "identity,gzip",
            }
        ).items(),
    ]


def _parse_response(response: Http2Response) -> bytes:
    headers = response.headers
    if "grpc-status" in headers:
        status_name = _STATUS_NAMES.get(headers["grpc-status"], "UNKNOWN")
        if status_name == "OK":
            return _decode_message(response.body)
        raise classify_grpc_error(status_name, unquote(headers.get("grpc-message", "")), _parse_retry_delay(headers))
    http_status = headers.get(":status", "")
    if response.reset_code is not None and http_status in ("", "200"):
        status_name = _RESET_STATUS_NAMES.get(response.reset_code, "INTERNAL")
        raise classify_grpc_error(status_name, f"The server reset the stream with code {response.reset_code}")
    raise classify_http_error(
        int(http_status) if http_status.isdecimal() else 0,
        headers.get("retry-after", ""),
        "without a gRPC status",
        is_otlp_response=False,
    )


def _decode_message(body: bytes) -> bytes:
    """Return the message in `body`, or b"" if it is malformed: the status has already acknowledged the request."""
    try:
        is_compressed, length = _MESSAGE_PREFIX.unpack_from(body)
        message = body[_MESSAGE_PREFIX.size :][:length]
        if is_compressed:
            return zlib.decompressobj(_GZIP_WINDOW_BITS).decompress(message, MAX_RESPONSE_BYTES)
    except struct.error, zlib.error:
        return b""
    return message


def _parse_retry_delay(trailers: dict[str, str]) -> float | None:
    retry_info = RetryInfo()
    # OTLP puts the delay in the status details, and some servers use a separate trailer. Base64 padding is optional.
    with suppress(DecodeError, ValueError):
        if encoded_status := trailers.get("grpc-status-details-bin"):
            for detail in Status.FromString(b64decode(encoded_status + "==")).details:
                detail.Unpack(retry_info)
        if encoded_retry_info := trailers.get("google.rpc.retryinfo-bin"):
            retry_info.ParseFromString(b64decode(encoded_retry_info + "=="))
    if not retry_info.HasField("retry_delay"):
        return None
    return float(retry_info.retry_delay.seconds + retry_info.retry_delay.nanos / 1e9)
