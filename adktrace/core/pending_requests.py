"""The unanswered requests of an application's suspended turns and tasks, without their content."""

from collections.abc import Sequence
from typing import NamedTuple


class PendingRequest(NamedTuple):
    """One request. Times are in seconds since the epoch, and the order of the fields is a wire format."""

    request_id: str
    turn_id: str
    tool: str
    created_at: float
    expires_at: float


class PendingSnapshot(NamedTuple):
    """The `requests` that the session service of `app` had at the time `read_at`, oldest first."""

    app: str
    read_at: float
    requests: Sequence[PendingRequest]
