"""Opens listening sockets and loads TLS certificates, with errors that name the flag."""

import errno
import os
import socket
import ssl
from pathlib import Path

import grpc

from adktrace.core.text import read_text_file
from adktrace.sidecar.config import Address, ServiceSettings
from adktrace.sidecar.errors import StartupError


def open_listener(address: Address, flag: str) -> socket.socket:
    """Return a socket that listens on `address`, or raise a StartupError that names `flag`."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        is_dual_stack = address.host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=is_dual_stack)
    except OSError as error:
        raise _create_listen_error(address, flag, error.errno) from None
    # Connections inherit this option. Without it, a response's body would wait for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def add_grpc_port(server: grpc.aio.Server, settings: ServiceSettings) -> Address:
    """Bind `server` to `settings.grpc`, and return that address with the port that was bound."""
    address = settings.grpc
    try:
        if settings.tls_cert is None:
            return address._replace(port=server.add_insecure_port(str(address)))
        key = read_text_file(settings.tls_key or settings.tls_cert).encode()
        credentials = grpc.ssl_server_credentials([(key, read_text_file(settings.tls_cert).encode())])
        return address._replace(port=server.add_secure_port(str(address), credentials))
    except RuntimeError:
        # gRPC does not report the cause. If it is the address, a plain socket raises a specific error.
        open_listener(address, "--grpc").close()
        raise StartupError(
            f"gRPC cannot listen on {address}. Pass another --grpc, or with TLS, use an RSA or ECDSA P-256 key."
        ) from None


def create_tls_context(certificate_path: Path, key_path: Path | None) -> ssl.SSLContext:
    """Create the HTTP server's TLS context. If `key_path` is None, `certificate_path` contains the key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password argument, OpenSSL would prompt for one on the terminal.
        context.load_cert_chain(certificate_path, key_path, password="")
    except OSError:
        raise StartupError(
            "Cannot use --tls-cert and --tls-key. Expected a PEM certificate and its key, without a passphrase."
        ) from None
    return context


def _create_listen_error(address: Address, flag: str, error_number: int | None) -> StartupError:
    if error_number == errno.EADDRINUSE:
        return StartupError(f"Port {address.port} on {address.host} is in use. Free it, or pass another {flag}.")
    reason = os.strerror(error_number) if error_number else "Unknown error"
    return StartupError(f"Cannot listen on {address}: {reason}. Pass another {flag}.")
