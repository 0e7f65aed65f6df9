"""Runners in several processes, some of which are killed."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from adktrace import Approval, ObjectStoreArtifactService, ToolAccess
from adktrace.testing import ScriptedModel, call, say
from tests.services.application import SESSION_IDS, build_artifact_text, create_runner
from tests.services.helpers import KEY
from tests.support.programs import wait_until, wait_until_async

SESSION_IDENTIFIERS = {"user_id": "ada", "session_id": "monday"}


def read_record(process):
    return json.loads(process.stdout.readline())


async def test_turn_succeeds_after_crash_in_tool_call(url, spawn_process, create_service):
    process = spawn_process("call_tool_once", url, "hang_forever")
    assert read_record(process) == ["hanging"]
    process.kill()
    model = ScriptedModel([say("Back in ore.")])
    runner = create_runner(create_service(url), model)
    assert (await runner.run("Again", **SESSION_IDENTIFIERS)).text == "Back in ore."
    first, call_content, response_content, second = model.requests[0].contents
    assert (first.text, second.text) == ("Go", "Again")
    response = response_content.parts[0].function_response
    assert response.id == call_content.parts[0].function_call.id
    assert "interrupted" in response.response["error"]
    assert (await runner.get_session(**SESSION_IDENTIFIERS)).state == {"topic": "ore"}


async def test_killed_task_is_reported_as_interrupted_and_not_rerun(url, spawn_process, create_service):
    process, handler_calls, model = (
        spawn_process("call_tool_once", url, "launch_task"),
        [],
        ScriptedModel([say("Noted.")]),
    )
    _, task_id = read_record(process)
    runner = create_runner(
        create_service(url), model, task_kinds={"long": lambda params, ctx: handler_calls.append(params)}
    )
    assert (await runner.tasks.get(task_id)).status == "running"
    process.kill()
    task = await runner.tasks.wait(task_id)
    assert (task.status, task.progress, task.progress_message) == ("interrupted", 0.5, "half")
    await runner.run("And?", **SESSION_IDENTIFIERS)
    await runner.close()
    assert any("(A long task) ended as interrupted" in content.text for content in model.requests[0].contents)
    assert (handler_calls, await runner.tasks.list()) == ([], [task])


async def test_other_process_cancels_task(url, spawn_process, create_service):
    process, runner = (
        spawn_process("call_tool_once", url, "launch_task"),
        create_runner(create_service(url), ScriptedModel([])),
    )
    _, task_id = read_record(process)
    assert await runner.tasks.cancel(task_id)
    assert read_record(process) == ["ended", "cancelled"]
    assert (await runner.tasks.get(task_id)).status == "cancelled"
    assert await runner.session_service.list("app", "ada") == ["monday"]


async def test_other_process_answers_prompt_and_grant_persists(url, spawn_process, create_service):
    process = spawn_process("call_tool_once", url, "deploy_release")
    runner = create_runner(create_service(url), ScriptedModel([call("deploy_release"), say("Done.")]))
    (pending,) = await wait_until_async(lambda: runner.approvals.pending(**SESSION_IDENTIFIERS))
    assert pending.access == ToolAccess("deploy_release")
    assert not await runner.approvals.answer(pending.id, True, user_id="bob", session_id="monday")
    assert await runner.approvals.answer(pending.id, Approval(True, "user"), **SESSION_IDENTIFIERS)
    assert read_record(process) == ["answered", {"result": "deployed"}]
    assert process.wait(120) == 0
    async with asyncio.timeout(120):
        result = await runner.run("Again", "ada", "tuesday")
    assert result.events[1].content.parts[0].function_response.response == {"result": "deployed"}


def run_and_kill_workers(start_worker):
    """Run eight workers, kill four of them, and return the records of all acknowledged writes."""
    names = [*"abcdefg", "stuck"]
    workers, records = {name: start_worker(name) for name in names}, {name: [] for name in names}

    def wait_for_condition(condition):
        def list_failed_workers():
            return [name for name, worker in workers.items() if worker.poll() not in (None, -9)]

        wait_until(lambda: condition() or list_failed_workers(), 300, 0.005)
        assert not list_failed_workers()

    def wait_for_records(record_type, number, worker_names):
        def count_records():
            return sum(line[0] == record_type for name in worker_names for line in records[name][:])

        target_count = count_records() + number
        wait_for_condition(lambda: count_records() >= target_count)

    def resume_worker(name):
        workers[name].stdin.write("go\n")
        workers[name].stdin.flush()

    assert [read_record(worker) for worker in workers.values()] == [["ready"]] * 8
    with ThreadPoolExecutor(8) as threads:
        try:
            for name in names:
                threads.submit(records[name].extend, map(json.loads, workers[name].stdout))
            for name in "abcdefg":
                resume_worker(name)
            for name, record_type in [("a", "saved"), ("b", "event"), ("c", "turn")]:
                wait_for_records("turn", 6, "defg")
                wait_for_records(record_type, random.Random(name).randint(1, 3), name)
                workers[name].kill()
            resume_worker("stuck")
            wait_for_condition(lambda: ["hanging"] in records["stuck"])
            workers["stuck"].kill()
            wait_for_records("turn", 12, "defg")
            for name in "defg":
                workers[name].stdin.close()
            assert [worker.wait(300) for worker in workers.values()] == [-9, -9, -9, 0, 0, 0, 0, -9]
        finally:
            for worker in workers.values():
                worker.kill()
    return [line for lines in records.values() for line in lines]


@pytest.mark.parametrize(("url", "store_location"), [("postgres", "s3"), ("sqlite", "directory")], indirect=True)
async def test_acknowledged_writes_survive_killed_workers(url, store_location, spawn_process, create_service):
    records = run_and_kill_workers(
        lambda name: spawn_process("run_turns", url, store_location.location, json.dumps(store_location.options), name)
    )
    sessions, artifacts = (
        create_service(url),
        ObjectStoreArtifactService(store_location.location, **store_location.options),
    )

    def select_records(record_type, session_id):
        return [line[2:] for line in records if line[:2] == [record_type, session_id]]

    counted_labels, incomplete_turn_count = set(), 0
    for session_id in SESSION_IDS:
        key = KEY._replace(session_id=session_id)
        session = await sessions.get(key)
        ids = [event.id for event in session.events]
        assert len(ids) == len(set(ids))
        assert {event_id for (event_id,) in select_records("event", session_id)} <= set(ids)

        turns = [list(events) for _, events in groupby(session.events, lambda event: event.turn_id)]
        assert len(turns) == len({event.turn_id for event in session.events}), "turns interleave"
        complete_turn_labels = {turn[0].text for turn in turns if len(turn) == 4}
        assert {label for (label,) in select_records("turn", session_id)} <= complete_turn_labels
        incomplete_turn_count += len(turns) - len(complete_turn_labels)

        turns_with_result = [turn for turn in turns if len(turn) > 2]
        results = [turn[2].content.parts[0].function_response.response for turn in turns_with_result]
        assert results == [{"count": number + 1} for number in range(session.state["count"])]
        counted_labels |= {turn[0].text for turn in turns_with_result}

        for name, version, label in select_records("saved", session_id):
            assert (await artifacts.load(key, name, version)).part.text == build_artifact_text(label)
        for name in ("log", "user:log") if session_id == KEY.session_id else ("log",):
            texts = [(await artifacts.load(key, name, n)).part.text for n in await artifacts.versions(key, name)]
            assert len(set(texts)) == len(texts)
            assert all(text == build_artifact_text(text.partition(";")[0]) for text in texts), "a version is incomplete"

    assert 1 <= incomplete_turn_count <= 4
    assert len(counted_labels) >= 30
    assert set(session.state) == {"count"} | {scope + label for scope in ("user:", "app:") for label in counted_labels}
