"""The interface of an OTLP client transport, and the endpoint that configures one."""

from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Literal, Protocol
from urllib.parse import parse_qsl

from adktrace.core.tokens import Token
from adktrace.otlp.export_errors import ExportError

HTTP_TRACES_PATH = "/v1/traces"
HTTP_LOGS_PATH = "/v1/logs"
GRPC_TRACES_PATH = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
GRPC_LOGS_PATH = "/opentelemetry.proto.collector.logs.v1.LogsService/Export"
USER_AGENT = "adktrace"
MAX_RESPONSE_BYTES = 2**16

_MIN_SECRET_LENGTH = 6


@dataclass(frozen=True, slots=True)
class TlsConfig:
    """The certificates of a TLS client.

    Attributes:
        ca_file: A PEM file of certificate authorities to trust.
        trust_system_roots: Whether to trust the system's certificate authorities as well.
        client_certificate_file: A PEM certificate chain for mutual TLS.
        client_key_file: The private key of `client_certificate_file`, if that file does not contain it.
    """

    ca_file: Path | None = None
    trust_system_roots: bool = True
    client_certificate_file: Path | None = None
    client_key_file: Path | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """The address and request options for one signal of one receiver.

    Attributes:
        protocol: "grpc", or "http" for protobuf over HTTP/1.1.
        host: A host name, or an IP address without brackets.
        port: The TCP port.
        path: The gRPC method, or the HTTP path with its query.
        tls: The TLS configuration, or None for plaintext.
        headers: Additional request headers, with lowercase names.
        token: The bearer token, which replaces an Authorization header in `headers`.
        use_gzip: Whether to compress requests.
    """

    protocol: Literal["grpc", "http"]
    host: str
    port: int
    path: str = field(repr=False)
    tls: TlsConfig | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    token: Token | None = None
    use_gzip: bool = False

    def __str__(self) -> str:
        return f"{self.address} ({'gRPC' if self.protocol == 'grpc' else 'HTTP'})"

    @property
    def address(self) -> str:
        """The host and port, as in a URL."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether `host` is a loopback address, to which no proxy applies."""
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def read_headers(self) -> dict[str, str]:
        """Return `headers` with the current value of `token`."""
        return dict(self.headers) | ({"authorization": f"Bearer {self.token.read_value()}"} if self.token else {})

    def is_retryable(self, error: ExportError) -> bool:
        """Return whether a request that failed with `error` may succeed later."""
        # During a rotation, the receiver's token file and the sender's are not replaced at the same instant.
        may_be_rotating = self.token is not None and self.token.is_replaceable
        return error.failure == "transient" or (error.failure == "unauthorized" and may_be_rotating)

    def mask_secrets(self, text: str) -> str:
        """Replace this endpoint's credentials in `text`, because some receivers echo the key that they reject."""
        secrets = [value.rpartition(" ")[2] for value in self.read_headers().values()]
        if self.protocol == "http":
            path, _, query = self.path.partition("?")
            secrets += [value for _, value in parse_qsl(query)]
            secrets += path.removesuffix(HTTP_TRACES_PATH).split("/")
        for secret in secrets:
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "***")
        return text


class Transport(Protocol):
    """Sends serialized requests to one `Endpoint`, without retries."""

    def send(self, request: bytes, timeout_seconds: float) -> bytes:
        """Return the serialized response to `request`, or raise ExportError."""

    def close(self) -> None:
        """Release idle connections without blocking or writing to them, so any thread or forked child may call it."""
