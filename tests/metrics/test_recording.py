from hypothesis import given
from hypothesis import strategies as st

from adktrace.metrics import definitions
from adktrace.metrics.recording import MetricDelta, record_step_metrics
from adktrace.semconv.step_record import StepRecord

tokens = st.integers(0, 10**6)


def record_metrics(record, duration_ns=10**9):
    delta = MetricDelta()
    record_step_metrics(delta, record, "shop", duration_ns)
    return delta


@given(tokens, tokens, tokens, tokens, tokens)
def test_token_kinds_sum_to_totals(input_tokens, output_tokens, read, write, reasoning):
    kinds = {"cache_read_tokens": read, "cache_write_tokens": write, "reasoning_tokens": reasoning}
    counts = record_metrics(StepRecord("model", input_tokens=input_tokens, output_tokens=output_tokens, **kinds)).counts
    split = {key[-2:]: count for key, count in counts.items() if key[0] is definitions.MODEL_TOKENS}
    assert min(split.values()) >= 0
    assert [sum(n for key, n in split.items() if key[0] == direction) for direction in ("input", "output")] == [
        input_tokens,
        output_tokens,
    ]


def test_failed_call_of_unknown_model_records_no_cost():
    delta = record_metrics(StepRecord("model", "error", model="in-house", input_tokens=0, cost=0))
    assert definitions.MODEL_COST not in [key[0] for key in delta.counts]


def test_tool_duration_excludes_permission_wait_and_unknown_name_is_not_a_label():
    delta = record_metrics(
        StepRecord("tool", "error", "clerk", tool="invented", is_unknown_tool=True, permission_wait=0.75)
    )
    assert delta.counts == {(definitions.TOOL_CALLS, "shop", "clerk", "unknown", "error"): 1}
    assert delta.samples == {(definitions.TOOL_DURATION, "shop", "unknown"): [(250_000_000, b"")]}


def test_skipped_model_call_records_no_tokens_cost_or_duration():
    delta = record_metrics(StepRecord("model", "skipped", "clerk", model="gpt-4o", input_tokens=5, output_tokens=5))
    assert ([key[0] for key in delta.counts], delta.samples) == ([definitions.MODEL_CALLS], {})
