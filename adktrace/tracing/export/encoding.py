"""Encodes the fields of a span as OTLP protobuf. Concatenated messages merge, so an encoded field can be cached."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from struct import Struct
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from adktrace.core.immutable import MAX_INTEGER_BITS
from adktrace.core.text import replace_surrogates

MAX_STRING_LENGTH = 2**20
MAX_ITEM_COUNT = 128
_MAX_DEPTH = 4
_MAX_CACHED_STRING_LENGTH = 256
_MAX_CACHED_ATTRIBUTES = 4096
# A tag is the field number and the wire type: 1 for 64 bits, or 2 for bytes that follow their length.
_TRACE_ID_PREFIX = bytes([Span.TRACE_ID_FIELD_NUMBER << 3 | 2, 16])
_SPAN_ID_PREFIX = bytes([Span.SPAN_ID_FIELD_NUMBER << 3 | 2, 8])
_PARENT_ID_PREFIX = bytes([Span.PARENT_SPAN_ID_FIELD_NUMBER << 3 | 2, 8])
_START_TAG = Span.START_TIME_UNIX_NANO_FIELD_NUMBER << 3 | 1
_END_TAG = Span.END_TIME_UNIX_NANO_FIELD_NUMBER << 3 | 1
_IDS_AND_TIMES = Struct("<2s16s2s8sBQBQ")
_IDENTIFIER_KEY_PATTERN = re.compile(
    r"\.(id|name|model|step|outcome|origin|type|kind|resource_kind|decided_by|tool|operation|service_tier)$"
)


def write_attributes(field: Any, attributes: Mapping[str, Any] | None) -> None:
    """Append `attributes` to the repeated KeyValue `field`. A value of an unsupported type becomes its type name."""
    for key, value in islice((attributes or {}).items(), MAX_ITEM_COUNT):
        _write_value(field.add(key=replace_surrogates(str(key))).value, value, _MAX_DEPTH)


def _write_value(target: AnyValue, value: object, remaining_depth: int) -> None:
    if isinstance(value, str):
        target.string_value = replace_surrogates(value[:MAX_STRING_LENGTH])
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and value.bit_length() < 64:
        target.int_value = value
    elif isinstance(value, int) and value.bit_length() <= MAX_INTEGER_BITS:
        target.string_value = f"{value:d}"
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, Sequence) and not isinstance(value, bytes | bytearray) and remaining_depth:
        target.array_value.SetInParent()
        for item in islice(value, MAX_ITEM_COUNT):
            _write_value(target.array_value.values.add(), item, remaining_depth - 1)
    elif isinstance(value, Mapping) and remaining_depth:
        target.kvlist_value.SetInParent()
        for key, item in islice(value.items(), MAX_ITEM_COUNT):
            _write_value(
                target.kvlist_value.values.add(key=replace_surrogates(str(key))).value, item, remaining_depth - 1
            )
    elif value is not None:
        target.string_value = f"<{type(value).__name__}>"


def truncate_attributes(field: Any, max_length: int | None, *, exempt_identifiers: bool) -> None:
    """Truncate the strings in the repeated KeyValue `field` to `max_length` characters, unless that is None.

    With `exempt_identifiers`, the ids and names by which a sidecar groups and counts steps stay complete.
    """
    if max_length is not None:
        for attribute in field:
            if not (exempt_identifiers and _IDENTIFIER_KEY_PATTERN.search(attribute.key)):
                _truncate_value(attribute.value, max_length)


def _truncate_value(value: AnyValue, max_length: int) -> None:
    if len(value.string_value) > max_length:
        value.string_value = value.string_value[:max_length]
    for item in (*value.array_value.values, *(pair.value for pair in value.kvlist_value.values)):
        _truncate_value(item, max_length)


def _encode_attribute(key: str, value: object) -> bytes:
    span = Span()
    _write_value(span.attributes.add(key=replace_surrogates(str(key))).value, value, _MAX_DEPTH)
    return span.SerializeToString()


@lru_cache(maxsize=1024)
def _encode_string_prefix(key: str, length: int) -> bytes:
    """Return the bytes that precede the value of the attribute `key`, if that value is a string of `length` bytes."""
    return _encode_attribute(key, " " * length).removesuffix(b" " * length)


class _EncodedAttributeCache(dict[tuple[str, object, type], bytes]):
    """A bounded cache by key, value and type, because `1 == True`. A cache hit runs no Python code."""

    def __missing__(self, attribute: tuple[str, Any, type]) -> bytes:
        key, value, value_type = attribute
        if value_type is str and len(value) > _MAX_CACHED_STRING_LENGTH:
            return _encode_attribute(key, value)
        if value_type is str and value.isascii():
            # Most misses are new ids, which have few distinct lengths.
            encoded: bytes = _encode_string_prefix(key, len(value)) + value.encode()
        else:
            encoded = _encode_attribute(key, value)
        if len(self) >= _MAX_CACHED_ATTRIBUTES:
            self.clear()
        self[attribute] = encoded
        return encoded


_encode_cached_attribute = _EncodedAttributeCache().__getitem__


def encode_attributes(attributes: Mapping[str, Any]) -> list[bytes]:
    """Return each of `attributes` as a serialized Span message that has no other field."""
    values = attributes.values()
    try:
        return list(map(_encode_cached_attribute, zip(attributes, values, map(type, values), strict=True)))
    except TypeError:
        # A tool set an unhashable value, such as a list, on its span.
        return [_encode_attribute(key, value) for key, value in attributes.items()]


@lru_cache(maxsize=1024)
def encode_span_header(name: str, kind: Span.SpanKind.ValueType, flags: int) -> bytes:
    """Return a serialized Span message with only `name`, `kind` and `flags`."""
    return Span(name=name, kind=kind, flags=flags).SerializeToString()


def encode_ids_and_times(trace_id: int, span_id: int, parent_id: int, start_ns: int, end_ns: int) -> bytes:
    """Return a serialized Span message with only these fields. `parent_id` is 0 for a root span."""
    encoded = _IDS_AND_TIMES.pack(
        _TRACE_ID_PREFIX,
        trace_id.to_bytes(16),
        _SPAN_ID_PREFIX,
        span_id.to_bytes(8),
        _START_TAG,
        start_ns,
        _END_TAG,
        end_ns,
    )
    return encoded + _PARENT_ID_PREFIX + parent_id.to_bytes(8) if parent_id else encoded
