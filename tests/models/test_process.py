"""The adapter's effects on its process: imports, event loops, spans and output."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models.conftest import WIRE_FORMATS
from tests.models.helpers import generate_response
from tests.models.server import MockResponse

LIBRARIES = ["pydantic_ai", "openai", "anthropic", "google.genai", "httpx2"]
PREAMBLE = """
import asyncio, json, sys, threading
from adktrace.core.model import ModelError, ModelRequest
from adktrace.models import ProviderModel
servers, libraries = json.loads(sys.argv[1])
models = [ProviderModel(name, url) for name, url in servers]
"""


def run_script(script, servers):
    argument = json.dumps([[(server.wire.NAME, server.url) for server in servers], LIBRARIES])
    command = [sys.executable, "-X", "dev", "-W", "ignore::UserWarning", "-c", PREAMBLE + script, argument]
    # The library suppresses its banner and its version check in CI and under pytest.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CI", "PYTEST"))}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert process.returncode == 0, process.stderr
    return process


def test_model_works_on_successive_event_loops(server):
    for streamed in (False, True, False):
        server.enqueue(MockResponse(("Hi",)))
        assert asyncio.run(generate_response(server.model, streamed)).text == "Hi"


def test_model_works_on_event_loops_in_several_threads(server):
    server.enqueue(*[MockResponse(("Hi",))] * 12)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: asyncio.run(generate_response(server.model, streamed=True)).text, range(12))) == {
            "Hi"
        }


async def test_calls_reuse_one_connection(server, streamed):
    server.enqueue(*[MockResponse(("Hi",))] * 3)
    for _ in range(3):
        await generate_response(server.model, streamed)
    assert len({received.client_port for received in server.received}) == 1


async def test_concurrent_first_calls_succeed(server):
    server.enqueue(*[MockResponse((str(number),)) for number in range(40)])
    responses = await asyncio.gather(*[generate_response(server.model, streamed=True) for _ in range(40)])
    assert sorted(int(response.text) for response in responses) == list(range(40))


def test_libraries_load_lazily_in_thread_without_other_connections_or_output(server_factory):
    servers = [server_factory(api) for api in WIRE_FORMATS]
    for server in servers:
        server.enqueue(*[MockResponse(("Hi",))] * 2)
    script = """
assert not sys.modules.keys() & set(libraries)
event_loop_imports, ports = [], set()

def record_audit_event(event, args):
    if event == "import" and args[0] in libraries and threading.current_thread() is threading.main_thread():
        event_loop_imports.append(args[0])
    if event == "socket.connect":
        ports.add(args[1][1])
    if event == "socket.getaddrinfo":
        ports.add(args[1])

async def discard_text(text): ...

async def main(on_text):
    await asyncio.gather(*[model.generate(ModelRequest(), on_text) for model in models])

sys.addaudithook(record_audit_event)
asyncio.run(main(None))
asyncio.run(main(discard_text))
print(json.dumps([event_loop_imports, sorted(ports)]))
"""
    process = run_script(script, servers)
    assert json.loads(process.stdout) == [[], sorted(server.server_port for server in servers)]
    assert [line for line in process.stderr.splitlines() if not line.startswith("Executing <")] == []


def test_libraries_create_no_spans_when_pydantic_ai_is_instrumented(server_factory):
    servers = [server_factory(api) for api in WIRE_FORMATS]
    for server in servers:
        server.enqueue(*[MockResponse(("Hi",))] * 2)
    script = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from pydantic_ai import Agent

provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter(formatter=lambda span: span.name)))
trace.set_tracer_provider(provider)
Agent.instrument_all()

async def discard_text(text): ...

with trace.get_tracer("application").start_as_current_span("ours"):
    for model in models:
        for on_text in (None, discard_text):
            asyncio.run(model.generate(ModelRequest(), on_text))
"""
    assert run_script(script, servers).stdout == "ours"


@pytest.mark.parametrize(
    "missing_modules", [["pydantic_ai"], ["openai", "anthropic", "google.genai"]], ids=["all", "clients"]
)
def test_missing_extra_error_names_extra(server_factory, missing_modules):
    script = f"""
sys.modules.update(dict.fromkeys({missing_modules}))
for model in models:
    try:
        asyncio.run(model.generate(ModelRequest()))
    except ModelError as error:
        print(str(error).partition("pip install ")[2])
"""
    printed = run_script(script, [server_factory(api) for api in WIRE_FORMATS]).stdout.split()
    assert printed == [f'"adktrace[{extra}]"' for extra in ("openai", "openai", "anthropic", "google")]
