"""The session and artifact services of a replay, which hold the recorded data in memory."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any

from adktrace.core.content import Part
from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY, freeze
from adktrace.core.snapshot import ABSENT
from adktrace.runtime.recording.turn_recording import Json
from adktrace.runtime.recording.values import decode_part
from adktrace.services.artifacts.base import Artifact, validate_artifact, validate_version
from adktrace.services.journal import PackedEntry, PartStart, StoredJournal, StoredRequest
from adktrace.services.journal_packing import unpack_entries
from adktrace.services.sessions.in_memory import InMemorySessionService
from adktrace.services.sessions.scopes import iterate_state_changes
from adktrace.services.state_merge import StateBase, StateConflictError, split_changes
from adktrace.services.types import Session, SessionKey


def decode_writes(writes: Json | None) -> dict[str, Any]:
    """Return the frozen values of a recorded state change, in which ABSENT marks a removal."""
    values = {key: freeze(value, key) for key, value in (writes or EMPTY).get("set", EMPTY).items()}
    return dict.fromkeys((writes or EMPTY).get("removed", ()), ABSENT) | values


class ObservedEntries(list[PackedEntry]):
    """Journal entries, each of whose kind and key is passed to `observe_entry` when it is appended."""

    observe_entry: Callable[[str, str], None]

    def append(self, entry: PackedEntry) -> None:
        """Append `entry`, and report it."""
        super().append(entry)
        self.observe_entry(*entry[:2])


class ReplaySession:
    """The session of a replay, and the store of its journal. No lock is needed, because it has one turn.

    Attributes:
        state: The state at the start of the current part.
        events: The events at the start of the current part.
        entries: The journal.
        requests: The requests for which the turn is suspended.
        shared_changes: The unused "merge" and "conflict" steps of the current part.
    """

    unreported_tasks = ()

    def __init__(self) -> None:
        self.state: Mapping[str, Any] = EMPTY
        self.events: Sequence[Event] = ()
        self.entries = ObservedEntries()
        self.requests: Sequence[StoredRequest] = ()
        self.shared_changes: list[Json] = []
        self._values: dict[str, Any] = {}
        self._events: list[Event] = []
        self._first_events: Sequence[Event] = ()
        self._part_states: list[Mapping[str, Any]] = []
        self._crash_entry_count: int | None = None

    def prepare_part(self, events: Sequence[Event], values: Mapping[str, Any], first_events: Sequence[Event]) -> None:
        """Add the `events` and state `values` of other turns. `first_events` belong to the part that starts next."""
        self._events += events
        self._apply_values(values)
        self.state, self.events, self._first_events = dict(self._values), tuple(self._events), first_events

    def begin_crash(self) -> None:
        """Store nothing until `end_crash`, as if the process had died."""
        self._crash_entry_count = len(self.entries)

    def end_crash(self) -> None:
        """Discard the entries that were appended since `begin_crash`, if it was called."""
        if self._crash_entry_count is not None:
            del self.entries[self._crash_entry_count :]
            self._crash_entry_count = None

    def get_snapshot(self, key: SessionKey) -> Session:
        """Return the current state and events."""
        return Session(key, dict(self._values), tuple(self._events))

    def start_journal(self, turn_id: str) -> list[PackedEntry]:
        """Implement JournalingSession."""
        self.entries.append(("part", "", PartStart(len(self._events), None)))
        self._part_states.append(self.state)
        self._events += self._first_events
        return self.entries

    async def flush_journal(self, requests: Sequence[StoredRequest] | None = None) -> None:
        """Implement JournalingSession."""
        if requests is not None:
            self.requests = requests

    async def append(self, event: Event) -> None:
        """Implement LockedSession."""
        if self._crash_entry_count is None:
            self._events.append(event)
            self._apply_values({key: value for _, key, value in iterate_state_changes(event)})

    async def merge_and_append(self, event: Event, bases: Mapping[str, StateBase]) -> Event:
        """Append `event` with the recorded effect of other sessions' writes, or raise their recorded conflict."""
        _, key, event_id, *_ = self.entries[-1]
        if event_id == event.id and (step := next((s for s in self.shared_changes if s["step"] == key), None)):
            self.shared_changes.remove(step)
            values = decode_writes(step["state"])
            if step["kind"] == "conflict":
                raise StateConflictError(values)
            event = replace(event, **split_changes({k: value for _, k, value in iterate_state_changes(event)} | values))
        await self.append(event)
        return event

    async def read_journal(self, session: SessionKey, turn_id: str) -> StoredJournal:
        """Implement the method of JournalStore."""
        return StoredJournal(unpack_entries(self.entries), tuple(self._events), tuple(self._part_states))

    async def list_requests(self, scope: str | SessionKey) -> Sequence[StoredRequest]:
        """Implement the method of JournalStore."""
        return self.requests

    def _apply_values(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if value is ABSENT:
                self._values.pop(key, None)
            else:
                self._values[key] = value


class ReplaySessionService(InMemorySessionService):
    """An in-memory service in which the session `key` is `session`."""

    journals: Any

    def __init__(self, key: SessionKey, session: ReplaySession) -> None:
        super().__init__()
        self._key, self._session, self.journals = key, session, session

    def open(self, key: SessionKey) -> AbstractAsyncContextManager[Any]:  # type: ignore[override]
        """Return the locked session `key`."""
        return nullcontext(self._session) if key == self._key else super().open(key)

    async def get(self, key: SessionKey) -> Session | None:
        """Return a snapshot of the session `key`."""
        return self._session.get_snapshot(key) if key == self._key else await super().get(key)


class ReplayArtifactService:
    """An ArtifactService for one session. It starts with the recorded `artifacts`, so its versions may have gaps."""

    def __init__(self, artifacts: Sequence[Json]) -> None:
        self._parts: dict[str, dict[int, Part]] = {}
        for item in artifacts:
            self._parts.setdefault(item["name"], {})[item["version"]] = decode_part(item["part"])

    async def save(self, session: SessionKey, name: str, part: Part, version: int | None = None) -> int:
        """Store `part` as `version` of `name`, or as its next version."""
        validate_artifact(name, part)
        parts = self._parts.setdefault(name, {})
        version = max(parts, default=-1) + 1 if version is None else version
        parts[version] = part
        return version

    async def load(self, session: SessionKey, name: str, version: int | None = None) -> Artifact | None:
        """Return `version` of `name`, or the latest if it is None."""
        validate_version(version)
        parts = self._parts.get(name, {})
        version = max(parts, default=0) if version is None else version
        return Artifact(version, parts[version]) if version in parts else None

    async def list(self, session: SessionKey) -> Sequence[str]:
        """Return the sorted names."""
        return sorted(self._parts)

    async def versions(self, session: SessionKey, name: str) -> Sequence[int]:
        """Return the sorted versions of `name`."""
        return sorted(self._parts.get(name, ()))

    async def delete(self, session: SessionKey, name: str) -> bool:
        """Delete `name`, and return whether it existed."""
        return self._parts.pop(name, None) is not None
