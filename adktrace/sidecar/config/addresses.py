"""Parsers for listen addresses, host names and URLs."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

LOOPBACK = "127.0.0.1"
GRPC_PORT = 4317
HTTP_PORT = 4318


class Address(NamedTuple):
    """A host name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach the address."""
        ip = parse_ip_address(self.host)
        return self.host == "localhost" if ip is None else ip.is_loopback

    @property
    def reachable(self) -> Address:
        """The address at which a local client reaches a server that listens on this address."""
        return self._replace(host={"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host))


def parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    """Return `host` as an IP address, or None if it is not one."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def split_url(text: str, default_scheme: str = "") -> SplitResult | None:
    """Split the URL `text`, using `default_scheme` if it has no scheme. Return None if its host or port is invalid."""
    try:
        url = urlsplit(text if "://" in text else f"{default_scheme}://{text}".removeprefix(":"))
        host, _ = url.hostname or "", url.port
        is_valid = parse_ip_address(host) or re.fullmatch(r"[\w.-]+", host.encode("idna").decode())
    except ValueError:
        return None
    return url if is_valid and text.isprintable() and " " not in text else None


def parse_listen_address(text: str, default_port: int) -> Address:
    """Parse `text` as `host:port`, `host`, `port` (on loopback) or `:port` (on every interface)."""
    if text.isdecimal():
        text = f"{LOOPBACK}:{text}"
    elif isinstance(parse_ip_address(text), IPv6Address):
        text = f"[{text}]"
    url = split_url(re.sub(r"^\*?:(?=\d)", "0.0.0.0:", text))
    if url is None or url.path.strip("/") or url.username or not url.hostname:
        raise ValueError(f"Expected a host and a port from 0 to 65535, such as {LOOPBACK}:{default_port}.")
    return Address(_resolve_host(url.hostname), default_port if url.port is None else url.port)


def parse_host_name(text: str) -> str:
    """Return the host name in `text`, in lowercase IDNA form and without a trailing dot."""
    url = split_url(text)
    if url is None or not url.hostname:
        raise ValueError("Expected a host name, such as sidecar or traces.example.com. Wildcards are not supported.")
    return url.hostname.encode("idna").decode().removesuffix(".")


def parse_web_url(text: str) -> str:
    """Return the HTTP or HTTPS URL `text` without a trailing slash. The scheme defaults to http."""
    url = split_url(text, "http")
    if url is None or url.scheme not in ("http", "https") or url.username or url.query or url.fragment:
        raise ValueError("Expected an HTTP(S) URL without credentials or a query, such as http://localhost:16686.")
    return url.geturl().rstrip("/")


def _resolve_host(host: str) -> str:
    if host == "localhost":
        return LOOPBACK
    try:
        return str(parse_ip_address(host) or socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        raise ValueError("The host name cannot be resolved. Use an IP address of this machine.") from None
