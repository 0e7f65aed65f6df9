"""A span that writes directly to protobuf, which is cheaper than the SDK's. Tools use it through the standard API."""

import os
from collections.abc import Callable, Mapping, Sequence
from random import Random
from time import time_ns
from typing import Any, override

from opentelemetry.context import Context
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.trace import (
    DEFAULT_TRACE_STATE,
    Link,
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)
lazy from opentelemetry.sdk.trace.sampling import Decision, Sampler

from adktrace.redaction.sanitize import sanitize_name
from adktrace.tracing.export.encoding import (
    MAX_ITEM_COUNT,
    encode_attributes,
    encode_ids_and_times,
    encode_span_header,
    write_attributes,
)
from adktrace.tracing.recorded_errors import add_exception_event, describe_recorded_exception

MAX_SPAN_BYTES = 3 * 2**20

# An application may seed the global generator. Using it would alter the application's sequence and repeat ids.
_random = Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_CLIENT = SpanKind.CLIENT
_CLIENT_KIND, _INTERNAL_KIND = trace_pb2.Span.SPAN_KIND_CLIENT, trace_pb2.Span.SPAN_KIND_INTERNAL
_LOCAL_FLAGS: int = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE_FLAGS = _LOCAL_FLAGS | trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK


class ProtobufTracer:
    """Records every span, and exports it as a serialized Span message.

    Args:
        export_span: Receives the sampled spans.
        export_to_sidecar: Receives the spans that only a sidecar may get.
        sampler: Sets the sampled flag. If it is None, a span has its parent's flag, and a root is sampled.
    """

    def __init__(
        self, export_span: Callable[[bytes], None], export_to_sidecar: Callable[[bytes], None], sampler: Sampler | None
    ) -> None:
        self.export_span = export_span
        self.export_to_sidecar = export_to_sidecar
        self._sampler = sampler

    def start_span(
        self,
        name: str,
        parent: SpanContext,
        kind: SpanKind,
        attributes: Mapping[str, Any],
        links: Sequence[Link],
        start_time: int,
    ) -> ProtobufSpan:
        """Start a child of `parent`, or a new trace if `parent` is invalid."""
        trace_id, parent_id, is_remote, flags, trace_state, is_valid = parent
        if not is_valid:
            trace_id, flags = _random.getrandbits(128) or 1, _SAMPLED
        if self._sampler is not None:
            context = set_span_in_context(NonRecordingSpan(parent), Context())
            decision = self._sampler.should_sample(context, trace_id, name, kind, attributes, links).decision
            flags = TraceFlags(flags & ~_SAMPLED | (decision is Decision.RECORD_AND_SAMPLE))
        header = encode_span_header(
            name,
            _CLIENT_KIND if kind is _CLIENT else _INTERNAL_KIND,
            flags | _SAMPLED | (_REMOTE_FLAGS if is_remote else _LOCAL_FLAGS),
        )
        if is_valid and trace_state is not DEFAULT_TRACE_STATE:
            header += trace_pb2.Span(trace_state=trace_state.to_header()).SerializeToString()
        span_context = SpanContext(trace_id, _random.getrandbits(64) or 1, False, flags, trace_state)
        span = ProtobufSpan(span_context, parent_id if is_valid else 0, start_time, header, attributes, self)
        for link in links:
            span.add_link(link.context)
        return span


