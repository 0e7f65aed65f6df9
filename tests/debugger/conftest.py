import random

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require_program
from tests.support.sidecar import SidecarProcess

TIMEOUT_MS = 60_000


# Not session-scoped: Playwright keeps an event loop running, which conflicts with async tests.
@pytest.fixture(scope="package")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    chromium = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, CSP violation, dialog, 5xx status or request to another host."""
    context = browser.new_context(viewport={"width": 1440, "height": 900})
    context.set_default_timeout(TIMEOUT_MS)
    page, errors = context.new_page(), []
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url))
    page.on("response", lambda response: response.status >= 500 and errors.append(response.url))
    yield page
    context.close()
    assert errors == []


@pytest.fixture(scope="package")
def sidecar(tmp_path_factory):
    """A shared sidecar. Each test uses its own service name or ids."""
    with SidecarProcess(tmp_path_factory.mktemp("sidecar"), "--jaeger-url", "http://127.0.0.1:16686/") as process:
        yield process


@pytest.fixture
def rng(request):
    return random.Random(request.node.nodeid)
