"""The model protocol, with its request, response and error types."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from math import isfinite
from operator import attrgetter
from typing import Any, Protocol

from adktrace.core.content import Content
from adktrace.core.frozen_dataclasses import optimize_init
from adktrace.core.immutable import freeze


@optimize_init
@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. Two instances can be added with `+`.

    Attributes:
        input_tokens: All input tokens, including cache reads and cache writes.
        output_tokens: All output tokens, including reasoning.
        cache_read_tokens: The input tokens read from the provider's cache.
        cache_write_tokens: The input tokens written to the provider's cache.
        reasoning_tokens: The output tokens used for reasoning.
        cache_write_1h_tokens: The cache writes with a one-hour lifetime.
        input_audio_tokens: The audio input tokens, including cache reads.
        output_audio_tokens: The audio output tokens.
        cache_audio_read_tokens: The audio tokens read from the cache.
        input_image_tokens: The image input tokens, including cache reads.
        output_image_tokens: The image output tokens.
        cache_image_read_tokens: The image tokens read from the cache.
        input_video_tokens: The video input tokens.
        output_video_tokens: The video output tokens.
        web_searches: The web searches that the provider ran and bills.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_1h_tokens: int = 0
    input_audio_tokens: int = 0
    output_audio_tokens: int = 0
    cache_audio_read_tokens: int = 0
    input_image_tokens: int = 0
    output_image_tokens: int = 0
    cache_image_read_tokens: int = 0
    input_video_tokens: int = 0
    output_video_tokens: int = 0
    web_searches: int = 0

    def __add__(self, other: Usage) -> Usage:
        return sum_usages((self, other))


_get_counts = attrgetter(*(field.name for field in fields(Usage)))


def sum_usages(usages: Sequence[Usage]) -> Usage:
    """Return the total of `usages`."""
    return usages[0] if len(usages) == 1 else Usage(*map(sum, zip(*map(_get_counts, usages), strict=True)))


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    """Generation settings. None selects the provider's default.

    Attributes:
        temperature: The sampling temperature.
        top_p: The probability mass for nucleus sampling.
        max_output_tokens: The maximum number of tokens in the response.
        stop_sequences: The strings that end the response. A single str is one sequence.
        seed: The sampling seed.
        presence_penalty: The penalty for tokens that have already occurred.
        frequency_penalty: The penalty proportional to a token's frequency.
        thinking: True, False, or a reasoning effort such as "low" or "high".
        extra: Provider-specific settings, as JSON.
    """

    temperature: float | None = None
    top_p: float | None = None
    max_output_tokens: int | None = None
    stop_sequences: Sequence[str] = ()
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    thinking: bool | str | None = None
    extra: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        stop_sequences = self.stop_sequences
        object.__setattr__(
            self, "stop_sequences", (stop_sequences,) if isinstance(stop_sequences, str) else tuple(stop_sequences)
        )
        object.__setattr__(self, "extra", freeze(self.extra))


def remove_non_finite_values(schema: Any) -> Any:
    """Return `schema` without defaults and bounds such as `math.inf`, which JSON cannot represent.

    Argument validation still applies them.
    """
    if isinstance(schema, Mapping):
        return {key: remove_non_finite_values(item) for key, item in schema.items() if _is_finite(item)}
    return (
        [remove_non_finite_values(item) for item in schema if _is_finite(item)] if isinstance(schema, list) else schema
    )


def _is_finite(value: Any) -> bool:
    return not isinstance(value, float) or isfinite(value)


@dataclass(frozen=True, slots=True)
class ToolDeclaration:
    """The description of a tool that is sent to a model.

    Attributes:
        name: The tool name.
        description: What the tool does.
        parameters: The JSON schema of its arguments.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", freeze(remove_non_finite_values(self.parameters)))


@dataclass(slots=True)
class ModelRequest:
    """The input of one model call. A before-model callback may assign to the fields; their values are immutable.

    Attributes:
        instruction: The system instruction.
        contents: The conversation, oldest message first.
        tools: The tools that the model may call.
        config: The generation settings.
        output_schema: The JSON schema that the final response must match.
    """

    instruction: str = ""
    contents: Sequence[Content] = ()
    tools: Sequence[ToolDeclaration] = ()
    config: GenerationConfig = GenerationConfig()
    output_schema: Mapping[str, Any] | None = None


@optimize_init
@dataclass(frozen=True, slots=True)
class ModelResponse:
    """The output of one model call.

    Attributes:
        content: The model's message.
        usage: The token counts, or None if the provider reported none.
        finish_reason: "stop", "tool_call", "length", "content_filter" or "error", or None if unknown.
        id: The provider's response id.
        model: The model name that the provider reported.
        time_to_first_chunk: The seconds until the first chunk of a streamed response.
        service_tier: The service tier that served the call, such as "flex", or None if unknown.
        cost_usd: The cost that the provider reported, in US dollars. It takes precedence over the list price.
    """

    content: Content
    usage: Usage | None = None
    finish_reason: str | None = None
    id: str | None = None
    model: str | None = None
    time_to_first_chunk: float | None = None
    service_tier: str | None = None
    cost_usd: float | None = None

    @property
    def text(self) -> str:
        """The text of `content`, excluding reasoning."""
        return self.content.text


class ModelError(Exception):
    """A model call failed. Each argument except `message` is also an attribute.

    Args:
        message: The error message, which is exported in traces.
        retryable: Whether the runtime may retry the call.
        retry_after: The minimum seconds before a retry.
        status: The HTTP status code.
        usage: The tokens that the failed call used.
        provider_message: The provider's error text. It can quote the prompt, so it is not part of `str(error)`.
        usage_incomplete: Whether the provider may bill more than `usage`, as after a timeout.
    """

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        status: int | None = None,
        usage: Usage | None = None,
        provider_message: str | None = None,
        usage_incomplete: bool = False,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.status = status
        self.usage = usage
        self.provider_message = provider_message
        self.usage_incomplete = usage_incomplete


TextSink = Callable[[str], Awaitable[None]]
"""An async function that receives each text chunk of a streamed response."""


class Model(Protocol):
    """The protocol that a language model implements. It may also have `server_address`, a host and a port."""

    @property
    def name(self) -> str:
        """The model name, as exported in spans and metrics."""

    @property
    def provider(self) -> str:
        """The provider's name in the OpenTelemetry GenAI conventions, such as "openai"."""

    async def generate(self, request: ModelRequest, on_text: TextSink | None = None) -> ModelResponse:
        """Make one attempt at a model call, without retries.

        Args:
            request: The instruction, conversation, tools and settings.
            on_text: If not None, the response is streamed, and this is awaited with each text chunk.

        Returns:
            The complete response.

        Raises:
            ModelError: If the call fails.
        """
