"""Request conversion for each API."""

import json
import re

import pytest

from adktrace.core.content import Blob, Content, FunctionCall, FunctionResponse, Part
from adktrace.core.model import GenerationConfig, ToolDeclaration
from adktrace.models import ProviderModel
from adktrace.models.blobs import to_user_content
from tests.models.helpers import WEATHER, create_tool_results, create_user_message, generate_response
from tests.models.server import MockResponse

CALL = Content("model", [Part(function_call=FunctionCall("get_weather", {"city": "Oslo"}, "call_1"))])
HISTORY = [create_user_message("Cold?"), CALL, create_tool_results(CALL)]
SCHEMA = {"type": "object", "properties": {"verdict": {"type": "string"}}, "required": ["verdict"]}
FREE_FORM_SCHEMA = {"type": "object", "properties": {"verdict": {"type": "object"}}, "required": ["verdict"]}
NODE = {"type": "object", "properties": {"verdict": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
RECURSIVE = {"$defs": {"Node": NODE}, "$ref": "#/$defs/Node"}
SCHEMA_FIELDS = {
    "chat": lambda body: body.get("response_format"),
    "responses": lambda body: body.get("text"),
    "anthropic": lambda body: body.get("output_config"),
    "gemini": lambda body: body["generationConfig"].get("responseJsonSchema"),
}


async def capture_request_body(server, model=None, **fields):
    server.enqueue(MockResponse(("OK",)))
    await generate_response(model or server.model, **fields)
    return server.body


def create_attachment_contents(data, mime_type):
    return [create_user_message("Look.", Part(inline_data=Blob(data, mime_type, "upload")))]


async def test_tool_history_is_encoded_for_chat_completions(server_factory):
    body = await capture_request_body(
        server_factory("chat"), instruction="Be brief.", contents=HISTORY, tools=[WEATHER]
    )
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
    assert body["model"] == "llama3.2:3b"
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": '{"degrees":7}'},
    ]
    assert body["tools"][0]["function"]["parameters"]["required"] == ["city"]


async def test_tool_history_is_encoded_for_responses(server_factory):
    body = await capture_request_body(
        server_factory("responses"), instruction="Be brief.", contents=HISTORY, tools=[WEATHER]
    )
    assert body["store"] is False
    assert "Be brief." in json.dumps(body)
    assert body["input"][-3:] == [
        {"role": "user", "content": "Cold?"},
        {"type": "function_call", "call_id": "call_1", "name": "get_weather", "arguments": '{"city":"Oslo"}'},
        {"type": "function_call_output", "call_id": "call_1", "output": '{"degrees":7}'},
    ]
    assert body["tools"][0]["parameters"]["required"] == ["city"]


async def test_tool_history_is_encoded_for_anthropic(server_factory):
    body = await capture_request_body(
        server_factory("anthropic"), instruction="Be brief.", contents=HISTORY, tools=[WEATHER]
    )
    result = {"tool_use_id": "call_1", "content": [{"type": "text", "text": '{"degrees":7}'}], "is_error": False}
    call = {"type": "tool_use", "id": "call_1", "name": "get_weather", "input": {"city": "Oslo"}}
    assert body["system"] == [{"type": "text", "text": "Be brief."}]
    assert body["messages"] == [
        {"role": "user", "content": [{"type": "text", "text": "Cold?"}]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [{"type": "tool_result", **result}]},
    ]
    assert body["tools"][0]["input_schema"] == WEATHER.parameters


async def test_tool_history_is_encoded_for_gemini(server_factory):
    body = await capture_request_body(
        server_factory("gemini"), instruction="Be brief.", contents=HISTORY, tools=[WEATHER]
    )
    question, call, result = body["contents"]
    assert body["systemInstruction"]["parts"] == [{"text": "Be brief."}]
    assert (question, call["role"], result["role"]) == ({"role": "user", "parts": [{"text": "Cold?"}]}, "model", "user")
    assert call["parts"][0]["functionCall"] == {"id": "call_1", "name": "get_weather", "args": {"city": "Oslo"}}
    assert result["parts"] == [
        {"functionResponse": {"id": "call_1", "name": "get_weather", "response": {"degrees": 7}}}
    ]
    assert body["tools"][0]["functionDeclarations"][0]["name"] == "get_weather"


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        ("chat", {"temperature": 0, "max_tokens": 50, "stop": ["END"], "top_k": 4}),
        ("anthropic", {"temperature": 0, "max_tokens": 50, "stop_sequences": ["END"], "top_k": 4}),
        ("gemini", {"temperature": 0, "maxOutputTokens": 50, "stopSequences": ["END"], "topK": 4}),
    ],
)
async def test_generation_settings_are_sent(server, expected):
    config = GenerationConfig(temperature=0, max_output_tokens=50, stop_sequences="END", extra={"top_k": 4})
    body = await capture_request_body(server, config=config)
    assert {name: body.get("generationConfig", body)[name] for name in expected} == expected


