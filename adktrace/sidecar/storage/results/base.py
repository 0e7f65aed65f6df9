"""The decorator, conversions and base models that all results share."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import dataclass_transform

from pydantic import ConfigDict, with_config

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass_transform()
def result_model[T](cls: type[T]) -> type[T]:
    """Make `cls` a plain dataclass, which is cheap to construct, whose docstrings go into the OpenAPI document."""
    return with_config(ConfigDict(use_attribute_docstrings=True))(dataclass(slots=True)(cls))


def to_datetime(time_ns: int) -> datetime:
    """Convert the Unix time `time_ns` to a UTC datetime."""
    return EPOCH + timedelta(microseconds=time_ns // 1000)


def to_milliseconds(duration_ns: int | None) -> float | None:
    """Convert `duration_ns` to milliseconds, preserving None."""
    return None if duration_ns is None else duration_ns / 1e6


@result_model
class StepRef:
    """The turn, span and time of a step."""

    turn_id: str | None
    """Null for a step outside any turn."""
    span_id: str
    time: datetime


@result_model
class Problem:
    """An error response."""

    detail: str
    """The cause of the error and how to fix it."""
