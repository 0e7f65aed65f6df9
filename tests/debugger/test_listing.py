"""Filters, pagination and totals, compared with an in-memory model of the same turns."""

import random
from dataclasses import dataclass
from math import ceil

import pytest
from playwright.sync_api import expect

from tests.debugger.helpers import SECOND_NS, get_past_time_ns, send_turns
from tests.support.spans import TurnSpans

FILTER_VALUES = {
    "agent": ["clerk", "cler"],
    "user": ["common"] * 12 + ["rare", "0123456789abcdef0123456789abcdef"],
    "session": ["monday", "tuesday", "common"],
    "tool": ["search", "search_all", 'se"arch', "%"],
    "model": ["gpt-4o", "gpt-4o-mini", "unpriced-model"],
    "outcome": ["ok", "ok", "error", "cancelled"],
}


@dataclass
class ExpectedTurn:
    turn_id: str
    start_ns: int
    duration_ms: int
    tokens: int
    fields: dict


@pytest.fixture(scope="module")
def stored_turns(sidecar):
    """300 turns, newest first. Many have the same start time."""
    rng, base_ns, result, turns = random.Random(1), get_past_time_ns(600), [], []
    for _ in range(300):
        fields = {name: rng.choice(values) for name, values in FILTER_VALUES.items()}
        start_ns, duration_ms, tokens = (
            base_ns + rng.randrange(40) * SECOND_NS,
            rng.randrange(5, 500),
            rng.randrange(999),
        )
        turn = TurnSpans(rng, fields["user"], fields["session"], fields["agent"], start_ns)
        turn.add_model_call(tokens, 1, fields["model"])
        turn.add_tool_call(fields["tool"])
        turn.add_root(fields["outcome"], end=duration_ms)
        turns.append(turn)
        result.append(ExpectedTurn(turn.turn_id, start_ns, duration_ms, tokens, fields))
    send_turns(sidecar, *turns, service="listed")
    return sorted(result, key=lambda turn: -turn.start_ns)


def fetch_all_turns(sidecar, after_page=lambda: None, **query):
    turns, cursor = [], ""
    while cursor is not None:
        page = sidecar.get("/api/turns", **query, cursor=cursor)
        turns, cursor = turns + page["turns"], page["next"]
        after_page()
    return turns


def test_random_filters_match_in_memory_model(sidecar, stored_turns, rng):
    for _ in range(60):
        fields = {name: rng.choice(FILTER_VALUES[name]) for name in rng.sample(sorted(FILTER_VALUES), rng.randrange(3))}
        since, until = (
            sorted(rng.choice(stored_turns).start_ns for _ in range(2))
            if rng.random() < 0.4
            else (0, get_past_time_ns(0))
        )
        min_duration_ms = rng.choice([0, 0, 250])
        query = {"service": "listed", "since": since, "until": until, "min_duration_ms": min_duration_ms, **fields}
        expected = [
            turn
            for turn in stored_turns
            if fields.items() <= turn.fields.items()
            and since <= turn.start_ns < until
            and turn.duration_ms >= min_duration_ms
        ]
        listed = fetch_all_turns(sidecar, **query, limit=rng.choice([20, 1000]))
        assert sorted(turn["turn_id"] for turn in listed) == sorted(turn.turn_id for turn in expected), query
        assert [turn["started_at"] for turn in listed] == sorted((turn["started_at"] for turn in listed), reverse=True)

        totals = sidecar.get("/api/overview", **query)
        assert totals["turns"] == sum(interval["turns"] for interval in totals["intervals"]) == len(expected)
        assert totals["errors"] == sum(turn.fields["outcome"] == "error" for turn in expected)
        assert totals["usage"]["input_tokens"] == sum(turn.tokens for turn in expected)
        durations = sorted(turn.duration_ms for turn in expected)
        assert totals["p95_ms"] == (durations[ceil(0.95 * len(expected)) - 1] if expected else None)
        for model, usage in totals["models"].items():
            assert usage["input_tokens"] == sum(turn.tokens for turn in expected if turn.fields["model"] == model)
            assert (usage["cost_usd"] is None) == (model == "unpriced-model")


