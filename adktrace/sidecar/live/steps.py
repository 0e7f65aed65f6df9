"""Tracks open steps from live reports, and detects processes that stop reporting."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Self

from prometheus_client.metrics_core import Metric as Family

from adktrace.metrics.aggregation import MAX_LABEL_LENGTH
from adktrace.metrics.definitions import OLDEST_OPEN_STEP, OPEN_STEPS
from adktrace.metrics.exposition import create_family
from adktrace.otlp.errors import UnavailableError
from adktrace.semconv.live_report import LOST, LiveReport, LiveStep
from adktrace.semconv.values import OTHER, UNKNOWN
from adktrace.sidecar.live.approvals import PendingApprovals
from adktrace.sidecar.live.processes import ProcessRegistry, ProcessState
from adktrace.sidecar.live.turns import TurnStatusRecorder, create_running_turn, filter_open_steps
from adktrace.sidecar.storage.base import CorruptionError, TraceStore
from adktrace.sidecar.storage.erasure import get_stored_user_ids

logger = logging.getLogger(__name__)

_RECHECK_INTERVAL_SECONDS = 1.0
_get_constant_fields = attrgetter(*(field.name for field in fields(LiveStep)[4:]))


@dataclass(frozen=True, slots=True)
class OpenStep(LiveStep):
    """A reported step, with its current status and age."""

    service: str = ""
    pod: str = ""
    lost_seconds: float = 0.0
    """The time since the last report of a lost process. It is included in `age_seconds`."""


class LiveSteps:
    """The open steps of all processes. It is thread-safe. In a `with` block, a thread calls `update_statuses`."""

    update_interval_seconds = 0.25
    report_timeout_seconds = 4.0
    """A process's steps are lost if it sends no report for this long."""
    max_bytes = 32 << 20

    def __init__(self, store: TraceStore, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._clock = store, clock
        self._lock = threading.Lock()
        self._processes = ProcessRegistry(self.max_bytes)
        self.approvals = PendingApprovals(store)
        self._status_recorder = TurnStatusRecorder(store)
        self._checked_version, self._checked_at = 0.0, clock()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_update_loop, name="live-steps", daemon=True)

    def add_report(self, report: LiveReport) -> None:
        """Replace the steps of the reporting process with those in `report`, except the steps of erased turns."""
        self.approvals.add_report(report)
        # The lock covers the lookup, so that a concurrent `remove_erased_steps` cannot miss this report.
        with self._lock:
            erased_ids = self._store.find_erased_turn_ids({step.turn_id for step in report.steps})
            steps = [step for step in report.steps if step.turn_id not in erased_ids]
            self._processes.add_report(replace(report, steps=steps), self._clock())

    def record_user_turns(self, user_id: str) -> None:
        """Store the turns in which `user_id` has a step, so that an erasure also finds those that have just started."""
        user_ids, now = get_stored_user_ids(user_id), self._clock()
        turns = [
            create_running_turn(process, [step], now)
            for process in self.list_processes()
            for step in process.report.steps
            if step.turn_id and step.user_id in user_ids
        ]
        self._store.record_running_turns(turns).result()

    def remove_erased_steps(self, user_id: str) -> None:
        """Remove the steps of erased turns, after the erasure of `user_id`."""
        self._remove_erased_turns()

    def list_processes(self) -> list[ProcessState]:
        """Return the latest report of every process."""
        with self._lock:
            return self._processes.list_processes()

    def list_steps(self) -> list[OpenStep]:
        """Return the open and lost steps, oldest first."""
        processes, now = self.list_processes(), self._clock()
        steps = [
            OpenStep(
                step.step,
                step.name,
                LOST if process.is_lost else step.status,
                round(step.age_seconds + now - process.last_received_at, 3),
                *_get_constant_fields(step),
                service=process.report.service or UNKNOWN,  # type: ignore[misc]
                pod=process.report.pod,
                lost_seconds=round(now - process.last_received_at, 3) if process.is_lost else 0.0,
            )
            for process in processes
            for step in process.report.steps
        ]
        return sorted(steps, key=attrgetter("age_seconds"), reverse=True)

    def build_gauges(self) -> list[Family]:
        """Return the metric families for the number of open steps and the age of the oldest."""
        processes, now = self.list_processes(), self._clock()
        services = sorted({_get_service_label(process) for process in processes if not process.is_idle})
        tracked_services = set(services[: self._store.options.max_label_values])
        counts: Counter[tuple[str, str, str]] = Counter()
        max_ages: dict[tuple[str, str, str], float] = {}
        for process in processes:
            service = _get_service_label(process) if _get_service_label(process) in tracked_services else OTHER
            for step in process.report.steps:
                key = (service, step.step, LOST if process.is_lost else step.status)
                counts[key] += 1
                max_ages[key] = max(max_ages.get(key, 0), round(step.age_seconds + now - process.last_received_at, 3))
            for kind, status, step_count in process.report.omitted:
                counts[service, kind, LOST if process.is_lost else status] += step_count
        families = [create_family(OPEN_STEPS), create_family(OLDEST_OPEN_STEP)]
        for gauge, values in zip(families, (counts.items(), max_ages.items()), strict=True):
            for key, value in values:
                gauge.add_sample(gauge.name, dict(zip(OPEN_STEPS.labels, key, strict=True)), value)
        return families

    def update_statuses(self) -> None:
        """Mark the steps of timed-out processes as lost, evict expired processes, and record turn statuses."""
        now = self._clock()
        timed_out = [
            process
            for process in self.list_processes()
            if now - process.last_received_at > self.report_timeout_seconds and not process.is_idle
        ]
        if timed_out:
            self._mark_lost_steps(timed_out, now)
        with self._lock:
            self._processes.evict_expired(now)
        self._status_recorder.record_changes(self.list_processes(), now)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_event.set()
        self._thread.join(self.update_interval_seconds)

    def _remove_erased_turns(self) -> None:
        if turn_ids := {step.turn_id for process in self.list_processes() for step in process.report.steps}:
            erased_ids = self._store.find_erased_turn_ids(turn_ids)
            with self._lock:
                self._processes.remove_turns(erased_ids)

    def _get_store_version(self, now: float) -> float:
        """Return a number that changes when spans may have been stored, at the time `now`."""
        return self._store.get_end_position()

    def _mark_lost_steps(self, timed_out: list[ProcessState], now: float) -> None:
        """Mark the steps in `timed_out` as lost, except those that stored spans show to have ended.

        A process may stop reporting because it has finished. Its spans may arrive late, so lost steps are rechecked.
        """
        version = self._get_store_version(now)
        should_recheck = version != self._checked_version and now - self._checked_at >= _RECHECK_INTERVAL_SECONDS
        if should_recheck:
            self._checked_version, self._checked_at = version, now
        if processes := [process for process in timed_out if should_recheck or not process.is_lost]:
            steps = [step for process in processes for step in process.report.steps]
            open_steps = set(filter_open_steps(self._store, steps))
            with self._lock:
                for process in processes:
                    self._processes.mark_lost(process, [step for step in process.report.steps if step in open_steps])

    def _run_update_loop(self) -> None:
        while not self._stop_event.wait(self.update_interval_seconds):
            try:
                self.update_statuses()
            except CorruptionError as error:
                logger.error("%s", error)
            except UnavailableError as error:
                logger.debug("Live steps could not be updated: %s", error)
            except Exception:
                logger.exception("Live steps could not be updated.")


def _get_service_label(process: ProcessState) -> str:
    return process.report.service[:MAX_LABEL_LENGTH] or UNKNOWN
