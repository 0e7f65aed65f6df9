"""Spans that the installed frameworks do not send: other conventions, other versions and invalid values."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace.metrics.recording import MetricDelta, record_step_metrics
from adktrace.otlp.span import Span, SpanEvent
from adktrace.pricing.cost import calculate_cost
from adktrace.sidecar.translators import translate_span

ADK = "gcp.vertex.agent"
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}


def translate_attributes(name, attributes, scope="any", version="", **options):
    span = Span(b"t" * 16, b"s" * 8, b"p" * 8, name, 1, 2, attributes, scope=scope, scope_version=version, **options)
    return translate_span(span)


def get_token_counts(record):
    kinds = (record.cache_read_tokens, record.cache_write_tokens, record.reasoning_tokens)
    return record.input_tokens, record.output_tokens, *kinds


@pytest.mark.parametrize(
    "attributes",
    [
        CHAT
        | {
            "gen_ai.provider.name": "openai",
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 10,
            "gen_ai.usage.cache_read.input_tokens": 3,
            "gen_ai.usage.cache_write.input_tokens": 2,
            "gen_ai.usage.reasoning.output_tokens": 1,
            "llm.token_count.prompt": 100,
        },
        {
            "gen_ai.system": "openai",
            "gen_ai.request.model": "gpt-4o",
            "gen_ai.usage.prompt_tokens": 100.0,
            "gen_ai.usage.completion_tokens": "10",
            "gen_ai.usage.cache_read_input_tokens": 3,
            "gen_ai.usage.cache_creation.input_tokens": 2,
            "gen_ai.usage.reasoning_tokens": 1,
        },
        {
            "openinference.span.kind": "LLM",
            "llm.provider": "openai",
            "llm.model_name": "gpt-4o",
            "llm.token_count.prompt": 100,
            "llm.token_count.completion": 10,
            "llm.token_count.prompt_details.cache_read": 3,
            "llm.token_count.prompt_details.cache_write": 2,
            "llm.token_count.completion_details.reasoning": 1,
        },
    ],
    ids=["current", "earlier", "openinference"],
)
def test_model_call_is_translated_identically_in_all_conventions(attributes):
    record = translate_attributes("call", attributes)
    assert (record.step, record.provider, record.model or record.response_model, get_token_counts(record)) == (
        "model",
        "openai",
        "gpt-4o",
        (100, 10, 3, 2, 1),
    )


def test_absent_or_invalid_token_counts_are_none():
    assert get_token_counts(translate_attributes("chat", CHAT | {"gen_ai.usage.input_tokens": -1}))[:2] == (None, None)


@pytest.mark.parametrize(
    "attributes",
    [
        {"http.request.method": "POST", "session.id": "monday"},
        {"db.system.name": "postgresql"},
        {"gen_ai.operation.name": "create_agent", "gen_ai.request.model": "gpt-4o", "gen_ai.system": "openai"},
        {"openinference.span.kind": "RETRIEVER"},
    ],
)
def test_non_agent_span_has_no_record(attributes):
    assert translate_attributes("invocation", attributes) is None


def test_run_inside_first_party_model_step_has_no_record():
    run = {"gen_ai.operation.name": "invoke_agent"}
    assert translate_attributes("run", run, trace_state="vendor=1, adktrace=model") is None
    assert translate_attributes("run", run, trace_state="notadktrace=model").step == "agent"


def test_successful_agent_span_does_not_override_failed_model_call():
    assert translate_attributes("invoke_agent a", {"gen_ai.operation.name": "invoke_agent"}).turn_outcome == ""
    assert translate_attributes("chat", CHAT, failed=True).turn_outcome == "error"


def test_cancelled_error_sets_cancelled_outcome():
    event = SpanEvent("exception", 1, {"exception.type": "asyncio.exceptions.CancelledError"})
    assert translate_attributes("execute_tool search", TOOL, failed=True, events=[event]).outcome == "cancelled"


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        ({"error": "down"}, "error"),
        ({"error": {"code": 5}}, "error"),
        ({"isError": True, "content": []}, "error"),
        ({"status": "error", "error_message": "down"}, "error"),
        ({"status": "ERROR", "error_details": "down"}, "error"),
        ({"status": "error", "job": "the one that was asked about"}, "ok"),
        ({"error": None}, "ok"),
        ({"isError": False}, "ok"),
        ({"rows": [{"error": "in a log that was searched"}]}, "ok"),
        ("no error was found", "ok"),
    ],
)
def test_tool_outcome_is_derived_from_result(result, outcome):
    for encoded in (result, json.dumps(result), json.dumps(json.dumps(result))):
        assert (
            translate_attributes("execute_tool search", TOOL | {"gen_ai.tool.call.result": encoded}).outcome == outcome
        )


def test_rejected_approval_sets_denied_outcome():
    response = {"gcp.vertex.agent.tool_response": '{"error": "This tool call is rejected."}'}
    assert translate_attributes("execute_tool search", TOOL | response, ADK).outcome == "denied"


@pytest.mark.parametrize(
    ("total", "output"), [(115, 15), (110, 10)], ids=["excluded from candidates", "included in candidates"]
)
def test_google_adk_1_counts_reasoning_once(total, output):
    counts = {"candidates_token_count": 10, "thoughts_token_count": 5, "total_token_count": total}
    attributes = {
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
        "gcp.vertex.agent.llm_response": json.dumps({"usage_metadata": counts}),
    }
    assert get_token_counts(translate_attributes("call_llm", attributes, ADK, "1.40.0")) == (100, output, 0, 0, 5)


def test_google_adk_1_agent_name_is_extracted_from_instruction():
    request = {"config": {"system_instruction": 'You are an agent. Your internal name is "planner".'}}
    assert (
        translate_attributes("call_llm", {"gcp.vertex.agent.llm_request": json.dumps(request)}, ADK).agent == "planner"
    )


@pytest.mark.parametrize(("messages", "output"), [(1, 0), (128, None)])
def test_missing_token_count_is_zero_only_below_attribute_limit(messages, output):
    attributes = {f"llm.input_messages.{number}.message.role": "user" for number in range(messages)}
    attributes |= {"openinference.span.kind": "LLM", "llm.token_count.prompt": 5}
    assert (
        translate_attributes("generation", attributes, "openinference.instrumentation.openai_agents").output_tokens
        == output
    )


@pytest.mark.parametrize(
    ("response", "counted"),
    [({"content": {}, "finish_reason": "STOP"}, True), ({}, True), ({"content": {}}, False)],
    ids=["model response", "response also evicted", "callback response"],
)
def test_call_with_evicted_request_attributes_is_classified_by_response(response, counted):
    attributes = {f"llm.input_messages.{number}.message.role": "user" for number in range(127)}
    attributes["output.value"] = json.dumps(response)
    assert translate_attributes("call_llm", attributes, "openinference.instrumentation.google_adk").counted == counted


def test_later_adk_ts_numbered_names_and_tokens_are_translated():
    tokens = {"gen_ai.usage.input_tokens": 100.0, "gen_ai.usage.output_tokens": 10.0, "adk.invocation.id": "e-1"}
    call = translate_attributes("llm_generate [gpt-4o] #2", CHAT | tokens, "iqai-adk")
    assert (call.step, call.invocation_id, call.turn_outcome, get_token_counts(call)[:2]) == (
        "model",
        "e-1",
        "ok",
        (100, 10),
    )
    agent = translate_attributes("agent_run [planner] #1", CHAT | tokens, "iqai-adk")
    assert (agent.step, agent.agent, agent.input_tokens) == ("agent", "planner", None)
    assert translate_attributes("execute_tool [search] #3", {}, "iqai-adk", failed=True).tool == "search"


FIELDS = ["error", "error_code", "errorCode", "content", "parts", "response", "usage_metadata", "thoughts_token_count"]
WORDS = ["chat", "execute_tool", "invoke_agent", "LLM", "TOOL", "AGENT", "CHAIN", "{", '"{']
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3),
    max_leaves=4,
)
KEYS = """gen_ai.operation.name openinference.span.kind gen_ai.tool.name tool.name gen_ai.tool.call.result output.value
gen_ai.request.model gen_ai.usage.input_tokens gen_ai.response.finish_reasons error.type agent_name adk.llm_response
gcp.vertex.agent.llm_response gcp.vertex.agent.llm_request gcp.vertex.agent.tool_response adk.llm_request logfire.msg"""
NAMES = "call_llm generate_content execute_tool invocation invoke_workflow agent_run llm_generate"
SCOPES = [ADK, "iqai-adk", "pydantic-ai", "any"] + [
    f"openinference.instrumentation.{name}" for name in ("google_adk", "openai_agents")
]


@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES | VALUES.map(json.dumps) | st.binary(max_size=2)))
def test_arbitrary_attribute_values_are_translated_and_measured(attributes):
    for scope in SCOPES:
        for name in NAMES.split():
            if record := translate_attributes(name, attributes, scope):
                record.cost = calculate_cost(record, 10**18)
                delta = MetricDelta()
                record_step_metrics(delta, record, "shop", 1)
                assert all(type(label) is str for key in delta.counts for label in key[1:])
                assert all(type(amount) is int and amount >= 0 for amount in delta.counts.values())


TOKENS = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"gen_ai.usage.prompt_cache_hit_tokens": 800, "gen_ai.usage.prompt_cache_miss_tokens": 200}, (800, 0, 0)),
        ({"gen_ai.usage.cachedContentTokenCount": 800, "gen_ai.usage.thoughts_token_count": 60}, (800, 0, 60)),
        ({"acme.usage.cache.write.input_tokens": 800}, (0, 800, 0)),
        ({"ai.response.providerMetadata": '{"openai": {"cachedPromptTokens": 800}}'}, (800, 0, 0)),
        ({"gen_ai.aggregated_usage.cache_read_tokens": 800, "gen_ai.usage.cache_read_cost": 1}, (0, 0, 0)),
        ({"gen_ai.usage.details.input_tokens": 7, "gen_ai.usage.completion_tokens": 7}, (0, 0, 0)),
    ],
)
def test_count_is_identified_by_the_words_of_its_name(attributes, expected):
    assert get_token_counts(translate_attributes("chat", CHAT | attributes | TOKENS)) == (1000, 100, *expected)


@pytest.mark.parametrize(
    "attributes",
    [
        dict.fromkeys(TOKENS, 0),
        TOKENS | {"gen_ai.usage.total_tokens": 3100},
        TOKENS | {"acme.request.serviceTier": "scale"},
    ],
    ids=["zero counts", "tokens of an unknown kind", "unlisted tier"],
)
def test_call_is_unpriced_if_its_figures_do_not_determine_the_price(attributes):
    assert calculate_cost(translate_attributes("chat", CHAT | attributes), 0) is None


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"session_id": "s", "userId": "u"}, ("s", "u")),
        ({"acme.association.properties.thread_id": "s", "gen_ai.user.id": "u", "user_id": "other"}, ("s", "u")),
        ({"mcp.session.id": "s", "thread.id": 7, "langsmith.trace.session_id": "p", "process.user.id": 0}, ("", "")),
    ],
)
def test_session_and_user_are_found_by_the_form_of_their_keys(attributes, expected):
    record = translate_attributes("chat", CHAT | attributes)
    assert (record.session_id, record.user_id) == expected


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"gen_ai.tool.name": "search"}, "tool"),
        ({"lmnr.span.type": "TOOL"}, "tool"),
        ({"gen_ai.span.kind": "AGENT"}, "agent"),
        ({"llm.model_name": "gpt-4o", "llm.token_count.prompt": 10}, "model"),
        (CHAT | TOKENS | {"gen_ai.operation.name": "execute_event_loop_cycle"}, None),
        (CHAT | TOKENS | {"gen_ai.operation.name": "runAgent"}, None),
    ],
)
def test_step_kind_without_a_standard_operation(attributes, expected):
    assert getattr(translate_attributes("work", attributes), "step", None) == expected


@pytest.mark.parametrize(("text", "expected"), [("toolUse", "tool_call"), ("EndTurn", "stop"), ("maxTokens", "length")])
def test_camel_case_finish_reason_is_normalized(text, expected):
    assert translate_attributes("chat", CHAT | {"gen_ai.response.finish_reasons": [text]}).finish_reason == expected
