"""Forwarding to a real Jaeger."""

import json
from math import inf, nan

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.forwarding.harness import build_turn_spans, get_backlog_size, open_forwarding_store, wait_for_results
from tests.otlp.helpers import parse_spans, read_file
from tests.storage.helpers import write_spans
from tests.support.jaeger import Jaeger
from tests.support.programs import wait_until
from tests.support.spans import MILLISECOND, TurnSpans, build_request, encode_key_values


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with Jaeger(tmp_path_factory.mktemp("jaeger")) as jaeger:
        yield jaeger


@pytest.fixture
def store(tmp_path, jaeger):
    with open_forwarding_store(tmp_path, jaeger.forward_url) as store:
        yield store


def wait_for_spans(jaeger, turn, count=None):
    """Wait until Jaeger has the spans of `turn`, and return them by name."""
    wait_until(lambda: len(jaeger.fetch_spans(turn.trace_id.hex())) == (count or len(turn.spans)))
    return {span["operationName"]: span for span in jaeger.fetch_spans(turn.trace_id.hex())}


def tags_to_dict(tags):
    return {tag["key"]: tag["value"] for tag in tags}


def test_every_value_type_is_translated(store, jaeger, rng):
    cases = {
        "text": ("naïve \0 🙂", "string", "naïve \0 🙂"),
        "blank": ("", "string", ""),
        "unset": (None, "string", ""),
        "yes": (True, "bool", True),
        "no": (False, "bool", False),
        "zero": (0, "int64", 0),
        "least": (-(2**63), "int64", -(2**63)),
        "half": (0.5, "float64", 0.5),
        "nan": (nan, "string", "NaN"),
        "infinite": (-inf, "string", "-Infinity"),
        "bytes": (b"\xff\0", "binary", "/wA="),
        "list": (["é", 1, None, b"\xff"], "string", '["é",1,null,"/w=="]'),
        "map": ({"a": {"b": [True]}}, "string", '{"a":{"b":[true]}}'),
    }
    turn = TurnSpans(rng)
    turn.add_tool_call(attributes={key: case[0] for key, case in cases.items()})
    write_spans(store, turn.spans)
    tags = {
        tag["key"]: (tag["type"], tag["value"]) for tag in wait_for_spans(jaeger, turn)["execute_tool search"]["tags"]
    }
    assert {key: tags[key] for key in cases} == {key: case[1:] for key, case in cases.items()}


def test_kinds_status_events_links_and_times_are_translated(store, jaeger, rng):
    turn, other = TurnSpans(rng, start_ns=1_800_000_000_123_456_000), TurnSpans(rng)
    for kind in range(6):
        turn.add_plain_span(f"kind {kind}").kind = kind
    turn.add_plain_span("fine").status.code = 1
    failed = turn.add_tool_call(outcome="error", start=5, end=1505)
    failed.status.message, failed.trace_state, failed.dropped_events_count = "No stock.", "a=b", 3
    event_time_ns = turn.start_ns + 7 * MILLISECOND
    failed.events.add(
        name="exception", time_unix_nano=event_time_ns, attributes=encode_key_values({"exception.type": "KeyError"})
    )
    failed.links.add(trace_id=other.trace_id, span_id=other.root_id, attributes=encode_key_values({"why": "launched"}))
    turn.add_root()
    write_spans(store, turn.spans)

    spans = wait_for_spans(jaeger, turn)
    kinds = [spans[f"kind {kind}"]["attributes"].get("span.kind") for kind in range(6)]
    assert kinds == [None, "internal", "server", "client", "producer", "consumer"]
    assert spans["fine"]["attributes"]["otel.status_code"] == "OK"
    assert "error" not in spans["fine"]["attributes"]
    assert spans["invoke_runner clerk"]["references"] == []
    tool = spans["execute_tool search"]
    assert (tool["spanID"], tool["startTime"]) == (failed.span_id.hex(), 1_800_000_000_128_456)
    assert tool["duration"] == 1_500_000
    expected = {"error": True, "otel.status_code": "ERROR", "otel.status_description": "No stock."}
    expected |= {"w3c.tracestate": "a=b", "otel.dropped_events_count": 3, "otel.scope.name": "adktrace"}
    assert tool["attributes"].items() >= expected.items()
    target = {"trace_id": other.trace_id.hex(), "span_id": other.root_id.hex()}
    assert tool["references"] == [
        {"refType": "CHILD_OF", "traceID": turn.trace_id.hex(), "spanID": turn.root_id.hex()},
        {"refType": "FOLLOWS_FROM", "traceID": target["trace_id"], "spanID": target["span_id"]},
    ]
    assert {log["timestamp"]: tags_to_dict(log["fields"]) for log in tool["logs"]} == {
        event_time_ns // 1000: {"event": "exception", "exception.type": "KeyError"},
        tool["startTime"]: {"event": "link", "why": "launched", **target},
    }