class ProtobufSpan(Span):
    """A span that starts with the serialized fields in `header`, and is exported through `tracer` when it ends.

    Attributes:
        context: The span context.
        is_sidecar_only: Whether only a sidecar may get the span, even if it is sampled.
    """

    is_sidecar_only = False

    def __init__(
        self,
        context: SpanContext,
        parent_id: int,
        start_ns: int,
        header: bytes,
        attributes: Mapping[str, Any],
        tracer: ProtobufTracer,
    ) -> None:
        self.context = context
        self._parent_id = parent_id
        self._start_ns = start_ns
        self._header = header
        self._optional_fields: trace_pb2.Span | None = None
        self._tracer = tracer
        self.attributes = dict(attributes)
        self._is_ended = False

    @property
    def _message(self) -> trace_pb2.Span:
        """The events, links, status and updated name. Most spans have none, and never create this message."""
        if self._optional_fields is None:
            self._optional_fields = trace_pb2.Span()
        return self._optional_fields

    def replace_ids(self, span_context: SpanContext) -> None:
        """Use the ids of `span_context`, unless that would move this span out of its parent's trace."""
        if span_context.trace_id == self.context.trace_id or not self._parent_id:
            self.context = span_context

    @override
    def get_span_context(self) -> SpanContext:
        return self.context

    @override
    def is_recording(self) -> bool:
        return not self._is_ended

    @override
    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self.attributes.update(attributes)

    @override
    def set_attribute(self, key: str, value: Any) -> None:
        self.attributes[key] = value

    @override
    def update_name(self, name: str) -> None:
        self._message.name = sanitize_name(name)

    @override
    def add_event(self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None) -> None:
        events = self._message.events
        if len(events) == MAX_ITEM_COUNT:
            del events[0]
            self._message.dropped_events_count += 1
        write_attributes(
            events.add(name=sanitize_name(name), time_unix_nano=timestamp or time_ns()).attributes, attributes
        )

    @override
    def add_link(self, context: SpanContext, attributes: Mapping[str, Any] | None = None) -> None:
        if len(self._message.links) == MAX_ITEM_COUNT:
            self._message.dropped_links_count += 1
            return
        link = self._message.links.add(
            trace_id=context.trace_id.to_bytes(16),
            span_id=context.span_id.to_bytes(8),
            flags=context.trace_flags | (_REMOTE_FLAGS if context.is_remote else _LOCAL_FLAGS),
        )
        write_attributes(link.attributes, attributes)

    @override
    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if isinstance(status, Status):
            description, status = status.description, status.status_code
        if status is StatusCode.UNSET:
            return
        self._message.status.code = status.value
        self._message.status.message = sanitize_name(description or "")

    @override
    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, Any] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        add_exception_event(self, describe_recorded_exception(exception, attributes, timestamp), with_content=False)

    @override
    def end(self, end_time: int | None = None) -> None:
        if self._is_ended:
            return
        self._is_ended = True
        trace_id, span_id, _, flags, _, _ = self.context
        fields = encode_ids_and_times(trace_id, span_id, self._parent_id, self._start_ns, end_time or time_ns())
        fields += self._header
        if self._optional_fields is not None:
            fields += self._optional_fields.SerializeToString()
        encoded_attributes = encode_attributes(self.attributes)
        encoded = fields + b"".join(encoded_attributes)
        is_sidecar_only = self.is_sidecar_only or not flags & _SAMPLED
        export_span = self._tracer.export_to_sidecar if is_sidecar_only else self._tracer.export_span
        export_span(encoded if len(encoded) <= MAX_SPAN_BYTES else _serialize_truncated(fields, encoded_attributes))


def _serialize_truncated(encoded_fields: bytes, encoded_attributes: list[bytes]) -> bytes:
    """Serialize a span without the largest of its `encoded_attributes`, so that it fits in `MAX_SPAN_BYTES`."""
    message = trace_pb2.Span.FromString(encoded_fields)
    max_item_bytes = MAX_SPAN_BYTES // (4 * MAX_ITEM_COUNT)
    items: list[Any] = [*message.events, *message.links]
    for item in items:
        if item.ByteSize() > max_item_bytes:
            item.dropped_attributes_count = len(item.attributes)
            item.ClearField("attributes")
    encoded_attributes.sort(key=len)
    size = message.ByteSize() + sum(map(len, encoded_attributes))
    while size > MAX_SPAN_BYTES and encoded_attributes:
        size -= len(encoded_attributes.pop())
        message.dropped_attributes_count += 1
    return message.SerializeToString() + b"".join(encoded_attributes)
