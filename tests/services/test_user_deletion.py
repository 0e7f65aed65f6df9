import asyncio
from types import SimpleNamespace

import pytest

from adktrace import (
    DatabaseMemoryService,
    InMemoryArtifactService,
    LlmAgent,
    ObjectStoreArtifactService,
    Part,
    Permissions,
    Runner,
    SessionBusyError,
    SessionKey,
    SessionPrompter,
    TaskSpec,
    ToolAccess,
    ToolContext,
)
from adktrace.testing import ScriptedModel, call, say
from tests.services.helpers import KEY, append_events, build_event, build_task, execute_sql
from tests.support.programs import wait_until_async

USER_ID, SECRET = "erased-user", "canary7731"


async def store_everything(ctx: ToolContext) -> str:
    """Write the message to every store."""
    text = ctx.user_content.text
    ctx.state[f"user:{text}"] = ctx.state["note"] = text * 2000
    ctx.state["app:version"] = 1
    for name in (text, f"user:{text}"):
        await ctx.save_artifact(name, Part(text=text))
    (ctx.files_dir / "read-only").mkdir(exist_ok=True)
    (ctx.files_dir / "read-only" / "note").write_text(text)
    (ctx.files_dir / "read-only").chmod(0o500)
    return await ctx.spawn_task(TaskSpec("wait", text))


async def write_when_cancelled(params, ctx):
    try:
        await ctx.report_progress(0.5)
        await asyncio.Future()
    finally:
        ctx.state["user:late"] = ctx.user_id
        await ctx.save_artifact("late", Part(text=ctx.user_id))


def create_runner(tool, **options):
    agent = LlmAgent("app", ScriptedModel([call(tool.__name__), say("Done.")], repeat=True), tools=[tool])
    return Runner(agent, task_kinds={"wait": write_when_cancelled}, **options)


def find_files_containing(directory, text):
    return [
        path
        for path in directory.rglob("*")
        if text in path.name or (path.is_file() and text.encode() in path.read_bytes())
    ]


async def test_user_is_deleted_from_every_store_and_file(url_or_none, sessions, peer, create_service, tmp_path):
    options = {"artifact_service": ObjectStoreArtifactService(tmp_path / "artifacts"), "files_root": tmp_path / "files"}
    memory = create_service(url_or_none, DatabaseMemoryService) if url_or_none else None
    runner = create_runner(store_everything, session_service=sessions, memory_service=memory, **options)
    other = create_runner(store_everything, session_service=peer, memory_service=runner.memory_service, **options)
    kept_id = f"{USER_ID[:-1]}x"
    for user_id, text in ((USER_ID, SECRET), (kept_id, "kept")):
        for session_id in ("one", "two"):
            await runner.run(text, user_id, session_id)
            await runner.add_session_to_memory(user_id=user_id, session_id=session_id)
            for scope in ("session", "user"):
                await sessions.grants.add_grant(SessionKey("app", user_id, session_id), scope, scope, user_id)

    async def are_tasks_running():
        return all(task.progress for task in await runner.tasks.list())

    await wait_until_async(are_tasks_running)
    key, kept_key = SessionKey("app", USER_ID, "one"), SessionKey("app", kept_id, "one")
    await sessions.delete(key._replace(session_id="two"))  # Its task, artifacts, memory and files remain.
    tasks, kept_session = await runner.tasks.list(USER_ID), await sessions.get(kept_key)
    assert find_files_containing(tmp_path, SECRET)

    await other.delete_user(USER_ID)

    assert find_files_containing(tmp_path, SECRET) == find_files_containing(tmp_path, USER_ID) == []
    assert await sessions.list("app", USER_ID) == await runner.tasks.list(USER_ID) == []
    assert [await sessions.get(task.session) for task in tasks] == [None, None]
    assert await runner.memory_service.search("app", USER_ID, SECRET) == []
    assert [await sessions.grants.find_grant(key, scope) for scope in ("session", "user")] == [None, None]
    await append_events(peer, build_event(state_delta={"user:new": 1}), key=key)
    assert (await sessions.get(key)).state == {"app:version": 1, "user:new": 1}

    assert await peer.get(kept_key) == kept_session
    assert [task.status for task in await runner.tasks.list(kept_id)] == ["running", "running"]
    assert await runner.list_artifacts(user_id=kept_id, session_id="one") == ["kept", "user:kept"]
    assert len(await runner.memory_service.search("app", kept_id, "kept")) == 2
    assert await sessions.grants.find_grant(kept_key, "user")
    assert (tmp_path / "files" / "app" / kept_id / "one" / "read-only" / "note").read_text() == "kept"

    for user_id in (USER_ID, kept_id, "unknown"):
        await runner.delete_user(user_id)
    for table in ("sessions", "events", "grants", "tasks", "prompts", "memories") if url_or_none else ():
        assert execute_sql(url_or_none, f"SELECT count(*) FROM adktrace_{table}") == [(0,)]


