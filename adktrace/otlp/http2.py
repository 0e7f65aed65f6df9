"""A blocking HTTP/2 client connection that runs one request at a time, on the `h2` state machine."""

import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import hpack
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import DataReceived, Event, ResponseReceived, StreamEnded, StreamReset, TrailersReceived

from adktrace.otlp.transport import MAX_RESPONSE_BYTES

_FRAME_HEADER_BYTES = 9
_GOAWAY_FRAME_TYPE = 7
_STREAM_ID_MASK = 2**31 - 1
_RECEIVE_BYTES = 2**16


@dataclass(slots=True)
class Http2Response:
    """The response to one request.

    Attributes:
        headers: The headers and the trailers.
        body: The first `MAX_RESPONSE_BYTES` of the body.
        reset_code: The error code of the RST_STREAM frame, if the server reset the stream before it had ended.
        is_complete: Whether the stream has ended or was reset.
    """

    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    reset_code: int | None = None
    is_complete: bool = False


class _LiteralEncoder(hpack.Encoder):
    """Encodes every header as a never-indexed literal (RFC 7541, section 6.2.3).

    The base class logs each header block at DEBUG level, which would write credentials to the application's log.
    """

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        # The first byte sets the dynamic table size to 0, which satisfies any limit that the server announces.
        return b"\x20" + b"".join(b"\x10" + _encode_string(name) + _encode_string(value) for name, value in headers)


def _encode_string(value: bytes) -> bytes:
    return bytes(hpack.hpack.encode_integer(len(value), 7)) + value


class Http2Connection:
    """A client connection on `connected_socket`, which it owns. It is not thread-safe."""

    def __init__(self, connected_socket: socket.socket) -> None:
        self._socket = connected_socket
        self._receive_buffer = bytearray()
        self._stream_id = 0
        self._last_accepted_stream_id = _STREAM_ID_MASK
        self._is_reusable = True
        self._protocol = H2Connection(H2Configuration(client_side=True))
        self._protocol.encoder = _LiteralEncoder()
        self._protocol.initiate_connection()

    def is_reusable(self) -> bool:
        """Process the frames that arrived while idle, and return whether the server still accepts requests."""
        self._socket.setblocking(False)
        with suppress(BlockingIOError, ssl.SSLWantReadError):
            while self._is_reusable:
                self._receive_frame(None)
        return self._is_reusable

    def send_request(self, headers: Iterable[tuple[str, str]], body: bytes, deadline: float) -> Http2Response:
        """Send a request with a non-empty `body`, and wait for its response until `monotonic()` reaches `deadline`.

        Raises:
            OSError: The connection failed or the deadline passed.
            h2.exceptions.H2Error: The server violated the protocol.
        """
        self._stream_id = self._protocol.get_next_available_stream_id()
        self._protocol.send_headers(self._stream_id, list(headers))
        remaining_body = memoryview(body)
        response = Http2Response()
        while not response.is_complete:
            remaining_body = self._queue_body(remaining_body)
            if outgoing := self._protocol.data_to_send():
                self._set_timeout(deadline)
                self._socket.sendall(outgoing)
            for event in self._receive_frame(deadline):
                self._apply_event(event, response)
            if self._stream_id > self._last_accepted_stream_id:
                raise ConnectionError("The server sent GOAWAY before it accepted the request")
        if remaining_body:
            # The server responded early, so the stream is still half open.
            self._is_reusable = False
        return response

    def close(self) -> None:
        """Close the socket without writing to it, because a parent process may share it."""
        self._socket.close()

    def _queue_body(self, body: memoryview) -> memoryview:
        """Queue as much of `body` as flow control allows, and return the remainder."""
        while body and (window_bytes := self._protocol.local_flow_control_window(self._stream_id)) > 0:
            size = min(len(body), window_bytes, self._protocol.max_outbound_frame_size)
            self._protocol.send_data(self._stream_id, bytes(body[:size]), end_stream=size == len(body))
            body = body[size:]
        return body

    def _receive_frame(self, deadline: float | None) -> list[Event]:
        self._fill_buffer(_FRAME_HEADER_BYTES, deadline)
        payload_bytes = int.from_bytes(self._receive_buffer[:3])
        if payload_bytes > self._protocol.max_inbound_frame_size:
            raise ConnectionError("The response is not HTTP/2, so this port does not serve gRPC or requires TLS")
        frame_bytes = _FRAME_HEADER_BYTES + payload_bytes
        self._fill_buffer(frame_bytes, deadline)
        frame = bytes(self._receive_buffer[:frame_bytes])
        del self._receive_buffer[:frame_bytes]
        if frame[3] != _GOAWAY_FRAME_TYPE:
            return self._protocol.receive_data(frame)
        # h2 rejects every frame after GOAWAY, but a server that shuts down gracefully still completes the streams that
        # it accepted. To miss that response would send the request twice.
        self._last_accepted_stream_id = int.from_bytes(frame[_FRAME_HEADER_BYTES:][:4]) & _STREAM_ID_MASK
        self._is_reusable = False
        return []

    def _fill_buffer(self, byte_count: int, deadline: float | None) -> None:
        while len(self._receive_buffer) < byte_count:
            if deadline is not None:
                self._set_timeout(deadline)
            if not (data := self._socket.recv(_RECEIVE_BYTES)):
                raise ConnectionError("The server closed the connection")
            self._receive_buffer += data

    def _apply_event(self, event: Event, response: Http2Response) -> None:
        if getattr(event, "stream_id", None) != self._stream_id:
            return
        match event:
            case ResponseReceived() | TrailersReceived():
                response.headers.update(
                    (name.decode(errors="replace"), value.decode(errors="replace")) for name, value in event.headers
                )
            case DataReceived():
                response.body += event.data[: MAX_RESPONSE_BYTES - len(response.body)]
                self._protocol.acknowledge_received_data(event.flow_controlled_length, self._stream_id)
            case StreamEnded():
                response.is_complete = True
            case StreamReset():
                response.reset_code, response.is_complete = event.error_code, True

    def _set_timeout(self, deadline: float) -> None:
        remaining_seconds = deadline - monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError
        self._socket.settimeout(remaining_seconds)
