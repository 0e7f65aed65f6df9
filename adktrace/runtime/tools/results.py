"""Converts the return value of a tool or task handler to JSON."""

from collections.abc import Coroutine, Mapping
from math import isfinite
from typing import Any

lazy from pydantic_core import to_jsonable_python

from adktrace.core.immutable import freeze

ToolResult = Mapping[str, Any]


def to_json(value: Any) -> Any:
    """Return `value` as frozen JSON. Bytes become base64, and unknown objects become strings."""
    try:
        return freeze(value)
    except TypeError:
        return freeze(
            _stringify_non_finite_floats(to_jsonable_python(value, bytes_mode="base64", fallback=_convert_unknown_type))
        )


def to_tool_result(value: Any) -> ToolResult:
    """Return `value` as a frozen JSON object, wrapping any other JSON value in `{"result": value}`."""
    frozen = to_json(value)
    result: ToolResult = frozen if isinstance(frozen, dict) else freeze({"result": frozen})
    return result


def _convert_unknown_type(value: Any) -> Any:
    if isinstance(value, Coroutine):
        value.close()
        raise TypeError("The result contains an unawaited coroutine. Add `await` in an `async def` function.")
    if isinstance(value, Mapping):
        return dict(value)
    # NumPy arrays and scalars, which are common in results, have `tolist`.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _stringify_non_finite_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stringify_non_finite_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_stringify_non_finite_floats(item) for item in value]
    return str(value) if isinstance(value, float) and not isfinite(value) else value
