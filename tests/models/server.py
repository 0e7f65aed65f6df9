"""A loopback server that returns queued responses in a provider's wire format, and records the requests."""

import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from adktrace.models import ProviderModel

KEY = "test-key-0123456789"


@dataclass
class MockResponse:
    """A provider-independent model response."""

    chunks: tuple = ()
    calls: tuple = ()
    """Each is (id, name, the arguments as JSON text)."""
    finish: str = "stop"
    thought: str = ""
    signature: str = ""
    has_usage: bool = True


@dataclass
class RawResponse:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class StreamResponse:
    events: list
    ending: str = "end"
    """One of "end", "drop" (the connection) and "hang" (until the client disconnects)."""


class RecordedRequest(NamedTuple):
    path: str
    headers: object
    body: dict
    client_port: int


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.received.append(RecordedRequest(self.path, self.headers, body, self.client_address[1]))
        reply = server.responses.popleft()
        if isinstance(reply, MockResponse):
            streamed = body.get("stream") or "streamGenerateContent" in self.path
            reply = (
                StreamResponse(server.wire.build_events(reply))
                if streamed
                else RawResponse(server.wire.build_body(reply))
            )
        self.send_stream(reply) if isinstance(reply, StreamResponse) else self.send_raw(reply)

    def send_raw(self, reply):
        is_text = isinstance(reply.body, str)
        data = (reply.body if is_text else json.dumps(reply.body)).encode()
        content_type = "text/html" if is_text else "application/json"
        self.send_headers(reply.status, {"content-type": content_type, "content-length": len(data), **reply.headers})
        self.wfile.write(data)

    def send_stream(self, reply):
        self.send_headers(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in reply.events:
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if reply.ending == "end":
            self.wfile.write(b"0\r\n\r\n")
            return
        self.close_connection = True
        if reply.ending == "hang":
            with suppress(ConnectionError):
                self.rfile.read(1)
            self.server.client_disconnected.set()

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *args):
        pass


class ProviderServer(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def __init__(self, wire):
        super().__init__(("127.0.0.1", 0), Handler)
        self.wire = wire
        self.responses = deque()
        self.received = []
        self.client_disconnected = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}{wire.BASE_PATH}"
        self.model = ProviderModel(wire.NAME, base_url=self.url, api_key=KEY)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def enqueue(self, *replies):
        self.responses.extend(replies)

    def build_error(self, status, message="No.", headers=None):
        return RawResponse(self.wire.build_error(status, message), status, headers or {})

    def build_partial_stream(self, *chunks, ending):
        """Return a stream that stops after the last of `chunks`."""
        events = self.wire.build_events(MockResponse((*chunks, "never sent")))
        end = next(index for index, event in enumerate(events) if "never sent" in json.dumps(event))
        return StreamResponse(events[:end], ending)

    @property
    def body(self):
        return self.received[-1].body