async def test_extra_settings_are_sent_to_compatible_server(server_factory):
    shared = {"top_p": 0.5, "seed": 3, "presence_penalty": 0.1, "frequency_penalty": 0.2}
    body = await capture_request_body(
        server_factory("chat"), config=GenerationConfig(**shared, extra={"min_p": 0.1, "openai_user": "u"})
    )
    assert body.items() >= {**shared, "min_p": 0.1, "user": "u"}.items()


async def test_openai_models_use_max_completion_tokens(server_factory):
    server = server_factory("chat")
    body = await capture_request_body(
        server, ProviderModel("o3", server.url), config=GenerationConfig(max_output_tokens=50)
    )
    assert (body["max_completion_tokens"], body.get("max_tokens")) == (50, None)


async def test_thinking_effort_is_sent(server, api):
    body = await capture_request_body(server, config=GenerationConfig(thinking="low"))
    assert {
        "chat": lambda: body["reasoning_effort"] == "low",
        "responses": lambda: body["reasoning"]["effort"] == "low",
        "anthropic": lambda: body["output_config"]["effort"] == "low",
        "gemini": lambda: body["generationConfig"]["thinkingConfig"]["thinking_budget"] > 0,
    }[api]()


async def test_stream_request_includes_usage_option(server_factory):
    assert (await capture_request_body(server_factory("chat"), streamed=True))["stream_options"] == {
        "include_usage": True
    }


async def test_output_schema_uses_native_structured_output(server, api):
    assert "verdict" in json.dumps(SCHEMA_FIELDS[api](await capture_request_body(server, output_schema=SCHEMA)))


@pytest.mark.parametrize(
    ("api", "schema", "tools"),
    [
        ("gemini", SCHEMA, [WEATHER]),
        ("chat", SCHEMA, [WEATHER]),
        ("anthropic", FREE_FORM_SCHEMA, []),
        ("anthropic", RECURSIVE, []),
        ("responses", {"type": "array", "items": SCHEMA}, []),
        (
            "anthropic",
            {"type": "object", "properties": {"verdict": {"type": "object", "additionalProperties": True}}},
            [],
        ),
    ],
)
async def test_unenforceable_schema_is_added_to_instruction(server, api, schema, tools):
    body = await capture_request_body(server, instruction="Judge.", output_schema=schema, tools=tools)
    assert not SCHEMA_FIELDS[api](body)
    assert "verdict" in json.dumps(body)
    assert [message["role"] for message in body.get("messages", [])].count("system") <= 1


async def test_free_form_argument_allows_additional_properties(server_factory):
    body = await capture_request_body(
        server_factory("chat"), tools=[ToolDeclaration("store", "Store it.", FREE_FORM_SCHEMA)]
    )
    function = body["tools"][0]["function"]
    assert function["parameters"]["properties"]["verdict"]["additionalProperties"] is True
    assert not function.get("strict")


async def test_recursive_tool_schema_has_object_root(server_factory):
    body = await capture_request_body(
        server_factory("anthropic"), tools=[ToolDeclaration("store", "Store it.", RECURSIVE)]
    )
    assert body["tools"][0]["input_schema"] == {**NODE, "$defs": {"Node": NODE}}


@pytest.mark.parametrize(("declared_type", "media_type"), [("Image/JPG; q=1", "image/jpeg"), ("application/pdf",) * 2])
async def test_images_and_documents_are_sent_as_binary(server, declared_type, media_type):
    body = json.dumps(await capture_request_body(server, contents=create_attachment_contents(b"pixels", declared_type)))
    assert "cGl4ZWxz" in body
    assert media_type in body


