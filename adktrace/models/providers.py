"""Resolution of a model name to a provider and an endpoint."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from adktrace.core.model import ModelError
from adktrace.core.text import parse_server_address, strip_quotes


@dataclass(frozen=True, slots=True)
class Provider:
    """A provider's package extra, default URL and environment variables."""

    name: str
    """The provider name in the OpenTelemetry GenAI conventions."""
    extra: str
    url: str
    url_variable: str
    key_variables: tuple[str, ...]


OPENAI = Provider("openai", "openai", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",))
ANTHROPIC = Provider(
    "anthropic", "anthropic", "https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",)
)
GOOGLE = Provider(
    "gcp.gemini",
    "google",
    "https://generativelanguage.googleapis.com",
    "GOOGLE_GEMINI_BASE_URL",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
)

PREFIXES = {
    "openai": OPENAI,
    "openai-chat": OPENAI,
    "openai-responses": OPENAI,
    "anthropic": ANTHROPIC,
    "google": GOOGLE,
    "gemini": GOOGLE,
}

OPENAI_NAMES = re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt-|o\d+(-|:|$))")


def parse_model_name(text: str, has_base_url: bool) -> tuple[str, str]:
    """Split `text` into a key of `PREFIXES` and the provider's model name, or raise ValueError."""
    text = strip_quotes(text)
    prefix, colon, name = text.partition(":")
    if colon and prefix.lower() in PREFIXES:
        prefix, name = prefix.lower(), name.strip()
    else:
        # Other colons belong to the name, as in "llama3.2:3b".
        prefix, name = _infer_prefix(text, has_base_url), text
    if not prefix or not name:
        raise ValueError(
            f'Cannot determine the provider of model {text!r}. Write "openai:NAME", "anthropic:NAME" or "google:NAME". '
            "For an OpenAI-compatible server, set OPENAI_BASE_URL or use ProviderModel(name, base_url=...)."
        )
    return prefix, name


def _infer_prefix(name: str, has_base_url: bool) -> str:
    if name.startswith(("gemini-", "models/gemini-")):
        return "google"
    if name.startswith("claude-"):
        return "anthropic"
    return "openai" if has_base_url or os.environ.get(OPENAI.url_variable) or OPENAI_NAMES.match(name) else ""


Api = Literal["chat", "responses", "anthropic", "gemini"]


@dataclass(frozen=True, slots=True)
class Endpoint:
    """The API, URL and key for the calls of one model."""

    api: Api
    model: str
    host: str
    key_source: str
    """The argument or environment variables that supply the key, for error messages."""
    url: str = field(repr=False)
    key: str = field(repr=False)

    @property
    def origin(self) -> str:
        """The tag of provider data, which only the API and host that issued it accept."""
        return f"{self.api}@{self.host}"


def resolve_url(prefix: str, base_url: str | None) -> str:
    """Return `base_url`, or else the URL in the environment variable of the provider `prefix`, or its default."""
    provider = PREFIXES[prefix]
    return strip_quotes(base_url or _read_environment_variable(provider.url_variable) or provider.url)


def find_endpoint(prefix: str, model: str, base_url: str | None, api_key: str | None) -> Endpoint:
    """Resolve the endpoint from the arguments and the environment, or raise ModelError for an invalid URL or key."""
    provider = PREFIXES[prefix]
    url, default_url = resolve_url(prefix, base_url), resolve_url(prefix, None)
    host, port = _parse_host_and_port(url, "base_url" if base_url else provider.url_variable)
    is_official = url.startswith("https:") and f".{host}".endswith(f".{urlsplit(provider.url).hostname}")

    key, key_source = strip_quotes(api_key or ""), "ProviderModel(api_key=...)"
    # A key from the environment is sent only to the provider or to the server in `url_variable`.
    if not key and (is_official or (host, port) == _parse_host_and_port(default_url, provider.url_variable)):
        key = next(filter(None, map(_read_environment_variable, provider.key_variables)), "")
        key_source = " or ".join(provider.key_variables)
    if not key and is_official:
        raise ModelError(
            f"The model {model} requires an API key. Set {key_source}, or use ProviderModel(name, api_key=...)."
        )
    if not (key.isascii() and key.isprintable()):
        raise ModelError(f"The API key in {key_source} contains a line break or a non-ASCII character. Copy it again.")
    # The client libraries require a key even for a server without authentication.
    return Endpoint(_select_api(prefix, provider, is_official), model, host, key_source, url, key or "none")


def _select_api(prefix: str, provider: Provider, is_official: bool) -> Api:
    if provider is GOOGLE:
        return "gemini"
    if provider is ANTHROPIC:
        return "anthropic"
    # OpenAI's reasoning models support tools only in the Responses API, which few other servers implement.
    return "responses" if prefix == "openai-responses" or (prefix == "openai" and is_official) else "chat"


def _read_environment_variable(name: str) -> str:
    return strip_quotes(os.environ.get(name, ""))


def _parse_host_and_port(url: str, source: str) -> tuple[str, int]:
    if server_address := parse_server_address(url):
        return server_address
    # The value is not quoted, because a URL can contain credentials.
    raise ModelError(f"{source} must be an absolute http or https URL, such as http://localhost:8000/v1.")
