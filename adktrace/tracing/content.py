"""Serializes a step's content to span attributes that are masked, size-limited and valid JSON."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson

from adktrace.core.content import Content, Part
from adktrace.core.immutable import MAX_INTEGER_BITS
from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.steps import InvocationDetail, ModelDetail, StateChange, Step, TaskDetail, ToolDetail
from adktrace.redaction.binary import remove_binary
from adktrace.redaction.credentials import TRUNCATION_MARKER
from adktrace.redaction.sanitize import sanitize_name, sanitize_text
from adktrace.redaction.sensitive_keys import MASK, get_entry_name, get_item_name, is_secret
from adktrace.semconv import attributes as names

MAX_STRING_LENGTH = 16_000
MAX_ATTRIBUTE_LENGTH = 64_000
_VALUE_OVERHEAD_LENGTH = 16


def build_content_attributes(ctx: ReadonlyContext, step: Step) -> dict[str, str]:
    """Return the messages, tool arguments, tool result, state changes and task title of `step`."""
    values: dict[str, Any] = {}
    detail = step.detail
    if isinstance(detail, ModelDetail):
        if detail.instruction:
            values[names.SYSTEM_INSTRUCTIONS] = [_ContentSerializer().serialize_part(Part(text=detail.instruction))]
        values[names.INPUT_MESSAGES] = _serialize_history(detail.contents)
        if response := detail.response:
            values[names.OUTPUT_MESSAGES] = _serialize_reply(response.content, response.finish_reason)
    elif isinstance(detail, InvocationDetail):
        if ctx.user_content is not None:
            values[names.INPUT_MESSAGES] = _serialize_history([ctx.user_content])
        if detail.reply is not None:
            values[names.OUTPUT_MESSAGES] = _serialize_reply(detail.reply, None)
    elif isinstance(detail, ToolDetail):
        values[names.TOOL_ARGUMENTS] = _ContentSerializer().serialize_value(
            detail.call.malformed_args or detail.call.args
        )
        if detail.result is not None:
            values[names.TOOL_RESULT] = _ContentSerializer().serialize_value(detail.result)
    if step.state_changes:
        values[names.STATE_CHANGES] = _serialize_state_changes(step.state_changes)
    attributes = {key: orjson.dumps(value).decode() for key, value in values.items()}
    if isinstance(detail, TaskDetail) and detail.title:
        attributes[names.TASK_TITLE] = sanitize_name(str(detail.title))
    return attributes


def _sanitize_string(text: str) -> str:
    return remove_binary(sanitize_text(text, MAX_STRING_LENGTH))


# Each model request repeats the history of the previous one.
_sanitize_cached_string = lru_cache(maxsize=512)(_sanitize_string)


class _ContentSerializer:
    """Copies values until one attribute's size limit is reached, so that omitted content costs no time."""

    def __init__(self) -> None:
        self.remaining_length = MAX_ATTRIBUTE_LENGTH

    def serialize_value(self, value: Any) -> Any:
        self.remaining_length -= _VALUE_OVERHEAD_LENGTH
        if isinstance(value, str):
            text = _sanitize_cached_string(value) if len(value) <= MAX_STRING_LENGTH else _sanitize_string(value)
            self.remaining_length -= len(text)
            return text
        if isinstance(value, dict | Mapping):
            entries: dict[str, Any] = {}
            for key, item in value.items():
                if self.remaining_length <= 0:
                    return {**entries, TRUNCATION_MARKER: TRUNCATION_MARKER}
                entries[self.serialize_value(str(key))] = self.serialize_entry(get_entry_name(value, key), item)
            return entries
        if isinstance(value, list | tuple):
            items: list[Any] = []
            for index, item in enumerate(value):
                if self.remaining_length <= 0:
                    return [*items, TRUNCATION_MARKER]
                items.append(self.serialize_entry(get_item_name(value, index), item))
            return items
        if value is None or type(value) is float or (isinstance(value, int) and value.bit_length() < 64):
            return value
        if isinstance(value, int) and value.bit_length() <= MAX_INTEGER_BITS:
            # orjson serializes only 64-bit integers.
            digits = f"{value:d}"
            self.remaining_length -= len(digits)
            return orjson.Fragment(digits)
        return f"<{type(value).__name__}>"

    def serialize_entry(self, key: str, value: Any) -> Any:
        return MASK if is_secret(key, value) else self.serialize_value(value)

    def serialize_part(self, part: Part) -> dict[str, Any]:
        if call := part.function_call:
            arguments = self.serialize_value(call.malformed_args or call.args)
            return {
                "type": "tool_call",
                "id": self.serialize_value(call.id),
                "name": self.serialize_value(call.name),
                "arguments": arguments,
            }
        if result := part.function_response:
            return {
                "type": "tool_call_response",
                "id": self.serialize_value(result.id),
                "response": self.serialize_value(result.response),
            }
        if blob := part.inline_data:
            mime_type = self.serialize_value(blob.mime_type)
            modality = kind if (kind := mime_type.partition("/")[0]) in ("image", "video", "audio") else "document"
            return {"type": "blob", "modality": modality, "mime_type": mime_type, "size": len(blob.data)}
        return {"type": "reasoning" if part.thought else "text", "content": self.serialize_value(part.text or "")}

    def serialize_message(self, content: Content) -> dict[str, Any]:
        parts = []
        for part in content.parts:
            if self.remaining_length <= 0:
                parts.append({"type": "text", "content": TRUNCATION_MARKER})
                break
            parts.append(self.serialize_part(part))
        return {"role": self.serialize_value("assistant" if content.role == "model" else content.role), "parts": parts}


def _serialize_history(contents: Sequence[Content]) -> list[dict[str, Any]]:
    """Return the newest messages of `contents` that fit in one attribute."""
    serializer = _ContentSerializer()
    messages: list[dict[str, Any]] = []
    for content in reversed(contents):
        if serializer.remaining_length <= 0:
            notice = f"{TRUNCATION_MARKER} {len(contents) - len(messages)} earlier messages left out"
            messages.append({"role": "system", "parts": [{"type": "text", "content": notice}]})
            break
        messages.append(serializer.serialize_message(content))
    return messages[::-1]


def _serialize_reply(content: Content, finish_reason: str | None) -> list[dict[str, Any]]:
    return [
        {**_ContentSerializer().serialize_message(content), "finish_reason": sanitize_name(finish_reason or "stop")}
    ]


def _serialize_state_changes(changes: Sequence[StateChange]) -> dict[str, Any]:
    serializer = _ContentSerializer()
    values_by_key: dict[str, Any] = {}
    for change in changes:
        if serializer.remaining_length <= 0:
            break
        change_values = values_by_key[serializer.serialize_value(change.key)] = {}
        if not change.removed:
            change_values["after"] = serializer.serialize_entry(change.key, change.after)
        if not change.added:
            change_values["before"] = serializer.serialize_entry(change.key, change.before)
    return values_by_key
