"""/api/compare, the Compare page and `adktrace compare`."""

import json
import random
from statistics import fmean

import pytest
from playwright.sync_api import expect

from tests.support.releases import send_release
from tests.support.sidecar import SidecarProcess, run_command

MEASURES = ["duration_ms", "cost_usd", "model_calls", "error_rate", "tool_error_rate", "cache_hit_rate"]
CANDIDATE = "1.10 <b>&"


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Versions whose order of introduction differs from their alphabetical order, and an unrelated service."""
    rng = random.Random(1)
    with SidecarProcess(tmp_path_factory.mktemp("releases")) as sidecar:
        send_release(sidecar, rng, "1.7", 29, age_seconds=4000)
        send_release(sidecar, rng, "1.8", age_seconds=3000)
        baseline = send_release(sidecar, rng, "1.9", age_seconds=2000)
        send_release(sidecar, rng, "7.0", age_seconds=1000, service="billing")
        candidate = send_release(sidecar, rng, CANDIDATE, duration_factor=3, cached_fraction=0, error_count=15)
        for turns, dislike_count in ((baseline, 2), (candidate, 20)):
            for index, turn in enumerate(turns[:40]):
                for name, value in (("helpful", index >= dislike_count), ("cost_usd", index < dislike_count)):
                    score = {"name": name, "value": int(value)}
                    sidecar.http.post(f"/api/turns/{turn.turn_id}/scores", json=score).raise_for_status()
        yield sidecar


def get_verdicts(sidecar, **params):
    return {name: measure["verdict"] for name, measure in sidecar.get("/api/compare", **params)["metrics"].items()}


def test_default_compares_the_two_newest_versions_of_one_service(releases):
    comparison = releases.get("/api/compare")
    assert [(comparison[side]["key"], comparison[side]["turns"]) for side in ("baseline", "candidate")] == [
        ("1.9", 60),
        (CANDIDATE, 60),
    ]
    for side in ("baseline", "candidate"):
        turns = releases.get("/api/turns", label=f"version:{comparison[side]['key']}", limit=100)["turns"]
        for name in ("duration_ms", "cost_usd", "model_calls"):
            assert comparison["metrics"][name][side] == pytest.approx(fmean(turn[name] for turn in turns))
        assert {turn["labels"]["version"] for turn in comparison[side]["examples"]} == {comparison[side]["key"]}
    values = {name: [item["baseline"], item["candidate"]] for name, item in comparison["metrics"].items()}
    assert values["error_rate"] == [0, 0.25]
    assert values["cache_hit_rate"] == pytest.approx([0.8, 0])
    assert values["helpful"] == [0.95, 0.5]
    assert comparison["metrics"]["helpful"]["candidate_turns"] == 40
    assert releases.get("/api/compare", candidate="1.9")["baseline"]["key"] == "1.8"
    assert releases.get("/api/compare", baseline="1.8")["candidate"]["key"] == CANDIDATE


def test_verdicts_follow_the_direction_of_each_measure(releases):
    changed = ["duration_ms", "cost_usd", "error_rate", "cache_hit_rate", "helpful", "score:cost_usd"]
    unchanged = dict.fromkeys(MEASURES, "unchanged")
    assert get_verdicts(releases, lower_is_better="cost_usd") == unchanged | dict.fromkeys(changed, "worse")
    rollback = get_verdicts(releases, baseline=CANDIDATE, candidate="1.9", lower_is_better="cost_usd")
    assert rollback == unchanged | dict.fromkeys(changed, "better")
    assert get_verdicts(releases)["score:cost_usd"] == "better"
    without_scores = dict.fromkeys(changed[-2:], "insufficient_data")
    assert get_verdicts(releases, baseline="1.8", candidate="1.9") == unchanged | without_scores


@pytest.mark.parametrize(
    "params", [{"baseline": "1.7", "candidate": "1.8"}, {"candidate": "2"}, {"by": "region"}, {"since": "5m"}], ids=str
)
def test_fewer_than_30_turns_are_insufficient(releases, params):
    assert set(get_verdicts(releases, **params).values()) == {"insufficient_data"}
    assert releases.http.get("/compare", params=params).status_code == 200


def test_any_label_or_dimension_can_be_compared_under_filters(releases):
    by_tenant = releases.get("/api/compare", by="tenant", label="version:1.8")
    assert (by_tenant["baseline"]["turns"], by_tenant["candidate"]["turns"]) == (30, 30)
    by_service = releases.get("/api/compare", by="service", baseline="shop", candidate="billing")
    assert {turn["service"] for turn in by_service["candidate"]["examples"]} == {"billing"}


def test_fail_on_regression_sets_the_exit_status(releases):
    def run_compare(*flags):
        return run_command("compare", "--url", releases.url, *flags)

    report = run_compare()
    assert report.returncode == 0
    assert [line.split()[0] for line in report.stdout.splitlines() if line.endswith("worse")][:2] == MEASURES[:2]
    regression = run_compare("--fail-on-regression", "--json")
    assert (regression.returncode, json.loads(regression.stdout)["candidate"]["key"]) == (1, CANDIDATE)
    assert "worse in duration_ms, cost_usd" in regression.stderr
    assert run_compare("--fail-on-regression", "--baseline", "1.8", "--candidate", "1.9").returncode == 0
    misspelled = run_compare("--fail-on-regression", "--candidate", "1,9")
    assert misspelled.returncode == 1
    assert "No matching turn has the version '1,9'" in misspelled.stderr


def test_page_is_one_click_from_the_front_page_and_leads_to_turns(releases, page):
    page.goto(releases.url)
    page.get_by_role("link", name="Compare", exact=True).click()
    measures = page.get_by_role("region", name="Measures")
    expect(measures.get_by_role("heading")).to_have_text(f"version 1.9 → {CANDIDATE}")
    expect(page.get_by_role("region", name="Candidate examples").locator("tbody tr")).to_have_count(3)
    for title, link_text, turn_count in (("Failed turns", "25%", 15), ("helpful", "0.5", 20)):
        row = measures.get_by_role("row").filter(has_text=title)
        expect(row.locator(".badge")).to_have_text("worse")
        row.get_by_role("link", name=link_text, exact=True).click()
        expect(page.get_by_role("region", name="Turns").locator("tbody tr")).to_have_count(turn_count)
        page.go_back()
    page.get_by_label("Candidate", exact=True).fill("1.9")
    page.get_by_role("button", name="Apply").click()
    expect(measures.get_by_role("heading")).to_have_text("version 1.8 → 1.9")
    page.get_by_role("navigation", name="Compare by").get_by_role("link", name="tenant").click()
    expect(measures.get_by_role("heading")).to_have_text("tenant tenant-0 → tenant-1")
    page.goto(f"{releases.url}/compare?since=soon&baseline=1.8")
    expect(page.get_by_role("alert")).to_contain_text("since")
    expect(page.get_by_label("Baseline", exact=True)).to_have_value("1.8")
