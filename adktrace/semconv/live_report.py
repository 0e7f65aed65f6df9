"""The OTLP log record in which a process reports its open steps.

A report is one record, so an intermediate collector cannot split it. It is a full snapshot: a step that a later report
omits has ended, and the steps of a process that stops reporting are lost. It contains ages instead of timestamps, so
clock skew between the sender and the receiver has no effect.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from time import time_ns
from typing import Any, get_args

import orjson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO

from adktrace.core.steps import StepKind
from adktrace.semconv import values
from adktrace.semconv.attributes import SCOPE
from adktrace.semconv.pending_snapshots import ReportedSnapshot, parse_snapshots

EVENT_NAME = "adktrace.live"
LOST_TURN_EVENT_NAME = "adktrace.lost_turn"
"""A sidecar sends a server the last report of each lost turn under this name."""
VERSION = 1

REPORT_INTERVAL_SECONDS = 1.0
"""Seconds between reports while any step is open."""
MAX_STEPS = 5000
MAX_BODY_BYTES = 3 * 2**20

RUNNING = "running"
AWAITING_PERMISSION = "awaiting_permission"
AWAITING_SESSION = "awaiting_session"
STALLED = "stalled"
LOOP_BLOCKED = "loop_blocked"
LOST = "lost"
"""Never reported. The receiver sets it when a process stops reporting."""
REPORTED_STATUSES = (RUNNING, AWAITING_PERMISSION, AWAITING_SESSION, STALLED, LOOP_BLOCKED)

_STEP_KINDS = get_args(StepKind)


@dataclass(frozen=True, slots=True)
class LiveStep:
    """One open step. Trace and span ids are lower-case hex, and an unknown value is empty.

    The field names are a wire format.
    """

    step: str
    name: str
    status: str
    age_seconds: float
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    turn_id: str = ""
    invocation_id: str = ""
    session_id: str = ""
    user_id: str = ""
    agent: str = ""
    origin: str = ""
    """On an invocation: `turn`, `agent_tool` or `task`."""
    location: str = ""
    """The source location at which user code is waiting, as `file:line in function`."""


@dataclass(frozen=True, slots=True)
class LiveReport:
    """The open steps of one process at one time."""

    process_id: str
    """Random, and regenerated after a fork. A report replaces the one with the same id and a lower sequence number."""
    sequence: int
    service: str
    steps: Sequence[LiveStep] = ()
    omitted: Sequence[tuple[str, str, int]] = ()
    """(step, status, count) of the open steps over the size limit. If not empty, an absent step may still be open."""
    pod: str = ""
    """The pod or host of the process."""
    delay_seconds: float = 0.0
    """How long a sidecar held the report before it forwarded it. The steps' ages do not include that time."""
    unsampled_turn_ids: frozenset[str] = frozenset()
    """The turns whose spans the forwarding sidecar may never send."""
    pending_snapshots: Sequence[ReportedSnapshot] = ()
    """The pending requests of the applications that have read them since the previous report."""


_TEXT_FIELDS = [field.name for field in fields(LiveStep) if field.type is str]


def encode_report(report: LiveReport, event_name: str = EVENT_NAME) -> ExportLogsServiceRequest:
    """Encode `report` as one log record with `event_name`."""
    return encode_event(event_name, report.service, format_report(report))


def encode_event(event_name: str, service: str, body: str) -> ExportLogsServiceRequest:
    """Return a request with one log record of `service`."""
    request = ExportLogsServiceRequest()
    resource_logs = request.resource_logs.add()
    resource_logs.resource.attributes.add(key="service.name").value.string_value = service
    scope_logs = resource_logs.scope_logs.add()
    scope_logs.scope.name = SCOPE
    record = scope_logs.log_records.add(
        event_name=event_name, time_unix_nano=time_ns(), severity_number=SEVERITY_NUMBER_INFO
    )
    record.body.string_value = body
    return request


