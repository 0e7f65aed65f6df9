"""Sample values and helper functions for the service tests."""

import asyncio
import sqlite3
from contextlib import closing

from hypothesis import strategies as st

from adktrace.core.content import Content, Part
from adktrace.core.events import Event
from adktrace.core.ids import generate_id
from adktrace.core.permissions import FileAccess, PermissionRequest
from adktrace.services.artifacts.object_store import ObjectStoreArtifactService
from adktrace.services.types import SessionKey, TaskRecord
from tests.support.postgres import run_query

KEY = SessionKey("app", "ada", "monday")

EDGE_CASE_STRINGS = [
    *["a/b", "a%2Fb", "a=2fb", "..", ".", "../../up", "/abs", "a\\b", "a#1", "a?b", " ", "a ", "a.", "con", "user"],
    *["Case", "case", "é", "e\u0301", "報告書" * 20, "nul\0", "\ud800", "\ud83d\ude00", "😀", "a\nb", "'; --", ":x"],
    *["x" * 1000, "x" * 999 + "y"],
]

any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\ud83d\ude00=./A"))


def build_event(text="hello", **fields):
    return Event(generate_id(), "user", "turn", "invocation", 1.5, Content("user", [Part(text=text)]), **fields)


def build_task(task_id="t1", parent=KEY, created_at=1.0):
    return TaskRecord(task_id, "kind", "Title", {"n": [1]}, parent, "turn", created_at, "running")


def build_request(request_id="r1", access=None, key=KEY):
    return PermissionRequest(request_id, access or FileAccess("a.txt", "write"), "Save it", *key, tool_args={"n": [1]})


async def append_events(sessions, *events, key=KEY):
    async with sessions.open(key) as session:
        for item in events:
            await session.append(item)


async def increment_counter(sessions, key=KEY):
    async with sessions.open(key) as session:
        count = session.state.get("count", 0) + 1
        await asyncio.sleep(0)
        await session.append(build_event(str(count), state_delta={"count": count}))


def list_tool_results(turn):
    parts = [part for event in turn.events if event.content for part in event.content.parts]
    return [part.function_response.response for part in parts if part.function_response]


def execute_sql(url, statement):
    """Execute `statement` on a separate connection to `url`, bypassing the service."""
    if url.startswith("postgres"):
        return run_query(url, statement)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60)) as connection, connection:
        return connection.execute(statement).fetchall()


class ArtifactLocation:
    def __init__(self, location, options, store):
        self.location, self.options, self.store = location, options, store

    def create_service(self):
        return ObjectStoreArtifactService(self.location, **self.options)

    def list_paths(self):
        return [entry["path"] for entry in self.store.list().collect()]