def test_overview_covers_all_matching_turns(page, sidecar, rng):
    count, base_ns = 10_007, get_past_time_ns(3000)
    turns = [TurnSpans(rng, "regular", start_ns=base_ns + index // 50) for index in range(count)]
    for turn in turns:
        turn.add_model_call(3, 1)
        turn.add_root()
    for first in range(0, count, 1000):
        send_turns(sidecar, *turns[first : first + 1000], service="busy")
    for query in ({"user": "regular"}, {"service": "busy"}, {"service": "busy", "whole": True}):
        totals = sidecar.get("/api/overview", **query)
        assert (totals["turns"], totals["usage"]["input_tokens"], totals["partial"]) == (count, 3 * count, False)
    volume = page.get_by_role("region", name="Volume").locator("b")
    page.goto(f"{sidecar.url}/?service=busy")
    expect(volume).to_have_text(f"{count:,}")


def test_pagination_neither_repeats_nor_skips_during_ingest(sidecar, rng):
    shared_start = get_past_time_ns(60)
    initial_turns = [TurnSpans(rng, start_ns=shared_start + index // 4).add_typical_steps() for index in range(23)]
    send_turns(sidecar, *initial_turns, service="paged")
    listed = fetch_all_turns(
        sidecar,
        lambda: send_turns(sidecar, TurnSpans(rng).add_typical_steps(), service="paged"),
        service="paged",
        limit=3,
    )
    assert sorted(turn["turn_id"] for turn in listed) == sorted(turn.turn_id for turn in initial_turns)


def test_filter_form_and_pagination_keep_filters_in_url(page, sidecar, stored_turns):
    page.goto(sidecar.url)
    page.get_by_text("More filters").click()
    page.get_by_label("Service").select_option("listed")
    page.get_by_role("textbox", name="User").fill("common")
    page.keyboard.press("Enter")
    page.wait_for_url(f"{sidecar.url}/?service=listed&user=common")
    link_texts = page.locator("a.row-link").all_inner_texts()
    while (next_link := page.get_by_role("link", name="Older")).count():
        page.goto(sidecar.url + next_link.get_attribute("href"))
        link_texts += page.locator("a.row-link").all_inner_texts()
    assert sorted(link_texts) == sorted(
        f"…{turn.turn_id[-8:]}" for turn in stored_turns if turn.fields["user"] == "common"
    )


def test_error_chart_bar_links_to_its_failed_turns(page, sidecar, stored_turns):
    page.goto(f"{sidecar.url}/?service=listed")
    bar = page.get_by_role("region", name="Errors").locator("a:has(.danger)").first
    failed = int(bar.text_content().split(" failed")[0].split()[-1])
    with page.expect_navigation():
        bar.click()
    assert page.locator("tbody .badge").all_inner_texts() == ["error"] * failed


@pytest.mark.parametrize(
    "query",
    [
        {"outcome": " ERROR "},
        {"outcome": "error", "since": "1H"},
        {"outcome": "error", "since": "2020-01-01 10:00 02:00"},
    ],
)
def test_filter_values_tolerate_case_whitespace_and_unescaped_plus(sidecar, stored_turns, query):
    result = sidecar.get("/api/overview", service="listed", **query)
    assert result["turns"] == sum(turn.fields["outcome"] == "error" for turn in stored_turns)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("since", "lately"),
        ("since", "15"),
        ("limit", "0"),
        ("cursor", "9" * 19 + "-1"),
        ("min_duration_ms", "nan"),
        ("usr", "a"),
        ("outcome", "fine"),
    ],
)
@pytest.mark.parametrize("path", ["/api/turns", "/"])
def test_invalid_parameter_is_named_in_400_response(sidecar, path, name, value):
    response = sidecar.http.get(path, params={name: value})
    assert response.status_code == 400
    assert f"Invalid parameter '{name}'" in response.text.replace("&#39;", "'")
    assert response.headers["content-type"].startswith("text/html" if path == "/" else "application/json")
