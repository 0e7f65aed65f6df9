import random
import time

import pytest

from adktrace.semconv import attributes as names
from adktrace.sidecar.storage import queries
from tests.storage.helpers import find_turn, write_spans
from tests.support.spans import TurnSpans

TASK_ID = "5a" * 16


@pytest.fixture(scope="module")
def turns():
    """Three turns of one session and then one of another user, a minute apart."""
    rng, start_ns = random.Random(1), time.time_ns() - 600 * 10**9
    turns = [
        TurnSpans(rng, user=user, session=f"session-{user}", start_ns=start_ns + index * 60 * 10**9)
        for index, user in enumerate(["ada", "ada", "ada", "bo"])
    ]
    for turn in turns:
        turn.add_model_call()
    for index, turn in enumerate(turns[:2]):
        turn.add_tool_call(
            "fetch", {names.ERROR_TYPE: "Timeout"}, outcome="error"
        ).status.message = f"order {index} timed out"
        turn.add_artifact(["save", "load"][index])
    turns[1].add_permission("denied", tool="delete")
    turns[2].add_permission("allowed", tool="delete")
    turns[2].add_tool_call("fetch", {names.CHANGED_KEYS: ["cart"]})
    turns[3].add_step("task", "run_task research", {names.TASK_ID: TASK_ID})
    for index, turn in enumerate(turns):
        turn.add_root("error" if index == 1 else "ok", end=100 * (index + 1))
    return turns


@pytest.fixture(scope="module")
def store(backend, tmp_path_factory, turns):
    with backend.open_store(tmp_path_factory.mktemp("store")) as store:
        write_spans(store, [span for turn in turns for span in turn.spans])
        yield store


def get_turn_ids(turns):
    return [turn.turn_id for turn in turns]


@pytest.mark.parametrize(
    ("filters", "expected_indexes"),
    [
        ({}, [3, 2, 1, 0]),
        ({"user": "bo"}, [3]),
        ({"session": "session-ada"}, [2, 1, 0]),
        ({"outcome": "error"}, [1]),
        ({"tool": "fetch", "model": "gpt-4o", "service": "shop", "agent": "clerk"}, [2, 1, 0]),
        ({"tool": "fet"}, []),
        ({"min_duration_ms": 300}, [3, 2]),
        ({"until": "1h"}, []),
    ],
)
def test_turn_list_applies_filters(store, turns, filters, expected_indexes):
    page = store.list_turns(queries.TurnQuery(**filters))
    assert get_turn_ids(page.turns) == [turns[index].turn_id for index in expected_indexes]


def test_cursor_returns_the_next_page(store, turns):
    first_page = store.list_turns(queries.TurnQuery(limit=3))
    last_page = store.list_turns(queries.TurnQuery(limit=3, cursor=first_page.next))
    assert (get_turn_ids(first_page.turns + last_page.turns), last_page.next) == (get_turn_ids(turns[::-1]), None)


def test_overview_sums_matching_turns(store):
    overview = store.get_overview(queries.OverviewQuery())
    assert (overview.turns, overview.errors, overview.p50_ms, overview.p95_ms) == (4, 1, 200, 400)
    assert (overview.usage.input_tokens, list(overview.models), overview.partial) == (400, ["gpt-4o"], False)
    assert sum(interval.turns for interval in overview.intervals) == 4
    assert store.get_overview_and_page(queries.TurnsPageQuery()) == (overview, store.list_turns(queries.TurnQuery()))


def test_filter_values_list_stored_names(store):
    values = store.get_filter_values()
    assert (values.services, values.agents, values.tools, values.models) == (["shop"], ["clerk"], ["fetch"], ["gpt-4o"])


