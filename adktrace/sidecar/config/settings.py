"""The definition of every setting, and the checks that involve several settings."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import InstanceOf

from adktrace.core.tokens import Token, Tokens, TokenScope
from adktrace.metrics.aggregation import MAX_LABEL_VALUES
from adktrace.pricing.prices_file import PricesFile, read_prices_file
from adktrace.sidecar.config.addresses import (
    GRPC_PORT,
    HTTP_PORT,
    LOOPBACK,
    Address,
    parse_host_name,
    parse_listen_address,
    parse_web_url,
)
from adktrace.sidecar.config.destinations import Destination, Header, parse_destination, parse_header
from adktrace.sidecar.config.files import parse_path, parse_readable_file
from adktrace.sidecar.config.labels import parse_label_attribute, parse_metric_label
from adktrace.sidecar.config.options import OptionSettings, define_option
from adktrace.sidecar.config.quantities import (
    parse_boolean,
    parse_disk_size,
    parse_duration,
    parse_positive_int,
    parse_ratio,
)
from adktrace.sidecar.errors import StartupError

# A comma inside a URL's query or a header's value does not start another item.
_URL_SEPARATOR = r"[,\s]+(?=[A-Za-z]+://|$)"
_HEADER_SEPARATOR = r"\n|,\s*(?=(?:[^@=,\s]+@)?[\w.-]+\s*[=:]\s*[^=]|$)"
_RETENTION_HELP = "How long to keep a span after it arrives."
_LOG_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


def _parse_log_level(text: str) -> int:
    if text.lower() not in _LOG_LEVELS:
        raise ValueError(f"Expected one of {', '.join(_LOG_LEVELS)}.")
    return _LOG_LEVELS[text.lower()]


def _define_token_option() -> Any:
    # It has no flag, because other users can read a process's command line.
    return define_option(Token.from_text, "TOKEN", "A bearer token.", is_secret=True, has_flag=False)


def _define_token_file_option(scope: TokenScope, purpose: str) -> Any:
    help = f"A file that contains the token for {purpose}. Overrides {scope.value}."
    return define_option(Token.from_file, "FILE", help, is_secret=True)


# The sidecar and its command-line clients share this option.
_HTTP_OPTION = define_option(
    partial(parse_listen_address, default_port=HTTP_PORT),
    "ADDRESS",
    "The listen address for OTLP over HTTP, metrics and the debugger.",
    default=f"{LOOPBACK}:{HTTP_PORT}",
)


class ClientSettings(OptionSettings):
    """The subset of `SidecarSettings` that a client needs to find a sidecar."""

    http: Address = _HTTP_OPTION


class ServiceSettings(OptionSettings):
    """The settings of both a sidecar and a server.

    Each field is named after its flag. Durations are in seconds and sizes in bytes.
    """

    command_name: ClassVar[str]

    grpc: Address = define_option(
        partial(parse_listen_address, default_port=GRPC_PORT),
        "ADDRESS",
        "The listen address for OTLP over gRPC.",
        default=f"{LOOPBACK}:{GRPC_PORT}",
    )
    http: Address = _HTTP_OPTION
    data: Path | None = define_option(
        parse_path, "DIR", "The data directory. Default: your user data directory; temporary for the demo."
    )
    retention: float = define_option(parse_duration, "TIME", _RETENTION_HELP, default="7d")
    keep_content: bool = define_option(parse_boolean, None, "Keep the prompts and results in other frameworks' spans.")
    keep_attribute: tuple[str, ...] = define_option(
        str, "GLOB", "Keep the attributes of other libraries' spans that match. May be repeated.", separator=r"[,\s]+"
    )
    label: tuple[tuple[str, str], ...] = define_option(
        parse_label_attribute,
        "KEY=ATTRIBUTE",
        "Take the label KEY from an attribute of other libraries' spans, or of a resource. May be repeated.",
        separator=r"[,\n]\s*|(?<![=\s])\s+(?![=\s])",
    )
    prices: InstanceOf[PricesFile] | None = define_option(
        read_prices_file, "FILE", "A TOML file of model prices, which override reported costs and list prices."
    )
    jaeger_url: str | None = define_option(parse_web_url, "URL", "The URL of the Jaeger UI, for debugger links.")

    token: Token | None = _define_token_option()
    token_file: Token | None = _define_token_file_option(TokenScope.FULL, "everything")
    ingest_token: Token | None = _define_token_option()
    ingest_token_file: Token | None = _define_token_file_option(TokenScope.INGEST, "sending")
    read_token: Token | None = _define_token_option()
    read_token_file: Token | None = _define_token_file_option(TokenScope.READ, "reading")
    metrics_token: Token | None = _define_token_option()
    metrics_token_file: Token | None = _define_token_file_option(TokenScope.METRICS, "/metrics")
    no_auth: bool = define_option(parse_boolean, None, "Allow a non-loopback listen address without a token.")
    allow_host: tuple[str, ...] = define_option(
        parse_host_name, "NAME", "A host name to accept in the Host header. May be repeated.", separator=r"[,\s]+"
    )
    tls_cert: Path | None = define_option(
        parse_readable_file, "FILE", "A PEM certificate chain. Enables TLS on both ports."
    )
    tls_key: Path | None = define_option(parse_readable_file, "FILE", "The PEM key, unless --tls-cert contains it.")
    log_level: int = define_option(
        _parse_log_level, "LEVEL", "One of debug, info, warning or error. debug adds tracebacks.", default="warning"
    )

    @property
    def tokens(self) -> Tokens:
        """The tokens that are set, by scope. If there is any, every route but /healthz requires one."""
        tokens = {
            TokenScope.FULL: self.token_file or self.token,
            TokenScope.INGEST: self.ingest_token_file or self.ingest_token,
            TokenScope.READ: self.read_token_file or self.read_token,
            TokenScope.METRICS: self.metrics_token_file or self.metrics_token,
        }
        return {scope: token for scope, token in tokens.items() if token}


class SidecarSettings(ServiceSettings):
    """The settings of `adktrace sidecar`."""

    command_name = "sidecar"

    max_disk: int = define_option(
        parse_disk_size, "SIZE", "The disk usage limit. The oldest spans are deleted first.", default="10GiB"
    )
    metric_label: tuple[str, ...] = define_option(
        parse_metric_label,
        "KEY",
        "Expose a label to Prometheus, beside `version`. May be repeated.",
        separator=r"[,\s]+",
    )
    max_label_values: int = define_option(
        parse_positive_int,
        "N",
        "The maximum number of distinct values per metric label.",
        default=f"{MAX_LABEL_VALUES}",
    )

    forward: tuple[Destination, ...] = define_option(
        parse_destination,
        "URL",
        "Forward spans to a grpc://, grpcs://, http://, https:// or jaeger:// URL. May be repeated.",
        separator=_URL_SEPARATOR,
        is_secret=True,
    )
    forward_header: tuple[Header, ...] = define_option(
        parse_header,
        "NAME=VALUE",
        "A header for forwarded requests. Write HOST@NAME=VALUE for one destination. May be repeated.",
        separator=_HEADER_SEPARATOR,
        is_secret=True,
    )
    forward_ca: Path | None = define_option(parse_readable_file, "FILE", "PEM certificates to trust when forwarding.")
    forward_rate: int | None = define_option(
        parse_positive_int,
        "N",
        "The limit on spans per second per destination. Default: 2000 for jaeger://, else 10000.",
    )
    sample: float = define_option(
        parse_ratio, "SHARE", "The fraction of turns to forward, among those not always forwarded.", default="100%"
    )
    sample_slow: float = define_option(
        parse_duration, "TIME", "A turn of at least this duration is always forwarded.", default="30s"
    )


class ServerSettings(ServiceSettings):
    """The settings of `adktrace server`."""

    command_name = "server"

    clickhouse: str | None = define_option(
        str,
        "URL",
        "ClickHouse's HTTP interface: http[s]://USER:PASSWORD@HOST:PORT/DATABASE. Default: the embedded engine.",
        is_secret=True,
    )
    data: Path | None = define_option(
        parse_path, "DIR", "The embedded engine's directory. Default: your user data directory."
    )
    retention: float = define_option(parse_duration, "TIME", _RETENTION_HELP, default="30d")


def validate_settings(settings: ServiceSettings) -> None:
    """Raise StartupError if the values in `settings`, each valid alone, are unsafe or inconsistent for serving."""
    for flag, address in (("--grpc", settings.grpc), ("--http", settings.http)):
        if not (address.is_loopback or settings.tokens or settings.no_auth):
            raise StartupError(
                f"{flag} {address} is not a loopback address. Set ADKTRACE_TOKEN, or pass --no-auth, "
                f"or listen on {LOOPBACK}:{address.port}."
            )
    if settings.grpc.port and settings.grpc == settings.http:
        raise StartupError(f"--grpc and --http are both {settings.grpc}. Use different ports.")
    if settings.tls_key and not settings.tls_cert:
        raise StartupError("--tls-key requires --tls-cert. Pass both.")
    if isinstance(settings, SidecarSettings):
        _validate_forwarding(settings)


def _validate_forwarding(settings: SidecarSettings) -> None:
    names = [destination.name for destination in settings.forward]
    for name in names:
        if names.count(name) > 1:
            raise StartupError(f"--forward names {name} twice, with different credentials or queries. Remove one.")
    for header in settings.forward_header:
        hosts = {destination.address.host for destination in settings.forward if header.applies_to(destination)}
        if len(hosts) > 1:
            raise StartupError(
                f"--forward-header {header.name} would be sent to several hosts, and may contain one host's secret. "
                f"Write HOST@{header.name}=VALUE for each host that needs it."
            )
        if header.host and not hosts:
            raise StartupError(f"--forward-header {header.name} is for a host that no --forward names. Check its host.")
