"""Converts exceptions to StepErrors, without the input values that validation errors quote."""

from collections.abc import Iterator, Mapping
from traceback import walk_tb
from typing import Any, get_args

lazy from pydantic_core.core_schema import ErrorType

from adktrace.core.steps import StepError
from adktrace.redaction.error_messages import OMITTED, remove_quoted_input
from adktrace.runtime.errors import InvalidValueError

MAX_MESSAGE_LENGTH = 16_000
"""Much longer than a span's limit, so that no credential is truncated before it is masked."""
MAX_CHAIN_LENGTH = 16
MAX_FRAME_COUNT = 100
MAX_VALIDATION_ERROR_COUNT = 20

_MIN_REDACTED_INPUT_LENGTH = 4
"""Replacing a shorter input in a message would corrupt unrelated words."""
_UNPRINTABLE_MESSAGE = "<exception str() failed>"
_ERROR_TYPES_WITH_INPUT = ("value_error", "assertion_error", "union_tag_invalid", "uuid_parsing", "iteration_error")


def describe_exception(error: BaseException) -> StepError:
    """Convert `error` and its causes to a StepError. This never raises, because it is called only for monitors."""
    try:
        chain = _collect_chain(error, include_suppressed=False)
        validation_errors = [
            cause
            for cause in _collect_chain(error, include_suppressed=True)
            if _is_pydantic_error(cause) or _is_jsonschema_error(cause)
        ]
        messages = [_build_redacted_message(cause, validation_errors) for cause in chain]
    except Exception:  # noqa: BLE001 - An exception class can run arbitrary code on attribute access.
        chain, messages = [error], [_UNPRINTABLE_MESSAGE]
    tracebacks = [_format_traceback(cause, message) for cause, message in zip(chain, messages, strict=True)]
    return StepError(type(error).__name__, messages[0], "\nThat led to:\n\n".join(reversed(tracebacks)))


def describe_error_result(error: Any) -> StepError:
    """Convert the "error" value of a tool result to a StepError. Only a message is used: other data may be content."""
    message = error.get("message") if isinstance(error, Mapping) else error
    text = _sanitize_message(message) if isinstance(message, str) else "The tool returned an error."
    return StepError("ToolError", text)


def get_error_message(error: BaseException) -> str:
    """Return `str(error)`, or a placeholder if that raises."""
    try:
        return str(error)
    except Exception:  # noqa: BLE001 - `__str__` can run arbitrary code.
        return _UNPRINTABLE_MESSAGE


def format_validation_messages(summary: str, error: Exception) -> tuple[str, str]:
    """Format the pydantic `error` twice, prefixed with `summary`: complete for the model, and redacted for monitors."""
    return (
        f"{summary}: {_format_pydantic_errors(error, redact=False)}",
        f"{summary}: {_format_pydantic_errors(error, redact=True)}",
    )


def _format_pydantic_errors(error: Any, *, redact: bool) -> str:
    """Join the entries of a ValidationError. `redact` omits the messages and keys that may contain input."""
    # An application defines any other error type, and its message can contain anything.
    safe_types = set(get_args(ErrorType)).difference(_ERROR_TYPES_WITH_INPUT)
    entries = error.errors(include_input=False, include_url=False, include_context=False)
    descriptions = []
    for entry in entries[:MAX_VALIDATION_ERROR_COUNT]:
        path = ".".join(map(str, _redact_mapping_keys(entry["loc"], entry["type"]) if redact else entry["loc"]))
        reason = entry["type"] if redact and entry["type"] not in safe_types else entry["msg"]
        descriptions.append(f"{path}: {reason}" if path else reason)
    return "; ".join(descriptions)


def _redact_mapping_keys(path: tuple[Any, ...], error_type: str) -> Iterator[Any]:
    """Yield `path` with "*" for each probable mapping key.

    Pydantic does not distinguish mapping keys from field names, so a lowercase identifier counts as a field name.
    """
    for key, next_key in zip(path, (*path[1:], None), strict=False):
        if not isinstance(key, str) or (next_key is None and error_type == "missing"):
            yield key
        else:
            yield key if key.isidentifier() and key[0].islower() and next_key != "[key]" else "*"


def _collect_chain(error: BaseException, *, include_suppressed: bool) -> list[BaseException]:
    """Return `error`, its causes and group members. `include_suppressed` also follows `raise ... from None`."""
    chain = [error]
    for current in chain:
        cause = current.__cause__
        if cause is None and (include_suppressed or not current.__suppress_context__):
            cause = current.__context__
        for related in (cause, *(current.exceptions if isinstance(current, BaseExceptionGroup) else ())):
            if related is not None and len(chain) < MAX_CHAIN_LENGTH and not any(related is item for item in chain):
                chain.append(related)
    return chain


def _is_pydantic_error(error: BaseException) -> bool:
    return _is_from_package(error, "pydantic_core") and hasattr(error, "from_exception_data")


def _is_jsonschema_error(error: BaseException) -> bool:
    return _is_from_package(error, "jsonschema") and hasattr(error, "validator")


def _is_from_package(error: BaseException, package_name: str) -> bool:
    return any(base.__module__.startswith(package_name) for base in type(error).__mro__)


def _build_redacted_message(error: Any, validation_errors: list[BaseException]) -> str:
    """Return the message of `error` without the inputs of `validation_errors`, which it may embed."""
    if _is_pydantic_error(error):
        return f"{error.title} is invalid: {_format_pydantic_errors(error, redact=True)}"[:MAX_MESSAGE_LENGTH]
    if _is_jsonschema_error(error):
        return f"The value fails the schema's {error.validator!r} constraint."
    message = (isinstance(error, InvalidValueError) and error.private_message) or get_error_message(error)
    for cause in validation_errors:
        message = message.replace(get_error_message(cause), _build_redacted_message(cause, []))
        for value in _iterate_inputs(cause):
            message = message.replace(value, OMITTED)
    return _sanitize_message(message)


def _iterate_inputs(validation_error: Any) -> Iterator[str]:
    if _is_jsonschema_error(validation_error):
        yield validation_error.message
        return
    for entry in validation_error.errors(include_url=False, include_context=False)[:MAX_VALIDATION_ERROR_COUNT]:
        if isinstance(entry["input"], str) and len(entry["input"]) >= _MIN_REDACTED_INPUT_LENGTH:
            yield entry["input"]


def _sanitize_message(message: str) -> str:
    return remove_quoted_input(message[:MAX_MESSAGE_LENGTH])


def _format_traceback(error: BaseException, message: str) -> str:
    # Source lines are omitted: reading them would block the event loop, and they may contain literals.
    frames = [
        f'  File "{frame.f_code.co_filename}", line {line_number}, in {frame.f_code.co_name}\n'
        for frame, line_number in walk_tb(error.__traceback__)
    ]
    stack = "".join(frames[-MAX_FRAME_COUNT:])
    return f"Traceback (most recent call last):\n{stack}{type(error).__name__}: {message}\n"
