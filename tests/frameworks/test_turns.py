"""Span trees whose summary must not depend on the order in which they arrive."""

import random
from itertools import permutations

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from adktrace.sidecar.storage.turn_summary import THIRD_PARTY_IDLE_SECONDS
from tests.storage.conformance.conftest import SqliteBackend
from tests.storage.helpers import FakeClock, find_turn, sum_samples
from tests.support.spans import TurnSpans, build_request

ADK_1 = ("gcp.vertex.agent", "1.40.0")
ADK_TS = ("iqai-adk", "0.1.0")
CLIENT = ("openai", "")
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
TOKENS = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 10}
RESPONSE = {"gcp.vertex.agent.llm_response": '{"content": {"parts": [{"text": "Hello."}]}}'}
ERROR_RESPONSE = {"gcp.vertex.agent.llm_response": '{"error_code": "429"}'}
FAILED = {"error.type": "RateLimitError"}
COMPLETE_RESPONSE = RESPONSE | TOKENS | {"gen_ai.response.finish_reasons": ["stop"]}

rng = random.Random(7)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with SqliteBackend().open_store(tmp_path_factory.mktemp("store"), clock=FakeClock()) as store:
        yield store


def summarize_in_each_order(store, chain, orders=None):
    """Send a chain of (scope, name, attributes, start, end), each under the one before, in every order."""
    for order in orders or permutations(range(len(chain))):
        spans, parent, requests = TurnSpans(rng), b"", []
        for (scope, version), name, attributes, start, end in chain:
            span = spans.add_plain_span(name, attributes, start, end, parent)
            request = ExportTraceServiceRequest.FromString(build_request([span], spans.turn_id, scope))
            request.resource_spans[0].scope_spans[0].scope.version = version
            requests.append(request.SerializeToString())
            parent = span.span_id
        for index in order:
            store.write_request(requests[index]).result()
        store.options.clock.now += THIRD_PARTY_IDLE_SECONDS
        SqliteBackend().apply_idle_timeouts(store)
        turn = find_turn(store, spans.trace_id.hex())
        calls = {
            outcome: sum_samples(store, "model_calls_total", service=spans.turn_id, outcome=outcome)
            for outcome in ("ok", "error")
        }
        assert turn.total_usage.calls == sum(calls.values())
        yield turn.outcome, calls["ok"], calls["error"], turn.total_usage.tokens


def build_adk_1_chain(outer, inner):
    return [
        (ADK_1, "invocation", {}, 0, 9),
        (ADK_1, "call_llm", {"gen_ai.request.model": "gpt-4o"} | outer, 1, 8),
        (ADK_1, "generate_content gpt-4o", CHAT | inner, 2, 7),
    ]


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        pytest.param(RESPONSE | TOKENS, TOKENS, ("ok", 1, 0, (100, 10)), id="succeeded"),
        pytest.param(RESPONSE | TOKENS, {}, ("ok", 1, 0, (100, 10)), id="tokens only on a partial response"),
        pytest.param(RESPONSE, {}, ("ok", 1, 0, (None, None)), id="the model reports no tokens"),
        pytest.param(RESPONSE, FAILED, ("ok", 0, 1, (0, 0)), id="a callback responds after a failure"),
        pytest.param(ERROR_RESPONSE, {}, ("error", 0, 1, (0, 0)), id="error code"),
        pytest.param(
            COMPLETE_RESPONSE | FAILED, TOKENS, ("error", 0, 1, (100, 10)), id="a callback raises after the response"
        ),
        pytest.param(
            COMPLETE_RESPONSE | FAILED, TOKENS | FAILED, ("error", 0, 1, (100, 10)), id="fails after the response"
        ),
    ],
)
def test_google_adk_1_outer_and_inner_spans_count_as_one_call(store, outer, inner, expected):
    assert set(summarize_in_each_order(store, build_adk_1_chain(outer, inner))) == {expected}


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        pytest.param(TOKENS, TOKENS, ("ok", 1, 0, (100, 10)), id="succeeded"),
        pytest.param(FAILED, FAILED, ("error", 0, 1, (0, 0)), id="failed"),
        pytest.param(TOKENS, FAILED, ("ok", 1, 1, (100, 10)), id="retried"),
    ],
)
def test_client_span_under_framework_span_is_deduplicated(store, outer, inner, expected):
    chain = [(("pydantic", ""), "chat", CHAT | outer, 0, 9), (CLIENT, "chat", CHAT | inner, 1, 8)]
    assert set(summarize_in_each_order(store, chain)) == {expected}


