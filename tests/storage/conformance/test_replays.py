"""A replay is listed, and is left out of totals unless the query names its label."""

from adktrace.sidecar.storage.queries import BreakdownQuery, OverviewQuery, TurnFilter, TurnQuery
from tests.storage.helpers import write_spans
from tests.support.spans import TurnSpans


def test_totals_exclude_replays_by_default(store, rng):
    for labels in ({}, {}, {"adktrace.replay": "original"}):
        turn = TurnSpans(rng)
        turn.add_root(labels={"tenant": "acme"} | labels)
        write_spans(store, turn.spans)

    def count_turns(**params):
        return {group.key: group.turns for group in store.get_breakdown(BreakdownQuery(**params)).groups}

    assert len(store.list_turns(TurnQuery()).turns) == 3
    assert store.get_overview(OverviewQuery()).turns == 2
    assert store.get_group_statistics(TurnFilter(), "tenant", ["acme"])["acme"].turns == 2
    assert count_turns(by="tenant") == {"acme": 2}
    assert count_turns(by="tenant", label="adktrace.replay:original") == {"acme": 1}
    assert count_turns(by="adktrace.replay") == {None: 2, "original": 1}
