"""The grant, task, prompt and request stores of the in-memory session service."""

import asyncio
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from threading import RLock
from time import time

from adktrace.core.permissions import Approval, PermissionRequest, Remember
from adktrace.services.journal import Resolution, StoredRequest
from adktrace.services.synchronization import KeyedNotifier
from adktrace.services.types import SessionKey, TaskRecord, get_grant_owners, get_session_key


class InMemoryGrantStore:
    """A GrantStore in the memory of the process."""

    def __init__(self) -> None:
        self._grants_by_owner: dict[tuple[str, ...], dict[str, Approval]] = {}

    async def add_grant(self, session: SessionKey, scope: Remember, resource: str, approver: str | None) -> None:
        """Grant `resource` to `session`, its user or its application, according to `scope`."""
        owner = get_grant_owners(session)[scope]
        self._grants_by_owner.setdefault(owner, {})[resource] = Approval(True, scope, approver)

    async def find_grant(self, session: SessionKey, resource: str) -> Approval | None:
        """Return the narrowest grant of `resource` that applies to `session`, or None."""
        for owner in get_grant_owners(session).values():
            if grant := self._grants_by_owner.get(owner, {}).get(resource):
                return grant
        return None

    async def revoke_grants(self, session: SessionKey, scope: Remember) -> None:
        """Delete every grant with `scope` that applies to `session`."""
        self._grants_by_owner.pop(get_grant_owners(session)[scope], None)


