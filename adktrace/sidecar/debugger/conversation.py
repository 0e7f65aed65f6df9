"""Parses a span's messages in the GenAI, Google ADK or OpenInference format.

The attributes can contain any value. A value with an unknown structure is shown as JSON.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from adktrace.semconv import attributes as names
from adktrace.semconv.values import parse_text
from adktrace.sidecar.debugger.formatting import format_value, parse_json
from adktrace.sidecar.storage.results.turns import TurnSpan

MAX_PARTS = 1000

_ADK_PREFIX = "gcp.vertex.agent."
_ARGUMENT_KEYS = (names.TOOL_ARGUMENTS, f"{_ADK_PREFIX}tool_call_args", "input.value")
_RESULT_KEYS = (names.TOOL_RESULT, f"{_ADK_PREFIX}tool_response", "output.value")
_OPENINFERENCE_KEY_PATTERN = re.compile(r"llm\.(input|output)_messages\.(\d{1,6})\.message\.(.+)")


class MessagePart(NamedTuple):
    """One part of a message, such as its text or a tool call."""

    role: str
    label: str
    """Empty for message text."""
    text: str


def parse_conversation(span: TurnSpan) -> list[MessagePart]:
    """Return up to MAX_PARTS message parts of `span`, from the first format that yields any."""
    attributes = span.attributes
    parsers = (_parse_tool_call,) if span.step == "tool" else (_parse_genai, _parse_openinference, _parse_google_adk)
    return next(filter(None, (list(islice(parse(attributes), MAX_PARTS)) for parse in parsers)), [])


def _parse_tool_call(attributes: Mapping[str, Any]) -> Iterator[MessagePart]:
    for role, label, keys in (("assistant", "arguments", _ARGUMENT_KEYS), ("tool", "result", _RESULT_KEYS)):
        yield from [
            MessagePart(role, label, format_value(parse_json(attributes[key]))) for key in keys if key in attributes
        ][:1]


def _parse_genai(attributes: Mapping[str, Any]) -> Iterator[MessagePart]:
    instructions = _to_list(parse_json(attributes.get(names.SYSTEM_INSTRUCTIONS)))
    yield from (_parse_part("system", part, {}) for part in instructions)
    yield from _parse_messages("user", parse_json(attributes.get(names.INPUT_MESSAGES)))
    yield from _parse_messages("assistant", parse_json(attributes.get(names.OUTPUT_MESSAGES)))


def _parse_google_adk(attributes: Mapping[str, Any]) -> Iterator[MessagePart]:
    request, response = (
        _to_dict(parse_json(attributes.get(f"{_ADK_PREFIX}llm_{side}"))) for side in ("request", "response")
    )
    yield from _parse_messages("system", _to_dict(request.get("config")).get("system_instruction"))
    yield from _parse_messages("user", request.get("contents"))
    yield from _parse_messages("assistant", response.get("content"))


def _parse_openinference(attributes: Mapping[str, Any]) -> Iterator[MessagePart]:
    messages: defaultdict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for key, value in attributes.items():
        if match := _OPENINFERENCE_KEY_PATTERN.fullmatch(key):
            messages[match[1], int(match[2])][match[3]] = value
    tool_names: dict[str, Any] = {}
    for _, message in sorted(messages.items()):
        role = format_value(message.get("role", "user"))
        texts = [text for key, text in message.items() if key.endswith("message_content.text")]
        yield from _parse_content(role, message, texts or _to_list(message.get("content")), tool_names)
        for key, name in message.items():
            if key.endswith("function.name"):
                tool_names[parse_text(message.get(key.removesuffix("function.name") + "id"))] = name
                yield _create_call_part(role, name, message.get(key.removesuffix("name") + "arguments"))


def _parse_messages(default_role: str, messages: Any) -> Iterator[MessagePart]:
    tool_names: dict[str, Any] = {}
    for message in _to_list(messages):
        fields = _to_dict(message)
        role = format_value(fields.get("role", default_role))
        yield from _parse_content(
            role, fields, _to_list(fields.get("parts", fields.get("content", message))), tool_names
        )


def _parse_content(
    role: str, message: dict[str, Any], parts: list[Any], tool_names: dict[str, Any]
) -> Iterator[MessagePart]:
    """Parse the `parts` of `message`. The text of a message with the role `tool` is a tool result."""
    for part in parts:
        if role == "tool" and isinstance(part, str):
            yield _create_result_part(part, message.get("name"), message.get("tool_call_id"), tool_names)
        else:
            yield _parse_part(role, part, tool_names)


def _parse_part(role: str, part: Any, tool_names: dict[str, Any]) -> MessagePart:
    """Parse `part`. `tool_names` collects the tool name of each call id, for the results that follow."""
    match part:
        case {"type": "reasoning", "content": thought} | {"thought": True, "text": thought}:
            return MessagePart(role, "reasoning", format_value(thought))
        case str(text) | {"type": "text", "content": text} | {"text": text}:
            return MessagePart(role, "", format_value(text))
        case {"type": "tool_call", "name": name}:
            tool_names[parse_text(part.get("id"))] = name
            return _create_call_part(role, name, part.get("arguments"))
        case {"function_call": {"name": name} as call}:
            return _create_call_part(role, name, call.get("args"))
        case {"type": "tool_call_response", "response": result} | {"type": "tool_call_response", "result": result}:
            return _create_result_part(result, part.get("name"), part.get("id"), tool_names)
        case {"function_response": {"response": result} as response}:
            return _create_result_part(result, response.get("name"), response.get("id"), tool_names)
    return MessagePart(role, "data", format_value(part))


def _create_call_part(role: str, name: Any, arguments: Any) -> MessagePart:
    return MessagePart(role, f"calls {format_value(name)}", format_value(parse_json(arguments or {})))


def _create_result_part(result: Any, name: Any, call_id: Any, tool_names: dict[str, Any]) -> MessagePart:
    name = name or (call_id and tool_names.get(parse_text(call_id)))
    label = f"result of {format_value(name)}" if name else "result"
    return MessagePart("tool", label, format_value(parse_json(result)))


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _to_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
