"""The client transports, against grpcio's server, Python's HTTP server and scripted sockets."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from random import Random

import grpc
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import StreamEnded

from adktrace.otlp.client import create_transport
from adktrace.otlp.export_errors import ExportError
from adktrace.otlp.grpc_proxy import get_proxy_url
from adktrace.otlp.transport import Endpoint, TlsConfig

TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def environment_without_proxy(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)


def build_endpoint(port, **options):
    return Endpoint(**{"protocol": "grpc", "host": "127.0.0.1", "port": port, "path": "/test.Service/Call"} | options)


def send_request(endpoint, request=b"request", timeout_seconds=TIMEOUT_SECONDS):
    with closing(create_transport(endpoint)) as transport:
        return transport.send(request, timeout_seconds)


@contextmanager
def run_grpc_server(handle_call, port=0, **options):
    handler = grpc.method_handlers_generic_handler(
        "test.Service", {"Call": grpc.unary_unary_rpc_method_handler(handle_call)}
    )
    with ThreadPoolExecutor(2) as executor:
        server = grpc.server(executor, [handler], **options)
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        try:
            yield server, build_endpoint(port)
        finally:
            server.stop(0).wait()


@contextmanager
def run_socket_server(handle_connection):
    def accept_connection():
        with listener.accept()[0] as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            handle_connection(connection)
            with suppress(ConnectionError):
                while connection.recv(2**16):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        listener.settimeout(TIMEOUT_SECONDS)
        future = executor.submit(accept_connection)
        yield listener.getsockname()[1]
        future.result()


def serve_http2(connection, write_response):
    protocol = H2Connection(H2Configuration(client_side=False))
    protocol.initiate_connection()
    while data := connection.recv(2**16):
        if any(isinstance(event, StreamEnded) for event in protocol.receive_data(data)):
            write_response(protocol)
            connection.sendall(protocol.data_to_send())
            return


@pytest.mark.parametrize("use_gzip", [False, True])
def test_requests_of_any_size_arrive_on_one_connection(use_gzip):
    requests = [Random(size).randbytes(size) for size in (0, 1, 16_379, 16_380, 65_531, 3_000_000, 3_000_000, 1)]
    received, peers = [], set()

    def handle_call(request, context):
        received.append(request)
        peers.add(context.peer())
        return request[:20_000] + bytes(20_000)

    with (
        run_grpc_server(handle_call, compression=grpc.Compression.Gzip if use_gzip else None) as (_, endpoint),
        closing(create_transport(replace(endpoint, use_gzip=use_gzip))) as transport,
    ):
        for request in requests:
            assert transport.send(request, TIMEOUT_SECONDS) == request[:20_000] + bytes(20_000)
    assert received == requests
    assert len(peers) == 1


def test_oversized_request_is_too_large_and_next_request_succeeds():
    with (
        run_grpc_server(lambda request, context: b"ok") as (_, endpoint),
        closing(create_transport(endpoint)) as client,
    ):
        with pytest.raises(ExportError) as raised:
            client.send(bytes(20_000_000), TIMEOUT_SECONDS)
        assert raised.value.failure == "too_large"
        assert client.send(b"", TIMEOUT_SECONDS) == b"ok"


def test_idle_connection_is_replaced_after_server_restart():
    with ExitStack() as cleanup:
        with run_grpc_server(lambda request, context: b"first") as (_, endpoint):
            transport = cleanup.enter_context(closing(create_transport(endpoint)))
            assert transport.send(b"", TIMEOUT_SECONDS) == b"first"
        with run_grpc_server(lambda request, context: b"second", endpoint.port):
            assert transport.send(b"", TIMEOUT_SECONDS) == b"second"


def test_response_after_graceful_goaway_is_received():
    def write_response(protocol):
        protocol.send_headers(1, [(":status", "200"), ("grpc-status", "0")], end_stream=True)

    def handle_connection(connection):
        # An empty SETTINGS frame, then GOAWAY with a last stream id of 1.
        connection.sendall(bytes.fromhex("000000 04 00 00000000  000008 07 00 00000000 00000001 00000000"))
        serve_http2(connection, write_response)

    with run_socket_server(handle_connection) as port:
        assert send_request(build_endpoint(port)) == b""


def test_status_message_is_percent_decoded():
    def handle_call(request, context):
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "100% naïve")

    with run_grpc_server(handle_call) as (_, endpoint), pytest.raises(ExportError, match="100% naïve") as raised:
        send_request(endpoint)
    assert raised.value.failure == "bad_data"


def test_credentials_are_sent_and_not_logged_at_debug_level(caplog):
    caplog.set_level(logging.DEBUG)
    token = "hunter2" * 40

    def handle_call(request, context):
        return dict(context.invocation_metadata())["x-key"].encode()

    with run_grpc_server(handle_call) as (_, endpoint):
        assert send_request(replace(endpoint, headers=(("x-key", token),))) == token.encode()
    assert "hunter2" not in caplog.text
    assert "Encoded header block" not in caplog.text


@pytest.mark.parametrize(
    ("write_response", "expected"),
    [
        (lambda protocol: protocol.reset_stream(1, ErrorCodes.REFUSED_STREAM), "transient"),
        (lambda protocol: protocol.reset_stream(1, ErrorCodes.INTERNAL_ERROR), "rejected"),
        (lambda protocol: protocol.close_connection(last_stream_id=0), "transient"),
        (lambda protocol: protocol.send_headers(1, [(":status", "200")], True), "rejected"),
        (lambda protocol: protocol.send_headers(1, [(":status", "400")], True), "rejected"),
        (lambda protocol: protocol.send_headers(1, [(":status", "401")], True), "unauthorized"),
        (lambda protocol: protocol.send_headers(1, [(":status", "503")], True), "transient"),
    ],
)
def test_response_without_grpc_status_is_a_failure(write_response, expected):
    with (
        run_socket_server(lambda connection: serve_http2(connection, write_response)) as port,
        pytest.raises(ExportError) as raised,
    ):
        send_request(build_endpoint(port))
    assert raised.value.failure == expected


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_unresponsive_server_times_out(protocol):
    with run_socket_server(lambda connection: None) as port, pytest.raises(ExportError) as raised:
        send_request(build_endpoint(port, protocol=protocol), timeout_seconds=0.2)
    assert raised.value.failure == "transient"


def test_http1_response_to_grpc_names_the_protocol():
    with (
        run_socket_server(lambda connection: connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")) as port,
        pytest.raises(ExportError, match="not HTTP/2"),
    ):
        send_request(build_endpoint(port))


def test_http_path_is_percent_encoded():
    request_lines = []

    def handle_connection(connection):
        request_lines.append(connection.recv(2**16).partition(b"\r\n")[0])
        connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

    with run_socket_server(handle_connection) as port:
        send_request(build_endpoint(port, protocol="http", path="/é/a%20b?key=1"))
    assert request_lines == [b"POST /%C3%A9/a%20b?key=1 HTTP/1.1"]


def test_grpc_tunnels_through_proxy(monkeypatch):
    connect_requests = []

    def write_response(protocol):
        protocol.send_headers(1, [(":status", "200")])
        protocol.send_data(1, b"\0\0\0\0\2ok")
        protocol.send_headers(1, [("grpc-status", "0")], end_stream=True)

    def handle_connection(connection):
        connect_requests.append(connection.recv(2**16))
        connection.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        serve_http2(connection, write_response)

    with run_socket_server(handle_connection) as port:
        monkeypatch.setenv("https_proxy", f"http://ada:p%40ss@127.0.0.1:{port}")
        assert send_request(build_endpoint(4317, host="collector.invalid")) == b"ok"
    assert connect_requests[0].startswith(b"CONNECT collector.invalid:4317 HTTP/1.1\r\n")
    assert b"Proxy-Authorization: Basic YWRhOnBAc3M=\r\n" in connect_requests[0]


@pytest.mark.parametrize(
    ("host", "no_proxy", "uses_proxy"),
    [
        ("sidecar.test", "", True),
        ("localhost", "", False),
        ("sidecar.test", "*", False),
        ("sidecar.test", "other, .TEST", False),
        ("sidecar.test", "car.test", True),
        ("192.0.2.7", "192.0.2.0/24", False),
        ("192.0.2.7", "198.51.100.0/24", True),
    ],
)
def test_no_proxy_excludes_hosts_domains_and_networks(monkeypatch, host, no_proxy, uses_proxy):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert bool(get_proxy_url(build_endpoint(4317, host=host))) == uses_proxy


@pytest.mark.parametrize("field", ["ca_file", "client_certificate_file"])
def test_invalid_pem_file_raises_value_error(tmp_path, field):
    (tmp_path / "file.pem").write_text("not PEM")
    with pytest.raises(ValueError, match=r"file\.pem must be"):
        create_transport(build_endpoint(4317, tls=TlsConfig(**{field: tmp_path / "file.pem"})))