class InMemoryRequestTable:
    """The stored requests of suspended turns and tasks."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._requests: dict[SessionKey, dict[str, StoredRequest]] = {}

    def replace_requests(self, session: SessionKey, turn_id: str, requests: Sequence[StoredRequest]) -> None:
        """Make `requests` the requests of the turn or task whose events are in `session`."""
        with self._lock:
            previous = self._requests.pop(session, {})
            current = {key: item for key, item in previous.items() if item.request.turn_id != turn_id}
            for item in requests:
                current[item.request.id] = replace(item, resolution=previous.get(item.request.id, item).resolution)
            if current:
                self._requests[session] = current

    def list_requests(self, scope: str | SessionKey) -> list[StoredRequest]:
        """Return the requests of a session and its tasks, or of the application named `scope`, oldest first."""
        with self._lock:
            items = [item for requests in self._requests.values() for item in requests.values()]
        matches = [item for item in items if scope in (item.request.app_name, get_session_key(item.request))]
        return sorted(matches, key=lambda item: item.request.id)

    def resolve_request(self, session: SessionKey, request_id: str, resolution: Resolution) -> bool:
        """Store `resolution`. Return False if `request_id` is unknown in `session` or already has one."""
        with self._lock:
            for requests in self._requests.values():
                item = requests.get(request_id)
                if item is not None and item.resolution is None and get_session_key(item.request) == session:
                    requests[request_id] = replace(item, resolution=resolution)
                    return True
        return False

    def delete_requests(self, session: SessionKey) -> None:
        """Delete the requests of the turns or task whose events are in `session`."""
        with self._lock:
            self._requests.pop(session, None)


class InMemoryTaskStore:
    """A TaskStore in the memory of the process. Cancelling a suspended task deletes its `requests`."""

    def __init__(self, requests: InMemoryRequestTable) -> None:
        self._requests = requests
        self._lock = RLock()
        self._tasks: dict[str, TaskRecord] = {}
        self._ids_by_session: dict[SessionKey, list[str]] = {}
        self._ids_by_user: dict[tuple[str, str], dict[str, None]] = {}
        self._unreported_ids: dict[SessionKey, list[str]] = {}
        self._cancelled_ids: set[str] = set()
        self._notifier = KeyedNotifier[str]()

    async def save_task(self, task: TaskRecord) -> None:
        """Insert or update `task`, and notify its waiters if it is done."""
        with self._lock:
            if task.status == "suspended" and task.id in self._cancelled_ids:
                task = replace(task, status="cancelled", ended_at=time())
                self._requests.delete_requests(task.session)
            if task.id not in self._tasks:
                self._ids_by_session.setdefault(task.parent, []).append(task.id)
                self._ids_by_user.setdefault(task.parent[:2], {})[task.id] = None
                self._unreported_ids.setdefault(task.parent, []).append(task.id)
            elif (
                self._tasks[task.id].done and task.id not in self._unreported_ids.get(task.parent, ()) and not task.done
            ):
                # An interrupted task is resumed, so its final status must be reported again.
                self._unreported_ids.setdefault(task.parent, []).append(task.id)
            self._tasks[task.id] = task
        if task.done:
            self._notifier.notify_subscribers(task.id)

    async def get_task(self, task_id: str) -> TaskRecord | None:
        """Return the task with `task_id`, or None."""
        return self._tasks.get(task_id)

    async def list_tasks(
        self, app_name: str, user_id: str | None = None, session_id: str | None = None
    ) -> Sequence[TaskRecord]:
        """Return the tasks of `app_name`, oldest first, filtered by `user_id` and `session_id` unless they are None."""
        with self._lock:
            if user_id is not None and session_id is not None:
                return self._get_sorted_tasks(self._ids_by_session.get(SessionKey(app_name, user_id, session_id), ()))
            if user_id is not None:
                return self._get_sorted_tasks(self._ids_by_user.get((app_name, user_id), ()))
            return self._get_sorted_tasks(
                task_id
                for key, task_ids in self._ids_by_session.items()
                if key.app_name == app_name and session_id in (None, key.session_id)
                for task_id in task_ids
            )

    async def wait_for_task(self, task_id: str) -> TaskRecord:
        """Wait until the task is done and return it. Raise KeyError if `task_id` is unknown."""
        while True:
            with self._notifier.subscribe_to_key(task_id) as notification:
                if (task := self._tasks[task_id]).done:
                    return task
                await notification

    async def request_cancel(self, task_id: str) -> bool:
        """Record a cancellation request. Return False if `task_id` is unknown or the task is done."""
        with self._lock:
            task = self._tasks.get(task_id)
            if task is None or task.done:
                return False
            self._cancelled_ids.add(task_id)
            if task.status == "suspended":
                await self.save_task(task)  # It does not suspend, so the lock is not held across an await.
        self._notifier.notify_subscribers(task_id)
        return True

    async def wait_for_cancel(self, task_id: str) -> None:
        """Wait until `request_cancel` has been called with `task_id`."""
        while True:
            with self._notifier.subscribe_to_key(task_id) as notification:
                if task_id in self._cancelled_ids:
                    return
                await notification

    def list_unreported_tasks(self, session: SessionKey) -> Sequence[TaskRecord]:
        """Return the ended tasks of `session` that have not been marked as reported, oldest first."""
        if session not in self._unreported_ids:
            return ()
        with self._lock:
            return [task for task in self._get_sorted_tasks(self._unreported_ids.get(session, ())) if task.done]

    def mark_tasks_reported(self, session: SessionKey, task_ids: Iterable[str]) -> None:
        """Exclude `task_ids` from the unreported tasks of `session`."""
        with self._lock:
            _remove_from_index(self._unreported_ids, session, set(task_ids))

    def delete_ended_tasks(self, session: SessionKey) -> None:
        """Delete the records of the ended tasks of `session`."""
        with self._lock:
            ended_ids = {task_id for task_id in self._ids_by_session.get(session, ()) if self._tasks[task_id].done}
            _remove_from_index(self._unreported_ids, session, ended_ids)
            _remove_from_index(self._ids_by_session, session, ended_ids)
            self._cancelled_ids -= ended_ids
            for task_id in ended_ids:
                del self._tasks[task_id], self._ids_by_user[session[:2]][task_id]
            if not self._ids_by_user.get(session[:2]):
                self._ids_by_user.pop(session[:2], None)

    def _get_sorted_tasks(self, task_ids: Iterable[str]) -> Sequence[TaskRecord]:
        return sorted((self._tasks[task_id] for task_id in task_ids), key=lambda task: task.created_at)


def _remove_from_index(index: dict[SessionKey, list[str]], session: SessionKey, task_ids: set[str]) -> None:
    if remaining_ids := [task_id for task_id in index.pop(session, ()) if task_id not in task_ids]:
        index[session] = remaining_ids


class InMemoryPromptStore:
    """A PromptStore in the memory of the process."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._pending: dict[SessionKey, dict[str, tuple[PermissionRequest, Future[Approval]]]] = {}

    async def ask(self, request: PermissionRequest) -> Approval:
        """Publish `request` and wait for its approval."""
        session, future = get_session_key(request), Future[Approval]()
        with self._lock:
            self._pending.setdefault(session, {})[request.id] = request, future
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._pop_future(session, request.id)

    async def list_pending_requests(self, session: SessionKey) -> Sequence[PermissionRequest]:
        """Return the unanswered requests of `session`, oldest first."""
        with self._lock:
            return [request for request, _ in self._pending.get(session, {}).values()]

    def list_application_requests(self, app_name: str) -> list[PermissionRequest]:
        """Return the unanswered requests of all sessions of `app_name`."""
        with self._lock:
            sessions = [requests for key, requests in self._pending.items() if key.app_name == app_name]
            return [request for requests in sessions for request, _ in requests.values()]

    async def answer_request(self, session: SessionKey, request_id: str, approval: Approval) -> bool:
        """Resolve a request with `approval`. Return False if `request_id` is not pending in `session`."""
        future = self._pop_future(session, request_id)
        if future is None or not future.set_running_or_notify_cancel():
            return False
        future.set_result(approval)
        return True

    def _pop_future(self, session: SessionKey, request_id: str) -> Future[Approval] | None:
        with self._lock:
            requests = self._pending.get(session, {})
            entry = requests.pop(request_id, None)
            if not requests:
                self._pending.pop(session, None)
            return entry and entry[1]
