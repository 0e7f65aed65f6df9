"""The CPU of the runtime's features on a small and a large input, traced to a real sidecar."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import Any

import adktrace
from adktrace import Blob, LlmAgent, Part, Runner, ToolContext
from adktrace.testing import ScriptedModel, call, say
from benchmarks.report import format_duration, print_table
from tests.support.postgres import run_postgres
from tests.support.sidecar import SidecarProcess

Action = Callable[[], Awaitable[object]]

ROUNDS = 7
ROUND_SECONDS = 0.1


async def count_calls(ctx: ToolContext) -> dict[str, int]:
    """Count the calls."""
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    return {"calls": ctx.state["calls"]}


class Cases:
    """Each case prepares an input of the given size, and returns the action to time."""

    def __init__(self, directory: Path, endpoint: str, cleanup: AsyncExitStack) -> None:
        self._directory, self._endpoint, self._cleanup = directory, endpoint, cleanup
        self.monitor = adktrace.TracingMonitor(endpoint)

    def _create_runner(
        self, tools: Any = (count_calls,), reply: str = "Done.", content: bool = False, **services: Any
    ) -> Runner:
        model = ScriptedModel([call(tools[0].__name__), say(reply)], repeat=True)
        monitor = adktrace.TracingMonitor(self._endpoint, capture_content=True) if content else self.monitor
        agent = LlmAgent("clerk", model, "Help.", tools=tools)
        return Runner(agent, monitors=[monitor], files_root=self._directory / "files", **services)

    def _create_session_service(self, url: str | None) -> Any:
        service = adktrace.DatabaseSessionService(url) if url else adktrace.InMemorySessionService()
        self._cleanup.push_async_callback(service.close)
        return service

    async def prepare_state_keys(self, keys: int) -> Action:
        runner = self._create_runner()
        await runner.run("Start", session_id="s", state={f"key{key}": [key] for key in range(keys)})
        return lambda: runner.run("Go", session_id="s")

    async def prepare_history(self, events: int, url: str | None = None) -> Action:
        runner = self._create_runner(session_service=self._create_session_service(url))
        # A turn adds four events, so the timed turns are spread over sessions that stay near the stated size.
        sessions = [f"{events}-{number}" for number in range(max(1, 1000 // events))]
        for session in sessions * (events // 4):
            await runner.run("Go", session_id=session)
        turns = iter(sessions * 1000)
        return lambda: runner.run("Go", session_id=next(turns))

    async def prepare_tools(self, tools: int) -> Action:
        def look_up_item(query: str, limit: int = 10) -> str:
            return query

        others = [adktrace.FunctionTool(look_up_item, name=f"look_up_{number}") for number in range(tools - 1)]
        runner = self._create_runner([count_calls, *others])
        return lambda: runner.run("Go")

    async def prepare_concurrent_turns(self, turns: int) -> Action:
        runner = self._create_runner()
        return lambda: asyncio.gather(*(runner.run("Go") for _ in range(turns)))

    async def prepare_chunks(self, chunks: int) -> Action:
        runner = self._create_runner(reply="word " * chunks)

        async def consume_stream() -> None:
            async with runner.stream("Go") as events:
                async for _ in events:
                    pass

        return consume_stream

    async def prepare_artifact(self, megabytes: int, on_disk: bool = False) -> Action:
        part = Part(inline_data=Blob(bytes(megabytes * 10**6), "application/octet-stream"))

        async def save_and_load(ctx: ToolContext) -> bool:
            """Save a file and read it back."""
            await ctx.save_artifact("data.bin", part)
            return await ctx.load_artifact("data.bin") is not None

        service = adktrace.ObjectStoreArtifactService(self._directory / "artifacts") if on_disk else None
        runner = self._create_runner([save_and_load], artifact_service=service)
        return lambda: runner.run("Go")

    async def prepare_content(self, kilobytes: int) -> Action:
        text = "Please plan a day by the sea for two, with lunch. " * 20 * kilobytes
        runner = self._create_runner(reply=text, content=True)
        return lambda: runner.run(text)


def run_benchmark(directory: Path) -> None:
    with SidecarProcess(directory) as sidecar, run_postgres() as postgres:
        rows = asyncio.run(_measure_cases(directory, sidecar.endpoint, postgres.create_database()))
    print_table("The runtime on small and large inputs", ["a traced turn with", "small", "CPU", "large", "CPU"], rows)


async def _measure_cases(directory: Path, endpoint: str, postgres: str) -> list[list[str]]:
    sqlite = f"sqlite:///{directory / 'sessions.db'}"
    async with AsyncExitStack() as cleanup:
        cases = Cases(directory, endpoint, cleanup)
        plan: list[tuple[str, Callable[[int], Awaitable[Action]], int, int]] = [
            ("state keys", cases.prepare_state_keys, 10, 10_000),
            ("events of history, in memory", cases.prepare_history, 10, 5000),
            ("events of history, in SQLite", lambda size: cases.prepare_history(size, sqlite), 10, 5000),
            ("events of history, in PostgreSQL", lambda size: cases.prepare_history(size, postgres), 10, 5000),
            ("tools", cases.prepare_tools, 1, 200),
            ("turns at once (CPU for all)", cases.prepare_concurrent_turns, 10, 1000),
            ("streamed chunks", cases.prepare_chunks, 50, 5000),
            ("MB saved and loaded, in memory", cases.prepare_artifact, 1, 100),
            ("MB saved and loaded, in a directory", lambda size: cases.prepare_artifact(size, True), 1, 100),
            ("kB of message and of reply, captured", cases.prepare_content, 1, 100),
        ]
        rows = []
        for name, prepare, *sizes in plan:
            rows.append([name])
            for size in sizes:
                rows[-1] += [
                    f"{size:,}",
                    format_duration(await _measure_cpu_seconds(await prepare(size), cases.monitor.flush)),
                ]
        return rows


async def _measure_cpu_seconds(action: Action, flush: Callable[[], object]) -> float:
    samples = []
    for _ in range(ROUNDS):
        flush()
        started, repetitions = time.process_time(), 0
        while repetitions < 20 and time.process_time() - started < ROUND_SECONDS:
            await action()
            repetitions += 1
        flush()
        samples.append((time.process_time() - started) / repetitions)
    return median(samples)
