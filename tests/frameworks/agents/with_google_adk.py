"""Google ADK, 1.x or 2.x."""

import asyncio
from contextlib import aclosing

from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, RunConfig, SequentialAgent
from google.adk.agents.run_config import StreamingMode
from google.adk.apps.app import App, EventsCompactionConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import ReflectAndRetryToolPlugin
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool, exit_loop
from google.adk.tools.agent_tool import AgentTool
from google.genai import types
from script import FAIL, PRIVATE, PROMPT, SAY, get_weather, raise_error, script

TRANSFER = [("transfer_to_agent", {"agent_name": "booker"})]


def build_content(*parts, role="model"):
    return types.Content(role=role, parts=[types.Part(**part) for part in parts])


class Model(BaseLlm):
    model: str = "gemini-2.5-flash"

    async def generate_content_async(self, llm_request, stream=False):
        if stream:
            yield LlmResponse(content=build_content({"text": PRIVATE}), partial=True)
        calls, usage = script.pop_step()
        script.add_counts(tool_calls=sum(name in ("transfer_to_agent", "helper", "exit_loop") for name, _ in calls))
        await asyncio.sleep(0)
        parts = [{"function_call": {"name": name, "args": args}} for name, args in calls] or [{"text": PRIVATE}]
        yield LlmResponse(
            content=build_content(*parts),
            finish_reason="STOP",
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=usage["input_tokens"],
                cached_content_token_count=usage["cached"],
                candidates_token_count=usage["output_tokens"] - usage["reasoning"],
                thoughts_token_count=usage["reasoning"],
                total_token_count=usage["input_tokens"] + usage["output_tokens"],
            ),
        )


class ErrorCodeModel(Model):
    async def generate_content_async(self, llm_request, stream=False):
        yield LlmResponse(error_code="RESOURCE_EXHAUSTED", error_message="Slow down.")


class FilteredModel(Model):
    """Returns a response that a safety filter has blocked, in Gemini's format."""

    async def generate_content_async(self, llm_request, stream=False):
        script.add_counts(model_calls=1, input_tokens=50)
        usage = {"prompt_token_count": 50, "candidates_token_count": 0, "total_token_count": 50}
        yield LlmResponse.create(
            types.GenerateContentResponse(candidates=[{"finish_reason": "SAFETY"}], usage_metadata=usage)
        )


def search_flights(city: str) -> dict:
    """Report a failure in the result."""
    script.add_counts(tool_calls=1, tool_errors=1)
    return {"error": "flight search is down", "city": city}


def create_agent(name, **options):
    options.setdefault("tools", [get_weather, search_flights, raise_error])
    return LlmAgent(name=name, model=Model(), instruction=f"Help {PRIVATE}.", **options)


def create_planner(**options):
    return create_agent("planner", sub_agents=[create_agent("booker")], **options)


async def create_runner(root, **options):
    runner = InMemoryRunner(app=App(name="travel", root_agent=root, **options))
    await runner.session_service.create_session(app_name="travel", user_id="ada", session_id="monday")
    return runner


def stream_events(runner, part=None, **config):
    message = build_content(part or {"text": PROMPT}, role="user")
    return runner.run_async(user_id="ada", session_id="monday", new_message=message, run_config=RunConfig(**config))


async def send_message(runner, part=None, **config):
    return [event async for event in stream_events(runner, part, **config)]


async def run_script(root, *steps, **config):
    script.set_steps(*steps)
    await send_message(await create_runner(root), **config)


async def run_transfer():
    await run_script(create_planner(), ["get_weather", "search_flights"], TRANSFER, ["get_weather"], SAY)


async def run_streaming():
    await run_script(
        create_planner(), ["get_weather", "search_flights"], TRANSFER, SAY, streaming_mode=StreamingMode.SSE
    )


async def run_two_turns():
    script.set_steps(["get_weather"], SAY, SAY)
    runner = await create_runner(create_planner())
    await send_message(runner)
    await send_message(runner)


async def run_second_turn_failure():
    script.set_steps(["search_flights"], SAY, FAIL)
    runner = await create_runner(create_planner())
    await send_message(runner)
    await send_message(runner)


async def run_early_stream_close():
    script.set_steps(["get_weather"], TRANSFER, SAY)
    async with aclosing(stream_events(await create_runner(create_planner()))) as stream:
        async for event in stream:
            if event.is_final_response():
                break


async def run_long_history():
    """OpenInference writes several attributes for each message, and a span keeps its last 128."""
    await run_script(create_planner(), ["get_weather"] * 8, *[["get_weather"]] * 20, SAY)


async def run_loop_agent():
    await run_script(
        LoopAgent(name="planner", sub_agents=[create_agent("critic", tools=[exit_loop])]), SAY, [("exit_loop", {})]
    )


