import math
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adktrace.otlp.attribute_values import MAX_NESTING
from adktrace.otlp.errors import BadRequestError, TooLargeError
from adktrace.otlp.requests import join_request, split_request
from adktrace.semconv import attributes
from adktrace.sidecar.parser import MAX_REQUEST_SPANS
from adktrace.sidecar.storage.base import WriteResult
from tests.storage.helpers import (
    assert_stored_spans,
    find_turn,
    get_samples,
    is_sidecar_store,
    read_stored_spans,
    sum_samples,
    write_spans,
)
from tests.support.spans import TurnSpans, build_request, encode_key_values

KEYS = [value for name, value in vars(attributes).items() if name.isupper() and isinstance(value, str)]
INVALID_VALUES = [
    "",
    "\0",
    "x" * 5000,
    "model",
    -1,
    2**63 - 1,
    math.nan,
    math.inf,
    1e300,
    True,
    b"\xff",
    [],
    [[1]],
    {"a": 1},
    None,
]


def build_nested_value(levels):
    value = "leaf"
    for _ in range(levels):
        value = {"next": value}
    return value


def test_only_spans_without_valid_ids_are_rejected(store, rng):
    turn = TurnSpans(rng)
    for field, value in [("trace_id", b""), ("trace_id", bytes(16)), ("span_id", b"short"), ("span_id", bytes(8))]:
        setattr(turn.add_tool_call(), field, value)
    turn.add_tool_call()
    assert write_spans(store, turn.spans) == WriteResult(accepted=1, rejected=4)
    if is_sidecar_store(store):
        assert sum_samples(store, "tool_calls_total") == 1


def test_request_over_span_limit_is_rejected_atomically(store, rng):
    [(source, good)] = split_request(build_request(TurnSpans(rng).add_typical_steps().spans))
    with pytest.raises(TooLargeError, match="500,000 spans"):
        store.write_request(join_request([(source, [*good, *[b""] * MAX_REQUEST_SPANS])])).result()
    assert read_stored_spans(store) == []
    if is_sidecar_store(store):
        assert sum_samples(store, "sidecar_spans_total") == 0


def test_invalid_attribute_values_are_stored_without_corrupting_metrics(backend):
    @settings(max_examples=backend.scale_count(25))
    @given(st.integers(0, 2**32), st.sampled_from(["adktrace", "third-party"]))
    def check_example(seed, scope):
        rng = random.Random(seed)
        spans = [span for _ in range(10) for span in TurnSpans(rng).add_typical_steps().spans]
        spans += [TurnSpans(rng).add_permission() for _ in range(10)]
        for span in spans:
            span.attributes.extend(encode_key_values({key: rng.choice(INVALID_VALUES) for key in rng.sample(KEYS, 8)}))
            for field in ("start_time_unix_nano", "end_time_unix_nano"):
                setattr(span, field, rng.choice([getattr(span, field), 0, 1, 2**63 - 2, 2**63, 2**64 - 1]))
        with tempfile.TemporaryDirectory() as directory, backend.open_store(Path(directory)) as store:
            assert (
                write_spans(store, spans[::2], scope=scope).accepted
                + write_spans(store, spans[1::2], scope=scope).accepted
                == 90
            )
            if is_sidecar_store(store):
                assert all(0 <= value < 1e16 for value in get_samples(store).values())

    check_example()


def test_invalid_measurements_are_excluded_from_metrics(store, rng):
    turn = TurnSpans(rng)
    turn.add_model_call(-5, 10)
    turn.add_model_call(100, math.nan, start=9, end=3)
    write_spans(store, turn.spans)
    if is_sidecar_store(store):
        assert [sum_samples(store, "model_tokens_total", direction=direction) for direction in ("input", "output")] == [
            100,
            10,
        ]
        assert (sum_samples(store, "model_calls_total"), sum_samples(store, "model_duration_seconds_count")) == (2, 1)
    assert find_turn(store, turn.turn_id).total_usage.tokens == (None, None)


def test_invalid_utf8_is_replaced(store, rng):
    turn = TurnSpans(rng)
    turn.add_tool_call("caf##", {"raw": b"\xff"}).events.add(name="caf##")
    turn.add_tool_call("plain")
    request = build_request(turn.spans, service="caf##").replace(b"caf##", b"caf\xe9\xe9")
    assert store.write_request(request).result() == WriteResult(accepted=2)

    repaired, untouched = sorted(read_stored_spans(store), key=lambda span: span.name)
    assert (repaired.name, repaired.events[0].name) == ("execute_tool caf\ufffd\ufffd", "caf\ufffd\ufffd")
    assert (repaired.attributes[-1].value.bytes_value, untouched) == (b"\xff", turn.spans[1])
    if is_sidecar_store(store):
        assert sum_samples(store, "tool_calls_total", service="caf\ufffd\ufffd") == 2


def test_value_at_nesting_limit_round_trips(store, rng):
    turn = TurnSpans(rng)
    turn.add_tool_call().events.add(attributes=encode_key_values({"deep": build_nested_value(MAX_NESTING)}))
    write_spans(store, turn.spans)
    assert_stored_spans(store, turn.spans)


def test_rejected_request_stores_nothing_and_does_not_affect_others(store, rng):
    deep = TurnSpans(rng).add_typical_steps()
    deep.add_tool_call(attributes={"deep": build_nested_value(MAX_NESTING + 1)})
    good = [TurnSpans(rng).add_typical_steps() for _ in range(3)]
    bodies = [
        build_request(good[0].spans),
        build_request(deep.spans),
        build_request(good[1].spans),
        b"\xff not protobuf",
    ]
    futures = [store.write_request(body) for body in [*bodies, build_request(good[2].spans)]]

    with pytest.raises(BadRequestError, match="nested more than 30"):
        futures[1].result()
    with pytest.raises(BadRequestError, match="not an OTLP"):
        futures[3].result()
    assert [future.result().accepted for future in futures[::2]] == [8, 8, 8]
    assert (len(read_stored_spans(store)), find_turn(store, deep.turn_id)) == (24, None)
    if is_sidecar_store(store):
        assert sum_samples(store, "model_calls_total") == 9


@pytest.mark.parametrize("scope", ["adktrace", "third-party"])
def test_mutated_request_is_rejected_or_stored_as_valid_protobuf(backend, store, rng, scope):
    accepted = 0
    for _ in range(backend.scale_count(300)):
        body = bytearray(build_request(TurnSpans(rng).add_typical_steps().spans, scope=scope))
        for _ in range(rng.randrange(1, 4)):
            body[rng.randrange(len(body))] = rng.randrange(256)
        with suppress(BadRequestError):
            accepted += store.write_request(bytes(body)).result().accepted
    assert len(read_stored_spans(store)) == accepted > 0
