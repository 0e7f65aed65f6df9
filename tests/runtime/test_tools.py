import asyncio
import functools
import math
import sys
import threading
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from adktrace import FunctionTool, ToolContext, create_tool
from adktrace.testing import call, calls, say
from tests.runtime.helpers import RecordingRunner, create_agent, create_tool_agent, get_tool_results


class Trip(BaseModel):
    day: date


@dataclass
class Point:
    x: float


def test_schema_is_built_from_annotations_and_docstring():
    def search_pages(
        query: str, context: ToolContext, limit: Annotated[int, Field(gt=0)] = 5, sort: Literal["a", "z"] = "a"
    ):
        """Find pages.

        Args:
            query: What to look for.
        """

    declaration = FunctionTool(search_pages).declaration
    assert (declaration.name, declaration.description) == ("search_pages", "Find pages.")
    assert declaration.parameters["required"] == ["query"]
    assert declaration.parameters["properties"] == {
        "query": {"type": "string", "description": "What to look for."},
        "limit": {"type": "integer", "default": 5, "exclusiveMinimum": 0},
        "sort": {"type": "string", "default": "a", "enum": ["a", "z"]},
    }


async def test_arguments_are_validated_and_mutable_for_any_parameter_name():
    async def book_trip(
        trip: Trip, /, json: list[int], _id: str, db, model_config=1, c: ToolContext | None = None, **extra_args
    ):
        json.append(model_config)
        return [trip.day.year, json, _id, db, c.function_call_id, extra_args]

    tool = FunctionTool(functools.partial(book_trip, db="bound"))
    args = {"trip": {"day": "2030-01-02"}, "json": ["7"], "_id": "x", "other": 1}
    assert get_tool_results(await RecordingRunner(create_tool_agent(tool, args)).run_turn()) == [
        {"result": [2030, [7, 1], "x", "bound", "call_1_0", {"other": 1}]}
    ]


async def test_null_is_accepted_only_if_the_default_is_none():
    def find_forecast(city: str = None, days: int = 1):  # noqa: RUF013
        return [city, days]

    tool_calls = calls([("find_forecast", {"city": None}), ("find_forecast", {"days": None})])
    accepted, rejected = get_tool_results(
        await RecordingRunner(create_agent("a", tool_calls, say("ok"), tools=[find_forecast])).run_turn()
    )
    assert accepted == {"result": [None, 1]}
    assert "days" in rejected["error"]


async def test_infinite_default_is_applied_and_omitted_from_the_schema():
    class Budget(BaseModel):
        max_cost: float = math.inf

    def is_unlimited(max_cost: float = math.inf):
        return max_cost > 1e308

    tools = [is_unlimited, create_tool("nested", schema=Budget, fn=lambda args, ctx: args.max_cost > 1e308)]
    script = calls([("is_unlimited", {}), ("nested", {})]), say("{}")
    agent = create_agent("a", *script, tools=tools, output_schema=Budget, output_key="budget")
    runner = RecordingRunner(agent)
    turn = await runner.run_turn()
    assert (get_tool_results(turn), turn.output) == ([{"result": True}] * 2, Budget())
    assert [tool.parameters["properties"] for tool in agent.model.requests[0].tools] == [
        {"max_cost": {"type": "number"}}
    ] * 2
    assert (await runner.load_session()).state == {"budget": {"max_cost": "inf"}}


async def test_create_tool_passes_validated_arguments_and_context():
    tool = create_tool(name="plan", description="Plan.", schema=Trip, fn=lambda args, ctx: [args.day.day, ctx.user_id])
    assert get_tool_results(await RecordingRunner(create_tool_agent(tool, {"day": "2030-01-02"})).run_turn()) == [
        {"result": [2, "u"]}
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, {"result": None}),
        ({"error": None}, {"error": None}),
        (Trip(day=date(2030, 1, 2)), {"day": "2030-01-02"}),
        (Point(float("nan")), {"x": "nan"}),
        ({1: {2}, "b": b"\xff", "s": "\ud800\0"}, {"1": [2], "b": "_w==", "s": "\ud800\0"}),
        (Ellipsis, {"result": "Ellipsis"}),
    ],
)
async def test_tool_result_is_converted_to_json(value, expected):
    async def return_value():
        return value

    runner = RecordingRunner(create_tool_agent(return_value))
    assert get_tool_results(await runner.run_turn()) == [expected]
    assert runner.get_outcomes("tool") == ["ok"]


