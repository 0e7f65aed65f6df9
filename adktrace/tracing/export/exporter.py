"""Queues encoded spans, and sends them in batches until the receiver accepts or permanently rejects them."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, override

from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from adktrace.core.backoff import Backoff
from adktrace.core.rate_limited_logging import RateLimitedLogger
from adktrace.otlp.export_errors import ExportError
from adktrace.redaction.sanitize import sanitize_text
from adktrace.semconv.attributes import SCOPE
from adktrace.tracing.config import ExportConfig
from adktrace.tracing.export.encoding import truncate_attributes, write_attributes
from adktrace.tracing.export.fork_lock import fork_lock
from adktrace.tracing.export.safe_logging import logger
from adktrace.tracing.export.worker import POLL_INTERVAL_SECONDS, ExportWorker, suspend_thread_after_fork

MAX_QUEUE_BYTES = 64 * 2**20
MAX_BATCH_BYTES = 2**20
SCHEDULE_DELAY_SECONDS = 0.03
"""How long a span waits for others to share its request. It must leave the process within 100 ms."""

_BACKOFF = Backoff(initial_seconds=0.05, max_seconds=1.0)
_MAX_LOGGED_ERROR_LENGTH = 200
_IDLE_INTERVAL_SECONDS = 10.0


@dataclass(unsafe_hash=True, slots=True)
class ResourceKey:
    """A resource as a dictionary key. Its `attributes` may have unhashable values, so only equality uses them."""

    attributes: Mapping[str, Any] = field(hash=False)


class BatchExporter(ExportWorker):
    """Exports the spans of one `resource` to `config.traces_endpoint`.

    Attributes:
        dropped_count: The number of spans that were dropped in this process.
    """

    _queued_bytes: int
    _enqueued_count: int
    _is_idle: bool

    def __init__(self, config: ExportConfig, resource: ResourceKey) -> None:
        self._resource = resource.attributes
        super().__init__(config, "adktrace-traces")

    @property
    @override
    def pending_count(self) -> int:
        return self._enqueued_count - self._completed_count

    def enqueue_span(self, span: bytes) -> None:
        """Queue the serialized `span`, or drop it if the queue is full. This never waits for the network."""
        with self._lock:
            if self._queued_bytes + len(span) > MAX_QUEUE_BYTES:
                self._record_drop(1, "the queue is full")
                return
            self._queue.append(span)
            self._queued_bytes += len(span)
            self._enqueued_count += 1
        if self._is_idle:
            self._is_idle = False
            self.start_thread()
            self._enqueue_signals.put(None)

    def wait_for_export(self, deadline: float) -> bool:
        """Wait until `monotonic()` reaches `deadline` for the queued spans, and return whether all were processed."""
        target_count = self._enqueued_count
        while self.pending_count and self._completed_count < target_count:
            if monotonic() >= deadline:
                return False
            time.sleep(POLL_INTERVAL_SECONDS)
        return True

    @override
    def stop_thread(self) -> None:
        super().stop_thread()
        self._enqueue_signals.put(None)
        if pending_count := self.pending_count:
            self._record_drop(pending_count, "the process exited before the receiver accepted them")
        self._rate_limited_logger.reset()
        self._log_drops()

    @override
    def _initialize_state(self) -> None:
        super()._initialize_state()
        self._lock = threading.RLock()
        self._queue: deque[bytes] = deque()
        # Unlike `Event.set`, `put` is reentrant, and the garbage collector can end a span on the waiting thread.
        self._enqueue_signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_idle = True
        self._queued_bytes = 0
        self._enqueued_count = self._completed_count = 0
        self._max_batch_bytes = MAX_BATCH_BYTES
        self._rate_limited_logger = RateLimitedLogger(logger)
        self._logged_drop_count = 0
        self._drop_reason = ""
        self.dropped_count = 0

    @override
    def _run_loop(self) -> None:
        failure_count = 0
        while not self._is_stopped:
            try:
                self._get_transport(self._config.traces_endpoint)
                if not failure_count:
                    self._wait_for_spans()
                self._send_queued_spans()
                failure_count = 0
            except Exception as error:  # noqa: BLE001 - The thread must survive every failure.
                failure_count += 1
                if isinstance(error, ExportError) and error.retry_after_seconds:
                    with suspend_thread_after_fork():
                        time.sleep(error.retry_after_seconds)
                    continue
                # A single failure is usually a restart of the receiver, and the next attempt succeeds.
                if failure_count > 1 and not self._is_stopped:
                    self._log_unavailable(error)
            self._log_drops()
            if failure_count:
                self._wait_for_wake(_BACKOFF.compute_delay(failure_count))

    def _wait_for_spans(self) -> None:
        """Return `SCHEDULE_DELAY_SECONDS` after the queue has a span, or earlier for a flush."""
        self._is_idle = True
        # Drops that the rate limit has kept out of the log are logged by a later iteration.
        with suspend_thread_after_fork(), suppress(queue.Empty):
            self._enqueue_signals.get(block=not self._queue, timeout=_IDLE_INTERVAL_SECONDS)
        self._wait_for_wake(SCHEDULE_DELAY_SECONDS)

    def _send_queued_spans(self) -> None:
        """Send the spans that are queued now. Later spans are included only if they fill a batch."""
        target_count = self._enqueued_count
        while not self._is_stopped and (
            self._completed_count < target_count or self._queued_bytes >= self._max_batch_bytes
        ):
            batch, batch_bytes = self._take_batch()
            try:
                self._send_batch(batch)
            except ExportError as error:
                if error.failure == "too_large" and len(batch) > 1:
                    self._max_batch_bytes = batch_bytes // 2
                    self._queue.extendleft(reversed(batch))
                    continue
                if self._config.traces_endpoint.is_retryable(error):
                    self._queue.extendleft(reversed(batch))
                    raise
                advice = ". Set ADKTRACE_TOKEN to the sidecar's token" if error.failure == "unauthorized" else ""
                self._record_drop(len(batch), f"the receiver responded with {self._format_error(error)}{advice}")
            except Exception as error:  # noqa: BLE001 - A batch that cannot be sent must not block the queue.
                self._record_drop(len(batch), f"the request failed with {self._format_error(repr(error))}")
            with self._lock:
                self._queued_bytes -= batch_bytes
                self._completed_count += len(batch)

    def _take_batch(self) -> tuple[list[bytes], int]:
        batch: list[bytes] = []
        batch_bytes = 0
        while self._queue and (not batch or batch_bytes + len(self._queue[0]) <= self._max_batch_bytes):
            batch.append(self._queue.popleft())
            batch_bytes += len(batch[-1])
        return batch, batch_bytes

    def _send_batch(self, batch: list[bytes]) -> None:
        # TracesData has the wire format of ExportTraceServiceRequest, and does not import the service's module.
        request = TracesData()
        resource_spans = request.resource_spans.add()
        write_attributes(resource_spans.resource.attributes, self._resource)
        scope_spans = resource_spans.scope_spans.add()
        scope_spans.scope.name = SCOPE
        add_span = scope_spans.spans.add
        for span in batch:
            add_span().MergeFromString(span)
        self._truncate_attributes(scope_spans.spans)
        if response := self._send_request(self._config.traces_endpoint, request.SerializeToString()):
            with fork_lock:
                from adktrace.otlp.client import parse_partial_success
            rejected_count, message = parse_partial_success(response, len(batch))
            if rejected_count:
                self._record_drop(rejected_count, f"the receiver rejected them: {self._format_error(message)}")

    def _truncate_attributes(self, spans: Any) -> None:
        max_length, max_event_length = self._config.max_attribute_length, self._config.max_event_attribute_length
        if max_length is None:
            return
        is_sidecar = self._identify_sidecar()
        for span in spans:
            truncate_attributes(span.attributes, max_length, exempt_identifiers=is_sidecar)
            for item in (*span.events, *span.links):
                truncate_attributes(item.attributes, max_event_length, exempt_identifiers=is_sidecar)

    def _format_error(self, error: object) -> str:
        return sanitize_text(self._config.traces_endpoint.mask_secrets(str(error)), _MAX_LOGGED_ERROR_LENGTH)

    def _record_drop(self, span_count: int, reason: str) -> None:
        with self._lock:
            self.dropped_count += span_count
            self._drop_reason = reason

    def _log_unavailable(self, error: Exception) -> None:
        self._rate_limited_logger.log(
            "unavailable",
            logging.WARNING,
            "Cannot send spans to %s, and will keep trying. Is `adktrace sidecar` running there? %s",
            self._config,
            self._format_error(error),
        )

    def _log_drops(self) -> None:
        total_count = self.dropped_count
        if total_count > self._logged_drop_count and self._rate_limited_logger.log(
            "dropped",
            logging.WARNING,
            "Dropped %d spans for %s (%d in total): %s.",
            total_count - self._logged_drop_count,
            self._config,
            total_count,
            self._drop_reason,
        ):
            self._logged_drop_count = total_count
