"""Converts the spans that the `ConsoleSpanExporter` of OpenTelemetry for Python or JavaScript prints."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from adktrace.otlp.import_formats.builder import (
    JsonObject,
    build_attributes,
    build_request,
    build_status,
    convert_to_nanoseconds,
)
from adktrace.semconv import attributes as names
from adktrace.semconv.values import NANOSECONDS_PER_SECOND

_EPOCH = datetime.fromtimestamp(0, UTC)
_TRACE_STATE_ENTRY = re.compile(r"\{key=([^,]++), value=([^,]*)\}")


def convert_python_span(span: JsonObject) -> Iterator[JsonObject]:
    """Yield the request for a `span` from the Python exporter."""
    attributes, status, resource = span.get("attributes") or {}, span.get("status") or {}, span.get("resource") or {}
    trace_state = _TRACE_STATE_ENTRY.findall(span["context"].get("trace_state", ""))
    fields = {
        **_convert_python_ids(span["context"]),
        "parentSpanId": (span.get("parent_id") or "").removeprefix("0x"),
        "traceState": ",".join(map("=".join, trace_state)),
        "name": span["name"],
        "kind": span.get("kind", "").replace("SpanKind.", "SPAN_KIND_"),
        "startTimeUnixNano": _parse_timestamp(span["start_time"]),
        "endTimeUnixNano": _parse_timestamp(span["end_time"]),
        "status": build_status(status.get("status_code", "UNSET"), status.get("description")),
        "attributes": build_attributes(attributes),
        "events": [_build_event(event, _parse_timestamp(event["timestamp"])) for event in span.get("events") or ()],
        "links": [
            _convert_python_ids(link["context"]) | {"attributes": build_attributes(link.get("attributes"))}
            for link in span.get("links") or ()
        ],
    }
    # The exporter omits the instrumentation scope.
    scope = {"name": names.SCOPE} if names.STEP in attributes else {}
    yield build_request(resource.get("attributes", resource), scope, fields)


def convert_javascript_span(span: JsonObject) -> Iterator[JsonObject]:
    """Yield the request for a `span` from the JavaScript exporter, version 1 or 2."""
    start_ns = convert_to_nanoseconds(span["timestamp"])
    fields = {
        "traceId": span["traceId"],
        "spanId": span["id"],
        "parentSpanId": span.get("parentId") or (span.get("parentSpanContext") or {}).get("spanId"),
        "traceState": span.get("traceState"),
        "name": span["name"],
        # The API numbers the kinds from 0, and OTLP from 1.
        "kind": span["kind"] + 1,
        "startTimeUnixNano": start_ns,
        "endTimeUnixNano": start_ns + convert_to_nanoseconds(span["duration"]),
        "status": span.get("status"),
        "attributes": build_attributes(span.get("attributes")),
        "events": [_build_event(event, _convert_time_pair(*event["time"])) for event in span.get("events") or ()],
        "links": [
            link["context"] | {"traceState": None, "attributes": build_attributes(link.get("attributes"))}
            for link in span.get("links") or ()
        ],
    }
    yield build_request((span.get("resource") or {}).get("attributes"), span.get("instrumentationScope") or {}, fields)


def _build_event(event: JsonObject, time_ns: int) -> JsonObject:
    return {"name": event["name"], "timeUnixNano": time_ns, "attributes": build_attributes(event.get("attributes"))}


def _convert_python_ids(context: JsonObject) -> JsonObject:
    return {"traceId": context["trace_id"].removeprefix("0x"), "spanId": context["span_id"].removeprefix("0x")}


def _parse_timestamp(text: str) -> int:
    return (datetime.fromisoformat(text) - _EPOCH) // timedelta(microseconds=1) * 1000


def _convert_time_pair(seconds: int, nanoseconds: int) -> int:
    return int(seconds) * NANOSECONDS_PER_SECOND + int(nanoseconds)
