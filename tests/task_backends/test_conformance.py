"""What every task backend must do."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from adktrace import Approval, Monitor, Part, RunConfig, TracingMonitor
from tests.durable_turns.helpers import IDS, approve_and_resume
from tests.support.programs import wait_until_async
from tests.task_backends.application import spawn_task, wait_for_status


@pytest.fixture(params=["in_process", "temporal"])
def deployment(request, create_deployment):
    return create_deployment(request.getfixturevalue("temporal").address if request.param == "temporal" else None)


def start_runner(deployment, **options):
    deployment.start_worker(**options)
    return deployment.create_runner(**options)


async def test_handler_has_the_parents_state_and_artifacts_and_is_reported(deployment):
    runner = start_runner(deployment)
    await runner.save_artifact("input.txt", Part("rows"), **IDS)
    state = {"cart": [1], "user:tier": "gold", "temp:token": "t"}
    task = await spawn_task(runner, run_options={"state": state}, artifact=True, text="report")
    record = await runner.tasks.wait(task.id, 60)
    expected_state = {"cart": [1], "user:tier": "gold"}
    assert record.result == {"text": "report", "state": expected_state, "files_key": "u/s"}
    assert (await runner.load_artifact("output.txt", **IDS)).text == "ROWS"
    await runner.run("chat", **IDS)
    assert [event.reported_tasks for event in (await runner.load_session()).events if event.reported_tasks] == [
        (task.id,)
    ]


async def test_failed_handler_is_not_retried(deployment):
    runner = start_runner(deployment)
    deployment.application.record_effect("unblock")
    task = await spawn_task(runner, "idempotent_job", block=True, fail=True, text="no rows")
    record = await runner.tasks.wait(task.id, 60)
    assert (record.status, record.error) == ("failed", "ValueError: no rows")
    assert deployment.application.effects.count("block") == 1


async def test_running_task_reports_progress_and_is_cancelled(deployment):
    runner = start_runner(deployment)
    task = await spawn_task(runner, "idempotent_job", block=True)
    await deployment.application.wait_for_effect("block")
    record = await runner.tasks.get(task.id)
    assert (record.status, record.progress, record.progress_message) == ("running", 0.5, "halfway")
    assert await runner.tasks.cancel(task.id)
    assert (await runner.tasks.wait(task.id, 60)).status == "cancelled"


async def test_delete_user_stops_running_and_pending_tasks(deployment):
    runner = start_runner(deployment, max_concurrent_tasks=1)
    running_task = await spawn_task(runner, "agent")
    await deployment.application.wait_for_effect("block")
    pending_task = await spawn_task(runner, block=True, run_options={"session_id": "other"})
    assert pending_task.status == "pending"
    await runner.delete_user("u")
    await deployment.stop_workers()
    assert (await runner.tasks.list(), await runner.session_service.list("app", "u")) == ([], [])
    assert await runner.session_service.get(running_task.session) is None
    assert "refund" not in deployment.application.effects


@pytest.mark.parametrize("kind", ["agent", "job"])
async def test_task_suspends_and_resumes_once(deployment, kind):
    runner = start_runner(deployment, ask=["refund"], plan=[("look_up", {}), ("refund", {})])
    task = await spawn_task(runner, kind, run_options={"labels": {"team": "eu"}}, ask=True)
    await wait_for_status(runner, task, "suspended")
    [request] = await runner.approvals.list_pending(labels={"team": "eu"})
    assert (request.task_id, request.session_id) == (task.id, "s")
    await approve_and_resume(runner)
    await runner.resume(task.turn_id, **IDS)
    assert (await runner.tasks.wait(task.id, 60)).status == "completed"
    assert deployment.application.effects == (["look_up", "refund"] if kind == "agent" else ["refund"])
    assert await runner.approvals.list_resumable() == []


async def test_prompt_appears_in_the_parent_session(deployment):
    runner = start_runner(deployment, ask=["refund"], has_prompter=True)
    task = await spawn_task(runner, ask=True)
    [request] = await wait_until_async(runner.approvals.list_pending)
    assert await runner.approvals.answer(request.id, Approval(True), **IDS)
    assert (await runner.tasks.wait(task.id, 60)).status == "completed"
    assert deployment.application.effects == ["refund"]


async def test_spawn_that_is_repeated_after_a_resume_runs_one_task(deployment):
    runner = start_runner(deployment, ask=["start"])
    deployment.application.record_effect("unblock")
    task = await spawn_task(runner, "idempotent_job", block=True, ask_after_spawn=True)
    await runner.tasks.wait(task.id, 60)
    assert (await approve_and_resume(runner)).status == "completed"
    assert [record.status for record in await runner.tasks.list()] == ["completed"]
    assert deployment.application.effects.count("block") == 1


async def test_task_has_the_turns_model_call_limit(deployment):
    runner = start_runner(deployment, plan=[("look_up", {})] * 5)
    task = await spawn_task(runner, "agent", run_options={"config": RunConfig(max_model_calls=5)})
    assert (await runner.tasks.wait(task.id, 60)).error.startswith("ModelCallLimitError")
    assert deployment.application.effects.count("look_up") <= 4


async def test_task_has_the_turns_labels_and_a_trace_linked_to_its_tool(deployment):
    class LabelMonitor(Monitor):
        def on_end(self, ctx, step):
            if step.kind == "task":
                task_labels.append(dict(ctx.labels))

    task_labels, exporter, provider = [], InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
        runner = start_runner(deployment, monitors=[TracingMonitor(tracer_provider=provider), LabelMonitor()])
        task = await spawn_task(runner, run_options={"labels": {"team": "eu"}})
        await runner.tasks.wait(task.id, 60)
    spans = exporter.get_finished_spans()
    [task_span], [tool_span] = [s for s in spans if s.links], [s for s in spans if s.name.endswith("start_task")]
    [link] = task_span.links
    assert (link.context.trace_id, link.context.span_id) == (tool_span.context.trace_id, tool_span.context.span_id)
    assert (task_span.parent, task_labels) == (None, [{"team": "eu"}])
    assert task_span.context.trace_id != tool_span.context.trace_id
