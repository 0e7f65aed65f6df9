"""The commands' client for a sidecar's HTTP API. Every failure is raised as a CommandError."""

import os
import ssl
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from urllib.parse import quote

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from pydantic import TypeAdapter, ValidationError
lazy from google.protobuf.message import DecodeError
lazy from google.rpc.status_pb2 import Status

from adktrace.cli.options import Filters
from adktrace.cli.output import CommandError, print_error
from adktrace.core.text import strip_quotes
from adktrace.core.tokens import Tokens, TokenScope, load_token, select_scope
from adktrace.sidecar.auth import get_required_scope
from adktrace.sidecar.config import Address, ClientSettings
from adktrace.sidecar.config.addresses import HTTP_PORT, LOOPBACK, parse_web_url, split_url
from adktrace.sidecar.storage.results.steps import SAMPLING_HEADER, LiveList
from adktrace.sidecar.storage.results.turns import Matches, TurnDetail, TurnList

CERTIFICATE_VARIABLE = "OTEL_EXPORTER_OTLP_CERTIFICATE"
DEFAULT_URL = f"http://{LOOPBACK}:{HTTP_PORT}"

_DEFAULT_TIMEOUT_SECONDS = 60
_CONNECT_TIMEOUT_SECONDS = 10
_PAGE_SIZE = 1000

_create_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class UnreachableError(CommandError):
    """The request got no HTTP response."""


class ResponseError(CommandError):
    """The status of `response` is not 2xx."""

    def __init__(self, message: str, response: httpx.Response) -> None:
        super().__init__(message)
        self.response = response


