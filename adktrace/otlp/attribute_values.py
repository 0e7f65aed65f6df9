"""Converts between OTLP attributes and Python values."""

from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList

from adktrace.core.text import replace_surrogates
from adktrace.otlp.errors import BadRequestError

# Deeper values would make a forwarded request exceed the 100 levels that protobuf parsers allow.
MAX_NESTING = 30


def decode_attribute(raw: bytes) -> tuple[str, Any]:
    """Return the key and value of the serialized KeyValue `raw`. Raise BadRequestError if it is nested too deeply."""
    attribute = KeyValue.FromString(raw)
    value = attribute.value
    return attribute.key, value.string_value or value.int_value or value.double_value or _decode_value(
        value, MAX_NESTING
    )


def encode_attribute(key: str, value: Any) -> bytes:
    """Return a serialized KeyValue for `key` and `value`. A value of an unsupported type is encoded as empty."""
    return KeyValue(key=key, value=_encode_value(value)).SerializeToString()


def _decode_value(value: AnyValue, remaining_levels: int) -> Any:
    kind = value.WhichOneof("value")
    if kind != "array_value" and kind != "kvlist_value":
        return kind and getattr(value, kind)
    if not remaining_levels:
        raise BadRequestError(f"An attribute's value is nested more than {MAX_NESTING} levels deep.")
    if kind == "array_value":
        return [_decode_value(item, remaining_levels - 1) for item in value.array_value.values]
    return {item.key: _decode_value(item.value, remaining_levels - 1) for item in value.kvlist_value.values}


def _encode_value(value: Any) -> AnyValue:
    match value:
        case str():
            return AnyValue(string_value=replace_surrogates(value))
        case bool():
            return AnyValue(bool_value=value)
        case int():
            return AnyValue(int_value=value)
        case float():
            return AnyValue(double_value=value)
        case bytes():
            return AnyValue(bytes_value=value)
        case dict():
            entries = [KeyValue(key=key, value=_encode_value(item)) for key, item in value.items()]
            return AnyValue(kvlist_value=KeyValueList(values=entries))
        case list() | tuple():
            return AnyValue(array_value=ArrayValue(values=map(_encode_value, value)))
    return AnyValue()
