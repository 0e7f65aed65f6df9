"""The session lock in the database, and the writes of the turn that holds it.

Each process that needs a session inserts a lock request, and the oldest request holds the lock. A request is a row, so
a turn occupies no connection. Every write checks the request's fencing token, so a process that was presumed dead
cannot write.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY
from adktrace.core.snapshot import ABSENT
from adktrace.services.journal import PackedEntry, PartStart, StoredRequest
from adktrace.services.serialization import encode_json, hash_key
from adktrace.services.sessions.scopes import (
    APP_SCOPE,
    SESSION_SCOPE,
    USER_SCOPE,
    get_scope_index,
    iterate_state_changes,
    strip_temporary_state,
)
from adktrace.services.sessions.sql_journal import JournalBuffer, hash_turn, replace_requests
from adktrace.services.sessions.sql_reader import RESET_MARKER_KEY, compute_scope_keys, decode_state_row
from adktrace.services.sessions.sql_stores import mark_tasks_reported
from adktrace.services.sql.backend import Params, SqlExecutor
from adktrace.services.sql.database import Database
from adktrace.services.state_merge import StateBase, StateConflictError, merge_event
from adktrace.services.types import SessionKey, SessionLostError, TaskRecord

# A removed key retains its row, without a value, so that other processes read the removal.
_UPSERT_STATE = """INSERT INTO adktrace_state (scope, name_key, revision, body)
    VALUES (:scope, :name, (SELECT coalesce(max(revision), 0) + 1 FROM adktrace_state WHERE scope = :scope), :body)
    ON CONFLICT (scope, name_key) DO UPDATE SET revision = excluded.revision, body = excluded.body"""
_ARCHIVE_STATE = """INSERT INTO adktrace_state_history (scope, revision, replaced_after, last_session_id, body)
    SELECT scope, revision, (SELECT max(revision) FROM adktrace_state WHERE scope = :scope),
        (SELECT max(id) FROM adktrace_sessions), body
    FROM adktrace_state WHERE scope = :scope AND name_key = :name"""


async def request_session_lock(sql: SqlExecutor, session_hash: str, fencing_token: str) -> bool:
    """Enqueue the request `fencing_token` unless it is queued, and return whether it holds the lock.

    This also deletes stale requests. It must run in a write transaction.
    """
    await sql.acquire_lock(session_hash)
    rows = await sql.fetch_rows(
        "SELECT token, process FROM adktrace_tickets WHERE session_key = :session ORDER BY id", session=session_hash
    )
    # A process queues its turns in memory, so any other request of this process is one that it failed to delete.
    stale_process_ids = await sql.find_dead_processes([row["process"] for row in rows]) | {sql.process_id}
    queued_tokens = []
    for row in rows:
        if row["token"] != fencing_token and row["process"] in stale_process_ids:
            await delete_lock_request(sql, session_hash, row["token"])
        else:
            queued_tokens.append(row["token"])
    if fencing_token not in queued_tokens:
        await sql.execute_statement(
            "INSERT INTO adktrace_tickets (session_key, token, process) VALUES (:session, :token, :process)",
            session=session_hash,
            token=fencing_token,
            process=sql.process_id,
        )
    return not queued_tokens or queued_tokens[0] == fencing_token


async def delete_lock_request(sql: SqlExecutor, session_hash: str, fencing_token: str) -> bool:
    """Delete the request `fencing_token`, which releases the lock if it held it. Return whether it existed."""
    statement = "DELETE FROM adktrace_tickets WHERE session_key = :session AND token = :token"
    return await sql.execute_statement(statement, session=session_hash, token=fencing_token) > 0


async def find_unblocked_sessions(sql: SqlExecutor, keys: list[str]) -> list[str]:
    """Return the session hashes in `keys` for which this process is not queued behind a live lock owner."""
    queues = defaultdict[str, list[int]](list)
    for session_hash, process_id in await sql.fetch_rows(
        "SELECT session_key, process FROM adktrace_tickets WHERE session_key IN :keys ORDER BY id", keys=keys
    ):
        queues[session_hash].append(process_id)
    dead_ids = await sql.find_dead_processes([queue[0] for queue in queues.values()])
    return [key for key in keys if sql.process_id not in queues[key][1:] or queues[key][0] in dead_ids]


@dataclass(kw_only=True)
class LockedDatabaseSession:
    """The LockedSession of the database service. `row_id` is the id of its row in `adktrace_sessions`."""

    database: Database
    key: SessionKey
    session_hash: str
    row_id: int
    fencing_token: str
    state: Mapping[str, Any]
    events: Sequence[Event]
    last_event_number: int
    unreported_tasks: Sequence[TaskRecord]
    shared_revisions: tuple[int, int]
    is_released: bool = False
    journal: JournalBuffer | None = None

    def start_journal(self, turn_id: str) -> list[PackedEntry]:
        """Start a part of the turn, and return the list to which the caller appends its entries."""
        start = PartStart(len(self.events), self.shared_revisions)
        self.journal = JournalBuffer(hash_turn(self.key, turn_id), self.fencing_token, start)
        return self.journal.entries

    async def flush_journal(self, requests: Sequence[StoredRequest] | None = None) -> None:
        """Commit the entries, and atomically replace the turn's stored requests unless `requests` is None."""
        if self.is_released:
            raise SessionLostError(self.key)
        row = _Row(self, None)

        async def write_entries(sql: SqlExecutor) -> None:
            if requests is None:
                await self._insert_row(sql, row, b"")
            else:
                async with sql.begin_transaction():
                    if await self._insert_row(sql, row, b"") and row.turn_hash is not None:
                        await replace_requests(sql, row.turn_hash, requests)
            row.mark_stored()

        await self.database.run_operation(write_entries, ordering_key=self.fencing_token)

    async def release_lock(self, sql: SqlExecutor) -> None:
        """Store the remaining entries if the lock is still held, and release it in the same commit."""
        if self.journal is None or not self.journal.has_unstored_entries():
            await delete_lock_request(sql, self.session_hash, self.fencing_token)
            return
        async with sql.begin_transaction():
            with suppress(SessionLostError):
                await self._insert_row(sql, _Row(self, None), b"")
            await delete_lock_request(sql, self.session_hash, self.fencing_token)

    async def append(self, event: Event) -> None:
        """Commit `event` and its state change atomically. Raise SessionLostError if the lock is not held."""
        await self.merge_and_append(event, EMPTY)

    async def merge_and_append(self, event: Event, bases: Mapping[str, StateBase]) -> Event:
        """Merge the keys in `bases` with their stored values and commit, in one transaction. Return the stored event.

        Raises:
            StateConflictError: A change cannot be merged. Nothing is stored.
            SessionLostError: The lock is not held.
        """
        if self.is_released:
            raise SessionLostError(self.key)
        event = strip_temporary_state(event)
        scope_indexes = {index for index, _, _ in iterate_state_changes(event)}
        scope_keys = compute_scope_keys(self.key, self.row_id) if scope_indexes else ("", "", "")
        encoded = _encode_event(event, scope_keys)
        row, is_attempted = _Row(self, event), False

        async def write_in_transaction(sql: SqlExecutor) -> None:
            nonlocal encoded, is_attempted
            # Readers require the revisions of a shared scope to be committed in order, and a merge must be atomic.
            for scope_index in sorted(scope_indexes & {APP_SCOPE, USER_SCOPE}):
                await sql.acquire_lock(scope_keys[scope_index])
            if bases:
                # A retry must not merge the change with its own committed result.
                if is_attempted and await self._is_row_stored(sql, row, encoded.body):
                    return
                stored_values = {key: await _read_value(sql, scope_keys[get_scope_index(key)], key) for key in bases}
                if (merged := merge_event(event, bases, stored_values)) is not encoded.event:
                    encoded = _encode_event(merged, scope_keys)
                is_attempted = True
            if await self._insert_row(sql, row, encoded.body):
                shared_rows = [item for item in encoded.state_rows if item["scope"] != scope_keys[SESSION_SCOPE]]
                await sql.execute_batch(_ARCHIVE_STATE, shared_rows)
                await sql.execute_batch(_UPSERT_STATE, encoded.state_rows)
                await mark_tasks_reported(sql, self.session_hash, event.reported_tasks)

        async def write_event(sql: SqlExecutor) -> StateConflictError | None:
            if not scope_indexes and not event.reported_tasks:
                await self._insert_row(sql, row, encoded.body)
            else:
                async with sql.begin_transaction():
                    try:
                        await write_in_transaction(sql)
                    except StateConflictError as error:
                        return error  # The pool closes the connection of an operation that raises.
            row.mark_stored()
            return None

        if conflict := await self.database.run_operation(write_event, ordering_key=self.fencing_token):
            raise conflict
        return encoded.event

    async def _insert_row(self, sql: SqlExecutor, row: _Row, body: bytes) -> bool:
        """Insert an event row. Return False if an earlier attempt committed it and only the response was lost."""
        if await sql.execute_statement(
            f"""INSERT INTO adktrace_events (session_id, number, body, turn_key, journal)
            SELECT :id, :number, :body, :turn, :journal FROM adktrace_tickets
            WHERE session_key = :session AND token = :token {sql.backend.row_lock_clause} ON CONFLICT DO NOTHING""",
            session=self.session_hash,
            token=self.fencing_token,
            id=self.row_id,
            number=row.number,
            body=body,
            turn=row.turn_hash,
            journal=row.journal_body,
        ):
            return True
        if not await self._is_row_stored(sql, row, body):
            raise SessionLostError(self.key)
        return False

    async def _is_row_stored(self, sql: SqlExecutor, row: _Row, body: bytes) -> bool:
        query = "SELECT body, journal FROM adktrace_events WHERE session_id = :id AND number = :number"
        stored_rows = await sql.fetch_rows(query, id=self.row_id, number=row.number)
        return bool(stored_rows) and tuple(stored_rows[0]) == (body, row.journal_body)