class SidecarClient:
    """A client of the sidecar at `url`. Each request carries the narrowest of `tokens` that allows it."""

    def __init__(self, url: str, tokens: Tokens, timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS) -> None:
        self.url = url
        self.tokens = tokens
        self._has_reported_sampling = False
        parsed_url = httpx.URL(url)
        self._http = httpx.Client(
            base_url=url,
            # Loading the CA certificates takes longer than most requests, so plain HTTP gets an empty context.
            verify=_create_ssl_context() if parsed_url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            timeout=httpx.Timeout(timeout_seconds, connect=min(timeout_seconds, _CONNECT_TIMEOUT_SECONDS)),
            trust_env=not Address(parsed_url.host, 0).is_loopback,
        )

    def send_request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a request with httpx's `options`. Raise UnreachableError or ResponseError unless it succeeds."""
        required_scope, headers = get_required_scope(method, path), options.pop("headers", {})
        if scope := select_scope(self.tokens, required_scope):
            headers = headers | {"authorization": f"Bearer {self.tokens[scope].read_value()}"}
        try:
            response = self._http.request(method, path, headers=headers, **options)
        except httpx.HTTPError as error:
            raise UnreachableError(self._describe_transport_error(error)) from None
        except httpx.InvalidURL, UnicodeError:
            raise CommandError("An id or a filter value is too long for a URL, or is not valid Unicode.") from None
        if not response.is_success:
            raise ResponseError(self._describe_error_response(response, required_scope), response)
        if SAMPLING_HEADER in response.headers and not self._has_reported_sampling:
            self._has_reported_sampling = True
            print_error(f"Some sidecars forward only a sample, so totals omit turns. See {self.url}/api/sampling.")
        return response

    def fetch_json(self, path: str, method: str = "GET", /, **params: object) -> Any:
        """Return the JSON document at `path`. Query `params` that are None are omitted."""
        params = {name: value for name, value in params.items() if value is not None}
        response = self.send_request(method, path, params=params)
        try:
            return response.json()
        except ValueError:
            raise CommandError(self._describe_unexpected_response("a body that is not JSON")) from None

    def fetch_result[T](self, result_type: type[T], path: str, **params: object) -> T:
        """Return the JSON document at `path` as a `result_type`."""
        return self.parse_result(result_type, self.fetch_json(path, **params))

    def parse_result[T](self, result_type: type[T], document: object) -> T:
        """Validate a JSON `document` from this sidecar as a `result_type`."""
        try:
            result: T = _create_adapter(result_type).validate_python(document)
        except ValidationError:
            description = "JSON that does not match this version of adktrace"
            raise CommandError(self._describe_unexpected_response(description)) from None
        return result

    def check_access(self) -> None:
        """Raise CommandError unless the URL is a sidecar's and its API accepts the token."""
        self.fetch_result(LiveList, "/api/live")

    def fetch_samples(self, *metric_names: str) -> list[Sample]:
        """Scrape /metrics, and return the samples of `metric_names`."""
        exposition = self.send_request("GET", "/metrics").text
        lines = [line for line in exposition.split("\n") if line.startswith(metric_names)]
        return [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]

    def fetch_turns(self, filters: Filters, limit: int | None, cursor: str | None = None) -> dict[str, Any]:
        """Return up to `limit` turns as one /api/turns document, following pages from `cursor`."""
        turns: list[Any] = []
        while True:
            page_size = _PAGE_SIZE if limit is None else min(limit - len(turns), _PAGE_SIZE)
            page = self.fetch_json("/api/turns", **filters, limit=page_size, cursor=cursor)
            cursor = self.parse_result(TurnList, page).next
            turns += page["turns"]
            if cursor is None or len(turns) == limit:
                return {"turns": turns, "next": cursor}

    def iterate_turn_ids(self, filters: Filters) -> Iterator[str]:
        """Yield the ids of the turns that match `filters`, newest first, holding one page at a time."""
        cursor = None
        while True:
            page = self.fetch_turns(filters, _PAGE_SIZE, cursor)
            yield from (turn["turn_id"] for turn in page["turns"])
            if (cursor := page["next"]) is None:
                return

    def fetch_turn(self, id_or_url: str) -> tuple[TurnDetail, object]:
        """Return the turn `id_or_url` and its JSON. Raise CommandError if it matches no turn, or unrelated turns."""
        turn_id, *other_ids = self.find_turn_ids(id_or_url)
        document = self.fetch_json(build_turn_path(turn_id))
        turn = self.parse_result(TurnDetail, document)
        if other_ids and set(other_ids).isdisjoint(turn.related_turn_ids):
            raise CommandError(
                f"Several turns match {id_or_url!r}, such as {turn_id} and {other_ids[0]}. Pass a longer id."
            )
        return turn, document

    def find_turn_ids(self, id: str) -> list[str]:
        """Return the ids of the turns that match `id`, which may be shortened or a link. Turns can share a trace id."""
        if not id.strip():
            raise CommandError("ID is empty. `adktrace turns` lists turn ids.")
        matches = self.fetch_result(Matches, "/api/find", id=id)
        if matches.turns:
            return [turn.turn_id for turn in matches.turns]
        if matches.sessions or matches.user_id:
            kind = "session" if matches.sessions else "user"
            raise CommandError(
                f"{id[:200]!r} is a {kind} id, not a turn id. Pass it as --{kind} to `turns` or `export`."
            )
        raise CommandError(f"No turn at {self.url} has the id {id[:200]!r}. Its retention period may have expired.")

    def _describe_unexpected_response(self, description: str) -> str:
        return f"{self.url} returned {description}. Check that the URL is a sidecar's HTTP address."

    def _describe_transport_error(self, error: httpx.HTTPError) -> str:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            reason = str(error).partition("failed: ")[2].partition(" (_ssl")[0].rstrip(".")
            return (
                f"Certificate verification failed for {self.url}: {reason}. "
                f"Set {CERTIFICATE_VARIABLE} to the certificate file to trust."
            )
        if "[SSL" in str(error):
            return f"The TLS handshake with {self.url} failed. If the sidecar does not use TLS, use http://."
        if isinstance(error, httpx.TimeoutException):
            return f"The request to {self.url} timed out."
        if isinstance(error, httpx.ConnectError):
            reason = str(error).rpartition("] ")[2]
            return f"Cannot connect to {self.url}: {reason}. Start a sidecar with `adktrace sidecar`, or check the URL."
        return (
            f"{self.url} returned no HTTP response. "
            "Check that the port is the HTTP port, not the gRPC port, and whether it requires https://."
        )

    def _describe_error_response(self, response: httpx.Response, required_scope: TokenScope) -> str:
        if response.status_code == 401:
            if scope := select_scope(self.tokens, required_scope):
                return f"{self.url} rejected the token. Check {scope.value}."
            return f"{self.url} requires a token. Set {required_scope.format_variables()}."
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        return _parse_error_message(response) or self._describe_unexpected_response(status)


