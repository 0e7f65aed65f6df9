"""An OTLP receiver on loopback, over gRPC or HTTP, that records requests and can respond with errors."""

import gzip
import ssl
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from adktrace.otlp.identification import IDENTIFY_REQUEST, IDENTIFY_RESPONSE
from adktrace.semconv.live_report import decode_reports
from tests.support.programs import find_free_port, wait_until

ERROR_STATUSES = {
    "busy": (grpc.StatusCode.RESOURCE_EXHAUSTED, 429),
    "too_large": (grpc.StatusCode.RESOURCE_EXHAUSTED, 413),
    "unauthorized": (grpc.StatusCode.UNAUTHENTICATED, 401),
    "unsupported": (grpc.StatusCode.UNIMPLEMENTED, 404),
}


class Receiver:
    def __init__(self, protocol="grpc", tls=None):
        self.protocol, self.tls, self.port = protocol, tls, find_free_port()
        self.requests, self.reports, self.attempts = [], [], []
        self.is_sidecar, self.identify_count, self.drops_duplicates = True, 0, False
        self.respond = lambda signal, body: b""
        """Returns the response body, or a key of ERROR_STATUSES."""

    @property
    def endpoint(self):
        scheme = "https" if self.tls else "http"
        return f"{scheme}://127.0.0.1:{self.port}" + ("" if self.protocol == "grpc" else "/v1/traces")

    @property
    def spans(self):
        spans = self.received_spans
        return list({span.span_id: span for span in spans}.values()) if self.drops_duplicates else spans

    @property
    def received_spans(self):
        resources = [resource for request in list(self.requests) for resource in request.resource_spans]
        return [span for resource in resources for scope in resource.scope_spans for span in scope.spans]

    def wait_for_spans(self, count):
        wait_until(lambda: len(self.spans) >= count)
        return self.spans

    def handle_request(self, signal, body, headers):
        if body == IDENTIFY_REQUEST:
            self.identify_count += 1
            return IDENTIFY_RESPONSE if self.is_sidecar else b""
        self.attempts.append((signal, time.monotonic(), headers))
        response = self.respond(signal, body)
        if response not in ERROR_STATUSES and signal == "traces":
            self.requests.append(ExportTraceServiceRequest.FromString(body))
        elif response not in ERROR_STATUSES:
            self.reports += decode_reports(ExportLogsServiceRequest.FromString(body))
        return response

    def __enter__(self):
        self.stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def _serve_grpc(self):
        def create_handler(signal, service):
            def handle_export(body, context):
                response = self.handle_request(signal, body, dict(context.invocation_metadata()))
                if response == "busy":
                    delay = RetryInfo(retry_delay={"seconds": 1}).SerializeToString()
                    context.set_trailing_metadata([("google.rpc.retryinfo-bin", delay)])
                return (
                    context.abort(ERROR_STATUSES[response][0], response.replace("_", " "))
                    if response in ERROR_STATUSES
                    else response
                )

            methods = {"Export": grpc.unary_unary_rpc_method_handler(handle_export)}
            return grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{service}", methods)

        handlers = [create_handler("traces", "trace.v1.TraceService"), create_handler("logs", "logs.v1.LogsService")]
        server = grpc.server(ThreadPoolExecutor(8), handlers)
        if self.tls:
            certificate, key = (path.read_bytes() for path in self.tls)
            credentials = grpc.ssl_server_credentials([(key, certificate)], certificate, require_client_auth=True)
            server.add_secure_port(f"127.0.0.1:{self.port}", credentials)
        else:
            server.add_insecure_port(f"127.0.0.1:{self.port}")
        server.start()
        return lambda: server.stop(0.2).wait()

    def _serve_http(self):
        handle_request = self.handle_request

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                body = gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
                headers = {name.lower(): value for name, value in self.headers.items()}
                response = handle_request(self.path.removeprefix("/v1/"), body, headers)
                self.send_response(ERROR_STATUSES[response][1] if response in ERROR_STATUSES else 200)
                self.send_header("content-type", "application/x-protobuf")
                self.send_header("retry-after", "1")
                self.end_headers()
                self.wfile.write(b"" if response in ERROR_STATUSES else response)

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self.tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.tls[0])
            context.load_cert_chain(*self.tls)
            context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return lambda: (server.shutdown(), server.server_close())


def decode_value(value):
    kind = value.WhichOneof("value")
    return [decode_value(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def get_attributes(message):
    return {pair.key: decode_value(pair.value) for pair in message.attributes}


def find_span(spans, name):
    [span] = [span for span in spans if span.name == name]
    return span


def format_tree(spans):
    """Return the span names in start order, indented by depth, with any outcome but "ok". Orphans are roots."""
    span_keys = {(span.trace_id, span.span_id) for span in spans}
    children = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start_time_unix_nano):
        parent = (span.trace_id, span.parent_span_id)
        children[parent if parent in span_keys else None].append(span)

    def format_lines(parent, indent):
        for span in children[parent]:
            outcome = get_attributes(span).get("adktrace.outcome", "ok")
            yield indent + span.name + ("" if outcome == "ok" else f" [{outcome}]")
            yield from format_lines((span.trace_id, span.span_id), indent + "  ")

    return "\n" + "\n".join(format_lines(None, "")) + "\n"
