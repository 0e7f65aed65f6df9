"""The OpenAI Agents SDK, with its real Responses model on a scripted HTTP transport."""

import itertools
import json

import httpx2 as httpx
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    RunState,
    function_tool,
    input_guardrail,
    trace,
)
from openai import AsyncOpenAI
from script import FAIL, PRIVATE, PROMPT, SAY, cancel_during_tool, get_weather, raise_error, script, wait_forever

TRANSFER = [("transfer_to_booker", {})]
ids = itertools.count()


def create_response(request):
    try:
        calls, usage = script.pop_step()
    except ConnectionError as error:
        return httpx.Response(500, json={"error": {"message": str(error)}})
    invalid = sum(name == "get_forecast" for name, _ in calls)
    script.add_counts(tool_calls=invalid + sum(name == "helper" for name, _ in calls), tool_errors=invalid)
    output = [
        {"type": "function_call", "call_id": f"call_{next(ids)}", "name": name, "arguments": json.dumps(args)}
        for name, args in calls
    ]
    if request.url.path.endswith("/chat/completions"):
        return httpx.Response(200, json=build_chat_completion(output, usage))
    text = {"type": "output_text", "text": PRIVATE, "annotations": []}
    response = {
        "id": "resp_1",
        "object": "response",
        "created_at": 0,
        "model": "gpt-4o-mini",
        "status": "completed",
        "instructions": json.loads(request.content)["instructions"],
        "output": output or [{"type": "message", "id": "m", "role": "assistant", "content": [text]}],
        "tools": [],
        "usage": {
            "input_tokens": usage["input_tokens"],
            "output_tokens": usage["output_tokens"],
            "total_tokens": usage["input_tokens"] + usage["output_tokens"],
            "input_tokens_details": {"cached_tokens": usage["cached"], "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": usage["reasoning"]},
        },
    }
    if not json.loads(request.content).get("stream"):
        return httpx.Response(200, json=response)
    event = json.dumps({"type": "response.completed", "sequence_number": 0, "response": response})
    return httpx.Response(200, text=f"data: {event}\n\n", headers={"content-type": "text/event-stream"})


def build_chat_completion(output, usage):
    script.add_counts(cached=-usage["cached"], reasoning=-usage["reasoning"])
    calls = [{"type": "function", "id": call["call_id"], "function": call} for call in output]
    message = {"role": "assistant", "tool_calls": calls} if calls else {"role": "assistant", "content": PRIVATE}
    tokens = {"prompt_tokens": usage["input_tokens"], "completion_tokens": usage["output_tokens"]}
    return {
        "id": "chat_1",
        "model": "gpt-4o-mini",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": tokens | {"total_tokens": sum(tokens.values())},
    }


@function_tool
def search_flights(city: str) -> dict:
    """Fail with an error that is returned to the model."""
    return raise_error(city)


@function_tool
def get_forecast(days: int) -> dict:
    """Return the forecast. The scenarios call it only with invalid arguments."""
    raise AssertionError


def create_agent(name, api=OpenAIResponsesModel, **options):
    transport = httpx.AsyncClient(transport=httpx.MockTransport(create_response))
    client = AsyncOpenAI(api_key="none", base_url="http://127.0.0.1/v1", max_retries=0, http_client=transport)
    fatal = function_tool(raise_error, failure_error_function=None)
    options.setdefault("tools", [function_tool(get_weather), search_flights, get_forecast, fatal])
    return Agent(name, model=api("gpt-4o-mini", client), instructions=f"Help {PRIVATE}.", **options)


def create_planner(**options):
    return create_agent("planner", handoffs=[create_agent("booker")], **options)


async def run_script(root, *steps, **options):
    script.set_steps(*steps)
    return await Runner.run(root, PROMPT, **options)


async def stream_script(*steps):
    script.set_steps(*steps)
    async for _ in Runner.run_streamed(create_planner(), PROMPT).stream_events():
        pass


async def run_transfer():
    await run_script(create_planner(), ["get_weather", "search_flights"], TRANSFER, ["get_weather"], SAY)


async def run_streaming():
    await stream_script(["get_weather", "search_flights"], TRANSFER, SAY)


