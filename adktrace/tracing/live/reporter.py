"""Sends a snapshot of the open steps once per second, while there are any."""

from time import monotonic
from typing import override

from adktrace.core.ids import generate_id
from adktrace.otlp.export_errors import ExportError
from adktrace.otlp.pod_name import detect_pod_name
from adktrace.semconv.pending_snapshots import MAX_SNAPSHOTS, ReportedSnapshot
from adktrace.tracing.active_steps import ActiveStep, SessionWait
from adktrace.tracing.config import ExportConfig
from adktrace.tracing.export.fork_lock import fork_lock
from adktrace.tracing.export.safe_logging import logger
from adktrace.tracing.export.worker import ExportWorker

SEND_TIMEOUT_SECONDS = 3.0
PAUSE_AFTER_REJECTION_SECONDS = 600.0


class LiveReporter(ExportWorker):
    """Reports the open steps of `service_name` to `config.logs_endpoint`, if the receiver is a sidecar.

    Attributes:
        active_steps: The open steps by id. Monitors add and remove entries, which is the only cost of a short step.
        session_waits: The turns that wait for their session, by an id that no step has.
        pending_snapshots: By application, the pending requests that the next report includes.
    """

    def __init__(self, config: ExportConfig, service_name: str) -> None:
        self._service_name = service_name
        super().__init__(config, "adktrace-logs")

    @property
    @override
    def pending_count(self) -> int:
        # Without a final report, the sidecar would mark the steps of a process that exited normally as lost.
        return int(bool(self._reported_ids - self.active_steps.copy().keys() - self.session_waits.copy().keys()))

    @override
    def _initialize_state(self) -> None:
        super()._initialize_state()
        self.active_steps: dict[int, ActiveStep] = {}
        self.session_waits: dict[int, SessionWait] = {}
        self.pending_snapshots: dict[str, ReportedSnapshot] = {}
        self._process_id = generate_id()
        self._sequence_number = 0
        self._reported_ids: set[int] = set()
        """The steps that the receiver may consider open."""
        self._paused_until = 0.0

    @override
    def _run_loop(self) -> None:
        with fork_lock:
            from adktrace.semconv.live_report import REPORT_INTERVAL_SECONDS, LiveReport, encode_report
            from adktrace.tracing.live.snapshot import MIN_AGE_SECONDS, SnapshotBuilder, build_waiting_step

        snapshot_builder, pod = SnapshotBuilder(), detect_pod_name()
        while True:
            self._wait_for_wake(REPORT_INTERVAL_SECONDS)
            if self._is_stopped:
                return
            now = monotonic()
            if now < self._paused_until or self.is_other_receiver:
                continue
            active_steps = self.active_steps.copy()
            waits = {
                key: wait for key, wait in self.session_waits.copy().items() if now - wait.started_at >= MIN_AGE_SECONDS
            }
            try:
                live_steps = snapshot_builder.build_snapshot(list(active_steps.values()), now)
                live_steps[:0] = [build_waiting_step(wait, now) for wait in waits.values()]
                snapshots = [self.pending_snapshots.pop(app) for app in list(self.pending_snapshots)[:MAX_SNAPSHOTS]]
                if (live_steps or snapshots or self._reported_ids) and self._is_receiver_sidecar():
                    self._sequence_number += 1
                    report = LiveReport(
                        self._process_id,
                        self._sequence_number,
                        self._service_name,
                        live_steps,
                        pod=pod,
                        pending_snapshots=snapshots,
                    )
                    step_ids = {key for key, step in active_steps.items() if now - step.started_at >= MIN_AGE_SECONDS}
                    self._send_report(encode_report(report).SerializeToString(), step_ids | waits.keys())
            except Exception as error:  # noqa: BLE001 - The thread must survive every failure.
                reason = self._config.logs_endpoint.mask_secrets(repr(error))
                logger.debug("Could not report live steps to %s: %s", self._config, reason)
            # Do not retain ended steps during the wait.
            del active_steps, waits

    def _is_receiver_sidecar(self) -> bool:
        if not (is_sidecar := self._identify_sidecar()):
            self._reported_ids = set()
        return is_sidecar

    def _send_report(self, request: bytes, step_ids: set[int]) -> None:
        previous_ids = self._reported_ids
        self._reported_ids = previous_ids | step_ids
        try:
            self._send_request(self._config.logs_endpoint, request, SEND_TIMEOUT_SECONDS)
        except ExportError as error:
            self._reported_ids = previous_ids
            if not self._config.logs_endpoint.is_retryable(error):
                self._paused_until = monotonic() + PAUSE_AFTER_REJECTION_SECONDS
                self._reported_ids = set()
            raise
        self._reported_ids = step_ids
