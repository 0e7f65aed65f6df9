import asyncio
import random
from itertools import count

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse

from adktrace import LlmAgent, Runner, TaskSpec, ToolContext, TracingMonitor
from adktrace.testing import ScriptedModel, call, say
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess, run_command
from tests.support.spans import TurnSpans, build_request, encode_key_values

INGEST_HEADERS, READ_HEADERS = ({"authorization": f"Bearer {scope}-token-0123456789"} for scope in ("ingest", "read"))
FULL_TOKEN = "full-token-0123456789"


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    tokens = {f"ADKTRACE_{scope.upper()}_TOKEN": f"{scope}-token-0123456789" for scope in ("ingest", "read")}
    with SidecarProcess(tmp_path_factory.mktemp("findings"), token=FULL_TOKEN, env=tokens) as sidecar:
        yield sidecar


@pytest.fixture
def run_turn(sidecar, monkeypatch):
    monkeypatch.setenv("ADKTRACE_TOKEN", FULL_TOKEN)

    async def run_and_fetch(script, tools=(), after_turn=None, capture_content=False, **options):
        monitor = TracingMonitor(sidecar.endpoint, capture_content=capture_content)
        agent = LlmAgent("clerk", ScriptedModel([*script, say("Done")]), tools=tools)
        runner = Runner(agent, monitors=[monitor], **options)
        result = await runner.run("Go")
        if after_turn:
            await after_turn(runner, result)
        await runner.close(timeout=0)
        assert monitor.flush(60)
        assert runner.monitor_errors == 0
        return sidecar.get(f"/api/turns/{result.turn_id}")

    return run_and_fetch


def run_cli(sidecar, *arguments):
    return run_command(*arguments, "--url", sidecar.url, env={"ADKTRACE_TOKEN": FULL_TOKEN, "COLUMNS": "250"}).stdout


def search(query: str):
    return "nothing"


async def test_tool_loop_appears_everywhere_without_content(sidecar, run_turn):
    turn = await run_turn([call("search", {"query": "4711-secret"})] * 6, [search])
    first_call = next(span for span in turn["spans"] if span["step"] == "tool")
    message = "search was called 6 times with the same arguments and the same result."
    assert turn["findings"] == [{"kind": "tool_loop", "message": message, "span_id": first_call["span_id"]}]
    assert "4711-secret" not in str(turn)
    for path in ("/", f"/turns/{turn['turn_id']}"):
        assert f'?step={first_call["span_id"]}" title="{message}">tool loop</a>' in sidecar.http.get(path).text
    assert "tool_loop" in run_cli(sidecar, "turns")
    assert message in run_cli(sidecar, "show", turn["turn_id"])
    wait_until(lambda: sidecar.read_metric("adktrace_findings_total", kind="tool_loop") == 1)


async def test_paging_and_polling_are_not_loops(run_turn):
    poll_numbers = count(1)

    def get_status():
        return "done" if next(poll_numbers) == 9 else "pending"

    script = [call("search", {"query": f"page {page}"}) for page in range(7)] + [call("get_status")] * 9
    assert (await run_turn(script, [search, get_status]))["findings"] == []


@pytest.mark.parametrize(
    ("is_cancelled", "messages"), [(True, []), (False, ["The background task wait was interrupted."])]
)
async def test_interrupted_task_is_a_finding_unless_cancelled(run_turn, is_cancelled, messages):
    task_ids, started = [], asyncio.Event()

    async def start_task(ctx: ToolContext):
        task_ids.append(await ctx.spawn_task(TaskSpec("wait")))
        await started.wait()

    async def wait_forever(params, ctx):
        started.set()
        await asyncio.Event().wait()

    async def cancel_task(runner, result):
        if is_cancelled:
            await runner.tasks.cancel(task_ids[0])
            await runner.tasks.wait(task_ids[0])

    turn = await run_turn([call("start_task")], [start_task], cancel_task, task_kinds={"wait": wait_forever})
    assert [finding["message"] for finding in turn["findings"]] == messages


@pytest.mark.parametrize("capture_content", [False, True])
async def test_record_score_exports_the_comment_only_as_content(sidecar, run_turn, capture_content):
    async def record_scores(runner, result):
        await runner.record_score(result.turn_id, "thumbs", True)
        await runner.record_score(result.turn_id, "thumbs", 0, "<b>Wrong</b>", user_id="user")
        with pytest.raises(ValueError, match="value must be"):
            await runner.record_score(result.turn_id, "thumbs", float("nan"))

    turn = await run_turn([], after_turn=record_scores, capture_content=capture_content)
    assert turn["scores"] == [{"name": "thumbs", "value": 0, "comment": "<b>Wrong</b>" if capture_content else None}]
    assert ("&lt;b&gt;Wrong" in sidecar.http.get(f"/turns/{turn['turn_id']}").text) == capture_content
    assert "thumbs 0" in run_cli(sidecar, "show", turn["turn_id"])
    assert b"record_score" in sidecar.http.get("/export", params={"id": turn["turn_id"]}).content


def test_posted_score_needs_the_ingest_token_and_may_precede_its_turn(sidecar):
    turn = TurnSpans(random.Random(1)).add_typical_steps()
    path, body = f"/api/turns/{turn.turn_id}/scores", {"name": "正確さ 1", "value": 0.5, "comment": "Private"}
    assert sidecar.http.post(path, json=body, headers=READ_HEADERS).status_code == 403
    assert sidecar.http.post(path, json=body, headers=INGEST_HEADERS).status_code == 200
    sidecar.send(build_request(turn.spans))
    assert sidecar.get(f"/api/turns/{turn.turn_id}")["scores"] == [body | {"comment": None}]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "JSON object"),
        ('{"name": "a"}', 400, "JSON object"),
        ('{"name": "a<", "value": 1}', 400, "name must be"),
        ('{"name": "a", "value": "high"}', 400, "value must be"),
        ('{"name": "a", "value": 1, "comment": 2}', 400, "comment must be"),
        pytest.param(" " * 70_000, 413, "64 KiB", id="too large"),
    ],
)
def test_invalid_posted_score_names_the_cause(sidecar, body, status, cause):
    response = sidecar.http.post("/api/turns/1/scores", content=body)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)


def test_log_record_scores_its_trace_once(sidecar):
    turn = TurnSpans(random.Random(2)).add_typical_steps()
    attributes = encode_key_values({"gen_ai.evaluation.name": "relevance", "gen_ai.evaluation.score.value": 4})
    record = {"event_name": "gen_ai.evaluation.result", "time_unix_nano": turn.start_ns, "attributes": attributes}
    records = [record | {"trace_id": turn.trace_id}, record]
    request = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": records}]}]).SerializeToString()
    for _ in range(2):
        response = ExportLogsServiceResponse.FromString(sidecar.send(request, "/v1/logs").content)
        assert response.partial_success.rejected_log_records == 1
    sidecar.send(build_request(turn.spans))
    assert sidecar.get(f"/api/turns/{turn.turn_id}")["scores"] == [{"name": "relevance", "value": 4, "comment": None}]
    assert sidecar.read_metric("adktrace_scores_total", score="relevance") == 1
