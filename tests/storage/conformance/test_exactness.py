import random
import tempfile
from itertools import batched
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.storage.base import WriteResult
from adktrace.sidecar.storage.turn_summary import MAX_MODEL_NAMES
from tests.storage.helpers import (
    assert_stored_spans,
    find_turn,
    get_samples,
    is_sidecar_store,
    read_stored_spans,
    sum_samples,
    write_spans,
)
from tests.support.spans import MILLISECOND, TurnSpans, build_request


def test_turn_is_summarized_and_measured(store, rng):
    turn = TurnSpans(rng).add_typical_steps()
    assert write_spans(store, turn.spans) == WriteResult(accepted=8)

    summary = find_turn(store, turn.turn_id)
    assert (summary.outcome, summary.duration_ns, summary.session_id) == ("ok", 100 * MILLISECOND, turn.session)
    assert (summary.tool_calls, summary.total_usage.calls, summary.total_usage.tokens) == (2, 3, (300, 30))
    assert summary.total_usage.cost_usd > 0
    assert find_turn(store, turn.invocation_id) == find_turn(store, turn.trace_id.hex().upper()) == summary
    if is_sidecar_store(store):
        assert sum_samples(store, "model_cost_usd_total") == summary.total_usage.cost_usd
        assert sum_samples(store, "model_tokens_total", direction="input", service="shop", agent="clerk") == 300
        assert sum_samples(store, "artifact_version_bucket", le="0.0") == 1
    assert_stored_spans(store, turn.spans)


def test_duplicate_span_is_counted_once_across_restarts(backend, tmp_path, rng):
    turn = TurnSpans(rng).add_typical_steps()
    with backend.open_store(tmp_path) as store:
        assert write_spans(store, turn.spans[:5] * 2) == WriteResult(accepted=5, duplicate=5)
    with backend.open_store(tmp_path) as store:
        assert write_spans(store, turn.spans) == WriteResult(accepted=3, duplicate=5)
        if is_sidecar_store(store):
            assert sum_samples(store, "model_calls_total") == 3
            assert sum_samples(store, "sidecar_spans_total", result="duplicate") == 10
        assert_stored_spans(store, turn.spans)


def build_random_turn(rng):
    turn = TurnSpans(rng, user=rng.choice(["ada", "bo"]), start_ns=1_800_000_000 * 10**9)
    for _ in range(rng.randrange(1, 8)):
        start = rng.randrange(50)
        timing = {"start": start, "end": start + rng.randrange(-2, 30)}
        turn.agent = rng.choice(["clerk", "writer"])
        match rng.randrange(5):
            case 0:
                turn.add_model_call(
                    rng.choice([None, 5, 900]), rng.randrange(50), rng.choice(["gpt-4o", "local"]), **timing
                )
            case 1:
                turn.add_tool_call(rng.choice("abc"), outcome=rng.choice(["ok", "error", "denied"]), **timing)
            case 2:
                turn.add_permission(rng.choice(["allowed", "denied"]), **timing)
            case 3:
                turn.add_artifact(rng.choice(["save", "load"]), rng.randrange(4), **timing)
            case 4:
                turn.add_plain_span("GET /", **timing)
    turn.add_step("agent", "invoke_agent clerk", start=0, end=90)
    if rng.random() < 0.7:
        turn.add_root(rng.choice(["ok", "error", "cancelled"]))
    return turn


def ingest_and_read(backend, requests, turns):
    with tempfile.TemporaryDirectory() as directory, backend.open_store(Path(directory)) as store:
        for spans in requests:
            write_spans(store, spans)
        metrics = {key: value for key, value in get_samples(store).items() if ("result", "duplicate") not in key[1]}
        trees = [[parsed.raw for parsed in store.get_turn(turn.turn_id).spans] for turn in turns]
        return metrics, [find_turn(store, turn.turn_id) for turn in turns], trees


def test_result_is_independent_of_order_batching_and_duplicates(backend):
    @settings(max_examples=backend.scale_count(30))
    @given(st.integers(0, 2**32))
    def check_example(seed):
        rng = random.Random(seed)
        turns = [build_random_turn(rng) for _ in range(3)]
        spans = [span for turn in turns for span in turn.spans]
        shuffled = spans + rng.choices(spans, k=10)
        rng.shuffle(shuffled)
        boundaries = sorted(rng.sample(range(len(shuffled)), 8))
        requests = [shuffled[start:end] for start, end in zip([0, *boundaries], [*boundaries, None], strict=True)]

        assert ingest_and_read(backend, requests, turns) == ingest_and_read(backend, [spans], turns)

    check_example()


def test_large_request_is_stored_completely(store, rng):
    turn = TurnSpans(rng)
    for _ in range(2500):
        turn.add_tool_call()
    assert write_spans(store, turn.spans * 2) == WriteResult(len(turn.spans), len(turn.spans))
    assert find_turn(store, turn.turn_id).tool_calls == len(read_stored_spans(store)) == len(turn.spans)