async def test_artifacts_of_similar_ids_are_retained(store_location):
    artifacts = store_location.create_service() if store_location else InMemoryArtifactService()
    kept_keys = [KEY._replace(user_id="ada2"), KEY._replace(user_id="ada/x"), KEY._replace(app_name="other")]
    for key in (KEY, *kept_keys):
        for name in ("a", "user:a"):
            await artifacts.save(key, name, Part(text="text"))
    for user_id in ("ada", "", ".."):
        await artifacts.delete_user("app", user_id)
    assert [await artifacts.list(key) for key in (KEY, *kept_keys)] == [[], *[["a", "user:a"]] * 3]
    assert not store_location or not [path for path in store_location.list_paths() if "/app/ada/" in path]
    assert await artifacts.save(KEY, "a", Part(text="new")) == 0


async def test_pending_prompt_is_denied_so_that_its_turn_ends(sessions, peer):
    permissions = Permissions(ask=[ToolAccess("*")], prompter=SessionPrompter(sessions, app_name="app"), timeout=None)
    runner = create_runner(store_everything, session_service=sessions, permissions=permissions)
    turn = asyncio.create_task(runner.run("Go", *KEY[1:]))
    await wait_until_async(lambda: peer.prompts.list_pending_requests(KEY))
    await create_runner(store_everything, session_service=peer).delete_user("ada")
    assert (await turn).text == "Done."
    assert (await sessions.get(KEY), await sessions.prompts.list_pending_requests(KEY)) == (None, [])


async def test_task_of_stopped_process_is_deleted(url, create_service):
    stopped, sessions = create_service(url), create_service(url)
    await stopped.tasks.save_task(build_task())
    await stopped.close()
    await sessions.delete_user("app", "ada")
    assert await sessions.tasks.list_tasks("app") == []


async def test_own_turn_or_task_cannot_delete_user():
    async def delete_account(ctx: ToolContext) -> str:
        """Delete the account."""
        with pytest.raises(SessionBusyError):
            await runner.delete_user(ctx.user_id)
        return await ctx.spawn_task(TaskSpec("delete"))

    async def delete_in_task(params, ctx):
        await runner.delete_user(ctx.user_id)

    runner = create_runner(delete_account)
    runner.tasks.register("delete", delete_in_task)
    await runner.run("Go")
    [task] = await runner.tasks.list()
    assert (await runner.tasks.wait(task.id)).error.startswith("SessionBusyError")


async def test_custom_service_without_method_is_rejected_before_any_deletion():
    runner = Runner(LlmAgent("app", ScriptedModel([say("Hi.")])), memory_service=SimpleNamespace(search=None))
    await runner.run("Go", *KEY[1:])
    with pytest.raises(NotImplementedError, match=r"SimpleNamespace must define .*delete_user"):
        await runner.delete_user("ada")
    with pytest.raises(TypeError, match="user_id must be a str"):
        await runner.delete_user(None)
    assert await runner.session_service.get(KEY)
