"""Writes the fixtures of one release. Never regenerate the fixtures of an earlier release with newer code.

Check out the release, and run this from the root of the current repository. It needs PostgreSQL and pg_dump.

    git worktree add ../release COMMIT
    PYTHONSAFEPATH=1 PYTHONPATH=../release python tests/compatibility/data/generate.py COMMIT

The output directory is tests/compatibility/data/COMMIT. The tests run against every such directory.
"""

import asyncio
import json
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path
from urllib.parse import urlencode

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import adktrace
from adktrace import Blob, Content, Part, TaskContext, TaskSpec, ToolContext
from adktrace.testing import call, fail, say

# adktrace is imported from the release, and the tests package from this repository.
sys.path.insert(0, str(Path(__file__).parents[3]))
released = import_module("tests.compatibility.released")
SidecarProcess = import_module("tests.support.sidecar").SidecarProcess
running_postgres = import_module("tests.support.postgres").running_postgres
wait_until = import_module("tests.support.programs").wait_until

IMAGE = Part(inline_data=Blob(bytes(range(256)), "image/png", "logo.png"))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def copy_database(source, destination):
    """Copy a SQLite database into one file, including its write-ahead log."""
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(destination)) as writer:
        reader.backup(writer)


async def export_orders(params: dict, ctx: TaskContext) -> dict:
    await ctx.report_progress(0.5, "Writing rows")
    await ctx.save_artifact("export.csv", Part(text=params["month"]))
    return {"row_count": 1}


async def start_export(ctx: ToolContext) -> dict:
    """Save a report and start a task."""
    await ctx.save_artifact("report.md", Part(text="Draft"))
    await ctx.load_artifact("report.md")
    ctx.state["step"] = 2
    del ctx.state["obsolete"]
    return {"task_id": await ctx.spawn_task(TaskSpec(kind="export", title="Export", params={"month": "May"}))}


def charge_card() -> dict:
    """Raise an error."""
    raise ValueError("The card has expired.")


async def run_turns(**options):
    script = [call("request_write", {"path": f"/srv/shop/{scope}"}) for scope in ("session", "user", "global")]
    script += [call("start_export"), say("Started.", input_tokens=120, output_tokens=8)]
    script += [call("request_write", {"path": "/srv/private/key"}), say("Denied.")]
    script += [call("charge_card", "{malformed"), call("charge_card"), fail(RuntimeError("The model failed."))]
    tools, task_kinds = [start_export, charge_card], {"export": export_orders}
    runner = released.create_runner(script, tools, released.approve_by_file_name, task_kinds=task_kinds, **options)
    async with runner:
        thought = Part(text="Reasoning", thought=True, provider_data={"signature": "abc"})
        message = Content("user", [Part(text="My dog likes the café in 東京."), IMAGE, thought])
        state = {"cart": [1, 2.5, None, {"paid": True}], "obsolete": 1, "user:city": "Oslo", "app:currency": "NOK"}
        await runner.run(message, "ada", "monday", state)
        [task] = await runner.tasks.list(user_id="ada", session_id="monday")
        await runner.tasks.wait(task.id)
        await runner.add_session_to_memory(user_id="ada", session_id="monday")
        await runner.run("Overwrite the key.", "ada", "tuesday")
        try:
            await runner.run("Pay.", "ada", "tuesday")
        except RuntimeError as error:
            print(f"Expected failure: {error}")


async def populate_database(url):
    sessions, memory = adktrace.DatabaseSessionService(url), adktrace.DatabaseMemoryService(url)
    await run_turns(session_service=sessions, memory_service=memory)
    app_name, user_id, session_id = released.UNUSUAL_KEY
    agent = released.create_runner([say("Hei.")]).agent
    await adktrace.Runner(agent, app_name, session_service=sessions, monitors=[]).run("Hi", user_id, session_id)
    expected = await released.read_database(sessions, memory)
    await sessions.close()
    await memory.close()
    return expected


async def write_artifacts(output_directory):
    artifacts = adktrace.ObjectStoreArtifactService(str(output_directory / "artifacts"))
    for text in ("Draft", "", "Final ✓"):
        await artifacts.save(released.SESSION_KEY, "report.md", Part(text=text))
    for name in ("logo.png", "user:avatar.png", "user:avatar.png"):
        await artifacts.save(released.SESSION_KEY, name, IMAGE)
    for name in ("../a/b.txt", "Report", "report", "東京 %20?.txt", "x" * 1024):
        await artifacts.save(released.UNUSUAL_KEY, name, Part(text=name[:20]))
    write_json(output_directory / "artifacts.json", await released.read_artifacts(artifacts))


