import warnings
from contextlib import ExitStack

import pytest

from adktrace.models.providers import PREFIXES
from tests.models.server import ProviderServer
from tests.models.wire import anthropic, chat, gemini, responses

WIRE_FORMATS = {"chat": chat, "responses": responses, "anthropic": anthropic, "gemini": gemini}


@pytest.fixture(autouse=True)
def no_provider_variables(monkeypatch):
    for provider in PREFIXES.values():
        for name in (provider.url_variable, *provider.key_variables):
            monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def ignored_deprecation_warnings():
    warnings.filterwarnings("ignore", ".* is deprecated by its provider")


@pytest.fixture
def server_factory():
    """A function that starts a mock server for an API name."""
    with ExitStack() as servers:
        yield lambda api: servers.enter_context(ProviderServer(WIRE_FORMATS[api]))


@pytest.fixture(params=WIRE_FORMATS)
def api(request):
    return request.param


@pytest.fixture
def server(server_factory, api):
    return server_factory(api)


@pytest.fixture(params=[False, True], ids=["unary", "streamed"])
def streamed(request):
    return request.param
