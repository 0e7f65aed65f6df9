"""The session service for SQLite and PostgreSQL."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from adktrace.core.ids import generate_id
from adktrace.core.snapshot import materialize_state
from adktrace.services.serialization import decode_json, encode_json, hash_key
from adktrace.services.sessions.scopes import SESSION_SCOPE, USER_SCOPE
from adktrace.services.sessions.sql_journal import DatabaseJournalStore
from adktrace.services.sessions.sql_reader import SELECT_ROW_ID, SessionReader, compute_scope_keys
from adktrace.services.sessions.sql_schema import SESSION_SCHEMA
from adktrace.services.sessions.sql_session import (
    LockedDatabaseSession,
    delete_lock_request,
    delete_user_state,
    find_unblocked_sessions,
    prune_state_history,
    request_session_lock,
)
from adktrace.services.sessions.sql_stores import (
    DatabaseGrantStore,
    DatabasePromptStore,
    DatabaseTaskStore,
    delete_ended_tasks,
    delete_grants,
    list_unreported_tasks,
    prune_prompts,
)
from adktrace.services.sessions.sql_task_queue import DatabaseTaskQueueStore
from adktrace.services.sql.backend import Operation, SqlExecutor
from adktrace.services.sql.database import ChangePoller, Database
from adktrace.services.synchronization import KeyedLocks
from adktrace.services.types import (
    Session,
    SessionKey,
    SessionLostError,
    delete_ended_task_sessions,
    exclude_task_sessions,
)
from adktrace.services.user_deletion import delete_user_sessions

_LOCK_POLL_INTERVAL_SECONDS = 0.025
_INSERT_SESSION = """INSERT INTO adktrace_sessions (session_key, user_key, body) VALUES (:session, :user, :body)
    RETURNING id"""


class DatabaseSessionService:
    """Stores sessions in SQLite or PostgreSQL, where any number of processes may share them.

    The first operation connects, and creates or migrates the tables. Every operation raises ConnectionError if the
    server is unreachable, and RuntimeError if a newer release wrote the database.

    Args:
        url: A file path, "sqlite:///sessions.db", "postgresql://user:password@host/database" or ":memory:".

    Attributes:
        durable: Whether sessions outlive the process. It is False only for ":memory:".
        grants: The store of remembered approvals.
        tasks: The store of task records.
        task_queue: The store of the tasks that workers run.
        prompts: The store of pending permission requests.
        journals: The store of turn journals, and of the requests of suspended turns.

    Raises:
        ValueError: `url` is empty, malformed or unsupported.
        ImportError: `url` names PostgreSQL, and `adktrace[database]` is not installed.
    """

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self._database = database = Database(url, SESSION_SCHEMA)
        self.durable = database.backend.durable
        self.grants = DatabaseGrantStore(database)
        self.tasks = DatabaseTaskStore(database)
        self.task_queue = DatabaseTaskQueueStore(database)
        self.prompts = DatabasePromptStore(database)
        self._reader = SessionReader()
        self.journals = DatabaseJournalStore(database, self._reader)
        self._lock_poller = ChangePoller(database, find_unblocked_sessions, _LOCK_POLL_INTERVAL_SECONDS)
        self._local_locks_by_pid: dict[int, KeyedLocks[str]] = {}

    @asynccontextmanager
    async def open(self, key: SessionKey) -> AsyncIterator[LockedDatabaseSession]:
        """Lock a session for one turn, and create it if it does not exist. The runner calls this.

        Args:
            key: The identifier of the session.

        Returns:
            An async context manager that waits for the lock, yields the session, and releases the lock on exit.
        """
        database, session_hash, fencing_token = self._database, hash_key(*key), generate_id()
        try_lock = partial(self._try_lock_session, key=key, session_hash=session_hash, fencing_token=fencing_token)
        local_locks = self._local_locks_by_pid.setdefault(os.getpid(), KeyedLocks())
        session = None
        await local_locks.acquire(session_hash)
        try:
            session = await self._lock_poller.wait_for_result(
                session_hash,
                lambda: database.run_operation(try_lock, ordering_key=fencing_token, needs_liveness_lock=True),
            )
            yield session
        finally:
            release_lock: Operation[object]
            if session is None:
                release_lock = partial(delete_lock_request, session_hash=session_hash, fencing_token=fencing_token)
            else:
                session.is_released, release_lock = True, session.release_lock
            first_attempt = database.run_with_retry(release_lock, ordering_key=fencing_token)
            first_attempt.add_done_callback(lambda _: local_locks.release(session_hash))
            await asyncio.wrap_future(first_attempt)

    async def get(self, key: SessionKey) -> Session | None:
        """Read a session without waiting for a running turn.

        Args:
            key: The identifier of the session.

        Returns:
            A snapshot of the state and events, or None if the session does not exist.
        """

        async def read_session(sql: SqlExecutor) -> Session | None:
            async with sql.begin_transaction(read_only=True):
                row_id = await sql.fetch_value(SELECT_ROW_ID, session=hash_key(*key))
                if row_id is None:
                    return None
                snapshot = await self._reader.read_session(sql, key, row_id)
            return Session(key, materialize_state(snapshot.state), tuple(snapshot.events))

        return await self._database.run_operation(read_session)

    async def list(self, app_name: str, user_id: str) -> Sequence[str]:
        """List a user's sessions.

        Args:
            app_name: The name of the application.
            user_id: The id of the user.

        Returns:
            The session ids, oldest first, excluding the sub-sessions of tasks.
        """
        query = "SELECT body FROM adktrace_sessions WHERE user_key = :user ORDER BY id"
        rows = await self._database.run_operation(lambda sql: sql.fetch_rows(query, user=hash_key(app_name, user_id)))
        session_ids = [SessionKey(*decode_json(row["body"])).session_id for row in rows]
        return exclude_task_sessions(session_ids, await self.tasks.list_tasks(app_name, user_id))

    async def delete(self, key: SessionKey) -> None:
        """Wait for a running turn, then delete a session.

        This deletes its events, state, journals, requests and grants, and its ended and suspended tasks with their
        sub-sessions. `user:` and `app:` state, artifacts and memory are retained.

        Args:
            key: The identifier of the session. It need not exist.
        """
        async with self.open(key) as session:
            await delete_ended_task_sessions(self, key)
            delete_rows = partial(self._delete_session_rows, session=session)
            await self._database.run_operation(delete_rows, ordering_key=session.fencing_token)

    async def delete_user(self, app_name: str, user_id: str) -> None:
        """Stop a user's tasks and wait for their turns, then delete their sessions, `user:` state and grants.

        Args:
            app_name: The name of the application.
            user_id: The id of the user, who need not exist.
        """

        async def delete_user_rows(sql: SqlExecutor) -> None:
            async with sql.begin_transaction():
                await delete_user_state(sql, hash_key(app_name, user_id))
                await delete_grants(sql, SessionKey(app_name, user_id, ""), "user")
            self._reader.clear_cache()
            await sql.backend.purge_deleted_rows(sql)

        await delete_user_sessions(self, app_name, user_id)
        await self._database.run_operation(delete_user_rows)

    async def close(self) -> None:
        """Close the connections. Unfinished tasks of this service become "interrupted". The next use reconnects."""
        await self._database.close()

    async def _try_lock_session(
        self, sql: SqlExecutor, key: SessionKey, session_hash: str, fencing_token: str
    ) -> LockedDatabaseSession | None:
        """Return the locked session, or None if an earlier lock request is queued."""
        async with sql.begin_transaction():
            if not await request_session_lock(sql, session_hash, fencing_token):
                return None
            row_id = await sql.fetch_value(SELECT_ROW_ID, session=session_hash) or await sql.fetch_value(
                _INSERT_SESSION, session=session_hash, user=hash_key(key.app_name, key.user_id), body=encode_json(key)
            )
        unreported_tasks = await list_unreported_tasks(sql, session_hash)
        snapshot = await self._reader.read_session(sql, key, row_id)
        return LockedDatabaseSession(
            database=self._database,
            key=key,
            session_hash=session_hash,
            row_id=row_id,
            fencing_token=fencing_token,
            state=snapshot.state,
            events=snapshot.events,
            last_event_number=snapshot.last_event_number,
            unreported_tasks=unreported_tasks,
            shared_revisions=snapshot.shared_revisions,
        )

    async def _delete_session_rows(self, sql: SqlExecutor, session: LockedDatabaseSession) -> None:
        scope_key = compute_scope_keys(session.key, session.row_id)[SESSION_SCOPE]
        async with sql.begin_transaction():
            await sql.acquire_lock(session.session_hash)
            sql.is_retryable = False  # The transaction deletes the lock request that a retry would need.
            if not await delete_lock_request(sql, session.session_hash, session.fencing_token):
                raise SessionLostError(session.key)
            await sql.execute_statement("DELETE FROM adktrace_events WHERE session_id = :id", id=session.row_id)
            await sql.execute_statement("DELETE FROM adktrace_state WHERE scope = :scope", scope=scope_key)
            await sql.execute_statement("DELETE FROM adktrace_sessions WHERE id = :id", id=session.row_id)
            await sql.execute_statement(
                "DELETE FROM adktrace_requests WHERE session_key = :key", key=session.session_hash
            )
            await prune_state_history(sql, compute_scope_keys(session.key, session.row_id)[USER_SCOPE])
            await delete_grants(sql, session.key, "session")
            await delete_ended_tasks(sql, session.session_hash)
            await prune_prompts(sql, session.key)
        self._reader.evict_scope(scope_key)
