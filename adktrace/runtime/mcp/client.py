"""Sends requests to one MCP server, and reconnects when a connection is lost."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from pydantic_core import to_json
lazy from mcp import Client
lazy from mcp.shared.exceptions import SessionNotFoundError
lazy from mcp_types import CallToolResult, Tool

from adktrace.runtime.mcp.connection import Connection, McpError, describe_error
from adktrace.runtime.mcp.results import redact_quoted_inputs
from adktrace.runtime.mcp.transports import HttpTransport, StdioTransport

MAX_PAGE_COUNT = 1000


class McpClient:
    """A thread-safe client that connects over `transport` on demand.

    `timeout` limits a tool call, and `connect_timeout` limits connecting and listing tools. Both are in seconds.
    """

    def __init__(
        self, transport: StdioTransport | HttpTransport, timeout: float | None, connect_timeout: float | None
    ) -> None:
        self._transport = transport
        self._timeout = timeout
        self._connect_timeout = connect_timeout
        self._lock = threading.Lock()
        self._connections: list[Connection] = []
        self.server_address = transport.server_address
        self.protocol_version = ""

    async def list_tools(self, *, retry: bool = True) -> Sequence[Tool]:
        """Return the server's tools. If `retry` is true, a failure on a reused connection is retried on a new one."""
        connection = self._reserve_connection()
        is_reused = connection.is_connected
        try:
            return await connection.send_request(self._list_tools, self._connect_timeout)
        except McpError:
            raise
        except Exception as error:  # noqa: BLE001 - The original error can quote content, so it is replaced.
            # Servers report an expired session with many different errors, and listing is idempotent.
            connection.close_when_idle()
            if not (retry and is_reused) or isinstance(error, TimeoutError):
                raise self._create_error("list its tools", error, "connect_timeout", self._connect_timeout) from None
        return await self.list_tools(retry=False)

    async def call_tool(self, name: str, args: Mapping[str, Any], *, retry: bool = True) -> CallToolResult:
        """Call the tool `name` with `args`.

        If `retry` is true, a call that was rejected for an unknown session is retried on a new connection. A call that
        the server may have executed is never retried.
        """
        _validate_arguments(args)
        connection = self._reserve_connection()
        try:
            return await connection.send_request(lambda client: client.call_tool(name, dict(args)), self._timeout)
        except McpError:
            raise
        except Exception as error:  # noqa: BLE001 - The original error can quote content, so it is replaced.
            if not (retry and isinstance(error, SessionNotFoundError)):
                raise self._create_error(f"complete {name}", error, "timeout", self._timeout) from None
        connection.close_when_idle()
        return await self.call_tool(name, args, retry=False)

    def close(self) -> list[Future[None]]:
        """Start closing every connection, and return a future for each that completes when it is closed."""
        with self._lock:
            connections = self._get_open_connections()
        for connection in connections:
            connection.close()
        return [connection.closed for connection in connections]

    async def _list_tools(self, client: Client) -> list[Tool]:
        self.protocol_version = client.protocol_version
        return await _list_all_pages(client)

    def _reserve_connection(self) -> Connection:
        with self._lock:
            self._connections = self._get_open_connections()
            if not (self._connections and self._connections[-1].try_reserve()):
                self._connections.append(Connection(self._transport, self._connect_timeout))
            return self._connections[-1]

    def _get_open_connections(self) -> list[Connection]:
        return [
            connection
            for connection in self._connections
            if connection.is_owned_by_process and not connection.closed.done()
        ]

    def _create_error(self, action: str, error: Exception, option: str, seconds: float | None) -> Exception:
        prefix = f"The MCP server {self._transport.name} did not {action}"
        if isinstance(error, TimeoutError):
            return TimeoutError(f"{prefix} within {seconds} s. Increase McpToolset's {option}.")
        return McpError(f"{prefix}: {redact_quoted_inputs(describe_error(error))}.")


def _validate_arguments(args: Mapping[str, Any]) -> None:
    """Raise ValueError if `args` cannot be encoded, because the `mcp` client would close the shared connection."""
    try:
        to_json({"message": {"params": {"arguments": args}}})
    except ValueError:
        raise ValueError("The arguments must be valid Unicode and not nested too deeply to encode as JSON.") from None


async def _list_all_pages(client: Client) -> list[Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: list[Tool] = []
    cursor, visited_cursors = None, set[str | None]()
    for _ in range(MAX_PAGE_COUNT):
        visited_cursors.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        # "" is a valid cursor. Older servers that end their list with it restart the list, and then repeat a cursor.
        if (cursor := page.next_cursor) in visited_cursors:
            return tools
    raise RuntimeError(f"the tool list has more than {MAX_PAGE_COUNT} pages")
