"""Conversion of a pydantic-ai response to a ModelResponse."""

import json
from collections.abc import Sequence
from contextlib import suppress

from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage

from adktrace.core.content import Blob, Content, FunctionCall, Part
from adktrace.core.model import ModelError, ModelRequest, ModelResponse, ToolDeclaration, Usage
from adktrace.models.identifiers import to_tool_name
from adktrace.models.provider_data import extract_provider_data
from adktrace.models.providers import Endpoint
from adktrace.semconv.attributes import USAGE_DETAILS

# Finish reasons of compatible servers that the library does not map.
_FINISH_REASONS = {
    "error": "error",
    "abort": "error",
    "insufficient_system_resource": "error",
    "model_length": "length",
}


def to_response(
    response: ai.ModelResponse, request: ModelRequest, endpoint: Endpoint, time_to_first_chunk: float | None
) -> ModelResponse:
    """Convert `response`, or raise a retryable ModelError if it is incomplete or ended with an error."""
    code = (response.provider_details or {}).get("finish_reason", response.finish_reason)
    usage, reason = to_usage(response.usage), response.finish_reason or _FINISH_REASONS.get(str(code))
    if reason == "error":
        # Such as Gemini's MALFORMED_FUNCTION_CALL, which a retry often resolves. Any preceding text is discarded.
        raise ModelError(
            f"{endpoint.model} ended its response with an error ({code}).",
            retryable=True,
            usage=usage,
            usage_incomplete=usage is None,
        )
    if reason is None and (response.state == "incomplete" or not response.parts):
        raise ModelError(
            f"The response of {endpoint.model} is missing or incomplete.",
            retryable=True,
            usage=usage,
            usage_incomplete=usage is None or response.state == "incomplete",
        )

    truncated_part = response.parts[-1] if response.parts and reason == "length" else None
    parts = [
        part
        for provider_part in response.parts
        if (part := _to_part(provider_part, request.tools, endpoint, provider_part is truncated_part))
    ]
    if refusal := get_refusal(response):
        parts.append(Part(text=refusal))
    content = Content("model", parts)

    if reason == "stop" and content.function_calls:
        reason = "tool_call"
    return ModelResponse(
        content,
        usage,
        reason,
        response.provider_response_id,
        response.model_name or None,
        time_to_first_chunk,
        _get_service_tier(response, request),
        None if response.usage.cost is None else float(response.usage.cost),
    )


def _get_service_tier(response: ai.ModelResponse, request: ModelRequest) -> str | None:
    """Return the tier that `response` reports, or else the tier in the settings of `request`."""
    details = response.provider_details or {}
    tier = details.get("speed") or details.get("service_tier") or (request.config.extra or {}).get("service_tier")
    return tier if isinstance(tier, str) else None


def get_refusal(response: ai.ModelResponse) -> str:
    """Return the refusal text of `response`, which providers send in a separate field, or ""."""
    return (response.provider_details or {}).get("refusal") or ""


def to_usage(usage: RequestUsage) -> Usage | None:
    """Convert `usage`, or return None if it has no token counts."""
    # Every call uses tokens, so zeros mean that the server omitted the counts.
    if not (usage.input_tokens or usage.output_tokens):
        return None
    return Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.output_reasoning_tokens or usage.details.get("reasoning_tokens", 0),
        **{name: getattr(usage, name, 0) for name in USAGE_DETAILS},
    )


def _to_part(
    part: ai.ModelResponsePart, tools: Sequence[ToolDeclaration], endpoint: Endpoint, is_truncated: bool
) -> Part | None:
    provider_data = extract_provider_data(part, endpoint)
    match part:
        case ai.TextPart() | ai.ThinkingPart() if part.content or provider_data:
            return Part(text=part.content, thought=isinstance(part, ai.ThinkingPart), provider_data=provider_data)
        case ai.ToolCallPart():
            declared_names = (tool.name for tool in tools if to_tool_name(tool.name, endpoint.api) == part.tool_name)
            return Part(
                function_call=_to_function_call(part, next(declared_names, part.tool_name), is_truncated),
                provider_data=provider_data,
            )
        case ai.FilePart():
            return Part(inline_data=Blob(part.content.data, part.content.media_type), provider_data=provider_data)
    return None


def _to_function_call(call: ai.ToolCallPart, name: str, is_truncated: bool) -> FunctionCall:
    raw_args = call.args.strip() if isinstance(call.args, str) else call.args
    # At the token limit, only valid JSON text proves that the arguments are complete.
    if not is_truncated or (raw_args and isinstance(raw_args, str)):
        with suppress(ValueError, TypeError, RecursionError):
            args = json.loads(raw_args) if raw_args and isinstance(raw_args, str) else raw_args or {}
            if isinstance(args, dict):
                return FunctionCall(name, args, call.tool_call_id)
    text = raw_args if isinstance(raw_args, str) else json.dumps(raw_args or {})
    return FunctionCall(name, id=call.tool_call_id, malformed_args=text or "{")
