"""The session service that stores everything in the memory of the process."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from threading import RLock
from typing import Any

from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY
from adktrace.core.permissions import PermissionRequest
from adktrace.core.snapshot import Snapshot, get_layers, materialize_state
from adktrace.services.journal import PackedEntry, PartStart, Resolution, StoredJournal, StoredRequest
from adktrace.services.journal_packing import concatenate_entries, unpack_entries
from adktrace.services.sessions.event_log import EventLogView
from adktrace.services.sessions.in_memory_stores import (
    InMemoryGrantStore,
    InMemoryPromptStore,
    InMemoryRequestTable,
    InMemoryTaskStore,
)
from adktrace.services.sessions.scopes import (
    StateScope,
    get_scope_index,
    iterate_state_changes,
    merge_scopes,
    strip_temporary_state,
)
from adktrace.services.state_merge import StateBase, merge_event
from adktrace.services.synchronization import KeyedLocks
from adktrace.services.types import (
    Session,
    SessionKey,
    SessionLostError,
    TaskRecord,
    delete_ended_task_sessions,
    exclude_task_sessions,
)
from adktrace.services.user_deletion import delete_user_sessions


class _SessionData:
    __slots__ = ("events", "journals", "running_part", "scopes")

    def __init__(self, app_scope: StateScope, user_scope: StateScope) -> None:
        self.scopes = (app_scope, user_scope, StateScope())
        self.events: list[Event] = []
        self.journals: dict[str, tuple[Any, ...]] = {}
        self.running_part: tuple[str, list[PackedEntry]] | None = None


class _UserData:
    __slots__ = ("scope", "sessions")

    def __init__(self) -> None:
        self.scope = StateScope()
        self.sessions: dict[str, _SessionData] = {}


class _SessionTable:
    """All sessions of one service. `lock` protects the data, and `session_locks` serializes turns."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.session_locks = KeyedLocks[SessionKey]()
        self.app_scopes: defaultdict[str, StateScope] = defaultdict(StateScope)
        self.users: defaultdict[tuple[str, str], _UserData] = defaultdict(_UserData)
        self.requests = InMemoryRequestTable()

    def get_user_sessions(self, app_name: str, user_id: str) -> dict[str, _SessionData]:
        user = self.users.get((app_name, user_id))
        return {} if user is None else user.sessions


class _JournalStore:
    """A JournalStore for the sessions in `table`."""

    def __init__(self, table: _SessionTable, prompts: InMemoryPromptStore) -> None:
        self._table = table
        self._prompts = prompts

    async def read_journal(self, session: SessionKey, turn_id: str) -> StoredJournal | None:
        with self._table.lock:
            data = self._table.get_user_sessions(session.app_name, session.user_id).get(session.session_id)
            if data is None:
                return None
            entries = unpack_entries([data.journals.get(turn_id, ())])
            if data.running_part is not None and data.running_part[0] == turn_id:
                entries += unpack_entries(data.running_part[1])
            events = EventLogView(data.events)
        if not entries:
            return None
        states = [Snapshot(*value.state_version) for kind, _, value in entries if kind == "part"]
        return StoredJournal(entries, events, states)

    async def find_session(self, app_name: str, turn_id: str) -> SessionKey | None:
        with self._table.lock:
            for owner, user in self._table.users.items():
                for session_id, data in user.sessions.items():
                    if owner[0] == app_name and turn_id in data.journals:
                        return SessionKey(*owner, session_id)
        return None

    async def list_requests(self, scope: str | SessionKey) -> Sequence[StoredRequest]:
        return self._table.requests.list_requests(scope)

    async def resolve_request(self, session: SessionKey, request_id: str, resolution: Resolution) -> bool:
        return self._table.requests.resolve_request(session, request_id, resolution)

    async def list_prompts(self, app_name: str) -> Sequence[PermissionRequest]:
        return self._prompts.list_application_requests(app_name)