class _Row:
    """One row of `session` in `adktrace_events`, with `event` and the journal entries that exist at construction.

    Its properties are computed in the write operation, which is ordered, and are the same for each retry.
    """

    def __init__(self, session: LockedDatabaseSession, event: Event | None) -> None:
        self._session = session
        self._event = event
        self._journal = session.journal
        self._entry_count = len(self._journal.entries) if self._journal else 0
        self.turn_hash = self._journal.turn_hash if self._journal else None

    @cached_property
    def number(self) -> int:
        self._session.last_event_number += 1
        return self._session.last_event_number

    @cached_property
    def journal_body(self) -> bytes | None:
        return self._journal.encode_batch(self._entry_count, self._event) if self._journal else None

    def mark_stored(self) -> None:
        if self._journal:
            self._journal.mark_batch_stored()


class _EncodedEvent(NamedTuple):
    event: Event
    body: bytes
    state_rows: list[Params]


def _encode_event(event: Event, scope_keys: Sequence[str]) -> _EncodedEvent:
    state_rows = [_build_state_row(scope_keys[index], key, value) for index, key, value in iterate_state_changes(event)]
    return _EncodedEvent(event, encode_json(event), state_rows)


def _build_state_row(scope_key: str, key: str, value: Any) -> Params:
    return {"scope": scope_key, "name": hash_key(key), "body": encode_json([key] if value is ABSENT else [key, value])}


