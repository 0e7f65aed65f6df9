"""Pydantic AI."""

from contextlib import asynccontextmanager

from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, DeferredToolResults, ModelRetry, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import CompletedStreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits
from script import FAIL, PRIVATE, PROMPT, SAY, cancel_during_tool, get_weather, raise_error, script, wait_forever


async def create_response(messages, info):
    calls, usage = script.pop_step()
    invalid = sum(name in ("get_forecast", "unknown_tool") for name, _ in calls)
    script.add_counts(tool_calls=invalid, tool_errors=invalid)
    return ModelResponse(
        parts=[ToolCallPart(name, args) for name, args in calls] or [TextPart(PRIVATE)],
        usage=RequestUsage(
            input_tokens=usage["input_tokens"],
            output_tokens=usage["output_tokens"],
            cache_read_tokens=usage["cached"],
            output_reasoning_tokens=usage["reasoning"],
        ),
    )


class Model(FunctionModel):
    def __init__(self):
        super().__init__(create_response, model_name="gpt-4o-mini")

    @asynccontextmanager
    async def request_stream(self, messages, settings, parameters, run_context=None):
        response = await self.request(messages, settings, parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=parameters, replay_events=True)


def search_flights(city: str) -> dict:
    """Fail with an error that is returned to the model."""
    script.add_counts(tool_calls=1, tool_errors=1)
    raise ModelRetry("flight search is down")


def get_forecast(days: int) -> dict:
    """Return the forecast. The scenarios call it only with invalid arguments."""
    raise AssertionError


def book_trip(ctx: RunContext, city: str) -> dict:
    """Wait for approval."""
    if not ctx.tool_call_approved:
        raise ApprovalRequired(metadata={"city": city})
    return get_weather(city)


async def delegate_booking(city: str) -> str:
    """Delegate, and catch the delegate's failure."""
    script.add_counts(tool_calls=1)
    try:
        return (await create_agent("booker").run(city)).output
    except ConnectionError:
        return "Nobody answered."


def create_agent(name="planner", model=None, **options):
    tools = [get_weather, search_flights, raise_error, get_forecast, book_trip, delegate_booking, wait_forever]
    return Agent(model or Model(), name=name, instructions=f"Help {PRIVATE}.", tools=tools, **options)


async def run_script(*steps, **options):
    script.set_steps(*steps)
    await create_agent().run(PROMPT, metadata={"note": PRIVATE}, conversation_id="monday", **options)


async def run_transfer():
    await run_script(["get_weather", "search_flights"], ["delegate_booking"], ["get_weather"], SAY, SAY)


async def run_streaming():
    script.set_steps(["get_weather", "search_flights"], SAY)
    async with create_agent().run_stream(PROMPT) as result:
        await result.get_output()


async def run_two_turns():
    script.set_steps(["get_weather"], SAY, SAY)
    first = await create_agent().run(PROMPT)
    await create_agent().run(PROMPT, message_history=first.all_messages())


async def run_invalid_arguments():
    await run_script([("get_forecast", {"days": PRIVATE})], SAY)


async def run_invalid_output():
    script.set_steps(*[[("final_result", {"response": PRIVATE})]] * 2)
    await create_agent(output_type=int).run(PROMPT)


async def run_approval():
    script.set_steps(["book_trip"], SAY)
    planner = create_agent(output_type=[str, DeferredToolRequests])
    first = await planner.run(PROMPT)
    approvals = DeferredToolResults(approvals={call.tool_call_id: True for call in first.output.approvals})
    await planner.run(message_history=first.all_messages(), deferred_tool_results=approvals)


async def run_fallback():
    script.set_steps(FAIL, SAY)
    await create_agent(model=FallbackModel(Model(), Model(), fallback_on=(ConnectionError,))).run(PROMPT)


async def run_fallback_exhaustion():
    script.set_steps(FAIL, FAIL)
    await create_agent(model=FallbackModel(Model(), Model(), fallback_on=(ConnectionError,))).run(PROMPT)


async def run_delegate_failure():
    await run_script(["delegate_booking"], FAIL, SAY)


async def run_unknown_tool():
    await run_script(["unknown_tool"], SAY)


async def run_retry_exhaustion():
    await run_script(["search_flights"], ["search_flights"])


async def run_typed_output():
    script.set_steps([("final_result", {"response": PRIVATE})], [("final_result", {"response": 1})])
    await create_agent(output_type=int).run(PROMPT)


async def run_output_function():
    def return_city(city: str) -> str:
        return city

    script.set_steps(["final_result"])
    await create_agent(output_type=return_city).run(PROMPT)


async def run_stream_failure():
    script.set_steps(["get_weather"], FAIL)
    async with create_agent().run_stream(PROMPT) as result:
        await result.get_output()


async def run_model_failure():
    await run_script(["get_weather"], FAIL)


async def run_tool_failure():
    await run_script(["raise_error"])


async def run_call_limit():
    await run_script(["get_weather"], usage_limits=UsageLimits(request_limit=1))


async def run_cancellation():
    await cancel_during_tool(run_script(["wait_forever"]))


async def run_parallel_tool_failure():
    await run_script(["wait_forever", "raise_error"])


script.run_scenarios(
    run_transfer,
    run_streaming,
    run_two_turns,
    run_invalid_arguments,
    run_approval,
    run_fallback,
    run_delegate_failure,
    run_invalid_output,
    run_fallback_exhaustion,
    run_model_failure,
    run_tool_failure,
    run_call_limit,
    run_unknown_tool,
    run_retry_exhaustion,
    run_typed_output,
    run_output_function,
    run_stream_failure,
    run_cancellation,
    run_parallel_tool_failure,
)
