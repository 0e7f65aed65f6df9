"""Encodes and sends requests in a destination's protocol."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from adktrace.otlp.client import create_transport, parse_partial_success
from adktrace.otlp.identification import FORWARDED_HEADER
from adktrace.otlp.requests import join_request
from adktrace.otlp.transport import GRPC_TRACES_PATH, Endpoint, TlsConfig
from adktrace.sidecar.config import SidecarSettings
from adktrace.sidecar.config.destinations import Destination
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.forwarding.backlog import StoredSpan
from adktrace.sidecar.forwarding.jaeger import encode_post_spans_request

REQUEST_TIMEOUT_SECONDS = 30

_JAEGER_POST_SPANS_PATH = "/jaeger.api_v2.CollectorService/PostSpans"
# OTLP receivers signal overload. Jaeger's collector silently drops spans when 2,000 are queued.
_JAEGER_SPANS_PER_SECOND = 2000
_OTLP_SPANS_PER_SECOND = 10_000
_MAX_LOGGED_ERROR_LENGTH = 300


class DestinationClient:
    """A client for one `--forward` destination.

    Attributes:
        name: The destination's name in labels and logs.
        endpoint: The address and options of trace requests.
        is_otlp: Whether the protocol is OTLP.
        spans_per_second: The rate limit.

    Raises:
        StartupError: `settings.forward_ca` is not a file of PEM certificates.
    """

    def __init__(self, destination: Destination, settings: SidecarSettings) -> None:
        self.name = destination.name
        self.endpoint = build_endpoint(destination, settings)
        is_jaeger = self.endpoint.path == _JAEGER_POST_SPANS_PATH
        self.is_otlp = not is_jaeger
        self._encode_request = encode_post_spans_request if is_jaeger else _encode_export_request
        default_rate = _JAEGER_SPANS_PER_SECOND if is_jaeger else _OTLP_SPANS_PER_SECOND
        self.spans_per_second = settings.forward_rate or default_rate
        try:
            self._transport = create_transport(self.endpoint)
        except ValueError:
            raise StartupError(f"--forward-ca {settings.forward_ca} must be a file of PEM certificates.") from None

    def send_spans(self, spans: Sequence[StoredSpan]) -> tuple[int, str]:
        """Send `spans`, and return the rejected count and message of a partial success, or raise ExportError."""
        response = self._transport.send(self._encode_request(spans), REQUEST_TIMEOUT_SECONDS)
        return parse_partial_success(response, len(spans))

    def format_error(self, error: object) -> str:
        """Return `error` as text for the log, truncated and without the destination's credentials."""
        return self.endpoint.mask_secrets(str(error))[:_MAX_LOGGED_ERROR_LENGTH]

    def close(self) -> None:
        """Close the transport."""
        self._transport.close()


def build_endpoint(destination: Destination, settings: SidecarSettings) -> Endpoint:
    """Return the endpoint for `destination`, with the headers and certificate authorities in `settings`."""
    is_http, is_jaeger = destination.scheme.startswith("http"), destination.scheme.startswith("jaeger")
    if is_http:
        path = f"{destination.path}?{destination.query}" if destination.query else destination.path
    else:
        path = _JAEGER_POST_SPANS_PATH if is_jaeger else GRPC_TRACES_PATH
    headers = destination.build_headers(settings.forward_header) | ({} if is_jaeger else {FORWARDED_HEADER: "1"})
    return Endpoint(
        protocol="http" if is_http else "grpc",
        host=destination.address.host,
        port=destination.address.port,
        path=path,
        tls=TlsConfig(ca_file=settings.forward_ca) if destination.tls else None,
        headers=tuple(headers.items()),
        use_gzip=not (is_jaeger or destination.address.is_loopback),
    )


def _encode_export_request(spans: Sequence[StoredSpan]) -> bytes:
    spans_by_source = groupby(spans, attrgetter("source"))
    return join_request((source, [span.raw for span in group]) for source, group in spans_by_source)
