"""The adapter for model providers. It imports no provider library until its first call."""

import threading
from typing import TYPE_CHECKING

from adktrace.core.model import Model, ModelError, ModelRequest, ModelResponse, TextSink
from adktrace.core.text import parse_server_address, strip_quotes
from adktrace.core.threads import run_in_thread
from adktrace.models.providers import PREFIXES, find_endpoint, parse_model_name, resolve_url

if TYPE_CHECKING:
    from adktrace.models.client import Connection

# Two threads that import the same libraries concurrently can each see a partially initialized module.
_import_lock = threading.Lock()


class ProviderModel:
    """A model of OpenAI, Anthropic or Google, or a model on an OpenAI-compatible server.

    Args:
        name: A model name such as "gemini-2.5-flash", optionally with a provider prefix such as "openai:".
        base_url: The URL of the API. By default, the provider's environment variable is read at the first call.
        api_key: The API key. By default, the provider's environment variable is read at the first call, unless
            `base_url` points to another server.
        provider: The name of the provider that serves the model, such as "vllm" or "groq". It appears in spans and
            selects the price. It does not select the API.

    Attributes:
        name: The model name without its prefix.
        provider: The provider name in the OpenTelemetry GenAI conventions.

    Raises:
        TypeError: If `provider` is not a str.
        ValueError: If the provider cannot be determined from `name`.
    """

    def __init__(
        self, name: str, base_url: str | None = None, api_key: str | None = None, *, provider: str | None = None
    ) -> None:
        self._prefix, self.name = parse_model_name(name, has_base_url=bool(base_url))
        if not isinstance(provider, str | None):
            raise TypeError(f"provider must be a str or None, got {type(provider).__name__}.")
        self.provider = strip_quotes(provider or "") or PREFIXES[self._prefix].name
        self._base_url = base_url
        self._api_key = api_key
        self._connection: Connection | None = None

    def __repr__(self) -> str:
        return f"ProviderModel('{self._prefix}:{self.name}')"

    @property
    def server_address(self) -> tuple[str, int] | None:
        """The host and port of the API, or None if its URL is invalid."""
        if self._connection is not None:
            return self._connection.server_address
        return parse_server_address(resolve_url(self._prefix, self._base_url))

    async def generate(self, request: ModelRequest, on_text: TextSink | None = None) -> ModelResponse:
        """Make one attempt at a model call, without retries.

        Args:
            request: The instruction, conversation, tools and settings.
            on_text: If not None, the response is streamed, and this is awaited with each text chunk.

        Returns:
            The complete response.

        Raises:
            ModelError: If the call fails, or the API key or the provider's extra is missing.
        """
        connection = self._connection or await run_in_thread(self._get_or_create_connection)
        return await connection.generate(request, on_text)

    def _get_or_create_connection(self) -> Connection:
        with _import_lock:
            if self._connection is None:
                endpoint = find_endpoint(self._prefix, self.name, self._base_url, self._api_key)
                try:
                    from adktrace.models.client import Connection

                    self._connection = Connection(endpoint)
                except ImportError as error:
                    extra = PREFIXES[self._prefix].extra
                    raise ModelError(
                        f'The model {self.name} requires an extra: pip install "adktrace[{extra}]"'
                    ) from error
            return self._connection


def resolve_model(name: str) -> Model:
    """Return the model for a `name` such as "gemini-2.5-flash" or "anthropic:claude-sonnet-4-5"."""
    return ProviderModel(name)
