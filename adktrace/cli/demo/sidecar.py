"""The sidecar that receives the demo's spans: one started in this process, or one that is already running."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from adktrace.cli.client import CERTIFICATE_VARIABLE, SidecarClient, UnreachableError
from adktrace.cli.output import CommandError, print_lines
from adktrace.core.tokens import Token, Tokens, TokenScope, select_scope
from adktrace.metrics.definitions import FORWARD_BACKLOG
from adktrace.sidecar.config import Address, SidecarSettings
from adktrace.sidecar.debugger.formatting import format_count
lazy from adktrace.sidecar.server import Sidecar

_FORWARD_TIMEOUT_SECONDS = 10
_FORWARD_TIMEOUT_AFTER_STOP_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class DemoSidecar:
    """The API client and the OTLP endpoint of a sidecar."""

    client: SidecarClient
    endpoint: str


@contextmanager
def open_sidecar(settings: SidecarSettings, url: str | None) -> Iterator[DemoSidecar]:
    """Connect to the sidecar at `url`, or start one with `settings` if `url` is None."""
    # Variables that are set for the user's own application must not rename, disable or redirect the demo's spans.
    for name in [name for name in os.environ if name.startswith("OTEL_") and name != CERTIFICATE_VARIABLE]:
        del os.environ[name]
    if url is None and settings.tokens and TokenScope.FULL not in settings.tokens:
        # The demo both sends and reads, which the scoped tokens that are set may not allow.
        settings = settings.model_copy(update={"token": Token.from_text(secrets.token_hex())})
    _set_monitor_token(settings.tokens)
    if url is not None:
        client = SidecarClient(url, settings.tokens)
        client.check_access()
        yield DemoSidecar(client, f"{url}/v1/traces")
        return

    os.environ[CERTIFICATE_VARIABLE] = str(settings.tls_cert or "")
    with ExitStack() as stack:
        data_directory = settings.data or Path(stack.enter_context(TemporaryDirectory(prefix="adktrace-demo-")))
        sidecar = stack.enter_context(Sidecar(settings.model_copy(update={"data": data_directory})))
        http_address, grpc_address = sidecar.http_address, sidecar.grpc_address
        if settings.tls_cert is None:
            yield DemoSidecar(SidecarClient(sidecar.url, settings.tokens), f"grpc://{grpc_address}")
        else:
            host = _find_certificate_host(http_address)
            client = SidecarClient(f"https://{http_address._replace(host=host)}", settings.tokens)
            yield DemoSidecar(client, f"grpcs://{grpc_address._replace(host=host)}")


def _set_monitor_token(tokens: Tokens) -> None:
    """Pass the token for sending to the demo's monitors, which read variables but not flags."""
    if scope := select_scope(tokens, TokenScope.INGEST):
        token = tokens[scope]
        os.environ[scope.value] = token.read_value()
        os.environ[f"{scope.value}_FILE"] = str(token.source) if token.is_replaceable else ""


def _find_certificate_host(address: Address) -> str:
    """Return the host of `address` or `localhost`, whichever passes certificate verification."""
    for host in (address.host, "localhost"):
        with suppress(UnreachableError):
            SidecarClient(f"https://{address._replace(host=host)}", {}).send_request("GET", "/healthz")
            return host
    raise CommandError(
        f"--tls-cert must be valid now for {address.host} or localhost, because the demo connects to its own sidecar."
    )


def wait_until_forwarded(client: SidecarClient, stop_event: Event) -> None:
    """Wait until the forwarding backlog is empty or stops shrinking, because the data may be deleted at exit."""
    min_backlog_size, last_progress_at = float("inf"), time.monotonic()
    while backlogs := [sample for sample in client.fetch_samples(FORWARD_BACKLOG.name) if sample.value]:
        backlog_size = sum(sample.value for sample in backlogs)
        if backlog_size < min_backlog_size and not stop_event.is_set():
            min_backlog_size, last_progress_at = backlog_size, time.monotonic()
        timeout_seconds = _FORWARD_TIMEOUT_AFTER_STOP_SECONDS if stop_event.is_set() else _FORWARD_TIMEOUT_SECONDS
        if time.monotonic() - last_progress_at > timeout_seconds:
            for sample in backlogs:
                print_lines(
                    f"{format_count(int(sample.value), 'span')} did not yet reach {sample.labels['destination']}."
                )
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
