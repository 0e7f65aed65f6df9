"""OTLP trace message types in which selected fields remain unparsed bytes.

Messages, strings and bytes have the same wire type. With spans as bytes, each span can be parsed, stored or rewritten
independently. With attributes as bytes, a repeated attribute is decoded only once.
"""

from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2


def _create_type_lookup(is_bytes_field: Callable[[FieldDescriptorProto], bool]) -> Callable[[str], Any]:
    """Return a function that looks up OTLP message types in which each field matching `is_bytes_field` is bytes."""
    pool = DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for outer in file.message_type:
            for message in (outer, *outer.nested_type):
                for field in filter(is_bytes_field, message.field):
                    field.type = FieldDescriptorProto.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(file)
    return lambda name: GetMessageClass(pool.FindMessageTypeByName(f"opentelemetry.proto.{name}"))


_get_shallow_type = _create_type_lookup(
    lambda field: field.name in ("resource", "scope", "schema_url", "spans", "attributes")
)
_get_lenient_type = _create_type_lookup(lambda field: field.type == FieldDescriptorProto.TYPE_STRING)

# TracesData has the same wire format as an export request.
ShallowRequest = _get_shallow_type("trace.v1.TracesData")
ShallowResource = _get_shallow_type("resource.v1.Resource")
ShallowScope = _get_shallow_type("common.v1.InstrumentationScope")
ShallowSpan = _get_shallow_type("trace.v1.Span")


def repair_text(shallow_type: Any, raw: bytes) -> bytes:
    """Replace invalid UTF-8 in the strings of the serialized message `raw`, for which protobuf parsers reject it."""
    message = _get_lenient_type(shallow_type.DESCRIPTOR.full_name.removeprefix("opentelemetry.proto.")).FromString(raw)
    _repair_message(message)
    return bytes(message.SerializeToString())


def to_utf8(raw: bytes) -> bytes:
    """Return `raw` with U+FFFD in place of each invalid UTF-8 sequence."""
    return raw.decode(errors="replace").encode()


def _repair_message(message: Any) -> None:
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _repair_message(child)
        elif field.type == field.TYPE_BYTES and not field.name.endswith(("_id", "bytes_value")):
            if isinstance(value, bytes):
                setattr(message, field.name, to_utf8(value))
            else:
                value[:] = [to_utf8(item) for item in value]
