"""Reads the export configuration and the resource from arguments and the standard OTEL_* variables."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector

from adktrace.core.text import strip_quotes
from adktrace.core.tokens import TokenScope, load_token
from adktrace.otlp.transport import (
    GRPC_LOGS_PATH,
    GRPC_TRACES_PATH,
    HTTP_LOGS_PATH,
    HTTP_TRACES_PATH,
    Endpoint,
    TlsConfig,
)
from adktrace.redaction.credentials import mask_credentials
from adktrace.redaction.sanitize import sanitize_name

_GRPC_PORT, _HTTP_PORT = 4317, 4318
_DEFAULT_TIMEOUT_MILLISECONDS = "10000"
_MAX_TIMEOUT_SECONDS = 3600.0
_HEADER_NAME_PATTERN = re.compile(r"[a-z0-9_.-]+")
_CONTENT_VARIABLES = (
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
)


@dataclass(frozen=True, slots=True)
class ExportConfig:
    """The settings for exporting to one receiver.

    Attributes:
        traces_endpoint: The endpoint for spans.
        logs_endpoint: The endpoint for live reports.
        timeout_seconds: The timeout of one span export request.
        max_attribute_length: The maximum length of a string in a span's attribute, or None for no limit.
        max_event_attribute_length: The same for the attributes of events and links.
        is_default_address: Whether neither an argument nor a variable has set the address.
    """

    traces_endpoint: Endpoint
    logs_endpoint: Endpoint
    timeout_seconds: float
    max_attribute_length: int | None
    max_event_attribute_length: int | None
    is_default_address: bool

    def __str__(self) -> str:
        return str(self.traces_endpoint)


def read_export_config(endpoint: str | None) -> ExportConfig:
    """Return the configuration for `endpoint`, or for the endpoint in the environment if it is None.

    Raises:
        ValueError: `endpoint` or a variable is invalid. The message names it.
    """
    protocol = _get_exporter_setting("PROTOCOL").lower()
    if protocol not in ("", "grpc", "http", "http/protobuf", "http/json"):
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, got {protocol!r}.")
    sidecar_address, otlp_address = get_sidecar_address(endpoint), _get_exporter_setting("ENDPOINT")
    url, host = _parse_url(sidecar_address or otlp_address or "localhost")
    path, port = url.path.rstrip("/"), url.port
    if url.scheme.startswith("grpc") or path:
        is_grpc = url.scheme.startswith("grpc")
    else:
        is_grpc = port == _GRPC_PORT or (port != _HTTP_PORT and protocol in ("", "grpc"))
    if port is None:
        port = 443 if url.scheme == "https" else _GRPC_PORT if is_grpc else 80 if url.scheme == "http" else _HTTP_PORT

    traces_path, logs_path = GRPC_TRACES_PATH, GRPC_LOGS_PATH
    if not is_grpc:
        base_path, query = path.removesuffix(HTTP_TRACES_PATH), f"?{url.query}" if url.query else ""
        # The variable for traces holds a complete URL. Every other form is a base URL.
        is_complete_url = path and not sidecar_address and get_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
        traces_path = (path if is_complete_url else base_path + HTTP_TRACES_PATH) + query
        logs_path = base_path + HTTP_LOGS_PATH + query
    tls_config = _read_tls_config()
    # If the variables name two receivers, the OTLP headers hold the credentials of the other one.
    has_other_receiver = not endpoint and bool(otlp_address) and sidecar_address not in ("", otlp_address)
    headers, token = {} if has_other_receiver else _read_headers(), None
    # An Authorization header in the environment is intended for the endpoint in the environment.
    if sidecar_address or "authorization" not in headers:
        token = load_token(TokenScope.INGEST) or load_token(TokenScope.FULL)
    traces_endpoint = Endpoint(
        protocol="grpc" if is_grpc else "http",
        host=host,
        port=port,
        path=traces_path,
        tls=tls_config if _is_tls_enabled(url) else None,
        headers=tuple(headers.items()),
        token=token,
        use_gzip=_get_exporter_setting("COMPRESSION").lower() == "gzip",
    )
    max_length = _read_length_limit("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", default=None)
    return ExportConfig(
        traces_endpoint=traces_endpoint,
        logs_endpoint=replace(traces_endpoint, path=logs_path),
        timeout_seconds=_read_timeout_seconds(),
        max_attribute_length=_read_length_limit("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", default=max_length),
        max_event_attribute_length=max_length,
        is_default_address=not (sidecar_address or otlp_address),
    )


def get_sidecar_address(endpoint: str | None) -> str:
    """Return `endpoint`, or else ADKTRACE_ENDPOINT, or else an empty string."""
    return (endpoint or "").strip() or get_variable("ADKTRACE_ENDPOINT")


def get_variable(name: str) -> str:
    """Return the environment variable `name` without quotes and surrounding whitespace, or "" if it is not set."""
    return strip_quotes(os.environ.get(name, ""))


def is_sdk_disabled() -> bool:
    """Return whether OTEL_SDK_DISABLED is "true"."""
    return get_variable("OTEL_SDK_DISABLED").lower() == "true"


def get_exporter_names(signal: str) -> set[str]:
    """Return the names in OTEL_TRACES_EXPORTER or OTEL_LOGS_EXPORTER, for the `signal` "TRACES" or "LOGS"."""
    return set(get_variable(f"OTEL_{signal}_EXPORTER").lower().replace(",", " ").split())


def is_content_capture_enabled() -> bool:
    """Return whether the first GenAI content variable that is set enables content on spans."""
    value = next(filter(None, map(get_variable, _CONTENT_VARIABLES)), "")
    return value.lower() in ("true", "1", "span_only", "span_and_event")


def get_application_provider() -> trace.TracerProvider | None:
    """Return the global tracer provider, or None if the application has not set one."""
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider


def build_resource_attributes(service_name: str | None, app_name: str) -> dict[str, Any]:
    """Return the built-in exporter's resource. `service_name` overrides the environment, which overrides `app_name`."""
    attributes = dict(OTELResourceDetector().detect().attributes or {})
    service_name = service_name or str(attributes.get(SERVICE_NAME) or app_name or "unknown_service")
    attributes[SERVICE_NAME] = sanitize_name(service_name)
    return {"telemetry.sdk.language": "python", "telemetry.sdk.name": "adktrace", **attributes}


