"""Derives the values from spans that the backends index and the debugger shows."""

from collections.abc import Iterable
from typing import NamedTuple

from adktrace.otlp.span import Span
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import UNKNOWN, parse_text
from adktrace.sidecar.storage.stacks import find_raising_location


class PermissionFields(NamedTuple):
    """The text fields of a permission decision."""

    tool: str
    decision: str
    decided_by: str
    approver: str
    rule: str
    resource_kind: str
    resource: str
    mode: str
    reason: str


def get_span_error(span: Span, record: StepRecord | None) -> tuple[str, str]:
    """Return the error type and message of the failed `span`."""
    exception = span.exception
    error_type = (
        (record and record.error_type) or span.attributes.get(names.ERROR_TYPE) or exception.get("exception.type")
    )
    message = (record and record.error_message) or exception.get("exception.message") or span.status_message
    return parse_text(error_type), parse_text(message)


def get_stack(span: Span) -> str:
    """Return the stack trace of the failed `span`, or "" if it has none."""
    stack = span.exception.get("exception.stacktrace")
    return stack if type(stack) is str else ""


def get_raising_location(span: Span) -> str:
    """Return the application's source line that raised the error of `span`, or "" if it is unknown."""
    return find_raising_location(get_stack(span))


def get_changed_keys(span: Span) -> list[str]:
    """Return the state keys that the step of `span` wrote."""
    keys = span.attributes.get(names.CHANGED_KEYS)
    return [parse_text(key) for key in keys] if type(keys) is list else []


def get_permission_fields(span: Span, record: StepRecord) -> PermissionFields:
    """Return the text fields of the permission step `span`."""
    attributes = span.attributes
    return PermissionFields(
        tool=record.tool or UNKNOWN,
        decision=record.decision,
        decided_by=record.decided_by,
        approver=parse_text(attributes.get(names.PERMISSION_APPROVER)),
        rule=parse_text(attributes.get(names.PERMISSION_RULE)),
        resource_kind=record.resource_kind,
        resource=parse_text(attributes.get(names.PERMISSION_RESOURCE)),
        mode=parse_text(attributes.get(names.PERMISSION_MODE)),
        reason=parse_text(attributes.get(names.PERMISSION_REASON)),
    )


def get_artifact_key(span: Span, record: StepRecord) -> tuple[str, str, str, str]:
    """Return the app, user id, session id and name of an artifact. The session id is empty in the user scope."""
    attributes = span.attributes
    session_id = parse_text(attributes.get(names.ARTIFACT_SESSION)) or record.session_id
    app, name = parse_text(attributes.get(names.APP)), parse_text(attributes.get(names.ARTIFACT_NAME))
    return app, record.user_id, "" if record.scope == "user" else session_id, name


def calculate_overlap_ns(span: Span, intervals: Iterable[tuple[int, int]]) -> int:
    """Return how much of `span` is covered by the union of the (start_ns, end_ns) `intervals`."""
    overlap_ns, covered_until_ns = 0, span.start_ns
    for start_ns, end_ns in sorted(intervals):
        overlap_ns += max(0, min(end_ns, span.end_ns) - max(start_ns, covered_until_ns))
        covered_until_ns = max(covered_until_ns, end_ns)
    return overlap_ns
