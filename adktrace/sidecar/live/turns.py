"""Reconciles live reports with stored turns and spans."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from adktrace.semconv.live_report import LiveStep
from adktrace.semconv.values import UNKNOWN
from adktrace.sidecar.live.processes import ProcessState
from adktrace.sidecar.storage.base import SpanWriter, TraceReader
from adktrace.sidecar.storage.turn_parts import list_own_parts
from adktrace.sidecar.storage.turn_summary import RunningTurn, Turn

# The store marks a turn as lost after ten minutes without an update, so running turns are recorded periodically.
_REFRESH_INTERVAL_SECONDS = 60


class _RecordedStatus(NamedTuple):
    is_lost: bool
    span_ids: frozenset[str]
    recorded_at: float


class TurnStatusRecorder:
    """Records in the store which turns are running or lost, with their open steps.

    It writes only changes, and only after its previous writes have completed, so that none queue up in a busy store.
    """

    def __init__(self, writer: SpanWriter) -> None:
        self._writer = writer
        self._statuses: dict[str, _RecordedStatus] = {}
        self._pending_writes: list[Future[None]] = []

    def record_changes(self, processes: Sequence[ProcessState], now: float) -> None:
        """Record each turn in `processes` whose status or steps have changed, or that is due for a refresh at `now`."""
        if not all(write.done() for write in self._pending_writes):
            return
        if any(write.exception() for write in self._pending_writes):
            self._statuses = {}
        self._pending_writes = []
        running_turns: list[RunningTurn] = []
        lost_turns: list[RunningTurn] = []
        statuses = {}
        for turn_id, (process, steps) in _group_steps_by_turn(processes).items():
            status, span_ids = self._statuses.get(turn_id), frozenset(step.span_id for step in steps)
            if (
                status is None
                or (status.is_lost, status.span_ids) != (process.is_lost, span_ids)
                or (not status.is_lost and now - status.recorded_at > _REFRESH_INTERVAL_SECONDS)
            ):
                status = _RecordedStatus(process.is_lost, span_ids, now)
                (lost_turns if process.is_lost else running_turns).append(create_running_turn(process, steps, now))
            statuses[turn_id] = status
        if running_turns:
            self._pending_writes.append(self._writer.record_running_turns(running_turns))
        if lost_turns:
            self._pending_writes.append(self._writer.record_lost_turns(lost_turns))
        self._statuses = statuses


def filter_open_steps(reader: TraceReader, steps: Sequence[LiveStep]) -> list[LiveStep]:
    """Return those of `steps` that have not ended. A step has ended if its span, or an ancestor's, is stored.

    A step outside a background task has also ended if its turn has completed, or was resumed after the step was lost.
    """
    trace_ids = list({bytes.fromhex(step.trace_id) for step in steps})
    ended_ids = {(trace_id.hex(), span_id.hex()) for trace_id, span_id in reader.get_span_ids(trace_ids)}
    turns = reader.load_turns({step.turn_id for step in steps})
    # A background task has a separate trace, and may outlive its turn.
    task_trace_ids = {step.trace_id for step in steps if step.step == "task" or step.origin == "task"}
    open_steps = []
    for step in sorted(steps, key=lambda step: -step.age_seconds):
        turn = turns.get(step.turn_id)
        has_turn_ended = turn is not None and _has_part_ended(turn, step) and step.trace_id not in task_trace_ids
        has_parent_ended = step.step != "task" and (step.trace_id, step.parent_span_id) in ended_ids
        if not (has_turn_ended or has_parent_ended or (step.trace_id, step.span_id) in ended_ids):
            open_steps.append(step)
        elif step.span_id:
            ended_ids.add((step.trace_id, step.span_id))
    return open_steps


def _has_part_ended(turn: Turn, step: LiveStep) -> bool:
    """Return whether `step` is from before the last part of `turn`, or `turn` can have no further part."""
    own_parts = list_own_parts(turn.parts)
    # A wait for the session has no span id.
    if turn.is_finalized and (turn.outcome == "ok" or not own_parts or not step.span_id):
        return True
    return any(part.span_id == step.span_id for part in own_parts[:-1])


def _group_steps_by_turn(processes: Sequence[ProcessState]) -> dict[str, tuple[ProcessState, list[LiveStep]]]:
    """Return each turn's process and its steps, oldest first. A process that is still reporting takes precedence."""
    groups: dict[str, tuple[ProcessState, list[LiveStep]]] = {}
    # A stored turn whose spans never arrive would be lost.
    reported_steps = [
        (process, step)
        for process in processes
        for step in process.report.steps
        if step.turn_id and step.turn_id not in process.report.unsampled_turn_ids
    ]
    for process, step in sorted(reported_steps, key=lambda pair: (pair[0].is_lost, -pair[1].age_seconds)):
        selected_process, steps = groups.setdefault(step.turn_id, (process, []))
        if process is selected_process:
            steps.append(step)
    return groups


def create_running_turn(process: ProcessState, steps: list[LiveStep], now: float) -> RunningTurn:
    """Return the turn of `steps`, which are ordered oldest first, with the age of their report at the time `now`."""
    step = steps[0]
    return RunningTurn(
        turn_id=step.turn_id,
        age_seconds=step.age_seconds,
        trace_id=bytes.fromhex(step.trace_id),
        service=process.report.service or UNKNOWN,
        agent=step.agent,
        invocation_id=step.invocation_id,
        session_id=step.session_id,
        user_id=step.user_id,
        steps=steps,
        report_age_seconds=now - process.last_received_at,
    )
