"""Provider data is sent back unchanged, and only to the provider that issued it."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace.core.content import Content, FunctionCall, Part
from adktrace.models.identifiers import CallIdMapper
from tests.models.conftest import WIRE_FORMATS
from tests.models.helpers import (
    LIMA,
    OSLO,
    SIGNATURE,
    WEATHER,
    create_tool_results,
    create_user_message,
    generate_response,
)
from tests.models.server import MockResponse, RawResponse
from tests.models.wire import anthropic, chat

REASONING_RESPONSE = MockResponse(calls=(OSLO, LIMA), thought="Two cities.", signature=SIGNATURE)


async def build_history(server, reply, streamed=False):
    """Return the history after one model call, with its provider data round-tripped through JSON."""
    server.enqueue(reply)
    content = (await generate_response(server.model, streamed, tools=[WEATHER])).content
    parts = [replace(part, provider_data=json.loads(json.dumps(part.provider_data))) for part in content.parts]
    return [
        create_user_message("Hello"),
        Content("model", parts),
        create_tool_results(content),
        create_user_message("And?"),
    ]


async def send_history(server, history):
    server.enqueue(MockResponse(("Mild.",)))
    await generate_response(server.model, contents=history, tools=[WEATHER])
    return server.body


async def test_anthropic_receives_signed_thinking_as_first_block(server_factory, streamed):
    server = server_factory("anthropic")
    body = await send_history(server, await build_history(server, REASONING_RESPONSE, streamed))
    assert body["messages"][1]["content"] == anthropic.build_body(REASONING_RESPONSE)["content"]


async def test_anthropic_receives_redacted_thinking(server_factory):
    server, reply = server_factory("anthropic"), anthropic.build_body(MockResponse(calls=(OSLO,)))
    reply["content"].insert(0, {"type": "redacted_thinking", "data": SIGNATURE})
    body = await send_history(server, await build_history(server, RawResponse(reply)))
    assert body["messages"][1]["content"] == reply["content"]


@pytest.mark.parametrize(
    "reply", [REASONING_RESPONSE, MockResponse(("Mild.",), signature=SIGNATURE)], ids=["call", "text"]
)
async def test_gemini_receives_signature_on_same_part(server_factory, streamed, reply):
    server = server_factory("gemini")
    first, *others = (await send_history(server, await build_history(server, reply, streamed)))["contents"][1]["parts"]
    assert first["thoughtSignature"] == SIGNATURE
    assert not any("thoughtSignature" in part for part in others)


async def test_openai_receives_encrypted_reasoning(server_factory, streamed):
    server = server_factory("responses")
    body = await send_history(server, await build_history(server, REASONING_RESPONSE, streamed))
    reasoning, call = body["input"][1:3]
    assert "reasoning.encrypted_content" in body["include"]
    assert (reasoning["type"], reasoning["id"], reasoning["encrypted_content"]) == ("reasoning", "rs_1", SIGNATURE)
    assert call["call_id"] == "call_oslo"


async def test_compatible_server_receives_reasoning_content(server_factory, streamed):
    server = server_factory("chat")
    body = await send_history(server, await build_history(server, REASONING_RESPONSE, streamed))
    assert body["messages"][1]["reasoning_content"] == "Two cities."


async def test_compatible_server_receives_tool_call_signature(server_factory):
    server, reply = server_factory("chat"), chat.build_body(MockResponse(calls=(OSLO,)))
    [call] = reply["choices"][0]["message"]["tool_calls"]
    call["extra_content"] = {"google": {"thought_signature": SIGNATURE}}
    body = await send_history(server, await build_history(server, RawResponse(reply)))
    assert body["messages"][1]["tool_calls"][0]["extra_content"] == call["extra_content"]


async def test_other_provider_receives_tool_calls_without_reasoning(server_factory, server, api):
    history = await build_history(server, REASONING_RESPONSE)
    for other in sorted(WIRE_FORMATS.keys() - {api}):
        body = json.dumps(await send_history(server_factory(other), history))
        assert (body.count('"call_oslo"'), body.count('"call_lima"')) == (2, 2)
        assert not any(private in body for private in (SIGNATURE, "Two cities.", "rs_1", "fc_call"))
    assert ("Two cities." if api == "chat" else SIGNATURE) in json.dumps(await send_history(server, history))


async def test_reasoning_only_message_is_omitted(server_factory):
    server = server_factory("anthropic")
    history = await build_history(server, MockResponse(thought="Let me", signature=SIGNATURE, finish="length"))
    assert "assistant" not in [message["role"] for message in (await send_history(server, history))["messages"]]


async def test_anthropic_receives_valid_unique_call_ids(server_factory):
    call_ids = ["functions.weather:0", "call_0", "call_0", ""]
    step = Content("model", [Part(function_call=FunctionCall("get_weather", {}, call_id)) for call_id in call_ids])
    body = await send_history(
        server_factory("anthropic"), [create_user_message("Hello"), *[step, create_tool_results(step)] * 2]
    )
    blocks = [block for message in body["messages"] for block in message["content"]]

    calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
    assert calls == [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
    assert len(set(calls)) == 8
    assert all(re.fullmatch(r"[\w-]+", call_id) for call_id in calls)


@given(st.lists(st.lists(st.sampled_from(["", "a", "call_0", "call_1", "call_2", "x:y", "z" * 41]) | st.text())))
def test_mapped_call_ids_are_unique_and_match_results(messages):
    call_ids, all_ids = CallIdMapper(strict=True), []
    for originals in messages:
        call_ids.start_message()
        calls = [call_ids.map_call_id(original) for original in originals]
        assert [call_ids.map_result_id(original) for original in originals] == calls
        all_ids += calls
    assert len(set(all_ids)) == len(all_ids)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id) for call_id in all_ids)
