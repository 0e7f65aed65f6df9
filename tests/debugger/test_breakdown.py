"""Labels, search, sorting and the breakdown, through the sidecar's flags, API, pages and commands."""

import random

import pytest
from playwright.sync_api import expect

from tests.cli.helpers import capture_error, capture_json, capture_output
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans, build_request

UNUSUAL_TENANT = '<b>&"x":y=z'


def build_turn(rng, tenant, input_tokens, outcome="ok"):
    turn = TurnSpans(rng)
    turn.add_model_call(
        input_tokens, 0, attributes={"gen_ai.response.finish_reasons": ["length" if tenant == "acme" else "stop"]}
    )
    turn.add_tool_call(outcome=outcome).status.message = "Zahlung ungültig" if outcome == "error" else ""
    turn.add_root(outcome, labels={"tenant": tenant} if tenant else {})
    return turn


@pytest.fixture(scope="module")
def turns():
    rng = random.Random(4)
    specifications = [("acme", 1000), ("acme", 3000, "error"), (UNUSUAL_TENANT, 9000), (None, 100)]
    return [build_turn(rng, *specification) for specification in specifications]


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory, turns):
    flags = ("--label", "tenant=app.customer[0].name", "--label", "region=cloud.region", "--metric-label", "tenant")
    resource = {"service.version": "1.0", "cloud.region": "eu-west-1"}
    with SidecarProcess(tmp_path_factory.mktemp("sidecar"), *flags) as process:
        process.send(build_request([span for turn in turns for span in turn.spans], resource=resource))
        third_party = TurnSpans(random.Random(5))
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "planner"}
        third_party.add_plain_span("invoke_agent", attributes | {"app.customer[0].name": "Globex Ltd"}, parent=b"")
        process.send(build_request(third_party.spans, "other", "library"))
        for turn, value in ((turns[0], 0), (turns[1], 1)):
            process.http.post(
                f"/api/turns/{turn.turn_id}/scores", json={"name": "thumbs", "value": value}
            ).raise_for_status()
        yield process


def test_breakdown_is_sorted_by_cost_and_has_a_null_key(sidecar):
    groups = sidecar.get("/api/breakdown", by="tenant")["groups"]
    assert [(group["key"], group["turns"], group["errors"], group["input_tokens"]) for group in groups[:3]] == [
        (UNUSUAL_TENANT, 1, 0, 9000),
        ("acme", 2, 1, 4000),
        (None, 1, 0, 100),
    ]
    assert (groups[1]["cost_usd"], groups[1]["p95_ms"], groups[3]["key"]) == (0.01, 100, "Globex Ltd")


def test_label_flags_map_attributes_and_expose_metrics(sidecar, turns):
    assert sidecar.get(f"/api/turns/{turns[0].turn_id}")["labels"] == {
        "region": "eu-west-1",
        "tenant": "acme",
        "version": "1.0",
    }
    [turn] = sidecar.get("/api/turns", label="tenant:Globex Ltd")["turns"]
    assert (
        sidecar.get(f"/api/turns/{turn['turn_id']}")["spans"][0]["attributes"]["app.customer[0].name"] == "Globex Ltd"
    )
    assert sidecar.read_metric("adktrace_label_turns_total", tenant="acme") == 2
    assert sidecar.read_metric("adktrace_label_turns_total", version="1.0") == 4
    assert "region" not in sidecar.http.get("/metrics").text


@pytest.mark.parametrize(
    ("filters", "expected_indexes"),
    [
        ({"label": ["tenant:acme", "version:1.0", ""]}, [1, 0]),
        ({"finding": "truncated_output", "sort": "tokens"}, [1, 0]),
        ({"finding": "tool_loop"}, []),
        ({"score": "thumbs<1"}, [0]),
        ({"score": ["thumbs > 0.5", "thumbs=1"]}, [1]),
        ({"q": "ungultig"}, [1]),
        ({"tool_outcome": "error"}, [1]),
        ({"sort": "cost", "service": "shop"}, [2, 1, 0, 3]),
    ],
)
def test_filters_apply_to_the_api_and_the_command(sidecar, turns, filters, expected_indexes):
    expected = [turns[index].turn_id for index in expected_indexes]
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, values in filters.items()
        for value in ([values] if isinstance(values, str) else values)
        if value
    ]
    for document in (sidecar.get("/api/turns", **filters), capture_json("turns", *flags, "--url", sidecar.url)):
        assert [turn["turn_id"] for turn in document["turns"]] == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [("label", "tenant"), ("score", "thumbs"), ("score", "a<nan"), ("by", "a b"), ("finding", "x"), ("q", "x" * 1001)],
)
def test_invalid_filter_is_named_and_stays_in_the_form(sidecar, name, value):
    response = sidecar.http.get("/api/breakdown", params={name: value})
    assert response.status_code == 400
    assert repr(name) in response.json()["detail"]
    page = sidecar.http.get("/breakdown", params={name: value})
    assert page.status_code == 400
    assert f'value="{value.replace("<", "&lt;")}"' in page.text


def test_breakdown_command_prints_each_group(sidecar):
    arguments = ("breakdown", "--by", "tenant", "--service", "shop", "--url", sidecar.url)
    header, *rows = (line.split() for line in capture_output(*arguments).splitlines())
    assert [row[:3] for row in (header, *rows)] == [
        ["tenant", "Turns", "Errors"],
        [UNUSUAL_TENANT, "1", "0"],
        ["acme", "2", "1"],
        ["(none)", "1", "0"],
    ]
    assert "KEY:VALUE" in capture_error(*arguments, "--label", "acme")


def test_breakdown_rows_and_labels_lead_to_their_turns(page, sidecar):
    rows = page.get_by_role("region", name="Turns").locator("tbody tr")
    for name, turn_count in ((UNUSUAL_TENANT, 1), ("none", 1), ("acme", 2)):
        page.goto(sidecar.url)
        page.get_by_role("link", name="Breakdown").click()
        page.get_by_role("region", name="Groups").get_by_role("link", name=name).click()
        expect(rows).to_have_count(turn_count)
    rows.first.get_by_role("link", name="version 1.0").click()
    expect(page.locator("input[name=label]")).to_have_count(3)
    page.get_by_role("searchbox", name="Search").fill("zahlung")
    page.get_by_role("button", name="Apply").click()
    expect(rows).to_have_count(1)
    assert page.url.endswith("?q=zahlung&label=tenant%3Aacme&label=version%3A1.0")