@pytest.mark.parametrize(("reported", "tokens"), [(TOKENS, (100, 10)), ({}, (None, None))])
def test_client_span_under_google_adk_1_spans_is_deduplicated(store, reported, tokens):
    chain = [*build_adk_1_chain(RESPONSE | reported, reported), (CLIENT, "chat", CHAT | reported, 3, 6)]
    assert set(summarize_in_each_order(store, chain)) == {("ok", 1, 0, tokens)}


@pytest.mark.parametrize(("call", "outcome"), [((1, 2), "cancelled"), ((5, 6), "ok")], ids=["before", "after"])
def test_cancelled_tool_cancels_turn_unless_model_call_follows(store, call, outcome):
    chain = [
        (CLIENT, "invoke_agent planner", {"gen_ai.operation.name": "invoke_agent"}, 0, 9),
        (
            CLIENT,
            "execute_tool search",
            {"gen_ai.operation.name": "execute_tool", "error.type": "CancelledError"},
            3,
            4,
        ),
        (CLIENT, "chat", CHAT | TOKENS, *call),
    ]
    assert set(summarize_in_each_order(store, chain)) == {(outcome, 1, 0, (100, 10))}


def test_compaction_call_does_not_override_filtered_response(store):
    adk, filtered = ("gcp.vertex.agent", "2.17.0"), {"gen_ai.response.finish_reasons": ["safety"]}
    chain = [
        (adk, "generate_content gpt-4o", CHAT | filtered | {"gen_ai.usage.input_tokens": 5}, 1, 2),
        (adk, "invoke_agent planner", {"gen_ai.agent.name": "planner"}, 2, 5),
        (adk, "compact_events sliding_window", {"gen_ai.compaction.summarizer_type": "LlmEventSummarizer"}, 3, 4),
    ]
    assert set(summarize_in_each_order(store, chain)) == {("error", 1, 1, (None, None))}


@pytest.mark.parametrize("child", [(0, 12), (-5, 4)], ids=["outlives its root", "on a host whose clock is behind"])
def test_root_span_finalizes_turn_regardless_of_child_timestamps(store, child):
    chain = [(ADK_TS, "invocation", {}, 0, 9), (ADK_TS, "llm_generate [gpt-4o] #1", CHAT | TOKENS, *child)]
    assert set(summarize_in_each_order(store, chain)) == {("ok", 1, 0, (100, 10))}


def test_turn_under_http_span_is_finalized_when_longer_child_has_same_start(store):
    chain = [(("http", ""), "POST /chat", {}, 0, 20), (ADK_TS, "invocation", {}, 1, 9)]
    chain.append((ADK_TS, "llm_generate [gpt-4o] #1", CHAT | TOKENS, 1, 12))
    assert set(summarize_in_each_order(store, chain, permutations([1, 2]))) == {("ok", 1, 0, (100, 10))}


@pytest.mark.parametrize("version", ["", "1.17.0", "1.24.0", "2.2.0", "2.3.0", "3.0.0"])
@pytest.mark.parametrize("failed", [False, True])
def test_model_call_is_counted_once_in_every_google_adk_version(store, version, failed):
    adk, attributes = ("gcp.vertex.agent", version), FAILED if failed else TOKENS
    chain = [(adk, "invocation", {}, 0, 9), (adk, "call_llm", CHAT | attributes, 1, 8)]
    if version >= "1.24":
        chain.append((adk, "generate_content gpt-4o", CHAT | attributes, 2, 7))
    expected = ("error", 0, 1, (0, 0)) if failed else ("ok", 1, 0, (100, 10))
    assert set(summarize_in_each_order(store, chain)) == {expected}


def test_google_adk_for_javascript_turn_fails_when_only_its_model_span_failed(store):
    spans = TurnSpans(rng)
    root = spans.add_plain_span("invoke_workflow planner", {}, 0, 9, b"")
    spans.add_plain_span("generate_content gpt-4o", CHAT, 1, 2, root.span_id).status.code = 2
    request = ExportTraceServiceRequest.FromString(build_request(spans.spans, scope="gcp.vertex.agent"))
    request.resource_spans[0].scope_spans[0].scope.version = "2.7.0"
    store.write_request(request.SerializeToString()).result()
    assert find_turn(store, spans.trace_id.hex()).outcome == "error"