def resolve_service_name(provider: trace.TracerProvider | None, service_name: str | None, app_name: str) -> str:
    """Return the `service.name` of spans that `provider` exports, or the built-in exporter if `provider` is None."""
    resource = getattr(provider, "resource", None)
    attributes = build_resource_attributes(service_name, app_name) if resource is None else resource.attributes
    return sanitize_name(str(attributes.get(SERVICE_NAME, "")))


def _get_exporter_setting(name: str) -> str:
    return get_variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or get_variable(f"OTEL_EXPORTER_OTLP_{name}")


def _parse_url(text: str) -> tuple[SplitResult, str]:
    """Return the URL in `text`, and its host in ASCII form."""
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        port = url.port
        host = url.hostname or ("localhost" if port else "")
        if host and " " not in host and not url.username and url.scheme in ("", "http", "https", "grpc", "grpcs"):
            return url, host.encode("idna").decode()
    except ValueError:
        pass
    raise ValueError(
        f"{mask_credentials(text)!r} is not an OTLP endpoint. Use a form such as localhost:4317, "
        "https://sidecar.example:4317 or http://localhost:4318/v1/traces, and put credentials in ADKTRACE_TOKEN."
    )


def _is_tls_enabled(url: SplitResult) -> bool:
    if url.scheme:
        return url.scheme.endswith("s")
    if insecure := _get_exporter_setting("INSECURE").lower():
        return insecure != "true"
    return url.port == 443 or bool(_get_exporter_setting("CERTIFICATE"))


def _read_tls_config() -> TlsConfig:
    ca_file = _read_file_setting("CERTIFICATE")
    return TlsConfig(
        ca_file=ca_file,
        trust_system_roots=ca_file is None,
        client_certificate_file=_read_file_setting("CLIENT_CERTIFICATE"),
        client_key_file=_read_file_setting("CLIENT_KEY"),
    )


def _read_headers() -> dict[str, str]:
    # The SDK's parser logs a malformed entry, including its credential.
    entries = [entry.partition("=") for entry in _get_exporter_setting("HEADERS").split(",") if entry.strip()]
    headers = {unquote(name).strip().lower(): strip_quotes(unquote(value)) for name, _, value in entries}
    if not all(separator for _, separator, _ in entries) or not all(map(_HEADER_NAME_PATTERN.fullmatch, headers)):
        raise ValueError("OTEL_EXPORTER_OTLP_HEADERS must have the form name=value,name=value.")
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise ValueError("OTEL_EXPORTER_OTLP_HEADERS must contain only printable ASCII characters.")
    return headers


def _read_timeout_seconds() -> float:
    text = _get_exporter_setting("TIMEOUT") or _DEFAULT_TIMEOUT_MILLISECONDS
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"OTEL_EXPORTER_OTLP_TIMEOUT must be a number of milliseconds, such as 10000, got {text!r}.")
    # The specification defines 0 as no limit.
    return min(float(text) / 1000, _MAX_TIMEOUT_SECONDS) or _MAX_TIMEOUT_SECONDS


def _read_length_limit(name: str, *, default: int | None) -> int | None:
    if not (text := get_variable(name)):
        return default
    if not text.isdecimal():
        raise ValueError(f"{name} must be a non-negative integer, got {text!r}.")
    return int(text)


def _read_file_setting(name: str) -> Path | None:
    if not (text := _get_exporter_setting(name)):
        return None
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises RuntimeError for an unknown user.
    if not path.is_file():
        raise ValueError(f"OTEL_EXPORTER_OTLP_{name} must be the path of a file, got {str(path)!r}.")
    return path
