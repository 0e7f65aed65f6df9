"""The optional protocol with which a session service stores the tasks that worker processes run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from adktrace.services.types import SessionService, TaskRecord


@dataclass(frozen=True, slots=True)
class TaskLaunch:
    """What a task inherits from the turn that spawned it. The field names are part of the stored format.

    Attributes:
        agent_name: The agent that spawned the task.
        state: The session's own state keys.
        config: The fields of the turn's RunConfig.
        labels: The labels of the turn.
        model_call_count: The number of model calls that the turn had made.
        cost: The cost of those calls, in picodollars.
        trace_context: The values with which monitors link the task to the step that spawned it.
    """

    agent_name: str = ""
    state: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    model_call_count: int = 0
    cost: int = 0
    trace_context: Mapping[str, str] = field(default_factory=dict)


class ClaimedTask(NamedTuple):
    """A task that this process owns. `crash_count` is the number of its owners that have died."""

    record: TaskRecord
    launch: TaskLaunch
    crash_count: int


class TaskQueueStore(Protocol):
    """The optional attribute `task_queue` of a SessionService.

    Its tasks are also in the TaskStore. One that has no live owner is "pending" or "suspended", never "interrupted",
    and a cancellation request ends it immediately.
    """

    async def enqueue_task(self, record: TaskRecord, launch: TaskLaunch) -> None:
        """Store `record` without an owner, unless a task has its id."""

    async def claim_task(self, task_id: str) -> ClaimedTask | None:
        """Make this process the task's owner. Return None if the task is unknown, is done or has a live owner."""

    async def update_task(self, record: TaskRecord) -> None:
        """Store `record` if this process still owns the task."""

    async def release_task(self, record: TaskRecord) -> None:
        """Store `record` if this process still owns the task, and end the ownership."""

    async def list_unowned_tasks(self, app_name: str, limit: int) -> list[TaskRecord]:
        """Return the oldest `limit` tasks of `app_name` that wait for a worker."""


def require_task_queue(sessions: SessionService) -> TaskQueueStore:
    """Return the task queue store of `sessions`, or raise ValueError if workers cannot share it."""
    store: TaskQueueStore | None = getattr(sessions, "task_queue", None)
    if store is None or not sessions.durable:
        raise ValueError(
            "task_backend runs tasks in worker processes, which cannot read them from an in-memory or custom session "
            'service. Pass session_service=DatabaseSessionService("postgresql://...") or a SQLite file.'
        )
    return store
