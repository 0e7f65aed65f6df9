"""Converts exceptions to journal records and back."""

import builtins

from adktrace.core.model import ModelError
from adktrace.runtime import errors
from adktrace.runtime.step_errors import get_error_message
from adktrace.services.journal import ErrorRecord

_MODEL_ERROR_FIELDS = ("retryable", "retry_after", "status", "usage", "provider_message", "usage_incomplete")


def describe_error(error: BaseException) -> ErrorRecord:
    """Convert `error` to its journal record."""
    is_model_error = isinstance(error, ModelError)
    fields = {name: getattr(error, name, None) for name in _MODEL_ERROR_FIELDS} if is_model_error else None
    return ErrorRecord(type(error).__name__, get_error_message(error), fields)


def rebuild_error(record: ErrorRecord, error_class: type[Exception] | None = None) -> Exception:
    """Return an exception with the class name and message of `record`.

    It is an instance of `error_class`, or else a ModelError or the built-in or runtime class of that name, if the
    original was one.
    """
    base = error_class or (
        ModelError if record.model_error_fields else getattr(errors, record.type, getattr(builtins, record.type, None))
    )
    if not (isinstance(base, type) and issubclass(base, Exception)) or issubclass(base, BaseExceptionGroup):
        base = Exception
    # The constructor is skipped, because the original arguments are unknown.
    error: Exception = base.__new__(type(record.type, (base,), {"__str__": lambda _: record.message}), record.message)
    vars(error).update(record.model_error_fields or {})
    return error
