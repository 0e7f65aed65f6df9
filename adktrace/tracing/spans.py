"""Populates a step's span, identically for every tracer."""

from typing import override

from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, StatusCode, TraceState

from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.private_values import deduplicate_values, iterate_context_values, iterate_step_values
from adktrace.core.steps import Step, StepError, attach_private_values
from adktrace.redaction.error_messages import remove_quoted_input
from adktrace.redaction.private_values import ValueIndexCache
from adktrace.redaction.sanitize import MAX_STACK_LENGTH, sanitize_error
from adktrace.semconv.attributes import ERROR_TYPE, INSIDE_MODEL_STEP, METERED, STEP
from adktrace.tracing.active_steps import ActiveStep
from adktrace.tracing.attributes import build_end_attributes
from adktrace.tracing.content import build_content_attributes
from adktrace.tracing.recorded_errors import add_exception_event


class _MarkedTraceState(TraceState):
    """Has the model step marker in the items that exporters read, but not in the header that propagators write."""

    def __bool__(self) -> bool:
        return bool(self.to_header())

    @override
    def to_header(self) -> str:
        return ",".join("=".join(item) for item in self.items() if item != INSIDE_MODEL_STEP)


_MODEL_STEP_TRACE_STATE = _MarkedTraceState([INSIDE_MODEL_STEP])


def wrap_model_span(span: Span) -> Span:
    """Return a non-recording view of `span` for model client libraries, whose spans inherit a trace state marker."""
    trace_id, span_id, _, flags, trace_state, _ = span.get_span_context()
    if trace_state:
        trace_state = _MarkedTraceState(list(trace_state.update(*INSIDE_MODEL_STEP).items()))
    else:
        trace_state = _MODEL_STEP_TRACE_STATE
    return NonRecordingSpan(SpanContext(trace_id, span_id, False, flags, trace_state))


def record_step_result(
    span: Span, ctx: ReadonlyContext, step: Step, active_step: ActiveStep, *, capture_content: bool, end_ns: int
) -> None:
    """Write the end attributes and the error of the ended `step` to `span`, and its content if `capture_content`."""
    shared_state = active_step.shared_state
    attributes = build_end_attributes(ctx, step)
    if shared_state.is_metered:
        attributes[METERED] = True
    # Before SDK 1.46, a sampler may omit the start attributes, and a span at its attribute limit evicts the oldest.
    if STEP not in getattr(span, "attributes", ()):
        attributes = shared_state.start_attributes | attributes
    if attributes:
        span.set_attributes(attributes)
    if shared_state.recorded_errors or shared_state.status:
        _write_recorded_errors(span, ctx, step, active_step, capture_content)
    if step.outcome == "error":
        cache = _get_or_create_value_indexes(active_step)
        message, stack = sanitize_error(step.error, capture_content, cache) if step.error else ("", "")
        event = {"exception.type": attributes[ERROR_TYPE], "exception.message": message}
        span.add_event("exception", {**event, "exception.stacktrace": stack} if stack else event, end_ns)
        span.set_status(StatusCode.ERROR, message)
    if capture_content:
        span.set_attributes(build_content_attributes(ctx, step))


def _write_recorded_errors(
    span: Span, ctx: ReadonlyContext, step: Step, active_step: ActiveStep, capture_content: bool
) -> None:
    """Write the exceptions and the status that the code of `step` has put on the current span."""
    values = [*iterate_step_values(step.detail, step.state_changes)]
    for ancestor in active_step.list_ancestors():
        values += [*iterate_step_values(ancestor.step.detail, ()), *iterate_context_values(ancestor.ctx)]
    private_values = deduplicate_values([*values, *iterate_context_values(ctx)])
    shared_state, cache = active_step.shared_state, _get_or_create_value_indexes(active_step)
    for recorded_error in shared_state.recorded_errors:
        attach_private_values(recorded_error.error, private_values)
        add_exception_event(span, recorded_error, with_content=capture_content, cache=cache)
    # The SDK ignores a second status, so a failed step gets only that of its error.
    if (status := shared_state.status) and step.outcome != "error":
        description = status.description
        if description:
            error = StepError("", remove_quoted_input(description[: 2 * MAX_STACK_LENGTH]))
            attach_private_values(error, private_values)
            description, _ = sanitize_error(error, capture_content, cache)
        span.set_status(status.status_code, description)


def _get_or_create_value_indexes(active_step: ActiveStep) -> ValueIndexCache:
    root_state = active_step.list_ancestors()[-1].shared_state
    if root_state.value_indexes is None:
        root_state.value_indexes = ValueIndexCache()
    return root_state.value_indexes
