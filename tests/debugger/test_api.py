import json
import re

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic import TypeAdapter

from adktrace.otlp.json import json_to_protobuf
from adktrace.sidecar.storage.results.turns import TurnDetail
from tests.debugger.helpers import SECOND_NS, get_past_time_ns, send_turns
from tests.support.spans import TurnSpans, decode_spans


def test_turn_is_found_by_turn_invocation_or_trace_id(sidecar, rng):
    turn = TurnSpans(rng).add_typical_steps()
    send_turns(sidecar, turn)
    for id in (turn.turn_id, turn.invocation_id, turn.trace_id.hex(), turn.turn_id.upper(), f"{turn.turn_id}%20/"):
        result = TypeAdapter(TurnDetail).validate_python(sidecar.get(f"/api/turns/{id}"))
        assert (result.turn_id, result.session_id, result.outcome) == (turn.turn_id, turn.session, "ok")
        assert (result.model_calls, result.tool_calls, result.input_tokens, result.output_tokens) == (3, 2, 300, 30)
        assert (len(result.spans), result.duration_ms, result.cost_usd) == (8, 100, 0.00105)
    assert result.jaeger_url == f"http://127.0.0.1:16686/trace/{turn.trace_id.hex()}"
    response = sidecar.http.get("/api/turns/nothing")
    assert (response.status_code, "'nothing'" in response.json()["detail"]) == (404, True)


def test_search_redirects_for_every_id_kind(sidecar, rng):
    turn = TurnSpans(rng, user="searched").add_typical_steps()
    task_id = rng.randbytes(16).hex()
    task = turn.add_step("task", "run_task mail", {"adktrace.task.id": task_id})
    send_turns(sidecar, turn)
    id, trace, span = turn.turn_id, turn.trace_id.hex(), turn.spans[3].span_id.hex()
    pasted_ids = (
        id,
        f' "{id}"\n',
        id[:12],
        id[-8:],
        f"…{id[-8:]}",
        turn.invocation_id,
        f"0x{trace}",
        f"00-{trace}-{span}-01",
    )
    expected_locations = dict.fromkeys(pasted_ids, f"/turns/{id}") | {
        span: f"/turns/{id}?step={span}",
        task_id: f"/turns/{id}?step={task.span_id.hex()}",
        turn.session: f"/session?session={turn.session}&user=searched&service=shop",
        "searched ": "/?user=searched",
        " ": "/",
    }
    assert {
        search_text: sidecar.http.get("/find", params={"id": search_text}).headers.get("location")
        for search_text in expected_locations
    } == expected_locations
    assert sidecar.http.get("/find?id=0000000000").status_code == 404


def test_ambiguous_id_lists_every_match(sidecar, rng):
    send_turns(
        sidecar, TurnSpans(rng, "4711", "4711").add_typical_steps(), TurnSpans(rng, "other", "4711").add_typical_steps()
    )
    assert set(
        re.findall('class="row-link" href="(.*?)"', sidecar.http.get("/find?id=4711").text.replace("&amp;", "&"))
    ) == {
        "/?user=4711",
        "/session?session=4711&user=4711&service=shop",
        "/session?session=4711&user=other&service=shop",
    }


@pytest.mark.parametrize("format", ["json", "protobuf"])
def test_export_contains_the_original_spans(sidecar, rng, format):
    turn = TurnSpans(rng).add_typical_steps()
    turn.add_plain_span("GET", {"count": 2**60, "ratio": 0.5}).links.add(trace_id=b"t" * 16, span_id=b"s" * 8)
    send_turns(sidecar, turn, TurnSpans(rng).add_typical_steps())
    response = sidecar.http.get(f"/api/turns/{turn.turn_id}/export", params={"format": format})
    request = json_to_protobuf(response.content, ExportTraceServiceRequest) if format == "json" else response.content
    assert {span.span_id: span for span in decode_spans(request)} == {span.span_id: span for span in turn.spans}
    assert response.headers["content-disposition"].startswith("attachment")


