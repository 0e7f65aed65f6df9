"""Reads stored data through public interfaces, for the fixture generator and for the tests."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from adktrace import Approval, FileAccess, LlmAgent, Permissions, Runner, SessionKey, ToolContext
from adktrace.testing import ScriptedModel

DATA_DIRECTORY = Path(__file__).parent / "data"
RETENTION_FLAGS = ("--retention", "36500d")
SESSION_KEY = SessionKey("shop", "ada", "monday")
UNUSUAL_KEY = SessionKey("shop/..", "Zoë 東京", "a/b c")


async def request_write(path: str, ctx: ToolContext) -> dict:
    """Request permission to write a file."""
    return {"allowed": bool(await ctx.request_permission(FileAccess(path, "write"), "Save the report"))}


def approve_by_file_name(request):
    """Approve /srv/shop/SCOPE, and remember the grant for SCOPE."""
    return Approval(True, remember=Path(request.access.path).name, by="ada")


def create_runner(script, tools=(), prompter=None, **options):
    agent = LlmAgent(name="clerk", model=ScriptedModel(script), tools=[request_write, *tools])
    permissions = Permissions(deny=[FileAccess("/srv/private/**")], prompter=prompter)
    return Runner(agent, "shop", permissions=permissions, **{"monitors": []} | options)


def convert_to_json(value):
    if dataclasses.is_dataclass(value):
        return {field.name: convert_to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def assert_released_fields(actual, expected, path="$"):
    """Assert that every field of `expected` has the same value in `actual`, whose objects may have more fields."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{path} is {actual!r}, expected an object"
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_released_fields(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert isinstance(actual, list), f"{path} is {actual!r}, expected an array"
        assert len(actual) == len(expected), f"{path} has {len(actual)} items, expected {len(expected)}"
        for index, value in enumerate(expected):
            assert_released_fields(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"


def read_metric_totals(sidecar):
    """Return the nonzero totals that are derived from spans, without histogram buckets."""
    return {
        json.dumps([sample.name, sample.labels], sort_keys=True): sample.value
        for sample in sidecar.scrape_metrics().samples
        if sample.value
        and sample.name.endswith(("_total", "_count", "_sum"))
        and not sample.name.startswith(("adktrace_sidecar_", "process_", "python_"))
    }


async def read_database(sessions, memory):
    runner = create_runner([], session_service=sessions)
    tasks = await runner.tasks.list(user_id="ada", session_id="monday")
    keys = [SESSION_KEY, SESSION_KEY._replace(session_id="tuesday"), UNUSUAL_KEY, *(task.session for task in tasks)]
    return convert_to_json(
        {
            "session_ids": await sessions.list("shop", "ada"),
            "sessions": [await sessions.get(key) for key in keys],
            "tasks": tasks,
            "memory": {query: await memory.search("shop", "ada", query) for query in ("dogs", "CAFE", "東京")},
        }
    )


async def read_artifacts(artifacts):
    records = []
    for key in (SESSION_KEY, SESSION_KEY._replace(session_id="tuesday"), UNUSUAL_KEY):
        for name in await artifacts.list(key):
            versions = [await artifacts.load(key, name, version) for version in await artifacts.versions(key, name)]
            parts = [{"version": loaded.version, "part": loaded.part} for loaded in versions]
            records.append({"key": key, "name": name, "versions": parts})
    return convert_to_json(records)
