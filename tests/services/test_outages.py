"""Behaviour during PostgreSQL restarts and connection failures."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import pytest

from adktrace import Approval, LlmAgent, Runner, ToolContext
from adktrace.core.snapshot import ABSENT
from adktrace.services.sessions.sql_schema import SESSION_SCHEMA
from adktrace.services.sql import database
from adktrace.services.state_merge import StateBase
from adktrace.testing import ScriptedModel, call, say
from tests.services.helpers import KEY, append_events, build_event, build_request, build_task
from tests.support.postgres import run_query
from tests.support.programs import find_free_port, wait_until_async


@asynccontextmanager
async def stop_server(postgres):
    await asyncio.to_thread(postgres.stop)
    try:
        yield
    finally:
        await asyncio.to_thread(postgres.start)


async def test_running_turns_survive_server_restart(postgres, create_service, monkeypatch):
    monkeypatch.setattr(database, "OUTAGE_TIMEOUT_SECONDS", 300)
    url, restarted, turn_counts = postgres.create_database(), asyncio.Event(), dict.fromkeys("abcd", 0)

    async def increment_state(ctx: ToolContext) -> dict:
        """Increment the counter."""
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        return {}

    async def run_turns(session_id):
        agent = LlmAgent(
            name="a", model=ScriptedModel([call("increment_state"), say("Done.")], repeat=True), tools=[increment_state]
        )
        runner = Runner(agent, "app", session_service=create_service(url))
        while not restarted.is_set():
            await runner.run("Count", "ada", session_id)
            turn_counts[session_id] += 1

    async def have_all_sessions_run():
        return workers.done() or all(turn_counts.values())

    workers = asyncio.gather(*map(run_turns, turn_counts))
    await wait_until_async(have_all_sessions_run)
    async with stop_server(postgres):
        pass
    restarted.set()
    await workers
    sessions = create_service(url)
    for session_id, turn_count in turn_counts.items():
        result = await sessions.get(KEY._replace(session_id=session_id))
        assert (result.state, len(result.events)) == ({"count": turn_count}, 4 * turn_count)


async def test_restart_does_not_mark_live_processes_dead(postgres, create_service):
    url = postgres.create_database()
    sessions, other = create_service(url), create_service(url)
    await sessions.tasks.save_task(build_task())
    async with sessions.open(KEY) as session:
        waiting_turn = asyncio.create_task(append_events(other, build_event("second")))
        assert (await other.tasks.get_task("t1")).status == "running"
        async with stop_server(postgres):
            get_task_call = asyncio.create_task(other.tasks.get_task("t1"))
        assert (await get_task_call).status == "running"
        await session.append(build_event("first"))
    await waiting_turn
    assert [item.text for item in (await other.get(KEY)).events] == ["first", "second"]


async def test_long_outage_fails_write_and_service_recovers(postgres, create_service, monkeypatch):
    url = postgres.create_database()
    sessions, other = create_service(url), create_service(url)
    await sessions.tasks.save_task(build_task())
    prompt_task = asyncio.create_task(sessions.prompts.ask(build_request()))
    await wait_until_async(lambda: other.prompts.list_pending_requests(KEY))
    turn = sessions.open(KEY)
    session = await turn.__aenter__()
    await session.append(build_event("before"))
    async with stop_server(postgres):
        with monkeypatch.context() as patch:
            patch.setattr(database, "OUTAGE_TIMEOUT_SECONDS", 0.1)
            with pytest.raises(ConnectionError, match="is unreachable"):
                await session.append(build_event("rejected"))
        await turn.__aexit__(None, None, None)
        await sessions.tasks.save_task(replace(build_task(), status="completed"))

    async def is_task_completed():
        return (await other.tasks.get_task("t1")).status == "completed"

    await wait_until_async(is_task_completed)
    await wait_until_async(lambda: other.prompts.answer_request(KEY, "r1", Approval(True)))
    assert await prompt_task == Approval(True)
    await append_events(other, build_event("other"))
    await append_events(sessions, build_event("after"))
    assert [item.text for item in (await other.get(KEY)).events] == ["before", "other", "after"]


@pytest.mark.parametrize(
    ("delta", "final_response"), [(None, b"INSERT 0 1"), ({"a": 1}, b"COMMIT"), ({"user:a": [1]}, b"COMMIT")]
)
async def test_commit_with_lost_response_is_not_repeated(postgres, create_service, delta, final_response):
    responses_to_drop, port = [], find_free_port()

    async def copy_stream(reader, writer, drop_patterns):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                if drop_patterns and drop_patterns[0] in data:
                    drop_patterns.clear()
                    break
                writer.write(data)
        writer.close()

    async def proxy_connection(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", postgres.port)
        await asyncio.gather(
            copy_stream(client_reader, writer, []), copy_stream(reader, client_writer, responses_to_drop)
        )

    async with await asyncio.start_server(proxy_connection, "127.0.0.1", port):
        sessions = create_service(postgres.create_database().replace(f":{postgres.port}/", f":{port}/"))
        async with sessions.open(KEY) as session:
            responses_to_drop.append(final_response)
            bases = {key: StateBase(ABSENT) for key in delta or () if key.startswith("user:")}
            await session.merge_and_append(build_event("once", state_delta=delta), bases)
            assert not responses_to_drop
            await session.append(build_event("next"))
        result = await sessions.get(KEY)
        await sessions.close()
    assert ([item.text for item in result.events], result.state) == (["once", "next"], delta or {})


@asynccontextmanager
async def run_proxy(postgres, url, transform_response, forwards_close=True):
    """Yield `url` with the port of a proxy that applies `transform_response` to the server's bytes."""

    async def copy_stream(reader, writer, transform_response, close):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(transform_response(data))
        if close:
            writer.close()

    async def proxy_connection(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", postgres.port)
        await asyncio.gather(
            copy_stream(client_reader, writer, bytes, True),
            copy_stream(reader, client_writer, transform_response, forwards_close),
        )
        client_writer.close()

    port = find_free_port()
    async with await asyncio.start_server(proxy_connection, "127.0.0.1", port):
        yield url.replace(f":{postgres.port}/", f":{port}/")


async def test_connection_terminated_by_server_is_replaced(postgres, create_service):
    url, shutdown_received = postgres.create_database(), asyncio.Event()

    def detect_shutdown(data):
        if b"57P01" in data:
            shutdown_received.set()
        return data

    async with run_proxy(postgres, url, detect_shutdown, forwards_close=False) as proxy_url:
        sessions = create_service(proxy_url)
        await append_events(sessions, build_event("before"))
        idle = "datname = current_database() AND state = 'idle'"
        run_query(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {idle}")
        await shutdown_received.wait()
        await append_events(sessions, build_event("after"))
        assert [item.text for item in (await sessions.get(KEY)).events] == ["before", "after"]
        await sessions.close()


@pytest.mark.parametrize("has_pooler", [False, True])
async def test_statements_are_prepared_unless_pooler_is_detected(postgres, create_service, has_pooler):
    def replace_backend_pid(data):
        """Replace the pid in the BackendKeyData message, as a pooler does."""
        before, key_message, after = data.partition(b"K\0\0\0\x0c")
        return before + key_message + b"\xff" * 4 + after[4:] if has_pooler and key_message else data

    async with run_proxy(postgres, postgres.create_database(), replace_backend_pid) as proxy_url:
        sessions = create_service(proxy_url)
        await append_events(sessions, build_event("hello", state_delta={"a": 1}))
        probe = create_service(proxy_url, partial(database.Database, schema=SESSION_SCHEMA))
        prepared_count = await probe.run_operation(
            lambda sql: sql.fetch_value("SELECT count(*) FROM pg_prepared_statements")
        )
        await probe.close()
        assert ((await sessions.get(KEY)).state, prepared_count == 0) == ({"a": 1}, has_pooler)
        await sessions.close()


async def test_unresponsive_connection_is_replaced(postgres, create_service, monkeypatch):
    monkeypatch.setattr("adktrace.services.sql.postgres.STATEMENT_TIMEOUT_SECONDS", 2)
    is_dropping = False

    def drop_responses(data):
        """Drop data, like a firewall that lost the connection's state, until a new connection authenticates."""
        nonlocal is_dropping
        is_dropping = is_dropping and not data.startswith(b"R")
        return b"" if is_dropping else data

    async with run_proxy(postgres, postgres.create_database(), drop_responses) as proxy_url:
        sessions = create_service(f"{proxy_url}?sslmode=disable")
        await sessions.list("app", "ada")
        monkeypatch.setattr(database, "OUTAGE_TIMEOUT_SECONDS", 1)
        is_dropping = True
        assert await sessions.list("app", "ada") == []
        await sessions.close()
