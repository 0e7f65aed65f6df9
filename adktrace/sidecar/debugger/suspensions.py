"""Describes the parts and the approvals of suspended and resumed turns."""

import time
from collections import defaultdict
from collections.abc import Sequence

from adktrace.semconv import attributes as names
from adktrace.semconv.pending_snapshots import MAX_LISTED_REQUESTS
from adktrace.semconv.values import NANOSECONDS_PER_SECOND, UNKNOWN, parse_text
from adktrace.sidecar.live.approvals import PendingApprovals
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import TurnWithSpans
from adktrace.sidecar.storage.queries import ApprovalQuery
from adktrace.sidecar.storage.results.approvals import (
    PendingApproval,
    PendingApprovalList,
    TurnApproval,
    TurnPartSummary,
)
from adktrace.sidecar.storage.results.base import to_datetime, to_milliseconds
from adktrace.sidecar.storage.turn_parts import TurnPart, list_own_parts
from adktrace.sidecar.storage.turn_summary import LOST, SUSPENDED


def list_pending_approvals(approvals: PendingApprovals, params: ApprovalQuery) -> PendingApprovalList:
    """Return the requests in `approvals` that match `params`."""

    def is_match(service: str, tool: str) -> bool:
        return params.service in (None, service) and params.tool in (None, tool)

    matches = [item for item in approvals.list_requests() if is_match(item.service, item.request.tool)]
    now = time.time()
    results = [
        PendingApproval(
            request_id=request.request_id,
            service=service,
            tool=request.tool,
            turn_id=request.turn_id,
            requested_at=to_datetime(round(request.created_at * NANOSECONDS_PER_SECOND)),
            expires_at=to_datetime(round(request.expires_at * NANOSECONDS_PER_SECOND)),
            wait_ms=max(0.0, now - request.created_at) * 1000,
            is_turn_stored=turn is not None,
            user_id=turn.user_id or None if turn else None,
            session_id=turn.session_id or None if turn else None,
        )
        for service, request, turn in matches[:MAX_LISTED_REQUESTS]
    ]
    omitted = approvals.list_omitted_requests()
    omitted_count = sum(group.request_count for service, group in omitted if is_match(service, group.tool))
    return PendingApprovalList(results, len(matches) + omitted_count)


def summarize_parts(stored_turn: TurnWithSpans) -> list[TurnPartSummary]:
    """Return the parts of `stored_turn`, or an empty list if it was neither suspended nor resumed."""
    turn, parts = stored_turn.turn, list_own_parts(stored_turn.turn.parts)
    if len(parts) < 2 and not any(part.kind == "resumed" or part.outcome == SUSPENDED for part in parts):
        return []
    spans_by_id = {parsed.span.span_id.hex(): parsed for parsed in stored_turn.spans}
    for lost_part in _infer_unreported_parts(stored_turn.spans, parts, spans_by_id):
        parts.insert(sum(part.start_ns < lost_part.start_ns for part in parts), lost_part)
    summaries: list[TurnPartSummary] = []
    previous_end_ns = None
    for part in parts:
        root = spans_by_id.get(part.span_id)
        summaries.append(
            TurnPartSummary(
                started_at=to_datetime(part.start_ns),
                duration_ms=to_milliseconds(part.duration_ns),
                outcome=turn.get_part_outcome(part),
                span_id=part.span_id or None,
                resumed=part.kind == "resumed" or bool(summaries),
                wait_ms=None if previous_end_ns is None else to_milliseconds(max(0, part.start_ns - previous_end_ns)),
                process=parse_text(root.span.attributes.get(names.PROCESS)) or None if root else None,
            )
        )
        previous_end_ns = part.start_ns + (part.duration_ns or 0)
    return summaries


def _infer_unreported_parts(
    spans: Sequence[ParsedSpan], parts: Sequence[TurnPart], spans_by_id: dict[str, ParsedSpan]
) -> list[TurnPart]:
    """Return each part that was lost before its first live report, so that only child spans show it."""
    roots = [spans_by_id[part.span_id] for part in parts if part.span_id in spans_by_id]
    invocation_ids = {root.record.invocation_id for root in roots if root.record}
    known_trace_ids = {root.span.trace_id for root in roots}
    known_trace_ids |= {bytes.fromhex(step.trace_id) for part in parts for step in part.steps}
    spans_by_trace: defaultdict[bytes, list[ParsedSpan]] = defaultdict(list)
    for parsed in spans:
        span, record = parsed.span, parsed.record
        is_earlier = span.duration_ns is not None and span.end_ns <= parts[-1].start_ns
        if is_earlier and record and record.invocation_id in invocation_ids and span.trace_id not in known_trace_ids:
            spans_by_trace[span.trace_id].append(parsed)
    results = []
    for first, *others in spans_by_trace.values():
        duration_ns = max(parsed.span.end_ns for parsed in (first, *others)) - first.span.start_ns
        results.append(TurnPart("unended", first.span.start_ns, duration_ns, LOST, first.span.span_id.hex()))
    return results


def summarize_approvals(stored_turn: TurnWithSpans, pending: PendingApprovals) -> list[TurnApproval]:
    """Return the requests of `stored_turn` in order. `pending` has the status of the undecided ones."""
    turn, now_ns = stored_turn.turn, time.time_ns()
    if not turn.requests:
        return []
    pending_ids = {item.request.request_id for item in pending.list_requests()} if turn.pending_until_ns else ()
    undecided = {request.request_id: request for request in turn.requests if request.expires_ns}
    approvals: dict[str, TurnApproval] = {}
    for parsed in stored_turn.spans:
        span, record = parsed.span, parsed.record
        request_id = parse_text(span.attributes.get(names.PERMISSION_REQUEST_ID))
        if record is None or not request_id:
            continue
        wait_ns: int | None
        if record.decision:
            status, wait_ns = record.decision, record.get_total_duration_ns(span.duration_ns)
        elif (request := undecided.get(request_id)) is None:
            continue
        elif request_id in pending_ids:
            status, wait_ns = "pending", max(0, now_ns - request.created_ns)
        else:
            status, wait_ns = "expired" if request.expires_ns <= now_ns else "closed", None
        approvals[request_id] = TurnApproval(
            request_id=request_id,
            tool=record.tool or UNKNOWN,
            span_id=span.span_id.hex(),
            status=status,
            wait_ms=to_milliseconds(wait_ns),
            decided_by=record.decided_by or None,
            approver=parse_text(span.attributes.get(names.PERMISSION_APPROVER)) or None,
        )
    return list(approvals.values())
