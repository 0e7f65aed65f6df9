"""Common API misuse raises an early error whose message names the fix."""

import asyncio
import functools

import pytest

from adktrace import (
    Blob,
    Content,
    FileAccess,
    FunctionTool,
    InMemorySessionService,
    InvocationContext,
    Monitor,
    Part,
    Permissions,
    RunConfig,
    Runner,
    TaskSpec,
    ToolContext,
    create_tool,
)
from adktrace.testing import RecordingMonitor, ScriptedModel, fail, say
from tests.runtime.helpers import RecordingRunner, create_agent, create_tool_agent, get_tool_results

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


class MissingContextMonitor(Monitor):
    def on_end(self, step):
        pass


class MisnamedMethodMonitor(Monitor):
    def on_step_end(self, ctx, step):
        pass


def take_wrong_context(ctx: InvocationContext):
    pass


def create_runner(**options):
    return Runner(create_agent("a"), **options)


@pytest.mark.parametrize(
    ("misuse_api", "expected_message"),
    [
        (lambda: create_runner(monitors=RecordingMonitor()), "monitors=[...]"),
        (lambda: create_runner(plugins=object()), "plugins=[...]"),
        (lambda: create_runner(monitors=[MissingContextMonitor()]), "called with (ctx, step)"),
        (lambda: create_runner(monitors=[MisnamedMethodMonitor()]), "on_step_end is not a monitor hook"),
        (lambda: create_runner(permissions=[FileAccess("a")]), "Permissions(allow="),
        (lambda: create_runner(session_service="postgresql://a:secret@db/x"), "DatabaseSessionService(url), got str."),
        (lambda: create_runner(session_service=InMemorySessionService), "got the class InMemorySessionService"),
        (lambda: create_runner(artifact_service=InMemorySessionService()), "ObjectStoreArtifactService(url)"),
        (lambda: create_runner(memory_service="memory.db"), "DatabaseMemoryService(url)"),
        (lambda: create_runner(app_name=7), "app_name must be a str"),
        (lambda: create_runner(task_kinds={"job": lambda params: 1}), "called with (params, ctx)"),
        (lambda: create_runner().stream("hi", config={"max_model_calls": 1}), "RunConfig(...)"),
        (lambda: RunConfig(max_model_calls=None), "0 or more"),
        (lambda: create_agent("a", sub_agents=create_agent("b")), "sub_agents=[...]"),
        (lambda: create_agent("a", tools="search"), "tools=[...]"),
        (lambda: create_agent("a", tools=[take_wrong_context]), "Annotate the context as ToolContext"),
        (lambda: create_agent("a", generation_config={"temperature": 0}), "GenerationConfig("),
        (lambda: create_agent("a", retry=3), "RetryPolicy("),
        (lambda: create_agent("a", compaction=True), "Compaction()"),
        (lambda: create_agent("a", output_key=True), "state key"),
        (lambda: create_agent("a", output_schema={"type": "object"}), "pydantic model class"),
        (lambda: create_agent("a", instruction=lambda: "Be kind."), "called with (ctx)"),
        (
            lambda: create_agent("a", before_tool_callback=lambda tool, args, tool_context: None),
            "called with (ctx, call)",
        ),
        (lambda: Permissions(prompter=lambda access, reason: True), "called with (request)"),
        (lambda: create_tool("t", fn=lambda args: 1), "called with (args, ctx)"),
        (lambda: create_tool("t", fn=lambda args, ctx: 1, permissions=["read"]), "list of FileAccess"),
        (lambda: create_tool("t", fn=lambda args, ctx: 1, permissions=lambda args, ctx: []), "called with (args)"),
        (lambda: Content("Hello"), 'Content(role="user"'),
        (lambda: Content("user", "Hello"), "[Part(text=...)]"),
        (lambda: Content("user", ("Hello",)), "[Part(text=...)]"),
        (lambda: Part({"a": 1}), "json.dumps"),
        (lambda: Part(inline_data=b"x"), "Blob(data, mime_type)"),
        (lambda: Blob("Hello", "text/plain"), "text.encode()"),
        (lambda: ScriptedModel(say("Hello")), "script=[...]"),
        (lambda: fail("Overloaded."), "exception must be an exception"),
    ],
)
def test_invalid_argument_raises_immediately(misuse_api, expected_message):
    with pytest.raises((TypeError, ValueError)) as exc_info:
        misuse_api()
    assert expected_message in str(exc_info.value)


