import itertools
from typing import Any

from pydantic_ai import Agent, InstrumentationSettings
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage
from workload import CALLS, INPUT_TOKENS, INSTRUCTION, OUTPUT_TOKENS, PROMPT, REPLY, Turn, book_room, get_weather

script = itertools.cycle([*(ToolCallPart(name, args) for name, args in CALLS), TextPart(REPLY)])


async def generate_response(messages: Any, info: Any) -> ModelResponse:
    return ModelResponse([next(script)], usage=RequestUsage(input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS))


def make_turn(provider: Any) -> Turn:
    if provider:
        Agent.instrument_all(InstrumentationSettings(tracer_provider=provider, include_content=False))
    model = FunctionModel(generate_response, model_name="gpt-4o-mini")
    agent = Agent(model, name="planner", instructions=INSTRUCTION, tools=[get_weather, book_room])

    async def run_turn() -> str:
        return (await agent.run(PROMPT)).output

    return run_turn