def test_concurrent_requests_get_separate_results(store, rng):
    turns = [TurnSpans(rng).add_typical_steps() for _ in range(40)]
    futures = [
        store.write_request(build_request(turn.spans[: 1 + n % 8], service=f"s{n % 3}")) for n, turn in enumerate(turns)
    ]
    assert [future.result().accepted for future in futures] == [1 + n % 8 for n in range(40)]
    assert [find_turn(store, turn.turn_id).service for turn in turns] == [f"s{n % 3}" for n in range(40)]


def test_metered_step_is_stored_but_excluded_from_metrics(store, rng):
    turn = TurnSpans(rng)
    turn.add_model_call(attributes={"adktrace.metered": True})
    write_spans(store, turn.spans)
    assert find_turn(store, turn.turn_id).total_usage.tokens == (100, 10)
    if is_sidecar_store(store):
        assert sum_samples(store, "model_calls_total") == 0


@pytest.mark.parametrize(
    ("call", "tokens", "priced"),
    [
        ({"model": "home-made"}, (200, 20), False),
        ({"input_tokens": None, "output_tokens": None}, (None, None), False),
        ({"input_tokens": None, "output_tokens": None, "outcome": "error"}, (100, 10), True),
        ({"input_tokens": None, "output_tokens": None, "outcome": "skipped"}, (100, 10), True),
    ],
)
def test_unknown_tokens_or_cost_make_the_total_none(store, rng, call, tokens, priced):
    turn = TurnSpans(rng)
    turn.add_model_call()
    turn.add_model_call(**call)
    write_spans(store, turn.spans)
    usage = find_turn(store, turn.turn_id).total_usage
    assert (usage.tokens, usage.cost_usd is not None) == (tokens, priced)
    if is_sidecar_store(store):
        assert sum_samples(store, "model_unpriced_calls_total") == (not priced)


def test_task_adds_usage_without_changing_turn_outcome(store, rng):
    turn = TurnSpans(rng).add_typical_steps()
    task = TurnSpans(rng, session="sub-session")
    task.turn_id = turn.turn_id
    task.add_model_call(start=500, end=900)
    task.add_step("invocation", "invoke_runner clerk", {"adktrace.invocation.origin": "task"}, "error", end=990)
    task.add_step("task", "run_task research", outcome="error", end=999)
    write_spans(store, task.spans)
    write_spans(store, turn.spans)

    summary = find_turn(store, task.trace_id.hex())
    assert (summary.outcome, summary.duration_ns, summary.session_id) == ("ok", 100 * MILLISECOND, turn.session)
    assert (summary.total_usage.calls, summary.invocation_ids) == (4, {turn.invocation_id, task.invocation_id})
    if is_sidecar_store(store):
        assert sum_samples(store, "tasks_total", kind="research", outcome="error") == 1


def test_turns_in_one_trace_have_separate_spans(store, rng):
    first, second = TurnSpans(rng), TurnSpans(rng)
    second.trace_id = first.trace_id
    request = first.add_plain_span("POST /chat", start=-5, end=500, parent=b"")
    for turn in (first, second):
        query = turn.add_plain_span("SELECT", parent=turn.add_tool_call().span_id)
        turn.add_plain_span("connect", start=1.5, parent=query.span_id)
        turn.add_root()
    write_spans(store, first.spans + second.spans)

    assert len(store.find_turns(first.trace_id.hex())) == 2
    stored = store.get_turn(second.turn_id)
    assert stored.related_turn_ids == [first.turn_id]
    span_ids = {parsed.span.span_id for parsed in stored.spans}
    assert span_ids == {span.span_id for span in [request, *second.spans]}


def test_model_name_limit_is_independent_of_span_order(backend, tmp_path, rng):
    turn = TurnSpans(rng)
    spans = [turn.add_model_call(model=f"tuned-{number % 550}") for number in range(600)]
    summaries = []
    for name in ("one", "another"):
        rng.shuffle(spans)
        with backend.open_store(tmp_path / name) as store:
            for chunk in batched(spans, 600 // backend.scale_count(30), strict=False):
                write_spans(store, chunk)
            summaries.append(find_turn(store, turn.turn_id))
    assert summaries[0] == summaries[1]
    assert (len(summaries[0].usage), summaries[0].total_usage.tokens) == (MAX_MODEL_NAMES + 1, (60_000, 6000))


@pytest.mark.parametrize("keep_content", [False, True])
def test_store_uses_the_parser_that_it_receives(backend, tmp_path, rng, keep_content):
    span = TurnSpans(rng).add_plain_span(
        "chat", {"gen_ai.operation.name": "chat", "gen_ai.input.messages": "private prompt"}
    )
    with backend.open_store(tmp_path, keep_content=keep_content) as store:
        write_spans(store, [span], scope="third-party")
        assert (b"private prompt" in read_stored_spans(store)[0].SerializeToString()) == keep_content


def test_closed_store_rejects_writes(store):
    assert store.get_health_error() is None
    store.close()
    with pytest.raises(UnavailableError, match=store.get_health_error()):
        store.write_request(b"")