async def simulate_failure(mode: str):
    if mode == "exit":
        sys.exit(2)
    if mode == "cancel":
        raise asyncio.CancelledError
    if mode == "raise":
        raise OSError("disk full")
    return {"error": "lookup failed"}


@pytest.mark.parametrize(
    ("response", "error_type", "expected_message"),
    [
        (call("simulate_failure", {"mode": "raise"}), "OSError", "disk full"),
        (call("simulate_failure", {"mode": "exit"}), "SystemExit", "2"),
        (call("simulate_failure", {"mode": "cancel"}), "CancelledError", "Cancelled"),
        (call("simulate_failure", {"mode": "return"}), "ToolError", "lookup failed"),
        (call("simulate_failure", {}), "InvalidArgumentsError", "mode: Field required"),
        (call("simulate_failure", {"mode": "x", "dry_run": True}), "InvalidArgumentsError", "dry_run"),
        (call("simulate_failure", '{"mode": '), "InvalidArgumentsError", "valid JSON"),
        (call("simulate_failure", {"mode": "rai"}, finish_reason="length"), "InvalidArgumentsError", "incomplete"),
        (call("unknown_tool"), "UnknownToolError", "The tools are: simulate_failure"),
    ],
)
async def test_tool_error_is_returned_to_the_model_and_the_turn_continues(response, error_type, expected_message):
    runner = RecordingRunner(create_agent("a", response, say("sorry"), tools=[simulate_failure]))
    turn = await runner.run_turn()
    [step] = runner.monitor.of_kind("tool")
    assert (turn.text, step.outcome, step.error.type) == ("sorry", "error", error_type)
    assert step.detail.known == (error_type != "UnknownToolError")
    assert expected_message in get_tool_results(turn)[0]["error"]


async def test_blocking_tools_run_concurrently_and_results_are_in_call_order():
    barrier = threading.Barrier(3, timeout=30)

    def wait_at_barrier(n: int):
        barrier.wait()
        return n

    runner = RecordingRunner(
        create_agent("a", calls([("wait_at_barrier", {"n": n}) for n in range(3)]), say("ok"), tools=[wait_at_barrier])
    )
    assert get_tool_results(await runner.run_turn()) == [{"result": n} for n in range(3)]


async def test_skip_summarization_returns_the_tool_result_as_the_reply():
    async def render_table(ctx: ToolContext):
        ctx.actions.skip_summarization = True
        return "| a |"

    assert (
        await RecordingRunner(create_agent("a", call("render_table"), tools=[render_table])).run_turn()
    ).text == "| a |"


async def test_toolset_is_listed_on_each_run_and_closed_with_the_runner():
    class ConditionalToolset:
        closed = False

        async def get_tools(self, ctx):
            return [FunctionTool(simulate_failure)] if ctx.state.get("enabled") else []

        async def close(self):
            self.closed = True

    toolset = ConditionalToolset()
    agent = create_agent("a", say("ok"), repeat=True, tools=[toolset])
    async with RecordingRunner(agent) as runner:
        await runner.run_turn()
        await runner.run_turn(state={"enabled": True})
    assert [len(request.tools) for request in agent.model.requests] == [0, 1]
    assert toolset.closed


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([simulate_failure, simulate_failure], "two tools named"),
        ([lambda: 1], "name="),
        (["search"], "got str"),
        (simulate_failure, "must be a list"),
    ],
)
def test_invalid_tools_raise_when_the_agent_is_constructed(tools, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_agent("a", tools=tools)
