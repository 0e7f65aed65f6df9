"""A store that receives a turn's background tasks without the turn's own spans, as a worker's sidecar does."""

from itertools import permutations

import pytest

from adktrace.sidecar.storage.queries import TurnQuery
from adktrace.sidecar.storage.turn_summary import LOST_AFTER_SECONDS
from tests.storage.conformance.test_resumed_turns import SECOND, build_report, create_part
from tests.storage.helpers import find_turn, is_sidecar_store, sum_samples, write_spans
from tests.support.spans import MILLISECOND, TurnSpans


@pytest.fixture
def store(backend, tmp_path, clock):
    with backend.open_store(tmp_path, clock=clock) as store:
        yield store


def create_task(turn, outcome="ok", delay_seconds=1):
    """Return a task of `turn` with a model call and a root span."""
    task = create_part(turn, delay_seconds)
    task.add_model_call()
    task.add_step("task", "run_task research", outcome=outcome, start=0, end=500, parent=b"").span_id = task.root_id
    return task


@pytest.mark.parametrize("outcome", ["ok", "error", "suspended"])
def test_turn_has_the_outcome_of_its_task_and_is_not_counted(store, backend, rng, clock, outcome):
    task = create_task(TurnSpans(rng), outcome)
    report = build_report(task, "task", "")
    store.record_running_turns([report]).result()
    write_spans(store, task.spans[:1])
    assert find_turn(store, task.turn_id).outcome == "running"

    write_spans(store, task.spans[1:])
    store.record_running_turns([report]).result()
    clock.now += LOST_AFTER_SECONDS + 1
    backend.apply_idle_timeouts(store)
    assert [(turn.outcome, turn.model_calls) for turn in store.list_turns(TurnQuery()).turns] == [(outcome, 1)]
    if is_sidecar_store(store):
        assert (sum_samples(store, "invocations_total"), store.list_lost_turn_ids()) == (0, [])


def test_turn_has_the_outcome_of_its_last_task(store, rng, clock):
    turn = TurnSpans(rng, start_ns=int(clock.now - 60) * SECOND)
    first, second, third = create_task(turn, "suspended"), create_task(turn, "ok", 2), create_task(turn, "error", 70)
    write_spans(store, second.spans)
    write_spans(store, first.spans)
    assert find_turn(store, turn.turn_id).outcome == "ok"
    store.record_running_turns([build_report(third, "task", "")]).result()
    assert find_turn(store, turn.turn_id).outcome == "running"
    clock.now += 1
    store.record_lost_turns([build_report(third, "task", "")]).result()
    assert find_turn(store, turn.turn_id).outcome == "lost"
    write_spans(store, create_task(turn, "cancelled", 80).spans)
    assert find_turn(store, turn.turn_id).outcome == "cancelled"


@pytest.mark.parametrize("order", ["task, turn", "turn, task"])
@pytest.mark.parametrize("is_one_request", [True, False])
def test_ended_task_does_not_end_a_turn_that_has_own_spans(store, backend, rng, clock, order, is_one_request):
    turn = TurnSpans(rng)
    spans = {"turn": [turn.add_model_call()], "task": create_task(turn).spans}
    first, second = (spans[name] for name in order.split(", "))
    for request in [first + second] if is_one_request else [first, second]:
        write_spans(store, request)
    assert find_turn(store, turn.turn_id).outcome == "running"
    clock.now += LOST_AFTER_SECONDS + 1
    backend.apply_idle_timeouts(store)
    assert find_turn(store, turn.turn_id).outcome == "lost"


def test_own_spans_determine_the_summary_in_any_order(store, backend, rng, clock):
    for order in permutations(range(3)):
        turn = TurnSpans(rng).add_typical_steps()
        requests = [turn.spans[:-1], turn.spans[-1:], create_task(turn, "error").spans]
        for index in order:
            write_spans(store, requests[index])
            clock.now += 60
            backend.apply_idle_timeouts(store)
        summary = find_turn(store, turn.turn_id)
        assert (summary.outcome, summary.start_ns, summary.duration_ns) == ("ok", turn.start_ns, 100 * MILLISECOND)
        assert (summary.total_usage.calls, [finding.kind for finding in summary.findings]) == (4, ["task_failed"])
    if is_sidecar_store(store):
        assert (sum_samples(store, "invocations_total"), sum_samples(store, "tasks_total")) == (6, 6)
