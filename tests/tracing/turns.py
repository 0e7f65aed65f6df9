"""Agents, runners and turns for the tracing tests."""

from adktrace import (
    Approval,
    FileAccess,
    GenerationConfig,
    LlmAgent,
    ModelError,
    Part,
    Permissions,
    RetryPolicy,
    Runner,
    TaskSpec,
    ToolContext,
    WebAccess,
)
from adktrace.testing import ScriptedModel, call, fail, say

ONE_TOOL_TREE = """
invoke_runner clerk
  invoke_agent clerk
    chat scripted
    execute_tool do_work
    chat scripted
"""


def create_agent(script, name="clerk", **options):
    return LlmAgent(name, ScriptedModel(script, repeat=True), **options)


async def do_work() -> str:
    return "done"


def create_runner(tool, *monitors, args=None, **options):
    """Return a runner that calls `tool` once in each turn."""
    agent = create_agent([call(tool.__name__, args), say("Done.")], tools=[tool])
    return Runner(agent, "shop", monitors=monitors, **options)


async def run_and_flush(runner, monitor, receiver, message="Go", **options):
    await runner.run(message, **options)
    assert monitor.flush(60)
    assert runner.monitor_errors == 0
    return receiver.spans


async def run_every_kind_of_step(*monitors):
    async def publish_post(text: str, ctx: ToolContext) -> dict:
        ctx.state["draft"] = text
        await ctx.request_permission(WebAccess("https://example.test/post?draft=1", "POST"), "Post it")
        await ctx.save_artifact("post.md", Part(text=text))
        await ctx.load_artifact("user:absent")
        await ctx.list_artifacts()
        await runner.tasks.wait(await ctx.spawn_task(TaskSpec("index", "Index it")))
        return {"published": True}

    async def erase_data(ctx: ToolContext) -> dict:
        await ctx.request_permission(FileAccess("/srv/data", "delete"), "Tidy up")
        return {"error": "Not allowed."}

    async def run_index_task(params, ctx):
        return "indexed"

    def observe_agent(ctx):
        return None

    token_counts = {"cache_read_tokens": 30, "cache_write_tokens": 10, "reasoning_tokens": 5}
    script = [
        fail(ModelError("Overloaded", retryable=True, retry_after=0)),
        call("publish_post", {"text": "hello"}, input_tokens=100, output_tokens=20, **token_counts),
        call("erase_data"),
        call("unknown_tool"),
        say("Done.", input_tokens=7, output_tokens=3),
    ]
    agent = LlmAgent(
        "clerk",
        ScriptedModel(script, name="gpt-4o", provider="openai"),
        "Be brief.",
        tools=[publish_post, erase_data],
        generation_config=GenerationConfig(temperature=1, max_output_tokens=50, stop_sequences=["END"]),
        retry=RetryPolicy(initial_delay=0.001),
        before_agent_callback=observe_agent,
    )
    permissions = Permissions(deny=[FileAccess("/srv/**", "delete")], prompter=lambda _: Approval(True, by="ops"))
    runner = Runner(agent, "shop", monitors=monitors, permissions=permissions, task_kinds={"index": run_index_task})
    result = await runner.run("Publish it", user_id="ada", session_id="monday")
    assert runner.monitor_errors == 0
    return result
