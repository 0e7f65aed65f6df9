"""Schedules a runner's background tasks, and provides the API that queries and cancels them."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from time import time
from typing import Any

from adktrace.runtime.agent import BaseAgent
from adktrace.runtime.concurrency import CANCEL_TIMEOUT_SECONDS
from adktrace.runtime.invocation import Invocation, Services
from adktrace.runtime.permissions.stored_requests import list_turn_requests
from adktrace.runtime.playback import create_mismatch_error
from adktrace.runtime.state import WorkingState
from adktrace.runtime.tasks.backend import InProcessTaskBackend, TaskBackend, WorkerTaskBackend
from adktrace.runtime.tasks.task_run import TaskContext, TaskRun, TaskTarget
from adktrace.runtime.tasks.worker import TaskWorker
from adktrace.runtime.tools.function import AsyncAdapter
from adktrace.runtime.turn import DEFAULT_CONFIG, Turn
from adktrace.runtime.validation import check_parameters
from adktrace.services.serialization import hash_key
from adktrace.services.types import AGENT_TASK_KIND, SessionKey, SessionService, TaskRecord, TaskSpec

TaskHandler = Callable[[dict[str, Any], TaskContext], Any]


class TaskScheduler:
    """Resolves the agent or handler of each task, and passes the task to `backend`, or runs it in this process."""

    def __init__(
        self, background_agents: Mapping[str, BaseAgent], max_concurrent_tasks: int, backend: WorkerTaskBackend | None
    ) -> None:
        self._background_agents = background_agents
        self._max_concurrent_tasks = max_concurrent_tasks
        self._handlers: dict[str, TaskTarget] = {}
        self._local_backend = InProcessTaskBackend(max_concurrent_tasks)
        self._backend: TaskBackend = backend or self._local_backend

    def register_handler(self, kind: str, handler: TaskHandler, idempotent: bool) -> None:
        """Validate `handler` and use it for tasks of `kind`."""
        if not isinstance(idempotent, bool):
            raise TypeError(f"idempotent must be True or False, got {idempotent!r}.")
        if kind == AGENT_TASK_KIND or kind in self._handlers:
            raise ValueError(f"Task kind {kind!r} is reserved or already registered. Choose another name.")
        adapter = AsyncAdapter(handler)
        check_parameters("A task handler", handler, "params", "ctx")
        self._handlers[kind] = TaskTarget(adapter, idempotent)

    async def spawn_task(
        self, spec: TaskSpec, invocation: Invocation, agent_name: str, state: WorkingState, key: str
    ) -> str:
        """Schedule `spec`, and return the task id once its record is stored."""
        target, services, turn = self._resolve_target(spec), invocation.services, invocation.turn
        # The id is derived from the step, so that a resumed turn finds a task that it has no record of.
        task_id = hash_key(turn.id, key)[:32]
        if invocation.journal.playback is not None and await services.sessions.tasks.get_task(task_id):
            return task_id
        record = TaskRecord(task_id, spec.kind, spec.title, spec.params, invocation.owner_key, turn.id, time())
        await self._backend.start_task(TaskRun(record, target, services, turn, agent_name), state.get_snapshot())
        return task_id

    async def resume_tasks(self, services: Services, parent: SessionKey, turn_id: str) -> None:
        """Continue each task of the turn that has an answered or expired request."""
        for task_id, requests in (await list_turn_requests(services.sessions, parent, turn_id)).items():
            resolved_ids = [item.request.id for item in requests if item.resolution]
            if task_id and resolved_ids and (record := await services.sessions.tasks.get_task(task_id)):
                try:
                    target = self._resolve_target(TaskSpec(record.kind, record.title, record.params))
                except ValueError as error:
                    raise create_mismatch_error(f'the step "task {task_id}" cannot run. {error}') from None
                task_run = TaskRun(record, target, services, Turn(turn_id, DEFAULT_CONFIG), "")
                # A worker cannot claim a task that was interrupted in the process that spawned it.
                backend = self._local_backend if record.done else self._backend
                await backend.resume_task(task_run, hash_key(*resolved_ids)[:16])

    async def drain_tasks(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for the running event loop's tasks, and then cancel those that remain."""
        await self._local_backend.drain_tasks(timeout)

    async def run_worker(self, app_name: str, services: Services, shutdown_timeout: float) -> None:
        """Implement `Runner.run_worker`."""
        if not isinstance(self._backend, WorkerTaskBackend):
            raise ValueError("A worker requires Runner(task_backend=TemporalTaskBackend(address)).")
        if not self._max_concurrent_tasks:
            raise ValueError("A worker requires a Runner with max_concurrent_tasks of 1 or more, got 0.")
        if not 0 <= shutdown_timeout < math.inf:
            raise ValueError(f"shutdown_timeout must be a finite number of seconds, got {shutdown_timeout!r}.")
        worker = TaskWorker(app_name, services, self._resolve_target, self._max_concurrent_tasks)
        await self._backend.run_worker(worker, shutdown_timeout)

    def _resolve_target(self, spec: TaskSpec) -> TaskTarget:
        if not isinstance(spec, TaskSpec):
            raise TypeError(f"spec must be a TaskSpec(kind=, title=, params=), got {type(spec).__name__}.")
        if spec.kind in self._handlers:
            return self._handlers[spec.kind]
        if spec.kind != AGENT_TASK_KIND:
            raise ValueError(f"Unknown task kind {spec.kind!r}. Register it: runner.tasks.register(kind, handler)")
        agent = self._background_agents.get(str(spec.params.get("agent")))
        if agent is None:
            raise ValueError(f'params["agent"] must name one of the background agents: {list(self._background_agents)}')
        return TaskTarget(agent)


