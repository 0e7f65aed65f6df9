"""Failed calls, interrupted streams and cancellation."""

import asyncio
import traceback
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from adktrace.core.model import GenerationConfig, ModelError
from adktrace.models import ProviderModel
from tests.models.helpers import ChunkCollector, create_user_message, generate_response
from tests.models.server import KEY, MockResponse, RawResponse, StreamResponse
from tests.support.programs import find_free_port

PRIVATE = "my diagnosis is private"


async def capture_model_error(model, streamed=False, **fields):
    with pytest.raises(ModelError) as exc_info:
        await generate_response(model, streamed, **{"contents": [create_user_message(PRIVATE)], **fields})
    formatted_traceback = "".join(traceback.format_exception(exc_info.value))
    assert PRIVATE not in formatted_traceback
    assert KEY not in formatted_traceback
    assert exc_info.value.__context__ is None
    return exc_info.value


async def test_http_status_determines_retryable_and_library_does_not_retry(server, streamed):
    expected = {400: False, 401: False, 404: False, 408: True, 429: True, 500: True, 503: True, 529: True}
    for status, retryable in expected.items():
        server.enqueue(server.build_error(status, f"Bad input {PRIVATE!r} with key {KEY}"))
        error = await capture_model_error(server.model, streamed)
        assert (error.status, error.retryable, error.retry_after) == (status, retryable, None)
        assert f"HTTP {status}" in str(error)
        assert "Bad input" in error.provider_message
        assert KEY not in error.provider_message
    assert len(server.received) == len(expected)


async def test_retry_after_header_formats_are_parsed(server):
    for headers, seconds in [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "0.25"}, 0.25),
        ({"retry-after-ms": "1500", "Retry-After": "2"}, 1.5),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "inf"}, None),
        ({"Retry-After": "-3"}, None),
    ]:
        server.enqueue(server.build_error(429, headers=headers))
        assert (await capture_model_error(server.model)).retry_after == seconds

    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    server.enqueue(server.build_error(503, headers={"Retry-After": in_an_hour}))
    assert 3000 < (await capture_model_error(server.model)).retry_after <= 3600


async def test_gemini_retry_info_sets_retry_after(server_factory, streamed):
    server = server_factory("gemini")
    reply = server.build_error(429)
    reply.body["error"]["details"] = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "12.5s"}]
    server.enqueue(reply)
    error = await capture_model_error(server.model, streamed)
    assert (error.retryable, error.retry_after) == (True, 12.5)


async def test_exhausted_quota_is_not_retryable(server_factory):
    server = server_factory("responses")
    server.enqueue(
        RawResponse({"error": {"message": "Pay.", "type": "insufficient_quota", "code": "insufficient_quota"}}, 429)
    )
    error = await capture_model_error(server.model)
    assert not error.retryable
    assert "quota or credit" in str(error)


async def test_error_names_rejected_parameter(server_factory):
    server = server_factory("chat")
    body = {"message": "No.", "type": "invalid_request_error", "code": "unsupported_value", "param": "temperature"}
    server.enqueue(RawResponse({"error": body}, 400))
    assert "(HTTP 400, invalid_request_error, unsupported_value, temperature)" in str(
        await capture_model_error(server.model)
    )


async def test_authentication_error_names_key_variable(server_factory, monkeypatch):
    server = server_factory("chat")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.enqueue(server.build_error(401))
    assert "OPENAI_API_KEY" in str(await capture_model_error(ProviderModel("local")))


@pytest.mark.parametrize("status", [200, 502])
async def test_html_response_is_retryable(server, streamed, status):
    server.enqueue(RawResponse(f"<html>{PRIVATE}</html>", status))
    assert (await capture_model_error(server.model, streamed)).retryable


async def test_unexpected_json_raises_model_error(server):
    server.enqueue(RawResponse({"echo": PRIVATE}))
    assert (await capture_model_error(server.model)).status is None


async def test_connection_failure_is_retryable(server, streamed):
    error = await capture_model_error(
        ProviderModel(server.wire.NAME, base_url=f"http://127.0.0.1:{find_free_port()}"), streamed
    )
    assert (error.retryable, error.status) == (True, None)
    assert "127.0.0.1" in str(error)


@pytest.mark.parametrize("ending", ["drop", "end"])
async def test_interrupted_stream_raises_retryable_error(server, api, ending):
    server.enqueue(server.build_partial_stream("Good ", ending=ending))
    chunks = ChunkCollector()
    error = await capture_model_error(server.model, on_text=chunks)

    assert (chunks, error.retryable) == (["Good "], True)
    assert error.usage.input_tokens == 100 if api in ("anthropic", "gemini") else error.usage is None


async def test_implicit_anthropic_stream_is_validated(server_factory):
    server = server_factory("anthropic")
    server.enqueue(MockResponse(("Good ", "day")), server.build_partial_stream("Good ", ending="end"))
    response = await generate_response(server.model, config=GenerationConfig())
    assert (server.body["stream"], response.text, response.usage.output_tokens) == (True, "Good day", 20)
    assert (await capture_model_error(server.model, config=GenerationConfig())).retryable


async def test_empty_stream_is_retryable(server):
    server.enqueue(StreamResponse([]))
    assert (await capture_model_error(server.model, streamed=True)).retryable


@pytest.mark.parametrize("is_malformed", [False, True])
async def test_error_event_in_stream_is_retryable(server, is_malformed):
    stream = server.build_partial_stream("Good ", ending="end")
    stream.events.append(f'{{"text": "{PRIVATE}' if is_malformed else server.wire.build_stream_error(PRIVATE))
    server.enqueue(stream)
    assert (await capture_model_error(server.model, streamed=True)).retryable


async def test_cancellation_closes_connection_and_model_stays_usable(server):
    server.enqueue(server.build_partial_stream("Good ", ending="hang"), MockResponse(("Again",)))
    chunks = asyncio.Queue()
    task = asyncio.create_task(generate_response(server.model, on_text=chunks.put))
    assert await chunks.get() == "Good "
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task

    assert await asyncio.to_thread(server.client_disconnected.wait, 30)
    assert (await generate_response(server.model)).text == "Again"


@pytest.mark.parametrize("error", [ConnectionError("mine"), asyncio.CancelledError()], ids=["error", "cancelled"])
async def test_text_sink_exception_propagates_unchanged(server, error):
    async def raise_error(text):
        raise error

    server.enqueue(server.build_partial_stream("Good ", ending="hang"))
    with pytest.raises(type(error)) as exc_info:
        await generate_response(server.model, on_text=raise_error)
    assert exc_info.value is error
    assert await asyncio.to_thread(server.client_disconnected.wait, 30)