async def test_decorator_can_supply_extra_callback_arguments():
    def format_greeting(ctx, name):
        return f"Hello, {name}."

    agent = create_agent(
        "a", before_agent_callback=functools.wraps(format_greeting)(lambda ctx: format_greeting(ctx, "Ada"))
    )
    assert (await RecordingRunner(agent).run_turn()).text == "Hello, Ada."


@pytest.mark.parametrize(
    ("create_object", "option"),
    [
        *((lambda: create_agent("a"), option) for option in ("instruction", "tools", "model", "before_tool_callback")),
        *((create_runner, option) for option in ("agent", "permissions", "monitors", "session_service")),
        (Permissions, "deny"),
    ],
)
def test_assigning_a_constructor_only_option_raises_attribute_error(create_object, option):
    with pytest.raises(AttributeError, match=rf"{option}=\.\.\."):
        setattr(create_object(), option, [])


@pytest.mark.parametrize("in_thread", [True, False])
async def test_unawaited_permission_request_does_not_grant_access(in_thread):
    side_effects = []

    def delete_file(ctx):
        if ctx.request_permission(FileAccess("/elsewhere", "delete"), "Clean up"):
            side_effects.append("deleted")

    async def delete_file_async(ctx):
        delete_file(ctx)

    [result] = get_tool_results(
        await RecordingRunner(create_tool_agent(delete_file if in_thread else delete_file_async)).run_turn()
    )
    assert (side_effects, "await ctx.request_permission" in result["error"]) == ([], True)


def save_without_await(ctx):
    ctx.save_artifact("report.md", Part(text="Lost."))


def spawn_without_await(ctx):
    ctx.spawn_task(TaskSpec("job"))


def list_without_await(ctx):
    return {"names": ctx.list_artifacts()}


@pytest.mark.parametrize("tool", [save_without_await, spawn_without_await, list_without_await])
async def test_missing_await_fails_the_tool_call(tool):
    runner = RecordingRunner(create_tool_agent(tool))
    [result] = get_tool_results(await runner.run_turn())
    assert (runner.get_outcomes("tool"), "`async def`" in result["error"]) == (["error"], True)


async def test_missing_await_fails_the_callback_or_task():
    with pytest.raises(TypeError, match=r"await ctx\.save_artifact"):
        await RecordingRunner(create_agent("a", say("hi"), after_agent_callback=save_without_await)).run_turn()
    start_tool = FunctionTool(lambda ctx: ctx.spawn_task(TaskSpec("job")), name="start_task")
    runner = RecordingRunner(
        create_tool_agent(start_tool), task_kinds={"job": lambda params, ctx: save_without_await(ctx)}
    )
    [spawn_result] = get_tool_results(await runner.run_turn())
    assert "await ctx.save_artifact" in (await runner.tasks.wait(spawn_result["result"])).error


async def test_context_methods_are_accepted_as_coroutines_by_asyncio():
    async def save_concurrently(ctx):
        def save_version():
            return ctx.save_artifact("a", Part(text="x"))

        cancelled_task = asyncio.create_task(save_version())
        cancelled_task.cancel()
        versions = await asyncio.gather(
            save_version(), asyncio.create_task(save_version()), asyncio.wait_for(save_version(), 60)
        )
        return sorted([*versions, await asyncio.to_thread(asyncio.run, save_version())])

    assert get_tool_results(await RecordingRunner(create_tool_agent(save_concurrently)).run_turn()) == [
        {"result": [0, 1, 2, 3]}
    ]
    assert await ToolContext.allow_all().request_permission(FileAccess("/a")) is True


def test_empty_files_root_is_not_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tool = FunctionTool(lambda ctx: ctx.files_dir.is_dir(), name="check_files_dir")
    assert get_tool_results(RecordingRunner(create_tool_agent(tool), files_root="").run_sync("hi")) == [
        {"result": True}
    ]
    assert list(tmp_path.iterdir()) == []
