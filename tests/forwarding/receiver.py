"""An OTLP receiver with configurable responses."""

import gzip
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.support.programs import find_free_port
from tests.support.spans import decode_spans


class ErrorResponse(NamedTuple):
    code: str
    status: int
    message: str = "no"
    retry_after: int = 0


BAD_DATA = ErrorResponse("INVALID_ARGUMENT", 400, "a bad span")
INTERNAL_ERROR = ErrorResponse("INTERNAL", 500)
UNAVAILABLE = ErrorResponse("UNAVAILABLE", 503)
TOO_LARGE = ErrorResponse("RESOURCE_EXHAUSTED", 413, "grpc: received message larger than max")


class Request(NamedTuple):
    body: bytes
    spans: list
    headers: dict
    time: float
    is_accepted: bool


class Receiver:
    """`respond(spans)` returns None to accept a request, an ErrorResponse, or the number of its spans to reject."""

    def __init__(self, protocol, certificate=None):
        self.protocol, self._certificate, self._port = protocol, certificate, find_free_port()
        self.url = f"{protocol}{'s' if certificate else ''}://127.0.0.1:{self._port}"
        self.respond = lambda spans: None
        self.requests = []
        self._cleanup = ExitStack()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    @property
    def spans(self):
        return [span for request in self.requests if request.is_accepted for span in request.spans]

    def start(self):
        self._start_grpc() if self.protocol == "grpc" else self._start_http()
        return self

    def stop(self):
        self._cleanup.close()

    def _handle_request(self, body, headers):
        spans, now = decode_spans(body), time.monotonic()
        result = self.respond(spans)
        self.requests.append(Request(body, spans, headers, now, not isinstance(result, ErrorResponse)))
        if isinstance(result, ErrorResponse):
            return result
        partial = {"rejected_spans": result, "error_message": "too old"} if result else None
        return ExportTraceServiceResponse(partial_success=partial).SerializeToString()

    def _start_grpc(self):
        def handle_export(body, context):
            response = self._handle_request(body, dict(context.invocation_metadata()))
            if isinstance(response, ErrorResponse):
                if response.retry_after:
                    status = Status(code=grpc.StatusCode[response.code].value[0], message=response.message)
                    status.details.add().Pack(RetryInfo(retry_delay={"seconds": response.retry_after}))
                    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
                context.abort(grpc.StatusCode[response.code], response.message)
            return response

        methods = {"Export": grpc.unary_unary_rpc_method_handler(handle_export)}
        service = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", methods)
        server = grpc.server(ThreadPoolExecutor(2), [service])
        if self._certificate:
            pem = self._certificate.read_bytes()
            server.add_secure_port(f"127.0.0.1:{self._port}", grpc.ssl_server_credentials([(pem, pem)]))
        else:
            server.add_insecure_port(f"127.0.0.1:{self._port}")
        server.start()
        self._cleanup.callback(lambda: server.stop(1).wait())

    def _start_http(self):
        server = self._cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", self._port), _Handler))
        server.handle_export = self._handle_request
        if self._certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(self._certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._cleanup.callback(server.shutdown)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        headers = {name.lower(): value for name, value in self.headers.items()} | {":path": self.path}
        response = self.server.handle_export(gzip.decompress(body) if "content-encoding" in headers else body, headers)
        if isinstance(response, ErrorResponse):
            self.send_response(response.status)
            self.send_header("retry-after", response.retry_after)
            self.send_header("location", "/elsewhere")
            response = Status(message=response.message).SerializeToString()
        else:
            self.send_response(200)
        self.send_header("content-type", "application/x-protobuf")
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *args):
        pass
