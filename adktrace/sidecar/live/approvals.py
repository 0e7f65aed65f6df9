"""The pending approvals, from the applications' reports and from the spans of suspended turns.

A request may be answered, resumed or deleted without any span arriving here, so an application's latest snapshot of its
session service takes precedence. Spans add the requests that are newer than it, and remove those that are decided.
"""

import threading
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client.metrics_core import Metric as Family

from adktrace.core.pending_requests import PendingRequest
from adktrace.metrics.pending_approvals import build_approval_gauges
from adktrace.semconv.live_report import LiveReport
from adktrace.semconv.pending_snapshots import OmittedRequests, ReportedSnapshot
from adktrace.semconv.values import NANOSECONDS_PER_SECOND, UNKNOWN
from adktrace.sidecar.storage.base import TraceStore
from adktrace.sidecar.storage.turn_requests import TurnRequest
from adktrace.sidecar.storage.turn_summary import Turn

MAX_APPLICATIONS = 200


class ServiceRequest(NamedTuple):
    """A pending `request` of `service`, with its `turn` if that is stored."""

    service: str
    request: PendingRequest
    turn: Turn | None


class PendingApprovals:
    """The pending requests of all services. It is thread-safe."""

    def __init__(self, store: TraceStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._snapshots: dict[tuple[str, str], ReportedSnapshot] = {}
        """By service and application, least recently updated first."""

    def add_report(self, report: LiveReport) -> None:
        """Retain each snapshot in `report`, unless its application has a later one."""
        with self._lock:
            for snapshot in report.pending_snapshots:
                key = (report.service or UNKNOWN, snapshot.app)
                latest = self._snapshots.pop(key, snapshot)
                # A time in the future must not block the snapshots of other processes.
                is_outdated = snapshot.read_at < latest.read_at <= self._store.options.clock()
                self._snapshots[key] = latest if is_outdated else snapshot
                if len(self._snapshots) > MAX_APPLICATIONS:
                    del self._snapshots[next(iter(self._snapshots))]

    def list_requests(self) -> list[ServiceRequest]:
        """Return the pending requests, oldest first, except those that `list_omitted_requests` counts."""
        now, snapshots = self._store.options.clock(), self._copy_snapshots()
        requests = {
            request.request_id: (service, request)
            for (service, _), snapshot in snapshots.items()
            for request in snapshot.requests
        }
        turns = {
            turn.turn_id: turn
            for turn in self._store.list_turns_with_pending_requests(int(now * NANOSECONDS_PER_SECOND))
        }
        if other_turn_ids := {request.turn_id for _, request in requests.values()} - turns.keys():
            turns |= self._store.load_turns(other_turn_ids)
        for turn in turns.values():
            for stored in turn.requests:
                snapshot = snapshots.get((turn.service, stored.app))
                if not stored.expires_ns:
                    requests.pop(stored.request_id, None)
                elif snapshot is None or snapshot.read_at < _get_storage_time(turn, stored):
                    times = (stored.created_ns / NANOSECONDS_PER_SECOND, stored.expires_ns / NANOSECONDS_PER_SECOND)
                    request = PendingRequest(stored.request_id, turn.turn_id, stored.tool, *times)
                    requests.setdefault(stored.request_id, (turn.service, request))
        erased_ids = self._store.find_erased_turn_ids(other_turn_ids) if other_turn_ids else ()
        return [
            ServiceRequest(service, request, turns.get(request.turn_id))
            for service, request in sorted(requests.values(), key=lambda pair: pair[1].created_at)
            if request.expires_at > now and request.turn_id not in erased_ids
        ]

    def list_omitted_requests(self) -> Iterator[tuple[str, OmittedRequests]]:
        """Yield the service and the totals of the requests that a snapshot was too large to list."""
        now = self._store.options.clock()
        for (service, _), snapshot in self._copy_snapshots().items():
            yield from ((service, omitted) for omitted in snapshot.omitted if omitted.expires_at > now)

    def build_gauges(self) -> list[Family]:
        """Return the metric families for the number of pending requests and the age of the oldest."""
        groups = [(service, request.tool, request.created_at, 1) for service, request, _ in self.list_requests()]
        groups += [
            (service, omitted.tool, omitted.created_at, omitted.request_count)
            for service, omitted in self.list_omitted_requests()
        ]
        return build_approval_gauges(groups, self._store.options.clock(), self._store.options.max_label_values)

    def _copy_snapshots(self) -> dict[tuple[str, str], ReportedSnapshot]:
        with self._lock:
            return self._snapshots.copy()


def _get_storage_time(turn: Turn, request: TurnRequest) -> float:
    """Return a Unix time by which `request` was in the session service: the end of the part that it suspended."""
    ends_ns = (part.start_ns + (part.duration_ns or 0) for part in turn.parts if part.start_ns <= request.created_ns)
    return max([request.created_ns, *ends_ns]) / NANOSECONDS_PER_SECOND
