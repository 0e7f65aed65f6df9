"""Provider clients, and one attempt at a model call."""

from time import perf_counter
from typing import Any

import anyio
from pydantic_ai import direct
from pydantic_ai import messages as ai
from pydantic_ai.models import Model, StreamedResponse

from adktrace.core.model import ModelRequest, ModelResponse, TextSink
from adktrace.core.text import parse_server_address
from adktrace.models.errors import to_model_error
from adktrace.models.http import TIMEOUT, MultiLoopClient, close_responses_on_exit
from adktrace.models.providers import OPENAI_NAMES, Endpoint
from adktrace.models.requests import to_messages, to_parameters, to_settings
from adktrace.models.responses import get_refusal, to_response, to_usage


def build_client(endpoint: Endpoint) -> Model:
    """Create the client for `endpoint`, with retries and tracing disabled. Call it in a thread: it is slow."""
    build = {
        "chat": _build_openai_client,
        "responses": _build_openai_client,
        "anthropic": _build_anthropic_client,
        "gemini": _build_gemini_client,
    }[endpoint.api]
    # The libraries defer some imports until first use, which would block the event loop.
    anyio.run(anyio.sleep, 0)
    return build(endpoint)


def _build_openai_client(endpoint: Endpoint) -> Model:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel, OpenAIResponsesModelSettings
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai import OpenAIProvider

    from adktrace.models.openai_chat import ChatModel

    client = AsyncOpenAI(
        base_url=endpoint.url, api_key=endpoint.key, max_retries=0, timeout=TIMEOUT, http_client=MultiLoopClient()
    )
    provider = OpenAIProvider(openai_client=client)
    # JSON mode allows only an object, and on many servers it disables tool calls.
    profile = OpenAIModelProfile(supports_json_object_output=False)
    if endpoint.api == "responses":
        # Every request contains the full history, so OpenAI does not need to store it.
        settings = OpenAIResponsesModelSettings(openai_store=False)
        return OpenAIResponsesModel(endpoint.model, provider=provider, profile=profile, settings=settings)

    profile["openai_chat_streaming_requires_finish_reason"] = True
    # Some servers send cumulative usage in every chunk, and some exclude reasoning from completion_tokens.
    profile["openai_chat_streaming_repeats_usage_totals"] = True
    profile["openai_chat_completion_tokens_omit_reasoning"] = True
    if not OPENAI_NAMES.match(endpoint.model):
        # Other servers silently ignore unknown fields.
        profile["openai_chat_supports_max_completion_tokens"] = False
        profile["native_output_requires_schema_in_instructions"] = True
        profile["supports_thinking"] = True
        # Many chat templates allow only one system message.
        profile["openai_chat_supports_multiple_system_messages"] = False
    return ChatModel(endpoint.model, provider=provider, profile=profile)


def _build_anthropic_client(endpoint: Endpoint) -> Model:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    client = AsyncAnthropic(
        base_url=endpoint.url,
        api_key=endpoint.key,
        max_retries=0,
        timeout=TIMEOUT,
        http_client=MultiLoopClient(),
        open_telemetry=False,
    )
    return AnthropicModel(endpoint.model, provider=AnthropicProvider(anthropic_client=client))


def _build_gemini_client(endpoint: Endpoint) -> Model:
    from google.genai import Client
    from google.genai.types import HttpOptions, HttpRetryOptions
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    options = HttpOptions(
        base_url=endpoint.url,
        api_version="v1beta",
        retry_options=HttpRetryOptions(attempts=1),
        httpx_async_client=MultiLoopClient(),
    )
    client = Client(vertexai=False, api_key=endpoint.key, http_options=options)
    return GoogleModel(endpoint.model.removeprefix("models/"), provider=GoogleProvider(client=client))


class _TextSinkError(Exception):
    """Wraps an exception from `on_text`, so that it is not converted to a ModelError."""


class Connection:
    """A provider client for one endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._client = build_client(endpoint)
        self.server_address = parse_server_address(endpoint.url)

    async def generate(self, request: ModelRequest, on_text: TextSink | None) -> ModelResponse:
        """Send `request` once, streaming to `on_text` unless it is None. Raise ModelError if the call fails."""
        stream = time_to_first_chunk = None
        try:
            arguments = self._build_arguments(request)
            async with close_responses_on_exit():
                if on_text is None:
                    provider_response = await direct.model_request(**arguments)
                else:
                    start = perf_counter()
                    async with direct.model_request_stream(**arguments) as stream:
                        await _forward_text(stream, on_text)
                    provider_response, time_to_first_chunk = stream.get(), stream.time_to_first_chunk(start)
        except _TextSinkError as sink_error:
            failure: Exception = sink_error.args[0]
        except Exception as error:  # noqa: BLE001 - any library exception can quote the prompt
            failure = to_model_error(
                error, self._endpoint, to_usage(stream.usage) if stream else None, stream is not None
            )
        else:
            response = to_response(provider_response, request, self._endpoint, time_to_first_chunk)
            if on_text is not None and (refusal := get_refusal(provider_response)):
                await on_text(refusal)
            return response
        # Raised outside the except block to avoid chaining the library's exception, which can quote the prompt.
        raise failure

    def _build_arguments(self, request: ModelRequest) -> dict[str, Any]:
        return {
            "model": self._client,
            "messages": to_messages(request.contents, self._endpoint, self._client.system),
            "model_settings": to_settings(request.config, self._endpoint),
            "model_request_parameters": to_parameters(request, self._endpoint, self._client.profile),
            "instrument": False,
        }


async def _forward_text(stream: StreamedResponse, on_text: TextSink) -> None:
    async for event in stream:
        match event:
            case ai.PartStartEvent(part=ai.TextPart(content=text)) if text:
                pass
            case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)) if text:
                pass
            case _:
                continue
        try:
            await on_text(text)
        except Exception as error:  # noqa: BLE001 - `generate` unwraps and raises it
            raise _TextSinkError(error) from None
