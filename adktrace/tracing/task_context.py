"""Carries the trace context of a task to the worker process that runs it."""

from collections.abc import Mapping

from opentelemetry.context import Context, attach, get_current, set_value
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, get_current_span, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from adktrace.tracing.parents import ROOT_CALLER_KEY

_PROPAGATOR = TraceContextTextMapPropagator()


def capture_task_context(launcher: SpanContext | None) -> dict[str, str]:
    """Return the `traceparent` of the span that launches a task, and of the application's span around its turn."""
    caller = get_current_span()
    root_caller = get_current().get(ROOT_CALLER_KEY)
    return {
        "launcher": _format_traceparent(caller if launcher is None else NonRecordingSpan(launcher)),
        "application": _format_traceparent(root_caller[0] if isinstance(root_caller, tuple) else caller),
    }


def attach_task_context(values: Mapping[str, str]) -> None:
    """Make the spans in `values` current for the remainder of the asyncio task, as if it had inherited them."""
    launcher, application_span = (_parse_traceparent(values.get(name, "")) for name in ("launcher", "application"))
    root_caller = application_span, launcher.get_span_context().trace_id
    attach(set_value(ROOT_CALLER_KEY, root_caller, set_span_in_context(launcher)))


def _format_traceparent(span: Span) -> str:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, set_span_in_context(span))
    return headers.get("traceparent", "")


def _parse_traceparent(traceparent: str) -> Span:
    return get_current_span(_PROPAGATOR.extract({"traceparent": traceparent}, Context()))
