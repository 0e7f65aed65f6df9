"""One process's connections to one database, the thread that owns them, and their fork handlers."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Coroutine, Hashable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context
from itertools import count
from secrets import randbits
from threading import Lock, Thread
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from adktrace.core.backoff import Backoff
from adktrace.services.sql.backend import Backend, Connection, LivenessLock, Operation, SqlExecutor
from adktrace.services.sql.migrations import Schema, migrate_schema
from adktrace.services.synchronization import KeyedLocks

_RECONNECT_BACKOFF = Backoff(initial_seconds=0.01, max_seconds=0.5)
_epochs = count(1)


class EventLoopThread:
    """A daemon thread with the event loop on which all of a service's database operations run.

    A connection belongs to one event loop, and callers' loops may be short-lived. A coroutine on this loop also
    continues after its caller is cancelled, so no transaction is left incomplete.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._stop_event = asyncio.Event()
        Thread(target=self._run_loop, name="adktrace-database", daemon=True).start()

    def submit_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `coroutine`, in call order, and return a future that cannot be cancelled."""
        future = Future[T]()
        future.set_running_or_notify_cancel()

        async def resolve_future() -> None:
            try:
                future.set_result(await coroutine)
            except Exception as error:  # noqa: BLE001 - the caller receives it from the future
                future.set_exception(error)

        self._loop.call_soon_threadsafe(self._start_task, resolve_future())
        return future

    def stop_after_coroutine(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine`, then stop the thread."""
        future = self.submit_coroutine(coroutine)
        future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._stop_event.set))

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop_event.wait())

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        # An empty context, so that a long-running task retains no context variable of the turn that started it.
        task = self._loop.create_task(coroutine, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class ConnectionPool:
    """The connections of one process to `backend`. The first operation migrates `schema`.

    Attributes:
        thread: The thread on which all coroutines of the pool must run.
        close_count: The number of times that the pool has been closed.
    """

    def __init__(self, backend: Backend, schema: Schema) -> None:
        self.thread = EventLoopThread()
        self.close_count = 0
        self._backend = backend
        self._schema = schema
        self._owner_pid = os.getpid()
        self._process_id = randbits(62)
        self._idle_connections: list[Connection] = []
        self._epoch = 0
        # An operation uses one connection and never waits for another turn while it has it, so this cannot deadlock.
        self._connection_slots = asyncio.Semaphore(backend.max_connections)
        self._ordering_locks = KeyedLocks[Hashable]()
        self._initialization_lock = asyncio.Lock()
        self._suspension_lock = asyncio.Lock()
        self._is_initialized = False
        self._liveness_lock: LivenessLock | None = None

    async def run_operation[T](
        self, operation: Operation[T], ordering_key: Hashable | None, needs_liveness_lock: bool, timeout_seconds: float
    ) -> T:
        """Run `operation`, and retry it after connection errors for `timeout_seconds`. See `Database.run_operation`."""
        deadline = monotonic() + timeout_seconds
        if ordering_key is None:
            return await self._run_until_deadline(operation, needs_liveness_lock, deadline)
        await self._ordering_locks.acquire(ordering_key)
        try:
            return await self._run_until_deadline(operation, needs_liveness_lock, deadline)
        finally:
            self._ordering_locks.release(ordering_key)

    async def close(self) -> None:
        """Close all connections and release the liveness lock. The next operation reconnects."""
        async with self.suspend_operations():
            self.close_count += 1
            self._is_initialized = False
            liveness_lock, self._liveness_lock = self._liveness_lock, None
            if liveness_lock is not None:
                await liveness_lock.release()

    def shut_down(self) -> None:
        """Close the pool and stop its thread without waiting. In a forked child, do nothing."""
        if self._owner_pid == os.getpid():
            self.thread.stop_after_coroutine(self.close())

    @asynccontextmanager
    async def suspend_operations(self) -> AsyncIterator[None]:
        """Wait for running operations, close the idle connections, and block new operations for the block."""
        async with self._suspension_lock, AsyncExitStack() as slots:
            for _ in range(self._backend.max_connections):
                await slots.enter_async_context(self._connection_slots)
            await self._close_idle_connections()
            yield

    @property
    def _has_liveness_lock(self) -> bool:
        return self._liveness_lock is not None and not self._liveness_lock.is_lost

    async def _run_until_deadline[T](self, operation: Operation[T], needs_liveness_lock: bool, deadline: float) -> T:
        executor: SqlExecutor | None = None

        def start_operation(sql: SqlExecutor) -> Awaitable[T]:
            nonlocal executor
            executor = sql
            return operation(sql)

        failure_count = 0
        while True:
            try:
                async with self._connection_slots:
                    if not self._is_initialized or (needs_liveness_lock and not self._has_liveness_lock):
                        await self._initialize_pool(needs_liveness_lock)
                    return await self._run_on_connection(start_operation)
            except Exception as error:
                if not self._backend.is_connection_error(error):
                    raise
                await self._close_idle_connections()
                failure_count += 1
                # Detecting an unresponsive connection can use the entire timeout, so always try one new connection.
                is_expired = monotonic() > deadline and not (failure_count == 1 and executor is not None)
                is_retryable = executor is None or executor.is_retryable
                # If the pool has never connected, the URL is probably wrong, so fail immediately.
                if not self._is_initialized or is_expired or not is_retryable:
                    raise ConnectionError(f"The database is unreachable: {error!r}") from error
            await asyncio.sleep(_RECONNECT_BACKOFF.compute_delay(failure_count))

    async def _run_on_connection[T](self, operation: Operation[T]) -> T:
        if self._idle_connections:
            connection = self._idle_connections.pop()
        else:
            connection, self._epoch = await self._backend.open_connection(), next(_epochs)
        try:
            result = await operation(SqlExecutor(connection, self._backend, self._process_id, self._epoch))
        except Exception:
            # Closing rolls back, regardless of the state in which the error left the connection.
            await connection.close()
            raise
        self._idle_connections.append(connection)
        return result

    async def _close_idle_connections(self) -> None:
        connections, self._idle_connections = self._idle_connections, []
        for connection in connections:
            await connection.close()

    async def _initialize_pool(self, needs_liveness_lock: bool) -> None:
        async with self._initialization_lock:
            if not self._is_initialized:
                async with self._backend.prepare_storage():
                    await self._run_on_connection(self._initialize_database)
                self._is_initialized = True
            if needs_liveness_lock and not self._has_liveness_lock:
                self._liveness_lock = await self._backend.acquire_liveness_lock(self._process_id)

    async def _initialize_database(self, sql: SqlExecutor) -> None:
        await migrate_schema(sql, self._schema)
        await self._backend.apply_settings(sql)


_pools_by_owner: WeakKeyDictionary[object, ConnectionPool] = WeakKeyDictionary()
_suspensions: list[tuple[object, ConnectionPool, AsyncExitStack]] = []
_inherited_suspensions: list[object] = []
"""References that prevent a child's garbage collector from finalizing its parent's suspensions."""
_fork_lock = Lock()


def suspend_during_forks(pool: ConnectionPool, owner: object) -> None:
    """Close the connections of `pool` before every fork, for the lifetime of `owner`.

    SQLite tracks a process's file locks in memory. A child that inherited this record would not acquire the real locks,
    and its writes could be lost. A suspension references `owner`, so the pool's thread cannot stop during the fork.
    """
    with _fork_lock:
        _pools_by_owner[owner] = pool


def _suspend_before_fork() -> None:
    _fork_lock.acquire()
    for owner, pool in list(_pools_by_owner.items()):
        suspension = AsyncExitStack()
        pool.thread.submit_coroutine(suspension.enter_async_context(pool.suspend_operations())).result()
        _suspensions.append((owner, pool, suspension))


def _resume_after_fork() -> None:
    for _, pool, suspension in _suspensions:
        pool.thread.submit_coroutine(suspension.aclose())
    _suspensions.clear()
    _fork_lock.release()


def _reset_after_fork() -> None:
    _inherited_suspensions.extend(_suspensions)
    _suspensions.clear()
    _pools_by_owner.clear()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_suspend_before_fork, after_in_parent=_resume_after_fork, after_in_child=_reset_after_fork
    )
