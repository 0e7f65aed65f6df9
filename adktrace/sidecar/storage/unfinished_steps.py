"""The last reported steps of a turn that has not ended."""

from collections.abc import Sequence
from typing import NamedTuple

from adktrace.semconv.live_report import LiveStep
from adktrace.semconv.values import NANOSECONDS_PER_SECOND

MAX_UNFINISHED_STEPS = 500


class UnfinishedStep(NamedTuple):
    """A step that was open at `end_ns`. The order of the fields is a stored format, and ids are hexadecimal."""

    step: str
    name: str
    trace_id: str
    span_id: str
    parent_span_id: str
    invocation_id: str
    agent: str
    origin: str
    location: str
    start_ns: int
    end_ns: int


def to_unfinished_steps(steps: Sequence[LiveStep], reported_ns: int) -> dict[str, UnfinishedStep]:
    """Return the first MAX_UNFINISHED_STEPS of the `steps` reported at `reported_ns`, keyed by span id."""
    return {
        step.span_id: UnfinishedStep(
            step=step.step,
            name=step.name,
            trace_id=step.trace_id,
            span_id=step.span_id,
            parent_span_id=step.parent_span_id,
            invocation_id=step.invocation_id,
            agent=step.agent,
            origin=step.origin,
            location=step.location,
            start_ns=reported_ns - int(step.age_seconds * NANOSECONDS_PER_SECOND),
            end_ns=reported_ns,
        )
        for step in steps[:MAX_UNFINISHED_STEPS]
        if step.trace_id and step.span_id
    }
