"""Keeps the replicas of a server consistent by exchanging shared entries through its storage backend."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from adktrace.sidecar.storage.shared_entries import EntryKind, SharedEntry, SharedEntryTable

# Consecutive reads overlap, because an entry can become visible after a later one, as on a replicated table.
_READ_OVERLAP_SECONDS = 10


class ReplicaChannel:
    """Delivers each published entry to the subscribers in every replica, at least once. It is thread-safe."""

    def __init__(self, table: SharedEntryTable) -> None:
        self.table = table
        self._subscribers: dict[EntryKind, Callable[[Sequence[SharedEntry]], None]] = {}
        self._unsaved_entries: dict[tuple[EntryKind, str], SharedEntry] = {}
        self._read_at: float | None = None
        self._unsaved_lock, self._exchange_lock = threading.Lock(), threading.Lock()

    def add_subscriber(self, kind: EntryKind, subscriber: Callable[[Sequence[SharedEntry]], None]) -> None:
        """Call `subscriber` with the recent entries of `kind` in each exchange. The first one delivers all entries."""
        self._subscribers[kind] = subscriber

    def publish_entry(self, entry: SharedEntry) -> None:
        """Queue `entry` for the next exchange."""
        with self._unsaved_lock:
            self._unsaved_entries[entry.kind, entry.key] = entry

    def exchange_entries(self, entries: Sequence[SharedEntry] = ()) -> None:
        """Save `entries` and the queued ones with one write, then call the subscribers. Raise UnavailableError."""
        with self._exchange_lock:
            with self._unsaved_lock:
                queued_entries = self._unsaved_entries.copy()
            if entries or queued_entries:
                self.table.save_entries([*entries, *queued_entries.values()])
            with self._unsaved_lock:
                self._unsaved_entries = dict(self._unsaved_entries.items() - queued_entries.items())
            now = time.monotonic()
            window_seconds = None if self._read_at is None else now - self._read_at + _READ_OVERLAP_SECONDS
            recent_entries = self.table.load_entries(window_seconds)
            for kind, subscriber in self._subscribers.items():
                subscriber([entry for entry in recent_entries if entry.kind == kind])
            self._read_at = now


class ReceivedValue(NamedTuple):
    """The value of a shared entry, and the local Unix time at which it was last published."""

    value: str
    published_at: float


class SharedMapping:
    """A local copy of the entries of `kind`, which expire `ttl_seconds` after they were last set. It is thread-safe."""

    def __init__(self, channel: ReplicaChannel, kind: EntryKind, ttl_seconds: float) -> None:
        self._channel, self._kind, self._ttl_seconds = channel, kind, ttl_seconds
        self._values: dict[str, ReceivedValue] = {}
        channel.add_subscriber(kind, self._receive_entries)

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def add(self, key: str, value: str = "") -> None:
        """Set `key` to `value`: at once in this replica, and in the others after their next exchange."""
        self._values[key] = ReceivedValue(value, time.time())
        self._channel.publish_entry(SharedEntry(self._kind, key, value, self._ttl_seconds))

    def to_dict(self) -> dict[str, ReceivedValue]:
        """Return a copy of the entries."""
        return self._values.copy()

    def _receive_entries(self, entries: Sequence[SharedEntry]) -> None:
        now = time.time()
        self._values.update({entry.key: ReceivedValue(entry.value, now - entry.age_seconds) for entry in entries})
        for key, received in self.to_dict().items():
            if now - received.published_at > self._ttl_seconds:
                del self._values[key]
