"""The Temporal workflow, activity and worker. A workflow retries one activity until its task ends or is suspended.

Temporal stores every argument, result, heartbeat and failure. The only argument is the task id, the only failure has
a constant message, and there are no results or heartbeat details.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from time import time
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError
from temporalio.worker import Worker

from adktrace.core.rate_limited_logging import RateLimitedLogger
from adktrace.runtime.concurrency import CANCEL_TIMEOUT_SECONDS, drain_asyncio_tasks
from adktrace.runtime.tasks.worker import TaskWorker
from adktrace.services.types import TaskRecord

logger = logging.getLogger("adktrace")

REQUEST_TIMEOUT_SECONDS = 5.0
RECONCILE_INTERVAL_SECONDS = 10.0

_MAX_RECONCILED_TASKS = 100
_ACTIVITY_NAME = "adktrace.run_task"
# Temporal requires a limit on an attempt. Heartbeats detect a dead worker, so it is one that no task reaches.
_ATTEMPT_TIMEOUT = timedelta(days=3650)
_RETRY_POLICY = RetryPolicy(initial_interval=timedelta(seconds=1), maximum_interval=timedelta(seconds=10))


# The sandbox would import this package again for each workflow, and `run` reads nothing but its arguments.
@workflow.defn(name="adktrace.task", sandboxed=False)
class _TaskWorkflow:
    @workflow.run
    async def run(self, task_id: str, heartbeat_timeout: float) -> None:
        await workflow.execute_activity(
            _ACTIVITY_NAME,
            task_id,
            start_to_close_timeout=_ATTEMPT_TIMEOUT,
            heartbeat_timeout=timedelta(seconds=heartbeat_timeout),
            retry_policy=_RETRY_POLICY,
        )


class TemporalScheduler:
    """Starts and runs workflows at `address`. See TemporalTaskBackend for the arguments."""

    def __init__(
        self, address: str, client_options: Mapping[str, Any], task_queue: str | None, heartbeat_timeout: float
    ) -> None:
        self._address = address
        self._client_options = client_options
        self._task_queue = task_queue
        self._heartbeat_timeout = heartbeat_timeout
        self._client: Client | None = None

    async def start_workflow(self, record: TaskRecord, resume_id: str = "") -> None:
        """Start the workflow of a task, or of its resume `resume_id`, unless it runs. Raise ConnectionError."""
        async with self._use_client() as client:
            await client.start_workflow(
                _TaskWorkflow.run,
                args=[record.id, self._heartbeat_timeout],
                # A resume has its own id, because the workflow that suspended the task may not have closed yet.
                id="-".join(filter(None, ("adktrace-task", record.id, resume_id))),
                task_queue=self._get_task_queue(record.parent.app_name),
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            )

    async def run_worker(self, worker: TaskWorker, shutdown_timeout: float) -> None:
        """Pass tasks to `worker` until this call is cancelled, and then stop it with `shutdown_timeout`."""

        @activity.defn(name=_ACTIVITY_NAME)
        async def run_task(task_id: str) -> None:
            # Temporal cancels the activity when its heartbeats do not arrive. The attempt continues regardless.
            attempt, timeout = worker.start_attempt(task_id), activity.info().heartbeat_timeout
            while not attempt.done():
                activity.heartbeat()
                await asyncio.wait([attempt], timeout=timeout.total_seconds() / 4 if timeout else None)
            if attempt.cancelled() or attempt.exception() or not attempt.result():
                raise ApplicationError("The task needs another attempt.", category=ApplicationErrorCategory.BENIGN)

        task_queue = self._get_task_queue(worker.app_name)
        async with self._use_client() as client:
            temporal_worker = Worker(
                client,
                task_queue=task_queue,
                workflows=[_TaskWorkflow],
                activities=[run_task],
                max_concurrent_activities=worker.max_concurrent_tasks,
                max_cached_workflows=0,  # A cached workflow would first wait for its dead worker.
                max_heartbeat_throttle_interval=timedelta(seconds=self._heartbeat_timeout / 4),
                graceful_shutdown_timeout=timedelta(seconds=shutdown_timeout + CANCEL_TIMEOUT_SECONDS),
            )
        polling = asyncio.create_task(temporal_worker.run())
        reconciliation = asyncio.create_task(self._reconcile_workflows(worker))
        logger.info("Polling the task queue %s at %s.", task_queue, self._address)
        try:
            await asyncio.shield(polling)
        except RuntimeError as error:
            raise self._create_connection_error(error) from error
        finally:
            reconciliation.cancel()
            shutdown = asyncio.create_task(temporal_worker.shutdown())
            await worker.stop_attempts(shutdown_timeout)
            await drain_asyncio_tasks([shutdown, polling, reconciliation], REQUEST_TIMEOUT_SECONDS)

    async def _reconcile_workflows(self, worker: TaskWorker) -> None:
        """Start the workflows that are missing because of an outage, a crash or data loss in Temporal."""
        limited_logger = RateLimitedLogger(logger)
        while True:
            try:
                for record in await worker.queue.list_unowned_tasks(worker.app_name, _MAX_RECONCILED_TASKS):
                    if time() - record.created_at >= REQUEST_TIMEOUT_SECONDS:  # Until then, the spawn starts it.
                        await self.start_workflow(record)
            except Exception as error:  # noqa: BLE001 - The next iteration tries again.
                limited_logger.log(None, logging.WARNING, "Queued tasks cannot be scheduled. %s", error)
            await asyncio.sleep(RECONCILE_INTERVAL_SECONDS)

    @asynccontextmanager
    async def _use_client(self) -> AsyncIterator[Client]:
        """Yield the connected client, and raise ConnectionError if the connection or the block fails or times out."""
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                if self._client is None:
                    self._client = await Client.connect(self._address, **self._client_options)
                yield self._client
        except (RPCError, RuntimeError, TimeoutError) as error:
            raise self._create_connection_error(error) from error

    def _create_connection_error(self, error: Exception) -> ConnectionError:
        reason = str(error).rstrip(".") or f"no response within {REQUEST_TIMEOUT_SECONDS:g} s"
        return ConnectionError(f"Temporal at {self._address} is unavailable: {reason}.")

    def _get_task_queue(self, app_name: str) -> str:
        return self._task_queue or f"adktrace-{app_name}"