async def _read_value(sql: SqlExecutor, scope_key: str, key: str) -> Any:
    query = "SELECT body FROM adktrace_state WHERE scope = :scope AND name_key = :name"
    body = await sql.fetch_value(query, scope=scope_key, name=hash_key(key))
    return ABSENT if body is None else decode_state_row(body)[1]


async def delete_user_state(sql: SqlExecutor, scope_key: str) -> None:
    """Replace the rows of the user scope `scope_key` with a reset marker. It must run in a write transaction."""
    await sql.acquire_lock(scope_key)
    if await sql.fetch_value("SELECT 1 FROM adktrace_state WHERE scope = :scope LIMIT 1", scope=scope_key):
        marker = _build_state_row(scope_key, RESET_MARKER_KEY, ABSENT)
        await sql.execute_statement(_UPSERT_STATE, **marker)
        await sql.execute_statement("DELETE FROM adktrace_state WHERE scope = :scope AND name_key <> :name", **marker)
        await sql.execute_statement("DELETE FROM adktrace_state_history WHERE scope = :scope", scope=scope_key)


async def prune_state_history(sql: SqlExecutor, user_key: str) -> None:
    """Delete the replaced values that are older than every session, or in the scope `user_key` than that user's."""
    await sql.execute_statement(
        """DELETE FROM adktrace_state_history WHERE scope = :user AND last_session_id <
        (SELECT coalesce(min(id), 9223372036854775807) FROM adktrace_sessions WHERE user_key = :user)""",
        user=user_key,
    )
    await sql.execute_statement(
        """DELETE FROM adktrace_state_history
        WHERE last_session_id < (SELECT coalesce(min(id), 9223372036854775807) FROM adktrace_sessions)"""
    )
