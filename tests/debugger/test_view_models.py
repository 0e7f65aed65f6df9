import json

import pytest

from adktrace.sidecar.debugger import formatting
from adktrace.sidecar.debugger.analysis import build_span_tree, compute_time_split, find_first_failure
from adktrace.sidecar.debugger.conversation import parse_conversation
from adktrace.sidecar.debugger.view_models import build_state_diffs
from adktrace.sidecar.storage.results.turns import TimeSplit, TurnSpan

MILLISECOND_NS = 10**6


def create_span(id, parent, step, start, end, outcome="ok", attributes=None, keys=()):
    times = (start * MILLISECOND_NS, end * MILLISECOND_NS, end - start)
    return TurnSpan("trace", id, parent, id, step, outcome, *times, attributes or {}, [], list(keys), counted=True)


def test_random_parent_ids_yield_each_span_once_and_a_complete_time_split(rng):
    for _ in range(300):
        count = rng.randrange(1, 15)
        kinds = ["model", "tool", "permission", "agent", "task", None]
        spans = [
            create_span(str(id), str(rng.randrange(count + 2)), rng.choice(kinds), *sorted(rng.sample(range(120), 2)))
            for id in range(count)
        ]
        nodes = build_span_tree(spans)
        assert sorted(int(node.span.span_id) for node in nodes) == list(range(count))
        for index, node in enumerate(nodes):
            if node.parent_index is not None:
                parent = nodes[node.parent_index]
                assert (node.parent_index < index, parent.span.span_id, parent.depth + 1) == (
                    True,
                    node.span.parent_id,
                    node.depth,
                )
        split = compute_time_split(nodes, 10 * MILLISECOND_NS, 90 * MILLISECOND_NS)
        parts = (split.model_ms, split.tool_ms, split.permission_ms, split.other_ms)
        assert (sum(parts), min(parts) >= 0) == (90, True)


def test_time_split_uses_innermost_step_and_excludes_tasks():
    nodes = build_span_tree(
        [
            create_span("root", None, "invocation", 0, 100),
            create_span("think", "root", "model", 0, 10),
            create_span("slow", "root", "tool", 10, 80),
            create_span("beside", "root", "tool", 10, 15),
            create_span("ask", "slow", "permission", 20, 50),
            create_span("delegate", "slow", "agent", 55, 75),
            create_span("inner", "delegate", "model", 60, 70),
            create_span("task", "slow", "task", 78, 200),
            create_span("in task", "task", "model", 80, 200),
        ]
    )
    assert compute_time_split(nodes, 0, 100 * MILLISECOND_NS) == TimeSplit(
        model_ms=20, tool_ms=30, permission_ms=30, other_ms=20
    )


def test_time_split_attributes_tool_inside_model_span_to_tool():
    spans = [
        create_span("root", None, "agent", 0, 100),
        create_span("ask", "root", "model", 0, 90),
        create_span("run", "root", "tool", 10, 89),
    ]
    assert compute_time_split(build_span_tree(spans), 0, 100 * MILLISECOND_NS) == TimeSplit(
        model_ms=11, tool_ms=79, permission_ms=0, other_ms=10
    )


def test_first_failure_is_the_innermost_failed_step():
    spans = [
        create_span("root", None, "invocation", 0, 50, "error"),
        create_span("later", "root", "model", 30, 40, "error"),
        create_span("tool", "root", "tool", 5, 20, "error"),
        create_span("request", "tool", None, 6, 10, "error"),
    ]
    assert find_first_failure(build_span_tree(spans)).span_id == "tool"
    assert find_first_failure(build_span_tree([create_span("root", None, "invocation", 0, 1)])) is None


def test_deep_tree_does_not_exceed_recursion_limit():
    nodes = build_span_tree([create_span(str(id), str(id - 1), "tool", 1, 2) for id in range(5000)])
    assert (nodes[-1].depth, compute_time_split(nodes, MILLISECOND_NS, MILLISECOND_NS).tool_ms) == (4999, 1)


def test_state_diff_marks_changed_lines():
    changes = '{"cart": {"before": [1, 2], "after": [1, 3]}, "deleted": {"before": null}}'
    step = create_span(
        "a", None, "tool", 0, 1, attributes={"adktrace.state.changes": changes}, keys=["cart", "deleted", "uncaptured"]
    )
    assert build_state_diffs(step) == [
        ("cart", [(" ", "["), (" ", "  1,"), ("-", "  2"), ("+", "  3"), (" ", "]")]),
        ("deleted", [("-", "null")]),
        ("uncaptured", None),
    ]


GENAI = {
    "gen_ai.system_instructions": '[{"type": "text", "content": "Help."}]',
    "gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text", "content": "Oslo?"}]}],
    "gen_ai.output.messages": '[{"role": "model", "parts": [{"type": "tool_call", "name": "sky", "arguments": "{}"}]}]',
}
ADK = {
    "gcp.vertex.agent.llm_request": json.dumps(
        {"config": {"system_instruction": "Help."}, "contents": [{"role": "user", "parts": [{"text": "Oslo?"}]}]}
    ),
    "gcp.vertex.agent.llm_response": '{"content": {"role": "model", "parts": [{"function_call": {"name": "sky"}}]}}',
}
OPENINFERENCE = {
    "llm.output_messages.0.message.role": "model",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "sky",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments": "{}",
    "llm.input_messages.10.message.role": "user",
    "llm.input_messages.10.message.contents.0.message_content.text": "Oslo?",
    "llm.input_messages.9.message.role": "system",
    "llm.input_messages.9.message.content": "Help.",
}


@pytest.mark.parametrize("attributes", [GENAI, ADK, OPENINFERENCE, ADK | OPENINFERENCE])
def test_message_formats_parse_to_the_same_conversation(attributes):
    assert parse_conversation(create_span("a", None, "model", 0, 1, attributes=attributes)) == [
        ("system", "", "Help."),
        ("user", "", "Oslo?"),
        ("model", "calls sky", "{}"),
    ]


@pytest.mark.parametrize(
    ("format_function", "value", "expected"),
    [
        (formatting.format_duration, 0.01, "<0.1 ms"),
        (formatting.format_duration, 999.6, "1.00 s"),
        (formatting.format_duration, 59_990, "1 min 0 s"),
        (formatting.format_duration, 90_000_000, "1 d 1 h"),
        (formatting.format_usd, 0.0000042, "$0.0000042"),
        (formatting.format_usd, 1234.5, "$1,234.50"),
        (formatting.format_size, 1536, "1.5 KiB"),
    ],
)
def test_formatters_round_correctly_at_unit_boundaries(format_function, value, expected):
    assert format_function(value) == expected
