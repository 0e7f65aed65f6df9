"""An application whose side effects are lines in a file, so that any process can count them."""

import json
import os
from pathlib import Path

from adktrace import (
    DatabaseSessionService,
    LlmAgent,
    ObjectStoreArtifactService,
    Part,
    Permissions,
    SessionPrompter,
    TaskSpec,
    TemporalTaskBackend,
    ToolAccess,
    ToolContext,
)
from tests.durable_turns.helpers import IDS, PlanModel
from tests.runtime.helpers import RecordingRunner
from tests.support.programs import wait_until_async

AGENT_PLAN = (("look_up", {}), ("block", {}), ("refund", {}))


class Application:
    def __init__(self, directory):
        self._directory = Path(directory)
        self._effects_path = self._directory / "effects"
        self._effects_path.touch()
        self.spawn_errors = []

    @property
    def effects(self):
        return self._effects_path.read_text().split()

    def record_effect(self, name):
        with self._effects_path.open("a") as file:
            file.write(f"{name}\n")

    async def wait_for_effect(self, name, count=1):
        await wait_until_async(lambda: self.effects.count(name) >= count)

    async def look_up(self):
        self.record_effect("look_up")

    async def refund(self):
        self.record_effect("refund")

    async def block(self):
        self.record_effect("block")
        await self.wait_for_effect("unblock")

    async def start_task(self, ctx: ToolContext):
        request = json.loads(ctx.user_content.text)
        try:
            task_id = await ctx.spawn_task(TaskSpec(request["kind"], request["title"], request["params"]))
        except ConnectionError as error:
            self.spawn_errors.append(str(error))
            raise
        if request["params"].get("ask_after_spawn"):
            await ctx.request_permission(ToolAccess("start"))
        return task_id

    async def handle_task(self, params, ctx):
        if params.get("ask") and await ctx.request_permission(ToolAccess("refund")):
            await self.refund()
        await ctx.report_progress(0.5, params.get("text", "halfway"))
        if params.get("block"):
            await self.block()
        if params.get("fail"):
            raise ValueError(params["text"])
        if params.get("artifact"):
            await ctx.save_artifact("output.txt", Part((await ctx.load_artifact("input.txt")).text.upper()))
        return {"text": params.get("text"), "state": dict(ctx.state), "files_key": ctx.files_key}

    def create_runner(self, sessions, task_backend, ask=(), has_prompter=False, plan=AGENT_PLAN, **options):
        clerk = LlmAgent("clerk", PlanModel(*plan), tools=[self.look_up, self.block, self.refund], background=True)
        agent = LlmAgent("front", PlanModel(("start_task", {})), tools=[self.start_task, clerk])
        options.setdefault("artifact_service", ObjectStoreArtifactService(self._directory / "artifacts"))
        prompter = SessionPrompter(sessions, app_name="app") if has_prompter else None
        runner = RecordingRunner(
            agent,
            session_service=sessions,
            task_backend=task_backend,
            files_root=self._directory / "files",
            permissions=Permissions(
                ask=[ToolAccess(name) for name in ask], prompter=prompter, suspend_for=None if prompter else 3600
            ),
            **options,
        )
        runner.tasks.register("job", self.handle_task)
        runner.tasks.register("idempotent_job", self.handle_task, idempotent=True)
        return runner


async def spawn_task(runner, kind="job", run_options=(), **params):
    """Run a turn that spawns one task, and return the task's record."""
    options = IDS | dict(run_options)
    params |= {"agent": "clerk", "request": params.get("text", "go")}
    await runner.run(json.dumps({"kind": kind, "title": params.get("text", ""), "params": params}), **options)
    return (await runner.tasks.list(options["user_id"], options["session_id"]))[-1]


async def wait_for_status(runner, task, status):
    async def has_status():
        return (await runner.tasks.get(task.id)).status == status

    await wait_until_async(has_status)


def __getattr__(name):
    """Create the runner of `adktrace worker tests.task_backends.application:runner` from the environment."""
    if name != "runner":
        raise AttributeError(name)
    directory, url, address, task_queue = json.loads(os.environ["TEST_DEPLOYMENT"])
    backend = address and TemporalTaskBackend(address, task_queue=task_queue, heartbeat_timeout=2)
    return Application(directory).create_runner(DatabaseSessionService(url), backend)
