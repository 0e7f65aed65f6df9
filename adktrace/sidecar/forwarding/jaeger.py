"""Translates OTLP spans to Jaeger's data model, following the mapping in OpenTelemetry's specification."""

import json
from base64 import b64encode
from collections.abc import Sequence
from itertools import groupby
from math import isfinite
from operator import attrgetter
from typing import Any

from adktrace.otlp.attribute_values import decode_attribute
from adktrace.otlp.messages import ShallowResource, ShallowScope, ShallowSpan
from adktrace.otlp.requests import AttributeCache, Source
from adktrace.otlp.span import MAX_TIME_NS
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.forwarding import jaeger_messages as jaeger
from adktrace.sidecar.forwarding.backlog import StoredSpan


def encode_post_spans_request(spans: Sequence[StoredSpan]) -> bytes:
    """Return `spans` as a serialized jaeger.api_v2.PostSpansRequest."""
    request = jaeger.PostSpansRequest(batch={})
    batch = request.batch
    for source, group in groupby(spans, attrgetter("source")):
        process, scope_tags = _encode_process(source), _encode_scope_tags(source)
        batch.process = batch.process or process
        span_process = b"" if process == batch.process else process
        for span in group:
            _translate_span(ShallowSpan.FromString(span.raw), scope_tags, batch.spans.add(process=span_process))
    return bytes(request.SerializeToString())


def _encode_tag(key: str, value: Any) -> bytes:
    match value:
        case str() | None:
            tag = jaeger.KeyValue(key=key, v_type=jaeger.STRING, v_str=value)
        case bool():
            tag = jaeger.KeyValue(key=key, v_type=jaeger.BOOL, v_bool=value)
        case int():
            tag = jaeger.KeyValue(key=key, v_type=jaeger.INT64, v_int64=value)
        # Jaeger cannot display a trace that has NaN or an infinity in a numeric tag.
        case float() if isfinite(value):
            tag = jaeger.KeyValue(key=key, v_type=jaeger.FLOAT64, v_float64=value)
        case bytes():
            tag = jaeger.KeyValue(key=key, v_type=jaeger.BINARY, v_binary=value)
        case _:
            text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=lambda b: b64encode(b).decode())
            tag = jaeger.KeyValue(key=key, v_type=jaeger.STRING, v_str=text)
    return bytes(tag.SerializeToString())


_convert_attribute = AttributeCache(lambda attribute: _encode_tag(*decode_attribute(attribute))).__getitem__

_KIND_TAGS = {
    number: [_encode_tag("span.kind", name)]
    for number, name in enumerate(("internal", "server", "client", "producer", "consumer"), start=1)
}
_STATUS_TAGS = {
    1: [_encode_tag("otel.status_code", "OK")],
    2: [_encode_tag("otel.status_code", "ERROR"), _encode_tag("error", True)],
}


def _encode_non_empty_tags(values: dict[str, Any]) -> list[bytes]:
    return [_encode_tag(key, value) for key, value in values.items() if value]


def _encode_process(source: Source) -> bytes:
    attributes = ShallowResource.FromString(source.resource).attributes
    tags = [
        _convert_attribute(attribute) for attribute in attributes if decode_attribute(attribute)[0] != "service.name"
    ]
    return bytes(jaeger.Process(service_name=source.service, tags=tags).SerializeToString())


def _encode_scope_tags(source: Source) -> list[bytes]:
    names = {"otel.scope.name": source.scope_name, "otel.scope.version": source.scope_version}
    return [*_encode_non_empty_tags(names), *map(_convert_attribute, ShallowScope.FromString(source.scope).attributes)]


def _translate_span(span: Any, scope_tags: list[bytes], jaeger_span: Any) -> None:
    jaeger_span.trace_id, jaeger_span.span_id, jaeger_span.operation_name = span.trace_id, span.span_id, span.name
    jaeger_span.flags = jaeger.SAMPLED
    start_ns, duration_ns = span.start_time_unix_nano, span.end_time_unix_nano - span.start_time_unix_nano
    _set_time(jaeger_span.start_time, start_ns)
    _set_time(jaeger_span.duration, duration_ns if 0 <= duration_ns <= MAX_TIME_NS else 0)
    status = span.status
    optional_tags = {
        "otel.status_description": status.message,
        "w3c.tracestate": span.trace_state,
        "otel.dropped_attributes_count": span.dropped_attributes_count,
        "otel.dropped_events_count": span.dropped_events_count,
        "otel.dropped_links_count": span.dropped_links_count,
    }
    jaeger_span.tags.extend(
        [
            *map(_convert_attribute, span.attributes[:]),
            *scope_tags,
            *_KIND_TAGS.get(span.kind, ()),
            *_STATUS_TAGS.get(status.code, ()),
            *_encode_non_empty_tags(optional_tags),
        ]
    )
    _add_reference(jaeger_span, jaeger.CHILD_OF, span.trace_id, span.parent_span_id)
    for event in span.events:
        _add_log(jaeger_span, event.time_unix_nano, {"event": event.name}, event.attributes)
    for link in span.links:
        _add_reference(jaeger_span, jaeger.FOLLOWS_FROM, link.trace_id, link.span_id)
        # A Jaeger reference has no attributes, so they become a log.
        if link.attributes:
            target = {"event": "link", "trace_id": link.trace_id.hex(), "span_id": link.span_id.hex()}
            _add_log(jaeger_span, start_ns, target, link.attributes)


def _add_reference(span: Any, ref_type: int, trace_id: bytes, span_id: bytes) -> None:
    # Jaeger rejects the whole request if one id has the wrong length.
    if len(trace_id) == 16 and len(span_id) == 8 and any(trace_id) and any(span_id):
        span.references.add(trace_id=trace_id, span_id=span_id, ref_type=ref_type)


def _add_log(span: Any, time_ns: int, leading_fields: dict[str, str], attributes: Sequence[bytes]) -> None:
    _set_time(
        span.logs.add(fields=[*_encode_non_empty_tags(leading_fields), *map(_convert_attribute, attributes)]).timestamp,
        time_ns,
    )


def _set_time(message: Any, nanoseconds: int) -> None:
    message.seconds, message.nanos = divmod(nanoseconds, NANOSECONDS_PER_SECOND)
