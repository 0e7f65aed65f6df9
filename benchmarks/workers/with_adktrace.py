from collections.abc import Callable
from typing import Any

from workload import CALLS, INPUT_TOKENS, INSTRUCTION, OUTPUT_TOKENS, PROMPT, REPLY, Turn, book_room, get_weather

import adktrace
from adktrace.testing import ScriptedModel, call, say


def make_turn(provider: Any) -> Turn:
    # With a provider, the sidecar in the benchmark's environment gets each span twice, and accepts it once.
    return make_monitored_turn([adktrace.TracingMonitor()] if provider else [])


def make_turn_with_builtin_exporter(endpoint: str) -> tuple[Turn, Callable[[], object]]:
    monitor = adktrace.TracingMonitor(endpoint=endpoint)
    return make_monitored_turn([monitor]), monitor.flush


def make_monitored_turn(monitors: list[adktrace.Monitor]) -> Turn:
    usage: Any = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    script = [*(call(name, args, **usage) for name, args in CALLS), say(REPLY, **usage)]
    model = ScriptedModel(script, repeat=True, name="gpt-4o-mini")
    runner = adktrace.Runner(
        adktrace.LlmAgent("planner", model, INSTRUCTION, tools=[get_weather, book_room]), monitors=monitors
    )

    async def run_turn() -> str:
        return (await runner.run(PROMPT, user_id="ada")).text

    return run_turn
