"""Runs the tasks that other processes have spawned, whichever scheduler delivers their ids.

The session service decides which process owns a task. A scheduler may therefore deliver an id any number of times,
and a running task does not depend on the scheduler.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from time import time
from typing import Any, NoReturn

from adktrace.core.rate_limited_logging import RateLimitedLogger
from adktrace.runtime.agent import AgentResult
from adktrace.runtime.concurrency import count_cancel_requests, drain_asyncio_tasks
from adktrace.runtime.invocation import Services
from adktrace.runtime.permissions.stored_requests import list_turn_requests
from adktrace.runtime.resumption import read_journal_index
from adktrace.runtime.run import Run
from adktrace.runtime.state import WorkingState
from adktrace.runtime.tasks.task_run import HANDLER_KEY, TaskRun, TaskTarget
from adktrace.runtime.turn import RunConfig, Turn
from adktrace.services.artifacts.in_memory import InMemoryArtifactService
from adktrace.services.task_queue import ClaimedTask, require_task_queue
from adktrace.services.types import SessionLostError, TaskRecord, TaskSpec

logger = logging.getLogger("adktrace")

MAX_CRASH_COUNT = 10
"""The number of dead workers after which a task is not continued, because it may be what kills them."""


class _Handover(BaseException):
    """This worker stops running a task that has not ended."""


class _UnsharedArtifactService:
    """Replaces an in-memory artifact service, in which a task's artifacts would be lost."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(
            "A task in a worker cannot use the in-memory artifact service, because no other process can read it. "
            "Pass Runner(artifact_service=ObjectStoreArtifactService(url))."
        )


class TaskWorker:
    """Claims and runs the tasks of the application `app_name`.

    Args:
        app_name: The runner's `app_name`.
        services: The runner's services.
        resolve_target: Returns the agent or handler of a task, or raises ValueError.
        max_concurrent_tasks: The number of tasks that may run at the same time.
    """

    def __init__(
        self,
        app_name: str,
        services: Services,
        resolve_target: Callable[[TaskSpec], TaskTarget],
        max_concurrent_tasks: int,
    ) -> None:
        self.app_name = app_name
        self.max_concurrent_tasks = max_concurrent_tasks
        self.queue = require_task_queue(services.sessions)
        if type(services.artifacts) is InMemoryArtifactService:
            services = replace(services, artifacts=_UnsharedArtifactService())
        self._services = services
        self._resolve_target = resolve_target
        self._semaphore = asyncio.Semaphore(max_concurrent_tasks)
        self._attempts: set[asyncio.Task[bool]] = set()
        self._is_stopping = False
        self._logger = RateLimitedLogger(logger)

    def start_attempt(self, task_id: str) -> asyncio.Task[bool]:
        """Try to run the task. The result is False, or the attempt is cancelled, if the task needs another attempt."""
        attempt = asyncio.create_task(self._attempt_task(task_id), name=f"adktrace-task-{task_id}")
        self._attempts.add(attempt)
        attempt.add_done_callback(self._attempts.remove)
        return attempt

    async def stop_attempts(self, timeout: float) -> None:
        """Refuse further tasks, wait up to `timeout` seconds for those that run, and hand over those that remain."""
        self._is_stopping = True
        await drain_asyncio_tasks(self._attempts, timeout)

    async def _attempt_task(self, task_id: str) -> bool:
        if self._is_stopping:
            return False
        try:
            record = await self._services.sessions.tasks.get_task(task_id)
            if record is None:
                logger.warning("The task %s was deleted, or this worker uses a different session database.", task_id)
            if record is None or record.done:
                return True
            # During a deploy, another worker may have a kind or agent that this one lacks.
            target = self._resolve_target(TaskSpec(record.kind, record.title, record.params))
            if (claim := await self.queue.claim_task(task_id)) is None:
                return False
            return await _ClaimedTaskRun(claim, target, self._services).execute_claimed_task(self._semaphore)
        except Exception as error:
            message = "This worker cannot run the task %s, which remains queued."
            self._logger.log(type(error).__name__, logging.WARNING, message, task_id, exc_info=error)
            return False


