"""Converts the runtime's values to the masked JSON of a recording, and back. A default value is omitted."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from adktrace.core.content import Blob, Content, FunctionCall, FunctionResponse, Part
from adktrace.core.events import Event
from adktrace.core.model import ModelResponse, ToolDeclaration, Usage
from adktrace.runtime.recording.masking import CredentialMasker
from adktrace.runtime.recording.turn_recording import Json
from adktrace.services.journal import ErrorRecord, StateWrites
from adktrace.services.serialization import decode_json, encode_json, get_non_default_fields


def omit_empty(**values: Any) -> Json:
    """Return `values` without those that are None, False or empty."""
    return {name: value for name, value in values.items() if value or type(value) in (int, float)}


def to_plain_json(value: Any) -> Any:
    """Return `value` as dicts, lists and scalars."""
    return decode_json(encode_json(value))


class ValueEncoder:
    """Encodes values, and masks their text and data with `masker`. Names, ids and binary data are not masked."""

    def __init__(self, masker: CredentialMasker) -> None:
        self.masker = masker

    def encode_content(self, content: Content | None) -> Json | None:
        """Encode a message."""
        return None if content is None else {"role": content.role, "parts": list(map(self.encode_part, content.parts))}

    def encode_part(self, part: Part) -> Json:
        """Encode one part of a message, or an artifact."""
        values, mask_json = get_non_default_fields(part, Part), self.masker.mask_json
        if part.text is not None:
            values["text"] = self.masker.mask_text(part.text)
        if part.inline_data is not None:
            values["inline_data"] = self._encode_blob(part.inline_data)
        if part.function_call is not None:
            values["function_call"] = self.encode_call(part.function_call) | omit_empty(id=part.function_call.id)
        if (item := part.function_response) is not None:
            values["function_response"] = {"name": item.name, "response": mask_json(item.response), "id": item.id}
        return values

    def encode_call(self, call: FunctionCall) -> Json:
        """Encode a tool call without its id."""
        values = {"name": call.name, "args": self.masker.mask_json(call.args)}
        if call.malformed_args is not None:
            values["malformed_args"] = self.masker.mask_text(call.malformed_args)
        return values

    def encode_event(self, event: Event) -> Json:
        """Encode an event of the history without its state change, which the recorded state includes."""
        values = get_non_default_fields(event, Event)
        fields = {name: value for name, value in values.items() if not name.startswith(("state_", "content"))}
        return {**to_plain_json(fields), **omit_empty(content=self.encode_content(event.content))}

    def encode_response(self, response: ModelResponse) -> Json:
        """Encode a model's response."""
        values = get_non_default_fields(response, ModelResponse) | {"content": self.encode_content(response.content)}
        return dict(to_plain_json(values))

    def encode_declarations(self, declarations: Sequence[ToolDeclaration]) -> list[Json]:
        """Encode the declarations of tools."""
        return list(self.masker.mask_schema(to_plain_json(declarations)))

    def encode_error(self, error: ErrorRecord | None) -> Json | None:
        """Encode an exception."""
        return None if error is None else dict(self.masker.mask_json(to_plain_json(error)))

    def encode_writes(self, writes: StateWrites | None) -> Json | None:
        """Encode a state change."""
        if writes is None:
            return None
        return omit_empty(
            set=self.masker.mask_json(writes.values),
            removed=sorted(writes.removed_keys),
            temporary=sorted(writes.temporary_keys),
        )

    def _encode_blob(self, blob: Blob) -> Json:
        values = omit_empty(mime_type=blob.mime_type, name=blob.name)
        try:
            return values | {"text": self.masker.mask_text(blob.data.decode())}
        except UnicodeDecodeError:
            return values | {"base64": b64encode(blob.data).decode()}


def decode_part(values: Mapping[str, Any]) -> Part:
    """Decode the result of `ValueEncoder.encode_part`."""
    fields = dict(values)
    if blob := values.get("inline_data"):
        data = blob["text"].encode() if "text" in blob else b64decode(blob["base64"])
        fields["inline_data"] = Blob(data, blob["mime_type"], blob.get("name"))
    if call := values.get("function_call"):
        fields["function_call"] = FunctionCall(**call)
    if response := values.get("function_response"):
        fields["function_response"] = FunctionResponse(**response)
    return Part(**fields)


def decode_content(values: Mapping[str, Any]) -> Content:
    """Decode the result of `ValueEncoder.encode_content`."""
    return Content(values["role"], tuple(map(decode_part, values["parts"])))


def decode_event(values: Mapping[str, Any]) -> Event:
    """Decode the result of `ValueEncoder.encode_event`."""
    fields = _decode_fields(values)
    fields["reported_tasks"] = tuple(values.get("reported_tasks", ()))
    return Event(**fields)


def decode_response(values: Mapping[str, Any]) -> ModelResponse:
    """Decode the result of `ValueEncoder.encode_response`."""
    return ModelResponse(**_decode_fields(values))


def decode_error(values: Mapping[str, Any]) -> ErrorRecord:
    """Decode the result of `ValueEncoder.encode_error`."""
    fields = values.get("model_error_fields")
    return ErrorRecord(values["type"], values["message"], fields and _decode_fields(fields))


def _decode_fields(values: Mapping[str, Any]) -> Json:
    fields = dict(values)
    if "content" in values:
        fields["content"] = decode_content(values["content"])
    if values.get("usage") is not None:
        fields["usage"] = Usage(**values["usage"])
    return fields
