"""Exceptions that application code records on a step's span with `record_exception`."""

import traceback
from collections.abc import Mapping
from time import time_ns
from typing import Any, NamedTuple

from opentelemetry.trace import Span

from adktrace.core.steps import StepError
from adktrace.redaction.error_messages import remove_quoted_input
from adktrace.redaction.private_values import ValueIndexCache
from adktrace.redaction.sanitize import sanitize_error

_MAX_EXCEPTION_TEXT_LENGTH = 64_000


class RecordedError(NamedTuple):
    """The arguments of `record_exception`, with the exception as text."""

    error: StepError
    attributes: Mapping[str, Any]
    timestamp_ns: int


def describe_recorded_exception(
    exception: BaseException, attributes: Mapping[str, Any] | None, timestamp_ns: int | None
) -> RecordedError:
    """Return a snapshot of the arguments of `record_exception`. `timestamp_ns` defaults to the current time."""
    texts = str(exception), "".join(traceback.format_exception(exception))
    message, stack = [remove_quoted_input(text[:_MAX_EXCEPTION_TEXT_LENGTH]) for text in texts]
    error = StepError(type(exception).__qualname__, message, stack)
    return RecordedError(error, dict(attributes or {}), timestamp_ns or time_ns())


def add_exception_event(
    span: Span, recorded_error: RecordedError, *, with_content: bool, cache: ValueIndexCache | None = None
) -> None:
    """Add `recorded_error` to `span` as an event, sanitized by `sanitize_error`."""
    error, attributes, timestamp_ns = recorded_error
    message, stack = sanitize_error(error, with_content, cache)
    event = {"exception.type": error.type, "exception.message": message, "exception.stacktrace": stack}
    span.add_event("exception", {**event, **attributes}, timestamp_ns)
