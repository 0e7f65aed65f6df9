"""Functions that tests run in subprocesses. They print their progress, and exit without closing their service."""

import asyncio
import gc
import json
import os
import signal
import sys
from threading import Thread

from adktrace import LlmAgent, Runner, ToolContext
from adktrace.core.content import Part
from adktrace.services.artifacts.object_store import ObjectStoreArtifactService
from adktrace.services.sessions.sql_service import DatabaseSessionService
from adktrace.services.sql import postgres
from adktrace.services.sql.database import Database
from adktrace.services.types import SessionLostError
from adktrace.testing import ScriptedModel, call, say
from tests.services import application
from tests.services.helpers import (
    KEY,
    append_events,
    build_event,
    build_request,
    build_task,
    increment_counter,
    list_tool_results,
)
from tests.services.schemas import SCHEMAS, extend_schema
from tests.support.programs import wait_until_async


def print_line(line):
    print(line, flush=True)


def wait_for_start():
    print_line("ready")
    sys.stdin.readline()


async def increment_concurrently(url, repeat_count):
    sessions = DatabaseSessionService(url)
    wait_for_start()
    await asyncio.gather(*(increment_counter(sessions) for _ in range(int(repeat_count))))


async def update_shared_state(url, name):
    """Append to a list and increment a counter in ten concurrent sessions, and print the number of increments."""

    def append_id(ctx: ToolContext) -> None:
        """Append the session id."""
        with ctx.state.edit("user:log", default=[]) as log:
            log.append(ctx.session_id)

    def increment_count(ctx: ToolContext) -> None:
        """Increment the counter."""
        ctx.state["user:count"] = ctx.state.get("user:count", 0) + 1

    async def run_session(index):
        model = ScriptedModel([call("append_id"), call("increment_count"), say("Done.")])
        runner = Runner(LlmAgent("app", model, tools=[append_id, increment_count]), session_service=sessions)
        return "error" not in list_tool_results(await runner.run("Go", "ada", f"{name}{index}"))[1]

    sessions = DatabaseSessionService(url)
    await sessions.get(KEY)
    wait_for_start()
    print_line(sum(await asyncio.gather(*map(run_session, range(10)))))


async def hold_session_task_and_prompt(url):
    sessions = DatabaseSessionService(url)
    await sessions.tasks.save_task(build_task())
    async with sessions.open(KEY) as session:
        await session.append(build_event("stored", state_delta={"stored": True}))
        prompt_task = asyncio.create_task(sessions.prompts.ask(build_request()))
        await wait_until_async(lambda: sessions.prompts.list_pending_requests(KEY))
        print_line("holding")
        await prompt_task


async def write_after_resume(url):
    postgres.PostgresBackend.begin_write_statement += "; SET LOCAL idle_in_transaction_session_timeout = '3s'"
    async with DatabaseSessionService(url).open(KEY) as session:
        print_line("holding")
        sys.stdin.readline()
        try:
            await session.append(build_event("late"))
        except SessionLostError as error:
            print_line(type(error).__name__)


async def write_before_and_after_fork(url):
    sessions = DatabaseSessionService(url)
    await append_events(sessions, build_event("before"))
    pipe_reader, pipe_writer = os.pipe()
    if os.fork():
        await append_events(sessions, build_event("parent"))
        await sessions.close()
        return

    def run_child():
        asyncio.run(append_events(sessions, build_event("child"), key=KEY._replace(session_id="child")))
        os.close(pipe_writer)
        os.read(pipe_reader, 1)
        asyncio.run(append_events(sessions, build_event("orphan")))
        print_line("done")
        os._exit(0)

    thread = Thread(target=run_child)
    thread.start()
    thread.join()


async def save_task_and_fork(url, keep_child_running):
    sessions = DatabaseSessionService(url)
    await sessions.tasks.save_task(build_task())
    if not os.fork():
        if keep_child_running == "True":
            sys.stdin.read()
            os._exit(0)
        del sessions
        gc.collect()
        os._exit(0)
    if keep_child_running != "True":
        os.wait()
    await append_events(sessions, build_event("after"))
    print_line("forked")
    sys.stdin.read()


async def save_versions(store_location, options, label, repeat_count):
    artifacts = ObjectStoreArtifactService(store_location, **json.loads(options))
    wait_for_start()
    for number in range(int(repeat_count)):
        repeats = 50_000 if number % 3 == 0 else 1
        version = await artifacts.save(KEY, "race", Part(text=f"{label}-{number};" * repeats))
        print_line(json.dumps([version, f"{label}-{number};", repeats]))


async def save_before_and_after_fork(store_location, options):
    artifacts = ObjectStoreArtifactService(store_location, **json.loads(options))

    async def save_artifact():
        try:
            print_line(await artifacts.save(KEY, "a", Part(text="text")))
        except RuntimeError as error:
            print_line("rejected" if "forked" in str(error) else error)

    for _ in range(2):
        if not os.fork():
            signal.alarm(120)
            thread = Thread(target=asyncio.run, args=[save_artifact()])
            thread.start()
            thread.join()
            os._exit(0)
        os.wait()
        await save_artifact()


async def migrate_schema(url, schema_name, mode):
    """Apply a second migration. In the mode "block", stop between two of its steps until the process is killed."""

    async def block_until_killed(sql):
        print_line("migrating")
        sys.stdin.read()

    steps = [block_until_killed] if mode == "block" else []
    database = Database(url, extend_schema(SCHEMAS[schema_name], *steps))
    wait_for_start()
    print_line(await database.run_operation(lambda sql: sql.fetch_value("SELECT count(*) FROM migration_log")))


if __name__ == "__main__":
    asyncio.run((vars(application) | globals())[sys.argv[1]](*sys.argv[2:]))