def format_report(report: LiveReport) -> str:
    """Return `report` as JSON, without its service. Trailing steps over the size limit are counted in `omitted`."""
    step_limit = MAX_STEPS
    while len(body := _encode_body(report, step_limit)) > MAX_BODY_BYTES and step_limit:
        step_limit //= 2
    return body.decode()


def _encode_body(report: LiveReport, step_limit: int) -> bytes:
    omitted_counts = Counter((step.step, step.status) for step in report.steps[step_limit:])
    return orjson.dumps(
        {
            "version": VERSION,
            "process_id": report.process_id,
            "sequence": report.sequence,
            "steps": report.steps[:step_limit],
            "omitted": [*report.omitted, *((*key, count) for key, count in omitted_counts.items())],
            "pod": report.pod,
            "delay_seconds": report.delay_seconds,
            "unsampled_turn_ids": sorted(report.unsampled_turn_ids),
            "pending_snapshots": report.pending_snapshots,
        },
        default=list,
    )


def decode_reports(request: ExportLogsServiceRequest, event_name: str = EVENT_NAME) -> list[LiveReport]:
    """Return the reports with `event_name` in `request`, skipping invalid reports and steps. Never raises."""
    return [report for service, body in find_events(request, event_name) if (report := parse_report(body, service))]


def find_events(request: ExportLogsServiceRequest, event_name: str) -> Iterator[tuple[str, str]]:
    """Yield the service and the body of each log record in `request` that has `event_name`."""
    for resource_logs in request.resource_logs:
        resource = {attribute.key: attribute.value.string_value for attribute in resource_logs.resource.attributes}
        service = values.parse_text(resource.get("service.name"))
        for scope_logs in resource_logs.scope_logs:
            for record in scope_logs.log_records:
                if record.event_name == event_name:
                    yield service, record.body.string_value


def parse_report(text: str, service: str) -> LiveReport | None:
    """Return the report of `service` in the JSON `text`, or None if it is invalid."""
    try:
        body = orjson.loads(text) if len(text) <= MAX_BODY_BYTES else None
    except orjson.JSONDecodeError:
        return None
    if type(body) is not dict or body.get("version") != VERSION:
        return None
    process_id, sequence = (
        values.parse_text(body.get("process_id")),
        values.parse_count(body.get("sequence"), 2**63 - 1),
    )
    if not process_id or sequence is None:
        return None
    steps = [step for item in _filter_items(body.get("steps"), dict) if (step := _parse_step(item))]
    omitted = [
        (item[0], item[1], count)
        for item in _filter_items(body.get("omitted"), list)
        if len(item) == 3 and item[0] in _STEP_KINDS and item[1] in REPORTED_STATUSES
        if (count := values.parse_count(item[2]))
    ]
    return LiveReport(
        process_id,
        sequence,
        service,
        tuple(steps),
        tuple(omitted),
        pod=values.parse_text(body.get("pod")),
        delay_seconds=values.parse_seconds(body.get("delay_seconds")) or 0.0,
        unsampled_turn_ids=frozenset(_filter_items(body.get("unsampled_turn_ids"), str))
        & {step.turn_id for step in steps},
        pending_snapshots=parse_snapshots(body.get("pending_snapshots")),
    )


def _filter_items(value: object, item_type: type) -> list[Any]:
    return [item for item in value[:MAX_STEPS] if type(item) is item_type] if type(value) is list else []


def _parse_step(item: dict[str, Any]) -> LiveStep | None:
    text_fields = {name: values.parse_text(item.get(name)) for name in _TEXT_FIELDS}
    age_seconds = values.parse_seconds(item.get("age_seconds"))
    if age_seconds is None or text_fields["step"] not in _STEP_KINDS or text_fields["status"] not in REPORTED_STATUSES:
        return None
    for name, digit_count in (("trace_id", 32), ("span_id", 16), ("parent_span_id", 16)):
        if len(text_fields[name]) != digit_count or text_fields[name].strip("0123456789abcdef"):
            text_fields[name] = ""
    return LiveStep(age_seconds=age_seconds, **text_fields)
