"""Parsers for forwarding destinations and their headers."""

import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import unquote

from adktrace.sidecar.config.addresses import GRPC_PORT, Address, split_url

TRACES_PATH = "/v1/traces"

_DEFAULT_PORTS = {"grpc": GRPC_PORT, "grpcs": 443, "http": 80, "https": 443, "jaeger": 14250, "jaegers": 14250}
_HEADER = re.compile(r"(?:(?P<host>[^@=\s]+)@)?(?P<name>[\w.-]+)\s*[=:]\s*(?P<value>[!-~][ -~]*)", re.ASCII)
_RESERVED_HEADERS = re.compile(r"content-(type|length|encoding)|transfer-encoding|connection|te|grpc-.*|.*-bin")


@dataclass(frozen=True, slots=True)
class Header:
    """A header that is added to forwarded requests."""

    name: str
    value: str = field(repr=False)
    host: str = ""
    """The destination's host, with an optional port. Empty for every destination."""

    def applies_to(self, destination: Destination) -> bool:
        """Return whether the header is sent to `destination`."""
        return self.host in ("", destination.address.host, str(destination.address))


class Destination(NamedTuple):
    """A parsed `--forward` URL. Its `repr` omits the credentials, path and query."""

    scheme: str
    address: Address
    path: str = ""
    query: str = ""
    basic_auth: str = ""

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """The name in labels, logs and cursors. A custom path is hashed, because it may contain an API key."""
        digest = "" if self.path in ("", TRACES_PATH) else f"#{sha256(self.path.encode()).hexdigest()[:6]}"
        return f"{self.scheme}://{self.address}{digest}"

    @property
    def url(self) -> str:
        """The URL with its path and query, and without credentials."""
        return f"{self.scheme}://{self.address}{self.path}{'?' * bool(self.query)}{self.query}"

    @property
    def tls(self) -> bool:
        """Whether the scheme uses TLS."""
        return self.scheme.endswith("s")

    def build_headers(self, headers: Sequence[Header]) -> dict[str, str]:
        """Return the URL's basic authentication header, merged with those of `headers` that apply."""
        auth_headers = {"authorization": f"Basic {self.basic_auth}"} if self.basic_auth else {}
        return auth_headers | {header.name: header.value for header in headers if header.applies_to(self)}


def parse_destination(text: str) -> Destination:
    """Parse the `--forward` URL `text`, adding the default port and path of its scheme."""
    url = split_url(text)
    if url is None or not url.hostname or url.scheme not in _DEFAULT_PORTS or url.port == 0:
        raise ValueError("Expected a URL such as grpc://host:4317, grpcs://, http://host:4318, https:// or jaeger://.")
    path = url.path.rstrip("/")
    if url.scheme.startswith("http"):
        path = path if path.endswith("/traces") else path + TRACES_PATH
    elif path or url.query:
        raise ValueError(f"A {url.scheme}:// URL cannot have a path or query. Use http:// or https:// for those.")
    credentials = f"{unquote(url.username or '')}:{unquote(url.password or '')}" if "@" in url.netloc else ""
    address = Address(url.hostname.encode("idna").decode(), url.port or _DEFAULT_PORTS[url.scheme])
    return Destination(url.scheme, address, path, url.query, b64encode(credentials.encode()).decode())


def parse_header(text: str) -> Header:
    """Parse `text` as `NAME=VALUE` or `HOST@NAME=VALUE`."""
    match = _HEADER.fullmatch(text)
    if match is None:
        raise ValueError("Expected NAME=VALUE or HOST@NAME=VALUE, in printable ASCII.")
    name, value = match["name"].lower(), match["value"]
    if _RESERVED_HEADERS.fullmatch(name):
        raise ValueError(f"The header {name} is reserved by the protocol. Remove it.")
    # Vendors document headers in OTEL_EXPORTER_OTLP_HEADERS syntax, which escapes the space after the scheme.
    return Header(name, re.sub(r"^(\w+)%20", r"\1 ", value), (match["host"] or "").lower())
