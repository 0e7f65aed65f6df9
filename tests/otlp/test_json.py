import json
import random
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest as Request
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from adktrace.otlp.errors import BadRequestError, TooLargeError
from adktrace.otlp.json import MAX_VALUES, json_to_protobuf
from tests.sidecar.clients import to_document, to_json
from tests.support.spans import TurnSpans, build_request, decode_spans, encode_key_values

TEXT = st.text(max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | TEXT | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
ATTRIBUTES = st.dictionaries(TEXT, VALUES, max_size=3).map(encode_key_values)
TIMES = st.integers(0, 2**64 - 1)
SPANS = st.builds(
    Span,
    trace_id=st.binary(max_size=16),
    parent_span_id=st.binary(max_size=8),
    name=TEXT,
    kind=st.integers(0, 7),
    flags=st.integers(0, 2**32 - 1),
    end_time_unix_nano=TIMES,
    attributes=ATTRIBUTES,
    status=st.fixed_dictionaries({"code": st.integers(0, 2), "message": TEXT}),
    events=st.lists(st.builds(Span.Event, time_unix_nano=TIMES, attributes=ATTRIBUTES), max_size=1),
    links=st.lists(st.builds(Span.Link, span_id=st.binary(max_size=8)), max_size=1),
)
INVALID_VALUES = [
    None,
    True,
    -1,
    1.5,
    2**64,
    10**400,
    float("nan"),
    "",
    "sNaN",
    "1e999999999",
    "\ud800",
    "٣",
    [],
    [[]],
    {},
]
INVALID_VALUES += [{"key": "k", "value": {"intValue": 1}}, [{"key": ["k"], "value": {"stringValue": 1}}]]


def parse_span(span_text):
    body = b'{"resourceSpans": [{"scopeSpans": [{"spans": [%s]}]}]}' % span_text.encode()
    [span] = decode_spans(json_to_protobuf(body, Request))
    return span


@given(st.lists(SPANS, max_size=2), st.booleans(), st.booleans(), st.booleans())
def test_decoder_round_trips_output_of_protobuf_json_writer(spans, numbers, snake_case, escaped):
    request = Request.FromString(build_request(spans))
    document = to_document(request, use_integers_for_enums=numbers, preserving_proto_field_name=snake_case)
    assert Request.FromString(json_to_protobuf(json.dumps(document, ensure_ascii=escaped).encode(), Request)) == request


def walk_values(value):
    for key in value if type(value) is dict else range(len(value)) if type(value) is list else ():
        yield value, key
        yield from walk_values(value[key])


def test_invalid_value_in_one_span_does_not_affect_other_spans():
    turn = TurnSpans(random.Random(1))
    mutated_span = turn.add_plain_span("a", {"s": "é", "i": 1, "f": 1.5, "b": True, "y": b"\xff", "l": [{"k": "v"}]})
    mutated_span.MergeFrom(Span(kind=3, status={"code": 2}, events=[{"name": "e"}], links=[{"span_id": bytes(8)}]))
    other_span = turn.add_plain_span("b", {"i": 1})
    document = json.loads(to_json(build_request(turn.spans)))
    for container, key in list(walk_values(document["resourceSpans"][0]["scopeSpans"][0]["spans"][0])):
        original = container[key]
        for container[key] in INVALID_VALUES:
            assert decode_spans(json_to_protobuf(json.dumps(document).encode(), Request))[1] == other_span
        container[key] = original


def test_corrupt_json_is_rejected_or_yields_valid_protobuf():
    rng, decoded_count = random.Random(2), 0
    valid_body = to_json(build_request([TurnSpans(rng).add_model_call()]))
    for _ in range(2000):
        start = rng.randrange(len(valid_body))
        body = valid_body[:start] + rng.randbytes(rng.randrange(3)) + valid_body[start + rng.randrange(9) :]
        with suppress(BadRequestError):
            decoded_count += len(decode_spans(json_to_protobuf(body, Request)))
    assert 0 < decoded_count < 2000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"spanId": "AbCdEf0123456789"}', Span(span_id=bytes.fromhex("abcdef0123456789"))),
        ('{"spanId": "q83vASNFZ4k=", "name": "base64"}', Span(name="base64")),
        ('{"endTimeUnixNano": 1799170992909153897}', Span(end_time_unix_nano=1799170992909153897)),
        ('{"endTimeUnixNano": 1.7e18}', Span(end_time_unix_nano=17 * 10**17)),
        ('{"endTimeUnixNano": "-1", "flags": 4294967296, "startTimeUnixNano": "1e-999999999"}', Span()),
        ('{"name": "half \\ud83d", "future": {"field": [1]}}', Span(name="half \ufffd")),
        # protobuf's JSON parser reads these differently.
        ('{"kind": true, "status": {"code": true}}', Span(status={})),
        ('{"kind": "1e3"}', Span(kind=1000)),
        ('{"spanId": "01", "span_id": null}', Span(span_id=b"\1")),
    ],
)
def test_span_field_is_parsed_or_omitted(text, expected):
    assert parse_span(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"intValue": 7}', AnyValue(int_value=7)),
        ('{"intValue": "-7"}', AnyValue(int_value=-7)),
        ('{"intValue": 1.5}', AnyValue()),
        ('{"boolValue": 1}', AnyValue()),
        ('{"doubleValue": "-Infinity"}', AnyValue(double_value=float("-inf"))),
        ('{"bytesValue": "__8"}', AnyValue(bytes_value=b"\xff\xff")),
        ('{"bytesValue": "٣"}', AnyValue()),
    ],
)
def test_attribute_value_is_parsed_or_omitted(text, expected):
    assert parse_span(f'{{"attributes": [{{"key": "k", "value": {text}}}]}}').attributes[0].value == expected


def test_byte_order_mark_and_crlf_are_ignored():
    request = build_request(TurnSpans(random.Random(3)).add_typical_steps().spans)
    body = json.dumps(json.loads(to_json(request)), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert Request.FromString(json_to_protobuf(body, Request)) == Request.FromString(request)


def test_value_limit_excludes_delimiters_inside_strings():
    assert len(parse_span(json.dumps({"name": "," * (MAX_VALUES + 1)})).name) == MAX_VALUES + 1
    with pytest.raises(TooLargeError, match="5,000,000 JSON values"):
        parse_span("{}," * MAX_VALUES + "{}")