class TaskManager:
    """The type of `runner.tasks`. Records are in the session service, so every process that shares it can use them."""

    def __init__(self, app_name: str, sessions: SessionService, scheduler: TaskScheduler) -> None:
        self._app_name = app_name
        self._sessions = sessions
        self._scheduler = scheduler

    def register(self, kind: str, handler: TaskHandler, *, idempotent: bool = False) -> None:
        """Register the handler of a task kind.

        Args:
            kind: The value of `TaskSpec.kind`.
            handler: A sync or async function `(params, ctx)`. Its return value is the task's result.
            idempotent: Whether another worker may run the handler again from its start after its worker has stopped.

        Raises:
            ValueError: `kind` is reserved or already registered.
            TypeError: `handler` cannot be called with `(params, ctx)`, or `idempotent` is not a bool.
        """
        self._scheduler.register_handler(kind, handler, idempotent)

    async def get(self, task_id: str, *, user_id: str | None = None) -> TaskRecord | None:
        """Read a task's record.

        Args:
            task_id: The id that `spawn_task` returned.
            user_id: If set, another user's task is treated as unknown.

        Returns:
            The record, or None if the task is unknown.
        """
        record = await self._sessions.tasks.get_task(task_id)
        if record is None or record.parent.app_name != self._app_name or user_id not in (None, record.parent.user_id):
            return None
        return record

    async def list(self, user_id: str | None = None, session_id: str | None = None) -> Sequence[TaskRecord]:
        """List the application's tasks.

        Args:
            user_id: If set, only this user's tasks are listed.
            session_id: If set, only this session's tasks are listed.

        Returns:
            The records, oldest first.
        """
        return list(await self._sessions.tasks.list_tasks(self._app_name, user_id, session_id))

    async def wait(self, task_id: str, timeout: float | None = None, *, user_id: str | None = None) -> TaskRecord:
        """Wait until a task reaches any terminal status.

        Args:
            task_id: The id that `spawn_task` returned.
            timeout: The seconds to wait, or None for no limit.
            user_id: If set, another user's task is treated as unknown.

        Returns:
            The final record.

        Raises:
            KeyError: The task is unknown.
            TimeoutError: `timeout` expired. The task continues.
        """
        if await self.get(task_id, user_id=user_id) is None:
            raise KeyError(f"Unknown task_id {task_id!r}.")
        async with asyncio.timeout(timeout):
            return await self._sessions.tasks.wait_for_task(task_id)

    async def cancel(self, task_id: str, *, user_id: str | None = None) -> bool:
        """Request cancellation of a task, and wait up to 5 seconds for it to stop.

        Args:
            task_id: The id that `spawn_task` returned.
            user_id: If set, another user's task is treated as unknown.

        Returns:
            False if the task is unknown or ended without being cancelled, and otherwise True.
        """
        if await self.get(task_id, user_id=user_id) is None or not await self._sessions.tasks.request_cancel(task_id):
            return False
        try:
            return (await self.wait(task_id, CANCEL_TIMEOUT_SECONDS)).status == "cancelled"
        except TimeoutError:
            return True