async def run_two_turns():
    await run_script(create_planner(), ["get_weather"], SAY)
    await run_script(create_planner(), SAY)


async def run_long_history():
    await run_script(create_planner(api=OpenAIChatCompletionsModel), ["get_weather"] * 40, SAY)


async def run_chat_completions():
    await run_script(create_planner(api=OpenAIChatCompletionsModel), ["get_weather", "search_flights"], SAY)


async def run_chat_completions_failure():
    await run_script(create_planner(api=OpenAIChatCompletionsModel), ["get_weather"], FAIL)


async def run_invalid_arguments():
    await run_script(create_planner(), [("get_forecast", {"days": PRIVATE})], SAY)


async def resume_run(decide, *later):
    root = create_planner(tools=[function_tool(get_weather, needs_approval=True)])
    paused = await run_script(root, ["get_weather"], *later, SAY)
    state = paused.to_state()
    decide(state, paused.interruptions[0])
    with trace("resumed"):
        await Runner.run(root, state)


async def run_approval():
    await resume_run(RunState.approve)


async def run_rejection():
    script.add_counts(tool_calls=1)
    await resume_run(RunState.reject)


async def run_persistent_rejection():
    """The first call has only its approval request span. The second is denied immediately, which is not an error."""
    script.add_counts(tool_calls=2)
    await resume_run(lambda state, interruption: state.reject(interruption, always_reject=True), ["get_weather"])


async def run_unknown_tool():
    await run_script(create_planner(), ["unknown_tool"])


async def run_handled_unknown_tool():
    await run_script(
        create_planner(), ["unknown_tool"], SAY, run_config=RunConfig(tool_not_found_behavior="return_error_to_model")
    )


async def run_stop_on_first_tool():
    await run_script(create_planner(tool_use_behavior="stop_on_first_tool"), ["search_flights"])


async def run_delegation():
    await run_script(
        create_planner(tools=[create_agent("helper").as_tool("helper", "Help.")]),
        [("helper", {"input": PRIVATE})],
        SAY,
        SAY,
    )


async def run_streaming_tool_failure():
    await stream_script(["raise_error"])


async def run_delegate_failure():
    await run_script(
        create_planner(tools=[create_agent("helper").as_tool("helper", "Help.")]),
        [("helper", {"input": PRIVATE})],
        FAIL,
        SAY,
    )
    script.add_counts(tool_errors=1)


async def run_model_failure():
    await run_script(create_planner(), ["get_weather"], FAIL)


async def run_stream_failure():
    await stream_script(FAIL)


async def run_model_failure_after_transfer():
    await run_script(create_planner(), TRANSFER, FAIL)


async def run_tool_failure():
    await run_script(create_planner(), ["raise_error"])


async def run_call_limit():
    await run_script(create_planner(), ["get_weather"], max_turns=1)


async def run_invalid_output():
    await run_script(create_planner(output_type=int), SAY)


async def run_guardrail_tripwire():
    trip = input_guardrail(lambda *_: GuardrailFunctionOutput(PRIVATE, True), name="topic", run_in_parallel=False)
    await run_script(create_planner(input_guardrails=[trip]))


async def run_tool_timeout():
    script.add_counts(tool_errors=1)
    await run_script(create_planner(tools=[function_tool(wait_forever, timeout=0.05)]), ["wait_forever"], SAY)


async def run_cancellation():
    await cancel_during_tool(run_script(create_planner(tools=[function_tool(wait_forever)]), ["wait_forever"]))


script.run_scenarios(
    run_transfer,
    run_streaming,
    run_two_turns,
    run_invalid_arguments,
    run_approval,
    run_delegate_failure,
    run_model_failure,
    run_stream_failure,
    run_model_failure_after_transfer,
    run_tool_failure,
    run_call_limit,
    run_invalid_output,
    run_guardrail_tripwire,
    run_rejection,
    run_unknown_tool,
    run_handled_unknown_tool,
    run_stop_on_first_tool,
    run_delegation,
    run_streaming_tool_failure,
    run_chat_completions,
    run_chat_completions_failure,
    run_long_history,
    run_persistent_rejection,
    run_tool_timeout,
    run_cancellation,
)
