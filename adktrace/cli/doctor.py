"""The `doctor` command, which sends a probe span and checks each hop from the application to the destinations."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from rich.text import Text

from adktrace.cli.client import DEFAULT_URL, ResponseError, SidecarClient
from adktrace.cli.output import CommandError, escape_text, print_lines
from adktrace.metrics.definitions import FORWARD_BACKLOG, FORWARDED_SPANS, SERVER_SPANS, SIDECAR_SPANS
from adktrace.otlp.client import create_transport
from adktrace.otlp.export_errors import ExportError
from adktrace.sidecar.debugger.formatting import format_count
from adktrace.sidecar.storage.results.steps import Delivery
from adktrace.tracing.config import ExportConfig, read_export_config

REQUEST_TIMEOUT_SECONDS = 20
PROBE_SERVICE_NAME = "adktrace-doctor"

_POLL_INTERVAL_SECONDS = 0.1
_ENDPOINT_VARIABLES = ("ADKTRACE_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_EXPORT_ERROR_HINTS = {
    "unauthorized": "Check ADKTRACE_TOKEN, ADKTRACE_INGEST_TOKEN, and Authorization in OTEL_EXPORTER_OTLP_HEADERS.",
    "unsupported": "The endpoint does not accept OTLP traces. Check the port and the path.",
}


def run_checks(client: SidecarClient, endpoint: str | None, timeout_seconds: float) -> bool:
    """Print the result of each hop whose prerequisites passed, and return whether all hops passed."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    checker = _HopChecker(client, endpoint, timeout_seconds)
    has_api_access = _run_check("sidecar", checker.check_health) and _run_check("token", checker.check_token)
    if has_api_access:
        checker.record_initial_counts()
    is_probe_sent = _run_check("endpoint", checker.check_endpoint)
    if not (is_probe_sent and has_api_access and _run_check("store", checker.check_store)):
        return False
    results = [_run_check("metrics", checker.check_metrics)]
    for destination in checker.fetch_delivery().forwarded:
        results.append(_run_check("forward", partial(checker.check_forwarding, destination)))
    return all(results)


def _run_check(hop: str, check: Callable[[], str]) -> bool:
    try:
        passed, message = True, check()
    except CommandError as error:
        passed, message = False, str(error)
    status = escape_text("ok  ", "green") if passed else escape_text("FAIL", "bold red")
    print_lines(Text.assemble(status, f"  {hop:<8}  ", escape_text(message)))
    return passed


