"""Workers that die or shut down, outages of Temporal, and what Temporal stores."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from temporalio.client import Client

from adktrace import Approval, DatabaseSessionService, LlmAgent, Runner, TemporalTaskBackend, TracingMonitor
from adktrace.runtime.tasks import temporal_scheduler
from adktrace.runtime.tasks import worker as worker_module
from adktrace.services.task_queue import TaskLaunch
from adktrace.services.types import SessionKey, TaskRecord
from tests.durable_turns.helpers import IDS, PlanModel, approve_and_resume
from tests.support.programs import find_free_port, run_process, wait_until_async
from tests.support.sidecar import SidecarProcess
from tests.support.temporal import TemporalServer
from tests.task_backends.application import spawn_task, wait_for_status

ROOT = Path(__file__).parents[2]
WORKER_COMMAND = [sys.executable, "-m", "adktrace", "worker"]
RUNNER_REFERENCE = "tests.task_backends.application:runner"


@pytest.fixture
def deployment(create_deployment, temporal):
    return create_deployment(temporal.address)


def build_environment(deployment, directory):
    settings = [str(directory), str(deployment.url), deployment.address, deployment.task_queue]
    return os.environ | {"TEST_DEPLOYMENT": json.dumps(settings)}


@pytest.fixture
def start_worker_process(tmp_path):
    with ExitStack() as processes:

        def start_process(deployment, *flags):
            command, environment = [*WORKER_COMMAND, RUNNER_REFERENCE, *flags], build_environment(deployment, tmp_path)
            return processes.enter_context(run_process(command, tmp_path / "worker.log", env=environment, cwd=ROOT))

        yield start_process


async def spawn_blocked_tasks(deployment, runner, kinds):
    tasks = [
        await spawn_task(runner, kind, run_options={"session_id": f"s{index}"}, block=True)
        for index, kind in enumerate(kinds)
    ]
    await deployment.application.wait_for_effect("block", len(kinds))
    return tasks


async def assert_tasks_continue_on_another_worker(deployment, runner, tasks):
    """Assert the outcome of the blocked `tasks`, whose kinds are "agent", "idempotent_job" and "job"."""
    application, block_count = deployment.application, deployment.application.effects.count("block")
    assert [(await runner.tasks.get(task.id)).status for task in tasks[:2]] == ["pending", "pending"]
    application.record_effect("unblock")
    deployment.start_worker()
    records = [await runner.tasks.wait(task.id, 90) for task in tasks]
    assert [record.status for record in records] == ["completed", "completed", "interrupted"]
    assert "not idempotent" in records[2].error
    assert [application.effects.count(name) for name in ("look_up", "refund", "block")] == [1, 1, block_count + 1]


async def test_tasks_of_a_killed_worker_continue_unless_they_are_not_idempotent(
    create_deployment, temporal, url, start_worker_process
):
    deployment = create_deployment(temporal.address, url)
    process, runner = start_worker_process(deployment), deployment.create_runner()
    *tasks, cancelled_task = await spawn_blocked_tasks(deployment, runner, ["agent", "idempotent_job", "job", "job"])
    process.kill()
    await wait_for_status(runner, cancelled_task, "pending")
    assert await runner.tasks.cancel(cancelled_task.id)
    assert (await runner.tasks.get(cancelled_task.id)).status == "cancelled"
    await assert_tasks_continue_on_another_worker(deployment, runner, tasks)


async def test_sigterm_hands_tasks_over(deployment, start_worker_process):
    process, runner = start_worker_process(deployment, "--shutdown-timeout", "0"), deployment.create_runner()
    tasks = await spawn_blocked_tasks(deployment, runner, ["agent", "idempotent_job", "job"])
    process.terminate()
    assert await asyncio.to_thread(process.wait, 60) == 0
    assert (await runner.tasks.get(tasks[2].id)).status == "interrupted"
    await assert_tasks_continue_on_another_worker(deployment, runner, tasks)


async def test_task_may_end_within_the_shutdown_timeout(deployment):
    runner = deployment.start_worker(shutdown_timeout=60)
    [task] = await spawn_blocked_tasks(deployment, runner, ["job"])
    shutdown = asyncio.create_task(deployment.stop_workers())
    await asyncio.sleep(0.3)
    deployment.application.record_effect("unblock")
    await shutdown
    assert (await runner.tasks.get(task.id)).status == "completed"


async def test_task_fails_if_the_next_workers_code_does_not_match_its_journal(deployment):
    runner = deployment.start_worker()
    [task] = await spawn_blocked_tasks(deployment, runner, ["agent"])
    await deployment.stop_workers()

    async def renamed_tool(): ...

    deployment.application.block = renamed_tool
    deployment.start_worker()
    record = await runner.tasks.wait(task.id, 60)
    assert (record.status, "tool block" in record.error) == ("failed", True)


async def test_task_that_kills_its_workers_is_abandoned(deployment, start_worker_process, monkeypatch):
    monkeypatch.setattr(worker_module, "MAX_CRASH_COUNT", 1)
    runner = deployment.create_runner()
    task = await spawn_task(runner, "agent")
    process = start_worker_process(deployment)
    await deployment.application.wait_for_effect("block")
    process.kill()
    deployment.start_worker()
    record = await runner.tasks.wait(task.id, 60)
    assert (record.status, record.error) == ("interrupted", "1 workers stopped while they ran the task.")


async def test_task_waits_for_a_worker_that_has_its_kind(deployment, caplog):
    runner = deployment.create_runner(task_kinds={"new": lambda params, ctx: "done"})
    task = await spawn_task(runner, "new")
    deployment.start_worker()
    await wait_until_async(lambda: "Unknown task kind 'new'" in caplog.text)
    await deployment.stop_workers()
    deployment.start_worker(task_kinds={"new": lambda params, ctx: "done"})
    assert (await runner.tasks.wait(task.id, 60)).result == "done"


async def test_sidecar_shows_a_workers_task_under_the_tool_that_launched_it(deployment, tmp_path):
    with SidecarProcess(tmp_path / "sidecar") as sidecar:
        monitors = [TracingMonitor(sidecar.endpoint), TracingMonitor(sidecar.endpoint)]
        runner = deployment.create_runner(monitors=monitors[:1])
        task = await spawn_task(runner)
        deployment.start_worker(monitors=monitors[1:])
        await runner.tasks.wait(task.id, 60)
        assert all(monitor.flush(60) for monitor in monitors)
        steps = {step["step"]: step for step in sidecar.get(f"/api/turns/{task.turn_id}")["spans"]}
    assert steps["task"]["launched_by"] == steps["tool"]["span_id"]


async def test_delete_user_needs_no_worker(deployment):
    runner = deployment.create_runner()
    await spawn_task(runner)
    await runner.delete_user("u")
    assert await runner.tasks.list() == []


async def test_temporal_stores_only_ids_and_one_workflow_per_spawn(deployment):
    runner, client = deployment.start_worker(ask=["start"]), await Client.connect(deployment.address)
    options = {"user_id": "canary", "state": {"note": "canary"}, "labels": {"team": "canary"}}
    tasks = [
        await spawn_task(runner, "idempotent_job", options | {"session_id": f"canary{index}"}, text="canary", **params)
        for index, params in enumerate([{"ask_after_spawn": True}, {"fail": True}, {"block": True}])
    ]
    [request] = await runner.approvals.list_pending()
    await runner.approvals.answer(request.id, Approval(True), user_id="canary", session_id="canary0")
    assert (await runner.resume(request.turn_id, user_id="canary", session_id="canary0")).status == "completed"
    handles = [client.get_workflow_handle(f"adktrace-task-{task.id}") for task in tasks]
    await deployment.application.wait_for_effect("block")
    await deployment.stop_workers()
    deployment.start_worker()

    async def describe_retried_activity():
        description = (await handles[2].describe()).raw_description
        is_retried = any(
            item.HasField("last_failure") and item.HasField("last_heartbeat_time")
            for item in description.pending_activities
        )
        return is_retried and description.SerializeToString()

    stored = await wait_until_async(describe_retried_activity, interval=0.1)
    deployment.application.record_effect("unblock")
    for handle in handles:
        await handle.result()
        stored += b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)
    assert [(await runner.tasks.get(task.id)).status for task in tasks] == ["completed", "failed", "completed"]
    assert all(task.id.encode() in stored for task in tasks)
    assert b"canary" not in stored
    assert (await client.count_workflows(f"TaskQueue = '{deployment.task_queue}'")).count == 3


async def test_outage_that_loses_every_workflow_loses_no_task(create_deployment, tmp_path, monkeypatch):
    with TemporalServer(tmp_path) as server:
        deployment = create_deployment(server.address)
        deployment.start_worker(ask=["refund"])
        runner = deployment.create_runner()
        [running_task] = await spawn_blocked_tasks(deployment, runner, ["job"])
        suspended_task = await spawn_task(runner, ask=True)
        await wait_for_status(runner, suspended_task, "suspended")
        await asyncio.to_thread(server.stop)
        with monkeypatch.context() as patch:
            patch.setattr(temporal_scheduler, "REQUEST_TIMEOUT_SECONDS", 0.5)
            queued_task = await spawn_task(runner, run_options={"session_id": "queued"})
            with pytest.raises(ConnectionError, match="Call resume again"):
                await approve_and_resume(runner)
        [message] = deployment.application.spawn_errors
        assert message.startswith(f"Temporal at {server.address} is unavailable")
        assert f"The task {queued_task.id} is stored" in message
        deployment.application.record_effect("unblock")
        assert (await runner.tasks.wait(running_task.id, 60)).status == "completed"
        monkeypatch.setattr(temporal_scheduler, "RECONCILE_INTERVAL_SECONDS", 0.2)
        await asyncio.to_thread(server.start)
        await deployment.create_runner().resume(suspended_task.turn_id, **IDS)
        for task in (queued_task, suspended_task):
            assert (await runner.tasks.wait(task.id, 120)).status == "completed"
        await deployment.stop_workers()


async def test_in_memory_artifacts_fail_the_task_instead_of_being_lost(deployment):
    runner = deployment.start_worker(artifact_service=None)
    task = await spawn_task(runner, artifact=True)
    assert "in-memory artifact service" in (await runner.tasks.wait(task.id, 60)).error


async def test_task_has_one_owner_and_a_replaced_owner_cannot_write(url, create_service):
    first, second = create_service(url), create_service(url)
    record = TaskRecord("id", "job", "", {}, SessionKey("app", "u", "s"), "turn", 1.0)
    await first.task_queue.enqueue_task(record, TaskLaunch())
    assert await first.task_queue.claim_task("id")
    assert [await service.task_queue.claim_task("id") for service in (first, second)] == [None, None]
    await first.close()
    assert (await wait_until_async(lambda: second.task_queue.claim_task("id"))).crash_count == 1
    await first.task_queue.update_task(replace(record, progress=1.0))
    await first.task_queue.release_task(replace(record, status="failed"))
    assert await second.tasks.get_task("id") == record


@pytest.mark.parametrize("address", ["", None, "localhost", "http://localhost:7233", "localhost:port"])
def test_invalid_address_is_refused(address):
    with pytest.raises(ValueError, match="address must be a host and port"):
        TemporalTaskBackend(address)


@pytest.mark.parametrize("database_url", [None, ":memory:"])
def test_in_memory_sessions_are_refused(database_url):
    sessions = database_url and DatabaseSessionService(database_url)
    with pytest.raises(ValueError, match="session_service=DatabaseSessionService"):
        Runner(LlmAgent("a", PlanModel()), session_service=sessions, task_backend=TemporalTaskBackend("127.0.0.1:1"))


@pytest.mark.parametrize(
    ("reference", "has_backend", "expected_message"),
    [
        ("runner", True, "must be given as MODULE:RUNNER"),
        ("missing.module:runner", True, "There is no module 'missing.module'"),
        ("json:runner", True, "has no attribute 'runner'"),
        (RUNNER_REFERENCE, False, "A worker requires Runner(task_backend="),
        (RUNNER_REFERENCE, True, "Temporal at 127.0.0.1:"),
    ],
)
def test_worker_command_reports_the_cause(create_deployment, tmp_path, reference, has_backend, expected_message):
    deployment = create_deployment(f"127.0.0.1:{find_free_port()}" if has_backend else None)
    environment = build_environment(deployment, tmp_path)
    result = subprocess.run([*WORKER_COMMAND, reference], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert expected_message in result.stderr
