"""MCP tools in real turns, over both transports."""

import asyncio
from datetime import date
from types import SimpleNamespace

import pytest
from mcp_types import CallToolResult, ImageContent, ListToolsResult, Tool
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from adktrace import McpToolset, Permissions, ToolAccess, ToolContext, TracingMonitor
from adktrace.runtime.mcp.client import _list_all_pages
from adktrace.runtime.mcp.results import convert_tool_result, redact_quoted_inputs
from adktrace.services.types import SessionKey
from tests.mcp_tools.conftest import ToolTurn, call_tool

ADD_CALL = ("add_numbers", {"a": 1, "b": 2})


def build_tools(server_tools):
    return McpToolset(command="unused")._build_tools(server_tools)  # noqa: SLF001 - Avoids starting a server.


async def test_calls_are_recorded_as_tool_and_permission_steps(toolset):
    permissions = Permissions(
        ask=[ToolAccess("add_numbers")], deny=[ToolAccess("exit_process")], prompter=lambda request: True
    )
    turn = await ToolTurn(toolset, ADD_CALL, ("raise_error", {}), ("exit_process", {}), permissions=permissions).run()
    assert turn.monitor.tree().splitlines() == [
        "invocation assistant",
        "  agent assistant",
        "    model scripted",
        "    tool add_numbers",
        "      permission tool",
        "    tool raise_error [error]",
        "    tool exit_process [denied]",
        "      permission tool [denied]",
        "    model scripted",
    ]
    assert turn.results[0] == {"result": 3}
    assert "The ledger is closed." in turn.results[1]["error"]


async def test_all_pages_of_tools_are_declared_with_valid_names(toolset):
    declared_tools = (await ToolTurn(toolset).run()).declared_tools
    assert len(declared_tools) == 11
    assert all(len(name) <= 64 and "." not in name for name in declared_tools)
    assert declared_tools["add_numbers"].description == "Add two numbers."
    assert list(declared_tools["add_numbers"].parameters["required"]) == ["a", "b"]
    renamed = [name for name in declared_tools if name.startswith(("admin", "xxx"))]
    turn = await ToolTurn(toolset, *[(name, {}) for name in renamed]).run()
    assert [result["result"] for result in turn.results] == ["admin_reset", "x" * 100, "admin.reset"]


def test_leading_digit_or_hyphen_in_a_name_is_prefixed():
    server_tools = [Tool(name=name, input_schema={}) for name in ("3d.render", "-v", "v2")]
    tools = build_tools(server_tools)
    assert [tool.declaration.name for tool in tools] == ["v2", "_3d_render", "_-v"]


async def test_error_key_in_structured_data_does_not_fail_the_call(toolset):
    turn = await ToolTurn(toolset, ("get_last_log_line", {})).run()
    assert turn.results == [{"result": {"error": "disk full"}}]
    assert turn.monitor.of_kind("tool")[0].outcome == "ok"


async def test_step_error_omits_invalid_arguments(toolset):
    turn = await ToolTurn(toolset, ("add_numbers", {"a": "my diagnosis", "b": 1})).run()
    error = turn.monitor.of_kind("tool")[0].error
    assert "integer" in error.message
    assert "diagnosis" not in error.message + error.stack


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Bad [type=int_parsing, input_value='a]', input_type=str]\nMore", "Bad [type=int_parsing]\nMore"),
        ("Input validation error: 'it is me' is not valid", "Input validation error: a value is not valid"),
        ("Input validation error: 'a' is a required property", "Input validation error: 'a' is a required property"),
    ],
)
def test_quoted_inputs_are_redacted(message, expected):
    assert redact_quoted_inputs(message) == expected


async def test_binary_results_are_saved_as_artifacts(toolset):
    turn = await ToolTurn(toolset, ("get_mixed_content", {})).run()
    image, note, blob, link = turn.results[0]["attachments"]
    assert turn.results[0]["result"] == "Here it is."
    assert (note, link) == ({"uri": "notes://a", "text": "A note"}, {"uri": "notes://c", "name": "c"})
    assert (blob["uri"], blob["size"], image["mime_type"]) == ("notes://b", 2, "image/png")
    saved = await turn.runner.artifact_service.load(SessionKey("app", "ada", "monday"), image["artifact"])
    assert saved.part.inline_data.data == b"\x89PNG"


async def test_large_result_is_not_truncated(toolset):
    assert await call_tool(toolset, "repeat_text", text="é", times=3_000_000) == {"result": "é" * 3_000_000}