async def run_invalid_arguments():
    script.add_counts(tool_calls=1, tool_errors=1)
    await run_script(create_planner(), [("get_weather", {"town": PRIVATE})], SAY)


async def run_handled_tool_failure():
    await run_script(create_planner(on_tool_error_callback=lambda **_: {"error": "It broke."}), ["raise_error"], SAY)


async def run_branch_failure():
    await run_script(ParallelAgent(name="planner", sub_agents=[create_agent("left"), create_agent("right")]), SAY, FAIL)


async def run_parallel_agents():
    await run_script(ParallelAgent(name="planner", sub_agents=[create_agent("left"), create_agent("right")]), SAY, SAY)


async def run_delegation():
    await run_script(
        create_planner(tools=[AgentTool(create_agent("helper"))]),
        [("helper", {"request": PRIVATE})],
        ["get_weather"],
        SAY,
        SAY,
    )


async def run_model_failure():
    await run_script(create_planner(), ["get_weather"], FAIL)


async def run_stream_failure():
    await run_script(create_planner(), FAIL, streaming_mode=StreamingMode.SSE)


async def run_model_failure_after_transfer():
    await run_script(create_planner(), TRANSFER, FAIL)


async def run_tool_failure():
    await run_script(create_planner(), ["raise_error"])


async def run_call_limit():
    await run_script(create_planner(), ["get_weather"], max_llm_calls=1)


def create_substitute_response(**_):
    return LlmResponse(content=build_content({"text": PRIVATE}))


async def run_handled_model_failure():
    await run_script(create_planner(on_model_error_callback=create_substitute_response), FAIL)


async def run_callback_response():
    await run_script(create_planner(before_model_callback=create_substitute_response))


async def run_unknown_tool():
    script.add_counts(tool_calls=1, tool_errors=1)
    await run_script(
        create_planner(on_tool_error_callback=lambda **_: {"error": "No such tool."}), ["unknown_tool"], SAY
    )


async def run_model_error_code():
    script.add_counts(model_calls=1)
    script.counts["outcome"] = "error"
    await run_script(LlmAgent(name="planner", model=ErrorCodeModel()))


async def run_filtered_response():
    script.counts["outcome"] = "error"
    await run_script(LlmAgent(name="planner", model=FilteredModel()))


async def run_filtered_then_successful_agent():
    await run_script(
        SequentialAgent(name="planner", sub_agents=[LlmAgent(name="shy", model=FilteredModel()), create_agent("bold")]),
        SAY,
    )


async def resume_run(confirmed):
    script.set_steps(["get_weather"], SAY)
    runner = await create_runner(create_planner(tools=[FunctionTool(get_weather, require_confirmation=True)]))
    calls = [call for event in await send_message(runner) for call in event.get_function_calls()]
    confirmation = {"id": calls[-1].id, "name": calls[-1].name, "response": {"confirmed": confirmed}}
    await send_message(runner, {"function_response": confirmation})


async def run_approval():
    await resume_run(confirmed=True)


async def run_rejection():
    script.add_counts(tool_calls=1)
    await resume_run(confirmed=False)


async def run_tool_retry():
    script.set_steps(["raise_error"], ["get_weather"], SAY)
    await send_message(await create_runner(create_planner(), plugins=[ReflectAndRetryToolPlugin()]))


async def run_callback_failure():
    def reject_response(**_):
        raise ValueError("Off topic.")

    await run_script(create_planner(after_model_callback=reject_response), SAY)


async def run_compaction():
    """No span has the token counts of the summary call."""
    script.set_steps(SAY, SAY)
    compaction = EventsCompactionConfig(compaction_interval=1, overlap_size=0)
    await send_message(await create_runner(create_planner(), events_compaction_config=compaction))
    script.add_counts(input_tokens=-201, output_tokens=-23, cached=-20, reasoning=-4)
    script.counts["tokens_are_partial"] = True


script.run_scenarios(
    run_transfer,
    run_streaming,
    run_two_turns,
    run_parallel_agents,
    run_delegation,
    run_approval,
    run_callback_response,
    run_handled_model_failure,
    run_model_failure,
    run_stream_failure,
    run_model_failure_after_transfer,
    run_tool_failure,
    run_call_limit,
    run_unknown_tool,
    run_model_error_code,
    run_second_turn_failure,
    run_early_stream_close,
    run_loop_agent,
    run_invalid_arguments,
    run_handled_tool_failure,
    run_branch_failure,
    run_long_history,
    run_rejection,
    run_filtered_response,
    run_filtered_then_successful_agent,
    run_tool_retry,
    run_callback_failure,
    run_compaction,
)
