"""Splits OTLP trace requests into spans, and joins spans into requests."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from adktrace.otlp.attribute_values import decode_attribute
from adktrace.otlp.errors import BadRequestError
from adktrace.otlp.messages import ShallowRequest, ShallowResource, ShallowScope, ShallowSpan, repair_text, to_utf8
from adktrace.otlp.span import Span, SpanEvent, SpanLink
from adktrace.semconv.values import UNKNOWN, parse_text

_STATUS_ERROR = 2
_MAX_CACHED_ATTRIBUTES = 8192
_MAX_CACHED_BYTES = 256


class Source(NamedTuple):
    """The resource and instrumentation scope of a group of spans."""

    resource: bytes
    resource_schema: bytes
    scope: bytes
    scope_schema: bytes
    service: str
    scope_name: str
    scope_version: str


class AttributeCache[T](dict[bytes, T]):
    """Caches the result of `convert` for short serialized attributes, most of which repeat across spans."""

    def __init__(self, convert: Callable[[bytes], T]) -> None:
        self._convert = convert

    def __missing__(self, raw: bytes) -> T:
        value = self._convert(raw)
        if len(raw) <= _MAX_CACHED_BYTES:
            if len(self) >= _MAX_CACHED_ATTRIBUTES:
                self.clear()
            self[raw] = value
        return value


_decode_cached = AttributeCache(decode_attribute).__getitem__


def split_request(body: bytes) -> Iterator[tuple[Source, Sequence[bytes]]]:
    """Yield each source in the request `body` with its serialized spans. Raise BadRequestError if it is malformed."""
    try:
        request = ShallowRequest.FromString(body)
    except DecodeError:
        raise BadRequestError("The body is not an OTLP trace request in protobuf encoding.") from None
    for resource_spans in request.resource_spans:
        resource, _, resource_attributes = _parse_header(ShallowResource, resource_spans.resource)
        service = parse_text(resource_attributes.get("service.name")) or UNKNOWN
        resource_schema = to_utf8(resource_spans.schema_url)
        for scope_spans in resource_spans.scope_spans:
            scope, scope_message, _ = _parse_header(ShallowScope, scope_spans.scope)
            scope_schema = to_utf8(scope_spans.schema_url)
            source = Source(
                resource, resource_schema, scope, scope_schema, service, scope_message.name, scope_message.version
            )
            yield source, scope_spans.spans


def join_request(spans_by_source: Iterable[tuple[Source, Iterable[bytes]]]) -> bytes:
    """Return a serialized request that contains the spans of `spans_by_source`, in order."""
    request = ShallowRequest()
    previous_resource = None
    for source, spans in spans_by_source:
        if source[:2] != previous_resource:
            resource_spans = request.resource_spans.add(resource=source.resource, schema_url=source.resource_schema)
            previous_resource = source[:2]
        resource_spans.scope_spans.add(scope=source.scope, schema_url=source.scope_schema, spans=spans)
    return bytes(request.SerializeToString())


def read_span(source: Source, raw: bytes) -> tuple[Span, bytes]:
    """Parse the serialized span `raw`. Return the span, and `raw` with any invalid UTF-8 replaced."""
    try:
        return _parse_span(source, raw), raw
    except DecodeError:
        raw = _repair_utf8(ShallowSpan, raw)
        return _parse_span(source, raw), raw


def decode_resource(resource: bytes) -> dict[str, Any]:
    """Return the attributes of the serialized `resource` of a Source."""
    return _decode_attributes(ShallowResource.FromString(resource))


def _parse_span(source: Source, raw: bytes) -> Span:
    message = ShallowSpan.FromString(raw)
    # The arguments are positional because this runs for every received span.
    span = Span(
        message.trace_id,
        message.span_id,
        message.parent_span_id,
        message.name,
        message.start_time_unix_nano,
        message.end_time_unix_nano,
        dict(map(_decode_cached, message.attributes[:])),
        source.service,
        source.scope_name,
        source.scope_version,
        False,
        "",
        message.trace_state,
        source.resource,
    )
    if message.HasField("status"):
        status = message.status
        span.failed, span.status_message = status.code == _STATUS_ERROR, status.message
    if message.events:
        span.events = [
            SpanEvent(event.name, event.time_unix_nano, _decode_attributes(event)) for event in message.events
        ]
    if message.links:
        span.links = [SpanLink(link.trace_id, link.span_id, _decode_attributes(link)) for link in message.links]
    return span


def _decode_attributes(message: Any) -> dict[str, Any]:
    return dict(map(_decode_cached, message.attributes))


def _parse_header(message_type: Any, raw: bytes) -> tuple[bytes, Any, dict[str, Any]]:
    """Parse a resource or scope. Return its bytes with valid UTF-8, its message and its attributes."""
    try:
        message = message_type.FromString(raw)
        return raw, message, _decode_attributes(message)
    except DecodeError:
        raw = _repair_utf8(message_type, raw)
        message = message_type.FromString(raw)
        return raw, message, _decode_attributes(message)


def _repair_utf8(message_type: Any, raw: bytes) -> bytes:
    try:
        return repair_text(message_type, raw)
    except DecodeError:
        name = message_type.DESCRIPTOR.name
        raise BadRequestError(f"The request contains a {name} that is malformed or nested too deeply.") from None
