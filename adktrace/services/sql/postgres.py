"""The PostgreSQL backend. Its liveness lock is an advisory lock, which the server frees with the connection."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import cache, partial
from itertools import count
from typing import Any

from adktrace.core.backoff import Backoff
from adktrace.core.rate_limited_logging import RateLimitedLogger
from adktrace.services.sql import asyncpg_driver
from adktrace.services.sql.backend import Params, SqlExecutor
from adktrace.services.sql.libpq import translate_parameters

logger = logging.getLogger(__name__)

IDLE_TRANSACTION_TIMEOUT_SECONDS = 30
"""How long the server retains the locks of a process that is suspended or disconnected."""
HEARTBEAT_INTERVAL_SECONDS = 2
RESTART_GRACE_SECONDS = 5
"""How long after a server start every process counts as alive, so that it can reacquire its liveness lock."""
STATEMENT_TIMEOUT_SECONDS = 60

_RECONNECT_BACKOFF = Backoff(initial_seconds=0.05, max_seconds=0.25)
_SET_IDLE_TIMEOUT = f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_TIMEOUT_SECONDS}s'"
_NAMED_PARAMETER = re.compile(r"(?<!:):(\w+)")


@cache
def _number_parameters(statement: str) -> tuple[str, list[str]]:
    """Return `statement` with $1, $2 and so on in place of named parameters, and the names in that order."""
    names = list(dict.fromkeys(_NAMED_PARAMETER.findall(statement)))
    statement = statement.replace("IN :keys", "= ANY(:keys)")
    return _NAMED_PARAMETER.sub(lambda match: f"${names.index(match[1]) + 1}", statement), names


class _PostgresConnection:
    def __init__(self, driver: Any) -> None:
        self._driver = driver

    async def fetch_rows(self, statement: str, params: Params) -> Sequence[Any]:
        query, names = _number_parameters(statement)
        rows: Sequence[Any] = await self._driver.fetch(query, *[params[name] for name in names])
        return rows

    async def execute_statement(self, statement: str, params: Params) -> int:
        query, names = _number_parameters(statement)
        return asyncpg_driver.parse_row_count(await self._driver.execute(query, *[params[name] for name in names]))

    async def execute_batch(self, statement: str, rows: Sequence[Params]) -> None:
        query, names = _number_parameters(statement)
        await self._driver.executemany(query, [[row[name] for name in names] for row in rows])

    async def close(self) -> None:
        await asyncpg_driver.close_connection(self._driver)


class _AdvisoryLivenessLock:
    """Sends heartbeats on the connection that holds the lock, and reacquires the lock after an outage."""

    def __init__(self, driver: Any, reconnect: Callable[[], Awaitable[Any]]) -> None:
        self._reconnect = reconnect
        self._logger = RateLimitedLogger(logger)
        # Started eagerly, so that it closes `driver` even if it is cancelled immediately.
        self._task = asyncio.create_task(self._keep_alive(driver), eager_start=True)

    @property
    def is_lost(self) -> bool:
        return self._task.done()

    async def release(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_alive(self, driver: Any) -> None:
        while driver is not None:
            await _send_heartbeats(driver)
            driver = await self._reacquire_lock()

    async def _reacquire_lock(self) -> Any:
        """Return a new connection that holds the lock, or None after an error that is not an outage."""
        for failure_count in count(1):
            self._logger.log(
                "disconnected",
                logging.WARNING,
                "Lost the connection to PostgreSQL. Other processes may acquire this process's sessions until it "
                "reconnects.",
            )
            try:
                return await self._reconnect()
            except Exception as error:  # noqa: BLE001 - a background task has no caller to receive the error
                if not asyncpg_driver.is_outage_error(error):
                    logger.error(
                        "Reconnecting to PostgreSQL failed with %s. The next turn or task will connect again.",
                        type(error).__name__,
                    )
                    break
            await asyncio.sleep(_RECONNECT_BACKOFF.compute_delay(failure_count))
        return None


class PostgresBackend:
    """The Backend for a PostgreSQL server.

    Args:
        address: The part of the URL between `://` and the query string.
        query: The query parameters of the URL.
    """

    dialect = "postgresql"
    durable = True
    max_connections = 5
    begin_write_statement = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SET_IDLE_TIMEOUT}"
    begin_snapshot_statement = f"BEGIN ISOLATION LEVEL REPEATABLE READ; {_SET_IDLE_TIMEOUT}"
    row_lock_clause = "FOR SHARE"

    def __init__(self, address: str, query: dict[str, str]) -> None:
        self._settings = translate_parameters(address, query)
        self._is_behind_pooler = False

    async def open_connection(self) -> _PostgresConnection:
        """Open a connection, without a prepared statement cache if a pooler is detected."""
        if not self._is_behind_pooler:
            driver = await self._open_driver()
            if await _is_direct_connection(driver):
                return _PostgresConnection(driver)
            self._is_behind_pooler = True
            await asyncpg_driver.close_connection(driver)
        # A pooler may run each transaction on a different server connection, which lacks the prepared statements.
        return _PostgresConnection(await self._open_driver(statement_cache_size=0))

    def prepare_storage(self) -> AbstractAsyncContextManager[None]:
        """Return an empty context manager, because the database must already exist."""
        return nullcontext()

    async def apply_settings(self, sql: SqlExecutor) -> None:
        """Do nothing, because the administrator manages the server's settings."""

    async def purge_deleted_rows(self, sql: SqlExecutor) -> None:
        """Do nothing, because the server's vacuum, WAL archive and backups determine how long deleted rows remain."""

    async def acquire_lock(self, sql: SqlExecutor, key: str) -> None:
        """Acquire a transaction-level advisory lock on the first 60 bits of `key`."""
        # Negative, so that it cannot collide with a process id.
        await sql.fetch_value("SELECT pg_advisory_xact_lock(:lock_id)", lock_id=-1 - int(key[:15], 16))

    async def acquire_liveness_lock(self, process_id: int) -> _AdvisoryLivenessLock:
        """Acquire the advisory lock `process_id` on a dedicated connection."""
        connect = partial(self._open_liveness_connection, process_id)
        return _AdvisoryLivenessLock(await connect(), connect)

    async def is_process_alive(self, sql: SqlExecutor, process_id: int) -> bool:
        """Return whether the advisory lock `process_id` is held, or the server started within the grace period."""
        query = f"""SELECT NOT pg_try_advisory_xact_lock_shared(:process_id)
            OR clock_timestamp() < pg_postmaster_start_time() + interval '{RESTART_GRACE_SECONDS} seconds'"""
        return bool(await sql.fetch_value(query, process_id=process_id))

    def is_connection_error(self, error: Exception) -> bool:
        """Return whether `error` means that the server is unreachable or has closed the connection."""
        return asyncpg_driver.is_connection_error(error)

    def is_outage_error(self, error: Exception) -> bool:
        """Return whether `error` is a connection error or another temporary server condition."""
        return asyncpg_driver.is_outage_error(error)

    async def _open_driver(self, **options: Any) -> Any:
        dsn, arguments, socket_options = self._settings
        return await asyncpg_driver.open_connection(
            dsn, socket_options, command_timeout=STATEMENT_TIMEOUT_SECONDS, **arguments, **options
        )

    async def _open_liveness_connection(self, process_id: int) -> Any:
        driver = await self._open_driver()
        try:
            # A transaction-level lock, so that a pooler cannot reassign the server connection. The transaction holds
            # no snapshot, so it does not delay vacuum.
            await driver.execute(f"{self.begin_write_statement}; SELECT pg_advisory_xact_lock({process_id})")
        except BaseException:
            driver.terminate()
            raise
        return driver


async def _is_direct_connection(driver: Any) -> bool:
    """Return whether the handshake reported the real backend pid. A pooler reports a generated one."""
    try:
        command_tag = await driver.execute(f"SELECT 1 WHERE pg_backend_pid() = {driver.get_server_pid()}")
    except BaseException:
        driver.terminate()
        raise
    return asyncpg_driver.parse_row_count(command_tag) == 1


async def _send_heartbeats(driver: Any) -> None:
    """Reset the server's idle timeout periodically until `driver` fails, then close it."""
    terminated = asyncio.get_running_loop().create_future()
    driver.add_termination_listener(lambda _: terminated.cancel())
    try:
        with suppress(Exception):  # Any error aborts the transaction, which frees the lock.
            while not terminated.done():
                await asyncio.wait([terminated], timeout=HEARTBEAT_INTERVAL_SECONDS)
                await driver.execute("SELECT 1")
    finally:
        await asyncpg_driver.close_connection(driver)
