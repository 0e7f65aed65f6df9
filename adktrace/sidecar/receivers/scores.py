"""Converts the scores that arrive as log records or through the API to spans, the only thing that is stored."""

from collections.abc import Mapping
from hashlib import blake2b
from time import time_ns
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from adktrace.core.scores import Score
from adktrace.otlp.attribute_values import decode_attribute, encode_attribute
from adktrace.semconv import attributes as names
from adktrace.semconv.score_event import SCORE_EVENT, SCORE_SPAN, build_score_attributes, parse_score_attributes
from adktrace.semconv.values import parse_text

# The parser removes the content of every scope but that of the monitors.
_SCOPE = "adktrace.scores"


def build_score_request(score: Score, turn_id: str, service: str, user_id: str) -> bytes:
    """Return a serialized trace request that records `score` for `turn_id` at the current time."""
    span = _build_span(score, {names.SCORE_TURN_ID: turn_id, names.USER_ID: user_id}, time_ns())
    resource = Resource(attributes=_encode_attributes({"service.name": service}))
    return ExportTraceServiceRequest(resource_spans=[_group_spans(resource, [span])]).SerializeToString()


def convert_score_logs(request: ExportLogsServiceRequest) -> tuple[bytes, int]:
    """Return a serialized trace request with the valid scores in `request`, and their number."""
    groups, score_count = [], 0
    for resource_logs in request.resource_logs:
        records = (record for scope_logs in resource_logs.scope_logs for record in scope_logs.log_records)
        if spans := list(filter(None, map(_convert_record, records))):
            groups.append(_group_spans(resource_logs.resource, spans))
            score_count += len(spans)
    return ExportTraceServiceRequest(resource_spans=groups).SerializeToString(), score_count


def _convert_record(record: LogRecord) -> Span | None:
    # Older SDKs have no field for the name of an event.
    event_names = (attribute.value.string_value for attribute in record.attributes if attribute.key == "event.name")
    if (record.event_name or next(event_names, "")) != SCORE_EVENT:
        return None
    attributes = dict(decode_attribute(attribute.SerializeToString()) for attribute in record.attributes)
    score, turn_id = parse_score_attributes(attributes), parse_text(attributes.get(names.TURN_ID))
    has_trace = len(record.trace_id) == 16 and any(record.trace_id)
    if score is None or not (turn_id or has_trace):
        return None
    ids = {names.SCORE_TURN_ID: turn_id, names.USER_ID: parse_text(attributes.get(names.USER_ID))}
    span = _build_span(score, ids, record.time_unix_nano or record.observed_time_unix_nano or time_ns())
    if has_trace:
        span.links.add(trace_id=record.trace_id, span_id=record.span_id[:8].ljust(8, b"\0"))
    return span


def _build_span(score: Score, ids: Mapping[str, str], timestamp_ns: int) -> Span:
    event = Span.Event(
        name=SCORE_EVENT, time_unix_nano=timestamp_ns, attributes=_encode_attributes(build_score_attributes(score))
    )
    return Span(
        name=SCORE_SPAN,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=timestamp_ns,
        end_time_unix_nano=timestamp_ns,
        attributes=_encode_attributes(ids),
        events=[event],
    )


def _group_spans(resource: Resource, spans: list[Span]) -> ResourceSpans:
    """Return `spans` under `resource`, with ids that are equal for a score that is sent again."""
    for span in spans:
        # A digest of the comment would let a reader confirm a guess of it.
        identity = Span(start_time_unix_nano=span.start_time_unix_nano, attributes=span.attributes, links=span.links)
        identity.attributes.extend(item for item in span.events[0].attributes if item.key != names.SCORE_COMMENT)
        digest = blake2b(identity.SerializeToString(), digest_size=24).digest()
        span.trace_id, span.span_id = digest[:16], digest[16:]
    return ResourceSpans(
        resource=resource, scope_spans=[ScopeSpans(scope=InstrumentationScope(name=_SCOPE), spans=spans)]
    )


def _encode_attributes(attributes: Mapping[str, Any]) -> list[KeyValue]:
    return [KeyValue.FromString(encode_attribute(key, value)) for key, value in attributes.items() if value != ""]
