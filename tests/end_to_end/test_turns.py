"""Turns of the runtime, through a sidecar process, into Jaeger and Prometheus."""

import asyncio
import json

import pytest

from adktrace import AgentTool, FileAccess, LlmAgent, Part, Permissions, Runner, ToolContext, TracingMonitor
from adktrace.testing import ScriptedModel, call, say
from tests.end_to_end.backend_queries import fetch_turn_spans, format_tree, query_sums, wait_until_visible

TURNS = 3

TREE = """\
invoke_runner writer
  invoke_agent writer
    chat scripted
    execute_tool researcher
      invoke_runner researcher
        invoke_agent researcher
          chat scripted
    chat scripted
    execute_tool save_report
      request_permission file
      save_artifact
    chat scripted
    execute_tool save_report [denied]
      request_permission file [denied]
    chat scripted
    execute_tool look_up_stock [error]
    chat scripted
    execute_tool archivist
    chat scripted
run_task agent
  invoke_runner archivist
    invoke_agent archivist
      chat scripted
"""


async def save_report(name: str, ctx: ToolContext) -> dict:
    """Save the finished report."""
    if not await ctx.request_permission(FileAccess(name, "write"), "Save the report", force_prompt=True):
        return {"error": "The user declined."}
    return {"version": await ctx.save_artifact(name, Part(text="Sales rose."))}


def look_up_stock() -> str:
    """Look up the stock."""
    raise ConnectionError("The warehouse is unavailable.")


def build_writer():
    def build_sub_agent(name, tokens, **options):
        model = ScriptedModel([say("Done.", input_tokens=tokens, output_tokens=7)], repeat=True)
        return LlmAgent(name=name, description="Helps.", model=model, **options)

    usage = {"input_tokens": 1000, "output_tokens": 50}
    script = [
        call("researcher", {"request": "Find the figures"}, **usage),
        call("save_report", {"name": "report.md"}, cache_read_tokens=600, **usage),
        call("save_report", {"name": "salaries.md"}, cache_write_tokens=100, **usage),
        call("look_up_stock", **usage),
        call("archivist", {"request": "File it"}, **usage),
        say("The report is saved.", reasoning_tokens=20, **usage),
    ]
    tools = [
        AgentTool(build_sub_agent("researcher", 200)),
        save_report,
        look_up_stock,
        AgentTool(build_sub_agent("archivist", 30, background=True)),
    ]
    return LlmAgent(name="writer", model=ScriptedModel(script, repeat=True), tools=tools)


@pytest.fixture(scope="module")
def turns(sidecar, jaeger, prometheus):
    monitor = TracingMonitor(sidecar.endpoint)

    async def run_turns():
        permissions = Permissions(deny=[FileAccess("salaries.md", "write")], prompter=lambda request: True)
        runner = Runner(build_writer(), app_name="reports", monitors=[monitor], permissions=permissions)
        results = []
        for _ in range(TURNS):
            results.append(await runner.run("Write up the quarter", user_id="ada", session_id="monday"))
            for task in await runner.tasks.list():
                await runner.tasks.wait(task.id)
        return results

    results = asyncio.run(run_turns())
    wait_until_visible(monitor, sidecar, jaeger, prometheus)
    return results


def test_jaeger_has_complete_trees_with_turn_and_invocation_ids(turns, jaeger, sidecar):
    for turn in turns:
        spans = fetch_turn_spans(jaeger, "reports", turn.turn_id)
        assert format_tree(spans) == TREE
        assert len(spans) == TREE.count("\n")
        assert {span["attributes"]["adktrace.turn.id"] for span in spans} == {turn.turn_id}
        invocations = {}
        for span in spans:
            invocations.setdefault(span["attributes"]["adktrace.invocation.id"], set()).add(
                span["attributes"]["gen_ai.agent.name"]
            )
        assert sorted(invocations) == sorted(sidecar.get(f"/api/turns/{turn.turn_id}")["invocation_ids"])
        assert invocations[turn.invocation_id] == {"writer"}
        assert sorted(map(sorted, invocations.values())) == [["archivist"], ["researcher"], ["writer"]]


def test_jaeger_shows_the_failure_and_the_tasks_origin_but_no_content(turns, jaeger):
    spans = {span["operationName"]: span for span in fetch_turn_spans(jaeger, "reports", turns[-1].turn_id)}
    failed, launcher = spans["execute_tool look_up_stock"], spans["execute_tool archivist"]
    assert failed["attributes"].items() >= {"error": True, "error.type": "ConnectionError"}.items()
    assert "The warehouse is unavailable." in json.dumps(failed["logs"])
    assert spans["run_task agent"]["references"] == [
        {"refType": "FOLLOWS_FROM", "traceID": launcher["traceID"], "spanID": launcher["spanID"]}
    ]
    assert spans["save_artifact"]["attributes"]["adktrace.artifact.version"] == TURNS - 1
    for content in ("Write up the quarter", "Find the figures", "Sales rose.", "The report is saved."):
        assert content not in json.dumps(spans)


def test_prometheus_has_the_exact_tokens(turns, prometheus):
    tokens_per_turn = {
        "writer input plain": 5300,
        "writer input cache_read": 600,
        "writer input cache_write": 100,
        "writer output plain": 280,
        "writer output reasoning": 20,
        "researcher input plain": 200,
        "researcher output plain": 7,
        "archivist input plain": 30,
        "archivist output plain": 7,
    }
    result = query_sums(prometheus, 'model_tokens_total{service="reports"}', "agent", "direction", "kind")
    assert result == {labels: TURNS * tokens for labels, tokens in tokens_per_turn.items()}


def test_prometheus_has_the_exact_artifact_versions(turns, prometheus):
    assert query_sums(prometheus, 'artifact_version_sum{service="reports"}', "scope") == {"session": 0 + 1 + 2}
    buckets = query_sums(prometheus, 'artifact_version_bucket{service="reports"}', "le")
    assert [count for _, count in sorted(buckets.items(), key=lambda item: float(item[0]))][:4] == [1, 2, 3, 3]
    operations = query_sums(prometheus, 'artifact_operations_total{service="reports"}', "operation", "outcome")
    assert operations == {"save ok": TURNS}


def test_prometheus_has_the_exact_permissions_tools_and_invocations(turns, prometheus):
    decisions = query_sums(prometheus, 'permission_decisions_total{service="reports"}', "tool", "outcome", "decided_by")
    assert decisions == {"save_report allowed user": TURNS, "save_report denied rule": TURNS}
    assert query_sums(prometheus, 'tool_calls_total{service="reports"}', "tool", "outcome") == dict.fromkeys(
        ["researcher ok", "save_report ok", "save_report denied", "look_up_stock error", "archivist ok"], TURNS
    )
    assert query_sums(prometheus, 'invocations_total{service="reports"}', "agent", "origin") == dict.fromkeys(
        ["writer turn", "researcher agent_tool", "archivist task"], TURNS
    )


def test_prometheus_exemplar_resolves_to_jaeger_trace(turns, jaeger, prometheus):
    query = 'adktrace_invocation_duration_seconds_bucket{service="reports", origin="turn"}'
    exemplar = prometheus.query_api("query_exemplars", query=query)[0]["exemplars"][0]
    [turn_id] = {span["attributes"]["adktrace.turn.id"] for span in jaeger.fetch_spans(exemplar["labels"]["trace_id"])}
    assert turn_id in [turn.turn_id for turn in turns]
