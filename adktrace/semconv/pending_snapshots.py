"""The JSON form of the pending requests in a live report."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from adktrace.core.pending_requests import PendingRequest, PendingSnapshot
from adktrace.semconv.values import parse_count, parse_text

MAX_LISTED_REQUESTS = 1000
MAX_SNAPSHOTS = 8
"""The number of applications in one report."""
MAX_UNIX_TIME = 2**32


class OmittedRequests(NamedTuple):
    """The requests of one tool that a report only counts, with their earliest start and latest expiry."""

    tool: str
    created_at: float
    expires_at: float
    request_count: int


class ReportedSnapshot(NamedTuple):
    """A PendingSnapshot with its oldest `requests`. The order of the fields is a wire format."""

    app: str
    read_at: float
    requests: Sequence[PendingRequest]
    omitted: Sequence[OmittedRequests] = ()


def limit_snapshot(snapshot: PendingSnapshot) -> ReportedSnapshot:
    """Return `snapshot` with the requests beyond MAX_LISTED_REQUESTS reduced to totals."""
    excess = snapshot.requests[MAX_LISTED_REQUESTS:]
    counts = Counter(request.tool for request in excess)
    starts = {request.tool: request.created_at for request in reversed(excess)}
    expiries = {request.tool: request.expires_at for request in sorted(excess, key=lambda request: request.expires_at)}
    omitted = [OmittedRequests(tool, starts[tool], expiries[tool], count) for tool, count in counts.items()]
    return ReportedSnapshot(snapshot.app, snapshot.read_at, snapshot.requests[:MAX_LISTED_REQUESTS], omitted)


def parse_snapshots(value: object) -> tuple[ReportedSnapshot, ...]:
    """Return the valid snapshots in the decoded JSON `value`, without their invalid requests."""
    return tuple(
        ReportedSnapshot(
            parse_text(app),
            read_at,
            [
                PendingRequest(parse_text(request_id), parse_text(turn_id), parse_text(tool), created_at, expires_at)
                for request_id, turn_id, tool, created_at, expires_at in _filter_rows(requests, 5, MAX_LISTED_REQUESTS)
                if _is_time(created_at) and _is_time(expires_at)
            ],
            [
                OmittedRequests(parse_text(tool), created_at, expires_at, parse_count(count) or 0)
                for tool, created_at, expires_at, count in _filter_rows(omitted, 4, MAX_LISTED_REQUESTS)
                if _is_time(created_at) and _is_time(expires_at)
            ],
        )
        for app, read_at, requests, omitted in _filter_rows(value, 4, MAX_SNAPSHOTS)
        if _is_time(read_at)
    )


def _filter_rows(value: object, length: int, limit: int) -> list[list[Any]]:
    return [row for row in value[:limit] if type(row) is list and len(row) == length] if type(value) is list else []


def _is_time(value: object) -> bool:
    return (type(value) is float or type(value) is int) and 0 <= value <= MAX_UNIX_TIME
