"""Waits for a session or a permission, as the sidecar shows and counts them."""

import asyncio

import pytest

from adktrace import DatabaseSessionService, LlmAgent, Permissions, Runner, TracingMonitor, WebAccess, create_tool
from adktrace.testing import ScriptedModel, call, say
from adktrace.tracing.export.exit_hooks import shut_down_export
from tests.runtime.helpers import BlockingTool
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("sidecar")) as sidecar:
        yield sidecar
        shut_down_export(0)


@pytest.mark.parametrize("backend", ["memory", "sqlite"])
async def test_session_wait_is_live_timed_and_counted(sidecar, tmp_path, backend):
    sessions = DatabaseSessionService(f"sqlite:///{tmp_path}/sessions.db") if backend == "sqlite" else None
    monitor, blocking_tool = TracingMonitor(sidecar.endpoint), BlockingTool()
    agent = LlmAgent("desk", ScriptedModel([call("wait_for_release"), say("A"), say("B")]), tools=[blocking_tool])
    runner = Runner(agent, backend, monitors=[monitor], session_service=sessions, files_root=tmp_path)
    first_turn = asyncio.create_task(runner.ask("One"))
    await blocking_tool.started.wait()
    cancelled_turn, last_turn = [asyncio.create_task(runner.ask(text)) for text in ("Two", "Three")]

    def list_waiting_turn_ids():
        return [step["turn_id"] for step in sidecar.get("/api/live")["steps"] if step["status"] == "awaiting_session"]

    await asyncio.to_thread(wait_until, lambda: len(list_waiting_turn_ids()) == 2)
    turn_ids = list_waiting_turn_ids()
    assert "awaiting session" in sidecar.http.get("/live").text
    await asyncio.to_thread(wait_until, lambda: sidecar.http.get(f"/turns/{turn_ids[0]}").status_code == 200)
    cancelled_turn.cancel()
    blocking_tool.release.set()
    await asyncio.wait([first_turn, cancelled_turn, last_turn])
    await runner.session_service.close()
    assert monitor.flush(60)

    turns = [sidecar.get(f"/api/turns/{turn_id}") for turn_id in turn_ids]
    assert sorted(turn["outcome"] for turn in turns) == ["cancelled", "ok"]
    for turn in turns:
        [root] = [span for span in turn["spans"] if span["step"] == "invocation"]
        assert turn["duration_ms"] + 1 >= root["attributes"]["adktrace.invocation.session_wait"] * 1000 >= 1000
    counts = sidecar.scrape_metrics().sum_by_label("adktrace_invocations_total", "outcome", service=backend)
    assert (counts["ok"], counts["cancelled"]) == (2, 1)
    wait_until(lambda: not list_waiting_turn_ids())


async def test_cancelled_and_malformed_requests_are_logged(sidecar):
    monitor, blocking_tool = TracingMonitor(sidecar.endpoint), BlockingTool()

    async def wait_for_approval(request):
        await blocking_tool()

    tools = [
        create_tool(name, fn=lambda args, ctx: None, permissions=[WebAccess(url)])
        for name, url in [("invalid", "no URL"), ("valid", "https://example.test/")]
    ]
    agent = LlmAgent("desk", ScriptedModel([call("invalid"), call("valid")]), tools=tools)
    runner = Runner(agent, monitors=[monitor], permissions=Permissions(prompter=wait_for_approval))
    async with runner.stream("Go"):
        await blocking_tool.started.wait()
    assert monitor.flush(60)

    entries = sidecar.get("/api/permissions")["decisions"]
    assert [(entry["tool"], entry["decision"], entry["decided_by"]) for entry in entries] == [
        ("valid", "cancelled", "cancelled"),
        ("invalid", "denied", "malformed"),
    ]
    assert sidecar.get("/api/permissions", decision="cancelled")["decisions"] == entries[:1]
    assert sidecar.get(f"/api/turns/{entries[0]['turn_id']}")["denials"] == 1
    assert sidecar.read_metric("adktrace_permission_decisions_total", outcome="cancelled") == 1
    page = sidecar.http.get("/permissions").text
    assert "cancelled before a decision" in page
    assert "the request was malformed" in page
    assert "the prompter failed" not in page
