"""Session and task records, and the protocols that a session backend implements."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY, freeze
from adktrace.core.permissions import Approval, PermissionRequest, Remember

AGENT_TASK_KIND = "agent"
"""The task kind that runs the background agent `params["agent"]` with the message `params["request"]`."""

TaskStatus = Literal["pending", "running", "suspended", "completed", "failed", "cancelled", "interrupted"]


class SessionKey(NamedTuple):
    """The identifier of a session. Each field may be any string.

    Attributes:
        app_name: The name of the application.
        user_id: The user's id within the application.
        session_id: The session's id within the user's sessions.
    """

    app_name: str
    user_id: str
    session_id: str


@dataclass(frozen=True, slots=True)
class Session:
    """An immutable snapshot of a session.

    Attributes:
        key: The identifier of the session.
        state: The frozen state, including the `app:` and `user:` keys.
        events: The events, oldest first.
    """

    key: SessionKey
    state: Mapping[str, Any]
    events: Sequence[Event]


class SessionLostError(RuntimeError):
    """A turn tried to write to a session without holding its lock.

    Args:
        key: The identifier of the session.
    """

    def __init__(self, key: SessionKey) -> None:
        super().__init__(key)

    def __str__(self) -> str:
        return (
            f"The event was not stored because this turn does not hold the lock on session "
            f"{self.args[0].session_id!r}. The turn has ended, or its process lost the database connection and another "
            "process acquired the lock. Run a new turn."
        )


@dataclass(frozen=True, slots=True)
class TaskSpec:
    """The description of a background task to start.

    Attributes:
        kind: The name under which the task's handler is registered.
        title: A short label for users and the model.
        params: The JSON values that the handler receives. They are copied and frozen.

    Raises:
        TypeError: `kind` or `title` is not a str, or `params` is not a mapping of JSON values.
    """

    kind: str
    title: str = ""
    params: Mapping[str, Any] = field(default_factory=lambda: EMPTY)

    def __post_init__(self) -> None:
        for name, value in (("kind", self.kind), ("title", self.title)):
            if not isinstance(value, str):
                raise TypeError(f"TaskSpec.{name} must be a str, got {type(value).__name__}.")
        if not isinstance(self.params, Mapping):
            raise TypeError(f"TaskSpec.params must be a dict, got {type(self.params).__name__}.")
        object.__setattr__(self, "params", freeze(self.params))


@dataclass(frozen=True, slots=True)
class TaskRecord:
    """An immutable snapshot of a background task.

    Attributes:
        id: The unique id of the task.
        kind: The `kind` of its TaskSpec.
        title: The `title` of its TaskSpec.
        params: The `params` of its TaskSpec.
        parent: The session that started the task.
        turn_id: The id of the turn that started the task.
        created_at: The creation time, in seconds since the Unix epoch.
        status: "pending", "running", "suspended" while it waits for an approval without a process, "completed",
            "failed", "cancelled", or "interrupted" if its process stopped.
        progress: The last reported progress from 0 to 1, or None.
        progress_message: The last reported progress message.
        result: The handler's return value, once the task has completed.
        error: The error message, if the task failed or was interrupted.
        ended_at: The end time in seconds since the Unix epoch, or None until the task has ended.
    """

    id: str
    kind: str
    title: str
    params: Mapping[str, Any]
    parent: SessionKey
    turn_id: str
    created_at: float
    status: TaskStatus = "pending"
    progress: float | None = None
    progress_message: str = ""
    result: Any = None
    error: str | None = None
    ended_at: float | None = None

    @property
    def done(self) -> bool:
        """Whether `status` is final."""
        return self.status not in ("pending", "running", "suspended")

    @property
    def session(self) -> SessionKey:
        """The key of the sub-session in which the task runs."""
        return self.parent._replace(session_id=f"task-{self.id}")


class LockedSession(Protocol):
    """A session on which one turn holds the exclusive lock."""

    @property
    def state(self) -> Mapping[str, Any]:
        """The frozen state when the lock was acquired, including the `app:` and `user:` keys."""

    @property
    def events(self) -> Sequence[Event]:
        """All events when the lock was acquired. `append` does not change this sequence."""

    @property
    def unreported_tasks(self) -> Sequence[TaskRecord]:
        """The session's ended tasks that are not in the `reported_tasks` of any event."""

    async def append(self, event: Event) -> None:
        """Commit `event` and its state change atomically. `temp:` keys are never stored.

        Parallel branches call this concurrently, and events are stored in call order. Cancelling the call does not
        cancel the write.
        """


