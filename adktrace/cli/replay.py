"""`adktrace replay`: exports or loads a recording, and replays it with the application's runner."""

import asyncio
import inspect
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from adktrace.cli.output import CommandError, print_lines
from adktrace.runtime.runner import Runner
from adktrace.testing import RecordingError, TurnRecording, replay_turn
from adktrace.testing.replay.replayer import UnknownLiveToolError
lazy from adktrace.tracing.tracing_monitor import TracingMonitor


class ReplayOptions(NamedTuple):
    """The command's options."""

    user_id: str | None
    session_id: str | None
    save_path: Path | None
    replay_path: Path | None
    live_tools: Sequence[str]
    live_model: bool
    is_traced: bool


def run_replay(source: str, runner_name: str, options: ReplayOptions) -> bool:
    """Replay the turn id or file `source` with the runner `runner_name`. Return whether there is no divergence."""
    source, recording = source.strip(), None
    if Path(source).exists() or not source.replace("-", "").isalnum():
        try:
            recording = TurnRecording.load(source)
        except RecordingError as error:
            raise CommandError(str(error)) from None
    # The import precedes the event loop, because a module may call `asyncio.run`.
    runner = _import_runner(runner_name)
    return asyncio.run(_replay_source(runner, recording or source, options))


def _import_runner(name: str) -> Runner:
    if ":" not in name:
        raise CommandError(f"--runner must be MODULE:RUNNER, such as app.agent:runner, got {name!r}.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        value = pkgutil.resolve_name(name)
        value = value() if inspect.isfunction(value) and not inspect.iscoroutinefunction(value) else value
    except Exception as error:  # noqa: BLE001 - The application's module can raise anything.
        raise CommandError(f"Cannot load --runner {name}: {type(error).__name__}: {error}") from None
    if not isinstance(value, Runner):
        raise CommandError(f"--runner {name} must be a Runner or a function that returns one, got {value!r:.80}.")
    return value


async def _replay_source(runner: Runner, source: TurnRecording | str, options: ReplayOptions) -> bool:
    async with AsyncExitStack() as exit_stack:
        for service in (runner.session_service, runner.artifact_service, runner.memory_service):
            if hasattr(service, "close"):
                exit_stack.push_async_callback(service.close)
        recording = source if isinstance(source, TurnRecording) else await _export_turn(runner, source, options)
        _save_recording(recording, options.save_path)
        monitors = _get_tracing_monitors(runner) if options.is_traced else []
        try:
            report = await replay_turn(
                runner, recording, live_tools=options.live_tools, live_model=options.live_model, monitors=monitors
            )
        except UnknownLiveToolError as error:
            raise CommandError(str(error).replace("live_tools", "--live-tool", 1)) from None
    _save_recording(report.recording, options.replay_path)
    print_lines(*str(report).split("\n"))
    if monitors:
        print_lines(f"The replay is traced as the turn {report.recording.turn_id}.")
    return report.divergence is None


async def _export_turn(runner: Runner, turn_id: str, options: ReplayOptions) -> TurnRecording:
    try:
        return await runner.export_turn(turn_id, user_id=options.user_id, session_id=options.session_id)
    except KeyError as error:
        raise CommandError(error.args[0]) from None
    except Exception as error:  # noqa: BLE001 - Each database driver and artifact store has its own exceptions.
        raise CommandError(f"Cannot export the turn: {type(error).__name__}: {error}") from None


def _save_recording(recording: TurnRecording, path: Path | None) -> None:
    if path is not None:
        recording.save(path)
        print_lines(
            f"Saved {path}. It holds the user's conversation and state, with credentials masked. "
            "Review it before you commit or share it."
        )


def _get_tracing_monitors(runner: Runner) -> list[TracingMonitor]:
    """Return the runner's tracing monitors, or a default one. Other monitors would count the replay as a turn."""
    monitors = runner.__adktrace_services__().recorder.monitors
    return [monitor for monitor in monitors if isinstance(monitor, TracingMonitor)] or [TracingMonitor()]
