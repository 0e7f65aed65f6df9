import pytest

from adktrace.semconv.live_report import LiveStep
from adktrace.sidecar.storage.queries import TurnQuery
from adktrace.sidecar.storage.turn_summary import LOST_AFTER_SECONDS, THIRD_PARTY_IDLE_SECONDS, RunningTurn
from tests.storage.helpers import find_turn, is_sidecar_store, sum_samples, write_spans
from tests.support.spans import MILLISECOND, TurnSpans


@pytest.fixture
def store(backend, tmp_path, clock):
    with backend.open_store(tmp_path, clock=clock) as store:
        yield store


@pytest.fixture
def advance_clock(backend, store, clock):
    def advance_clock(seconds):
        clock.now += seconds
        backend.apply_idle_timeouts(store)

    return advance_clock


def build_report(turn):
    return RunningTurn(turn.turn_id, 2.0, turn.trace_id, "shop", "clerk", turn.invocation_id, turn.session, "ada")


def test_reported_turn_is_running_then_lost_then_finalized_by_root_span(store, rng):
    turn = TurnSpans(rng).add_typical_steps()
    store.record_running_turns([build_report(turn)]).result()
    assert (find_turn(store, turn.invocation_id).outcome, find_turn(store, turn.turn_id).user_id) == ("running", "ada")

    store.record_lost_turns([build_report(turn)]).result()
    assert find_turn(store, turn.turn_id).outcome == "lost"

    write_spans(store, turn.spans)
    store.record_running_turns([build_report(turn)]).result()
    store.record_lost_turns([build_report(turn)]).result()
    summary = find_turn(store, turn.turn_id)
    assert (summary.outcome, summary.duration_ns, summary.is_finalized) == ("ok", 100 * MILLISECOND, True)


def test_unknown_turn_can_be_recorded_as_lost(store, rng):
    turn = TurnSpans(rng)
    store.record_lost_turns([build_report(turn)]).result()
    assert find_turn(store, turn.turn_id).outcome == "lost"


@pytest.mark.parametrize("is_reported_lost", [True, False])
def test_lost_turn_ends_at_its_last_report_and_counts_its_tool_once(store, advance_clock, rng, is_reported_lost):
    turn = TurnSpans(rng)
    span = turn.add_tool_call("hang")
    step = LiveStep("tool", "hang", "running", 1.5, turn.trace_id.hex(), span.span_id.hex(), turn_id=turn.turn_id)
    report = build_report(turn)._replace(steps=[step], report_age_seconds=4)
    (store.record_lost_turns if is_reported_lost else store.record_running_turns)([report]).result()
    advance_clock(LOST_AFTER_SECONDS + 1)
    [summary] = store.list_turns(TurnQuery(tool="hang")).turns
    assert (summary.outcome, summary.duration_ms, summary.tool_calls) == ("lost", 2000, 1)

    write_spans(store, [span])
    assert [summary.tool_calls for summary in store.list_turns(TurnQuery(tool="hang")).turns] == [1]
    assert find_turn(store, turn.turn_id).lost_steps == []


def test_idle_turn_is_lost_unless_a_live_report_restarts_its_timeout(store, advance_clock, rng):
    idle, reporting = TurnSpans(rng), TurnSpans(rng)
    write_spans(store, [idle.add_tool_call(), reporting.add_tool_call()])
    advance_clock(LOST_AFTER_SECONDS - 5)
    store.record_running_turns([build_report(reporting)]).result()
    advance_clock(10)
    assert [find_turn(store, turn.turn_id).outcome for turn in (idle, reporting)] == ["lost", "running"]


def test_third_party_invocation_is_counted_once_after_idle_timeout(store, advance_clock, rng):
    turn = TurnSpans(rng)
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "planner"}
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}
    root = turn.add_plain_span("invoke_agent planner", agent, start=0, end=50, parent=b"")
    write_spans(store, [root], scope="third-party")
    advance_clock(THIRD_PARTY_IDLE_SECONDS - 1)
    if is_sidecar_store(store):
        assert sum_samples(store, "invocations_total") == 0

    for _ in range(2):
        advance_clock(THIRD_PARTY_IDLE_SECONDS)
        if is_sidecar_store(store):
            assert sum_samples(store, "invocations_total", agent="planner", origin="turn", outcome="ok") == 1
        write_spans(store, [turn.add_plain_span("execute_tool search", tool, parent=root.span_id)], scope="third-party")
    assert find_turn(store, turn.trace_id.hex()).tool_calls == 2