def test_turn_and_spans_are_found_by_id(store, turns):
    turn, span_id = turns[0], turns[0].spans[0].span_id
    stored = store.get_turn(turn.invocation_id)
    assert store.load_turns([turn.turn_id, "unknown"]) == {turn.turn_id: stored.turn}
    assert list(store.find_turns_by_trace(turn.trace_id)) == [stored.turn]
    expected_ids = {(span.trace_id, span.span_id) for span in turn.spans}
    assert {(parsed.span.trace_id, parsed.span.span_id) for parsed in stored.spans} == expected_ids
    assert store.load_spans_by_turn([turn.turn_id, turns[1].turn_id, "unknown"]) == {
        id: store.get_turn(id).spans for id in get_turn_ids(turns[:2])
    }
    assert store.get_span_ids([turn.trace_id]) == expected_ids
    assert store.get_span(stored.turn, span_id.hex()).record.input_tokens == 100
    assert (store.get_turn("unknown"), store.get_span(find_turn(store, turns[1].turn_id), span_id.hex())) == (
        None,
        None,
    )


def test_session_page_has_cumulative_usage(store):
    session = store.get_session(queries.SessionQuery(session="session-ada", after=1, limit=1))
    assert (session.turn_count, session.usage.input_tokens, session.next) == (3, 300, 2)
    assert [(turn.number, turn.so_far.input_tokens) for turn in session.turns] == [(2, 200)]
    assert store.get_session(queries.SessionQuery(session="session-ada", user="bo")) is None


def test_state_writes_are_listed_by_key(store, turns):
    writes = store.get_state_writes(queries.SessionKey(session="session-ada"))
    assert {key: get_turn_ids(steps) for key, steps in writes.keys.items()} == {"cart": [turns[2].turn_id]}


def test_search_resolves_every_kind_of_id(store, turns):
    turn = turns[3]
    traceparent = f"00-{turn.trace_id.hex()}-{'1' * 16}-01"
    for id in (f' "{turn.turn_id}" ', turn.turn_id[-8:], traceparent, turn.spans[0].span_id.hex(), TASK_ID):
        assert get_turn_ids(store.search_id(id).turns) == [turn.turn_id]
    assert get_turn_ids(store.search_id("session-ada").sessions) == [turns[2].turn_id]
    assert (store.search_id("bo").user_id, store.search_id("unknown").turns) == ("bo", [])


def test_tool_report_groups_similar_failures(store, turns):
    [tool] = store.get_tool_report(queries.StepFilter()).tools
    [group] = tool.failures
    assert (tool.tool, tool.calls, tool.errors, sum(tool.errors_over_time)) == ("fetch", 3, 2, 2)
    assert (group.error_type, group.message, group.count) == ("Timeout", "order 1 timed out", 2)
    assert get_turn_ids([group.first, group.last]) == get_turn_ids(turns[:2])


def test_permission_decisions_are_paged_and_denials_counted(store, turns):
    first_page = store.list_permission_decisions(queries.PermissionQuery(limit=1))
    last_page = store.list_permission_decisions(queries.PermissionQuery(limit=1, cursor=first_page.next))
    decisions = {(step.turn_id, step.tool, step.decision) for step in first_page.decisions + last_page.decisions}
    assert decisions == {(turns[2].turn_id, "delete", "allowed"), (turns[1].turn_id, "delete", "denied")}
    assert last_page.next is None
    [denials] = store.get_denial_report(queries.StepFilter()).tools
    assert (denials.tool, sum(denials.over_time)) == ("delete", 1)


def test_artifact_history_links_versions_to_turns(store, turns):
    [artifact] = store.list_artifacts(queries.ArtifactSearch(name="REPORT")).artifacts
    assert (artifact.name, artifact.saves, artifact.loads) == ("report.md", 1, 1)
    [version] = store.get_artifact_history(
        queries.ArtifactQuery(name="report.md", user="ada", session="session-ada")
    ).versions
    assert get_turn_ids([version.written_by, *version.read_by]) == get_turn_ids(turns[:2])
    assert store.get_artifact_history(queries.ArtifactQuery(name="report.md", user="bo")) is None