def build_genai_request(service):
    generator, start_ns = random.Random(service), time.time_ns()
    trace_id, root_id = generator.randbytes(16), generator.randbytes(8)
    request = ExportTraceServiceRequest()
    resource = {"attributes": [{"key": "service.name", "value": {"string_value": service}}]}
    spans = request.resource_spans.add(resource=resource).scope_spans.add(scope={"name": "example"}).spans
    operations = {
        "invoke_agent": {"agent.name": "planner", "conversation.id": service},
        "chat": {"request.model": "gpt-4o", "usage.input_tokens": 100, "usage.output_tokens": 10},
        "execute_tool": {"tool.name": "search"},
    }
    for index, (operation, attributes) in enumerate(operations.items()):
        span = spans.add(trace_id=trace_id, span_id=generator.randbytes(8) if index else root_id, name=operation)
        span.parent_span_id = root_id if index else b""
        span.start_time_unix_nano = start_ns + index * 10**6
        span.end_time_unix_nano = start_ns + (index + 1 if index else 5) * 10**6
        for key, value in {"operation.name": operation, **attributes}.items():
            field = "int_value" if isinstance(value, int) else "string_value"
            span.attributes.add(key=f"gen_ai.{key}", value={field: value})
    return request.SerializeToString()


def scrub_stack_traces(serialized):
    """Remove the directories from the file names in stack traces."""
    request = ExportTraceServiceRequest.FromString(serialized)
    spans = [span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans]
    for attribute in (attribute for span in spans for event in span.events for attribute in event.attributes):
        if attribute.key == "exception.stacktrace":
            attribute.value.string_value = re.sub(r'File "[^"]*/', 'File "', attribute.value.string_value)
    return request.SerializeToString()


def record_requests(directory):
    with SidecarProcess(directory) as sidecar:
        monitor = adktrace.TracingMonitor(sidecar.endpoint, capture_content=False, live=False)
        asyncio.run(run_turns(monitors=[monitor]))
        capturing_monitor = adktrace.TracingMonitor(sidecar.endpoint, capture_content=True, live=False)
        released.create_runner([say("Captured answer.")], monitors=[capturing_monitor]).run_sync("Captured question.")
        monitor.flush()
        capturing_monitor.flush()
        paths = [f"/api/turns/{turn['turn_id']}/export?format=protobuf" for turn in sidecar.get("/api/turns")["turns"]]
        return [scrub_stack_traces(sidecar.http.get(path).raise_for_status().content) for path in reversed(paths)]


def wait_until_counted(sidecar, service):
    wait_until(lambda: sidecar.read_metric("adktrace_invocations_total", service=service), 40)


def write_store(output_directory, temporary_directory):
    requests = record_requests(temporary_directory / "recording")
    with SidecarProcess(temporary_directory / "store", *released.RETENTION_FLAGS) as sidecar:
        for request in [*requests, build_genai_request("counted")]:
            sidecar.send(request)
        wait_until_counted(sidecar, "counted")
        sidecar.send(build_genai_request("pending"))
        assert sidecar.read_metric("adktrace_invocations_total", service="pending") == 0
    shutil.copytree(sidecar.data, output_directory / "store")
    (output_directory / "request.pb").write_bytes(requests[0])
    with SidecarProcess(temporary_directory / "store", *released.RETENTION_FLAGS) as sidecar:
        wait_until_counted(sidecar, "pending")
        paths = [f"/api/{name}" for name in ("turns", "tools", "permissions", "artifacts", "session?session=monday")]
        paths += ["/api/artifact?" + urlencode({"name": "report.md", "user": "ada", "session": "monday"})]
        paths += [f"/api/turns/{turn['turn_id']}" for turn in sidecar.get("/api/turns")["turns"]]
        write_json(output_directory / "api.json", {path: sidecar.get(path) for path in paths})
        write_json(output_directory / "metrics.json", released.read_metric_totals(sidecar))


def write_databases(output_directory, temporary_directory):
    database = temporary_directory / "sessions.db"
    write_json(output_directory / "sqlite.json", asyncio.run(populate_database(str(database))))
    copy_database(database, output_directory / "sessions.db")
    with running_postgres() as server:
        url = server.create_database()
        write_json(output_directory / "postgresql.json", asyncio.run(populate_database(url)))
        dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", "--no-privileges", url], text=True)
    # Comments, psql meta-commands and settings depend on the version of PostgreSQL.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET "))]
    (output_directory / "postgresql.sql").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    print(f"Using {adktrace.__file__}")
    output_directory = released.DATA_DIRECTORY / sys.argv[1]
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(write_artifacts(output_directory))
        write_databases(output_directory, Path(temporary_directory))
        write_store(output_directory, Path(temporary_directory))