@pytest.mark.parametrize(
    ("api", "mime_type"), [("chat", "audio/wav"), ("gemini", "audio/ogg"), ("gemini", "video/mp4")]
)
async def test_audio_and_video_are_sent_as_binary(server, mime_type):
    assert "cGl4ZWxz" in json.dumps(
        await capture_request_body(server, contents=create_attachment_contents(b"pixels", mime_type))
    )


async def test_text_file_is_sent_as_text(server):
    body = await capture_request_body(
        server, contents=create_attachment_contents(b"\xef\xbb\xbfcity,degrees \xff", "text/csv")
    )
    assert "[Attachment upload, text/csv]\\ncity,degrees \\ufffd" in json.dumps(body)


@pytest.mark.parametrize(
    ("encoding", "mime_type"),
    [
        ("utf-16", "text/plain"),
        ("cp1252", 'text/csv; Charset="windows-1252"'),
        ("utf-8-sig", "text/csv; charset=iso-8859-1"),
        ("utf-8", "text/csv; charset=unheard-of"),
        ("utf-8", "application/octet-stream"),
        ("utf-16", "application/vnd.ms-excel"),
    ],
)
def test_text_file_encoding_is_detected(encoding, mime_type):
    text = "Zürich, 5 €\n" * 1000
    assert to_user_content(Blob(text.encode(encoding), mime_type), "chat").partition("\n")[2] == text


@pytest.mark.parametrize("data", [b"PK\3\4\0\0a", b"\xd0\xcf\x11\xe0\xa1\xb1"])
def test_untyped_binary_data_is_not_decoded_as_text(data):
    assert "cannot read" in to_user_content(Blob(data, "application/octet-stream"), "chat")


async def test_unsupported_file_is_replaced_by_placeholder(server):
    body = await capture_request_body(server, contents=create_attachment_contents(b"PK", "application/zip"))
    assert "upload, application/zip, 2 bytes. You cannot read this file." in json.dumps(body)


async def test_lone_surrogates_are_replaced(server):
    call = Content("model", [Part(text="b\ud800"), Part(function_call=FunctionCall("f", {"c\ud800": 1}, "1"))])
    result = Content("tool", [Part(function_response=FunctionResponse("f", {"out": ["d\ud800"]}, "1"))])
    body = await capture_request_body(
        server, instruction="e\ud800", contents=[create_user_message("a\ud800"), call, result]
    )
    assert all(f"{letter}\ufffd" in json.dumps(body, ensure_ascii=False) for letter in "abcde")


@pytest.mark.parametrize(
    ("contents", "roles"),
    [
        ([], ["user"]),
        ([create_user_message(" "), Content("model")], ["user"]),
        ([Content("model", [Part(text="Draft")])], ["user", "assistant", "user"]),
        (
            [create_user_message("a"), Content("assistant", [Part(text="b")]), create_user_message("c")],
            ["user", "assistant", "user"],
        ),
        (
            [
                create_user_message("a"),
                create_user_message("b"),
                Content("model", [Part(text="c")]),
                create_user_message("d"),
            ],
            ["user", "assistant", "user"],
        ),
    ],
)
async def test_messages_start_and_end_with_user_role(server_factory, contents, roles):
    messages = (await capture_request_body(server_factory("anthropic"), contents=contents))["messages"]
    assert [message["role"] for message in messages] == roles
    assert all(block["text"].strip() for message in messages for block in message["content"])


@pytest.mark.parametrize("name", ["files.read", "3d", "a" * 70, "made up<|call|>", ""])
async def test_tool_name_is_sanitized_in_request_and_restored_in_response(server, api, name):
    call_message = Content("model", [Part(function_call=FunctionCall(name, {}, "call_1"))])
    request = {
        "contents": [create_user_message("Go"), call_message, create_tool_results(call_message)],
        "tools": [ToolDeclaration(name, "Do it.", WEATHER.parameters)],
    }
    server.enqueue(MockResponse(("Done.",)))
    await generate_response(server.model, **request)
    [sent_name] = set(re.findall(r'"name": "(.*?)"', json.dumps(server.body)))
    allowed = r"[A-Za-z_][\w.:-]{0,63}" if api == "gemini" else r"[\w-]{1,64}"
    assert re.fullmatch(allowed, sent_name)
    assert sent_name == name or not re.fullmatch(allowed, name)

    server.enqueue(MockResponse(calls=[("call_2", sent_name, "{}")]))
    assert (await generate_response(server.model, **request)).content.function_calls == [
        FunctionCall(name, {}, "call_2")
    ]
