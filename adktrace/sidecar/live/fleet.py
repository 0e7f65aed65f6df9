"""The open steps of a whole fleet, as every replica of a server shows them."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import override

import orjson

from adktrace.semconv.live_report import LiveReport, format_report, parse_report
from adktrace.sidecar.live.processes import LOST_RETENTION_SECONDS, ProcessRegistry, ProcessState
from adktrace.sidecar.live.replicas import ReplicaChannel
from adktrace.sidecar.live.steps import LiveSteps
from adktrace.sidecar.live.turns import create_running_turn
from adktrace.sidecar.storage.base import TraceStore
from adktrace.sidecar.storage.erasure import get_stored_user_ids
from adktrace.sidecar.storage.shared_entries import SharedEntry


class FleetLiveSteps(LiveSteps):
    """Publishes the reports that this replica receives to `channel`, and tracks those that any replica published."""

    update_interval_seconds = 0.5
    # A report passes through a sidecar and two replicas, each of which delays it.
    report_timeout_seconds = 8.0
    max_bytes = 256 << 20

    def __init__(self, store: TraceStore, channel: ReplicaChannel) -> None:
        super().__init__(store)
        self._channel = channel
        self._unpublished = ProcessRegistry(self.max_bytes)
        self._publish_lock = threading.Lock()
        channel.add_subscriber("live_report", self._receive_entries)

    @override
    def add_report(self, report: LiveReport) -> None:
        with self._lock:
            self._unpublished.add_report(report, self._clock())

    def record_lost_turns(self, reports: Sequence[LiveReport]) -> None:
        """Store a lost turn for each of `reports`, whose steps are one turn's, and return once that is durable."""
        turns = [
            create_running_turn(ProcessState(report, -report.delay_seconds, 0), list(report.steps), 0.0)
            for report in reports
            if report.steps and report.steps[0].turn_id
        ]
        if turns:
            self._store.record_lost_turns(turns).result()

    def exchange_reports(self) -> None:
        """Publish the received reports, and read those of all replicas. Raise UnavailableError."""
        with self._publish_lock:
            with self._lock:
                processes = self._unpublished.list_processes()
            turn_ids = {step.turn_id for process in processes for step in process.report.steps}
            erased_ids = self._store.find_erased_turn_ids(turn_ids) if turn_ids else set()
            self._channel.exchange_entries([self._create_entry(process, erased_ids) for process in processes])
            with self._lock:
                self._unpublished.remove_processes(processes)

    @override
    def record_user_turns(self, user_id: str) -> None:
        self.exchange_reports()
        super().record_user_turns(user_id)

    @override
    def remove_erased_steps(self, user_id: str) -> None:
        super().remove_erased_steps(user_id)
        substrings = [f'"user_id":{orjson.dumps(id).decode()}' for id in get_stored_user_ids(user_id)]
        with self._publish_lock:
            self._channel.table.delete_entries("live_report", substrings)

    @override
    def update_statuses(self) -> None:
        # If this fails, no step is marked as lost: the reports may be in storage that cannot be read.
        self.exchange_reports()
        # Another replica may have erased a user.
        self._remove_erased_turns()
        super().update_statuses()

    @override
    def _get_store_version(self, now: float) -> float:
        # Any replica may have stored spans.
        return now

    def _create_entry(self, process: ProcessState, erased_ids: set[str]) -> SharedEntry:
        steps = [step for step in process.report.steps if step.turn_id not in erased_ids]
        report = replace(process.report, steps=steps, delay_seconds=0.0)
        # The JSON contains no newline.
        value = f"{format_report(report)}\n{report.service}"
        age_seconds = self._clock() - process.last_received_at
        return SharedEntry(
            "live_report", report.process_id, value, LOST_RETENTION_SECONDS, report.sequence, age_seconds
        )

    def _receive_entries(self, entries: Sequence[SharedEntry]) -> None:
        now = self._clock()
        sequences = {process.report.process_id: process.report.sequence for process in self.list_processes()}
        for entry in entries:
            body, _, service = entry.value.partition("\n")
            if entry.version > sequences.get(entry.key, -1) and (report := parse_report(body, service)):
                self.approvals.add_report(report)
                with self._lock:
                    self._processes.add_report(report, now - entry.age_seconds)
