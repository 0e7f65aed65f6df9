"""Filters, sorting, totals and statistics, compared with a plain calculation over the generated turns."""

import random
from collections import defaultdict
from dataclasses import dataclass
from math import ceil, log

import pytest

from adktrace.sidecar.storage.queries import (
    ArtifactQuery,
    ArtifactSearch,
    BreakdownQuery,
    OverviewQuery,
    StepFilter,
    TurnFilter,
    TurnQuery,
)
from tests.storage.helpers import write_spans
from tests.support.spans import TurnSpans

# More than two of the SQLite backend's blocks, so that one is stored and two are built by the reader.
TURN_COUNT = 8500
BASE_NS = 1_700_000_000 * 10**9


@dataclass
class ExpectedTurn:
    turn_id: str
    start_ns: int
    user: str
    agent: str
    tenant: str | None
    duration_ms: int
    outcome: str
    calls: list[tuple[str, int]]
    tool_outcome: str | None

    @property
    def input_tokens(self):
        return sum(tokens for _, tokens in self.calls)

    def get_keys(self, by):
        return {model for model, _ in self.calls} or {None} if by == "model" else {getattr(self, by) or None}


def generate_turn(rng, index):
    start_ns = BASE_NS + (index + rng.randrange(200)) * 10**9 + index
    spans = TurnSpans(rng, rng.choice(["", *map(str, range(300))]), agent=f"agent{index % 3}", start_ns=start_ns)
    turn = ExpectedTurn(
        *(spans.turn_id, start_ns, spans.user, spans.agent),
        tenant=rng.choice([None, "acme", "acme corp", 'a:"b"']),
        duration_ms=rng.randrange(1, 9000),
        outcome="error" if rng.random() < 0.1 else "ok",
        calls=[(rng.choice(["gpt-4o", "in-house"]), rng.randrange(1, 90_000)) for _ in range(rng.randrange(3))],
        tool_outcome=rng.choice(["ok", "error", "denied", *[None] * 9]),
    )
    for model, tokens in turn.calls:
        spans.add_model_call(tokens, 0, model, {"gen_ai.usage.cache_read.input_tokens": tokens // 2})
    if turn.tool_outcome:
        spans.add_tool_call("refund", outcome=turn.tool_outcome)
    spans.add_root(turn.outcome, turn.duration_ms, labels={"tenant": turn.tenant} if turn.tenant else {})
    return turn, spans.spans


@pytest.fixture(scope="module")
def filled(backend, tmp_path_factory):
    rng = random.Random(15)
    generated = [generate_turn(rng, index) for index in range(TURN_COUNT)]
    with backend.open_store(tmp_path_factory.mktemp("store")) as store:
        write_spans(store, [span for _, spans in generated for span in spans])
        backend.update_indexes(store)
        yield store, [turn for turn, _ in generated]


FILTERS = [
    ({}, lambda turn: True),
    ({"label": ["tenant:acme"]}, lambda turn: turn.tenant == "acme"),
    ({"label": ['tenant:a:"b"'], "outcome": "error"}, lambda turn: turn.tenant == 'a:"b"' and turn.outcome == "error"),
    ({"label": ["tenant:"], "agent": "agent1"}, lambda turn: turn.tenant is None and turn.agent == "agent1"),
    ({"label": ["tenant:acme", "variant:b"]}, lambda turn: False),
    ({"user": "7"}, lambda turn: turn.user == "7"),
    ({"tool_outcome": "ok"}, lambda turn: turn.tool_outcome == "ok"),
    ({"tool_outcome": "denied", "tool": "refund"}, lambda turn: turn.tool_outcome == "denied"),
    ({"q": "CORP refund"}, lambda turn: turn.tenant == "acme corp" and turn.tool_outcome),
    ({"min_duration_ms": 8000}, lambda turn: turn.duration_ms >= 8000),
    ({"since": "1700001000", "until": "1700008400"}, lambda turn: 1000 <= (turn.start_ns - BASE_NS) // 10**9 < 8400),
]
with_filters = pytest.mark.parametrize(("filters", "predicate"), FILTERS, ids=[str(filters) for filters, _ in FILTERS])


def calculate_totals(turns):
    durations = sorted(turn.duration_ms for turn in turns)
    percentiles = [durations[ceil(len(turns) * percent / 100) - 1] if turns else None for percent in (50, 95)]
    return len(turns), sum(turn.outcome == "error" for turn in turns), *percentiles


def get_totals(result):
    return result.turns, result.errors, result.p50_ms, result.p95_ms


@with_filters
def test_pages_list_each_matching_turn_once_in_sort_order(filled, filters, predicate):
    store, turns = filled
    sort_values = {None: "start_ns", "duration": "duration_ms", "tokens": "input_tokens"}
    for sort, attribute in sort_values.items():
        values = {turn.turn_id: getattr(turn, attribute) for turn in filter(predicate, turns)}
        expected_values = list(values.values())
        first_page = store.list_turns(TurnQuery(**filters, sort=sort, limit=20))
        listed = first_page.turns
        if first_page.next:
            listed += store.list_turns(TurnQuery(**filters, sort=sort, limit=30, cursor=first_page.next)).turns
        # The order of equal values is stable, but differs between backends.
        assert listed == store.list_turns(TurnQuery(**filters, sort=sort, limit=50)).turns
        assert [values.pop(turn.turn_id) for turn in listed] == sorted(expected_values, reverse=True)[:50]


def test_sort_by_cost_starts_with_the_most_expensive_turn(filled):
    store, turns = filled
    expected = max(
        turns, key=lambda turn: sum(tokens - tokens // 4 for model, tokens in turn.calls if model == "gpt-4o")
    )
    listed = store.list_turns(TurnQuery(sort="cost")).turns
    assert listed[0].turn_id == expected.turn_id
    assert listed == sorted(listed, key=lambda turn: -turn.priced_cost_usd)


@with_filters
def test_overview_covers_all_matching_turns(filled, filters, predicate):
    store, turns = filled
    expected, overview = list(filter(predicate, turns)), store.get_overview(OverviewQuery(**filters))
    assert get_totals(overview) == calculate_totals(expected)
    assert overview.usage.input_tokens == sum(turn.input_tokens for turn in expected)
    for model, usage in overview.models.items():
        assert usage.input_tokens == sum(tokens for turn in expected for name, tokens in turn.calls if name == model)
    for interval in overview.intervals:
        seconds = range(int(interval.start.timestamp()), int(interval.end.timestamp()))
        assert get_totals(interval) == calculate_totals(
            [turn for turn in expected if turn.start_ns // 10**9 in seconds]
        )


@with_filters
@pytest.mark.parametrize("by", ["tenant", "user", "agent", "model"])
def test_breakdown_covers_all_matching_turns(filled, filters, predicate, by):
    store, turns = filled
    expected = defaultdict(list)
    for turn in filter(predicate, turns):
        for key in turn.get_keys(by):
            expected[key].append(turn)
    groups = {group.key: group for group in store.get_breakdown(BreakdownQuery(by=by, **filters)).groups}
    assert groups.keys() == expected.keys()
    for key, group in groups.items():
        calls = [call for turn in expected[key] for call in turn.calls if by != "model" or call[0] == key]
        assert get_totals(group) == calculate_totals(expected[key])
        assert (group.model_calls, group.input_tokens) == (len(calls), sum(tokens for _, tokens in calls))
        assert (group.cost_usd is None) == any(model == "in-house" for model, _ in calls)
        assert int(group.first_started_at.timestamp()) == min(turn.start_ns for turn in expected[key]) // 10**9


@pytest.mark.parametrize("agent", ["agent2", None])
def test_group_statistics_are_the_sums_over_each_group(filled, agent):
    store, turns = filled
    result = store.get_group_statistics(TurnFilter(agent=agent), "tenant", ["acme", None, "absent"])
    assert result.pop("absent").turns == 0
    for key, statistics in result.items():
        expected = [turn for turn in turns if agent in (turn.agent, None) and turn.tenant == key]
        assert (statistics.turns, statistics.errors) == calculate_totals(expected)[:2]
        assert statistics.duration_ms.sum_squares == sum(turn.duration_ms**2 for turn in expected)
        assert statistics.log_duration.sum == pytest.approx(
            sum(log(turn.duration_ms) for turn in expected if turn.duration_ms)
        )
        assert statistics.cost_microdollars.count == sum("in-house" not in dict(turn.calls) for turn in expected)
        assert statistics.tool_errors.numerator.count == sum(turn.tool_outcome is not None for turn in expected)
        assert statistics.tool_errors.numerator.sum == sum(turn.tool_outcome == "error" for turn in expected)
        assert statistics.cache_read_tokens.sum_products == sum(
            turn.input_tokens * sum(tokens // 2 for _, tokens in turn.calls) for turn in expected
        )


def test_totals_follow_late_spans_and_erasure_of_old_turns(backend, store, rng):
    turns = [TurnSpans(rng, f"user{index}") for index in range(TURN_COUNT)]
    write_spans(store, [turn.add_root() for turn in turns])
    backend.update_indexes(store)
    write_spans(store, [turns[5000].add_model_call(77, 1)])
    assert store.get_overview(OverviewQuery()).usage.input_tokens == 77
    backend.update_indexes(store)
    assert store.list_turns(TurnQuery(sort="tokens", limit=1)).turns[0].turn_id == turns[5000].turn_id
    store.erase_user("user5000")
    overview = store.get_overview(OverviewQuery())
    assert (overview.turns, overview.usage.input_tokens) == (TURN_COUNT - 1, 0)


def test_denial_and_artifact_totals_cover_all_steps(store, rng):
    turn = TurnSpans(rng, start_ns=BASE_NS)
    for index in range(20_010):
        turn.add_permission(start=index, end=index + 1)
    turn.add_artifact("save", start=0)
    for _ in range(10_010):
        turn.add_artifact("load")
    turn.add_root(end=20_010)
    write_spans(store, turn.spans)
    [denials] = store.get_denial_report(StepFilter()).tools
    [artifact] = store.list_artifacts(ArtifactSearch()).artifacts
    [version] = store.get_artifact_history(ArtifactQuery(name="report.md", user="ada", session=turn.session)).versions
    assert (denials.earlier + denials.later, artifact.saves, artifact.loads) == (20_010, 1, 10_010)
    assert len(version.read_by) == 10_010
