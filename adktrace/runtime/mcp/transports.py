"""The stdio and streamable HTTP transports. The `mcp` package is slow to import, so it is imported lazily."""

import asyncio
import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit

lazy import anyio
lazy import httpx2
lazy from mcp.client.stdio import StdioServerParameters, stdio_client
lazy from mcp.client.streamable_http import streamable_http_client

from adktrace.core.text import parse_server_address, strip_quotes

Command = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MAX_EVENT_BYTES = 64 * 1024 * 1024


@dataclass(frozen=True)
class StdioTransport:
    """Runs an MCP server as a child process.

    Attributes:
        name: The program name, for error messages. It omits the arguments, which may contain credentials.
        argv: The program and its arguments.
        env: Additional environment variables.
        cwd: The working directory, or None to inherit it.
    """

    name: str
    argv: Sequence[str] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: Path | None
    server_address: ClassVar[None] = None

    def get_troubleshooting_hint(self) -> str:
        """Return the text to append to a connection error."""
        return "Check command, args and cwd, and what the server wrote to standard error."

    @asynccontextmanager
    async def open_streams(self, on_close: Callable[[], None]) -> AsyncIterator[Any]:
        """Start the server and yield its read and write streams. Call `on_close` when its output ends."""
        program, *args = self.argv
        parameters = StdioServerParameters(command=program, args=args, env=dict(self.env), cwd=self.cwd)

        async with stdio_client(parameters, sys.__stderr__ or sys.stderr) as (incoming, outgoing):
            sender, receiver = anyio.create_memory_object_stream[Any]()

            # The `mcp` client does not report the exit of an idle server, so the next call would fail.
            async def forward_messages() -> None:
                with sender:
                    try:
                        async for message in incoming:
                            await sender.send(message)
                    finally:
                        on_close()

            forward_task = asyncio.create_task(forward_messages())
            try:
                # `sender` is closed here too, because a task that is cancelled before it starts runs no cleanup.
                with sender, receiver:
                    yield receiver, outgoing
            finally:
                forward_task.cancel()
                await asyncio.gather(forward_task, return_exceptions=True)


@dataclass
class HttpTransport:
    """Connects to an MCP server over streamable HTTP.

    Attributes:
        name: The host and port, for error messages. It omits the path and query, which may contain credentials.
        url: The endpoint URL.
        headers: The headers to send with every request.
        last_status: The status code of the latest POST response, or 0 if there is none.
    """

    name: str
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    last_status: int = 0

    @property
    def server_address(self) -> tuple[str, int] | None:
        """The host and port of `url`."""
        return parse_server_address(self.url)

    def get_troubleshooting_hint(self) -> str:
        """Return the text to append to a connection error, based on `last_status`."""
        if self.last_status in (401, 403):
            return f"It returned HTTP {self.last_status}. Check the credentials in headers."
        status_text = f"It returned HTTP {self.last_status}. " if self.last_status >= 300 else ""
        return f"{status_text}Check that it is running and that url is its streamable HTTP endpoint, often /mcp."

    @asynccontextmanager
    async def open_streams(self, on_close: Callable[[], None]) -> AsyncIterator[Any]:
        """Yield the read and write streams. `on_close` is unused, because an HTTP server has no exit to detect."""

        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self.last_status = response.status_code

        self.last_status = 0
        async with (
            # The toolset's timeouts limit every request.
            httpx2.AsyncClient(
                headers=self.headers, timeout=None, event_hooks={"response": [record_status]}
            ) as http_client,
            streamable_http_client(
                self.url, http_client=http_client, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


def create_transport(
    command: Command | None,
    args: Sequence[str | os.PathLike[str]],
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    url: str | None,
    headers: Mapping[str, str] | None,
) -> StdioTransport | HttpTransport:
    """Validate the McpToolset options, and return a stdio transport for `command` or an HTTP transport for `url`."""
    if importlib.util.find_spec("mcp") is None:
        raise ImportError('McpToolset requires the mcp extra. Install it with: pip install "adktrace[mcp]"')
    if command and not url and not headers:
        argv = _parse_command(command) + (
            shlex.split(args) if isinstance(args, str) else [str(argument) for argument in args]
        )
        return StdioTransport(
            Path(argv[0]).name, argv, _validate_str_values("env", env), None if cwd is None else Path(cwd).expanduser()
        )
    if url and not (command or args or env or cwd):
        parts = urlsplit(strip_quotes(url))
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url must start with http:// or https://, as in http://localhost:8000/mcp.")
        # A token read from a file ends in a newline, and the HTTP library would quote the token in its error.
        stripped_headers = {name: value.strip() for name, value in _validate_str_values("headers", headers).items()}
        for name, value in stripped_headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"headers[{name!r}] must be one line of ASCII text.")
        return HttpTransport(parts.netloc.rpartition("@")[2], strip_quotes(url), stripped_headers)
    raise ValueError("McpToolset requires either command (with args, env and cwd) or url (with headers).")


def _parse_command(command: Command) -> list[str]:
    if isinstance(command, str) and not shutil.which(command):
        argv = shlex.split(command) or [command]
    else:
        argv = (
            [os.fspath(command)] if isinstance(command, str | os.PathLike) else [str(argument) for argument in command]
        )
    return [os.path.expanduser(argv[0]), *argv[1:]]  # noqa: PTH111 - Path would drop a leading ./


def _validate_str_values(option: str, values: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (values or {}).items():
        if not isinstance(value, str):
            raise TypeError(
                f"{option}[{name!r}] must be a str, got {type(value).__name__}. Check for an unset variable."
            )
    return dict(values or {})
