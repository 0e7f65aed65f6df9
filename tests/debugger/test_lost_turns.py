import pytest
from playwright.sync_api import expect

from adktrace.semconv.live_report import LiveStep
from tests.debugger.helpers import send_live_report
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans


def test_last_known_steps_survive_a_restart_and_an_export(page, sidecar, tmp_path, rng):
    turn = TurnSpans(rng)
    ids = {"trace_id": turn.trace_id.hex(), "turn_id": turn.turn_id, "agent": "clerk"}
    root = LiveStep("invocation", "clerk", "running", 10, span_id=turn.root_id.hex(), origin="turn", **ids)
    tool = LiveStep(
        "tool", "hang", "stalled", 9, span_id="1" * 16, parent_span_id=root.span_id, location="a.py:7 in hang", **ids
    )

    def assert_lost_turn(holder):
        [summary] = holder.get("/api/turns", tool="hang")["turns"]
        assert (summary["turn_id"], summary["outcome"], summary["tool_calls"]) == (turn.turn_id, "lost", 1)
        detail = holder.get(f"/api/turns/{turn.turn_id}")
        # The report timeout of 4 seconds must not be included. The tolerance is for the store's write queue.
        assert (detail["duration_ms"], detail["time_split"]["tool_ms"]) == pytest.approx((10_000, 9000), abs=2000)
        page.goto(f"{holder.url}/turns/{turn.turn_id}")
        expect(page.locator("#pane")).to_contain_text("a.py:7 in hang")
        expect(page.get_by_role("treeitem")).to_contain_text(["lost", "lost"])

    with SidecarProcess(tmp_path) as original:
        send_live_report(original, "killed", 1, root, tool, service="crashed")
        wait_until(lambda: original.get("/api/turns", outcome="lost")["turns"])
        assert_lost_turn(original.restart())
        export = original.http.get(f"/api/turns/{turn.turn_id}/export?format=protobuf").content
    sidecar.send(export)
    assert_lost_turn(sidecar)
    assert sidecar.read_metric("adktrace_invocations_total", service="crashed") == 0
