"""The tools of an MCP server, over stdio or streamable HTTP."""

import asyncio
import hashlib
import inspect
import logging
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

lazy import mcp_types

from adktrace.core.model import ToolDeclaration
from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.permissions import ToolAccess
from adktrace.runtime.contexts import ToolContext, get_run
from adktrace.runtime.mcp.client import McpClient
from adktrace.runtime.mcp.results import convert_tool_result
from adktrace.runtime.mcp.transports import Command, create_transport
from adktrace.runtime.steps import current_step

logger = logging.getLogger("adktrace")

MAX_TOOL_NAME_LENGTH = 64
"""The longest tool name that every model provider accepts."""

ToolFilter = Callable[[str, ReadonlyContext], bool | Awaitable[bool]]


@dataclass(frozen=True, slots=True)
class McpTool:
    """One tool of an MCP server. The model calls it by `declaration.name`, which can differ from `name_on_server`."""

    declaration: ToolDeclaration
    name_on_server: str
    client: McpClient

    async def run(self, args: Mapping[str, Any], ctx: ToolContext) -> Mapping[str, Any]:
        """Check the permission rules for `name_on_server`, then call the tool with `args`."""
        if self._requires_decision(ctx):
            reason = f"Call the tool {self.declaration.name}"
            await get_run(ctx).require_permission(ToolAccess(self.name_on_server), reason)
        step = current_step.get()
        if step is not None and step.step.kind == "tool" and step.recorder is get_run(ctx).invocation.services.recorder:
            step.update_detail(
                mcp_protocol_version=self.client.protocol_version, server_address=self.client.server_address
            )
        return await convert_tool_result(
            await self.client.call_tool(self.name_on_server, args), self.declaration.name, ctx
        )

    def _requires_decision(self, ctx: ToolContext) -> bool:
        """Return whether `name_on_server` requires its own decision.

        The runtime checks only the declared name, and a prefix must not disable a rule for the original name.
        """
        permissions = get_run(ctx).invocation.services.permissions
        if permissions is None or not permissions.guards_tool(self.name_on_server):
            return False
        is_already_decided = permissions.guards_tool(self.declaration.name)
        return not is_already_decided or permissions.denies_tool(self.name_on_server)


class McpToolset:
    """The tools of an MCP server. Pass `command` to start it as a child process, or `url` to connect over HTTP.

    The toolset connects on first use, and reconnects after the server exits. All sessions share the connection.

    Args:
        command: The program, a command line, or a sequence of the program and its arguments. No shell is used.
        args: Additional arguments for `command`.
        env: Environment variables for `command`, which inherits only basic ones such as PATH and HOME.
        cwd: The working directory for `command`.
        url: The streamable HTTP endpoint.
        headers: The headers to send with every request to `url`.
        tool_filter: Names or globs of the tools to expose, or a sync or async predicate `(name, ctx)`. Both use the
            server's tool names. None exposes every tool.
        prefix: A prefix for each tool name, joined with an underscore.
        timeout: Seconds allowed for one tool call, or None for no limit.
        connect_timeout: Seconds allowed for connecting, and separately for listing tools, or None for no limit.

    Raises:
        ImportError: The `mcp` extra is not installed.
        TypeError: A value in `env` or `headers` is not a str.
        ValueError: Both or neither of `command` and `url` are set, or an option is malformed.
    """

    def __init__(
        self,
        *,
        command: Command | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        tool_filter: Iterable[str] | ToolFilter | None = None,
        prefix: str = "",
        timeout: float | None = 120,
        connect_timeout: float | None = 60,
    ) -> None:
        for option, seconds in (("timeout", timeout), ("connect_timeout", connect_timeout)):
            if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
                raise ValueError(f"{option} must be a number of seconds above 0, or None, got {seconds!r}.")
        if not re.fullmatch(r"([A-Za-z][A-Za-z0-9_-]{0,31})?", prefix):
            raise ValueError(f"prefix must be a letter and up to 31 letters, digits, _ or -, got {prefix!r}.")
        self._client = McpClient(create_transport(command, args, env, cwd, url, headers), timeout, connect_timeout)
        self._prefix = prefix if not prefix or prefix.endswith(("_", "-")) else f"{prefix}_"
        self._predicate = tool_filter if callable(tool_filter) else None
        self._patterns = None if tool_filter is None or callable(tool_filter) else _normalize_patterns(tool_filter)
        self._tool_cache: tuple[Sequence[mcp_types.Tool] | None, Sequence[McpTool]] = (None, ())

    async def get_tools(self, ctx: ReadonlyContext) -> Sequence[McpTool]:
        """List the server's tools, connecting first if necessary.

        Args:
            ctx: The context that is passed to a `tool_filter` function.

        Returns:
            The tools that pass `tool_filter`.

        Raises:
            McpError: Connecting or listing failed.
            TimeoutError: Listing took longer than `connect_timeout`.
            TypeError: `tool_filter` returned a truthy value other than True.
        """
        server_tools = await self._client.list_tools()
        cached_server_tools, tools = self._tool_cache
        if server_tools != cached_server_tools:
            tools = self._build_tools(server_tools)
            self._tool_cache = server_tools, tools
        if self._predicate is None:
            return tools
        return [tool for tool in tools if await _resolve_filter_result(self._predicate(tool.name_on_server, ctx))]

    async def close(self) -> None:
        """Close the connection and terminate the child process, if any. The toolset reconnects on its next use."""
        await asyncio.gather(*map(asyncio.wrap_future, self._client.close()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _build_tools(self, server_tools: Sequence[mcp_types.Tool]) -> Sequence[McpTool]:
        tools_by_name = {tool.name: tool for tool in server_tools}
        for pattern in self._patterns or ():
            if not any(fnmatchcase(name, pattern) for name in tools_by_name):
                logger.warning(
                    "tool_filter pattern %r matches no tool. The MCP server's tools are %r.",
                    pattern,
                    sorted(tools_by_name),
                )
        tools: dict[str, McpTool] = {}
        # Valid names are assigned first, so that a sanitized name cannot displace one.
        for tool in sorted(tools_by_name.values(), key=lambda tool: _sanitize_tool_name(tool.name) != tool.name):
            if self._patterns is None or any(fnmatchcase(tool.name, pattern) for pattern in self._patterns):
                name = _sanitize_tool_name(self._prefix + tool.name)
                if len(name) > MAX_TOOL_NAME_LENGTH or name in tools:
                    name = f"{name[: MAX_TOOL_NAME_LENGTH - 9]}_{hashlib.sha256(tool.name.encode()).hexdigest()[:8]}"
                declaration = ToolDeclaration(name, tool.description or tool.title or "", tool.input_schema)
                tools[name] = McpTool(declaration, tool.name, self._client)
        return tuple(tools.values())


async def _resolve_filter_result(result: bool | Awaitable[bool]) -> bool:
    included = await result if inspect.isawaitable(result) else result
    if included and included is not True:
        raise TypeError(f"tool_filter must return True or False, got {type(included).__name__}.")
    return bool(included)


def _sanitize_tool_name(name: str) -> str:
    # Gemini rejects the entire request if a tool name starts with a digit or a hyphen.
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)


def _normalize_patterns(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
