"""Turn journals and stored requests in the database.

A batch of entries is a column of the event row that it is committed with, so it costs no commit or statement. A batch
without an event is a row with an empty `body`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from adktrace.core.events import Event
from adktrace.core.immutable import freeze
from adktrace.core.permissions import Approval, PermissionRequest
from adktrace.core.snapshot import LayeredState
from adktrace.services.journal import PackedEntry, PartStart, Resolution, StoredJournal, StoredRequest
from adktrace.services.journal_codec import JournalEncoder, decode_batches
from adktrace.services.journal_packing import unpack_entries
from adktrace.services.serialization import build_request, decode_json, decode_request, encode_json, hash_key
from adktrace.services.sessions.scopes import SESSION_SCOPE, iterate_state_changes
from adktrace.services.sessions.sql_reader import (
    RESET_MARKER_KEY,
    SELECT_ROW_ID,
    SessionReader,
    compute_scope_keys,
    decode_state_row,
)
from adktrace.services.sql.backend import SqlExecutor
from adktrace.services.sql.database import Database
from adktrace.services.types import SessionKey, get_session_key

_SELECT_BATCHES = "SELECT journal FROM adktrace_events WHERE session_id = :id AND turn_key = :turn ORDER BY number"
_SELECT_TURN_SESSION = """SELECT body FROM adktrace_sessions
    WHERE id = (SELECT min(session_id) FROM adktrace_events WHERE turn_key LIKE :pattern)"""
_SELECT_STATE_AT_REVISION = """
    SELECT revision, body FROM adktrace_state WHERE scope = :scope AND revision <= :revision
    UNION ALL SELECT revision, body FROM adktrace_state_history
        WHERE scope = :scope AND revision <= :revision AND replaced_after >= :revision
    ORDER BY revision"""
_UPSERT_REQUEST = """INSERT INTO adktrace_requests (request_key, app_key, session_key, turn_key, body)
    VALUES (:request, :app, :session, :turn, :body) ON CONFLICT (request_key) DO UPDATE SET body = excluded.body"""


class JournalBuffer:
    """The entries of the part of the turn `turn_hash` that `writer_id` runs.

    The methods must be called from the session's ordered operations. Entries whose write failed join the next batch.
    """

    def __init__(self, turn_hash: str, writer_id: str, start: PartStart) -> None:
        self.turn_hash = turn_hash
        self.entries: list[PackedEntry] = [("part", "", start)]
        self._writer_id = writer_id
        self._encoder = JournalEncoder()
        self._stored_count = 0
        self._unconfirmed_count: int | None = None

    def encode_batch(self, entry_count: int, event: Event | None) -> bytes:
        """Serialize the first `entry_count` entries, except those that are stored."""
        if self._unconfirmed_count is not None:
            self._encoder.reset()
        self._unconfirmed_count = entry_count
        entries = unpack_entries(self.entries[self._stored_count : entry_count])
        return self._encoder.encode_batch(entries, event, self._writer_id)

    def mark_batch_stored(self) -> None:
        """Record that the last encoded batch is committed."""
        self._stored_count, self._unconfirmed_count = self._unconfirmed_count or self._stored_count, None

    def has_unstored_entries(self) -> bool:
        """Return whether an entry is not committed."""
        return self._stored_count < len(self.entries)


def hash_turn(session: SessionKey, turn_id: str) -> str:
    """Return the `turn_key` of the turn or task whose events are in `session`."""
    return _hash_turn_id(session.app_name, turn_id) + hash_key(*session, turn_id)[:20]


def _hash_turn_id(app_name: str, turn_id: str) -> str:
    """Return the prefix of a `turn_key`, by which a turn is found without its session."""
    return hash_key(app_name, turn_id)[:20]


async def replace_requests(sql: SqlExecutor, turn_hash: str, requests: Sequence[StoredRequest]) -> None:
    """Make `requests` the stored requests of the turn `turn_hash`. It must run in a write transaction."""
    rows = [
        {
            "request": hash_key(*get_session_key(item.request), item.request.id),
            "app": hash_key(item.request.app_name),
            "session": hash_key(*get_session_key(item.request)),
            "turn": turn_hash,
            "body": encode_json(replace(item, resolution=None)),
        }
        for item in requests
    ]
    stored_rows = await sql.fetch_rows(
        "SELECT request_key FROM adktrace_requests WHERE turn_key = :turn", turn=turn_hash
    )
    obsolete_keys = {row["request_key"] for row in stored_rows} - {row["request"] for row in rows}
    await sql.execute_batch(
        "DELETE FROM adktrace_requests WHERE request_key = :request", [{"request": key} for key in obsolete_keys]
    )
    await sql.execute_batch(_UPSERT_REQUEST, rows)


class DatabaseJournalStore:
    """A JournalStore in `database`, which reads events through `reader`."""

    def __init__(self, database: Database, reader: SessionReader) -> None:
        self._database = database
        self._reader = reader

    async def read_journal(self, session: SessionKey, turn_id: str) -> StoredJournal | None:
        """Return the journal of a turn without waiting for the session's lock, or None if it has none."""

        async def read_rows(sql: SqlExecutor) -> StoredJournal | None:
            async with sql.begin_transaction(read_only=True):
                row_id = await sql.fetch_value(SELECT_ROW_ID, session=hash_key(*session))
                if row_id is None:
                    return None
                rows = await sql.fetch_rows(_SELECT_BATCHES, id=row_id, turn=hash_turn(session, turn_id))
                if not rows:
                    return None
                events = (await self._reader.read_session(sql, session, row_id)).events
                turn_events = [event for event in events if event.turn_id == turn_id]
                entries = decode_batches([row["journal"] for row in rows], turn_events)
                scope_keys = compute_scope_keys(session, row_id)
                starts = [value for kind, _, value in entries if kind == "part"]
                return StoredJournal(entries, events, [await _read_state(sql, scope_keys, events, s) for s in starts])

        return await self._database.run_operation(read_rows)

    async def find_session(self, app_name: str, turn_id: str) -> SessionKey | None:
        """Return the oldest session with a journal of `turn_id`. This scans, because an index would slow every turn."""
        pattern = f"{_hash_turn_id(app_name, turn_id)}%"
        body = await self._database.run_operation(lambda sql: sql.fetch_value(_SELECT_TURN_SESSION, pattern=pattern))
        return None if body is None else SessionKey(*decode_json(body))

    async def list_requests(self, scope: str | SessionKey) -> Sequence[StoredRequest]:
        """Return the stored requests of a session, or of the application named `scope`, oldest first."""
        column, key = ("app_key", hash_key(scope)) if isinstance(scope, str) else ("session_key", hash_key(*scope))
        query = f"SELECT body, resolution FROM adktrace_requests WHERE {column} = :key ORDER BY id"
        rows = await self._database.run_operation(lambda sql: sql.fetch_rows(query, key=key))
        return [_decode_stored_request(*row) for row in rows]

    async def resolve_request(self, session: SessionKey, request_id: str, resolution: Resolution) -> bool:
        """Store `resolution`. Return False if `request_id` is unknown in `session` or already has one."""
        is_attempted = False

        async def write_resolution(sql: SqlExecutor) -> bool:
            nonlocal is_attempted
            # After a lost response, the row may already have this resolution.
            condition = "(resolution IS NULL OR resolution = :resolution)" if is_attempted else "resolution IS NULL"
            is_attempted = True
            statement = (
                f"UPDATE adktrace_requests SET resolution = :resolution WHERE request_key = :key AND {condition}"
            )
            key, body = hash_key(*session, request_id), encode_json(resolution)
            return await sql.execute_statement(statement, key=key, resolution=body) > 0

        return await self._database.run_operation(write_resolution)

    async def list_prompts(self, app_name: str) -> Sequence[PermissionRequest]:
        """Return the application's unanswered requests in the PromptStore."""

        async def read_prompts(sql: SqlExecutor) -> list[PermissionRequest]:
            rows = await sql.fetch_rows("SELECT process, body FROM adktrace_prompts WHERE answer IS NULL ORDER BY id")
            dead_ids = await sql.find_dead_processes([row["process"] for row in rows])
            return [decode_request(row["body"]) for row in rows if row["process"] not in dead_ids]

        return [request for request in await self._database.run_operation(read_prompts) if request.app_name == app_name]


async def _read_state(
    sql: SqlExecutor, scope_keys: Sequence[str], events: Sequence[Event], start: PartStart
) -> Mapping[str, Any]:
    """Return the state at `start`: the shared scopes at their revisions, and the session's keys from its events."""
    state = LayeredState()
    for scope_key, revision in zip(scope_keys, start.state_version, strict=False):
        for _, body in await sql.fetch_rows(_SELECT_STATE_AT_REVISION, scope=scope_key, revision=revision):
            key, value = decode_state_row(body)
            if key != RESET_MARKER_KEY:
                state.put(key, value)
    for event in islice(events, start.event_count):
        for scope_index, key, value in iterate_state_changes(event):
            if scope_index == SESSION_SCOPE:
                state.put(key, value)
    return state.take_snapshot()


def _decode_stored_request(body: bytes, resolution_body: bytes | None) -> StoredRequest:
    values, resolution = decode_json(body), None
    if resolution_body is not None:
        fields = decode_json(resolution_body)
        resolution = Resolution(fields["approval"] and Approval(**fields["approval"]), fields["resolved_at"])
    request, temporary_state = build_request(values["request"]), freeze(values.get("temporary_state"))
    return StoredRequest(request, values["step_key"], values.get("rule"), temporary_state, resolution)
