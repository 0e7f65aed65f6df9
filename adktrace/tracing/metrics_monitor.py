"""Serves the sidecar's metrics from inside the application."""

import os
import threading
from collections import deque
from time import time
from weakref import WeakKeyDictionary

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from adktrace.core.labels import REPLAY_LABEL
from adktrace.core.monitoring import Monitor, ReadonlyContext
from adktrace.core.pending_requests import PendingRequest, PendingSnapshot
from adktrace.core.steps import PermissionDetail, Step
from adktrace.metrics.aggregation import MetricAggregator
from adktrace.metrics.exposition import build_families
from adktrace.metrics.pending_approvals import build_approval_gauges
from adktrace.metrics.recording import MetricDelta, record_step_metrics
from adktrace.pricing.cost import calculate_cost
from adktrace.pricing.providers import remove_provider_prefix
from adktrace.semconv.step_record import StepRecord, parse_step_record
from adktrace.tracing.active_steps import SharedStepState, get_or_create_shared_state
from adktrace.tracing.attributes import build_end_attributes, get_duration_ns
from adktrace.tracing.config import get_application_provider, resolve_service_name
from adktrace.tracing.pending_requests import create_pending_request, sanitize_snapshot

_AGGREGATION_BATCH_SIZE = 128


class MetricsMonitor(Monitor):
    """Records step metrics in a prometheus-client registry, for use without a sidecar.

    Args:
        registry: Defaults to the registry that `prometheus_client.start_http_server` serves. Monitors may share one.
        service_name: The `service` label. Defaults to the service name of the step's span.
    """

    def __init__(self, registry: CollectorRegistry | None = None, *, service_name: str | None = None) -> None:
        self._collector = _get_or_register_collector(REGISTRY if registry is None else registry)
        self._service_name = service_name
        self._service_names_by_app: dict[str, str] = {}
        self._shared_states: dict[int, SharedStepState] = {}

    def on_start(self, ctx: ReadonlyContext, step: Step) -> None:
        """Mark the step as metered, so that a sidecar does not count its span again.

        Args:
            ctx: The context of the step.
            step: The step that is starting.
        """
        shared_state = self._shared_states[step.id] = get_or_create_shared_state(ctx, step)
        shared_state.is_metered = True

    def on_end(self, ctx: ReadonlyContext, step: Step) -> None:
        """Record the step's metrics, once per registry.

        Args:
            ctx: The context of the step.
            step: The step that has ended.
        """
        shared_state = self._shared_states.pop(step.id, None)
        if shared_state is None or self._collector in shared_state.collectors or REPLAY_LABEL in ctx.labels:
            return
        if (record := parse_step_record(shared_state.start_attributes | build_end_attributes(ctx, step))) is None:
            return
        shared_state.collectors += (self._collector,)
        if step.kind == "model":
            record.cost = calculate_cost(record, step.start_ns)
            record.model = remove_provider_prefix(record.model)
        service_name = shared_state.service_name
        if service_name is None or self._service_name:
            service_name = self._get_service_name(ctx.app_name)
        if type(step.detail) is PermissionDetail and step.detail.request_id:
            requests = self._collector.pending_requests.setdefault(
                (self._get_service_name(ctx.app_name), ctx.app_name), {}
            )
            if step.outcome == "suspended":
                requests[step.detail.request_id] = create_pending_request(ctx, step, step.detail)
            else:
                requests.pop(step.detail.request_id, None)
        span_contexts = [span.get_span_context() for span in shared_state.spans]
        trace_id = next((span.trace_id.to_bytes(16) for span in span_contexts if span.trace_flags.sampled), b"")
        self._collector.record_step(record, service_name, get_duration_ns(step), trace_id)

    def __adktrace_pending_requests__(self, ctx: ReadonlyContext, snapshot: PendingSnapshot) -> None:
        """Replace the application's pending requests, except newer ones. See `PENDING_REQUESTS_HOOK_NAME`."""
        key, pending_requests = (self._get_service_name(ctx.app_name), ctx.app_name), self._collector.pending_requests
        requests = [
            request
            for request in pending_requests.get(key, {}).copy().values()
            if request.created_at > snapshot.read_at
        ]
        requests += sanitize_snapshot(snapshot).requests
        pending_requests[key] = {request.request_id: request for request in requests}

    def _get_service_name(self, app_name: str) -> str:
        if app_name not in self._service_names_by_app:
            provider = None if self._service_name else get_application_provider()
            self._service_names_by_app[app_name] = resolve_service_name(provider, self._service_name, app_name)
        return self._service_names_by_app[app_name]


class _StepCollector(Collector):
    def __init__(self) -> None:
        self.reset_metrics()

    def reset_metrics(self) -> None:
        self._lock = threading.Lock()
        self._aggregator = MetricAggregator()
        self.pending_requests: dict[tuple[str, str], dict[str, PendingRequest]] = {}
        """By service and application, and then by request id."""
        self._pending_steps: deque[tuple[StepRecord, str, int, bytes]] = deque()

    def record_step(self, record: StepRecord, service_name: str, duration_ns: int, trace_id: bytes) -> None:
        """Queue `record` for aggregation, without waiting for a scrape that is in progress."""
        self._pending_steps.append((record, service_name, duration_ns, trace_id))
        if len(self._pending_steps) >= _AGGREGATION_BATCH_SIZE and self._lock.acquire(blocking=False):
            try:
                self._aggregate_pending_steps()
            finally:
                self._lock.release()

    def collect(self) -> list[Family]:
        now = time()
        groups = [
            (service, request.tool, request.created_at, 1)
            for (service, _), requests in self.pending_requests.copy().items()
            for request in requests.copy().values()
            if request.expires_at > now
        ]
        with self._lock:
            self._aggregate_pending_steps()
            return build_families(self._aggregator.get_series()) + build_approval_gauges(groups, now)

    def _aggregate_pending_steps(self) -> None:
        delta = MetricDelta()
        for _ in range(len(self._pending_steps)):
            record_step_metrics(delta, *self._pending_steps.popleft())
        self._aggregator.apply_delta(delta, time())


_collectors: WeakKeyDictionary[CollectorRegistry, _StepCollector] = WeakKeyDictionary()


def _get_or_register_collector(registry: CollectorRegistry) -> _StepCollector:
    new_collector = _StepCollector()
    collector = _collectors.setdefault(registry, new_collector)
    if collector is new_collector:
        registry.register(collector)
    return collector


def _reset_collectors_after_fork() -> None:
    # A forked child would report its parent's steps again, and may inherit a lock that another thread held.
    for collector in _collectors.values():
        collector.reset_metrics()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_collectors_after_fork)