def test_session_cumulative_usage_continues_across_pages(sidecar, rng):
    turns = [
        TurnSpans(rng, "counter", "long", start_ns=get_past_time_ns(100 - index)).add_typical_steps()
        for index in range(5)
    ]
    turns[3].add_model_call(model="unpriced-model")
    send_turns(sidecar, *reversed(turns), TurnSpans(rng, "namesake", "long").add_typical_steps())
    first = sidecar.get("/api/session", session="long", user="counter", limit=2)
    rest = sidecar.get("/api/session", session="long", user="counter", after=first["next"])
    entries = first["turns"] + rest["turns"]
    assert [(entry["number"], entry["turn"]["turn_id"]) for entry in entries] == list(
        enumerate((t.turn_id for t in turns), 1)
    )
    assert [entry["so_far"]["input_tokens"] for entry in entries] == [300, 600, 900, 1300, 1600]
    assert [entry["so_far"]["cost_usd"] for entry in entries] == [0.00105, 0.0021, 0.00315, None, None]
    assert (first["usage"], first["turn_count"], rest["next"]) == (entries[-1]["so_far"], 5, None)


def test_total_with_missing_usage_is_shown_as_lower_bound(sidecar, rng):
    turn = TurnSpans(rng).add_typical_steps()
    turn.add_model_call(None, None)
    send_turns(sidecar, turn)
    result = sidecar.get(f"/api/turns/{turn.turn_id}")
    assert (result["input_tokens"], result["reported_input_tokens"]) == (None, 300)
    assert (result["cost_usd"], result["priced_cost_usd"]) == (None, 0.00105)
    page_text = re.sub("<.*?>", "", sidecar.http.get(f"/turns/{turn.turn_id}").text)
    assert "≥ $0.0010 ≥ 300 → 30 tokens" in page_text


def test_failure_grouping_ignores_ids_in_messages(sidecar, rng):
    turn = TurnSpans(rng, start_ns=get_past_time_ns(60))
    messages = ["HTTP 503 for order A-17", "HTTP 503 for order B-2", "HTTP 404 for order A-17", "HTTP 503 for order 9"]
    for start, message in enumerate(messages, 10):
        turn.add_tool_call(
            "fetch", {"error.type": "HttpError"}, outcome="error", start=start, end=50
        ).status.message = message
    turn.add_tool_call("fetch")
    turn.add_tool_call("fetch", outcome="denied")
    turn.add_root()
    send_turns(sidecar, turn, service="failing")
    [tool] = sidecar.get("/api/tools", service="failing")["tools"]
    assert (tool["calls"], tool["errors"], tool["denied"], sum(tool["errors_over_time"])) == (6, 4, 1, 4)
    assert [(group["count"], group["message"]) for group in tool["failures"]] == [(3, messages[3]), (1, messages[2])]
    first = tool["failures"][0]["first"]
    assert (first["span_id"], first["time"]) == (turn.spans[0].span_id.hex(), tool["failing_since"])


def test_denial_trends_and_permission_log_pagination(sidecar, rng):
    start = get_past_time_ns(5000)
    denial_counts = {"up": (1, 9), "down": (9, 1), "level": (5, 6)}
    turn = TurnSpans(rng, start_ns=start)
    for tool, counts in denial_counts.items():
        for start_ms, count in zip((10_000, 90_000), counts, strict=True):
            for _ in range(count):
                turn.add_permission(tool=tool, start=start_ms, end=start_ms + 1)
    turn.add_permission("allowed", tool="level")
    turn.add_root(end=100_000)
    send_turns(sidecar, turn, service="guarded")
    result = sidecar.get("/api/denials", service="guarded", since=start, until=start + 100 * SECOND_NS)["tools"]
    assert [(tool["tool"], tool["trend"], tool["earlier"], tool["later"]) for tool in result] == [
        ("up", "rising", 1, 9),
        ("level", "steady", 5, 6),
        ("down", "falling", 9, 1),
    ]
    first = sidecar.get("/api/permissions", service="guarded", decision="denied", limit=20)
    rest = sidecar.get("/api/permissions", service="guarded", decision="denied", cursor=first["next"])
    assert sorted(entry["span_id"] for entry in first["decisions"] + rest["decisions"]) == sorted(
        span.span_id.hex() for span in turn.spans[:31]
    )