async def test_unencodable_argument_fails_only_its_own_call(toolset):
    turn = await ToolTurn(toolset, ("repeat_text", {"text": "\ud800", "times": 1}), ADD_CALL).run()
    assert "error" in turn.results[0]
    assert turn.results[1] == {"result": 3}


async def test_each_call_propagates_its_tool_span_as_trace_context(toolset, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing = TracingMonitor(tracer_provider=provider, live=False)
    turn = await ToolTurn(toolset, *[("inspect_request", {})] * 5, monitors=[tracing]).run()
    spans = [span for span in exporter.get_finished_spans() if span.name == "execute_tool inspect_request"]
    spans.sort(key=lambda span: span.attributes["gen_ai.tool.call.id"])
    expected = [[f"{span.context.trace_id:032x}", f"{span.context.span_id:016x}"] for span in spans]
    assert [result["result"]["traceparent"].split("-")[1:3] for result in turn.results] == expected
    attributes = spans[0].attributes
    assert attributes["mcp.method.name"] == "tools/call"
    assert date.fromisoformat(attributes["mcp.protocol.version"])
    assert (attributes["network.transport"], attributes.get("server.address")) in [("pipe", None), ("tcp", "127.0.0.1")]


@pytest.mark.parametrize(
    ("tool_filter", "names"),
    [
        (["add_numbers", "r*"], ["ledger_add_numbers", "ledger_raise_error", "ledger_repeat_text"]),
        ("add_numbers", ["ledger_add_numbers"]),
        ([], []),
        (lambda name, ctx: name == "add_numbers" and ctx.user_id == "ada", ["ledger_add_numbers"]),
        (lambda name, ctx: asyncio.sleep(0, name == "add_numbers"), ["ledger_add_numbers"]),
    ],
)
async def test_tool_filter_and_prefix_select_and_rename_tools(url, tool_filter, names):
    async with McpToolset(url=url, tool_filter=tool_filter, prefix="ledger") as toolset:
        turn = await ToolTurn(toolset, ("ledger_inspect_request", {})).run()
    assert list(turn.declared_tools) == names
    assert "no tool named" in turn.results[0]["error"]


async def test_non_boolean_filter_result_raises_type_error(url):
    async with McpToolset(url=url, tool_filter=lambda name, ctx: "no") as toolset:
        with pytest.raises(TypeError, match="True or False, got str"):
            await ToolTurn(toolset).run()


@pytest.mark.parametrize(
    ("ask", "deny", "prompt_count", "outcome"),
    [
        ([], ["ledger_add_numbers"], 0, "denied"),
        ([], ["add_numbers"], 0, "denied"),
        (["add_numbers"], [], 1, "ok"),
        (["*"], [], 1, "ok"),
        (["*"], ["add_numbers"], 1, "denied"),
    ],
)
async def test_prefix_does_not_bypass_permission_rules(url, ask, deny, prompt_count, outcome):
    requests = []
    permissions = Permissions(
        ask=map(ToolAccess, ask), deny=map(ToolAccess, deny), prompter=lambda request: requests.append(request) or True
    )
    async with McpToolset(url=url, prefix="ledger") as toolset:
        turn = await ToolTurn(toolset, ("ledger_add_numbers", ADD_CALL[1]), permissions=permissions).run()
    assert (len(requests), turn.monitor.of_kind("tool")[0].outcome) == (prompt_count, outcome)


@pytest.mark.parametrize(
    "pages",
    [{None: ("a", ""), "": ("b", None)}, {None: ("a", "1"), "1": ("b", ""), "": ("a", "1")}],
    ids=["next page", "end of list on a legacy server"],
)
async def test_pagination_handles_an_empty_cursor(pages):
    async def list_tools(cursor):
        name, next_cursor = pages[cursor]
        return ListToolsResult(tools=[Tool(name=name, input_schema={"type": "object"})], next_cursor=next_cursor)

    client = SimpleNamespace(server_capabilities=SimpleNamespace(tools={}), list_tools=list_tools)
    tools = build_tools(await _list_all_pages(client))
    assert [tool.declaration.name for tool in tools] == ["a", "b"]


@pytest.mark.parametrize("encoded", ["+/+/AA==", "-_-_AA==", "+/+/AA", "+/+/\nAA==\n"])
async def test_base64_variants_are_decoded(encoded):
    ctx, image = ToolContext.allow_all(), ImageContent(data=encoded, mime_type="image/png")
    [saved] = (await convert_tool_result(CallToolResult(content=[image]), "draw", ctx))["attachments"]
    assert (await ctx.load_artifact(saved["artifact"])).as_bytes() == b"\xfb\xff\xbf\0"
