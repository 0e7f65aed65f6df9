"""A turn that several processes ran has one summary, in any order of arrival."""

from copy import copy
from itertools import permutations

import pytest

from adktrace.semconv.live_report import LiveStep
from adktrace.sidecar.storage.queries import OverviewQuery, PermissionQuery, StepFilter, TurnQuery
from adktrace.sidecar.storage.turn_summary import RunningTurn
from tests.storage.helpers import find_turn, write_spans
from tests.support.spans import MILLISECOND, TurnSpans, encode_key_values

SECOND = 1000 * MILLISECOND


@pytest.fixture
def store(backend, tmp_path, clock):
    with backend.open_store(tmp_path, clock=clock) as store:
        yield store


def create_part(turn, delay_seconds):
    """Return an empty part of `turn` that starts `delay_seconds` after it."""
    part = copy(turn)
    part.spans, part.start_ns = [], turn.start_ns + delay_seconds * SECOND
    part.trace_id, part.root_id = turn.rng.randbytes(16), turn.rng.randbytes(8)
    return part


def add_request_steps(part, outcome, **attributes):
    attributes |= {"request_id": part.turn_id, "tool": "refund", "resource_kind": "tool"}
    attributes = {f"adktrace.permission.{key.removesuffix('_')}": value for key, value in attributes.items()}
    part.add_step("permission", "request_permission tool", attributes, outcome)
    part.add_tool_call("refund", outcome=outcome)


def create_suspended_turn(rng, clock):
    turn = TurnSpans(rng, start_ns=int(clock.now - 3600) * SECOND)
    turn.add_model_call()
    add_request_steps(turn, "suspended", expires_at=int(clock.now + 60))
    turn.add_root("suspended")
    return turn


def create_last_part(turn):
    part = create_part(turn, 7200)
    add_request_steps(part, "ok", outcome_="allowed", decided_by="user", approval_wait=3000.0)
    part.add_root(end=50).attributes.extend(encode_key_values({"adktrace.resumed": True}))
    return part


def build_report(part, kind="invocation", origin="turn"):
    ids = {"trace_id": part.trace_id.hex(), "span_id": part.root_id.hex(), "turn_id": part.turn_id}
    step = LiveStep(kind, "clerk", "running", 2.0, origin=origin, **ids)
    return RunningTurn(
        part.turn_id, 2.0, part.trace_id, "shop", "clerk", part.invocation_id, part.session, "ada", [step]
    )


def test_suspended_turn_is_pending_until_its_request_is_decided_or_expires(store, backend, rng, clock):
    turn, now_ns = create_suspended_turn(rng, clock), int(clock.now) * SECOND
    write_spans(store, turn.spans)
    store.record_lost_turns([build_report(turn)]).result()
    clock.now += 3600
    backend.apply_idle_timeouts(store)
    [summary] = store.list_turns(TurnQuery(outcome="suspended", tool="refund")).turns
    assert (summary.tool_calls, store.get_overview(OverviewQuery()).p50_ms) == (0, None)
    assert [pending.turn_id for pending in store.list_turns_with_pending_requests(now_ns)] == [turn.turn_id]
    assert not store.list_turns_with_pending_requests(now_ns + 60 * SECOND)

    write_spans(store, create_last_part(turn).spans)
    assert not store.list_turns_with_pending_requests(now_ns)
    assert [(tool.tool, tool.calls) for tool in store.get_tool_report(StepFilter()).tools] == [("refund", 1)]
    assert [decision.wait_ms for decision in store.list_permission_decisions(PermissionQuery()).decisions] == [
        3_000_001
    ]


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_lost_part_between_two_others_is_retained_in_any_order(store, rng, clock, order):
    turn = create_suspended_turn(rng, clock)
    lost_part = create_part(turn, 3598)
    writes = [
        lambda: write_spans(store, turn.spans),
        lambda: store.record_running_turns([build_report(lost_part)]).result(),
        lambda: write_spans(store, create_last_part(turn).spans),
    ]
    for index in order:
        writes[index]()
    stored = find_turn(store, turn.turn_id)
    assert (stored.outcome, stored.start_ns, stored.duration_ns) == ("ok", turn.start_ns, 2150 * MILLISECOND)
    assert [stored.get_part_outcome(part) for part in stored.parts] == ["suspended", "lost", "ok"]
    assert (stored.tool_calls, stored.pending_until_ns) == (1, None)


def test_resumed_part_is_running_and_then_lost(store, rng, clock):
    turn = create_suspended_turn(rng, clock)
    report = build_report(create_part(turn, 3598))
    write_spans(store, turn.spans)
    store.record_running_turns([report]).result()
    assert find_turn(store, turn.turn_id).outcome == "running"
    store.record_lost_turns([report]).result()
    assert find_turn(store, turn.turn_id).outcome == "lost"


@pytest.mark.parametrize("is_turn_stored_first", [True, False])
def test_lost_task_is_a_finding_until_its_span_arrives(store, rng, is_turn_stored_first):
    turn = TurnSpans(rng).add_typical_steps()
    task = create_part(turn, 0)
    write_spans(store, turn.spans if is_turn_stored_first else turn.spans[:1])
    store.record_lost_turns([build_report(task, "task", "")]).result()
    write_spans(store, turn.spans)
    [summary] = store.list_turns(TurnQuery(finding="task_failed")).turns
    assert (summary.outcome, summary.duration_ms, summary.findings[0].span_id) == ("ok", 100, task.root_id.hex())

    span = task.add_step("task", "run_task clerk", parent=b"")
    span.span_id = task.root_id
    write_spans(store, [span])
    assert find_turn(store, turn.turn_id).findings == []
