"""Response conversion for each API, with and without streaming."""

import base64
import json

import pytest

from adktrace.core.content import Blob, FunctionCall
from adktrace.core.model import ModelError, Usage
from tests.models.helpers import LIMA, OSLO, SIGNATURE, WEATHER, ChunkCollector, generate_response
from tests.models.server import KEY, MockResponse, RawResponse, StreamResponse
from tests.models.wire import chat, gemini


async def test_response_has_all_metadata(server, api, streamed):
    server.enqueue(MockResponse(("Good ", "day")))
    response = await generate_response(server.model, streamed)

    assert (response.content.role, response.text) == ("model", "Good day")
    assert (response.id, response.model, response.finish_reason) == ("response-1", "served-model", "stop")
    assert response.usage == Usage(100, 20, 30, 10 if api == "anthropic" else 0, 8)
    assert response.time_to_first_chunk > 0 if streamed else response.time_to_first_chunk is None
    [received] = server.received
    assert received.path.startswith(server.wire.PATH)
    assert received.headers[server.wire.KEY_HEADER].endswith(KEY)


async def test_stream_emits_each_text_chunk_once_without_reasoning(server):
    server.enqueue(MockResponse(("Good", " ", "day"), thought="Be polite.", signature=SIGNATURE))
    chunks = ChunkCollector()
    response = await generate_response(server.model, on_text=chunks)

    assert chunks == ["Good", " ", "day"]
    assert [(part.text, part.thought) for part in response.content.parts] == [("Be polite.", True), ("Good day", False)]


async def test_unreported_usage_is_none(server, streamed):
    server.enqueue(MockResponse(("Hi",), has_usage=False))
    assert (await generate_response(server.model, streamed)).usage is None


async def test_cumulative_usage_in_chunks_is_counted_once(server_factory):
    server = server_factory("chat")
    partial_usage = {"prompt_tokens": 100, "completion_tokens": 1, "total_tokens": 101}
    chunks = [
        chat.build_chunk({"content": "a"}) | {"usage": partial_usage},
        chat.build_chunk({}, "stop") | {"usage": chat.USAGE},
    ]
    server.enqueue(StreamResponse(chunks))
    assert (await generate_response(server.model, streamed=True)).usage == Usage(100, 20, 30, 0, 8)


async def test_reasoning_tokens_derived_from_total_count_as_output(server_factory):
    server = server_factory("chat")
    usage = {"prompt_tokens": 100, "completion_tokens": 12, "total_tokens": 120}
    server.enqueue(RawResponse(chat.build_body(MockResponse(("Hi",))) | {"usage": usage}))
    assert (await generate_response(server.model)).usage == Usage(100, 20, reasoning_tokens=8)


async def test_tool_calls_are_parsed(server, streamed):
    server.enqueue(MockResponse(("Looking.",), calls=(OSLO, LIMA)))
    response = await generate_response(server.model, streamed, tools=[WEATHER])

    assert response.finish_reason == "tool_call"
    assert response.content.function_calls == [
        FunctionCall("get_weather", {"city": "Oslo"}, "call_oslo"),
        FunctionCall("get_weather", {"city": "Lima"}, "call_lima"),
    ]


async def test_tool_calls_without_ids_get_unique_ids(server_factory, streamed):
    server = server_factory("gemini")
    server.enqueue(MockResponse(calls=[(None, *OSLO[1:]), (None, *LIMA[1:])]))
    first, second = (await generate_response(server.model, streamed, tools=[WEATHER])).content.function_calls
    assert len({first.id, second.id, ""}) == 3


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1, 2]", '{"degrees": NaN}', "city=Oslo"])
async def test_malformed_arguments_are_preserved(server, arguments):
    server.enqueue(MockResponse(calls=[("call_1", "get_weather", arguments)]))
    [call] = (await generate_response(server.model, streamed=True, tools=[WEATHER])).content.function_calls
    assert call == FunctionCall("get_weather", {}, "call_1", malformed_args=arguments)


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize(("finish", "malformed"), [("stop", False), ("length", True)])
async def test_empty_arguments_are_malformed_only_when_truncated(server, finish, malformed):
    server.enqueue(MockResponse(calls=[OSLO, ("call_1", "clean_up", "")], finish=finish))
    complete, last = (await generate_response(server.model, streamed=True)).content.function_calls
    assert (complete.malformed_args, last.args, bool(last.malformed_args)) == (None, {}, malformed)


async def test_truncated_response_retains_text(server, streamed):
    server.enqueue(MockResponse(("Once upon",), finish="length"))
    response = await generate_response(server.model, streamed)
    assert (response.text, response.finish_reason, response.usage.output_tokens) == ("Once upon", "length", 20)


async def test_empty_response_has_usage_and_no_parts(server, streamed):
    server.enqueue(MockResponse())
    response = await generate_response(server.model, streamed)
    assert (response.content.parts, response.finish_reason, response.usage.input_tokens) == ((), "stop", 100)


