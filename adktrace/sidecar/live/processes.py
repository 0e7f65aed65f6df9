"""The latest live report of each process, in bounded memory."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from operator import attrgetter

from adktrace.semconv.live_report import LiveReport, LiveStep

LOST_RETENTION_SECONDS = 15 * 60
MAX_PROCESSES = 10_000

_STEP_OVERHEAD_BYTES = 900
_IDLE_RETENTION_SECONDS = 60
_get_text_fields = attrgetter(
    "name", "turn_id", "invocation_id", "session_id", "user_id", "agent", "origin", "location"
)


@dataclass(frozen=True, slots=True)
class ProcessState:
    """A process's latest report, with its arrival time and estimated memory size."""

    report: LiveReport
    last_received_at: float
    size_bytes: int
    is_lost: bool = False

    @property
    def is_idle(self) -> bool:
        """Whether the report has no open steps."""
        return not (self.report.steps or self.report.omitted)


class ProcessRegistry:
    """The state of each reporting process, in about `max_bytes` of memory. It is not thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._by_id: dict[str, ProcessState] = {}
        self._size_bytes = 0

    def list_processes(self) -> list[ProcessState]:
        """Return every process, least recently updated first."""
        return list(self._by_id.values())

    def add_report(self, report: LiveReport, now: float) -> None:
        """Record `report` as received at the time `now`, unless its process has already sent a later one."""
        existing = self._by_id.get(report.process_id)
        if existing is not None and report.sequence <= existing.report.sequence:
            return
        self._evict_process(report.process_id)
        size_bytes = (
            sum(map(_estimate_size, report.steps))
            + 200 * len(report.omitted)
            + 500 * sum(len(snapshot.requests) + len(snapshot.omitted) for snapshot in report.pending_snapshots)
            + 4 * len(report.service + report.process_id + report.pod)
        )
        self._by_id[report.process_id] = ProcessState(report, now - report.delay_seconds, size_bytes)
        self._size_bytes += size_bytes
        # Evict the least recently updated processes first.
        while len(self._by_id) > MAX_PROCESSES or (self._size_bytes > self._max_bytes and len(self._by_id) > 1):
            self._evict_process(next(iter(self._by_id)))

    def mark_lost(self, process: ProcessState, steps: Sequence[LiveStep]) -> None:
        """Mark `process` as lost with `steps` still open, unless a newer report has replaced it."""
        report = process.report
        if self._by_id.get(report.process_id) is process:
            report = replace(report, steps=steps, omitted=report.omitted if steps else ())
            self._by_id[report.process_id] = replace(process, report=report, is_lost=True)

    def remove_turns(self, turn_ids: Set[str]) -> None:
        """Remove the steps of `turn_ids` from every process."""
        for process in self.list_processes():
            steps = [step for step in process.report.steps if step.turn_id not in turn_ids]
            if len(steps) < len(process.report.steps):
                self._by_id[process.report.process_id] = replace(process, report=replace(process.report, steps=steps))

    def remove_processes(self, processes: Sequence[ProcessState]) -> None:
        """Remove those of `processes` that no newer report has replaced."""
        for process in processes:
            if self._by_id.get(process.report.process_id) is process:
                self._evict_process(process.report.process_id)

    def evict_expired(self, now: float) -> None:
        """Remove the processes whose last report is older than its retention period at the time `now`."""
        for process in self.list_processes():
            # An idle process is retained briefly, so that an out-of-order report cannot reopen its steps.
            retention_seconds = _IDLE_RETENTION_SECONDS if process.is_idle else LOST_RETENTION_SECONDS
            if now - process.last_received_at > retention_seconds:
                self._evict_process(process.report.process_id)

    def _evict_process(self, process_id: str) -> None:
        if process := self._by_id.pop(process_id, None):
            self._size_bytes -= process.size_bytes


def _estimate_size(step: LiveStep) -> int:
    text = "".join(_get_text_fields(step))
    return _STEP_OVERHEAD_BYTES + len(text) * (1 if text.isascii() else 4)
