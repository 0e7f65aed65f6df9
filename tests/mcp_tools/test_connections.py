"""Connecting to, reconnecting to and closing real MCP servers."""

import asyncio
import os
import shlex
import signal
import subprocess
import sys

import pytest

from adktrace import McpToolset, ToolContext
from adktrace.runtime.mcp.connection import McpError
from tests.mcp_tools.conftest import SERVER_COMMAND, ToolTurn, call_tool, run_http_server
from tests.support.programs import find_free_port, wait_until_async


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def get_server_pid(toolset):
    return (await call_tool(toolset, "inspect_request"))["result"]["pid"]


async def get_tool(toolset, name):
    return next(tool for tool in await toolset.get_tools(None) if tool.declaration.name == name)


async def test_concurrent_turns_share_one_process_that_inherits_no_secrets_and_exits_on_close(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    toolset = McpToolset(command=shlex.join([*SERVER_COMMAND, "stdio"]), env={"EXPLICIT": "1"})
    cancelled_task = asyncio.create_task(toolset.get_tools(None))
    asyncio.get_running_loop().call_later(0.05, cancelled_task.cancel)
    (pid,) = set(await asyncio.gather(*[get_server_pid(toolset) for _ in range(10)]))
    turn = await ToolTurn(toolset, ("inspect_request", {})).run()
    assert {"EXPLICIT", "OPENAI_API_KEY"} & set(turn.results[0]["result"]["variables"]) == {"EXPLICIT"}
    await asyncio.to_thread(asyncio.run, turn.runner.close())
    assert not is_alive(pid)


async def test_crashed_server_is_restarted_and_the_call_is_not_retried(tmp_path):
    async with McpToolset(command=SERVER_COMMAND, args=["stdio", "legacy"]) as toolset:
        failure = await call_tool(toolset, "exit_process", marker=str(tmp_path / "calls"))
        assert "did not complete exit_process" in failure["error"]
        assert (tmp_path / "calls").read_text() == "called"
        add_tool, pid = await get_tool(toolset, "add_numbers"), await get_server_pid(toolset)
        os.kill(pid, signal.SIGKILL)
        connections = toolset._client._connections  # noqa: SLF001 - No public signal reports that the exit was detected.
        await wait_until_async(lambda: all(connection.closed.done() for connection in connections))
        assert await add_tool.run({"a": 1, "b": 2}, ToolContext.allow_all()) == {"result": 3}


@pytest.mark.parametrize("options", [(), ("legacy",)])
async def test_client_reconnects_after_an_http_server_restart(tmp_path, options):
    port, ctx = find_free_port(), ToolContext.allow_all()
    async with McpToolset(url=f"http://127.0.0.1:{port}/mcp") as toolset:
        with run_http_server(port, tmp_path, *options):
            add_tool = await get_tool(toolset, "add_numbers")
        with pytest.raises(McpError, match="did not complete add_numbers"):
            await add_tool.run({"a": 1, "b": 2}, ctx)
        with run_http_server(port, tmp_path, *options):
            assert await add_tool.run({"a": 1, "b": 2}, ctx) == {"result": 3}


async def test_call_timeout_returns_an_error_and_the_connection_stays_usable(url, tmp_path):
    async with McpToolset(url=url, timeout=2) as toolset:
        failure = await call_tool(toolset, "block_until_cancelled", marker=str(tmp_path / "marker"))
        assert "Increase McpToolset's timeout" in failure["error"]
        assert await call_tool(toolset, "add_numbers", a=1, b=2) == {"result": 3}


async def test_cancelling_a_turn_cancels_the_tool_on_the_server(toolset, tmp_path):
    marker = tmp_path / "marker"
    turn = ToolTurn(toolset, ("block_until_cancelled", {"marker": str(marker)}))
    turn_task = asyncio.create_task(turn.run())
    await wait_until_async(marker.exists)
    turn_task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn_task
    assert turn.monitor.of_kind("tool")[0].outcome == "cancelled"
    await wait_until_async(lambda: marker.read_text() == "stopped")


async def test_closing_during_a_call_fails_the_call_but_not_the_turn(toolset, tmp_path):
    marker = tmp_path / "marker"
    turn_task = asyncio.create_task(call_tool(toolset, "block_until_cancelled", marker=str(marker)))
    await wait_until_async(marker.exists)
    await asyncio.gather(toolset.close(), toolset.close())
    assert "closed" in (await turn_task)["error"]
    assert await call_tool(toolset, "add_numbers", a=1, b=2) == {"result": 3}


@pytest.mark.parametrize("template", ['\ufeff"{}"\r\n', "{}/"])
async def test_url_accepts_quotes_a_bom_and_a_trailing_slash(url, template):
    async with McpToolset(url=template.format(url)) as toolset:
        assert await call_tool(toolset, "add_numbers", a=1, b=2) == {"result": 3}


async def test_headers_are_sent(url):
    async with McpToolset(url=url, headers={"Authorization": "Bearer abc\n"}) as toolset:
        assert (await call_tool(toolset, "inspect_request"))["result"]["authorization"] == "Bearer abc"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "no-such-program --key hunter2"}, "no-such-program: .*No such file"),
        ({"command": [sys.executable, "-c", "pass", "hunter2"]}, "standard error"),
        ({"command": [sys.executable, "-c", "import sys; sys.stdin.read()"], "connect_timeout": 0.5}, "within"),
    ],
)
async def test_server_startup_failure_fails_the_turn_with_the_cause(options, message):
    async with McpToolset(**options) as toolset:
        with pytest.raises((McpError, TimeoutError), match=message) as failure:
            await ToolTurn(toolset).run()
    assert "hunter2" not in str(failure.value)


async def test_connection_error_omits_the_url_path_and_query(url):
    async with McpToolset(url=f"{url}/hunter2?key=hunter2") as toolset:
        with pytest.raises(McpError, match="returned HTTP 404") as failure:
            await ToolTurn(toolset).run()
    assert "hunter2" not in str(failure.value)


UNCLOSED_TOOLSET_SCRIPT = """
import asyncio, sys
from adktrace import McpToolset
from tests.mcp_tools.conftest import SERVER_COMMAND, call_tool

toolset = McpToolset(command=SERVER_COMMAND, args=["stdio"])
print(*{asyncio.run(call_tool(toolset, "inspect_request"))["result"]["pid"] for _ in range(2)})
"""


def test_server_is_reused_across_event_loops_and_terminated_at_exit(pytestconfig):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", UNCLOSED_TOOLSET_SCRIPT]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "")
    assert not is_alive(int(process.stdout))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "either command"),
        ({"command": "a", "url": "http://127.0.0.1/mcp"}, "either command"),
        ({"url": "127.0.0.1:8000/mcp"}, "must start with http"),
        ({"command": "a", "env": {"TOKEN": None}}, "unset"),
        ({"command": "a", "prefix": "my tools"}, "prefix must be"),
        ({"command": "a", "timeout": 0}, "above 0"),
    ],
)
def test_invalid_options_raise_with_the_fix(options, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        McpToolset(**options)
