"""A database that any thread, event loop or forked child may use, and polling for other processes' changes."""

import asyncio
import logging
import os
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from concurrent.futures import Future
from functools import partial
from itertools import batched, count
from typing import Any

from adktrace.core.backoff import Backoff
from adktrace.core.rate_limited_logging import RateLimitedLogger
from adktrace.services.sql.backend import Operation
from adktrace.services.sql.migrations import Schema
from adktrace.services.sql.pool import ConnectionPool, suspend_during_forks
from adktrace.services.sql.urls import create_backend
from adktrace.services.synchronization import KeyedNotifier

logger = logging.getLogger(__name__)

OUTAGE_TIMEOUT_SECONDS = 15
"""How long an operation is retried after a connection error, such as during a server restart."""

_FIRST_ATTEMPT_TIMEOUT_SECONDS = 1
_RETRY_BACKOFF = Backoff(initial_seconds=0.25, max_seconds=1)
_MAX_KEYS_PER_QUERY = 500


class Database:
    """The tables of `schema` at `url`. It connects on first use, and again on the first use after `close`."""

    def __init__(self, url: str | os.PathLike[str], schema: Schema) -> None:
        self.backend = create_backend(url)
        self._schema = schema
        self._logger = RateLimitedLogger(logger)
        # A forked child needs a new pool, and must not use or close its parent's connections.
        self._pools_by_pid: dict[int, ConnectionPool] = {}

    def submit_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `coroutine` on the pool's thread."""
        return self._get_or_create_pool().thread.submit_coroutine(coroutine)

    async def run_operation[T](
        self, operation: Operation[T], *, ordering_key: Hashable | None = None, needs_liveness_lock: bool = False
    ) -> T:
        """Run `operation` to completion, even if the caller is cancelled, and return its result.

        Args:
            operation: The function to run. It is called again after a connection error.
            ordering_key: Operations with the same key run sequentially, in call order.
            needs_liveness_lock: Whether `operation` writes rows that are valid only while this process is alive.

        Raises:
            ConnectionError: The database has never been reached, or was unreachable for `OUTAGE_TIMEOUT_SECONDS`.
        """
        pool = self._get_or_create_pool()
        coroutine = pool.run_operation(operation, ordering_key, needs_liveness_lock, OUTAGE_TIMEOUT_SECONDS)
        return await asyncio.wrap_future(pool.thread.submit_coroutine(coroutine))

    def run_with_retry(self, operation: Operation[Any], *, ordering_key: Hashable) -> Future[None]:
        """Start a write that other processes wait for, and retry it in the background for the length of any outage.

        Retries end when the database is closed. Errors are logged and not raised.

        Returns:
            A future that completes after the first attempt.
        """
        pool = self._get_or_create_pool()
        close_count = pool.close_count

        async def attempt_write(timeout_seconds: float) -> bool:
            """Run `operation` once, and return whether it must be retried."""
            try:
                await pool.run_operation(operation, ordering_key, False, timeout_seconds)
            except Exception as error:  # noqa: BLE001 - a background write has no caller to receive the error
                is_outage = self.backend.is_outage_error(error)
                self._logger.log(
                    type(error).__name__,
                    logging.WARNING if is_outage else logging.ERROR,
                    "A database write failed with %s and %s be retried.",
                    type(error).__name__,
                    "will" if is_outage else "will not",
                )
                return is_outage
            return False

        async def retry_write() -> None:
            for failure_count in count(1):
                await asyncio.sleep(_RETRY_BACKOFF.compute_delay(failure_count))
                if pool.close_count != close_count or not await attempt_write(0):
                    return

        async def start_write() -> None:
            if await attempt_write(_FIRST_ATTEMPT_TIMEOUT_SECONDS):
                pool.thread.submit_coroutine(retry_write())

        return pool.thread.submit_coroutine(start_write())

    async def close(self) -> None:
        """Close this process's connections and release its liveness lock."""
        if pool := self._pools_by_pid.get(os.getpid()):
            await asyncio.wrap_future(pool.thread.submit_coroutine(pool.close()))

    def _get_or_create_pool(self) -> ConnectionPool:
        pool = self._pools_by_pid.get(os.getpid())
        if pool is None:
            new_pool = ConnectionPool(self.backend, self._schema)
            weakref.finalize(self, new_pool.shut_down).atexit = False
            pool = self._pools_by_pid.setdefault(os.getpid(), new_pool)
            if self.backend.dialect == "sqlite":
                suspend_during_forks(pool, self)
        return pool


class ChangePoller(KeyedNotifier[str]):
    """Detects changes by other processes. It runs one query for all subscribers, and only while there are any.

    Args:
        database: The database to poll.
        find_changed_keys: Called as `find_changed_keys(sql, keys=...)`. It returns the keys to notify.
        interval_seconds: The delay between two polls.
    """

    def __init__(
        self,
        database: Database,
        find_changed_keys: Callable[..., Awaitable[Iterable[str]]],
        interval_seconds: float = 0.2,
    ) -> None:
        super().__init__()
        self._database = database
        self._find_changed_keys = find_changed_keys
        self._interval_seconds = interval_seconds
        self._logger = RateLimitedLogger(logger)
        self._polling_pid: int | None = None

    async def wait_for_result[T](self, key: str, fetch_result: Callable[[], Awaitable[T | None]]) -> T:
        """Call `fetch_result` immediately and after each change of `key`, until it returns a value other than None."""
        while True:
            with self.subscribe_to_key(key) as notification:
                if (result := await fetch_result()) is not None:
                    return result
                self._database.submit_coroutine(self._poll_changes())
                await notification

    async def wait_for_change(self, key: str) -> None:
        """Wait for an irreversible change of `key`. A database outage delays the call but does not fail it."""
        with self.subscribe_to_key(key) as notification:
            self._database.submit_coroutine(self._poll_changes())
            await notification

    async def _poll_changes(self) -> None:
        if self._polling_pid == os.getpid():
            return
        self._polling_pid = os.getpid()
        while self.list_subscribed_keys():
            await asyncio.sleep(self._interval_seconds)
            try:
                for keys in batched(self.list_subscribed_keys(), _MAX_KEYS_PER_QUERY, strict=False):
                    for key in await self._database.run_operation(partial(self._find_changed_keys, keys=list(keys))):
                        self.notify_subscribers(key)
            except Exception as error:  # noqa: BLE001 - subscribers would wait forever if polling stopped
                self._logger.log(
                    type(error).__name__, logging.WARNING, "Polling the database failed with %s.", type(error).__name__
                )
        self._polling_pid = None
