"""Returns a journal's recorded results while a resumed turn executes its agents again.

The recorded parts are replayed in order, each on the state and events that it started with. The writes of a replay
are scratch, because the events have committed them. No step runs live until every recorded event and tool call has been
reached, so code that does not match the journal is detected before it has any effect.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import unquote

from adktrace.runtime.error_records import rebuild_error
from adktrace.runtime.errors import JournalMismatchError
from adktrace.services.journal import EntryKind, ModelRecord, PartEnd, PartStart, StoredJournal, TurnInput

SUMMARY_KEY_SUFFIX = "/summary"

_POLL_INTERVAL_SECONDS = 1.0
"""How long a custom agent's own concurrent code has to reach its recorded steps once all known branches wait."""
_MAX_STALL_SECONDS = 60.0


class RecordedEntry(NamedTuple):
    """The `value` of a journal entry, the index of its `part`, and its `position` among all entries."""

    value: Any
    part: int
    position: int


@dataclass(slots=True)
class RecordedPart:
    """One execution of the turn, with its `state` at the start. `end` is None if its process died."""

    start: PartStart
    state: Mapping[str, Any]
    end: PartEnd | None = None
    unreached_steps: dict[tuple[EntryKind, str], None] = field(default_factory=dict)
    last_step_position: int = -1


class JournalIndex:
    """The entries of `stored` by kind and step key. A later entry replaces an earlier one.

    Attributes:
        events: All events of the session.
        entries: The entries. The value of an "event" entry is the Event.
        parts: The parts, in order.
        attempts: All model call attempts, in order.
        held_calls: The calls that have not acted, each with the state keys that it has already written.
        started_calls: The calls whose last mark is "start".
        reentered_calls: The held calls that contain an unfinished invocation.
    """

    def __init__(self, stored: StoredJournal, turn_id: str) -> None:
        self.events = stored.events
        self.entries: dict[tuple[EntryKind, str], RecordedEntry] = {}
        self.parts: list[RecordedPart] = []
        self.attempts: list[ModelRecord] = []
        self.held_calls: dict[str, Sequence[str]] = {}
        self.started_calls: set[str] = set()
        self.reentered_calls: set[str] = set()
        events_by_id = {event.id: event for event in stored.events if event.turn_id == turn_id}
        for position, (kind, key, value) in enumerate(stored.entries):
            if kind == "part":
                self.parts.append(RecordedPart(value, stored.part_states[len(self.parts)]))
            elif kind == "end":
                self.parts[-1].end = value
            elif kind == "hold":
                self.held_calls[key] = value
                self.started_calls.discard(key)
            elif kind == "start":
                self.held_calls.pop(key, None)
                self.started_calls.add(key)
            elif kind == "model":
                self.attempts.append(value)
            elif kind == "event" and isinstance(value, str) and (value := events_by_id.get(value)) is None:
                continue  # The commit of the event failed.
            if not key.endswith(SUMMARY_KEY_SUFFIX):
                self.entries[kind, key] = RecordedEntry(value, len(self.parts) - 1, position)
        self._index_required_steps()

    @property
    def input(self) -> TurnInput | None:
        """What the turn started with, or None if it failed before its first agent."""
        entry = self.entries.get(("input", ""))
        return entry and entry.value

    def _has_result(self, call_key: str) -> bool:
        return ("tool", call_key) in self.entries or ("output", call_key) in self.entries

    def _index_required_steps(self) -> None:
        for (kind, key), entry in self.entries.items():
            if kind in ("event", "tool"):
                calls = list(_iterate_enclosing_calls(key if kind == "event" else key.rpartition("/")[0]))
                if all(call in self.held_calls and not self._has_result(call) for call in calls):
                    part = self.parts[entry.part]
                    part.unreached_steps[kind, key] = None
                    part.last_step_position = max(part.last_step_position, entry.position)
                    self.reentered_calls.update(calls)


def _iterate_enclosing_calls(key: str) -> Iterator[str]:
    segments = key.split("/")
    return ("/".join(segments[: index + 1]) for index, item in enumerate(segments) if item.startswith("tool:"))


def describe_step(key: str) -> str:
    """Format the step key `key` for a message, such as "agent support > model call 2 > tool refund"."""
    descriptions = []
    for segment in filter(None, key.split("/")):
        label, _, index = segment.partition("#")
        text = "model call" if label == "model" else unquote(label.replace(":", " ", 1))
        is_numbered = label == "model" or (index not in ("", "0") and not label.startswith("tool:"))
        descriptions.append(f"{text} {int(index) + 1}" if is_numbered else text)
    return " > ".join(descriptions)


