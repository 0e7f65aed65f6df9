"""Runs a recorded turn again, part by part, and reports how it differs."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from time import time
from typing import Any

from adktrace.core.events import Event
from adktrace.core.ids import generate_id
from adktrace.core.immutable import freeze
from adktrace.core.labels import REPLAY_LABEL
from adktrace.core.monitoring import Monitor
from adktrace.runtime.agent import BaseAgent, get_agent_tree, get_internals, list_reachable_agents
from adktrace.runtime.callbacks import Plugin, collect_plugin_callbacks, merge_callbacks
from adktrace.runtime.concurrency import count_cancel_requests
from adktrace.runtime.directories import SessionDirectories
from adktrace.runtime.invocation import Invocation, Services
from adktrace.runtime.recording.export import export_recording
from adktrace.runtime.recording.turn_recording import Json, TurnRecording
from adktrace.runtime.recording.values import decode_content, decode_event
from adktrace.runtime.runner import Runner, freeze_temporary_values
from adktrace.runtime.state import TEMP_PREFIX
from adktrace.runtime.steps import StepRecorder
from adktrace.runtime.turn import DEFAULT_CONFIG, RunConfig, Turn, TurnResult
from adktrace.runtime.turn_execution import resume_turn, run_turn
from adktrace.runtime.validation import to_list
from adktrace.services.journal import Resolution
from adktrace.services.memory.in_memory import InMemoryMemoryService
from adktrace.services.types import SessionKey
from adktrace.testing.replay.comparison import TurnComparison
from adktrace.testing.replay.divergence import Divergence
from adktrace.testing.replay.permissions import ReplayPermissions
from adktrace.testing.replay.recorded_steps import RecordedSteps
from adktrace.testing.replay.services import ReplayArtifactService, ReplaySession, ReplaySessionService, decode_writes
from adktrace.testing.replay.substitutes import Substitutes


class UnknownLiveToolError(ValueError):
    """`live_tools` has a name that neither the agent nor the recording has."""


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """The outcome of a replay. `str` formats it for a person.

    Attributes:
        divergence: The first difference from the recording, or None.
        result: The replayed turn's result. It is None if the turn failed or was cancelled, or if it needed a model
            response that is not recorded.
        error: The exception with which the replayed turn failed, or None.
        recording: The recording of the replay. Save it to accept an intended divergence.
        unknown_keys: The `temp:` keys that had a placeholder, because their values are never stored.
    """

    divergence: Divergence | None
    result: TurnResult | None
    error: Exception | None
    recording: TurnRecording = field(repr=False)
    unknown_keys: Sequence[str] = ()

    def __str__(self) -> str:
        lines = [str(self.divergence or "No divergence.")]
        if self.error is not None:
            lines.append(f"The replayed turn failed with {type(self.error).__name__}: {self.error}")
        if self.divergence is not None and self.unknown_keys:
            lines.append(
                f"The values of {', '.join(self.unknown_keys)} are not recorded, which may be the cause. "
                "Run the tool that writes them live, or pass them to replay_turn as state={...}."
            )
        return "\n".join(lines)


async def replay_turn(
    agent: BaseAgent | Runner,
    recording: TurnRecording,
    *,
    live_tools: Sequence[str] = (),
    live_model: bool = False,
    plugins: Sequence[Plugin] | None = None,
    monitors: Sequence[Monitor] | None = None,
    state: Mapping[str, Any] | None = None,
) -> ReplayReport:
    """Run a recorded turn with the current code. By default, it calls no model, runs no tool and stores nothing.

    Args:
        agent: The root agent, or a runner, whose plugins and permission rules also apply. The runner's services,
            monitors and prompter are not used.
        recording: The result of `Runner.export_turn` or `TurnRecording.load`.
        live_tools: The names of the tools that run, with their real side effects.
        live_model: Whether to call the models. A tool call gets the recorded result of a call with equal arguments.
        plugins: The plugins, which follow those of a runner.
        monitors: The monitors of the replay. Its turn has the label "adktrace.replay", and is excluded from metrics.
        state: Values for the `temp:` keys that the caller or a recorded tool wrote, which are never stored.

    Returns:
        The first divergence, and the result or error of the replayed turn.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `live_tools` has an unknown name, or `state` has a key without the prefix "temp:".
    """
    if not isinstance(recording, TurnRecording):
        raise TypeError(f"recording must be a TurnRecording.load(path), got {type(recording).__name__}.")
    runner, document = agent if isinstance(agent, Runner) else Runner(agent), recording.document
    live_tools = to_list("live_tools", live_tools)
    _check_live_tools(runner.agent, document, live_tools)
    key = SessionKey(*(document["turn"][name] for name in SessionKey._fields))
    services, session, steps = runner.__adktrace_services__(), ReplaySession(), RecordedSteps(document)
    sessions = ReplaySessionService(key, session)
    substitutes = Substitutes(
        steps=steps,
        session_key=key,
        session=session,
        artifacts=ReplayArtifactService(document["artifacts"]),
        permissions=ReplayPermissions(document, steps, services.permissions if runner is agent else None, sessions),
        live_tools=live_tools,
        live_model=live_model,
        temporary_values=freeze_temporary_values(state) or {},
    )
    plugin_callbacks = collect_plugin_callbacks(to_list("plugins", plugins))
    services = replace(
        services,
        sessions=sessions,
        artifacts=substitutes.artifacts,
        memory=InMemoryMemoryService(),
        directories=SessionDirectories(None, sessions),
        recorder=StepRecorder(to_list("monitors", monitors)),
        plugin_callbacks=merge_callbacks(services.plugin_callbacks, plugin_callbacks),
        permissions=substitutes.permissions,
    )
    replay = _Replay(runner.agent, document, services, substitutes)
    async with AsyncExitStack() as exit_stack:
        try:
            result, error = await replay.run_parts()
        finally:
            for toolset in substitutes.live_toolsets.values():
                exit_stack.push_async_callback(toolset.close)
    replayed = await export_recording(sessions, substitutes.artifacts, key, replay.turn_id)
    comparison = TurnComparison(
        document, replayed.document, substitutes.substituted_calls, substitutes.stopped_key, live_model
    )
    return ReplayReport(comparison.find_divergence(), result, error, replayed, sorted(substitutes.unknown_keys))


def _check_live_tools(root: BaseAgent, document: Json, live_tools: Sequence[str]) -> None:
    names = {name for agent in list_reachable_agents(root) for name in get_internals(agent).tool_names}
    for step in (step for part in document["parts"] for step in part["steps"]):
        names.update(tool["name"] for tool in step.get("request", step).get("tools", ()))
    for name in live_tools:
        if not (isinstance(name, str) and name in names):
            raise UnknownLiveToolError(
                f"live_tools has the unknown tool {name!r}. The tools are: {', '.join(sorted(names)) or 'none'}."
            )


class _Replay:
    """Runs the turn in `document` with `agent`, and resumes it for each further part."""

    def __init__(self, agent: BaseAgent, document: Json, services: Services, substitutes: Substitutes) -> None:
        self.turn_id = generate_id()
        self._tree, self._document = get_agent_tree(agent), document
        self._services, self._substitutes, self._session = services, substitutes, substitutes.session

    async def run_parts(self) -> tuple[TurnResult | None, Exception | None]:
        """Run the parts until one ends differently from the recorded one, and return its result or error."""
        for index, part in enumerate(self._document["parts"]):
            result, error, status = None, None, "cancelled"
            try:
                result = await self._substitutes.run_part(
                    index, self._resume_turn(part) if index else self._start_turn()
                )
                status = result.status
            except asyncio.CancelledError:
                if count_cancel_requests():
                    raise
            except Exception as turn_error:  # noqa: BLE001 - The report has the error.
                error, status = turn_error, "failed"
            if status != part["status"].replace("unfinished", "cancelled") or self._substitutes.stopped_key:
                break
        return result, error

    def _create_invocation(self) -> Invocation:
        recorded, key = self._document["turn"], self._substitutes.session_key
        labels = recorded.get("labels", {})
        if self._services.recorder.is_active:
            labels = labels | {REPLAY_LABEL: recorded["turn_id"]}
        turn = Turn(
            self.turn_id, RunConfig(**recorded["config"]) if "config" in recorded else DEFAULT_CONFIG, freeze(labels)
        )
        invocation = Invocation(self._services, turn, generate_id(), key, key, task_spawner=self._substitutes)
        invocation.journal.replay, invocation.journal.is_concurrent = self._substitutes, True
        return invocation

    async def _start_turn(self) -> TurnResult:
        document, invocation = self._document, self._create_invocation()
        invocation.user_content = document["message"] and decode_content(document["message"])
        reports = [replace(decode_event(item), turn_id=self.turn_id) for item in document["task_reports"]]
        invocation.events += reports
        history = list(map(decode_event, document["history"]))
        self._session.prepare_part(history, decode_writes({"set": document["state"]}), reports)
        updates = self._substitutes.get_written_values(document["state_updates"])
        return await run_turn(invocation, self._tree, updates or None)

    async def _resume_turn(self, part: Json) -> TurnResult:
        session = self._session
        # The recording decides each request again, and one that was still unanswered suspends the turn again.
        session.requests = [replace(item, resolution=Resolution(None, time())) for item in session.requests]
        session.prepare_part(
            list(map(self._decode_later_event, part.get("history", ()))), decode_writes(part.get("state")), ()
        )
        updates = self._substitutes.get_written_values(self._document["state_updates"])
        temporary_values = {key: value for key, value in updates.items() if key.startswith(TEMP_PREFIX)}
        return await resume_turn(self._create_invocation(), self._tree, temporary_values)

    def _decode_later_event(self, values: Json) -> Event:
        """Decode an event of a turn that ran between two parts. Its summary may end at an event of this turn."""
        event = decode_event(values)
        if event.summarizes_through is None:
            return event
        steps = (step for part in self._document["parts"] for step in part["steps"])
        key = next((step["step"] for step in steps if step.get("id") == event.summarizes_through), None)
        ids = {entry_key: value for kind, entry_key, value, *_ in self._session.entries if kind == "event"}
        return replace(event, summarizes_through=ids.get(key or "", event.summarizes_through))
