"""Incremental reading of sessions from the database, with an LRU cache."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from adktrace.core.events import Event
from adktrace.core.immutable import freeze
from adktrace.core.snapshot import ABSENT
from adktrace.services.serialization import decode_event, decode_json, hash_key
from adktrace.services.sessions.event_log import EventLogView
from adktrace.services.sessions.scopes import StateScope, merge_scopes
from adktrace.services.sql.backend import SqlExecutor
from adktrace.services.types import SessionKey

MAX_CACHE_BYTES = 128 * 1024 * 1024
_ROW_OVERHEAD_BYTES = 700
"""The approximate size of the Python objects for one row, excluding its data."""
_OBJECT_BYTES_BY_DELIMITER = {b"{": 200, b"[": 80, b",": 56, b":": 56}
"""The approximate size of the dict, list, item or key that each JSON delimiter introduces."""

RESET_MARKER_KEY = "temp:reset"
"""The row that replaces a deleted user's state. Its revision makes every process discard its cached copy."""

SELECT_ROW_ID = "SELECT id FROM adktrace_sessions WHERE session_key = :session"
_SELECT_STATE_CHANGES = """
    SELECT scope, revision, body FROM adktrace_state WHERE scope = :app AND revision > :app_revision
    UNION ALL SELECT scope, revision, body FROM adktrace_state WHERE scope = :user AND revision > :user_revision
    UNION ALL SELECT scope, revision, body FROM adktrace_state WHERE scope = :session AND revision > :session_revision
    ORDER BY revision"""
_SELECT_NEW_EVENTS = """
    SELECT number, body FROM adktrace_events WHERE session_id = :row_id AND number > :last_number ORDER BY number"""


def compute_scope_keys(key: SessionKey, row_id: int) -> tuple[str, str, str]:
    """Return the keys of the app, user and session scopes of the session `key`.

    The session scope includes `row_id`, so a session that reuses a deleted session's id shares no state with it.
    """
    return hash_key(key.app_name), hash_key(key.app_name, key.user_id), hash_key(*key, str(row_id))


def decode_state_row(body: bytes) -> tuple[str, Any]:
    """Return the key and the frozen value in `body`. The value of a removed key is ABSENT."""
    key, *value = decode_json(body)
    return key, freeze(value[0], key) if value else ABSENT


def estimate_decoded_size(body: bytes) -> int:
    """Return the approximate memory, in bytes, of the row `body` after decoding, which can be ten times its length."""
    # One character outside the Basic Multilingual Plane makes a str use 4 bytes for each character.
    text_bytes = len(body) * (1 if body.isascii() else 4)
    object_bytes = sum(body.count(delimiter) * size for delimiter, size in _OBJECT_BYTES_BY_DELIMITER.items())
    return _ROW_OVERHEAD_BYTES + text_bytes + object_bytes


class SessionSnapshot(NamedTuple):
    """The state and events of a session, the sequence number of its last row, and its shared scopes' revisions."""

    state: Mapping[str, Any]
    events: Sequence[Event]
    last_event_number: int
    shared_revisions: tuple[int, int]


class _LazyEventList(Sequence[Event]):
    """Decodes each event on first access, so a turn does not decode the events outside its history window."""

    def __init__(self) -> None:
        self.items: list[Event | bytes] = []

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        event = self.items[index]
        if isinstance(event, bytes):
            event = self.items[index] = decode_event(event)
        return event


class _CacheEntry:
    """The state of one scope and, for a session scope, the session's events."""

    def __init__(self) -> None:
        self.state = StateScope()
        self.revision = 0
        self.events = _LazyEventList()
        self.last_event_number = 0
        self.size_bytes = _ROW_OVERHEAD_BYTES
        self._value_sizes: dict[str, int] = {}

    def apply_change(self, revision: int, body: bytes) -> None:
        if revision > self.revision:  # A concurrent read may already have applied it.
            key, value = decode_state_row(body)
            self.revision = revision
            if key == RESET_MARKER_KEY:
                self.state, self.size_bytes, self._value_sizes = StateScope(), _ROW_OVERHEAD_BYTES, {}
                return
            self.state.put(key, value)
            # A lower layer of the snapshot may retain one replaced value, so the largest size is counted twice.
            previous_size = self._value_sizes.get(key, 0)
            size = self._value_sizes[key] = max(previous_size, 2 * estimate_decoded_size(body))
            self.size_bytes += size - previous_size

    def add_event(self, number: int, body: bytes) -> None:
        if number > self.last_event_number:
            self.last_event_number = number
            if body:  # An empty row has only journal entries.
                self.events.items.append(body)
                self.size_bytes += estimate_decoded_size(body)


class SessionReader:
    """Fetches only the rows that are newer than its cache. Use it only on the pool's thread."""

    def __init__(self) -> None:
        self._cache = OrderedDict[str, tuple[_CacheEntry, int]]()
        self._size_bytes = self._epoch = 0

    async def read_session(self, sql: SqlExecutor, key: SessionKey, row_id: int) -> SessionSnapshot:
        """Read the session `key`, whose row in `adktrace_sessions` has the id `row_id`.

        The caller must hold the session lock or a snapshot transaction, so that events and state are consistent.
        """
        if sql.epoch > self._epoch:
            # After a failover or a restore, the database may have lost rows that are cached.
            self.clear_cache()
            self._epoch = sql.epoch
        entries = {
            scope_key: self._cache.get(scope_key, (_CacheEntry(), 0))[0]
            for scope_key in compute_scope_keys(key, row_id)
        }
        (app_scope_key, app), (user_scope_key, user), (session_scope_key, session) = entries.items()
        change_rows = await sql.fetch_rows(
            _SELECT_STATE_CHANGES,
            app=app_scope_key,
            app_revision=app.revision,
            user=user_scope_key,
            user_revision=user.revision,
            session=session_scope_key,
            session_revision=session.revision,
        )
        event_rows = await sql.fetch_rows(_SELECT_NEW_EVENTS, row_id=row_id, last_number=session.last_event_number)
        for scope_key, revision, body in change_rows:
            entries[scope_key].apply_change(revision, body)
        for number, body in event_rows:
            session.add_event(number, body)
        if sql.epoch == self._epoch:
            self._cache_entries(entries)
        state = merge_scopes(app.state, user.state, session.state)
        return SessionSnapshot(
            state, EventLogView(session.events), session.last_event_number, (app.revision, user.revision)
        )

    def evict_scope(self, scope_key: str) -> None:
        """Remove the entry for `scope_key` from the cache, if it is present."""
        self._size_bytes -= self._cache.pop(scope_key, (None, 0))[1]

    def clear_cache(self) -> None:
        """Remove every entry from the cache."""
        self._cache.clear()
        self._size_bytes = 0

    def _cache_entries(self, entries: Mapping[str, _CacheEntry]) -> None:
        for scope_key, entry in entries.items():
            self.evict_scope(scope_key)
            self._cache[scope_key] = entry, entry.size_bytes
            self._size_bytes += entry.size_bytes
        while self._size_bytes > MAX_CACHE_BYTES and len(self._cache) > len(entries):
            self.evict_scope(next(iter(self._cache)))