def create_mismatch_error(reason: str) -> JournalMismatchError:
    """Return the error for code that does not match a journal because of `reason`."""
    return JournalMismatchError(
        f"The turn cannot be resumed, because the agent's code does not match its journal: {reason} "
        "Resume it with the code that started it."
    )


class Playback:
    """The position of a resumed turn in its recorded parts.

    Args:
        index: The journal.
        load_part: Called with the index of each next part, to load its state and events. The last is the live part.

    Attributes:
        is_replaying: Whether the live part has not started.
        error: The mismatch that fails the turn, if there is one.
        on_live: Called when the live part starts.
    """

    def __init__(self, index: JournalIndex, load_part: Callable[[int], None]) -> None:
        self.index = index
        self.is_replaying = True
        self.error: JournalMismatchError | None = None
        self.on_live: Callable[[], None] | None = None
        self._load_part = load_part
        self._part = 0
        self._branch_count = 1
        self._waiters = defaultdict[int, list[asyncio.Event]](list)
        self._waiter_count = 0
        self._progressed_at = monotonic()

    def find_entry(self, kind: EntryKind, key: str) -> RecordedEntry | None:
        """Return the entry of a step, without reaching it."""
        return self.index.entries.get((kind, key))

    def has_child_entries(self, key: str) -> bool:
        """Return whether a step inside the step `key` is recorded."""
        return any(entry_key.startswith(f"{key}/") for _, entry_key in self.index.entries)

    def raise_if_failure_was_handled(self, key: str) -> None:
        """Raise the recorded error of the model call `key` if a custom agent caught it and the turn continued."""
        if entry := self.find_entry("error", key):
            part, error = self.index.parts[entry.part], entry.value
            if part.last_step_position > entry.position and (part.end is None or part.end.error != error):
                raise rebuild_error(error)

    async def take_entry(self, kind: EntryKind, key: str) -> RecordedEntry | None:
        """Wait until the replay is in the part of a step, and return its entry. Return None if it has none."""
        entry = self.index.entries.get((kind, key))
        if entry is not None:
            await self._wait_for_part(entry.part, key)
            self.index.parts[entry.part].unreached_steps.pop((kind, key), None)
            self._progressed_at = monotonic()
        return entry

    async def wait_until_live(self, key: str) -> None:
        """Wait until the replay is complete, so that the unrecorded step `key` can run, or raise a mismatch."""
        await self._wait_for_part(len(self.index.parts), key)

    def adjust_branch_count(self, delta: int) -> None:
        """Add `delta` to the number of concurrent branches that the runtime has started."""
        self._branch_count += delta
        self._advance_parts(ignore_running_branches=False)

    def create_mismatch(self, reason: str) -> JournalMismatchError:
        """Return the error that fails the turn because of `reason`."""
        self.error = self.error or create_mismatch_error(reason)
        return self.error

    async def _wait_for_part(self, part: int, key: str) -> None:
        if part <= self._part:
            return
        notification = asyncio.Event()
        self._waiters[part].append(notification)
        self._waiter_count += 1
        try:
            self._advance_parts(ignore_running_branches=False)
            while not notification.is_set():
                try:
                    await asyncio.wait_for(notification.wait(), _POLL_INTERVAL_SECONDS)
                except TimeoutError:
                    self._advance_parts(ignore_running_branches=True)
                    if not notification.is_set() and self._is_stalled():
                        raise self._create_unreached_step_error(key) from None
        finally:
            if not notification.is_set():
                self._waiters[part].remove(notification)
                self._waiter_count -= 1

    def _advance_parts(self, *, ignore_running_branches: bool) -> None:
        while (
            self._waiter_count
            and self.error is None
            and (ignore_running_branches or self._waiter_count >= self._branch_count)
            and not self.index.parts[self._part].unreached_steps
        ):
            self._part += 1
            self.is_replaying = self._part < len(self.index.parts)
            self._progressed_at, ignore_running_branches = monotonic(), False
            self._load_part(self._part)
            if self.on_live is not None and not self.is_replaying:
                self.on_live()
            for notification in self._waiters.pop(self._part, ()):
                self._waiter_count -= 1
                notification.set()

    def _is_stalled(self) -> bool:
        limit = _POLL_INTERVAL_SECONDS if self._waiter_count >= self._branch_count else _MAX_STALL_SECONDS
        return bool(self.index.parts[self._part].unreached_steps) and monotonic() - self._progressed_at >= limit

    def _create_unreached_step_error(self, key: str) -> JournalMismatchError:
        _, recorded_key = next(iter(self.index.parts[self._part].unreached_steps))
        actual = f'"{describe_step(key)}"' if key else "the end of the turn"
        return self.create_mismatch(
            f'the next recorded step is "{describe_step(recorded_key)}", but it reached {actual}.'
        )
