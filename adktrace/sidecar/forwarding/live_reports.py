"""Forwards live reports, lost turns and the sampling ratio to a destination that identifies itself as a server."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from math import inf
from operator import attrgetter
from time import monotonic

from adktrace.otlp.client import create_transport
from adktrace.otlp.export_errors import ExportError
from adktrace.otlp.identification import IDENTIFY_SERVER_REQUEST, IDENTIFY_SERVER_RESPONSE
from adktrace.otlp.transport import GRPC_LOGS_PATH, HTTP_LOGS_PATH, HTTP_TRACES_PATH, Endpoint, Transport
from adktrace.semconv.live_report import LOST_TURN_EVENT_NAME, RUNNING, LiveReport, LiveStep, encode_report
from adktrace.semconv.sampling_notice import SamplingNotice, encode_notice
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.config import SidecarSettings
from adktrace.sidecar.forwarding.delivery import BACKOFF
from adktrace.sidecar.forwarding.sampling import is_in_sample
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.live.processes import ProcessState
from adktrace.sidecar.storage.base import Store
from adktrace.sidecar.storage.turn_summary import Turn
lazy from adktrace.otlp.pod_name import detect_pod_name

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 0.5
LOST_TURNS_INTERVAL_SECONDS = 5.0
NOTICE_INTERVAL_SECONDS = 30.0
IDENTITY_TTL_SECONDS = 60.0
"""How long a destination that is not a server receives no further identification request."""

_TIMEOUT_SECONDS = 10
_MAX_REQUEST_BYTES = 1 << 20
_MAX_LOST_TURNS_PER_PASS = 200


class LiveForwarder:
    """Sends to the OTLP receiver at `endpoint` what spans do not contain. Any other receiver gets only empty exports.

    Live reports are sent from memory. Lost turns are read from `store`, so they survive an outage and a restart.
    """

    def __init__(self, store: Store, live_steps: LiveSteps, endpoint: Endpoint, settings: SidecarSettings) -> None:
        self._store, self._live_steps, self._endpoint, self._settings = store, live_steps, endpoint, settings
        self._sent_sequences: dict[str, int] = {}
        self._sent_lost_ids: set[str] = set()
        self._lost_turns_due_at = 0.0
        self._notice_due_at = 0.0 if settings.sample < 1 else inf

    def run_loop(self, stop_event: threading.Event) -> None:
        """Forward until `stop_event` is set, and then once more."""
        is_http = self._endpoint.protocol == "http"
        logs_path = self._endpoint.path.replace(HTTP_TRACES_PATH, HTTP_LOGS_PATH) if is_http else GRPC_LOGS_PATH
        with (
            closing(create_transport(replace(self._endpoint, use_gzip=False))) as traces_transport,
            closing(create_transport(replace(self._endpoint, path=logs_path))) as logs_transport,
        ):
            delay_seconds, failure_count, is_stopping = INTERVAL_SECONDS, 0, False
            while not is_stopping:
                is_stopping = stop_event.wait(delay_seconds)
                try:
                    delay_seconds, failure_count = self._forward_changes(traces_transport, logs_transport), 0
                except Exception as error:  # noqa: BLE001 - The thread must survive every failure.
                    failure_count += 1
                    delay_seconds = max(INTERVAL_SECONDS, BACKOFF.compute_delay(failure_count))
                    # The forwarder of spans reports an outage of the destination.
                    level = logging.DEBUG if is_stopping or isinstance(error, ExportError) else logging.ERROR
                    reason = self._endpoint.mask_secrets(repr(error))
                    logger.log(level, "Could not forward live steps to %s: %s", self._endpoint, reason)

    def _forward_changes(self, traces_transport: Transport, logs_transport: Transport) -> float:
        """Send what the destination lacks if it is a server, and return the delay until the next call."""
        now, processes = monotonic(), self._live_steps.list_processes()
        sequences = {process.report.process_id: process.report.sequence for process in processes}
        changed_ids = {id for id, sequence in sequences.items() if sequence != self._sent_sequences.get(id)}
        lost_ids, is_notice_due = self._find_unsent_lost_ids(now), now >= self._notice_due_at
        if not (changed_ids or lost_ids or is_notice_due):
            return INTERVAL_SECONDS
        # The identity is checked every time, because the server's successor at the address must get no log records.
        if not _identify_server(traces_transport):
            return IDENTITY_TTL_SECONDS
        pod, unix_time = detect_pod_name(), self._store.options.clock()
        messages = [encode_notice(SamplingNotice(pod, self._settings.sample))] if is_notice_due else []
        messages += [
            encode_report(self._prepare_report(process, pod))
            for process in processes
            if process.report.process_id in changed_ids
        ]
        messages += [
            encode_report(_create_lost_turn_report(turn, unix_time), LOST_TURN_EVENT_NAME)
            for turn in self._store.load_turns(lost_ids).values()
            if turn.lost_steps
        ]
        for request in _join_requests([message.SerializeToString() for message in messages]):
            logs_transport.send(request, _TIMEOUT_SECONDS)
        self._sent_sequences = sequences
        self._sent_lost_ids.update(lost_ids)
        if is_notice_due:
            self._notice_due_at = now + NOTICE_INTERVAL_SECONDS
        return INTERVAL_SECONDS

    def _find_unsent_lost_ids(self, now: float) -> list[str]:
        if now < self._lost_turns_due_at:
            return []
        lost_ids = self._store.list_lost_turn_ids()
        self._sent_lost_ids.intersection_update(lost_ids)
        unsent_ids = [id for id in lost_ids if id not in self._sent_lost_ids]
        if not unsent_ids:
            self._lost_turns_due_at = now + LOST_TURNS_INTERVAL_SECONDS
        return unsent_ids[:_MAX_LOST_TURNS_PER_PASS]

    def _prepare_report(self, process: ProcessState, pod: str) -> LiveReport:
        report, settings = process.report, self._settings
        turn_ids = {step.turn_id for step in report.steps}
        slow_ids = {step.turn_id for step in report.steps if step.age_seconds >= settings.sample_slow}
        return replace(
            report,
            pod=report.pod or pod,
            delay_seconds=monotonic() - process.last_received_at,
            unsampled_turn_ids=frozenset(id for id in turn_ids - slow_ids if not is_in_sample(id, settings.sample)),
        )


def _identify_server(transport: Transport) -> bool:
    """Return whether `transport` leads to a server, or raise ExportError if the receiver is unavailable."""
    try:
        return transport.send(IDENTIFY_SERVER_REQUEST, _TIMEOUT_SECONDS) == IDENTIFY_SERVER_RESPONSE
    except ExportError as error:
        if error.failure == "transient":
            raise
        return False


def _create_lost_turn_report(turn: Turn, unix_time: float) -> LiveReport:
    """Return the last report of the lost `turn`, with its delay at `unix_time`."""
    steps = [
        LiveStep(
            step=step.step,
            name=step.name,
            status=RUNNING,
            age_seconds=(step.end_ns - step.start_ns) / NANOSECONDS_PER_SECOND,
            trace_id=step.trace_id,
            span_id=step.span_id,
            parent_span_id=step.parent_span_id,
            turn_id=turn.turn_id,
            invocation_id=step.invocation_id,
            session_id=turn.session_id,
            user_id=turn.user_id,
            agent=step.agent,
            origin=step.origin,
            location=step.location,
        )
        for step in sorted(turn.lost_steps, key=attrgetter("start_ns"))
    ]
    delay_seconds = max(0.0, unix_time - turn.lost_steps[0].end_ns / NANOSECONDS_PER_SECOND)
    return LiveReport(turn.turn_id, 0, turn.service, steps, delay_seconds=delay_seconds)


def _join_requests(requests: list[bytes]) -> Iterator[bytes]:
    """Merge serialized `requests` by concatenation, up to _MAX_REQUEST_BYTES. A larger one remains separate."""
    joined = bytearray()
    for request in requests:
        if joined and len(joined) + len(request) > _MAX_REQUEST_BYTES:
            yield joined.take_bytes()
        joined += request
    if joined:
        yield joined.take_bytes()
