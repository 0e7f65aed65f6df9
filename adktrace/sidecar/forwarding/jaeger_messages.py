"""The subset of Jaeger's collector protocol (jaeger.api_v2) that the forwarder sends."""

from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

STRING, BOOL, INT64, FLOAT64, BINARY = range(5)
CHILD_OF, FOLLOWS_FROM = range(2)
SAMPLED = 1

# Tags and processes are declared as bytes, which have the same wire format, so that each is encoded only once.
_FIELDS = {
    "KeyValue": "string key 1, int32 v_type 2, string v_str 3, bool v_bool 4, int64 v_int64 5, double v_float64 6, "
    "bytes v_binary 7",
    "Time": "int64 seconds 1, int32 nanos 2",
    "Log": "Time timestamp 1, repeated bytes fields 2",
    "SpanRef": "bytes trace_id 1, bytes span_id 2, int32 ref_type 3",
    "Process": "string service_name 1, repeated bytes tags 2",
    "Span": "bytes trace_id 1, bytes span_id 2, string operation_name 3, repeated SpanRef references 4, "
    "uint32 flags 5, Time start_time 6, Time duration 7, repeated bytes tags 8, repeated Log logs 9, bytes process 10",
    "Batch": "repeated Span spans 1, bytes process 2",
    "PostSpansRequest": "Batch batch 1",
}


def _build_message_classes(*names: str) -> list[Any]:
    file = FileDescriptorProto(name="jaeger.proto", syntax="proto3")
    for message_name, fields in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for *repeated, type_name, name, number in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = FieldDescriptorProto.LABEL_REPEATED if repeated else FieldDescriptorProto.LABEL_OPTIONAL
            if type_name in _FIELDS:
                field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{type_name.upper()}")
    pool = DescriptorPool()
    pool.Add(file)
    return [GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


KeyValue, Process, PostSpansRequest = _build_message_classes("KeyValue", "Process", "PostSpansRequest")
