"""The state that monitors keep for a step between its start and its end."""

import asyncio
import threading
from contextvars import Token
from dataclasses import dataclass
from typing import NamedTuple
from weakref import ref

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanContext, Status, TracerProvider

from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.steps import Step, ToolDetail
from adktrace.redaction.private_values import ValueIndexCache
from adktrace.tracing.attributes import build_start_attributes
from adktrace.tracing.config import ExportConfig
from adktrace.tracing.export.span import ProtobufSpan
from adktrace.tracing.parents import SpanParent
from adktrace.tracing.recorded_errors import RecordedError


class SharedStepState:
    """The state of `step` that all of its monitors share, in whichever order they run.

    Attributes:
        step_id: The id of the step.
        start_attributes: The attributes that are known when the step starts.
        is_metered: Whether a MetricsMonitor counts the step.
        collectors: The metric collectors that have counted the step.
        spans: The copies of the step's span. The first determines the ids, and is a provider's if there is one.
        providers: The providers that have been offered the step.
        builtin_spans: Each built-in copy, with its receiver.
        outer_context: The OpenTelemetry context before any monitor attached a span for the step.
        service_name: The service name of the first span.
        recorded_errors: The exceptions that the step's code has recorded on the current span.
        status: The status that the step's code has set on the current span.
        value_indexes: For a root step, the cache that the errors of its tree share.
    """

    is_metered = False
    collectors: tuple[object, ...] = ()
    spans: tuple[Span, ...] = ()
    providers: tuple[TracerProvider, ...] = ()
    builtin_spans: tuple[tuple[ExportConfig | None, ProtobufSpan], ...] = ()
    outer_context: Context | None = None
    service_name: str | None = None
    recorded_errors: tuple[RecordedError, ...] = ()
    status: Status | None = None
    value_indexes: ValueIndexCache | None = None

    def __init__(self, ctx: ReadonlyContext, step: Step) -> None:
        self.step_id = step.id
        self.start_attributes = build_start_attributes(ctx, step)


class _StartingStep(threading.local):
    state: ref[SharedStepState] | None = None


_starting_step = _StartingStep()


def get_or_create_shared_state(ctx: ReadonlyContext, step: Step) -> SharedStepState:
    """Return the shared state of `step`. Call it from `on_start`, and keep the result until `on_end`.

    The runtime calls the `on_start` of a step's monitors consecutively on one thread, so a weak reference to that
    thread's latest state is enough to pass it on. The monitors own the state, and there is no registry to clean up.
    """
    reference = _starting_step.state
    state = reference() if reference else None
    if state is None or state.step_id != step.id:
        state = SharedStepState(ctx, step)
        _starting_step.state = ref(state)
    return state


class SessionWait(NamedTuple):
    """A turn that has waited for its session since the `monotonic()` time `started_at`, and has no span yet."""

    ctx: ReadonlyContext
    started_at: float


@dataclass(slots=True, eq=False)
class ActiveStep:
    """One TracingMonitor's record of a step that has started and not ended.

    Attributes:
        ctx: The context that `on_start` received.
        step: The step at its start.
        shared_state: The state shared with the step's other monitors.
        provider_span: The span that this monitor started in a provider.
        builtin_span: The span that this monitor started for the built-in exporter.
        child_parent: The position of the spans of child steps.
        parent: The record of the parent step.
        otel_context: The OpenTelemetry context that is current inside the step.
        context_token: The token that detaches `otel_context`.
        task: The step's task. The reference is weak so that an abandoned task is collected, which ends its steps.
        thread_id: The thread that started the step.
        started_at: The `monotonic()` time of the start.
        last_progress_at: The `monotonic()` time of the start, or of the latest end of a child step.
        stalled_after_seconds: The time without progress after which the step is reported as stalled.
        tool_calls: On a root step, the start time, span id and detail of each completed tool call below it.
    """

    ctx: ReadonlyContext
    step: Step
    shared_state: SharedStepState
    provider_span: Span | None
    builtin_span: ProtobufSpan | None
    child_parent: SpanParent
    parent: ActiveStep | None
    otel_context: Context
    context_token: Token[Context]
    task: ref[asyncio.Task[object]] | None
    thread_id: int
    started_at: float
    last_progress_at: float
    stalled_after_seconds: float
    tool_calls: list[tuple[int, int, ToolDetail]] | None = None

    def list_ancestors(self) -> list[ActiveStep]:
        """Return this step and its ancestors, innermost first."""
        ancestors = [self]
        while (parent := ancestors[-1].parent) is not None:
            ancestors.append(parent)
        return ancestors

    def get_span_context(self) -> SpanContext:
        """Return the context of the step's span."""
        return (self.builtin_span or self.shared_state.spans[0]).get_span_context()
