"""Converts between OTLP/JSON and serialized protobuf.

The decoder is driven by the protocol's descriptors. It replaces protobuf's JSON parser, which reads ids as base64, is
slow, and rejects a whole request for one invalid value. This decoder omits an invalid value. If that value is an id,
the store rejects only that span.
"""

import json
import re
from base64 import b64decode
from collections.abc import Callable
from decimal import Decimal
from functools import cache, lru_cache, partial
from typing import Any

import orjson
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue

from adktrace.core.text import replace_surrogates
from adktrace.otlp.attribute_values import MAX_NESTING
from adktrace.otlp.errors import BadRequestError, TooLargeError

MAX_VALUES = 5_000_000

type _ValueParser = Callable[[Any], Any]

_MAX_DEPTH = 3 * MAX_NESTING + 8
_MAX_CACHED_LENGTH = 200
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ENVELOPE_FIELD = re.compile("(resource|scope)_(spans|logs)|spans|log_records")
_BASE64_ID = re.compile(r"[\w+/]{22}==|[\w+/]{11}=", re.ASCII)
_INVALID_VALUE_ERRORS = (TypeError, ValueError, ArithmeticError)
_NESTING_MESSAGE = f"The body is nested too deeply. An attribute value may have at most {MAX_NESTING} levels."
_INTEGER_RANGES: dict[int, range] = {
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_ENUM: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
}


def protobuf_to_json(request: bytes) -> bytes:
    """Encode the serialized trace `request` as one line of OTLP/JSON, the unit of OpenTelemetry's file format."""
    document = MessageToDict(ExportTraceServiceRequest.FromString(request), use_integers_for_enums=True)
    scopes = (scope for resource in document.get("resourceSpans", ()) for scope in resource["scopeSpans"])
    for span in (span for scope in scopes for span in scope["spans"]):
        # OTLP encodes ids as hexadecimal, whereas protobuf's JSON mapping uses base64.
        for fields in (span, *span.get("links", ())):
            for key in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
                fields[key] = b64decode(fields[key]).hex()
    return orjson.dumps(document, option=orjson.OPT_APPEND_NEWLINE)


def json_to_protobuf(body: bytes, request_type: type[Message]) -> bytes:
    """Decode the OTLP/JSON `body` into a serialized `request_type`. Raise BadRequestError if it is invalid."""
    # A parsed value needs far more memory than its text. The first count is fast, but includes the content of strings.
    if _count_delimiters(body) > MAX_VALUES and _count_delimiters(_STRING.sub(b"", body)) > MAX_VALUES:
        raise TooLargeError(f"{MAX_VALUES:,} JSON values")
    try:
        document = create_decoder().decode(body.decode("utf-8-sig", errors="replace") or "{}")
    except json.JSONDecodeError as error:
        raise BadRequestError(f"The body is not JSON: {error}.") from None
    except ValueError:
        raise BadRequestError("The body contains a number with too many digits.") from None
    except RecursionError:
        raise BadRequestError(_NESTING_MESSAGE) from None
    return document_to_protobuf(document, request_type)


def create_decoder() -> json.JSONDecoder:
    """Create a decoder of JSON text whose results `document_to_protobuf` accepts."""
    return json.JSONDecoder(strict=False, object_hook=_intern_attribute)


def document_to_protobuf(document: Any, request_type: type[Message], *, allow_base64_ids: bool = False) -> bytes:
    """Convert the parsed JSON `document` into a serialized `request_type`. Raise BadRequestError if it is invalid.

    With `allow_base64_ids`, an id may also be base64, as protobuf's JSON writers encode it.
    """
    if type(document) is not dict:
        raise BadRequestError("The body must be a JSON object, such as one with resourceSpans.")
    parse_id = _parse_hex_or_base64_id if allow_base64_ids else bytes.fromhex
    try:
        return request_type(**_parse_message(request_type.DESCRIPTOR, document, 0, parse_id)).SerializeToString()
    except RecursionError, DecodeError:
        raise BadRequestError(_NESTING_MESSAGE) from None


def _count_delimiters(body: bytes) -> int:
    """Return an upper bound on the number of values in `body`, or 0 if it is too short to exceed `MAX_VALUES`."""
    return body.count(b",") + body.count(b"{") + body.count(b"[") if len(body) > MAX_VALUES else 0


