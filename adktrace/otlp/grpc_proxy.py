"""Opens a TCP connection for gRPC, through the HTTP proxy that gRPC's environment variables select."""

import os
import socket
from base64 import b64encode
from contextlib import ExitStack
from ipaddress import ip_address, ip_network
from urllib.parse import unquote, urlsplit

from adktrace.otlp.transport import MAX_RESPONSE_BYTES, Endpoint

# gRPC reads only the lowercase names, in this order.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_NO_PROXY_VARIABLES = ("no_grpc_proxy", "no_proxy")


def get_proxy_url(endpoint: Endpoint) -> str | None:
    """Return the URL of the proxy for `endpoint`, or None to connect directly."""
    exclusions = _get_first_variable(_NO_PROXY_VARIABLES).lower().split(",")
    if endpoint.is_loopback or any(_matches_exclusion(endpoint.host, entry.strip()) for entry in exclusions):
        return None
    return _get_first_variable(_PROXY_VARIABLES) or None


def open_socket(endpoint: Endpoint, timeout_seconds: float) -> socket.socket:
    """Return a socket that is connected to `endpoint`, directly or through a CONNECT tunnel, or raise OSError."""
    proxy_url = get_proxy_url(endpoint)
    if proxy_url is None:
        return socket.create_connection((endpoint.host, endpoint.port), timeout_seconds)
    try:
        proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        proxy_port = proxy.port or 80
    except ValueError:
        proxy = None
    if proxy is None or proxy.scheme != "http" or not proxy.hostname:
        # The URL is omitted because it may contain a password.
        raise ConnectionError(f"The proxy in {' or '.join(_PROXY_VARIABLES)} must have the form http://host:port")
    request = f"CONNECT {endpoint.address} HTTP/1.1\r\nHost: {endpoint.address}\r\n"
    if proxy.username:
        credentials = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        request += f"Proxy-Authorization: Basic {b64encode(credentials.encode()).decode()}\r\n"
    with ExitStack() as cleanup:
        tunnel = cleanup.enter_context(socket.create_connection((proxy.hostname, proxy_port), timeout_seconds))
        tunnel.sendall(f"{request}\r\n".encode())
        _read_connect_response(tunnel)
        cleanup.pop_all()
    return tunnel


def _read_connect_response(tunnel: socket.socket) -> None:
    # http.client's buffered reader would also consume the server's first frame, which can follow immediately.
    response = bytearray()
    while not response.endswith(b"\r\n\r\n"):
        byte = tunnel.recv(1)
        if not byte or len(response) > MAX_RESPONSE_BYTES:
            raise ConnectionError("The proxy sent an incomplete response to CONNECT")
        response += byte
    status_line = response.partition(b"\r\n")[0].decode(errors="replace")
    if not status_line.partition(" ")[2].startswith("2"):
        raise ConnectionError(f"The proxy responded to CONNECT with {status_line!r}")


def _get_first_variable(names: tuple[str, ...]) -> str:
    return next((os.environ[name].strip() for name in names if name in os.environ), "")


def _matches_exclusion(host: str, entry: str) -> bool:
    try:
        return ip_address(host) in ip_network(entry, strict=False)
    except ValueError:
        return entry == "*" or (bool(entry) and f".{host}".endswith(f".{entry.lstrip('.')}"))
