"""Workarounds for Chat Completions responses of OpenAI-compatible servers that pydantic-ai would misparse."""

import re
from collections.abc import AsyncIterator
from typing import Any

from openai.types import CompletionUsage
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.openai import LenientChatCompletion, OpenAIChatModel, OpenAIStreamedResponse
from pydantic_ai.profiles import DEFAULT_THINKING_TAGS

from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR, parse_cost

# Noncharacters, which Unicode reserves for internal use.
_ESCAPED_TAG = "\ufdd0\ufdd1"


class _NormalizedStream(OpenAIStreamedResponse):
    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        async for chunk in super().validate_chunks():
            _normalize_usage(chunk.usage)
            yield chunk


class ChatModel(OpenAIChatModel):
    """An OpenAIChatModel that normalizes usage and preserves thinking tags inside the response text."""

    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        """The stream class, which normalizes the usage of each chunk."""
        return _NormalizedStream

    async def request(self, *args: Any, **options: Any) -> ModelResponse:
        """Send the request, and restore the tags that `validate_completion` escaped."""
        response = await super().request(*args, **options)
        for part in response.parts:
            if isinstance(part, TextPart):
                part.content = part.content.replace(_ESCAPED_TAG, self._thinking_tags[0])
        return response

    def validate_completion(self, response: ChatCompletion) -> LenientChatCompletion:
        """Normalize the usage of `response`, validate it and escape its non-leading thinking tags."""
        _normalize_usage(response.usage)
        completion = super().validate_completion(response)
        for choice in completion.choices:
            if choice.message.content:
                choice.message.content = _escape_quoted_tags(choice.message.content, *self._thinking_tags)
        return completion

    @property
    def _thinking_tags(self) -> tuple[str, str]:
        return self.profile.get("thinking_tags", DEFAULT_THINKING_TAGS)


def _escape_quoted_tags(text: str, start_tag: str, end_tag: str) -> str:
    """Escape each `start_tag` after the leading reasoning block, as the library would extract every block."""
    if not start_tag or start_tag not in text:
        return text
    match = re.match(rf"(\s*{re.escape(start_tag)}.*?({re.escape(end_tag)}|\Z))+", text, re.DOTALL)
    reasoning = match[0] if match else ""
    if reasoning and not reasoning.endswith(end_tag):
        return reasoning + end_tag
    return reasoning + text[len(reasoning) :].replace(start_tag, _ESCAPED_TAG)


def _normalize_usage(usage: CompletionUsage | None) -> None:
    if not isinstance(usage, CompletionUsage):
        return
    # The library rejects the entire response if one count is missing.
    usage.prompt_tokens = usage.prompt_tokens or 0
    usage.completion_tokens = usage.completion_tokens or 0
    token_sum = usage.prompt_tokens + usage.completion_tokens
    usage.total_tokens = usage.total_tokens or token_sum
    # xAI excludes reasoning from completion_tokens, which is detectable only from total_tokens.
    reasoning = getattr(usage.completion_tokens_details, "reasoning_tokens", None)
    if reasoning and usage.total_tokens == token_sum + reasoning:
        usage.completion_tokens += reasoning
    if cost := _parse_reported_cost(fields := usage.model_extra or {}):
        # For a generic server, the library reads a cost only from the field of its own gateway.
        fields.setdefault("logfire_ai_gateway", {"cost": cost / PICODOLLARS_PER_DOLLAR})


def _parse_reported_cost(fields: dict[str, Any]) -> int | None:
    """Return the picodollars in the `usage` fields of OpenRouter and similar gateways, or None."""
    cost = parse_cost(fields.get("cost"))
    if cost is None or not fields.get("is_byok"):
        return cost
    # With the user's own provider key, `cost` is only the gateway's fee.
    details = fields.get("cost_details")
    upstream_cost = parse_cost(details.get("upstream_inference_cost")) if isinstance(details, dict) else None
    return None if upstream_cost is None else cost + upstream_cost
