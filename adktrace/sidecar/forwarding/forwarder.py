"""Forwards from the store with one thread and one cursor per destination."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from time import monotonic

from adktrace.sidecar.config import SidecarSettings
from adktrace.sidecar.forwarding.backlog import Backlog, CheckpointWriter, split_into_requests
from adktrace.sidecar.forwarding.client import DestinationClient
from adktrace.sidecar.forwarding.delivery import BACKOFF, Delivery
from adktrace.sidecar.forwarding.live_reports import LiveForwarder
from adktrace.sidecar.forwarding.sampling import Sampler
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.storage.base import Checkpoint, CorruptionError, Store

logger = logging.getLogger(__name__)

BATCH_DELAY_SECONDS = 0.25
"""How long spans accumulate for one request when the backlog is empty."""
MAX_REQUEST_SPANS = 500


@contextmanager
def run_forwarders(
    store: Store, settings: SidecarSettings, stop_seconds: float, live_steps: LiveSteps | None = None
) -> Iterator[Callable[[], dict[str, str]]]:
    """Forward to `settings.forward` during the block, and for up to `stop_seconds` after it.

    The reports in `live_steps` go to the destinations that are servers.

    Yields:
        A function that returns the last error of each failing destination, by name.

    Raises:
        StartupError: `settings.forward_ca` is invalid.
    """
    drain_event, abort_event = threading.Event(), threading.Event()
    with ExitStack() as cleanup:
        threads, deliveries = [], {}
        for destination in settings.forward:
            client = cleanup.enter_context(closing(DestinationClient(destination, settings)))
            store.register_destination(client.name)
            forwarder = Forwarder(store, client, settings, drain_event, abort_event)
            deliveries[client.name] = forwarder.delivery
            threads.append(threading.Thread(target=forwarder.run_loop, name="forwarder", daemon=True))
            if live_steps and client.is_otlp:
                run_loop = LiveForwarder(store, live_steps, client.endpoint, settings).run_loop
                threads.append(threading.Thread(target=run_loop, args=[drain_event], name="forward-live", daemon=True))
        for thread in threads:
            thread.start()
        try:
            yield lambda: {name: error for name, delivery in deliveries.items() if (error := delivery.last_error)}
        finally:
            # An interrupted request would be sent twice, so half of the time is reserved for the last one to complete.
            for event in (drain_event, abort_event):
                event.set()
                deadline = monotonic() + stop_seconds / 2
                for thread in threads:
                    thread.join(deadline - monotonic())


class Forwarder:
    """Reads, samples and delivers the backlog of `client`'s destination, and checkpoints its cursor."""

    def __init__(
        self,
        store: Store,
        client: DestinationClient,
        settings: SidecarSettings,
        drain_event: threading.Event,
        abort_event: threading.Event,
    ) -> None:
        self._name, self._drain_event, self._abort_event = client.name, drain_event, abort_event
        self._backlog = Backlog(store, store.get_cursor(client.name))
        self._checkpoints = CheckpointWriter(store, client.name)
        self._sampler = Sampler(store, self._checkpoints, settings.sample, settings.sample_slow)
        self.delivery = Delivery(store, client, abort_event)
        self._max_request_spans = max(1, min(MAX_REQUEST_SPANS, client.spans_per_second // 10))

    def run_loop(self) -> None:
        """Forward until `abort_event` is set, or until `drain_event` is set and no span is ready."""
        while not self._abort_event.is_set():
            is_draining, delay_seconds = self._drain_event.is_set(), BATCH_DELAY_SECONDS
            try:
                if self._checkpoints.poll_commits() and self._forward_batch():
                    continue
            except Exception as error:  # noqa: BLE001 - The thread must survive every failure.
                if self._abort_event.is_set():
                    return
                logger.error("Forwarding to %s failed, and will be retried: %r", self._name, error)
                delay_seconds = BACKOFF.max_seconds
            if is_draining:
                return
            self._drain_event.wait(delay_seconds)

    def _forward_batch(self) -> bool:
        """Forward the oldest spans of the backlog, and return whether more are ready."""
        try:
            spans = self._backlog.peek_spans(self._max_request_spans)
        except CorruptionError as error:
            position, lost_count = self._backlog.skip_corrupt_batch()
            logger.error("%d spans are lost and cannot be forwarded to %s. %s", lost_count, self._name, error)
            self._checkpoints.add_checkpoint(Checkpoint(position, {"expired": lost_count}))
            return True
        decision = self._sampler.sample_spans(spans)
        if not decision.decided_count:
            return False
        backfilled_count = sum(
            self.delivery.deliver_spans(batch)["sent"]
            for batch in split_into_requests(decision.backfilled_spans, self._max_request_spans)
        )
        results = self.delivery.deliver_spans(decision.spans)
        results["sampled_out"] = decision.decided_count - len(decision.spans)
        self._backlog.remove_spans(decision.decided_count)
        position = spans[decision.decided_count - 1].position
        self._checkpoints.add_checkpoint(Checkpoint(position, +results, decision.trace_ids, backfilled_count))
        return decision.decided_count == len(spans) and self._backlog.has_buffered_spans
