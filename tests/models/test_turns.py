"""The adapter under a real Runner: tool loops, retries, timeouts and fallback."""

import asyncio
import json
import time

import pytest
from pydantic import BaseModel

from adktrace import DatabaseSessionService, GenerationConfig, LlmAgent, ModelError, RetryPolicy, Runner
from adktrace.testing import RecordingMonitor
from tests.models.helpers import LIMA, OSLO, SIGNATURE
from tests.models.server import KEY, MockResponse


def get_weather(city: str) -> dict:
    """Look up the weather."""
    return {"report": f"{city} is mild"}


def create_runner(server, *, runner_options=None, **options):
    options = {"tools": [get_weather], "retry": RetryPolicy(initial_delay=0), **options}
    agent = LlmAgent(
        name="guide", model=server.model, generation_config=GenerationConfig(max_output_tokens=99), **options
    )
    monitor = RecordingMonitor()
    return Runner(agent, app_name="trips", monitors=[monitor], **runner_options or {}), monitor


def get_outcomes(monitor, kind="model"):
    return [step.outcome for step in monitor.of_kind(kind)]


async def collect_stream_events(runner):
    async with runner.stream("Hello", user_id="ada") as events:
        return [event async for event in events]


async def test_tool_loop_completes(server):
    server.enqueue(MockResponse(calls=(OSLO, LIMA)), MockResponse(("Both ", "mild.")))
    runner, monitor = create_runner(server)
    result = await runner.run("Oslo or Lima?", user_id="ada")

    assert (result.text, result.usage.input_tokens, result.usage.output_tokens) == ("Both mild.", 200, 40)
    assert get_outcomes(monitor) == get_outcomes(monitor, "tool") == ["ok", "ok"]
    assert all(f"{city} is mild" in json.dumps(server.body) for city in ("Oslo", "Lima"))


async def test_retry_honors_retry_after(server):
    server.enqueue(
        MockResponse(("Warm.",)), server.build_error(429, headers={"retry-after-ms": "300"}), MockResponse(("Hi",))
    )
    runner, monitor = create_runner(server)
    await runner.ask("Load the library first.")
    start = time.monotonic()

    assert await runner.ask("Hello") == "Hi"
    assert time.monotonic() - start >= 0.3
    assert get_outcomes(monitor) == ["ok", "error", "ok"]
    assert len(server.received) == 3


async def test_rejected_request_is_not_retried_and_steps_omit_prompt_and_key(server):
    prompt = "my " + "private question"
    server.enqueue(server.build_error(400, f"Bad input {prompt!r} with {KEY}"))
    runner, monitor = create_runner(server)
    with pytest.raises(ModelError, match="HTTP 400"):
        await runner.ask(prompt)

    assert get_outcomes(monitor) == ["error"]
    errors = " ".join(f"{step.error.message} {step.error.stack}" for step in monitor.steps)
    assert prompt not in errors
    assert KEY not in errors


async def test_fallback_provider_continues_tool_loop(server_factory):
    first, second = server_factory("anthropic"), server_factory("gemini")
    first.enqueue(MockResponse(calls=(OSLO,), thought="Ask.", signature=SIGNATURE), *[first.build_error(529)] * 3)
    second.enqueue(MockResponse(("Mild.",)))
    runner, monitor = create_runner(first, fallback_model=second.model)

    assert await runner.ask("Oslo?") == "Mild."
    assert get_outcomes(monitor) == ["ok", "error", "error", "error", "ok"]
    assert monitor.of_kind("model")[-1].detail.provider == "gcp.gemini"
    assert "Oslo is mild" in json.dumps(second.body)
    assert SIGNATURE in json.dumps(first.body)
    assert SIGNATURE not in json.dumps(second.body)


@pytest.mark.parametrize("api", ["responses", "anthropic", "gemini"])
async def test_signatures_persist_across_runners(server, tmp_path):
    server.enqueue(
        MockResponse(calls=(OSLO,), thought="Ask.", signature=SIGNATURE),
        MockResponse(("Mild.",)),
        MockResponse(("Yes.",)),
    )
    for message in ("Oslo?", "Sure?"):
        sessions = DatabaseSessionService(f"sqlite:///{tmp_path / 'sessions.db'}")
        runner, _ = create_runner(
            server, runner_options={"session_service": sessions, "files_root": tmp_path / "files"}
        )
        await runner.run(message, user_id="ada", session_id="monday")
        await sessions.close()
    assert SIGNATURE in json.dumps(server.body)


async def test_interrupted_stream_restarts(server):
    server.enqueue(server.build_partial_stream("Bad ", ending="drop"), MockResponse(("Good ", "day")))
    runner, monitor = create_runner(server)
    events = await collect_stream_events(runner)

    partial_texts = ["|" if event.restarts else event.content.text for event in events if event.partial]
    assert (partial_texts, events[-1].content.text) == (["Bad ", "|", "Good ", "day"], "Good day")
    assert get_outcomes(monitor) == ["error", "ok"]


async def test_stalled_stream_times_out_and_closes(server_factory):
    server = server_factory("gemini")
    server.enqueue(MockResponse(("Warm.",)), server.build_partial_stream("Good ", ending="hang"))
    await create_runner(server)[0].ask("Load the library first.")
    runner, _ = create_runner(server, model_timeout=2, retry=RetryPolicy(attempts=1))
    with pytest.raises(ModelError, match="model_timeout"):
        await collect_stream_events(runner)
    assert await asyncio.to_thread(server.client_disconnected.wait, 30)


async def test_exiting_stream_closes_provider_connection(server):
    server.enqueue(server.build_partial_stream("Good ", ending="hang"))
    runner, monitor = create_runner(server)
    async with runner.stream("Hello", user_id="ada") as events:
        async for event in events:
            if event.partial:
                break
    assert get_outcomes(monitor) == ["cancelled"]
    assert await asyncio.to_thread(server.client_disconnected.wait, 30)


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_malformed_arguments_error_is_sent_to_model(server):
    server.enqueue(
        MockResponse(calls=[("call_1", "get_weather", '{"city": ')]),
        MockResponse(calls=(OSLO,)),
        MockResponse(("Mild.",)),
    )
    runner, monitor = create_runner(server)
    assert await runner.ask("Oslo?") == "Mild."
    assert get_outcomes(monitor, "tool") == ["error", "ok"]
    assert "JSON" in json.dumps(server.received[1].body)


@pytest.mark.parametrize("finish", ["stop", "length", "refusal"])
async def test_session_continues_after_empty_response(server, finish):
    server.enqueue(MockResponse(finish=finish), MockResponse(("Hi",)))
    runner, _ = create_runner(server)
    assert [await runner.ask("Hello"), await runner.ask("Hello?")] == ["", "Hi"]


class CityChoice(BaseModel):
    city: str
    notes: dict[str, int] = {}


@pytest.mark.parametrize("tools", [[], [get_weather]], ids=["alone", "with tools"])
async def test_output_schema_is_validated(server, tools):
    server.enqueue(MockResponse(('```json\n{"city": "Oslo"}\n```',)))
    runner, _ = create_runner(server, output_schema=CityChoice, tools=tools)
    assert (await runner.run("Pick.", user_id="ada")).output == CityChoice(city="Oslo")
