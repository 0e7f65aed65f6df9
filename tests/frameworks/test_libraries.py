"""The attribute names of libraries that follow no shared convention, and translations that a sender supplies."""

import json
import random

import pytest

from adktrace.sidecar.parser import RequestParser
from adktrace.sidecar.storage.reconciliation import reconcile_trace
from adktrace.sidecar.storage.turn_reports import to_turn_summary
from tests.support.spans import TurnSpans, build_request

USAGE = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
CHAT = USAGE | {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "planner"}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search", "error.type": "ValueError"}
JSON_USAGE = json.dumps({"prompt_tokens": 1000, "completion_tokens": 100})

# The attributes of an agent named "planner", its model call, and its failed call of the tool "search".
LIBRARIES = {
    "langfuse": (
        {"langfuse.observation.type": "agent", "langfuse.session.id": "monday", "langfuse.user.id": "ada"},
        {
            "langfuse.observation.type": "generation",
            "langfuse.observation.model.name": "gpt-4o-2024-08-06",
            "langfuse.observation.usage_details": JSON_USAGE,
        },
        {"langfuse.observation.type": "tool", "langfuse.observation.level": "ERROR"},
    ),
    "mlflow": (
        {"mlflow.spanType": '"AGENT"', "session.id": '"monday"', "mlflow.trace.user": '"ada"'},
        {"mlflow.spanType": '"CHAT_MODEL"', "mlflow.llm.model": '"gpt-4o"', "mlflow.chat.tokenUsage": JSON_USAGE},
        {"mlflow.spanType": '"TOOL"', "mlflow.spanOutputs": '{"error": "down"}'},
    ),
    "langsmith": (
        {
            "langsmith.span.kind": "chain",
            "langsmith.trace.session_name": "project",
            "langsmith.metadata.lc_agent_name": "planner",
            "langsmith.metadata.thread_id": "monday",
            "langsmith.metadata.user_id": "ada",
        },
        USAGE | {"langsmith.span.kind": "llm", "langsmith.metadata.ls_model_name": "gpt-4o"},
        {"langsmith.span.kind": "tool", "error.type": "ValueError"},
    ),
    "openllmetry": (
        {"traceloop.span.kind": "workflow", "traceloop.entity.name": "planner"},
        CHAT
        | {"traceloop.association.properties.session_id": "monday", "traceloop.association.properties.user_id": "ada"},
        {"traceloop.span.kind": "tool", "traceloop.entity.name": "search", "error.type": "ValueError"},
    ),
    "litellm": (
        AGENT | {"session.id": "monday"},
        CHAT | {"gen_ai.operation.name": "acompletion", "gen_ai.request.model": "openai/gpt-4o", "llm.user": "ada"},
        TOOL,
    ),
    "mastra": (AGENT | {"mastra.metadata.threadId": "monday", "mastra.metadata.resourceId": "ada"}, CHAT, TOOL),
    "vercel": (
        {
            "ai.operationId": "ai.streamText",
            "ai.telemetry.functionId": "planner",
            "ai.telemetry.metadata.sessionId": "monday",
            "ai.telemetry.metadata.userId": "ada",
            "ai.usage.inputTokens": 1000,
        },
        {
            "ai.operationId": "ai.streamText.doStream",
            "ai.model.id": "gpt-4o",
            "ai.usage.inputTokens": 1000,
            "ai.usage.outputTokens": 100,
        },
        {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "search", "error.type": "Error"},
    ),
}


def reconcile_run(root_attributes, *children):
    """Reconcile a root span named "planner" and its consecutive `children`, each a name and attributes."""
    spans = TurnSpans(random.Random(7))
    root = spans.add_plain_span("planner", root_attributes, 0, 99, b"")
    for index, (name, attributes) in enumerate(children, 1):
        spans.add_plain_span(name, attributes, index, index + 0.5, root.span_id)
    return reconcile_trace(
        list(RequestParser(keep_content=False).parse_request(build_request(spans.spans, scope="library")))
    )


@pytest.mark.parametrize("library", LIBRARIES)
def test_library_attributes_give_the_same_turn(library):
    agent, model, tool = LIBRARIES[library]
    trace = reconcile_run(agent, ("search", tool), ("call", model))
    turn = to_turn_summary(trace.turn)
    assert (turn.outcome, turn.agent, turn.session_id, turn.user_id) == ("ok", "planner", "monday", "ada")
    assert (list(turn.models), turn.input_tokens, turn.output_tokens, turn.cost_usd) == (["gpt-4o"], 1000, 100, 0.0035)
    assert (turn.tools, turn.tool_calls, turn.tool_errors) == (["search"], 1, 1)
    assert [call.record.agent for call in trace.calls] == ["planner", "planner"]


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        (["STOP"], "stop"),
        ("end_turn", "stop"),
        ('["tool-calls"]', "tool_call"),
        (["tool_use"], "tool_call"),
        ("FinishReason.MAX_TOKENS", "length"),
        (["SAFETY"], "content_filter"),
        (["pause_turn"], "pause_turn"),
        ("[]", ""),
    ],
)
def test_finish_reason_has_one_spelling(reported, expected):
    [call] = reconcile_run(CHAT | {"gen_ai.response.finish_reasons": reported}).calls
    assert call.record.finish_reason == expected


def test_llamaindex_request_preparation_is_not_a_call():
    model = {"openinference.span.kind": "LLM", "llm.model_name": "gpt-4o"}
    usage = {"llm.token_count.prompt": 5, "llm.token_count.completion": 1}
    trace = reconcile_run(AGENT, ("OpenAI._prepare_chat_with_tools", model), ("OpenAI.achat", model | usage))
    assert (trace.turn.total_usage.calls, trace.turn.total_usage.tokens) == (1, (5, 1))


def test_unknown_operation_on_a_model_is_an_unpriced_call():
    image = {"gen_ai.operation.name": "aimage_generation", "gen_ai.request.model": "dall-e-3"}
    usage = reconcile_run(AGENT, ("chat", CHAT), ("image", image)).turn.total_usage
    assert (usage.calls, usage.cost_usd) == (2, None)


@pytest.mark.parametrize(
    "translation",
    [
        7,
        "{",
        '{"step": "task"}',
        '{"step": "model", "outcome": "great"}',
        '{"step": "model", "verdict": "running"}',
    ],
)
def test_invalid_translation_is_replaced(translation):
    assert reconcile_run(CHAT | {"adktrace.translation": translation}).turn.total_usage.tokens == (1000, 100)


def test_invalid_fields_of_a_translation_are_ignored():
    fields = {"step": "model", "input_tokens": -1, "output_tokens": 3, "agent": [], "usage_details": 1, "future": 1}
    [call] = reconcile_run({"adktrace.translation": json.dumps(fields)}).calls
    record = call.record
    assert (record.input_tokens, record.output_tokens, record.agent, record.usage_details) == (None, 3, "", None)


def test_credential_in_a_translated_value_is_masked():
    credential = "sk-proj-" + "a1B2" * 10
    [node] = reconcile_run({"langfuse.observation.type": "agent", "langfuse.user.id": credential}).nodes
    assert node.record.user_id
    assert credential.encode() not in node.parsed.raw
