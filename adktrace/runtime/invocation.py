"""The internal data that all agents, tool calls and callbacks of one invocation share."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import time
from typing import Any, Protocol

from adktrace.core.content import Content
from adktrace.core.events import Event
from adktrace.core.ids import generate_event_ids
from adktrace.core.immutable import FrozenList
from adktrace.core.model import Usage
from adktrace.core.monitoring import ReadonlyContext
from adktrace.pricing.prices_file import PricesFile
from adktrace.runtime.callbacks import Callbacks
from adktrace.runtime.directories import SessionDirectories
from adktrace.runtime.errors import SessionBusyError
from adktrace.runtime.history import History
from adktrace.runtime.journal import Journal
from adktrace.runtime.permission_wait import PermissionWaitTimer
from adktrace.runtime.permissions import Permissions
from adktrace.runtime.state import DiscardedKeySelector, WorkingState, WriteLog
from adktrace.runtime.steps import StepRecorder
from adktrace.runtime.turn import EventSink, Turn
from adktrace.services.artifacts.base import ArtifactService
from adktrace.services.journal import EntryKind
from adktrace.services.memory.base import MemoryService
from adktrace.services.state_merge import MergingSession, StateConflictError, get_written_value, split_changes
from adktrace.services.types import LockedSession, SessionKey, SessionService, TaskSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class Services:
    """The dependencies that all turns of a runner share."""

    sessions: SessionService
    artifacts: ArtifactService
    memory: MemoryService
    directories: SessionDirectories
    recorder: StepRecorder
    plugin_callbacks: Callbacks
    permissions: Permissions | None
    """None allows every request."""
    background_agent_names: Sequence[str] = field(default_factory=FrozenList)
    prices: PricesFile | None = None


class TaskSpawner(Protocol):
    """Starts background tasks."""

    async def spawn_task(
        self, spec: TaskSpec, invocation: Invocation, agent_name: str, state: WorkingState, key: str
    ) -> str:
        """Start `spec` as the step `key` of the agent `agent_name` in `invocation`, and return the task id."""


@dataclass(slots=True, eq=False)
class Invocation:
    """One execution of an agent tree or task handler: a turn's root, an agent tool call or a background task."""

    services: Services
    turn: Turn
    id: str
    session_key: SessionKey
    owner_key: SessionKey
    """The session that owns the directory, artifacts, grants and prompts. In a task, this is the parent session."""
    user_content: Content | None = None
    session: LockedSession | None = None
    """None if the events are not stored, as in an agent tool."""
    turn_number: int = 0
    """The number of the turn in `session`, or 0 if this is not a turn's root invocation."""
    task_spawner: TaskSpawner | None = None
    event_sink: EventSink | None = None
    permission_timer: PermissionWaitTimer | None = None
    """The timer of the tool call that started this invocation."""
    journal: Journal = field(default_factory=Journal)
    caller_write_log: WriteLog | None = None
    """The log of the tool call that started this invocation."""
    commits_call_starts: bool = False
    """Whether the tool call that started this invocation would run again after a crash, so that each of its own calls
    must commit its start."""
    earlier_events: Sequence[Event] = ()
    """The session's events before the turn started."""
    usages: list[Usage] = field(default_factory=list)
    costs: list[int | None] = field(default_factory=list)
    """The picodollars of each model call, or None if it is unpriced."""
    events: list[Event] = field(default_factory=list)
    """The events since then. In a resumed turn, they include those of the turns that ran in between."""
    event_ids: Iterator[str] = field(default_factory=generate_event_ids)
    histories: dict[tuple[str, str], History] = field(default_factory=dict)
    """The model history for each agent name and branch."""
    readonly_contexts: dict[str, tuple[Mapping[str, Any], ReadonlyContext]] = field(default_factory=dict)
    """For each agent name, the most recent state snapshot and the context built from it."""
    commit_lock: asyncio.Lock | None = None
    """Serializes the events of parallel branches from the first write to a shared key, which a commit may reject."""

    def get_readonly_context(self, agent_name: str, snapshot: Mapping[str, Any]) -> ReadonlyContext:
        """Return the context for `agent_name`, reusing the previous one if `snapshot` has not changed."""
        cached_snapshot, ctx = self.readonly_contexts.get(agent_name, (None, None))
        if ctx is None or cached_snapshot is not snapshot or ctx.user_content is not self.user_content:
            app_name, user_id, session_id = self.session_key
            turn = self.turn
            # Positional arguments: this runs after every state change.
            ctx = ReadonlyContext(
                self.id, agent_name, turn.id, user_id, session_id, app_name, self.user_content, snapshot, turn.labels
            )
            self.readonly_contexts[agent_name] = snapshot, ctx
        return ctx

    async def append_event(
        self,
        author: str,
        content: Content | None,
        state: WorkingState,
        key: str | None = None,
        select_discarded_keys: DiscardedKeySelector | None = None,
        **fields: Any,
    ) -> Event:
        """Append an event with the given `Event` fields, and commit the uncommitted writes of `state` with it.

        If the journal has an event under the step key `key`, return that instead. An event without a key, such as one
        that is appended while a turn unwinds, is never replayed.

        Raises:
            StateConflictError: A write cannot be merged. The event is not appended, and the writes that
                `select_discarded_keys` selects, by default all, are discarded.
        """
        session = self.session
        if self.journal.playback is not None:
            if key is not None and (event := await self._replay_event(key, state)):
                return event
            fields["resumed"] = True
        if self.journal.replay is not None and key is not None:
            await self.journal.replay.wait_for_event(key)
        if session is None or not (state.uncommitted_keys or self.commit_lock):
            event = self._create_event(author, content, key, fields)
            self.events.append(event)
            if session is not None:
                await session.append(event)
            return event
        if self.commit_lock is None and state.has_shared_changes():
            self.commit_lock = asyncio.Lock()
        async with self.commit_lock or nullcontext():
            commit = state.take_changes(select_discarded_keys)
            fields |= split_changes(commit.values)
            event = self._create_event(author, content, key, fields)
            if not (commit.bases and isinstance(session, MergingSession)):
                self.events.append(event)
                await session.append(event)
                return event
            try:
                merged_event = await session.merge_and_append(event, commit.bases)
            except StateConflictError as error:
                self._record_stored_values("conflict", key, error.stored_values)
                state.roll_back_commit(commit, error, select_discarded_keys)
                raise
            except asyncio.CancelledError:
                self.events.append(event)  # Cancellation does not stop the write.
                raise
            if merged_event is not event:
                values = {name: get_written_value(merged_event, name) for name in commit.bases}
                self._record_stored_values("merge", key, {k: v for k, v in values.items() if v != commit.values[k]})
            self.events.append(merged_event)
            state.apply_merged_values(commit, merged_event)
            return merged_event

    def _record_stored_values(self, kind: EntryKind, key: str | None, values: Mapping[str, Any]) -> None:
        """Record the shared `values` that another session caused for the event `key`, so that a replay has them."""
        if key is not None and values:
            self.journal.entries.append((kind, key, self.journal.describe_writes(key, values)))

    async def _replay_event(self, key: str, state: WorkingState) -> Event | None:
        """Return the recorded event `key`, or return None once a new event can be appended."""
        entry = await self.journal.take_entry("event", key)
        if entry is None:
            await self.journal.wait_until_live(key)
            return None
        event: Event = entry.value
        self.events.append(event)
        if self.session is not None:
            state.replay_commit(event)
        return event

    def _create_event(self, author: str, content: Content | None, key: str | None, fields: Mapping[str, Any]) -> Event:
        event = Event(
            next(self.event_ids), author, self.turn.id, self.id, time(), content, turn_number=self.turn_number, **fields
        )
        if key is not None:
            self.journal.entries.append(("event", key, event if self.session is None else event.id))
        return event

    async def send_event(self, event: Event) -> None:
        """Send `event` to the stream, if there is one and the event is not replayed."""
        if self.event_sink is not None and not self.journal.is_replaying:
            await self.event_sink(event)


session_lock_owners: ContextVar[tuple[Invocation, ...]] = ContextVar("adktrace_session_lock_owners", default=())
"""The root invocations of the turns that enclose the running code."""

current_task_parent: ContextVar[SessionKey | None] = ContextVar("adktrace_task_parent", default=None)
"""The session that started the background task that encloses the running code."""


def check_reentry(sessions: SessionService, session_key: SessionKey) -> None:
    """Raise SessionBusyError if a calling turn already holds the lock on `session_key`."""
    for owner in session_lock_owners.get():
        if owner.session_key == session_key and owner.services.sessions is sessions and not owner.turn.ended:
            raise SessionBusyError(
                f"Session {session_key.session_id!r} is locked by the calling turn, so this call would deadlock. "
                "Use another session_id, an AgentTool or a background task."
            )
