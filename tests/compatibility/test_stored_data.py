"""Data that a release wrote stays readable and writable. data/generate.py describes the fixtures."""

import shutil

import asyncpg
import pytest

from adktrace import (
    DatabaseMemoryService,
    DatabaseSessionService,
    LlmAgent,
    ObjectStoreArtifactService,
    Part,
    Permissions,
    Runner,
    SessionKey,
    TracingMonitor,
)
from adktrace.testing import ScriptedModel, call, say
from tests.compatibility.released import (
    RETENTION_FLAGS,
    SESSION_KEY,
    assert_released_fields,
    create_runner,
    read_artifacts,
    read_database,
    read_json,
    read_metric_totals,
    request_write,
)
from tests.support.postgres import run_postgres
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess


@pytest.fixture
def sidecar(release_directory, tmp_path):
    shutil.copytree(release_directory / "store", tmp_path / "data")
    with SidecarProcess(tmp_path, *RETENTION_FLAGS) as sidecar:
        wait_until(lambda: sidecar.read_metric("adktrace_invocations_total", service="pending"), 40)
        yield sidecar


def assert_released_responses(sidecar, release_directory):
    for path, expected in read_json(release_directory / "api.json").items():
        assert_released_fields(sidecar.get(path), expected, path)
    assert_released_fields(read_metric_totals(sidecar), read_json(release_directory / "metrics.json"))


def test_store_returns_released_responses(sidecar, release_directory):
    assert_released_responses(sidecar, release_directory)


def test_migrated_turns_are_found_by_text_and_tool_outcome(sidecar):
    [turn] = sidecar.get("/api/turns", q="card has expired")["turns"]
    assert sidecar.get("/api/turns", tool="charge_card", tool_outcome="error")["turns"] == [turn]
    assert sidecar.get("/api/turns", tool="charge_card", tool_outcome="ok")["turns"] == []


def test_migrated_tool_calls_have_exact_times_and_locations(sidecar):
    [tool] = sidecar.get("/api/tools", tool="charge_card")["tools"]
    latest = tool["failures"][-1]
    assert latest["location"].endswith("in charge_card")
    assert sidecar.get("/api/tools", tool="charge_card", since=latest["last"]["time"])["tools"][0]["calls"] == 1


def test_store_deduplicates_resent_request(sidecar, release_directory):
    sidecar.send((release_directory / "request.pb").read_bytes())
    assert_released_responses(sidecar, release_directory)


def test_store_accepts_new_spans(sidecar):
    turn_count = len(sidecar.get("/api/turns")["turns"])
    invocation_count = sidecar.read_metric("adktrace_invocations_total")
    monitor = TracingMonitor(sidecar.endpoint, live=False)
    create_runner([say("Hello.")], monitors=[monitor]).run_sync("Hi")
    monitor.flush()
    assert len(sidecar.get("/api/turns")["turns"]) == turn_count + 1
    assert sidecar.read_metric("adktrace_invocations_total") == invocation_count + 1


@pytest.fixture(params=["sqlite", "postgresql"])
def backend(request):
    return request.param


@pytest.fixture
async def database_url(backend, release_directory, tmp_path):
    if backend == "sqlite":
        yield str(shutil.copy(release_directory / "sessions.db", tmp_path))
        return
    with run_postgres() as server:
        connection = await asyncpg.connect(server.build_url())
        await connection.execute((release_directory / "postgresql.sql").read_text(encoding="utf-8"))
        await connection.close()
        yield server.build_url()


@pytest.fixture
async def services(database_url):
    sessions, memory = DatabaseSessionService(database_url), DatabaseMemoryService(database_url)
    yield sessions, memory
    await sessions.close()
    await memory.close()


async def test_database_returns_released_records(services, backend, release_directory):
    assert_released_fields(await read_database(*services), read_json(release_directory / f"{backend}.json"))


async def test_session_continues(services):
    sessions, memory = services
    previous = await sessions.get(SESSION_KEY)
    runner = create_runner([say("Noted.")], session_service=sessions, memory_service=memory)
    await runner.run("I have another dog.", "ada", "monday")
    await runner.add_session_to_memory(user_id="ada", session_id="monday")

    session = await sessions.get(SESSION_KEY)
    assert list(session.events[: len(previous.events)]) == list(previous.events)
    assert session.events[-1].text == "Noted."
    assert session.state == previous.state
    assert runner.agent.model.requests[0].contents[0].text == previous.events[0].text
    assert len(await memory.search("shop", "ada", "dogs")) == 2


async def test_released_session_suspends_and_resumes(services):
    sessions, _ = services
    ids, previous = {"user_id": "ada", "session_id": "monday"}, await sessions.get(SESSION_KEY)
    model = ScriptedModel([call("request_write", {"path": "/srv/new"}), say("Saved.")])
    agent = LlmAgent("clerk", model, tools=[request_write])
    runner = Runner(agent, "shop", session_service=sessions, permissions=Permissions(suspend_for=3600))
    with pytest.raises(KeyError, match="has no journal"):
        await runner.resume(previous.events[0].turn_id, **ids)

    [request] = (await runner.run("Save it.", **ids)).pending_approvals
    await runner.approvals.answer(request.id, True, **ids)
    assert (await runner.resume(request.turn_id, **ids)).text == "Saved."
    assert model.requests[1].contents[:-2] == model.requests[0].contents
    assert model.requests[1].contents[-1].function_responses[0].response == {"allowed": True}
    assert (await sessions.journals.read_journal(SESSION_KEY, request.turn_id)).part_states[0] == previous.state


async def test_turn_numbers_continue_from_released_events(services):
    sessions, _ = services
    turn_count = len({event.turn_id for event in (await sessions.get(SESSION_KEY)).events})
    runner = create_runner([say("One."), say("Two.")], session_service=sessions)
    results = [await runner.run("Hi", "ada", "monday") for _ in range(2)]
    assert [result.events[-1].turn_number for result in results] == [turn_count + 1, turn_count + 2]


async def test_grants_keep_their_scopes(services):
    sessions, _ = services
    script = [call("request_write", {"path": f"/srv/shop/{scope}"}) for scope in ("session", "user", "global")]
    for user_id, session_id, expected in [
        ("ada", "monday", [True, True, True]),
        ("ada", "friday", [False, True, True]),
        ("bob", "monday", [False, False, True]),
    ]:
        await create_runner([*script, say("Done.")], session_service=sessions).run("Write", user_id, session_id)
        events = (await sessions.get(SessionKey("shop", user_id, session_id))).events
        responses = [response for event in events if event.content for response in event.content.function_responses]
        assert [response.response["allowed"] for response in responses[-3:]] == expected


async def test_artifacts_load_and_accept_next_version(release_directory, tmp_path):
    shutil.copytree(release_directory / "artifacts", tmp_path / "artifacts")
    artifacts = ObjectStoreArtifactService(str(tmp_path / "artifacts"))
    expected = read_json(release_directory / "artifacts.json")
    assert_released_fields(await read_artifacts(artifacts), expected)
    for record in expected:
        key, name = SessionKey(*record["key"]), record["name"]
        version_count = len(await artifacts.versions(key, name))
        assert await artifacts.save(key, name, Part(text="Next")) == version_count
        assert (await artifacts.load(key, name)).part.text == "Next"