class GrantStore(Protocol):
    """Stores remembered approvals. `resource` is an opaque string that identifies a resource and an access mode."""

    async def add_grant(self, session: SessionKey, scope: Remember, resource: str, approver: str | None) -> None:
        """Grant `resource` to `session`, its user or its application, according to `scope`."""

    async def find_grant(self, session: SessionKey, resource: str) -> Approval | None:
        """Return the narrowest grant of `resource` that applies to `session`, or None."""

    async def revoke_grants(self, session: SessionKey, scope: Remember) -> None:
        """Delete every grant with `scope` that applies to `session`."""


class TaskStore(Protocol):
    """Stores task records and cancellation requests."""

    async def save_task(self, task: TaskRecord) -> None:
        """Insert or update `task`, which this process runs. If the process dies first, the task is "interrupted"."""

    async def get_task(self, task_id: str) -> TaskRecord | None:
        """Return the task with `task_id`, or None."""

    async def list_tasks(
        self, app_name: str, user_id: str | None = None, session_id: str | None = None
    ) -> Sequence[TaskRecord]:
        """Return the tasks of `app_name`, oldest first, filtered by `user_id` and `session_id` unless they are None."""

    async def wait_for_task(self, task_id: str) -> TaskRecord:
        """Wait until the task is done in any process and return it. Raise KeyError if `task_id` is unknown."""

    async def request_cancel(self, task_id: str) -> bool:
        """Signal the task's process to cancel it. Return False if `task_id` is unknown or the task is done."""

    async def wait_for_cancel(self, task_id: str) -> None:
        """Wait until `request_cancel` has been called with `task_id`."""


class PromptStore(Protocol):
    """Stores pending permission requests, which any coroutine, thread or process may answer."""

    async def ask(self, request: PermissionRequest) -> Approval:
        """Publish `request` and wait for its approval.

        The request is deleted when this call returns or is cancelled, or when its process dies.
        """

    async def list_pending_requests(self, session: SessionKey) -> Sequence[PermissionRequest]:
        """Return the unanswered requests of `session`, oldest first."""

    async def answer_request(self, session: SessionKey, request_id: str, approval: Approval) -> bool:
        """Resolve a request with `approval`. Return False if `request_id` is not pending in `session`."""


class SessionService(Protocol):
    """Stores sessions, with their grants, tasks and pending permission requests."""

    @property
    def durable(self) -> bool:
        """Whether sessions outlive the process."""

    @property
    def grants(self) -> GrantStore:
        """The store of remembered approvals."""

    @property
    def tasks(self) -> TaskStore:
        """The store of task records."""

    @property
    def prompts(self) -> PromptStore:
        """The store of pending permission requests."""

    def open(self, key: SessionKey) -> AbstractAsyncContextManager[LockedSession]:
        """Lock the session `key` across all processes for the block, and create the session if it does not exist."""

    async def get(self, key: SessionKey) -> Session | None:
        """Return a snapshot of the session `key` without waiting for its lock, or None."""

    async def list(self, app_name: str, user_id: str) -> Sequence[str]:
        """Return the user's session ids, oldest first, excluding the sub-sessions of tasks."""

    async def delete(self, key: SessionKey) -> None:
        """Lock the session `key`, then delete its events, state, grants, and ended tasks with their sub-sessions."""

    async def close(self) -> None:
        """Release the service's resources."""


def get_grant_owners(session: SessionKey) -> dict[Remember, tuple[str, ...]]:
    """Return, for each grant scope from the narrowest, the prefix of `session` that owns such a grant."""
    return {"session": session[:], "user": session[:2], "global": session[:1]}


def get_session_key(request: PermissionRequest) -> SessionKey:
    """Return the key of the session in which `request` was made."""
    return SessionKey(request.app_name, request.user_id, request.session_id)


def exclude_task_sessions(session_ids: Iterable[str], tasks: Iterable[TaskRecord]) -> list[str]:
    """Return `session_ids` without the sub-sessions of `tasks`, which are stored like any other session."""
    task_session_ids = {task.session.session_id for task in tasks}
    return [session_id for session_id in session_ids if session_id not in task_session_ids]


async def delete_ended_task_sessions(sessions: SessionService, parent: SessionKey) -> None:
    """Delete the sub-session of each ended task that the session `parent` started, and cancel its suspended tasks."""
    for task in await sessions.tasks.list_tasks(*parent):
        if task.status == "suspended":
            await sessions.tasks.request_cancel(task.id)
        if task.done or task.status == "suspended":
            await sessions.delete(task.session)
