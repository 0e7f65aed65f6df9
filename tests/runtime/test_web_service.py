"""Runner features that web services use: artifacts, approvals and tasks outside a turn, and client disconnects."""

import asyncio

import pytest

from adktrace import (
    Blob,
    Content,
    DatabaseSessionService,
    FileAccess,
    InMemorySessionService,
    Monitor,
    ParallelAgent,
    Part,
    Permissions,
    RunConfig,
    SessionPrompter,
    TaskSpec,
    ToolAccess,
)
from adktrace.testing import calls, say
from tests.runtime.helpers import (
    BlockingTool,
    RecordingRunner,
    assert_calls_have_responses,
    create_agent,
    create_tool_agent,
    get_tool_results,
)

SESSION_IDS = {"user_id": "u", "session_id": "s"}


@pytest.fixture(params=["in memory", "durable"])
async def sessions(request, tmp_path):
    service = DatabaseSessionService(tmp_path / "s.db") if request.param == "durable" else InMemorySessionService()
    yield service
    await service.close()


async def start_task(ctx):
    return await ctx.spawn_task(TaskSpec("job"))


async def test_artifacts_are_accessible_outside_a_turn():
    runner = RecordingRunner(create_agent("a", say("ok")))
    assert [await runner.save_artifact("a.txt", Part(text=text), **SESSION_IDS) for text in ("one", "zwölf")] == [0, 1]
    await runner.save_artifact("user:b", Part(text="b"), user_id="u")
    assert await runner.list_artifacts(**SESSION_IDS) == ["a.txt", "user:b"]
    assert await runner.list_artifacts(user_id="u") == ["user:b"]
    assert (await runner.load_artifact("a.txt", **SESSION_IDS)).as_bytes() == "zwölf".encode()
    assert (await runner.load_artifact("a.txt", 0, **SESSION_IDS)).as_text() == "one"
    assert await runner.load_artifact("a.txt", user_id="other", session_id="s") is None
    assert [step.detail.operation for step in runner.monitor.steps] == ["save"] * 3
    with pytest.raises(ValueError, match="session_id="):
        await runner.load_artifact("a.txt", user_id="u")


async def test_upload_without_a_mime_type_is_readable_as_text():
    runner, upload = RecordingRunner(create_agent("a", say("ok"))), Blob("\ufeffzwölf".encode(), None, "a.txt")
    await runner.run_turn(
        Content("user", [Part(inline_data=upload)]), config=RunConfig(save_input_blobs_as_artifacts=True)
    )
    part = await runner.load_artifact("a.txt", **SESSION_IDS)
    assert (part.as_text(), part.as_bytes(), part.mime_type) == ("zwölf", upload.data, "application/octet-stream")


async def test_pending_request_includes_immutable_tool_args(sessions):
    def issue_refund(amount: int, to: list[str]):
        return "refunded"

    permissions = Permissions(ask=[ToolAccess("issue_refund")], prompter=SessionPrompter(sessions, app_name="app"))
    runner = RecordingRunner(
        create_tool_agent(issue_refund, {"amount": 64, "to": ["ada"]}),
        session_service=sessions,
        permissions=permissions,
    )
    turn = asyncio.create_task(runner.run_turn())
    while not (pending := await runner.approvals.pending(**SESSION_IDS)):
        await asyncio.sleep(0.01)
    assert (pending[0].action, pending[0].tool_args) == ("call issue_refund", {"amount": 64, "to": ["ada"]})
    with pytest.raises(TypeError):
        pending[0].tool_args["to"].append("eve")
    await runner.approvals.answer(pending[0].id, True, **SESSION_IDS)
    assert get_tool_results(await turn) == [{"result": "refunded"}]


async def test_task_is_not_accessible_to_another_user():
    blocking_tool = BlockingTool()
    runner = RecordingRunner(create_tool_agent(start_task), task_kinds={"job": lambda *_: blocking_tool()})
    task_id = get_tool_results(await runner.run_turn())[0]["result"]
    await blocking_tool.started.wait()
    assert (await runner.tasks.get(task_id, user_id="eve"), await runner.tasks.cancel(task_id, user_id="")) == (
        None,
        False,
    )
    with pytest.raises(KeyError):
        await runner.tasks.wait(task_id, user_id="eve")
    assert await runner.tasks.cancel(task_id, user_id="u")


async def test_toolset_close_error_does_not_prevent_closing_other_toolsets():
    closed = []

    class UnclosableToolset:
        async def get_tools(self, ctx):
            return []

        async def close(self):
            closed.append(self)
            raise ConnectionError

    with pytest.raises(ConnectionError):
        await RecordingRunner(create_agent("a", tools=[UnclosableToolset(), UnclosableToolset()])).close()
    assert len(closed) == 2


async def test_repeated_stream_cancellation_leaves_the_session_consistent(sessions, tmp_path):
    """Starlette cancels a handler at every `await` until it exits. Start doing so at each step boundary in turn."""

    async def use_context(ctx):
        ctx.state["allowed"] = await ctx.request_permission(FileAccess("/elsewhere"))
        await ctx.save_artifact("a", Part(text="x"))

    async def approve_request(request):
        return True

    def write_in_thread(ctx):
        ctx.state["threaded"] = True

    class CancellingMonitor(Monitor):
        def on_start(self, ctx, step):
            nonlocal remaining_boundaries
            remaining_boundaries -= 1
            if remaining_boundaries == 0:
                cancel_repeatedly()

        on_end = on_start

    def cancel_repeatedly():
        if reader.cancel():
            asyncio.get_running_loop().call_soon(cancel_repeatedly)

    async def read_events():
        async with runner.stream("hi", **SESSION_IDS) as events:
            return [event async for event in events]

    script = calls([("use_context", {}), ("write_in_thread", {}), ("start_task", {})]), say("All done.")
    branches = [
        create_agent(name, *script, repeat=True, tools=[use_context, write_in_thread, start_task]) for name in "ab"
    ]
    options = {"session_service": sessions, "files_root": tmp_path, "task_kinds": {"job": lambda *_: None}}
    runner = RecordingRunner(
        ParallelAgent("parallel", sub_agents=branches),
        [CancellingMonitor()],
        permissions=Permissions(prompter=approve_request),
        **options,
    )
    for boundary_index in range(1, 50):
        remaining_boundaries, reader = boundary_index, asyncio.create_task(read_events())
        await asyncio.wait([reader])
        remaining_boundaries = -1
        assert reader.cancelled() or reader.result()
        assert (await runner.run_turn()).text == "All done.\n\nAll done."
        await runner.close()
        assert sorted(step.id for step in runner.monitor.steps) == [step.id for step in runner.monitor.started]
    for branch in branches:
        assert_calls_have_responses(branch.model.requests[-1].contents)
    assert {task.status for task in await runner.tasks.list()} == {"completed"}
    assert set(runner.get_outcomes("invocation")) == {"ok", "cancelled"}
