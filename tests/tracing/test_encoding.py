from random import Random

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from adktrace.tracing.export.encoding import encode_attributes, encode_ids_and_times, write_attributes


def test_cached_attributes_equal_those_of_the_protobuf_library():
    values = [1, True, 1.0, "1", ("stop",), ["stop"], "é", "\ud800", " ", *("x" * length for length in range(300))]
    for value in values * 2:
        expected = Span()
        write_attributes(expected.attributes, {"key ": value})

        assert Span.FromString(b"".join(encode_attributes({"key ": value}))) == expected


def test_ids_and_times_equal_those_of_the_protobuf_library():
    random = Random(1)
    for parent_bits in range(65):
        trace_id, span_id, parent_id, start_ns, end_ns = map(random.getrandbits, (128, 64, parent_bits, 64, 64))

        assert Span.FromString(encode_ids_and_times(trace_id, span_id, parent_id, start_ns, end_ns)) == Span(
            trace_id=trace_id.to_bytes(16),
            span_id=span_id.to_bytes(8),
            parent_span_id=parent_id.to_bytes(8) if parent_id else b"",
            start_time_unix_nano=start_ns,
            end_time_unix_nano=end_ns,
        )
