"""The scripted model steps and actual counts that the Python framework programs share.

Each program runs in its framework's environment, after the setup code in docs/frameworks.md.
"""

import asyncio
import json
import sys
from contextlib import nullcontext
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor

PRIVATE = "confidential-words"
CREDENTIAL = "sk-proj-" + "a1B2" * 10
PROMPT = f"Plan {PRIVATE} with {CREDENTIAL}"
FAIL = "fail"
SAY = "say"
COUNTS = ["model_calls", "tool_calls", "tool_errors", "input_tokens", "output_tokens", "cached", "reasoning"]


class Script(SpanProcessor):
    """A step is SAY, FAIL, or a list of calls, each a tool's name or a pair of name and arguments."""

    def set_steps(self, *steps):
        self.steps = list(steps)

    def on_start(self, span, parent_context=None):
        trace_id = f"{span.context.trace_id:032x}"
        if trace_id not in self.counts["traces"]:
            self.counts["traces"].append(trace_id)

    def pop_step(self):
        """Return the next step's tool calls (none for a reply) and usage. Totals include all token kinds."""
        step = self.steps.pop(0)
        self.add_counts(model_calls=1)
        if step == FAIL:
            raise ConnectionError("the model is down")
        call_number = self.counts["model_calls"]
        usage = {
            "input_tokens": 100 * call_number + 1,
            "output_tokens": 10 * call_number + 3,
            "cached": 20,
            "reasoning": 4,
        }
        self.add_counts(**usage)
        if step == SAY:
            return [], usage
        return [(call, {"city": PRIVATE}) if isinstance(call, str) else call for call in step], usage

    def add_counts(self, **amounts):
        for name, amount in amounts.items():
            self.counts[name] += amount

    async def run_scenario(self, scenario, has_http_parent):
        self.counts = dict.fromkeys(COUNTS, 0) | {"traces": [], "outcome": "ok"}
        self.tool_started = asyncio.Event()
        with trace.get_tracer("web").start_as_current_span("POST /chat") if has_http_parent else nullcontext():
            try:
                await scenario()
            except Exception as error:  # noqa: BLE001 - any exception is the scenario's outcome.
                print(scenario.__name__, "raised", type(error).__name__)
                self.counts["outcome"] = "error"
        assert not self.steps, f"{scenario.__name__} did not consume {self.steps}"
        return self.counts

    def run_scenarios(self, *scenarios):
        """Run `scenarios`, then the first under an HTTP span, and write the counts to the path in the last argument."""
        provider = trace.get_tracer_provider()
        provider.add_span_processor(self)
        results = {
            scenario.__name__.removeprefix("run_"): asyncio.run(self.run_scenario(scenario, False))
            for scenario in scenarios
        }
        results["under_http_span"] = asyncio.run(self.run_scenario(scenarios[0], True))
        provider.shutdown()
        Path(sys.argv[-1]).write_text(json.dumps(results))


script = Script()


def get_weather(city: str) -> dict:
    """Return the weather."""
    script.add_counts(tool_calls=1)
    return {"city": city, "error": None}


async def wait_forever(city: str) -> dict:
    """Never return."""
    script.add_counts(tool_calls=1)
    script.tool_started.set()
    await asyncio.Event().wait()


async def cancel_during_tool(run):
    script.counts["outcome"] = "cancelled"
    task = asyncio.create_task(run)
    await script.tool_started.wait()
    task.cancel()
    await asyncio.wait([task])


def raise_error(city: str) -> dict:
    """Raise an unhandled exception."""
    script.add_counts(tool_calls=1, tool_errors=1)
    raise RuntimeError("the tool failed")
