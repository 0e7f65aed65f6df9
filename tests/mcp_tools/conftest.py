import asyncio
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from adktrace import LlmAgent, McpToolset, Runner
from adktrace.testing import RecordingMonitor, ScriptedModel, calls, say
from tests.support.programs import find_free_port, is_listening, run_process, wait_until

SERVER_COMMAND = [sys.executable, str(Path(__file__).with_name("server.py"))]


@contextmanager
def run_http_server(port, log_directory, *options):
    with run_process([*SERVER_COMMAND, port, *options], log_directory / "server.log") as process:
        wait_until(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}/mcp"
        process.kill()


@pytest.fixture(scope="package")
def url(tmp_path_factory):
    with run_http_server(find_free_port(), tmp_path_factory.mktemp("mcp")) as address:
        yield address


@pytest.fixture(scope="package", params=["stdio", "http"])
def toolset(request, url):
    """A toolset that is shared by the event loops of all tests in the package."""
    shared_toolset = (
        McpToolset(command=SERVER_COMMAND, args=["stdio"]) if request.param == "stdio" else McpToolset(url=url)
    )
    yield shared_toolset
    asyncio.run(shared_toolset.close())


class ToolTurn:
    """One turn in which the model makes `tool_calls` concurrently."""

    def __init__(self, toolset, *tool_calls, monitors=(), **options):
        self.model = ScriptedModel([calls(tool_calls), say("Done.")] if tool_calls else [say("Done.")])
        self.monitor = RecordingMonitor()
        agent = LlmAgent(name="assistant", model=self.model, tools=[toolset])
        self.runner = Runner(agent, app_name="app", monitors=[self.monitor, *monitors], **options)

    async def run(self):
        assert (await self.runner.run("Go", user_id="ada", session_id="monday")).text == "Done."
        return self

    @property
    def results(self):
        return [response.response for response in self.model.requests[-1].contents[-1].function_responses]

    @property
    def declared_tools(self):
        return {tool.name: tool for tool in self.model.requests[0].tools}


async def call_tool(toolset, name, **args):
    return (await ToolTurn(toolset, (name, args)).run()).results[0]
