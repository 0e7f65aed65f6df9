"""A received span as plain Python values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from adktrace.semconv.values import MAX_SECONDS, NANOSECONDS_PER_SECOND

MAX_TIME_NS = 2**63 - 1
_MAX_DURATION_NS = MAX_SECONDS * NANOSECONDS_PER_SECOND


class SpanEvent(NamedTuple):
    """An event of a span."""

    name: str
    time_ns: int
    attributes: Mapping[str, Any]


class SpanLink(NamedTuple):
    """A link from a span to another span."""

    trace_id: bytes
    span_id: bytes
    attributes: Mapping[str, Any]


@dataclass(slots=True)
class Span:
    """A parsed span. Any attribute may have a value of any OTLP type, including list, dict, bytes and None."""

    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    name: str
    start_ns: int
    end_ns: int
    attributes: Mapping[str, Any]
    service: str = ""
    scope: str = ""
    scope_version: str = ""
    failed: bool = False
    status_message: str = ""
    trace_state: str = ""
    resource: bytes = b""
    """The serialized resource."""
    events: Sequence[SpanEvent] = ()
    links: Sequence[SpanLink] = ()

    @property
    def duration_ns(self) -> int | None:
        """The duration, or None if a timestamp is unset or out of range, or the end precedes the start."""
        duration = self.end_ns - self.start_ns
        return duration if 0 <= duration <= _MAX_DURATION_NS and 0 < self.start_ns < MAX_TIME_NS else None

    @property
    def exception(self) -> Mapping[str, Any]:
        """The attributes of the span's last exception event, or an empty mapping."""
        return next((event.attributes for event in reversed(self.events) if event.name == "exception"), {})