def _parse_message(descriptor: Any, value: Any, depth: int, parse_id: _ValueParser) -> dict[str, Any]:
    """Convert the JSON object `value` into keyword arguments for the message class of `descriptor`."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    fields: dict[str, Any] = {}
    if type(value) is not dict:
        return fields
    field_table = _build_field_table(descriptor, parse_id)
    for key, item in value.items():
        if item is None or key not in field_table:
            continue
        name, parse, message_type, is_repeated = field_table[key]
        if is_repeated and type(item) is not list:
            if _ENVELOPE_FIELD.fullmatch(name):
                raise BadRequestError(f"{key} must be a JSON list.")
        elif message_type is None:
            try:
                fields[name] = list(map(parse, item)) if is_repeated else parse(item)
            except _INVALID_VALUE_ERRORS:
                continue
        elif not is_repeated:
            fields[name] = _parse_message(message_type, item, depth + 1, parse_id)
        elif message_type is KeyValue.DESCRIPTOR:
            fields[name] = [
                element if type(element) is KeyValue else _parse_message(message_type, element, depth + 1, parse_id)
                for element in item
            ]
        else:
            fields[name] = [_parse_message(message_type, element, depth + 1, parse_id) for element in item]
    return fields


def _intern_attribute(json_object: dict[str, Any]) -> Any:
    """Return a cached KeyValue if `json_object` is a short scalar attribute, and otherwise `json_object`.

    Most of a request is repeated short attributes, so interning them during parsing saves most of its memory.
    """
    if len(json_object) == 2 and type(any_value := json_object.get("value")) is dict and len(any_value) == 1:
        key, ((kind, value),) = json_object.get("key"), any_value.items()
        if type(key) is str and type(value) in (str, int) and len(key + kind) + len(str(value)) < _MAX_CACHED_LENGTH:
            return _create_attribute(key, kind, value)
    return json_object


@lru_cache(4096)
def _create_attribute(key: str, kind: str, value: str | int) -> KeyValue:
    return KeyValue(**_parse_message(KeyValue.DESCRIPTOR, {"key": key, "value": {kind: value}}, 0, bytes.fromhex))


@cache
def _build_field_table(descriptor: Any, parse_id: _ValueParser) -> dict[str, tuple[str, _ValueParser, Any, bool]]:
    """Map each JSON key of `descriptor` to its field's name, scalar parser, message type and `is_repeated`."""
    return {
        key: (field.name, _select_parser(field, parse_id), field.message_type, field.is_repeated)
        for field in descriptor.fields
        for key in (field.name, field.json_name)
    }


def _select_parser(field: Any, parse_id: _ValueParser) -> _ValueParser:
    if field.cpp_type in _INTEGER_RANGES:
        enum_numbers = {value.name: value.number for value in field.enum_type.values} if field.enum_type else {}
        return partial(_parse_integer, _INTEGER_RANGES[field.cpp_type], enum_numbers)
    if field.type == field.TYPE_BYTES:
        return parse_id if field.name.endswith("_id") else _parse_base64
    return {field.TYPE_DOUBLE: float, field.TYPE_BOOL: _parse_boolean}.get(field.type, _parse_string)


def _parse_integer(valid_range: range, enum_numbers: dict[str, int], value: Any) -> int:
    if type(value) is not int:
        value = int(value) if type(value) is str and value.isdecimal() else enum_numbers.get(value, value)
    if type(value) is not int:
        decimal = Decimal(str(value))
        if not valid_range.start <= decimal < valid_range.stop or decimal != int(decimal):
            raise ValueError
        value = int(decimal)
    if value not in valid_range:
        raise ValueError
    return int(value)


def _parse_string(value: Any) -> str:
    if type(value) is not str:
        raise TypeError
    return replace_surrogates(value)


def _parse_boolean(value: Any) -> bool:
    if type(value) is not bool:
        raise TypeError
    return value


def _parse_base64(value: Any) -> bytes:
    """Decode `value` in the standard or URL-safe alphabet, with or without padding."""
    return b64decode(_parse_string(value).replace("-", "+").replace("_", "/") + "==")


def _parse_hex_or_base64_id(value: Any) -> bytes:
    return _parse_base64(value) if _BASE64_ID.fullmatch(value) else bytes.fromhex(value)
