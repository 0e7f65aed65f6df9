"""The task backend that schedules tasks with Temporal."""

import importlib.util
import math
import re
from collections.abc import Mapping
from typing import Any

from adktrace.runtime.tasks.task_run import TaskRun
from adktrace.runtime.tasks.worker import TaskWorker
from adktrace.runtime.validation import check_type
from adktrace.services.task_queue import require_task_queue
lazy from adktrace.runtime.tasks.temporal_scheduler import TemporalScheduler

_ADDRESS_PATTERN = re.compile(r"\s*([\w.-]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}\s*")


class TemporalTaskBackend:
    """Runs tasks in `adktrace worker` processes: `Runner(task_backend=TemporalTaskBackend(address))`.

    Temporal receives only ids. The runner needs a session database that the workers share.

    Args:
        address: The host and port of the Temporal frontend, such as "localhost:7233".
        namespace: The Temporal namespace.
        task_queue: The Temporal task queue. Defaults to "adktrace-" followed by the runner's `app_name`.
        api_key: The API key, which enables TLS by default.
        tls: Whether to use TLS, or a `temporalio.service.TLSConfig` with certificates.
        heartbeat_timeout: The seconds without a heartbeat after which Temporal offers a task to another worker.

    Raises:
        ImportError: `adktrace[temporal]` is not installed.
        TypeError: An argument has the wrong type.
        ValueError: `address` is not a host and port, or `heartbeat_timeout` is below 1.
    """

    def __init__(
        self,
        address: str,
        *,
        namespace: str = "default",
        task_queue: str | None = None,
        api_key: str | None = None,
        tls: Any = None,
        heartbeat_timeout: float = 10.0,
    ) -> None:
        if importlib.util.find_spec("temporalio") is None:
            raise ImportError(
                'TemporalTaskBackend requires the temporal extra. Install it with: pip install "adktrace[temporal]"'
            )
        for name, value in (("address", address), ("namespace", namespace), ("task_queue", task_queue)):
            check_type(name, value, str, "a str")
        if not _ADDRESS_PATTERN.fullmatch(address or ""):
            raise ValueError(f'address must be a host and port, such as "localhost:7233", got {address!r}.')
        if not (isinstance(heartbeat_timeout, int | float) and 1 <= heartbeat_timeout < math.inf):
            raise ValueError(f"heartbeat_timeout must be 1 second or more, got {heartbeat_timeout!r}.")
        client_options = {"namespace": namespace, "api_key": api_key, "tls": tls}
        self._scheduler = TemporalScheduler(address.strip(), client_options, task_queue, heartbeat_timeout)

    async def start_task(self, task_run: TaskRun, parent_state: Mapping[str, Any]) -> None:
        """Store a task and start its workflow. The runner calls this.

        Args:
            task_run: The task.
            parent_state: The state of the session that spawns it.

        Raises:
            ConnectionError: Temporal is unavailable. The task is stored, and a worker starts its workflow later.
        """
        record, queue = task_run.record, require_task_queue(task_run.invocation.services.sessions)
        await queue.enqueue_task(record, task_run.create_launch(parent_state))
        try:
            await self._scheduler.start_workflow(record)
        except ConnectionError as error:
            raise ConnectionError(
                f"{error} The task {record.id} is stored and starts when Temporal is available. Do not start it again."
            ) from error

    async def resume_task(self, task_run: TaskRun, resume_id: str) -> None:
        """Start a workflow that continues a suspended task. The runner calls this.

        Args:
            task_run: The task.
            resume_id: An id of the answers with which it continues.

        Raises:
            ConnectionError: Temporal is unavailable. The task remains suspended.
        """
        try:
            await self._scheduler.start_workflow(task_run.record, resume_id)
        except ConnectionError as error:
            raise ConnectionError(
                f"{error} The task {task_run.record.id} remains suspended, and its answer is stored. Call resume again."
            ) from error

    async def run_worker(self, worker: TaskWorker, shutdown_timeout: float) -> None:
        """Poll Temporal for tasks until this call is cancelled. `Runner.run_worker` calls this.

        Args:
            worker: Runs the tasks.
            shutdown_timeout: The seconds that running tasks have to end after the cancellation.

        Raises:
            ConnectionError: Temporal is unavailable at the start, or rejects the worker.
        """
        await self._scheduler.run_worker(worker, shutdown_timeout)
