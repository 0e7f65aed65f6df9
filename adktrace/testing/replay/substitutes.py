"""Implements the runtime's replay hooks: returns recorded results, and repeats recorded interruptions."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Never

from adktrace.core.content import Part
from adktrace.core.ids import generate_id
from adktrace.core.model import Model, ModelRequest, ModelResponse, TextSink, ToolDeclaration
from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.permissions import PermissionRequest, ToolAccess
from adktrace.core.snapshot import ABSENT
from adktrace.runtime.contexts import ToolContext, get_run
from adktrace.runtime.journal import format_label
from adktrace.runtime.llm.call_cost import get_server_address
from adktrace.runtime.permissions import Decision
from adktrace.runtime.recording.export import USER_MESSAGE_KEY, get_parent_key
from adktrace.runtime.recording.turn_recording import Json
from adktrace.runtime.recording.values import decode_response
from adktrace.runtime.run import Actions, Run
from adktrace.runtime.suspension import Suspension
from adktrace.runtime.tools.agent_tools import AgentTool, TransferTool
from adktrace.runtime.tools.base import Tool, Toolset
from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR
from adktrace.services.artifacts.base import Artifact
from adktrace.services.journal import StoredRequest
from adktrace.services.memory.base import Memory
from adktrace.services.types import SessionKey, TaskSpec
from adktrace.testing.replay import step_order
from adktrace.testing.replay.comparison import is_cancelled_attempt
from adktrace.testing.replay.errors import create_recorded_error
from adktrace.testing.replay.matching import UNKNOWN_VALUE
from adktrace.testing.replay.permissions import ReplayPermissions
from adktrace.testing.replay.recorded_steps import RecordedSteps
from adktrace.testing.replay.services import ReplayArtifactService, ReplaySession, decode_writes
from adktrace.testing.replay.step_order import StepOrder, has_concurrent_tasks

_ORDERED_KINDS = ("begin", "model", "output", "tool", "event", "callbacks")
_CANCELLED_STATUSES = ("cancelled", "unfinished")
_CANCEL_DELAY_SECONDS = 0.02
"""The time for the other branches to reach the calls in which the original was interrupted."""


class UnrecordedCallError(LookupError):
    """A tool that is not live was called with arguments for which the recording has no result."""


@dataclass(frozen=True, slots=True)
class _ModelProxy:
    name: str
    provider: str
    server_address: tuple[str, int] | None
    generate_response: Callable[[ModelRequest], Awaitable[ModelResponse]]

    async def generate(self, request: ModelRequest, on_text: TextSink | None = None) -> ModelResponse:
        return await self.generate_response(request)


@dataclass(frozen=True, slots=True)
class _RecordedTool:
    """A tool of a toolset that is not queried. It is never live, so it needs no `run` method."""

    declaration: ToolDeclaration


@dataclass(kw_only=True)
class Substitutes:
    """The ReplayHooks and TaskSpawner of one replay.

    Attributes:
        temporary_values: The caller's values for `temp:` keys.
        unknown_keys: The `temp:` keys that were set to UNKNOWN_VALUE.
        substituted_calls: The keys of the tool calls that did not run.
        live_toolsets: The toolsets that were queried, by `id`.
        stopped_key: The key of the unrecorded model call at which the replay stopped, or None.
    """

    steps: RecordedSteps
    session_key: SessionKey
    session: ReplaySession
    artifacts: ReplayArtifactService
    permissions: ReplayPermissions
    live_tools: Collection[str]
    live_model: bool
    temporary_values: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.unknown_keys: set[str] = set()
        self.substituted_calls: set[str] = set()
        self.live_toolsets: dict[int, Toolset] = {}
        self.stopped_key: str | None = None

    async def run_part[T](self, index: int, execution: Coroutine[Any, Any, T]) -> T:
        """Await `execution` as the part `index`, in a task that the recorded interruption can cancel."""
        self.steps.part_index = index
        steps = self.steps.part["steps"]
        self._order = StepOrder((step["kind"], step["step"]) for step in steps if self._is_ordered(step))
        self.session.entries.observe_entry = self._order.observe_entry
        self.session.shared_changes = [step for step in steps if step["kind"] in ("merge", "conflict")]
        self._task = task = asyncio.create_task(execution)
        try:
            while self.steps.part["status"] in _CANCELLED_STATUSES and not (self.live_model or task.done()):
                await asyncio.wait([task], timeout=step_order.STALL_TIMEOUT_SECONDS)
                if self._order.is_stalled_at_end():  # The original was interrupted in the agent's own code.
                    self._interrupt_part()
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise
        try:
            return await task
        finally:
            self.session.end_crash()

    def get_written_values(self, writes: Json | None) -> dict[str, Any]:
        """Return the values of the recorded state change `writes`, including those of its `temp:` keys."""
        keys = writes.get("temporary", ()) if writes else ()
        self.unknown_keys.update(key for key in keys if key not in self.temporary_values)
        return decode_writes(writes) | {key: self.temporary_values.get(key, UNKNOWN_VALUE) for key in keys}

    def wrap_model(self, model: Model, key: str) -> Model:
        """Implement ReplayHooks."""

        async def generate_response(request: ModelRequest) -> ModelResponse:
            if not self.live_model:
                return await self._replay_attempt(key)
            with self._order.track_live_call():
                return await model.generate(request, None)

        return _ModelProxy(model.name, model.provider, get_server_address(model), generate_response)

    async def run_tool(self, tool: Tool, ctx: ToolContext) -> Any:
        """Implement ReplayHooks."""
        run = get_run(ctx)
        call = run.tool_call
        assert call is not None
        is_routing = type(tool) in (AgentTool, TransferTool)
        is_live = is_routing or call.name in self.live_tools
        if not is_live:
            self.substituted_calls.add(run.key)
            self._order.skip_children(run.key)
        key = self.steps.find_call_key(run.key, call.name, call.args)
        step = key and self.steps.take_output(key, is_any_part=self.live_model or key != run.key)
        if key == run.key and not step:
            await self._repeat_unfinished_call(run, is_routing, is_live)
        if step and type(tool) is not AgentTool:  # The inner steps of an agent tool precede its result.
            await self._order.wait_for_step(step["kind"], run.key)
        if is_routing:
            return await tool.run(call.args, ctx)
        if is_live:
            with self._order.track_live_call():
                return await tool.run(call.args, ctx)
        if not step:
            raise UnrecordedCallError(f"The recording has no result for this call of {call.name}, which is not live.")
        for name, value in self.get_written_values(step.get("state")).items():
            # The read makes the write conditional, so that it gets the recorded merge or conflict.
            if ctx.state.get(name, ABSENT) is not ABSENT and value is ABSENT:
                del ctx.state[name]
            elif value is not ABSENT:
                ctx.state[name] = value
        if "error" in step:
            raise create_recorded_error(step["error"])
        if "actions" in step:
            run.actions = Actions(**step["actions"])
        return step["result"]

    async def list_tools(self, toolset: Toolset, ctx: ReadonlyContext, key: str) -> Sequence[Any]:
        """Implement ReplayHooks."""
        step = self.steps.find_step("toolset", key)
        tools = [_RecordedTool(ToolDeclaration(**item)) for item in step.get("tools", ())] if step else []
        is_unlisted = step is None or "error" in step
        if (is_unlisted and self.live_model) or any(tool.declaration.name in self.live_tools for tool in tools):
            self.live_toolsets[id(toolset)] = toolset
            with self._order.track_live_call():
                return await toolset.get_tools(ctx)
        if step is None:
            await self._wait_for_interruption()
        elif "error" in step:
            raise create_recorded_error(step["error"])
        return tools

    async def decide_request(self, request: PermissionRequest, files_directory: Path | None, key: str) -> Decision:
        """Implement ReplayHooks."""
        decision = await self.permissions.decide_request(request, files_directory, key)
        if not (decision.allowed or self.steps.get_current_steps("permission", f"{get_parent_key(key)}/permission")):
            await self._wait_for_interruption()
        return decision

    async def save_artifact(self, name: str, part: Part, key: str) -> int:
        """Implement ReplayHooks."""
        step = self.steps.find_step("save", key)
        return await self.artifacts.save(self.session_key, name, part, step["value"] if step else None)

    async def load_artifact(self, name: str, version: int | None, key: str) -> Artifact | None:
        """Implement ReplayHooks."""
        step = self.steps.find_step("load", key)
        if version is None and step is not None and (version := step["value"]) is None:
            return None
        return await self.artifacts.load(self.session_key, name, version)

    async def list_artifacts(self, key: str) -> Sequence[str]:
        """Implement ReplayHooks."""
        step = self.steps.find_step("list", key)
        return list(step["value"] if step else await self.artifacts.list(self.session_key))

    async def search_memory(self, key: str) -> Sequence[Memory]:
        """Implement ReplayHooks."""
        step = self.steps.find_step("search", key)
        return [Memory(**item) for item in step["value"]] if step else []

    async def spawn_task(self, spec: TaskSpec, invocation: object, agent_name: str, state: object, key: str) -> str:
        """Return the recorded task id without starting a task, or "" if the original ran the agent itself."""
        if step := self.steps.find_step("task", key):
            return str(step["value"])
        return (
            ""
            if self.steps.find_step("event", f"{get_parent_key(key)}/invocation#0{USER_MESSAGE_KEY}")
            else generate_id()
        )

    async def wait_for_begin(self, key: str) -> None:
        """Implement ReplayHooks."""
        await self._order.wait_for_step("begin", key)

    async def wait_for_event(self, key: str) -> None:
        """Implement ReplayHooks."""
        if self.steps.get_current_steps("event", key) or self.steps.get_current_steps("conflict", key):
            await self._order.wait_for_step("event", key)
        elif key != USER_MESSAGE_KEY:
            await self._wait_for_interruption()
            self._order.abandon_order()

    def _is_ordered(self, step: Json) -> bool:
        if step["kind"] == "model":
            return not (self.live_model or is_cancelled_attempt(step))
        return step["kind"] in _ORDERED_KINDS and not step.get("unfinished")

    async def _replay_attempt(self, key: str) -> ModelResponse:
        attempts = self.steps.get_current_steps("model", key)
        step = attempts.pop(0) if attempts else None
        if step is None or is_cancelled_attempt(step):
            await self._wait_for_interruption(was_interrupted=step is not None)
            self.stopped_key = self.stopped_key or key
            await self._cancel_turn()
        await self._order.wait_for_step("model", key)
        if "response" not in step:
            raise create_recorded_error(step["error"])
        response = decode_response(step["response"])
        # With the recorded cost, `max_cost_usd` does not depend on this process's prices.
        return (
            replace(response, cost_usd=step["picodollars"] / PICODOLLARS_PER_DOLLAR)
            if "picodollars" in step
            else response
        )

    async def _repeat_unfinished_call(self, run: Run, is_routing: bool, is_live: bool) -> None:
        """Suspend or interrupt the recorded call of `run`, which has no result in this part, as in the original."""
        journal, part_index = run.invocation.journal, self.steps.part_index
        if not is_live and (step := self.steps.find_request(run.key)):
            key = run.create_key(format_label("permission", step["action"]))
            journal.entries.append(("request", key, None))
            ids = *self.session_key, run.invocation.turn.id, run.agent_name, run.tool_name
            request = PermissionRequest(generate_id(), ToolAccess(run.tool_name), step["action"], *ids)
            raise Suspension([StoredRequest(request, key)])
        parts = self.steps.list_call_parts(run.key, is_routing=is_routing)
        was_skipped = any(step.get("skipped") for step in self.steps.get_current_steps("tool", run.key))
        if was_skipped or (part_index in parts if is_routing else self.steps.find_request(run.key)):
            return  # The code has changed, or the tool suspends or is interrupted in an inner step.
        runs_again = any(index > part_index for index in parts)
        if is_live and not is_routing and self.steps.is_last_part and self.steps.part["status"] != "failed":
            return  # The tool may have been fixed, so that it does not hang as in the original.
        if runs_again:
            journal.hold_call(run.key)
        await self._wait_for_interruption(was_interrupted=True)

    async def _wait_for_interruption(self, *, was_interrupted: bool = False) -> None:
        """Let the recorded end of the part interrupt a step that has no result. Return if that does not happen.

        Args:
            was_interrupted: Whether the original reached the step, which its own code may then have cancelled.
        """
        part = self.steps.part
        if self.live_model:
            return
        if part["status"] in _CANCELLED_STATUSES:
            await self._order.wait_for_end()
            await asyncio.sleep(_CANCEL_DELAY_SECONDS if has_concurrent_tasks() else 0)
            await self._cancel_turn()
        if was_interrupted and part.get("error", {}).get("type", "TimeoutError") == "TimeoutError":
            await asyncio.sleep(step_order.LONG_TIMEOUT_SECONDS)
        elif part["status"] == "failed" and has_concurrent_tasks():
            await self._order.wait_for_end()
            await asyncio.sleep(step_order.STALL_TIMEOUT_SECONDS)

    def _interrupt_part(self) -> None:
        if not (self._task.cancelling() or self._task.done()):
            if self.steps.part["status"] == "unfinished":
                self.session.begin_crash()
            self._task.cancel()

    async def _cancel_turn(self) -> Never:
        self._interrupt_part()
        # A custom agent's task may not be cancelled with the turn, and must not outlive it.
        await asyncio.wait([self._task], timeout=step_order.STALL_TIMEOUT_SECONDS)
        raise asyncio.CancelledError
