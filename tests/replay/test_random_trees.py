"""Records seeded random agent trees, replays each unchanged, and then finds each planted change at its step."""

import asyncio
import random
from dataclasses import replace
from itertools import count

import pytest

from adktrace import (
    BaseAgent,
    Compaction,
    Content,
    FunctionCall,
    LlmAgent,
    LoopAgent,
    ModelError,
    ModelResponse,
    ParallelAgent,
    Part,
    RetryPolicy,
    Runner,
    SequentialAgent,
    ToolContext,
    Usage,
)
from adktrace.runtime.playback import describe_step
from adktrace.testing import replay_turn
from tests.replay.helpers import assert_replays, record_turn, reload_recording

FIELDS = ("instruction", "messages", "tool_call", "result", "state")


class GatherAgent(BaseAgent):
    async def run(self, ctx):
        async with asyncio.TaskGroup() as group:
            for agent in self.sub_agents:
                group.create_task(ctx.run(agent))
        return "gathered"


class RandomTree:
    """The agents of `seed`. `change` is the name of an agent and the field that its changed code alters."""

    name, provider = "random", "test"

    def __init__(self, seed, change=(None, None)):
        self.shape_random, self.run_random, self.ids = random.Random(seed), random.Random(-seed), count()
        self.change, self.model_call_count, self.tool_call_count = change, 0, 0
        self.root = self.create_agent(depth=3)

    async def wait_randomly(self):
        if delay := self.run_random.choice([0, 0.001, 0.004]):
            await asyncio.sleep(delay)

    async def generate(self, request, on_text=None):
        self.model_call_count += 1
        await self.wait_randomly()
        choice, names = self.run_random.random(), [tool.name for tool in request.tools]
        if choice < 0.12:
            raise ModelError("Overloaded.", retryable=choice > 0.03)
        if not names or choice > 0.6:
            return ModelResponse(Content("model", [Part(f"reply {self.model_call_count}")]), Usage(10, 1))
        calls = []
        for name in self.run_random.choices(names, k=self.run_random.randint(1, 3)):
            properties = request.tools[names.index(name)].parameters["properties"]
            args = {key: value.get("enum", [f"text {self.model_call_count}"])[0] for key, value in properties.items()}
            calls.append(Part(function_call=FunctionCall(name, args)))
        return ModelResponse(Content("model", calls), Usage(10, 1))

    def create_agent(self, depth):
        name, choose = f"a{next(self.ids)}", self.shape_random.choice
        kind = (
            choose([LlmAgent, LlmAgent, SequentialAgent, ParallelAgent, LoopAgent, GatherAgent]) if depth else LlmAgent
        )
        children = [self.create_agent(depth - 1) for _ in range(choose([1, 2]) if depth else 0)]
        if kind is not LlmAgent:
            return kind(name, sub_agents=children, **({"max_iterations": 2} if kind is LoopAgent else {}))
        field = self.change[1] if self.change[0] == name else None

        async def look_up(query: str):
            self.tool_call_count += 1
            await self.wait_randomly()
            return f"found {query}" + " changed" * (field == "result")

        async def increment(ctx: ToolContext):
            self.tool_call_count += 1
            await self.wait_randomly()
            ctx.state["total"] = ctx.state.get("total", 0) + 1
            if ctx.state["total"] % 3 == 0:
                raise KeyError("total")

        def edit_request(ctx, request):
            if request.tools:
                ctx.state["request_count"] = ctx.state.get("request_count", 0) + 1
            if field == "messages" and request.tools:
                request.contents = [*request.contents, Content("user", [Part("changed")])]

        def edit_response(ctx, response):
            calls = [Part(function_call=replace(call, args={"changed": 1})) for call in response.content.function_calls]
            if field == "state":
                ctx.state["changed"] = True
            return Content("model", calls) if field == "tool_call" and calls else None

        has_transfers, has_callbacks = choose([True, False]), choose([True, True, False])
        return LlmAgent(
            name,
            self,
            "Total {total?}, last {last?}." + " Changed." * (field == "instruction"),
            tools=[look_up, increment, *([] if has_transfers else children)],
            sub_agents=children if has_transfers else [],
            disallow_transfer_to_parent=True,
            disallow_transfer_to_peers=True,
            output_key=choose([None, "last"]),
            retry=RetryPolicy(attempts=2, initial_delay=0.001),
            fallback_model=choose([None, self, self]),
            compaction=choose([None, None, Compaction(max_messages=6, keep_messages=2)]),
            before_model_callback=edit_request if has_callbacks else None,
            after_model_callback=edit_response if has_callbacks else None,
        )


def list_changes(recording):
    """Return the key of the first step that each possible change affects."""
    keys, counting_agents = {}, set()
    [part] = recording.document["parts"]
    steps = part["steps"]
    if "error" in part:  # A step that completes after the fatal error races with the cancellation of its branch.
        failures = [index for index, step in enumerate(steps) if step.get("error") == part["error"]]
        steps = steps[: max(failures, default=len(steps)) + 1]
    for step in steps:
        if step["kind"] == "callbacks":
            counting_agents.add(step["step"].rpartition("/agent:")[2].partition("#")[0])
    for step in steps:
        agent, fields = step["step"].rpartition("/agent:")[2].partition("#")[0], []
        if step["kind"] == "model" and not step["step"].endswith("/summary"):
            fields = ["instruction", "messages"] if agent in counting_agents else ["instruction"]
        elif step["kind"] == "callbacks":
            fields = ["state"]
        elif step["kind"] == "event" and agent in counting_agents and "function_call" in str(step.get("content")):
            fields = ["tool_call"]
        elif step["kind"] == "tool" and step["call"]["name"] == "look_up" and "result" in step:
            fields = ["result"]
        for field in fields:
            keys.setdefault((agent, field), step["step"])
    return keys


@pytest.mark.parametrize("seed", [*range(20), 68])
async def test_a_random_tree_replays_and_each_planted_change_is_found(seed, tmp_path):
    runner = Runner(RandomTree(seed).root)
    await record_turn(runner, "first")
    recording = reload_recording(await record_turn(runner, "second"), tmp_path)

    tree = RandomTree(seed)
    report = await assert_replays(tree.root, recording)
    assert (tree.model_call_count, tree.tool_call_count) == (0, 0)
    assert (report.error is None) == (recording.document["parts"][0]["status"] == "completed")
    await assert_replays(tree.root, report.recording)

    keys = list_changes(recording)
    for field in FIELDS:
        if changes := [change for change in keys if change[1] == field]:
            change = random.Random(seed).choice(changes)
            live_tools = ["look_up"] if field == "result" else []
            report = await replay_turn(RandomTree(seed, change).root, recording, live_tools=live_tools)
            assert (report.divergence.field, report.divergence.step_name) == (field, describe_step(keys[change]))
            assert "changed" in str(report.divergence).lower()