class _HopChecker:
    """Each `check_*` method returns a success message or raises CommandError."""

    def __init__(self, client: SidecarClient, endpoint: str | None, timeout_seconds: float) -> None:
        self._client, self._endpoint, self._timeout_seconds = client, endpoint, timeout_seconds
        self._trace_id, self._sent_at = "", 0.0
        self._initial_counts: Counter[tuple[str, str]] = Counter()

    def check_health(self) -> str:
        try:
            self._client.fetch_json("/healthz")
        except ResponseError as error:
            if error.response.status_code != 503:
                raise
            raise CommandError(f"{self._client.url} is not ready: {error}") from None
        return f"{self._client.url} is ready."

    def check_token(self) -> str:
        self._client.check_access()
        return "The API accepts the token." if self._client.tokens else "The sidecar requires no token."

    def check_endpoint(self) -> str:
        endpoint, hint = self._endpoint, ""
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            raise CommandError("OTEL_SDK_DISABLED is true, so applications export no spans. Unset it.")
        is_configured = endpoint or any(os.environ.get(name, "").strip() for name in _ENDPOINT_VARIABLES)
        if not is_configured and self._client.url != DEFAULT_URL:
            # The default gRPC port would belong to a different sidecar.
            endpoint, hint = f"{self._client.url}/v1/traces", " To check the gRPC port, pass --endpoint."
        try:
            destination = read_export_config(endpoint)
        except ValueError as error:
            raise CommandError(str(error)) from None
        self._trace_id, self._sent_at = _send_probe(destination), time.monotonic()
        return f"{destination} accepted the probe.{hint}"

    def check_store(self) -> str:
        if not self._wait_until(lambda: self.fetch_delivery().stored):
            raise CommandError(
                f"The probe did not reach {self._client.url}. The endpoint is another receiver, such as Jaeger or "
                "a second sidecar, and does not forward spans to this one."
            )
        return f"The probe is stored as trace {self._trace_id}."

    def check_metrics(self) -> str:
        # Behind a load balancer, another replica may have counted the probe.
        if self._client.fetch_samples(SERVER_SPANS.name):
            return f"{self._client.url}/metrics describes a server, which has no agent metrics."
        if not self._wait_until(lambda: self._fetch_counts()["", "accepted"] > self._initial_counts["", "accepted"]):
            raise CommandError(f"{self._client.url}/metrics did not count the probe in {SIDECAR_SPANS.name}.")
        return f"{self._client.url}/metrics counted the probe."

    def check_forwarding(self, destination: str) -> str:
        if not self._wait_until(lambda: self.fetch_delivery().forwarded[destination]):
            samples = self._client.fetch_samples(FORWARD_BACKLOG.name)
            backlog_size = int(sum(sample.value for sample in samples if sample.labels["destination"] == destination))
            sent_count = (self._fetch_counts() - self._initial_counts)[destination, "sent"]
            status = "It accepts spans, but forwarding is delayed." if sent_count else "It has not responded yet."
            cause = self._client.fetch_json("/api/forwarding")["failing"].get(destination, status)
            raise CommandError(
                f"{destination} has not accepted the probe. "
                f"The backlog is {format_count(backlog_size, 'span')}. {cause}"
            )
        increases = self._fetch_counts() - self._initial_counts
        if increases[destination, "refused"] or not increases[destination, "sent"]:
            raise CommandError(f"{destination} rejects spans, or they expire first. The sidecar's log has the cause.")
        return f"{destination} accepted the probe."

    def fetch_delivery(self) -> Delivery:
        return self._client.fetch_result(Delivery, f"/api/traces/{self._trace_id}/delivery")

    def record_initial_counts(self) -> None:
        # If the scrape fails, check_metrics reports it.
        with suppress(CommandError):
            self._initial_counts = self._fetch_counts()

    def _fetch_counts(self) -> Counter[tuple[str, str]]:
        """Return span counts by destination and result. The destination of received spans is an empty string."""
        samples = self._client.fetch_samples(SIDECAR_SPANS.name, FORWARDED_SPANS.name)
        return Counter(
            {(sample.labels.get("destination", ""), sample.labels["result"]): int(sample.value) for sample in samples}
        )

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """Poll `condition`. Return False once the timeout has elapsed since the probe was sent."""
        while not condition():
            if time.monotonic() - self._sent_at > self._timeout_seconds:
                return False
            time.sleep(_POLL_INTERVAL_SECONDS)
        return True


def _send_probe(destination: ExportConfig) -> str:
    """Export one span to `destination` as a TracingMonitor would, and return its trace id.

    The span is not a step, so it creates no turn and changes no agent metric.
    """
    now_ns = time.time_ns()
    span = Span(
        trace_id=os.urandom(16),
        span_id=os.urandom(8),
        name="adktrace doctor",
        start_time_unix_nano=now_ns,
        end_time_unix_nano=now_ns,
        status=Status(code=Status.STATUS_CODE_ERROR, message="Not a failure: error status bypasses sampling."),
    )
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add()
    service_name = KeyValue(key="service.name", value=AnyValue(string_value=PROBE_SERVICE_NAME))
    resource_spans.resource.attributes.append(service_name)
    resource_spans.scope_spans.add(spans=[span])
    try:
        with closing(create_transport(destination.traces_endpoint)) as transport:
            transport.send(request.SerializeToString(), REQUEST_TIMEOUT_SECONDS)
    except ExportError as error:
        hint = _EXPORT_ERROR_HINTS.get(error.failure, "Check the address, the protocol and TLS.")
        reason = destination.traces_endpoint.mask_secrets(str(error)).rstrip(".")[:300]
        raise CommandError(f"{destination} did not accept the probe: {reason}. {hint}") from None
    except ValueError as error:
        raise CommandError(str(error)) from None
    return span.trace_id.hex()
