"""Determines the status and source location of each open step."""

import sys
from asyncio import AbstractEventLoop, Task
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from adktrace.core.steps import InvocationDetail
from adktrace.core.threads import thread_ids_by_task
from adktrace.redaction.sanitize import sanitize_id, sanitize_name
from adktrace.semconv.live_report import AWAITING_PERMISSION, AWAITING_SESSION, LOOP_BLOCKED, RUNNING, STALLED, LiveStep
from adktrace.tracing.active_steps import ActiveStep, SessionWait
from adktrace.tracing.live.location import format_user_location, get_task_frames, get_thread_frames

MIN_AGE_SECONDS = 1.0
LOOP_BLOCKED_AFTER_SECONDS = 0.9


def build_waiting_step(wait: SessionWait, now: float) -> LiveStep:
    """Return the invocation step that represents `wait` at the `monotonic()` time `now`."""
    ctx, agent_name = wait.ctx, sanitize_name(wait.ctx.agent_name)
    return LiveStep(
        step="invocation",
        name=agent_name,
        status=AWAITING_SESSION,
        age_seconds=round(now - wait.started_at, 3),
        turn_id=ctx.turn_id,
        invocation_id=ctx.invocation_id,
        session_id=sanitize_id(ctx.session_id),
        user_id=sanitize_id(ctx.user_id),
        agent=agent_name,
        origin="turn",
    )


class _StepState(NamedTuple):
    status: str
    location: str


class SnapshotBuilder:
    """Builds successive snapshots, and probes the event loops between them."""

    def __init__(self) -> None:
        self._pending_probe_times: dict[AbstractEventLoop, float] = {}

    def build_snapshot(self, active_steps: list[ActiveStep], now: float) -> list[LiveStep]:
        """Return the `active_steps` that are at least `MIN_AGE_SECONDS` old at the `monotonic()` time `now`.

        Invocations come first, so that a truncated report still includes every turn.
        """
        tasks = {active: task for active in active_steps if active.task and (task := active.task())}
        blocked_loops = self._find_blocked_loops({task.get_loop() for task in tasks.values()}, now)
        states_by_parent: dict[ActiveStep | None, list[_StepState]] = defaultdict(list)
        locations = _LocationCache()
        live_steps = []
        # A child's id is greater than its parent's, so this order evaluates children first.
        for active_step in sorted(active_steps, key=lambda active: -active.step.id):
            task, child_states = tasks.get(active_step), states_by_parent.get(active_step, [])
            is_reportable = now - active_step.started_at >= MIN_AGE_SECONDS
            if not is_reportable:
                state = _StepState(_compute_status(active_step, child_states, now), "")
            elif task is not None and task.get_loop() in blocked_loops:
                if task.get_loop().is_running():
                    state = _StepState(LOOP_BLOCKED, locations.get_thread_location(active_step.thread_id))
                else:
                    state = _StepState(LOOP_BLOCKED, locations.get_task_location(task))
            else:
                child_location = next((child.location for child in reversed(child_states) if child.location), "")
                status = _compute_status(active_step, child_states, now)
                state = _StepState(status, child_location or locations.get_task_location(task))
            states_by_parent[active_step.parent].append(state)
            if is_reportable:
                live_steps.append(_build_live_step(active_step, state, now))
        live_steps.reverse()
        return sorted(live_steps, key=lambda live_step: live_step.step != "invocation")

    def _find_blocked_loops(self, loops: set[AbstractEventLoop], now: float) -> set[AbstractEventLoop]:
        """Schedule a probe callback on each of `loops`, and return those that have not run the previous one."""
        probe_times = self._pending_probe_times
        for loop in set(probe_times.copy()) - loops:
            probe_times.pop(loop, None)
        for loop in loops:
            if loop not in probe_times:
                probe_times[loop] = now
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(probe_times.pop, loop, None)
        return {loop for loop, sent_at in probe_times.copy().items() if now - sent_at >= LOOP_BLOCKED_AFTER_SECONDS}


class _LocationCache:
    """Walks each stack once per snapshot, however many steps share it."""

    def __init__(self) -> None:
        self._locations: dict[object, str] = {None: ""}

    def get_thread_location(self, thread_id: int | None) -> str:
        if thread_id is not None and thread_id not in self._locations:
            frame = sys._current_frames().get(thread_id)  # noqa: SLF001 - Documented, and has no public equivalent.
            self._locations[thread_id] = format_user_location(get_thread_frames(frame))
        return self._locations[thread_id]

    def get_task_location(self, task: Task[Any] | None) -> str:
        if task is not None and task not in self._locations:
            thread_location = self.get_thread_location(thread_ids_by_task.get(task))
            self._locations[task] = thread_location or format_user_location(get_task_frames(task))
        return self._locations[task]


def _compute_status(active_step: ActiveStep, child_states: list[_StepState], now: float) -> str:
    if active_step.step.kind == "permission":
        return AWAITING_PERMISSION
    child_statuses = {child.status for child in child_states}
    if not child_statuses:
        return STALLED if now - active_step.last_progress_at >= active_step.stalled_after_seconds else RUNNING
    return next((status for status in (RUNNING, STALLED, AWAITING_PERMISSION) if status in child_statuses), RUNNING)


def _build_live_step(active_step: ActiveStep, state: _StepState, now: float) -> LiveStep:
    ctx, step, parent = active_step.ctx, active_step.step, active_step.parent
    span_context = active_step.get_span_context()
    return LiveStep(
        step=step.kind,
        name=sanitize_name(step.name),
        status=state.status,
        age_seconds=round(now - active_step.started_at, 3),
        trace_id=f"{span_context.trace_id:032x}" if span_context.is_valid else "",
        span_id=f"{span_context.span_id:016x}" if span_context.is_valid else "",
        parent_span_id=f"{parent.get_span_context().span_id:016x}" if parent else "",
        turn_id=ctx.turn_id,
        invocation_id=ctx.invocation_id,
        session_id=sanitize_id(ctx.session_id),
        user_id=sanitize_id(ctx.user_id),
        agent=sanitize_name(ctx.agent_name),
        origin=step.detail.origin if isinstance(step.detail, InvocationDetail) else "",
        location=state.location,
    )
