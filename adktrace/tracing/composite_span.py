"""Presents the copies of one step's span as a single span."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, override

from opentelemetry.trace import Span, SpanContext, Status, StatusCode

from adktrace.tracing.active_steps import SharedStepState
from adktrace.tracing.export.encoding import MAX_ITEM_COUNT
from adktrace.tracing.missing_provider import NOOP_START_SPAN_CODE, report_discarded_span
from adktrace.tracing.recorded_errors import describe_recorded_exception


class CompositeSpan(Span):
    """Writes to each of `spans`, and has the span context `context`. Other attributes are those of the first span."""

    def __init__(self, spans: Sequence[Span], context: SpanContext) -> None:
        self._spans = spans
        self._context = context

    def __getattr__(self, name: str) -> Any:
        # Instrumentation reads fields of the SDK's span, such as `name` and `attributes`, from the current span.
        if name == "_spans":  # `copy` looks up attributes on an uninitialized instance.
            raise AttributeError(name)
        return getattr(self._spans[0], name)

    @override
    def get_span_context(self) -> SpanContext:
        if (frame := sys._getframe(1)).f_code is NOOP_START_SPAN_CODE:  # noqa: SLF001 - Documented, and fast.
            report_discarded_span(frame)
        return self._context

    @override
    def is_recording(self) -> bool:
        return any(span.is_recording() for span in self._spans)

    @override
    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for span in self._spans:
            span.set_attributes(attributes)

    @override
    def set_attribute(self, key: str, value: Any) -> None:
        for span in self._spans:
            span.set_attribute(key, value)

    @override
    def update_name(self, name: str) -> None:
        for span in self._spans:
            span.update_name(name)

    @override
    def add_event(self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None) -> None:
        for span in self._spans:
            span.add_event(name, attributes, timestamp)

    @override
    def add_link(self, context: SpanContext, attributes: Mapping[str, Any] | None = None) -> None:
        for span in self._spans:
            span.add_link(context, attributes)

    @override
    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        for span in self._spans:
            span.set_status(status, description)

    @override
    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, Any] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        for span in self._spans:
            span.record_exception(exception, attributes, timestamp, escaped)

    @override
    def end(self, end_time: int | None = None) -> None:
        """Do nothing. A step's span ends with the step, because an earlier end would export it without an outcome."""


class CurrentStepSpan(CompositeSpan):
    """The current span inside the step of `shared_state`.

    It defers exceptions and the status to the end of the step, when the values that their text may quote are known.
    """

    def __init__(self, shared_state: SharedStepState, context: SpanContext) -> None:
        self._spans = shared_state.spans
        self._context = context
        self._shared_state = shared_state

    @override
    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if not isinstance(status, Status):
            status = Status(status, description)
        if not status.is_unset:
            self._shared_state.status = status

    @override
    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, Any] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        recorded_error = describe_recorded_exception(exception, attributes, timestamp)
        self._shared_state.recorded_errors = (*self._shared_state.recorded_errors, recorded_error)[-MAX_ITEM_COUNT:]
