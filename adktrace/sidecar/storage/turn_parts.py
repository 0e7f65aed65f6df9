"""The parts of a turn. A turn has one part for its first run and one for each resume, in any process."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from adktrace.otlp.span import MAX_TIME_NS, Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.storage.unfinished_steps import UnfinishedStep

MAX_PARTS = 200
"""Beyond this number, a turn gains no further unended parts."""


class TurnPart(NamedTuple):
    """One root step. The order of the fields is a stored format, and `span_id` is hexadecimal."""

    kind: Literal["first", "resumed", "unended", "lost_task"]
    """The first two are from a root span, and the others from a live report."""
    start_ns: int
    duration_ns: int | None
    outcome: str = ""
    span_id: str = ""
    earlier_duration_ns: int = 0
    """The duration of the suspended parts that it continues, as the runtime measured it."""
    steps: tuple[UnfinishedStep, ...] = ()
    """The steps of its last live report whose spans have not arrived since."""

    @property
    def has_ended(self) -> bool:
        """Whether its root span has arrived."""
        return self.kind in ("first", "resumed")


type TurnParts = tuple[TurnPart, ...]
"""In order of execution, followed by the lost tasks."""


def add_ended_part(parts: TurnParts, span: Span, record: StepRecord) -> tuple[TurnParts, bool]:
    """Return `parts` with the root `span`, and whether no other ended part precedes it."""
    span_id, start_ns = span.span_id.hex(), min(span.start_ns, MAX_TIME_NS)
    if record.is_resumed:
        earlier_ns = round(record.earlier_duration * NANOSECONDS_PER_SECOND)
        part = TurnPart("resumed", start_ns, span.duration_ns, record.outcome, span_id, earlier_ns)
    else:
        # A successful first part is restored from the turn's summary, which has no span id.
        part = TurnPart("first", start_ns, span.duration_ns, record.outcome, "" if record.outcome == "ok" else span_id)
    candidates = _sort_parts(
        [*(other for other in parts if other.has_ended or other.span_id not in ("", span_id)), part]
    )
    is_completed = any(other.kind == "first" and other.outcome == "ok" for other in candidates)
    # Of two root spans that both claim to start the turn, the earlier one counts.
    parts = tuple(
        other
        for index, other in enumerate(candidates)
        if not (other.kind == "first" and index > 0) and not (other.kind == "unended" and is_completed)
    )
    return parts, part is next(other for other in parts if other.has_ended)


def add_reported_parts(parts: TurnParts, steps: Iterable[UnfinishedStep], is_lost: bool) -> TurnParts:
    """Return `parts` with the `steps` of one process's live report. A background task is retained only if `is_lost`."""
    ended_ids = {part.span_id for part in parts if part.has_ended}
    steps_by_root = _group_steps_by_root(steps)
    result = [part for part in parts if part.has_ended or part.span_id not in steps_by_root]
    for root_id, root_steps in steps_by_root.items():
        root = next((step for step in root_steps if step.span_id == root_id), root_steps[0])
        is_task = root.step == "task"
        # Steps without a root cannot start a part, and no part follows a successful first one.
        is_outdated = root_id in ended_ids or "" in ended_ids or (ended_ids and not root_id)
        if (is_lost if is_task else not is_outdated) and len(result) < MAX_PARTS:
            kind: Literal["unended", "lost_task"] = "lost_task" if is_task else "unended"
            result.append(TurnPart(kind, root.start_ns, root.end_ns - root.start_ns, "", root_id, 0, tuple(root_steps)))
    return _sort_parts(result)


def remove_ended_step(parts: TurnParts, span_id: str) -> TurnParts:
    """Return `parts` without the reported step `span_id`, and without the lost task that it is the root of."""
    return tuple(
        part._replace(steps=tuple(step for step in part.steps if step.span_id != span_id))
        if any(step.span_id == span_id for step in part.steps)
        else part
        for part in parts
        if not (part.kind == "lost_task" and part.span_id == span_id)
    )


def list_own_parts(parts: TurnParts) -> list[TurnPart]:
    """Return `parts` without the lost tasks."""
    return [part for part in parts if part.kind != "lost_task"]


def _sort_parts(parts: Sequence[TurnPart]) -> TurnParts:
    def get_sort_key(part: TurnPart) -> tuple[int, int, str, str]:
        # The processes' clocks may differ, but the first part is first and a successful one is last.
        rank = 0 if part.kind == "first" else 3 if part.kind == "lost_task" else 2 if part.outcome == "ok" else 1
        return rank, part.start_ns, part.outcome, part.span_id

    return tuple(sorted(parts, key=get_sort_key))


def _group_steps_by_root(steps: Iterable[UnfinishedStep]) -> dict[str, list[UnfinishedStep]]:
    """Group `steps`, which are ordered oldest first, by the span id of their turn or task step, or "" if absent."""
    steps = list(steps)
    root_ids = {step.span_id: step.span_id for step in steps if step.step == "task" or step.origin == "turn"}
    turn_root_id = next((step.span_id for step in steps if step.origin == "turn"), "")
    task_ids_by_trace = {step.trace_id: step.span_id for step in steps if step.step == "task"}
    groups: dict[str, list[UnfinishedStep]] = {}
    for step in steps:
        root_id = root_ids.get(step.span_id) or root_ids.get(step.parent_span_id)
        root_id = root_ids[step.span_id] = root_id or task_ids_by_trace.get(step.trace_id, turn_root_id)
        groups.setdefault(root_id, []).append(step)
    return groups