class InMemorySessionService:
    """Stores sessions until the process exits. Any thread and any event loop may use it.

    Attributes:
        durable: False, because sessions do not outlive the process.
        grants: The store of remembered approvals.
        tasks: The store of task records.
        prompts: The store of pending permission requests.
        journals: The store of turn journals, and of the requests of suspended turns.
    """

    durable = False

    def __init__(self) -> None:
        self._table = _SessionTable()
        self.grants = InMemoryGrantStore()
        self.tasks = InMemoryTaskStore(self._table.requests)
        self.prompts = InMemoryPromptStore()
        self.journals = _JournalStore(self._table, self.prompts)

    def open(self, key: SessionKey) -> _LockedSession:
        """Lock a session for one turn, and create it if it does not exist. The runner calls this.

        Args:
            key: The identifier of the session.

        Returns:
            An async context manager that waits for the lock, yields the session, and releases the lock on exit.
        """
        return _LockedSession(self._table, self.tasks, key)

    async def get(self, key: SessionKey) -> Session | None:
        """Read a session without waiting for a running turn.

        Args:
            key: The identifier of the session.

        Returns:
            A snapshot of the state and events, or None if the session does not exist.
        """
        with self._table.lock:
            data = self._table.get_user_sessions(key.app_name, key.user_id).get(key.session_id)
            return (
                None
                if data is None
                else Session(key, materialize_state(merge_scopes(*data.scopes)), tuple(data.events))
            )

    async def list(self, app_name: str, user_id: str) -> Sequence[str]:
        """List a user's sessions.

        Args:
            app_name: The name of the application.
            user_id: The id of the user.

        Returns:
            The session ids, oldest first, excluding the sub-sessions of tasks.
        """
        with self._table.lock:
            session_ids = list(self._table.get_user_sessions(app_name, user_id))
        return exclude_task_sessions(session_ids, await self.tasks.list_tasks(app_name, user_id))

    async def delete(self, key: SessionKey) -> None:
        """Wait for a running turn, then delete a session.

        This deletes its events, state, journals, requests and grants, and its ended and suspended tasks with their
        sub-sessions. `user:` and `app:` state, artifacts and memory are retained.

        Args:
            key: The identifier of the session. It need not exist.
        """
        async with self.open(key):
            await delete_ended_task_sessions(self, key)
            await self.grants.revoke_grants(key, "session")
            self.tasks.delete_ended_tasks(key)
            self._table.requests.delete_requests(key)
            with self._table.lock:
                del self._table.get_user_sessions(key.app_name, key.user_id)[key.session_id]

    async def delete_user(self, app_name: str, user_id: str) -> None:
        """Stop a user's tasks and wait for their turns, then delete their sessions, `user:` state and grants.

        Args:
            app_name: The name of the application.
            user_id: The id of the user, who need not exist.
        """
        table = self._table
        while True:
            await delete_user_sessions(self, app_name, user_id)
            await self.grants.revoke_grants(SessionKey(app_name, user_id, ""), "user")
            with table.lock:
                # Another thread may have started a turn, which references the user's scope.
                if not table.get_user_sessions(app_name, user_id):
                    table.users.pop((app_name, user_id), None)
                    table.app_scopes[app_name].merge_cache = [], EMPTY
                    return

    async def close(self) -> None:
        """Do nothing, because this service holds no external resources."""


class _LockedSession:
    __slots__ = ("_data", "_key", "_table", "_tasks", "_turn_id", "events", "state", "unreported_tasks")

    state: Mapping[str, Any]
    events: Sequence[Event]
    unreported_tasks: Sequence[TaskRecord]

    def __init__(self, table: _SessionTable, tasks: InMemoryTaskStore, key: SessionKey) -> None:
        self._table = table
        self._tasks = tasks
        self._key = key
        self._data: _SessionData | None = None

    async def __aenter__(self) -> _LockedSession:
        table, key = self._table, self._key
        await table.session_locks.acquire(key)
        with table.lock:
            user = table.users[key[:2]]
            data = user.sessions.get(key.session_id)
            if data is None:
                data = user.sessions[key.session_id] = _SessionData(table.app_scopes[key.app_name], user.scope)
            self.state = merge_scopes(*data.scopes)
        self._data = data
        self.events = EventLogView(data.events) if data.events else ()
        self.unreported_tasks = self._tasks.list_unreported_tasks(key)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        data, self._data = self._data, None
        if data is not None and data.running_part is not None:
            with self._table.lock:
                (turn_id, entries), data.running_part = data.running_part, None
                data.journals[turn_id] = data.journals.get(turn_id, ()) + concatenate_entries(entries)
        self._table.session_locks.release(self._key)

    def start_journal(self, turn_id: str) -> list[PackedEntry]:
        self._turn_id = turn_id
        # The layers are shared with the scopes. The snapshot itself may cache a copy of every key.
        entries: list[PackedEntry] = [("part", "", PartStart, len(self.events), get_layers(self.state))]
        self._get_data().running_part = turn_id, entries
        return entries

    async def flush_journal(self, requests: Sequence[StoredRequest] | None = None) -> None:
        self._get_data()
        if requests is not None:
            self._table.requests.replace_requests(self._key, self._turn_id, requests)

    async def append(self, event: Event) -> None:
        self._store_event(event)

    async def merge_and_append(self, event: Event, bases: Mapping[str, StateBase]) -> Event:
        scopes = self._get_data().scopes
        with self._table.lock:
            event = merge_event(event, bases, {key: scopes[get_scope_index(key)].get(key) for key in bases})
            self._store_event(event)
        return event

    def _get_data(self) -> _SessionData:
        if self._data is None:
            raise SessionLostError(self._key)
        return self._data

    def _store_event(self, event: Event) -> None:
        data = self._get_data()
        if event.state_delta is None and not event.state_removed:
            data.events.append(event)
        else:
            event = strip_temporary_state(event)
            with self._table.lock:
                for scope_index, key, value in iterate_state_changes(event):
                    data.scopes[scope_index].put(key, value)
                data.events.append(event)
        if event.reported_tasks:
            self._tasks.mark_tasks_reported(self._key, event.reported_tasks)
