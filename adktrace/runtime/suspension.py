"""The signal with which a permission request unwinds a turn that must wait for a person."""

from collections.abc import Iterable

from adktrace.services.journal import StoredRequest


class Suspension(BaseException):
    """Unwinds to the root of the turn or task. It is no Exception, so that a tool's error handling lets it pass."""

    def __init__(self, requests: Iterable[StoredRequest]) -> None:
        super().__init__("The turn is suspended until its permission requests are answered. Do not catch this.")
        self.requests = tuple({item.request.id: item for item in requests}.values())


def find_suspension(error: BaseException | None) -> Suspension | None:
    """Return `error` if it is a Suspension, the combined suspensions if it is a group of them, and otherwise None."""
    if not isinstance(error, BaseExceptionGroup):
        return error if isinstance(error, Suspension) else None
    return merge_suspensions([item for member in error.exceptions if (item := find_suspension(member))])


def merge_suspensions(suspensions: Iterable[Suspension]) -> Suspension | None:
    """Return one Suspension with the requests of all `suspensions`, or None if there are none."""
    requests = [request for suspension in suspensions for request in suspension.requests]
    return Suspension(requests) if requests else None
