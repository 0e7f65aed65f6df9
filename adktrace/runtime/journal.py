"""Records the completed steps of one turn or task under step keys, and replays them when it is resumed.

A step key is a path such as "/agent:support#0/model#1/tool:refund#0". Each segment is numbered among the siblings that
have its label, so a key does not depend on the order in which parallel branches finish.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from adktrace.core.immutable import EMPTY
from adktrace.core.snapshot import ABSENT
from adktrace.runtime.error_records import describe_error
from adktrace.runtime.playback import Playback, RecordedEntry
from adktrace.runtime.replay_hooks import ReplayHooks
from adktrace.runtime.state import TEMP_PREFIX, WorkingState
from adktrace.services.journal import (
    EntryKind,
    JournalingSession,
    PackedEntry,
    PartEnd,
    StateWrites,
    StoredRequest,
    TemporaryState,
)

CHECKPOINT_DELAY_SECONDS = 0.1
"""How long the result of a parallel call may wait for the event that stores it, before it is committed alone."""

_DISCARDED_ENTRIES = deque[PackedEntry](maxlen=0)


@lru_cache(maxsize=1024)
def format_label(kind: str, name: str) -> str:
    """Return the label of the step key segment for the agent, tool or other subject `name`."""
    return f"{kind}:{quote(str(name), safe='', errors='surrogatepass')}"


@lru_cache(maxsize=4096)
def join_key(parent_key: str, label: str, index: int | None = None) -> str:
    """Return the key of a child step. Most turns have the same keys, so the cache lets their journals share them."""
    return f"{parent_key}/{label}" if index is None else f"{parent_key}/{label}#{index}"


class Journal:
    """The journal of one execution of a turn or task, which its agent tools share.

    Attributes:
        entries: The list to append entries to. It discards them until `open_part`.
        playback: The recorded parts, or None unless the turn is resumed.
        replay: The source of recorded results, or None unless `replay_turn` runs the turn.
        held_calls: The calls that have not acted, each with the state keys that it has already written.
        requests: The stored requests of earlier parts, by step key.
        temporary_state: The `temp:` writes of each step, which the entries omit.
        is_concurrent: Whether steps have run concurrently, so that `record_begin` must be called.
        task_id: The id of the task, or "" in a turn.
    """

    __slots__ = (
        "_session",
        "_write_positions",
        "entries",
        "held_calls",
        "is_concurrent",
        "playback",
        "replay",
        "requests",
        "task_id",
        "temporary_state",
    )

    def __init__(self) -> None:
        self.entries: MutableSequence[PackedEntry] = _DISCARDED_ENTRIES
        self.playback: Playback | None = None
        self.replay: ReplayHooks | None = None
        self.held_calls: dict[str, Sequence[str]] = {}
        self.requests: Mapping[str, StoredRequest] = EMPTY
        self.temporary_state: dict[str, Mapping[str, Sequence[Any]]] = {}
        self.task_id = ""
        self.is_concurrent = False
        self._session: JournalingSession | None = None
        self._write_positions: dict[str, int] = {}

    @property
    def is_replaying(self) -> bool:
        """Whether the running code repeats what an earlier part did."""
        return self.playback is not None and self.playback.is_replaying

    def attach_playback(self, playback: Playback, requests: Sequence[StoredRequest]) -> None:
        """Replay `playback`, whose turn has stored `requests`, before any step runs."""
        self.playback = playback
        self.entries = []
        self.held_calls = dict(playback.index.held_calls)
        self.requests = {item.step_key: item for item in requests}
        for item in requests:
            self.temporary_state.update(item.temporary_state or EMPTY)

    @property
    def earlier_duration(self) -> float:
        """The seconds for which the suspended parts before this one ran."""
        return sum(part.end.duration for part in self.playback.index.parts if part.end) if self.playback else 0.0

    def open_part(self, session: Any, turn_id: str) -> None:
        """Store all further entries in the locked `session`, if its service supports journals."""
        if hasattr(session, "start_journal"):
            replay_entries, self._session = self.entries, session
            self.entries = session.start_journal(turn_id)
            if replay_entries:
                self.entries.extend(replay_entries)

    async def flush_entries(self, requests: Sequence[StoredRequest] | None = None) -> None:
        """Commit the entries, and replace the stored requests unless `requests` is None."""
        if self._session is not None:
            await self._session.flush_journal(requests)

    async def end_part(self, end: PartEnd, requests: Sequence[StoredRequest] = ()) -> None:
        """Record `end`, and make `requests` the stored requests. Without a change to them, this costs no commit."""
        self.entries.append(("end", "", end))
        if requests or self.requests:
            temporary_state: TemporaryState | None = self.temporary_state or None
            await self.flush_entries([replace(item, temporary_state=temporary_state) for item in requests])

    async def discard_requests(self, session: Any, turn_id: str) -> None:
        """Delete the stored requests of a task in the locked `session` that will not continue."""
        if self._session is None:
            self.open_part(session, turn_id)
        await self.flush_entries([])

    async def record_failure(self, error: BaseException) -> None:
        """Record that `error` ended the part. After a failure, delete the requests whose answer has been applied."""
        if self._session is None:
            return
        if not isinstance(error, Exception):
            self.entries.append(("end", "", PartEnd("cancelled")))
            return
        # Otherwise a turn that always fails would be listed as resumable forever.
        decided_keys = {key for kind, key, *_ in self.entries if kind == "permission"} if self.requests else ()
        requests = [item for key, item in self.requests.items() if key not in decided_keys]
        with suppress(Exception):  # It must not replace `error`.
            await self.end_part(PartEnd("failed", error=describe_error(error)), requests)

    async def take_entry(self, kind: EntryKind, key: str) -> RecordedEntry | None:
        """Return the recorded entry of a step, or None if the step must run."""
        return None if self.playback is None else await self.playback.take_entry(kind, key)

    async def wait_until_live(self, key: str) -> None:
        """Wait until the unrecorded step `key` can run. Raise JournalMismatchError if it never can."""
        if self.playback is not None:
            await self.playback.wait_until_live(key)

    async def record_begin(self, key: str) -> None:
        """Record when the step `key` begins, because the state that it reads depends on concurrent steps."""
        if not self.is_replaying:
            if self.replay is not None:
                await self.replay.wait_for_begin(key)
            self.entries.append(("begin", key, None))

    def hold_call(self, key: str, written_keys: Sequence[str] = ()) -> None:
        """Record that the call `key` has not acted, so that it may run again, and has written `written_keys`."""
        self.held_calls[key] = written_keys
        self.entries.append(("hold", key, written_keys))

    async def start_call(self, key: str) -> None:
        """Commit that the call `key` may act from here on, so that no other process runs it again."""
        self.held_calls.pop(key, None)
        self.entries.append(("start", key, None))
        await self.flush_entries()

    @contextmanager
    def schedule_checkpoints(self) -> Iterator[Callable[[], None]]:
        """Yield a function that commits the entries after a delay, unless the block has exited by then."""
        tasks: list[asyncio.Task[None]] = []

        async def flush_after_delay() -> None:
            await asyncio.sleep(CHECKPOINT_DELAY_SECONDS)
            tasks.clear()
            with suppress(Exception):  # The entries join the next commit, which reports a lasting error.
                await self.flush_entries()

        def schedule_checkpoint() -> None:
            if not tasks:
                tasks.append(asyncio.create_task(flush_after_delay(), name="adktrace-checkpoint"))

        try:
            yield schedule_checkpoint
        finally:
            for task in tasks:
                task.cancel()

    def describe_writes(self, key: str, values: Mapping[str, Any]) -> StateWrites | None:
        """Return the record of the state `values` that the step `key` wrote, in which ABSENT marks a removal."""
        if not values:
            return None
        temporary = {name: [] if v is ABSENT else [v] for name, v in values.items() if name.startswith(TEMP_PREFIX)}
        if temporary:
            self.temporary_state[key] = temporary
        persistent = {name: value for name, value in values.items() if name not in temporary}
        removed_keys = tuple([name for name, value in persistent.items() if value is ABSENT])
        for name in removed_keys:
            del persistent[name]
        return StateWrites(persistent, removed_keys, tuple(temporary))

    def replay_writes(self, key: str, entry: RecordedEntry, state: WorkingState) -> None:
        """Apply the writes in the `entry` of the step `key` to `state`, unless a later entry has replaced them."""
        writes: StateWrites | None = entry.value.writes
        if writes is not None:
            values = {**writes.values, **dict.fromkeys(writes.removed_keys, ABSENT), **self.get_temporary_writes(key)}
            for name, value in values.items():
                if entry.position >= self._write_positions.get(name, 0):
                    self._write_positions[name] = entry.position
                    state.replay_write(name, value)

    def get_temporary_writes(self, key: str) -> dict[str, Any]:
        """Return the `temp:` values that the step `key` wrote, if they are known. ABSENT marks a removal."""
        return {name: item[0] if item else ABSENT for name, item in self.temporary_state.get(key, EMPTY).items()}
