"""The protocol of a task backend, and the default backend, which runs tasks in the process that spawns them."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, runtime_checkable

from adktrace.runtime.concurrency import drain_asyncio_tasks
from adktrace.runtime.tasks.task_run import TaskRun
from adktrace.runtime.tasks.worker import TaskWorker

_REPLAY_TIMEOUT_SECONDS = 5.0
"""Limits the wait for a task's replay, which cannot start while a competing process runs the task."""


class TaskBackend(Protocol):
    """Decides where and when tasks run. Their records, journals and cancellation are in the session service."""

    async def start_task(self, task_run: TaskRun, parent_state: Mapping[str, Any]) -> None:
        """Store the record of `task_run`, and schedule it to run on a copy of `parent_state`."""

    async def resume_task(self, task_run: TaskRun, resume_id: str) -> None:
        """Schedule `task_run` to continue from its journal, for the answers that `resume_id` identifies."""


@runtime_checkable
class WorkerTaskBackend(TaskBackend, Protocol):
    """A backend that runs tasks in worker processes."""

    async def run_worker(self, worker: TaskWorker, shutdown_timeout: float) -> None:
        """Pass tasks to `worker` until this call is cancelled, and then stop it with `shutdown_timeout`."""


@dataclass(slots=True)
class _EventLoopTasks:
    semaphore: asyncio.Semaphore
    tasks: set[asyncio.Task[None]] = field(default_factory=set)


class InProcessTaskBackend:
    """Runs tasks in this process, at most `max_concurrent_tasks` at a time on each event loop."""

    def __init__(self, max_concurrent_tasks: int) -> None:
        self._max_concurrent_tasks = max_concurrent_tasks
        self._tasks_by_loop: dict[asyncio.AbstractEventLoop, _EventLoopTasks] = {}

    async def start_task(self, task_run: TaskRun, parent_state: Mapping[str, Any]) -> None:
        """Start `task_run` on the running event loop, and return once its record is stored."""
        # The task stores its own initial record, so cancelling the caller cannot leave a record without a task.
        self._create_task(task_run.record.id, partial(task_run.execute_task, parent_state=parent_state))
        await task_run.initial_save_done.wait()
        if task_run.initial_save_error is not None:
            raise task_run.initial_save_error

    async def resume_task(self, task_run: TaskRun, resume_id: str) -> None:
        """Continue `task_run` on the running event loop. Raise JournalMismatchError if its code has changed."""
        status = task_run.record.status
        self._create_task(task_run.record.id, task_run.resume_task)
        if task_run.record.done:  # Otherwise `tasks.wait` would return the record of the interrupted attempt.
            await task_run.initial_save_done.wait()
        if status in ("suspended", "interrupted"):
            with suppress(TimeoutError):
                await asyncio.wait_for(task_run.replay_done.wait(), _REPLAY_TIMEOUT_SECONDS)
            if (playback := task_run.invocation.journal.playback) and playback.error is not None:
                raise playback.error

    async def drain_tasks(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for the running event loop's tasks, and then cancel those that remain."""
        active = self._tasks_by_loop.get(asyncio.get_running_loop())
        await drain_asyncio_tasks(active.tasks if active else (), timeout)

    def _create_task(self, task_id: str, execute: Callable[[asyncio.Semaphore], Coroutine[Any, Any, None]]) -> None:
        loop = asyncio.get_running_loop()
        active = self._tasks_by_loop.setdefault(
            loop, _EventLoopTasks(asyncio.Semaphore(self._max_concurrent_tasks or 1))
        )

        def remove_task(task: asyncio.Task[None]) -> None:
            active.tasks.remove(task)
            if not active.tasks:
                del self._tasks_by_loop[loop]

        task = loop.create_task(execute(active.semaphore), name=f"adktrace-task-{task_id}")
        active.tasks.add(task)
        task.add_done_callback(remove_task)