def test_unfinished_turn_does_not_reverse_denial_trend(sidecar, rng):
    start = get_past_time_ns(9000)
    turn = TurnSpans(rng, start_ns=start)
    for _ in range(5):
        turn.add_permission(start=9000, end=9001)
    turn.add_root(end=10_000)
    hanging = TurnSpans(rng, start_ns=start)
    hanging.add_model_call(start=0, end=500_000)
    send_turns(sidecar, turn, hanging, service="hanging")
    [tool] = sidecar.get("/api/denials", service="hanging", since=start, until=start + 1000 * SECOND_NS)["tools"]
    assert tool["trend"] == "rising"


def test_version_recreated_after_deletion_has_separate_readers(sidecar, rng):
    operations = [("save", 0), ("save", 1), ("load", 0), ("delete", None), ("save", 0), ("load", 0)]
    turns = [
        TurnSpans(rng, "author", "drafts", start_ns=get_past_time_ns(100 - index)) for index in range(len(operations))
    ]
    for turn, operation in zip(turns, operations, strict=True):
        turn.add_artifact(*operation)
        turn.add_root()
    send_turns(sidecar, *reversed(turns), TurnSpans(rng, "author", "elsewhere").add_typical_steps())
    turn_indexes = {turn.turn_id: index for index, turn in enumerate(turns)}
    versions = sidecar.get("/api/artifact", name="report.md", user="author", session="drafts")["versions"]
    assert [
        (
            version["version"],
            turn_indexes[version["written_by"]["turn_id"]],
            [turn_indexes[reader["turn_id"]] for reader in version["read_by"]],
            bool(version["deleted_by"]),
        )
        for version in versions
    ] == [(0, 4, [5], False), (1, 1, [], True), (0, 0, [2], True)]
    artifacts = sidecar.get("/api/artifacts", name="REPORT", user="author")["artifacts"]
    assert [(artifact["session_id"], artifact["saves"], artifact["loads"]) for artifact in artifacts] == [
        ("elsewhere", 1, 0),
        ("drafts", 3, 2),
    ]
    for other in ("r_port", "r%t", "report\0", "report" * 9000):
        assert not sidecar.get("/api/artifacts", name=other)["artifacts"]


def test_manual_lists_every_openapi_path(sidecar, pytestconfig):
    document = sidecar.get("/api/openapi.json")
    manual = (pytestconfig.rootpath / "docs" / "debugger.md").read_text()
    assert set(document["paths"]) == set(re.findall(r"^\| `(/api/[^`?]+)", manual, re.M))
    assert set(re.findall(r'schemas/([\w-]+)"', json.dumps(document))) == set(document["components"]["schemas"])
    properties = document["components"]["schemas"]["Usage"]["properties"]
    assert "could not be priced" in properties["cost_usd"]["description"]


@pytest.mark.parametrize(
    ("method", "path", "expected_status"),
    [
        ("POST", "/metrics", 405),
        ("GET", "/healthz/", 307),
        ("GET", "/api/forwarding", 200),
        ("GET", "/tools/", 200),
        ("GET", "/static/page.js", 200),
        ("POST", "/api/turns", 405),
    ],
)
def test_mounted_debugger_does_not_shadow_sidecar_routes(sidecar, method, path, expected_status):
    assert sidecar.http.request(method, path).status_code == expected_status


@pytest.mark.parametrize(("path", "name"), [("/api/session", "session"), ("/api/artifact", "name")])
def test_not_found_error_names_the_requested_value(sidecar, path, name):
    response = sidecar.http.get(path, params={name: "does-not-exist"})
    assert response.status_code == 404
    assert "'does-not-exist'" in response.json()["detail"]