class _ClaimedTaskRun(TaskRun):
    """A TaskRun that starts or continues the task of `claim`, and leaves it to another worker if it is interrupted."""

    def __init__(self, claim: ClaimedTask, target: TaskTarget, services: Services) -> None:
        launch = claim.launch
        turn = Turn(claim.record.turn_id, RunConfig(**launch.config), launch.labels)
        super().__init__(claim.record, target, services, turn, launch.agent_name)
        self._claim = claim
        self._queue = require_task_queue(services.sessions)
        self._is_released = False
        self._is_unrepeatable_handler_reached = False

    async def execute_claimed_task(self, semaphore: asyncio.Semaphore) -> bool:
        """Run the task and release it. Return whether it has ended or is suspended."""
        try:
            self._detach_from_turn()
            async with semaphore, AsyncExitStack() as session_lock:
                sessions = self.invocation.services.sessions
                self.invocation.session = await session_lock.enter_async_context(sessions.open(self.record.session))
                await self._execute_locked_task(session_lock)
        except _Handover:
            return False
        finally:
            if not self._is_released:
                await self._queue.release_task(self.record)
        return True

    async def _execute_locked_task(self, session_lock: AsyncExitStack) -> None:
        invocation, record, launch = self.invocation, self.record, self._claim.launch
        sessions, recorder = invocation.services.sessions, invocation.services.recorder
        requests = (await list_turn_requests(sessions, record.parent, record.turn_id)).get(record.id, [])
        if record.status == "suspended" and not any(item.resolution for item in requests):
            return
        if self._claim.crash_count >= MAX_CRASH_COUNT:
            await self._end_as_interrupted(f"{MAX_CRASH_COUNT} workers stopped while they ran the task.")
            return
        index = await read_journal_index(sessions, record.session, record.turn_id)
        if index is None or index.input is None:
            root = Run(invocation, self.agent_name, WorkingState.from_values(launch.state))
            self._open_first_part(root, launch.state)
        elif self._has_unrepeatable_start(index):
            await self._end_as_interrupted()
            return
        else:
            root = self._restore_root(index, requests)
        invocation.turn.model_call_count += launch.model_call_count
        invocation.turn.cost += launch.cost
        ctx = invocation.get_readonly_context(root.agent_name, launch.state)
        recorder.call_hooks(recorder.trace_attach_hooks, ctx, launch.trace_context)
        try:
            await self._store_outcome(partial(self._run_until_handover, root), session_lock)
        except _Handover:
            if not self._is_unrepeatable_handler_reached or HANDLER_KEY in invocation.journal.held_calls:
                raise
            await self._end_as_interrupted()

    async def _run_until_handover(self, root: Run) -> Any:
        try:
            with self._record_task_step(root, None):
                await self.save_record(status="running", error=None)
                return await self._run_target(root)
        except asyncio.CancelledError:
            if self._is_cancel_requested or not count_cancel_requests():
                raise
            raise _Handover from None
        except SessionLostError as error:
            if error.args[0] != self.record.session:
                raise
            raise _Handover from None

    async def _run_handler(self, handler: Callable[..., Any], run: Run) -> AgentResult:
        journal = run.invocation.journal
        self._is_unrepeatable_handler_reached = not self._is_idempotent
        if HANDLER_KEY not in journal.held_calls:
            journal.hold_call(HANDLER_KEY)  # A held handler that is not idempotent commits its start.
        return await super()._run_handler(handler, run)

    async def _end_as_interrupted(
        self, error: str = "The worker stopped before the task ended, and the task's kind is not idempotent."
    ) -> None:
        logger.warning("The background task %s (%s) was interrupted. %s", self.record.id, self.record.kind, error)
        with suppress(SessionLostError):
            await self.invocation.journal.discard_requests(self.invocation.session, self.record.turn_id)
        await self.save_record(status="interrupted", error=error, ended_at=time())

    async def _write_record(self, record: TaskRecord) -> None:
        if self._is_released:
            return
        if record.done or record.status == "suspended":
            self._is_released = True
            await self._queue.release_task(record)
        else:
            await self._queue.update_task(record)
