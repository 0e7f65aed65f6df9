"""Decides where a step's span belongs in the application's trace."""

from typing import Any, NamedTuple

from opentelemetry.context import Context, create_key
from opentelemetry.trace import INVALID_SPAN, Link, Span, SpanContext, get_current_span

from adktrace.core.steps import Step

ROOT_CALLER_KEY = create_key("adktrace-root-caller")
"""Holds the application's span around the outermost turn, and the id of the trace that is current inside the turn."""


class SpanParent(NamedTuple):
    """The position of a step's span.

    Attributes:
        provider_span: The parent in the provider, or None if the provider does not get the step.
        builtin_span: The parent for the built-in tracer, or None if that tracer does not get the step.
        is_sidecar_only: Whether other receivers must not get the built-in span.
        application_context: If set, code in the step sees this span context instead of the step's.
        links: The links of the span.
    """

    provider_span: Span | None
    builtin_span: Span | None
    is_sidecar_only: bool
    application_context: SpanContext | None
    links: tuple[Link, ...] = ()


def get_application_span(step: Step, outer_context: Context) -> Span:
    """Return the span that would be current in the root `step` if no monitor had attached one to `outer_context`."""
    caller = get_current_span(outer_context)
    root_caller: Any = outer_context.get(ROOT_CALLER_KEY)
    if root_caller and (step.kind == "task" or root_caller[1] == caller.get_span_context().trace_id):
        caller = root_caller[0]
    return caller


def resolve_root_parent(
    step: Step, outer_context: Context, launcher: SpanContext | None, *, has_provider: bool
) -> SpanParent:
    """Return the position of a `step` without a parent step. `launcher` is the span that launched a task, if known."""
    caller_span = get_current_span(outer_context)
    application_span = get_application_span(step, outer_context)
    application_context = application_span.get_span_context()
    if step.kind != "task":
        # A recording span proves a provider that the monitor was not given. Its backend will not have the step's span,
        # so the application's spans must not become children of it.
        has_unknown_provider = not has_provider and application_span.is_recording()
        return SpanParent(caller_span, caller_span, False, application_context if has_unknown_provider else None)
    # A task has its own trace. The application's spans in it stay in the trace, and the sampling decision, they had.
    linked_context = launcher or caller_span.get_span_context()
    links = (Link(linked_context),) if linked_context.is_valid else ()
    if not application_context.is_valid:
        return SpanParent(INVALID_SPAN, INVALID_SPAN, False, None, links)
    is_sampled = application_context.trace_flags.sampled
    return SpanParent(INVALID_SPAN if is_sampled else None, INVALID_SPAN, not is_sampled, application_context, links)
