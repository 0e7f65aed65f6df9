import itertools
import os
from collections.abc import AsyncIterator
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types
from workload import CALLS, INPUT_TOKENS, INSTRUCTION, OUTPUT_TOKENS, PROMPT, REPLY, Turn, book_room, get_weather

os.environ["ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS"] = "false"

script = itertools.cycle([*({"function_call": {"name": name, "args": args}} for name, args in CALLS), {"text": REPLY}])


class Scripted(BaseLlm):
    model: str = "gemini-2.5-flash"

    async def generate_content_async(self, llm_request: Any, stream: bool = False) -> AsyncIterator[LlmResponse]:
        yield LlmResponse(
            content=types.Content(role="model", parts=[types.Part(**next(script))]),
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=INPUT_TOKENS, candidates_token_count=OUTPUT_TOKENS
            ),
        )


def make_turn(provider: Any) -> Turn:
    agent = LlmAgent(name="planner", model=Scripted(), instruction=INSTRUCTION, tools=[get_weather, book_room])
    runner = InMemoryRunner(agent, app_name="trips")

    async def run_turn() -> str:
        session = await runner.session_service.create_session(app_name="trips", user_id="ada")
        message = types.Content(role="user", parts=[types.Part(text=PROMPT)])
        events = [event async for event in runner.run_async(user_id="ada", session_id=session.id, new_message=message)]
        return events[-1].content.parts[0].text

    return run_turn