def test_each_span_retains_its_resource(store, jaeger, rng):
    turn, request = TurnSpans(rng), ExportTraceServiceRequest()
    for index, service in enumerate(["shop", "bank", "shop"]):
        request.MergeFromString(build_request([turn.add_plain_span(f"span {index}")], service))
        request.resource_spans[index].resource.attributes.extend(encode_key_values({"host.name": f"{service}-1"}))
    store.write_request(request.SerializeToString())
    spans, processes = wait_for_spans(jaeger, turn), jaeger.fetch_trace(turn.trace_id.hex())["processes"]
    span_processes = [processes[spans[f"span {index}"]["processID"]] for index in range(3)]
    assert [(process["serviceName"], tags_to_dict(process["tags"])) for process in span_processes] == [
        (service, {"host.name": f"{service}-1"}) for service in ["shop", "bank", "shop"]
    ]


def test_invalid_ids_and_times_drop_no_span(store, jaeger, rng):
    turn = TurnSpans(rng)
    turn.add_plain_span("short parent", parent=b"abc").links.add(trace_id=b"x", span_id=bytes(8))
    turn.add_plain_span("backwards", start=9, end=1)
    turn.add_plain_span("endless").end_time_unix_nano = 2**64 - 1
    turn.add_plain_span("timeless").start_time_unix_nano = 0
    turn.add_plain_span("far off").start_time_unix_nano = 2**64 - 1
    write_spans(store, turn.spans)
    spans = wait_for_spans(jaeger, turn)
    assert spans["short parent"]["references"] == []
    assert spans["backwards"]["duration"] == spans["endless"]["duration"] == 0
    assert wait_for_results(store) == {"sent": 5}


def test_large_batches_are_split_and_oversized_span_is_skipped(store, jaeger, rng):
    turn = TurnSpans(rng)
    for size in [900_000] * 3 + [5_000_000] + [900_000] * 3:
        turn.add_tool_call(attributes={"page": "x" * size})
    write_spans(store, turn.spans)
    assert wait_for_results(store) == {"sent": 6, "refused": 1}
    assert len(wait_for_spans(jaeger, turn, 6)["execute_tool search"]["attributes"]["page"]) == 900_000


def test_web_port_is_classified_as_unsupported(tmp_path, jaeger, rng, caplog):
    with open_forwarding_store(tmp_path, jaeger.url) as store:
        write_spans(store, build_turn_spans(rng, 1))
        wait_until(lambda: "Check the scheme, port and path" in caplog.text)
        assert get_backlog_size(store) == 8


def test_backlog_does_not_overflow_jaeger_queue(tmp_path, rng):
    jaeger = Jaeger(tmp_path / "jaeger", on_disk=True)
    with open_forwarding_store(tmp_path, jaeger.forward_url) as store:
        write_spans(store, build_turn_spans(rng, 500))
        with jaeger:
            assert wait_for_results(store) == {"sent": 4000}
            saved, dropped = "jaeger_spans_saved_by_svc_total", "jaeger_spans_dropped_total"
            wait_until(lambda: jaeger.read_counter(saved) + jaeger.read_counter(dropped) == 4000)
            assert jaeger.read_counter(dropped) == 0


def test_download_from_jaeger_is_imported_as_the_original_spans(store, jaeger, rng):
    turn, other = TurnSpans(rng, start_ns=1_800_000_000_123_456_000), TurnSpans(rng)
    turn.add_model_call(attributes={"gen_ai.response.finish_reasons": ["length"], "temperature": 1.0, "seed": 2**60})
    failed = turn.add_tool_call(outcome="error")
    failed.status.message, failed.trace_state = "No stock.", "a=b"
    failed.events.add(name="retry", time_unix_nano=turn.start_ns, attributes=encode_key_values({"attempt": 2}))
    failed.links.add(trace_id=other.trace_id, span_id=other.root_id, attributes=encode_key_values({"why": "launched"}))
    turn.add_root()
    write_spans(store, turn.spans)
    wait_for_spans(jaeger, turn)
    imported = parse_spans(read_file(json.dumps({"data": [jaeger.fetch_trace(turn.trace_id.hex())]}).encode()))
    assert {span.span_id: span for span in imported} == {
        span.span_id: span for span in parse_spans(build_request(turn.spans))
    }
