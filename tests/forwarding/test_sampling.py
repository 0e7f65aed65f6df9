"""Sampling retains complete turns, and always those that failed, were denied or were slow."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adktrace.sidecar.storage.sqlite.sql import fetch_value
from tests.forwarding.harness import (
    build_turn_spans,
    get_backlog_size,
    get_span_ids,
    open_forwarding_store,
    wait_for_results,
)
from tests.forwarding.receiver import Receiver
from tests.storage.helpers import FakeClock, sum_samples, write_spans
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans

ENDINGS = {
    "failed": lambda turn: turn.add_root("error"),
    "cancelled": lambda turn: turn.add_root("cancelled"),
    "slow": lambda turn: turn.add_root(end=30_000),
    "denied": lambda turn: (turn.add_permission("denied"), turn.add_root()),
    "failed tool": lambda turn: (turn.add_tool_call(outcome="error"), turn.add_root()),
    "failed model call": lambda turn: (turn.add_model_call(outcome="error"), turn.add_root()),
    "plain": lambda turn: (turn.add_permission("allowed"), turn.add_root(end=29_000)),
}


@pytest.fixture
def receiver():
    with Receiver("grpc") as receiver:
        yield receiver


def start_turn(rng):
    turn = TurnSpans(rng)
    turn.add_plain_span("GET /stock", parent=turn.add_tool_call().span_id)
    turn.add_model_call()
    return turn


def build_task_spans(turn, outcome):
    """Return the spans of a background task, which is a separate trace in `turn`."""
    task = TurnSpans(turn.rng)
    task.turn_id = turn.turn_id
    task.add_model_call()
    task.add_step("task", "run_task export", outcome=outcome, parent=b"")
    return task.spans


def test_sample_ratio_selects_same_complete_turns_and_metrics_count_all(tmp_path, receiver, rng):
    with Receiver("http") as other, open_forwarding_store(tmp_path, receiver.url, other.url, sample="25%") as store:
        write_spans(store, build_turn_spans(rng, 400))
        assert wait_for_results(store) == wait_for_results(store, 1)
        assert wait_for_results(store) == {"sent": len(receiver.spans), "sampled_out": 3200 - len(receiver.spans)}
        assert sum_samples(store, "invocations_total") == 400
    sizes = Counter(span.trace_id for span in receiver.spans)
    assert set(sizes.values()) == {8}
    assert 70 < len(sizes) < 130
    assert other.spans == receiver.spans


@settings(max_examples=12)
@given(st.lists(st.sampled_from(list(ENDINGS)), min_size=1, max_size=8), st.integers(0, 1000))
def test_must_sample_turns_are_retained_in_any_arrival_order(tmp_path_factory, endings, seed):
    rng, spans, expected = Random(seed), [], []
    for ending in endings:
        turn = start_turn(rng)
        ENDINGS[ending](turn)
        turn_spans = turn.spans + build_task_spans(turn, "ok")
        spans += turn_spans
        expected += turn_spans * (ending != "plain")
    rng.shuffle(spans)
    directory, options = tmp_path_factory.mktemp("store"), {"clock": FakeClock()}
    with Receiver("grpc") as receiver:
        # Each restart forwards one part before the next arrives, and discards all in-memory state.
        for part in (spans[0::3], spans[1::3], spans[2::3]):
            with open_forwarding_store(directory, receiver.url, options=options, stop_seconds=120, sample="0") as store:
                write_spans(store, part)
        with open_forwarding_store(directory, receiver.url, options=options, sample="0") as store:
            result_counts = Counter(wait_for_results(store))
    assert get_span_ids(receiver.spans) == get_span_ids(expected)
    assert result_counts["sent"] + result_counts["recalled"] == len(expected)
    assert result_counts["sent"] + result_counts["sampled_out"] == len(spans)


def test_open_turn_is_sampled_once_slow_and_remains_sampled(tmp_path, receiver, rng):
    clock, turn = FakeClock(), start_turn(rng)
    flags = {"options": {"clock": clock}, "sample": "0", "sample_slow": "10s"}
    with open_forwarding_store(tmp_path, receiver.url, **flags) as store:
        write_spans(store, build_turn_spans(rng, 1) + turn.spans)
        wait_until(lambda: get_backlog_size(store) == 3)
        assert receiver.spans == []
        clock.now += 10
        assert wait_for_results(store) == {"sampled_out": 8, "sent": 3}
    with open_forwarding_store(tmp_path, receiver.url, **flags) as store:
        write_spans(store, [turn.add_root(end=100)])
        assert wait_for_results(store) == {"sampled_out": 8, "sent": 4}
    assert receiver.spans == turn.spans


def test_late_task_failure_backfills_turn(tmp_path, receiver, rng):
    turn = TurnSpans(rng).add_typical_steps()
    with open_forwarding_store(tmp_path, receiver.url, sample="0") as store:
        write_spans(store, build_turn_spans(rng, 1) + turn.spans)
        assert wait_for_results(store) == {"sampled_out": 16}
        for count in (1, 2):
            task = build_task_spans(turn, "error")
            write_spans(store, task)
            turn.spans += task
            assert wait_for_results(store) == {"sampled_out": 16, "recalled": 8, "sent": 2 * count}
    assert receiver.spans == turn.spans


def test_traces_without_turn_are_sampled_by_trace_id(tmp_path, receiver, rng):
    clock, traces = FakeClock(), [TurnSpans(rng) for _ in range(100)]
    spans = [trace.add_plain_span(name) for name in ("SELECT", "GET /") for trace in traces]
    for span in spans[-10:]:
        span.status.code = 2
    with open_forwarding_store(tmp_path, receiver.url, options={"clock": clock}, sample="0.5") as store:
        write_spans(store, spans, scope="web")
        clock.now += 30
        wait_for_results(store)
    sizes = Counter(span.trace_id for span in receiver.spans)
    assert set(sizes.values()) == {2}
    assert 35 < len(sizes) < 75
    assert {trace.trace_id for trace in traces[-10:]} <= set(sizes)


def test_sampling_decisions_expire_with_spans(tmp_path, receiver, rng):
    def count_sampled_traces():
        with store.open_snapshot() as db:
            return fetch_value(db, "SELECT count(*) FROM kept_traces")

    clock, turn = FakeClock(), start_turn(rng)
    turn.add_root("error")
    with open_forwarding_store(tmp_path, receiver.url, options={"clock": clock}, sample="0") as store:
        write_spans(store, turn.spans)
        assert (wait_for_results(store), count_sampled_traces()) == ({"sent": 4}, 1)
        clock.now += 8 * 86_400
        wait_until(lambda: count_sampled_traces() == 0)


def test_failure_that_precedes_its_task_backfills_turn(tmp_path, receiver, rng):
    turn = TurnSpans(rng).add_typical_steps()
    task = build_task_spans(turn, "ok")
    request = turn.add_plain_span("GET /stock", parent=task[0].span_id)
    request.trace_id, request.status.code = task[0].trace_id, 2
    with open_forwarding_store(tmp_path, receiver.url, sample="0") as store:
        for part in (turn.spans[:-1], [request], task):
            write_spans(store, part)
            wait_for_results(store)
    assert get_span_ids(receiver.spans) == get_span_ids(turn.spans + task)
