"""Resolution of model names, API keys and base URLs."""

import pytest

from adktrace.core.model import ModelError
from adktrace.models import ProviderModel, resolve_model
from adktrace.models.providers import PREFIXES, find_endpoint
from tests.models.helpers import generate_response
from tests.models.server import KEY, MockResponse


@pytest.mark.parametrize(
    ("text", "provider", "name"),
    [
        ("gemini-2.5-flash", "gcp.gemini", "gemini-2.5-flash"),
        ("google:gemma-3", "gcp.gemini", "gemma-3"),
        ("claude-haiku-4-5", "anthropic", "claude-haiku-4-5"),
        (" Anthropic: claude-haiku-4-5\n", "anthropic", "claude-haiku-4-5"),
        ("gpt-4o", "openai", "gpt-4o"),
        ("o3", "openai", "o3"),
        ("ft:gpt-4o:shop::1", "openai", "ft:gpt-4o:shop::1"),
        ("openai:llama3.2:3b", "openai", "llama3.2:3b"),
    ],
)
def test_model_name_resolves_to_provider(text, provider, name):
    model = resolve_model(text)
    assert (model.provider, model.name) == (provider, name)


@pytest.mark.parametrize("text", ["", "openai:", "llama3", "antropic:claude-haiku-4-5"])
def test_unresolvable_name_error_shows_valid_formats(text):
    with pytest.raises(ValueError, match=r"anthropic:NAME.*OPENAI_BASE_URL"):
        resolve_model(text)


@pytest.mark.parametrize(
    ("prefix", "variable"),
    [("openai", "OPENAI_API_KEY"), ("anthropic", "ANTHROPIC_API_KEY"), ("google", "GEMINI_API_KEY")],
)
def test_missing_key_error_names_variable(prefix, variable, monkeypatch):
    monkeypatch.setenv(variable, " ")
    with pytest.raises(ModelError, match=variable) as exc_info:
        find_endpoint(prefix, "model", None, None)
    assert not exc_info.value.retryable


@pytest.mark.parametrize(
    ("prefix", "url", "api"),
    [
        ("openai", None, "responses"),
        ("openai", "https://eu.api.openai.com/v1", "responses"),
        ("openai", "https://api.openai.com.example/v1", "chat"),
        ("openai-chat", None, "chat"),
    ],
)
def test_responses_api_is_default_only_for_openai_hosts(prefix, url, api):
    assert find_endpoint(prefix, "gpt-4o", url, KEY).api == api


@pytest.mark.parametrize("template", ['"{}"', "\ufeff{}\r\n", " '{}' "])
def test_settings_ignore_quotes_whitespace_and_bom(template, monkeypatch):
    url = "http://127.0.0.1:1/v1"
    expected = find_endpoint("openai", "model", url, KEY)
    assert find_endpoint("openai", "model", template.format(url), template.format(KEY)) == expected
    monkeypatch.setenv("OPENAI_BASE_URL", template.format(url))
    monkeypatch.setenv("OPENAI_API_KEY", template.format(KEY))
    endpoint = find_endpoint("openai", "model", None, None)
    assert (endpoint.url, endpoint.key) == (url, KEY)
    assert repr(resolve_model(template.format("claude-haiku-4-5"))) == "ProviderModel('anthropic:claude-haiku-4-5')"


async def test_environment_is_read_at_first_call(server, monkeypatch):
    name = server.wire.NAME if server.wire.NAME != "llama3.2:3b" else "openai:llama3.2:3b"
    model = resolve_model(name)
    provider = next(provider for provider in PREFIXES.values() if provider.name == model.provider)
    monkeypatch.setenv(provider.url_variable, f"{server.url}/ ")
    monkeypatch.setenv(provider.key_variables[-1], f'"{KEY}"\r\n')
    server.enqueue(MockResponse(("Hi",)))

    assert (await generate_response(model)).text == "Hi"
    assert server.received[0].path.startswith(server.wire.PATH)
    assert server.received[0].headers[server.wire.KEY_HEADER].endswith(KEY)


async def test_compatible_server_requires_no_key_or_prefix(server_factory, monkeypatch):
    server = server_factory("chat")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.enqueue(MockResponse(("Hi",)))
    assert (await generate_response(resolve_model("Qwen/Qwen3-8B"))).text == "Hi"


async def test_environment_key_is_not_sent_to_other_server(server, monkeypatch):
    for provider in PREFIXES.values():
        monkeypatch.setenv(provider.key_variables[0], KEY)
    server.enqueue(MockResponse(("Hi",)))
    await generate_response(ProviderModel(server.wire.NAME, base_url=server.url))
    assert KEY not in str(server.received[0].headers)


@pytest.mark.parametrize("url", ["localhost:8000/v1", "http://", "http://localhost:port/v1"])
async def test_invalid_base_url_raises_model_error(url):
    with pytest.raises(ModelError, match="base_url must be an absolute http or https URL"):
        await generate_response(ProviderModel("local", base_url=url))


async def test_invalid_key_is_not_included_in_error(server_factory):
    model = ProviderModel("local", base_url=server_factory("chat").url, api_key=f"{KEY}\nmore")
    with pytest.raises(ModelError, match="line break") as exc_info:
        await generate_response(model)
    assert KEY not in f"{exc_info.value} {model!r}"
