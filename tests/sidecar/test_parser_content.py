"""Content that other libraries repeat outside attributes: in span names, and in errors that propagate."""

import random

import pytest

from adktrace.sidecar.parser import RequestParser
from tests.support.spans import TurnSpans, build_request, encode_key_values

TOOLS = [
    {"gen_ai.tool.name": "search", "gen_ai.tool.call.arguments": '{"city": "Llanfairfechan"}'},
    {"langfuse.observation.type": "tool", "langfuse.observation.input": '{"city": "Llanfairfechan"}'},
    {"mlflow.spanType": '"TOOL"', "mlflow.spanInputs": '{"city": "Llanfairfechan"}'},
    {"langsmith.span.kind": "tool", "gen_ai.prompt": '{"city": "Llanfairfechan"}'},
]


def parse_spans(parser, spans):
    return list(parser.parse_request(build_request(spans, scope="library")))


def build_failed_spans(tool_attributes):
    turn = TurnSpans(random.Random(1))
    parent = turn.add_plain_span("GET /chat", parent=b"")
    tool = turn.add_plain_span("search", tool_attributes, parent=parent.span_id)
    for span in (parent, tool):
        span.status.code, span.status.message = 2, "No forecast for Llanfairfechan"
        span.events.add(name="exception", attributes=encode_key_values({"exception.message": span.status.message}))
    return parent, tool


@pytest.mark.parametrize("tool_attributes", TOOLS)
@pytest.mark.parametrize("is_one_request", [True, False])
def test_tool_argument_is_replaced_in_the_error_of_an_ancestor(tool_attributes, is_one_request):
    parser, (parent, tool) = RequestParser(keep_content=False), build_failed_spans(tool_attributes)
    for spans in [[parent, tool]] if is_one_request else [[tool], [parent]]:
        for parsed in parse_spans(parser, spans):
            assert b"Llanfairfechan" not in parsed.raw
            assert parsed.span.status_message == "No forecast for <argument city>"


def test_keep_content_retains_the_argument():
    spans = parse_spans(RequestParser(keep_content=True), build_failed_spans(TOOLS[0]))
    assert {parsed.span.status_message for parsed in spans} == {"No forecast for Llanfairfechan"}


@pytest.mark.parametrize(
    ("name", "attributes", "expected"),
    [
        ("search: when is my biopsy", {"query": "when is my biopsy result due?"}, "search: …"),
        (
            "when is my biopsy due?",
            {"langfuse.observation.type": "agent", "langfuse.observation.input": '"when is my biopsy due?"'},
            "…",
        ),
        ("running the tool search", {"logfire.msg": "running the tool search"}, "running the tool search"),
        (
            "invoke_agent Senior Researcher",
            {"gen_ai.agent.name": "Senior Researcher"},
            "invoke_agent Senior Researcher",
        ),
    ],
)
def test_span_name_is_truncated_where_it_repeats_content(name, attributes, expected):
    span = TurnSpans(random.Random(1)).add_plain_span(name, attributes)
    [parsed] = parse_spans(RequestParser(keep_content=False), [span])
    assert parsed.span.name == expected
    assert b"biopsy" not in parsed.raw
