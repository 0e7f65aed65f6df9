"""The permission requests for which a turn or its tasks were suspended, as their spans describe them."""

from typing import NamedTuple

from adktrace.otlp.span import MAX_TIME_NS, Span
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import NANOSECONDS_PER_SECOND, UNKNOWN, parse_count, parse_text

MAX_REQUESTS = 1000


class TurnRequest(NamedTuple):
    """One request. The order of the fields is a stored format. A decided request has only `request_id`."""

    request_id: str
    expires_ns: int = 0
    created_ns: int = 0
    app: str = ""
    tool: str = ""
    span_id: str = ""


type TurnRequests = tuple[TurnRequest, ...]
"""Ordered by `request_id`."""


def add_request_step(requests: TurnRequests, span: Span, record: StepRecord) -> TurnRequests:
    """Return `requests` with the permission step `span`, which suspends for a request or has its decision."""
    get = span.attributes.get
    request = TurnRequest(parse_text(get(names.PERMISSION_REQUEST_ID)))
    if record.outcome == "suspended":
        expires_at = parse_count(get(names.PERMISSION_EXPIRES_AT), MAX_TIME_NS // NANOSECONDS_PER_SECOND) or 0
        request = TurnRequest(
            request.request_id,
            expires_at * NANOSECONDS_PER_SECOND,
            min(span.start_ns, MAX_TIME_NS),
            parse_text(get(names.APP)),
            record.tool or UNKNOWN,
            span.span_id.hex(),
        )
    by_id = {other.request_id: other for other in requests}
    # A decision sorts first, so it takes precedence in any order of arrival.
    by_id[request.request_id] = min(request, by_id.get(request.request_id, request))
    return tuple(sorted(by_id.values())[:MAX_REQUESTS])
