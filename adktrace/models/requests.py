"""Conversion of a ModelRequest to pydantic-ai messages, parameters and settings.

Lone surrogates are replaced in every string, because one in the history would fail every later call of the session.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, cast

from pydantic_ai import messages as ai
from pydantic_ai.messages import InstructionPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from adktrace.core.content import Content, Part
from adktrace.core.model import GenerationConfig, ModelRequest
from adktrace.core.text import replace_surrogates, replace_surrogates_in_json
from adktrace.models.blobs import to_user_content
from adktrace.models.identifiers import CallIdMapper, to_tool_name
from adktrace.models.provider_data import restore_provider_fields
from adktrace.models.providers import Endpoint
from adktrace.models.schemas import has_additional_properties, is_recursive, to_schema

# Providers reject a request without a user message, as in a system-initiated turn or a later iteration of a loop agent.
_CONTINUE_PROMPT = "Continue as your instructions say."


def to_messages(contents: Sequence[Content], endpoint: Endpoint, system: str) -> list[ai.ModelMessage]:
    """Convert `contents` to alternating messages that start and end with a user message.

    `system` is pydantic-ai's name for the provider.
    """
    # Compatible servers accept any id, and some require their ids unchanged.
    call_ids = CallIdMapper(strict=endpoint.api != "chat")
    messages: list[ai.ModelMessage] = []
    # A callback that adds few-shot examples may use the role "assistant".
    for is_model_message, group in groupby(contents, lambda content: content.role in ("model", "assistant")):
        parts = [part for content in group for part in content.parts]
        message = (
            _to_response_message(parts, endpoint, system, call_ids)
            if is_model_message
            else _to_request_message(parts, endpoint, call_ids)
        )
        if message.parts:
            messages.append(message)
    if not messages or isinstance(messages[0], ai.ModelResponse):
        messages.insert(0, ai.ModelRequest.user_text_prompt(_CONTINUE_PROMPT))
    if isinstance(messages[-1], ai.ModelResponse):
        messages.append(ai.ModelRequest.user_text_prompt(_CONTINUE_PROMPT))
    return messages


def _to_request_message(parts: list[Part], endpoint: Endpoint, call_ids: CallIdMapper) -> ai.ModelRequest:
    message_parts: list[ai.ModelRequestPart] = []
    prompt: list[str | ai.BinaryContent] = []
    for part in parts:
        if result := part.function_response:
            name = to_tool_name(result.name, endpoint.api)
            message_parts.append(
                ai.ToolReturnPart(name, replace_surrogates_in_json(result.response), call_ids.map_result_id(result.id))
            )
        elif part.inline_data:
            prompt.append(to_user_content(part.inline_data, endpoint.api))
        elif _has_text(part):
            prompt.append(replace_surrogates(part.text or ""))
    if prompt:
        # Tool results must directly follow their calls, so the prompt is last. Some servers accept only a string.
        texts = [item for item in prompt if isinstance(item, str)]
        message_parts.append(ai.UserPromptPart("\n\n".join(texts) if len(texts) == len(prompt) else prompt))
    return ai.ModelRequest(message_parts)


def _to_response_message(
    parts: list[Part], endpoint: Endpoint, system: str, call_ids: CallIdMapper
) -> ai.ModelResponse:
    call_ids.start_message()
    message_parts: list[ai.ModelResponsePart] = []
    for part in parts:
        provider_fields = restore_provider_fields(part, endpoint, system)
        if call := part.function_call:
            name = to_tool_name(call.name, endpoint.api)
            message_parts.append(
                ai.ToolCallPart(
                    name, replace_surrogates_in_json(call.args), call_ids.map_call_id(call.id), **provider_fields
                )
            )
        elif blob := part.inline_data:
            if endpoint.api == "gemini":
                message_parts.append(
                    ai.FilePart(ai.BinaryContent(blob.data, media_type=blob.mime_type), **provider_fields)
                )
        elif part.thought:
            # Reasoning is sent only to the endpoint that generated it.
            if provider_fields:
                message_parts.append(ai.ThinkingPart(replace_surrogates(part.text or ""), **provider_fields))
        elif provider_fields or _has_text(part):
            message_parts.append(ai.TextPart(replace_surrogates(part.text or ""), **provider_fields))
    if all(isinstance(part, ai.ThinkingPart) for part in message_parts):
        # The response was truncated during reasoning. Providers reject a message that has only reasoning.
        message_parts.clear()
    return ai.ModelResponse(message_parts, provider_name=system)


def _has_text(part: Part) -> bool:
    return bool(part.text and not part.text.isspace())


def to_parameters(request: ModelRequest, endpoint: Endpoint, profile: ModelProfile) -> ModelRequestParameters:
    """Convert the instruction, tools and output schema of `request`."""
    parameters = ModelRequestParameters(
        instruction_parts=[InstructionPart(replace_surrogates(request.instruction))]
        if request.instruction.strip()
        else [],
        function_tools=[
            ToolDefinition(
                name=to_tool_name(tool.name, endpoint.api),
                description=replace_surrogates(tool.description),
                parameters_json_schema=to_schema(tool.parameters),
            )
            for tool in request.tools
        ],
    )
    if request.output_schema is None:
        return parameters
    schema = to_schema(request.output_schema)
    is_enforced = _can_enforce_schema(schema, bool(request.tools), endpoint, profile)
    return replace(
        parameters, output_mode="native" if is_enforced else "prompted", output_object=OutputObjectDefinition(schema)
    )


def _can_enforce_schema(schema: dict[str, Any], has_tools: bool, endpoint: Endpoint, profile: ModelProfile) -> bool:
    """Return whether the provider can enforce `schema`. Otherwise it is added to the instruction."""
    if not profile.get("supports_json_schema_output"):
        return False
    if endpoint.api == "gemini":
        return not has_tools or bool(profile.get("google_supports_tool_combination"))
    if endpoint.api == "anthropic" and (has_additional_properties(schema) or is_recursive(schema)):
        # Anthropic rejects recursion and forbids additional properties, so a dict field would always be empty.
        return False
    if endpoint.api == "chat" and has_tools:
        # Many servers enforce the schema on every response, which prevents tool calls.
        return False
    return schema.get("type") == "object"


_PROVIDER_SETTING_PREFIXES = ("openai_", "anthropic_", "google_")


def to_settings(config: GenerationConfig, endpoint: Endpoint) -> ModelSettings:
    """Convert `config`. Keys of `config.extra` that pydantic-ai does not define go into the request body."""
    options = {
        "temperature": config.temperature,
        "top_p": config.top_p,
        "max_tokens": config.max_output_tokens,
        "stop_sequences": list(config.stop_sequences) or None,
        "seed": config.seed,
        "presence_penalty": config.presence_penalty,
        "frequency_penalty": config.frequency_penalty,
        "thinking": config.thinking,
        # Otherwise the library prepends a paragraph to the instruction for some models.
        "framing_announcement": "never",
    }
    settings: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    body: dict[str, Any] = {}
    for name, value in replace_surrogates_in_json(config.extra or {}).items():
        # The library would drop an unknown setting, so it is sent in the body for the server to validate.
        (settings if _is_library_setting(name, endpoint) else body)[name] = value
    if body:
        settings["extra_body"] = body | settings.get("extra_body", {})
    if endpoint.api == "anthropic" and settings.keys() & {"temperature", "top_p", "top_k"}:
        # Later versions of the API have no sampling settings.
        settings["extra_headers"] = {"anthropic-version": "2023-06-01"} | settings.get("extra_headers", {})
    return cast(ModelSettings, settings)


def _is_library_setting(name: str, endpoint: Endpoint) -> bool:
    if name == "top_k":
        return endpoint.api != "chat"
    return name in ModelSettings.__annotations__ or name.startswith(_PROVIDER_SETTING_PREFIXES)
