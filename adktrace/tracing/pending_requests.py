"""Prepares the pending requests that the monitors export."""

from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.pending_requests import PendingRequest, PendingSnapshot
from adktrace.core.steps import PermissionDetail, Step
from adktrace.redaction.sanitize import sanitize_name
from adktrace.semconv.pending_snapshots import MAX_UNIX_TIME
from adktrace.semconv.values import NANOSECONDS_PER_SECOND, UNKNOWN


def sanitize_snapshot(snapshot: PendingSnapshot) -> PendingSnapshot:
    """Return `snapshot` with its names in the form that spans have."""
    return PendingSnapshot(
        sanitize_name(snapshot.app), snapshot.read_at, list(map(_sanitize_request, snapshot.requests))
    )


def create_pending_request(ctx: ReadonlyContext, step: Step, detail: PermissionDetail) -> PendingRequest:
    """Return the request for which the permission `step` with `detail` is suspended."""
    created_at, expires_at = step.start_ns / NANOSECONDS_PER_SECOND, detail.expires_at or MAX_UNIX_TIME
    return _sanitize_request(PendingRequest(detail.request_id or "", ctx.turn_id, detail.tool, created_at, expires_at))


def _sanitize_request(request: PendingRequest) -> PendingRequest:
    tool = sanitize_name(request.tool) or UNKNOWN
    return request._replace(tool=tool, expires_at=min(request.expires_at, MAX_UNIX_TIME))