def create_client(url: str | None, timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS) -> SidecarClient:
    """Return a client for `url`, or else for the sidecar that the environment variables name."""
    settings = ClientSettings.load()
    setting_name = "--url"
    if url is None:
        # In the sidecar's own environment, such as its container, ADKTRACE_HTTP gives its address.
        setting_name = "ADKTRACE_URL"
        url = strip_quotes(os.environ.get(setting_name, "")) or str(settings.http.reachable)
    try:
        tokens = {scope: token for scope in TokenScope if (token := load_token(scope))}
    except ValueError as error:
        raise CommandError(str(error)) from None
    return SidecarClient(parse_sidecar_url(url, setting_name), tokens, timeout_seconds)


def parse_sidecar_url(value: str, setting_name: str) -> str:
    """Convert a URL, `host:port`, host or port to a base URL. `setting_name` appears in the error message."""
    value = strip_quotes(value)
    parts = None if "://" in value else split_url(value)
    if parts is not None and parts.port is None:
        value = f"{LOOPBACK}:{value}" if value.isdecimal() else f"{parts.netloc}:{HTTP_PORT}{parts.path}"
    try:
        return parse_web_url(value)
    except ValueError:
        # The value is not quoted, because it may contain a password.
        raise CommandError(
            f"{setting_name} must be the sidecar's HTTP address, such as {DEFAULT_URL}. Set a token in ADKTRACE_TOKEN."
        ) from None


def build_turn_path(turn_id: str) -> str:
    """Return the API path of the turn `turn_id`."""
    return f"/api/turns/{quote_path_segment(turn_id)}"


def quote_path_segment(id: str) -> str:
    """Return `id` as one segment of a URL's path."""
    # Dots are escaped, because `.` and `..` would be resolved as relative path segments.
    return quote(id, safe="", errors="surrogateescape").replace(".", "%2E")


def _parse_error_message(response: httpx.Response) -> str:
    """Return the message in an error response of the API, the health check or OTLP, or an empty string."""
    if "protobuf" in response.headers.get("content-type", ""):
        try:
            return str(Status.FromString(response.content).message)
        except DecodeError:
            return ""
    try:
        body = response.json()
    except ValueError, RecursionError:
        return ""
    message = isinstance(body, dict) and (body.get("detail") or body.get("reason") or body.get("message"))
    return message[:500] if isinstance(message, str) and message != response.reason_phrase else ""


def _create_ssl_context() -> ssl.SSLContext:
    # Path.expanduser raises RuntimeError for an unknown user, which must be reported like any other wrong path.
    path = os.path.expanduser(strip_quotes(os.environ.get(CERTIFICATE_VARIABLE, "")))  # noqa: PTH111
    if not path:
        return httpx.create_ssl_context()
    try:
        context = ssl.create_default_context(cafile=path)
    except OSError:
        raise CommandError(f"{CERTIFICATE_VARIABLE} must be the path of a PEM certificate, got {path}.") from None
    # The file may hold the sidecar's own certificate instead of the CA certificate that signed it.
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
