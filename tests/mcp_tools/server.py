"""A real MCP server: server.py stdio|PORT [legacy]. It lists three tools per page."""

import asyncio
import json
import os
import sys
from pathlib import Path

import mcp_types as types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError

PAGE_SIZE = 3


class PagingServer(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        tools = (await super()._handle_list_tools(ctx, params)).tools
        start = int(params.cursor or 0) if params else 0
        next_cursor = str(start + PAGE_SIZE) if start + PAGE_SIZE < len(tools) else None
        return types.ListToolsResult(tools=tools[start : start + PAGE_SIZE], next_cursor=next_cursor)


async def reject_discovery(ctx, call_next):
    """Make the client fall back to the handshake and sessions of older protocol versions."""
    if ctx.method == "server/discover":
        raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
    return await call_next(ctx)


server = PagingServer("tests", middleware=[reject_discovery] if "legacy" in sys.argv else [], log_level="CRITICAL")


@server.tool()
def add_numbers(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def raise_error() -> str:
    raise ToolError("The ledger is closed.")


@server.tool()
def get_last_log_line() -> dict[str, str]:
    return {"error": "disk full"}


@server.tool()
def inspect_request(ctx: Context) -> dict[str, object]:
    request = ctx.request_context.request
    return {
        "pid": os.getpid(),
        "traceparent": (ctx.request_context.meta or {}).get("traceparent"),
        "variables": sorted(os.environ),
        "authorization": request and request.headers.get("authorization"),
    }


@server.tool()
def get_mixed_content() -> types.CallToolResult:
    return types.CallToolResult(
        content=[
            types.TextContent(text="Here it is."),
            types.ImageContent(data="iVBORw==", mime_type="image/png"),
            types.EmbeddedResource(resource=types.TextResourceContents(uri="notes://a", text="A note")),
            types.EmbeddedResource(resource=types.BlobResourceContents(uri="notes://b", blob="AAE=")),
            types.ResourceLink(uri="notes://c", name="c"),
        ]
    )


@server.tool()
async def block_until_cancelled(marker: str) -> str:
    Path(marker).write_text("started")
    try:
        await asyncio.sleep(600)
    finally:
        Path(marker).write_text("stopped")
    return ""


@server.tool()
def exit_process(marker: str) -> str:
    with Path(marker).open("a") as marker_file:
        marker_file.write("called")
    os._exit(1)


@server.tool(structured_output=False)
def repeat_text(text: str, times: int) -> str:
    return text * times


def register_name_echo_tool(name):
    server.add_tool(lambda: name, name=name)


for name in ("admin.reset", "admin_reset", "x" * 100):
    register_name_echo_tool(name)

if sys.argv[1] == "stdio":
    if "legacy" in sys.argv:
        # Over stdio, the server would select the new protocol version before its middleware receives the request.
        error = {"code": types.METHOD_NOT_FOUND, "message": "Method not found"}
        print(json.dumps({"jsonrpc": "2.0", "id": json.loads(input())["id"], "error": error}), flush=True)
    server.run()
else:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
