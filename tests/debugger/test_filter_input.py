"""Filters and the search box accept values as people type and paste them."""

import operator
import time
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from adktrace.sidecar.config.times import parse_time_ns
from adktrace.sidecar.debugger.formatting import format_timestamp
from adktrace.sidecar.storage.filter_syntax import parse_score_filter
from adktrace.sidecar.storage.queries import TurnFilter
from tests.debugger.helpers import SECOND_NS, get_past_time_ns, send_turns
from tests.support.spans import TurnSpans


@pytest.mark.parametrize(
    ("text", "age_seconds"),
    [("now", 0), (" Now ", 0), ("0s", 0), ("15 min", 900), ("15M", 900), ("1 h 30 min ago", 5400), ("now-2d", 172_800)],
)
def test_age_is_relative_to_the_current_time(text, age_seconds):
    before_ns = time.time_ns()
    assert before_ns <= parse_time_ns(text) + age_seconds * SECOND_NS <= time.time_ns()


def test_every_printed_time_is_parsed(rng):
    for _ in range(200):
        timestamp = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=rng.randrange(-(10**8), 10**7))
        expected_ns = int(timestamp.timestamp()) * SECOND_NS
        printed = format_timestamp(timestamp)
        for text in (printed, f"{printed}.000", f"{printed} UTC", f"{timestamp:%B %d, %Y %H:%M:%S}", str(timestamp)):
            assert parse_time_ns(text) == expected_ns, text


@pytest.mark.parametrize("text", ["15", "2027", "1.5", "Feb 30", "25:00", "15 parsecs", ",", "9" * 5000])
def test_ambiguous_or_invalid_time_is_rejected(text):
    with pytest.raises(ValueError, match="expected an age with its unit"):
        parse_time_ns(text)


@pytest.mark.parametrize("text", ["tool_loop", " Tool loop ", "tool-loop"])
def test_finding_is_accepted_as_printed(text):
    assert TurnFilter(finding=text).finding == "tool_loop"


def test_score_name_may_contain_an_operator():
    assert parse_score_filter("recall@k=5<=0.5") == ("recall@k=5", operator.le, 0.5)


def list_turn_ids(sidecar, **filters):
    return [turn["turn_id"] for turn in sidecar.get("/api/turns", **filters)["turns"]]


def test_minimum_duration_accepts_units(sidecar, rng):
    short, long = TurnSpans(rng), TurnSpans(rng)
    short.add_root(end=1999)
    long.add_root(end=2000)
    send_turns(sidecar, short, long, service="durations")
    for text in ("2s", "2.00 s", "2000", "2,000", " 2000 ms"):
        assert list_turn_ids(sidecar, service="durations", min_duration_ms=text) == [long.turn_id]


@pytest.mark.parametrize("path", ["/", "/tools", "/permissions"])
def test_invalid_filter_keeps_the_form_and_its_values(page, sidecar, path):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.goto(f"{sidecar.url}{path}?since=15&until=now&tool=search").status == 400
    expect(page.get_by_role("alert")).to_contain_text("'since': expected an age with its unit")
    expect(page.get_by_label("Since")).to_have_value("15")
    page.get_by_label("Since").fill("15 min")
    with page.expect_navigation() as navigation:
        page.keyboard.press("Enter")
    assert (navigation.value.status, page.url.partition("?")[2]) == (200, "since=15+min&until=now&tool=search")


def test_filters_resolve_pasted_ids_and_prefer_a_stored_value(sidecar, rng):
    turn, padded = TurnSpans(rng, user="pasted").add_typical_steps(), TurnSpans(rng, user=" pasted").add_typical_steps()
    send_turns(sidecar, turn, padded)
    id = turn.session
    for text in (f" {id}\t", f'"{id}"', f"…{id[-8:]}", id[-8:], f"{sidecar.url}/session?session={id}&user=pasted"):
        assert list_turn_ids(sidecar, session=text) == [turn.turn_id], text
    for text in ("pasted ", "\u200bpasted", f"{sidecar.url}/?user=pasted"):
        assert list_turn_ids(sidecar, user=text, tool=" search ") == [turn.turn_id], text
    assert list_turn_ids(sidecar, user=" pasted") == [padded.turn_id]
    assert list_turn_ids(sidecar, user="paste") == []


def test_search_accepts_wrapped_and_shortened_ids_and_links(sidecar, rng):
    turn = TurnSpans(rng, user="linked").add_typical_steps()
    send_turns(sidecar, turn)
    id, trace, span = turn.turn_id, turn.trace_id.hex(), turn.root_id.hex()
    session_path = f"/session?session={turn.session}&user=linked&service=shop"
    turn_inputs = [f"{id[:16]} {id[16:]}", f"({id}),", f"{id}.", f"...{id[-11:]}", f"{id[:4]}…{id[-4:]}", trace[:7]]
    turn_inputs += [f"<{sidecar.url}/turns/{id}>", f"/turns?id={id}", f"http://127.0.0.1:16686/trace/{trace}?uiFind=a"]
    expected = dict.fromkeys(turn_inputs, f"/turns/{id}") | {
        f"{sidecar.url}/turns/{id}?step={span}": f"/turns/{id}?step={span}",
        f"…{turn.session[-8:]}": session_path,
        sidecar.url + session_path: session_path,
    }
    assert {
        text: sidecar.http.get("/find", params={"id": text}).headers.get("location") for text in expected
    } == expected
    assert sidecar.get(f"/api/turns/{id[-8:]}")["turn_id"] == id


def test_shared_session_id_offers_each_user(page, sidecar, rng):
    turns = [TurnSpans(rng, user, "shared", start_ns=get_past_time_ns(50)) for user in ("quiet", "")]
    turns += [TurnSpans(rng, "busy", "shared") for _ in range(120)]
    for turn in turns:
        turn.add_root()
    send_turns(sidecar, *turns)
    for path, link_name, turn in [
        ("/find?id=shared", "quiet", turns[0]),
        ("/session?session=shared", "without", turns[1]),
    ]:
        page.goto(sidecar.url + path)
        expect(page.locator("a.row-link")).to_have_count(3)
        page.get_by_role("link", name=link_name).click()
        expect(page.locator("a.row-link")).to_have_text([f"…{turn.turn_id[-8:]}"])