async def test_refusal_returns_content_filter_response(server):
    server.enqueue(*[MockResponse(("I cannot ", "help."), finish="refusal")] * 2)
    chunks = ChunkCollector()
    for response in (await generate_response(server.model), await generate_response(server.model, on_text=chunks)):
        assert (response.text, response.finish_reason) == ("I cannot help.", "content_filter")
        assert response.usage.input_tokens == 100
    assert "".join(chunks) == "I cannot help."


async def test_blocked_gemini_prompt_returns_content_filter_response(server_factory, streamed):
    server = server_factory("gemini")
    body = {**gemini.HEAD, "promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 9}}
    server.enqueue(StreamResponse([body]) if streamed else RawResponse(body))
    response = await generate_response(server.model, streamed)
    assert (response.text, response.finish_reason, response.usage) == ("", "content_filter", Usage(9))


async def test_malformed_gemini_function_call_is_retryable(server_factory):
    server = server_factory("gemini")
    server.enqueue(RawResponse(gemini.build_chunk([], gemini.USAGE, finishReason="MALFORMED_FUNCTION_CALL")))
    with pytest.raises(ModelError, match="MALFORMED_FUNCTION_CALL") as exc_info:
        await generate_response(server.model, tools=[WEATHER])
    assert (exc_info.value.retryable, exc_info.value.usage.input_tokens) == (True, 100)


async def test_image_in_response_becomes_blob(server_factory, streamed):
    server = server_factory("gemini")
    image = {"inlineData": {"mimeType": "image/png", "data": base64.b64encode(b"pixels").decode()}}
    body = gemini.build_chunk([image], finishReason="STOP")
    server.enqueue(StreamResponse([body]) if streamed else RawResponse(body))
    [part] = (await generate_response(server.model, streamed)).content.parts
    assert part.inline_data == Blob(b"pixels", "image/png")


def enqueue_with_replacement(server, streamed, response, old, new):
    """Enqueue `response` with `old` replaced by `new` in its wire format."""
    body = server.wire.build_events(response) if streamed else server.wire.build_body(response)
    body = json.loads(json.dumps(body).replace(json.dumps(old), json.dumps(new)))
    server.enqueue(StreamResponse(body) if streamed else RawResponse(body))


@pytest.mark.parametrize(
    ("api", "normal_reason", "reason"),
    [
        ("chat", "stop", "error"),
        ("chat", "stop", "abort"),
        ("chat", "stop", "insufficient_system_resource"),
        ("gemini", "STOP", "MALFORMED_FUNCTION_CALL"),
    ],
)
async def test_error_finish_reason_raises_retryable_error(server, streamed, normal_reason, reason):
    enqueue_with_replacement(server, streamed, MockResponse(("Let me look",)), normal_reason, reason)
    with pytest.raises(ModelError, match=rf"\({reason}\)") as exc_info:
        await generate_response(server.model, streamed)
    assert (exc_info.value.retryable, exc_info.value.usage.output_tokens) == (True, 20)


@pytest.mark.parametrize("api", ["chat"])
@pytest.mark.parametrize(("raw_value", "reason"), [("model_length", "length"), ("eos", None)])
async def test_nonstandard_finish_reason_is_mapped(server, streamed, raw_value, reason):
    enqueue_with_replacement(server, streamed, MockResponse(("Hi",)), "stop", raw_value)
    response = await generate_response(server.model, streamed)
    assert (response.text, response.finish_reason) == ("Hi", reason)


@pytest.mark.parametrize("api", ["chat"])
@pytest.mark.parametrize(
    ("raw_value", "usage"),
    [
        (chat.USAGE | {"completion_tokens": 12}, Usage(100, 20, 30, 0, 8)),
        ({"prompt_tokens": 100, "completion_tokens": 20}, Usage(100, 20)),
        ({"prompt_tokens": 100, "completion_tokens": None, "total_tokens": 100}, Usage(100)),
        ({}, None),
    ],
    ids=["reasoning excluded from completion", "no total", "no completion", "empty"],
)
async def test_nonstandard_usage_is_normalized(server, streamed, raw_value, usage):
    enqueue_with_replacement(server, streamed, MockResponse(("Hi",)), chat.USAGE, raw_value)
    assert (await generate_response(server.model, streamed)).usage == usage


@pytest.mark.parametrize("api", ["chat"])
@pytest.mark.parametrize(
    ("raw_text", "text"),
    [
        ("Put it in <think>these</think> tags.", "Put it in <think>these</think> tags."),
        ("<think>Hm.</think>Write <think> first.", "Write <think> first."),
        ("<think>Cut off while", ""),
    ],
)
async def test_only_leading_thinking_tag_is_reasoning(server, streamed, raw_text, text):
    server.enqueue(MockResponse((raw_text,)))
    assert (await generate_response(server.model, streamed)).text == text
