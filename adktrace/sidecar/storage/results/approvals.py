"""Results about suspended turns: their parts, their approvals, and the requests that are pending."""

from datetime import datetime

from adktrace.sidecar.storage.results.base import result_model


@result_model
class TurnPartSummary:
    """What one process ran of a turn: its first run, or one resume."""

    started_at: datetime
    duration_ms: float | None
    outcome: str
    span_id: str | None
    """Its first known step."""
    resumed: bool
    """Whether it continues an earlier part, which another sidecar may have."""
    wait_ms: float | None
    """The time since the end of the previous part. Null for the first part in the list."""
    process: str | None
    """Its pod or host and its process id. Null unless its root span is suspended or resumed."""


@result_model
class TurnApproval:
    """A request for which a turn or one of its tasks was suspended."""

    request_id: str
    tool: str
    span_id: str
    status: str
    """`pending`, `allowed`, `denied`, `expired`, or `closed` if it was answered or withdrawn without a step here."""
    wait_ms: float | None
    """From the request to its answer or expiry, or until now if it is pending."""
    decided_by: str | None
    approver: str | None


@result_model
class PendingApproval:
    """An unanswered request of a suspended turn or task."""

    request_id: str
    service: str
    tool: str
    turn_id: str
    requested_at: datetime
    expires_at: datetime
    wait_ms: float
    is_turn_stored: bool
    """False if another sidecar has the turn. The user and the session are null then."""
    user_id: str | None
    session_id: str | None


@result_model
class PendingApprovalList:
    """The requests that wait for an answer."""

    approvals: list[PendingApproval]
    """The oldest 1,000, oldest first."""
    total: int
