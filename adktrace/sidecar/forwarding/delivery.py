"""Delivers spans to one destination, with rate limiting, retries and bisection of rejected batches."""

import logging
import re
import threading
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from time import monotonic

from adktrace.core.backoff import Backoff
from adktrace.otlp.export_errors import ExportError
from adktrace.sidecar.forwarding.backlog import StoredSpan, apply_erasures
from adktrace.sidecar.forwarding.client import DestinationClient
from adktrace.sidecar.storage.base import ForwardingLog

logger = logging.getLogger(__name__)

BACKOFF = Backoff(initial_seconds=0.1, max_seconds=5.0)
MAX_CONSECUTIVE_REJECTIONS = 16
"""After this many consecutive spans were rejected individually, batches are no longer bisected."""

# Some services report an invalid key or a missing header with the status for invalid data.
_AUTH_ERROR_PATTERN = re.compile("key|token|credential|auth|header|tenant|project|dataset", re.IGNORECASE)
_HINTS = {
    "unauthorized": " Check its credentials in --forward-header.",
    "unsupported": " Check the scheme, port and path in --forward.",
}

type Batch = Sequence[StoredSpan]


class DeliveryAbortedError(Exception):
    """The sidecar is stopping. The undelivered spans are sent after its next start."""


class Action(Enum):
    """The response to a failed batch."""

    RETRY = auto()
    """Send the batch again after a backoff delay."""
    SPLIT = auto()
    """Send each half of the batch."""
    SKIP = auto()
    """Count the batch as `refused`, and continue."""
    PROBE_DESTINATION = auto()
    """Send an empty request. A healthy receiver accepts it, so a failure is not caused by the spans."""
    PROBE_LAST_SPAN = auto()
    """Send only the last span. If it is rejected too, the whole batch is assumed to be invalid."""


def classify_failure(
    error: ExportError, span_count: int, *, has_rejection_streak: bool, is_destination_healthy: bool = False
) -> Action:
    """Return the action for a batch of `span_count` spans that failed with `error`.

    Args:
        error: The failure of the batch.
        span_count: The size of the batch.
        has_rejection_streak: Whether `MAX_CONSECUTIVE_REJECTIONS` was reached.
        is_destination_healthy: Whether the destination accepted an empty request after `error`.
    """
    if error.failure == "too_large":
        return Action.SPLIT if span_count > 1 else Action.SKIP
    if error.failure not in ("bad_data", "rejected"):
        return Action.RETRY
    if not is_destination_healthy and (error.failure == "rejected" or _AUTH_ERROR_PATTERN.search(str(error))):
        return Action.PROBE_DESTINATION
    return Action.SPLIT if span_count > 1 and not has_rejection_streak else Action.PROBE_LAST_SPAN


def classify_last_span_failure(error: ExportError, *, has_rejection_streak: bool) -> Action:
    """Return the action for a batch whose last span failed with `error` when it was sent alone."""
    # A streak of unspecific errors indicates a broken destination, so the spans are retained.
    if error.failure == "bad_data" or (error.failure == "rejected" and not has_rejection_streak):
        return Action.SKIP
    return Action.SPLIT if error.failure == "too_large" else Action.RETRY


class Delivery:
    """Sends spans of `log` through `client` until each has a final result, or until `abort_event` is set.

    Attributes:
        last_error: The reason why delivery is currently failing, or None.
    """

    def __init__(self, log: ForwardingLog, client: DestinationClient, abort_event: threading.Event) -> None:
        self._log, self._client, self._abort_event = log, client, abort_event
        self._next_request_at = 0.0
        self._failure_count = 0
        self._consecutive_rejection_count = 0
        self._has_logged_outage = False
        self.last_error: str | None = None

    def deliver_spans(self, spans: Batch) -> Counter[str]:
        """Block until each of `spans` is `sent`, `refused` or `erased`, and return the count of each result.

        Raises:
            DeliveryAbortedError: `abort_event` was set.
        """
        results: Counter[str] = Counter()
        batch_stack = [spans]
        while batch_stack:
            if (batch := batch_stack.pop()) and (error := self._send_batch(batch, results)):
                batch_stack += reversed(self._handle_failure(error, batch, results))
        return results

    def _send_batch(self, batch: Batch, results: Counter[str]) -> ExportError | None:
        """Send `batch` when the rate limit allows. Return the error, or add the outcome to `results`."""
        if self._abort_event.wait(self._next_request_at - monotonic()):
            raise DeliveryAbortedError
        # A batch can wait for hours in retries.
        spans = [span for span in apply_erasures(self._log, batch) if span.raw]
        if batch and not spans:
            results["erased"] += len(batch)
            self.last_error = None
            return None
        # Idle time allows no burst, because Jaeger drops what overflows its queue and still responds with OK.
        self._next_request_at = monotonic() + len(spans) / self._client.spans_per_second
        try:
            rejected_count, message = self._client.send_spans(spans)
        except ExportError as error:
            return error
        results["erased"] += len(batch) - len(spans)
        results["sent"] += len(spans) - rejected_count
        if rejected_count:
            self._skip_spans(rejected_count, message, results)
        if batch:
            if self._has_logged_outage:
                logger.warning("%s accepts spans again.", self._client.name)
            self._failure_count = self._consecutive_rejection_count = 0
            self._has_logged_outage, self.last_error = False, None
        return None

    def _handle_failure(self, error: ExportError, batch: Batch, results: Counter[str]) -> list[Batch]:
        """Perform the action for the failed `batch`, and return the batches that remain to be sent, in order."""
        has_streak = self._consecutive_rejection_count >= MAX_CONSECUTIVE_REJECTIONS
        action = classify_failure(error, len(batch), has_rejection_streak=has_streak)
        if action is Action.PROBE_DESTINATION:
            if self._send_batch([], results):
                action = Action.RETRY
            else:
                action = classify_failure(
                    error, len(batch), has_rejection_streak=has_streak, is_destination_healthy=True
                )
        if action is Action.PROBE_LAST_SPAN:
            if (probe_error := self._send_batch(batch[-1:], results)) is None:
                return [batch[:-1]]
            error, action = probe_error, classify_last_span_failure(probe_error, has_rejection_streak=has_streak)
            if action is Action.SKIP:
                self._consecutive_rejection_count += len(batch)
        if action is Action.SPLIT:
            return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        if action is Action.SKIP:
            self._skip_spans(len(batch), error, results)
            return []
        self._schedule_retry(error)
        return [batch]

    def _skip_spans(self, span_count: int, reason: object, results: Counter[str]) -> None:
        results["refused"] += span_count
        self.last_error = None
        logger.warning("%s rejected spans, which are skipped: %s", self._client.name, self._client.format_error(reason))

    def _schedule_retry(self, error: ExportError) -> None:
        if self._abort_event.is_set():
            raise DeliveryAbortedError
        self._failure_count += 1
        reason = self._client.format_error(error).rstrip(". \n")
        self.last_error = f"{reason}.{_HINTS.get(error.failure, '')}"
        # A single transient failure is usually a restart or brief overload, and the next attempt succeeds.
        if not self._has_logged_outage and (self._failure_count > 1 or error.failure != "transient"):
            self._has_logged_outage = True
            logger.warning("Cannot forward to %s, so its spans wait on disk: %s", self._client.name, self.last_error)
        delay_seconds = max(BACKOFF.compute_delay(self._failure_count), error.retry_after_seconds or 0)
        self._next_request_at = max(self._next_request_at, monotonic() + delay_seconds)
