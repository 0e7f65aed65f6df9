"""An application that several processes run concurrently. It prints a record for each acknowledged write."""

import asyncio
import itertools
import json
import random
import sys
from select import select

from adktrace import (
    DatabaseSessionService,
    LlmAgent,
    ObjectStoreArtifactService,
    Part,
    Permissions,
    Runner,
    SessionPrompter,
    TaskSpec,
    ToolAccess,
    ToolContext,
)
from adktrace.testing import ScriptedModel, call, say

SESSION_IDS = ["monday", "tuesday", "wednesday"]


def print_record(*fields):
    # A single write, so that SIGKILL cannot truncate the line.
    sys.stdout.write(json.dumps(fields) + "\n")
    sys.stdout.flush()


def build_artifact_text(label):
    """Return the text for `label`. Some results are large enough to be stored in two objects."""
    return f"{label};" * (40_000 if label.endswith("1") else 1)


async def count_and_save(ctx: ToolContext) -> dict:
    """Increment the counter and save an artifact version."""
    label = ctx.user_content.text
    ctx.state["count"] = ctx.state.get("count", 0) + 1
    ctx.state[f"user:{label}"] = ctx.state[f"app:{label}"] = True
    for name in ("log", "user:log"):
        print_record(
            "saved", ctx.session_id, name, await ctx.save_artifact(name, Part(text=build_artifact_text(label))), label
        )
    if label.startswith("stuck"):
        await hang_forever()
    return {"count": ctx.state["count"]}


async def hang_forever() -> dict:
    """Never return."""
    print_record("hanging")
    return await asyncio.Future()


async def deploy_release() -> str:
    """Deploy the release."""
    return "deployed"


async def launch_task(ctx: ToolContext) -> dict:
    """Start a long task."""
    return {"id": await ctx.spawn_task(TaskSpec("long", "A long task"))}


async def run_long_task(params, ctx):
    await ctx.report_progress(0.5, "half")
    print_record("started", ctx.task_id)
    await asyncio.Future()


def create_runner(sessions, model, **options):
    return Runner(
        LlmAgent(name="agent", model=model, tools=[count_and_save, hang_forever, deploy_release, launch_task]),
        "app",
        session_service=sessions,
        permissions=Permissions(
            ask=[ToolAccess("deploy_release")], prompter=SessionPrompter(sessions, app_name="app"), timeout=None
        ),
        **{"task_kinds": {"long": run_long_task}} | options,
    )


async def call_tool_once(url, tool):
    runner = create_runner(DatabaseSessionService(url), ScriptedModel([call(tool), say("Done.")]))
    result = await runner.run("Go", "ada", "monday", state={"topic": "ore"})
    for task in await runner.tasks.list():
        print_record("ended", (await runner.tasks.wait(task.id)).status)
    print_record("answered", result.events[1].content.parts[0].function_response.response)


async def run_turns(url, store_location, options, name):
    """Run turns in random sessions. The name "stuck" hangs in a tool call."""
    artifacts = ObjectStoreArtifactService(store_location, **json.loads(options))
    model = ScriptedModel([call("count_and_save"), say("Done.")], repeat=True)
    runner, rng = create_runner(DatabaseSessionService(url), model, artifact_service=artifacts), random.Random(name)
    print_record("ready")
    sys.stdin.readline()
    for number in itertools.count():
        label, session_id = f"{name}-{number}", rng.choice(SESSION_IDS)
        async with runner.stream(label, "ada", session_id) as events:
            async for event in events:
                if not event.partial:
                    print_record("event", session_id, event.id)
        print_record("turn", session_id, label)
        if select([sys.stdin], [], [], 0)[0]:  # The parent closed stdin.
            return
