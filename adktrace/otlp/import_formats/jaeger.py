"""Converts the JSON that Jaeger's UI downloads. It reverses the mapping in OpenTelemetry's specification."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from adktrace.otlp.import_formats.builder import (
    JsonObject,
    build_attributes,
    build_request,
    build_status,
    convert_to_nanoseconds,
)
from adktrace.semconv import attributes as names

# Jaeger has no array type, so it stores an array as a string of JSON.
_ARRAY_KEYS = frozenset(
    {names.FINISH_REASONS, names.CHANGED_KEYS, names.DROPPED_ATTRIBUTES, "gen_ai.request.stop_sequences"}
)
_NUMBER_PARSERS = {"int64": int, "float64": float}


def convert_traces(traces: Iterable[JsonObject]) -> Iterator[JsonObject]:
    """Yield one request for each span of `traces`."""
    for trace in traces:
        for span in trace["spans"]:
            process = span.get("process") or trace["processes"][span["processID"]]
            resource = _parse_tags(process.get("tags")) | {"service.name": process["serviceName"]}
            tags = _parse_tags(span.get("tags"))
            scope = {
                field: tags.pop(f"otel.scope.{field}", tags.pop(f"otel.library.{field}", None))
                for field in ("name", "version")
            }
            yield build_request(resource, scope, _convert_span(span, tags))


def _convert_span(span: JsonObject, tags: JsonObject) -> JsonObject:
    """Return `span` in OTLP/JSON. The `tags` that represent its fields are removed, and the rest are attributes."""
    ids, start_ns = _convert_ids(span), convert_to_nanoseconds(span["startTime"])
    status_code = tags.pop("otel.status_code", "UNSET")
    if tags.get("error") in (True, "true"):
        status_code = "ERROR"
        del tags["error"]
    tags.pop("internal.span.format", None)
    fields = {
        **ids,
        "name": span["operationName"],
        "kind": f"SPAN_KIND_{tags.pop('span.kind', 'internal')}".upper(),
        "startTimeUnixNano": start_ns,
        "endTimeUnixNano": start_ns + convert_to_nanoseconds(span["duration"]),
        "traceState": tags.pop("w3c.tracestate", None),
        "status": build_status(status_code, tags.pop("otel.status_description", None)),
        "attributes": build_attributes(tags),
        "events": [],
    }
    links = {}
    for reference in span.get("references") or ():
        target = _convert_ids(reference)
        if reference["refType"] not in ("CHILD_OF", "FOLLOWS_FROM"):
            raise ValueError(f"the refType {reference['refType']!r} is not CHILD_OF or FOLLOWS_FROM")
        if reference["refType"] == "CHILD_OF" and target["traceId"] == ids["traceId"] and "parentSpanId" not in fields:
            fields["parentSpanId"] = target["spanId"]
        else:
            links[target["spanId"]] = target
    for log in span.get("logs") or ():
        values = _parse_tags(log.get("fields"))
        name = values.pop("event", "log")
        # The sidecar forwards the attributes of a link as a log.
        if name == "link" and values.get("span_id") in links:
            values.pop("trace_id", None)
            link = links[values.pop("span_id")]
            link["attributes"] = build_attributes(values)
        else:
            time_ns = convert_to_nanoseconds(log["timestamp"])
            fields["events"].append({"name": name, "timeUnixNano": time_ns, "attributes": build_attributes(values)})
    return fields | {"links": list(links.values())}


def _convert_ids(span: JsonObject) -> JsonObject:
    """Return the ids of a span or reference, with the leading zeros that Jaeger omits."""
    return {"traceId": span["traceID"].zfill(32), "spanId": span["spanID"].zfill(16)}


def _parse_tags(tags: Iterable[JsonObject] | None) -> JsonObject:
    """Return the values of `tags` by key. Binary tags are omitted, because the sidecar would drop them."""
    return {tag["key"]: _parse_tag_value(tag) for tag in tags or () if tag.get("type") != "binary"}


def _parse_tag_value(tag: JsonObject) -> Any:
    value = tag.get("value")
    # Jaeger writes an integer as a string if JavaScript cannot represent it, and a whole float without a fraction.
    if tag.get("type") in _NUMBER_PARSERS:
        return _NUMBER_PARSERS[tag["type"]](value)
    if tag["key"] in _ARRAY_KEYS and type(value) is str and value.startswith("["):
        with suppress(ValueError):
            return json.loads(value)
    return value
