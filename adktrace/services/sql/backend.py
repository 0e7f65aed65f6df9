"""The protocols that each database implements, and the executor that runs statements through them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol

type Params = Mapping[str, Any]
type Operation[T] = Callable[[SqlExecutor], Awaitable[T]]


class Connection(Protocol):
    """A connection in autocommit mode. Statements reference parameters as `:name`, and a list as `IN :keys`."""

    async def fetch_rows(self, statement: str, params: Params) -> Sequence[Any]:
        """Execute `statement` and return its rows, which are indexable by position and column name."""

    async def execute_statement(self, statement: str, params: Params) -> int:
        """Execute `statement` and return the number of affected rows."""

    async def execute_batch(self, statement: str, rows: Sequence[Params]) -> None:
        """Execute `statement` once with each item of `rows`."""

    async def close(self) -> None:
        """Roll back any open transaction and disconnect. This never raises."""


class LivenessLock(Protocol):
    """A lock that shows other processes that this one is alive. It is freed when the process dies."""

    @property
    def is_lost(self) -> bool:
        """Whether the lock was lost and will not be reacquired automatically."""

    async def release(self) -> None:
        """Release the lock and its resources."""


class Backend(Protocol):
    """The behaviour and SQL fragments that differ between databases."""

    dialect: str
    durable: bool
    max_connections: int
    begin_write_statement: str
    begin_snapshot_statement: str
    row_lock_clause: str
    """The suffix of a SELECT that prevents deletion of its rows until the transaction ends."""

    async def open_connection(self) -> Connection:
        """Open a new connection."""

    def prepare_storage(self) -> AbstractAsyncContextManager[None]:
        """Return a context manager that encloses the first connection and the migrations."""

    async def apply_settings(self, sql: SqlExecutor) -> None:
        """Apply persistent database settings. This is called only after the schema version has been accepted."""

    async def purge_deleted_rows(self, sql: SqlExecutor) -> None:
        """Remove the remains of deleted rows from the database's files, if possible. No transaction may be open."""

    async def acquire_lock(self, sql: SqlExecutor, key: str) -> None:
        """Block other write transactions that lock the hex string `key` until the current transaction ends."""

    async def acquire_liveness_lock(self, process_id: int) -> LivenessLock:
        """Acquire the lock that marks `process_id` as alive."""

    async def is_process_alive(self, sql: SqlExecutor, process_id: int) -> bool:
        """Return whether the liveness lock of `process_id` is held."""

    def is_connection_error(self, error: Exception) -> bool:
        """Return whether `error` means that the server is unreachable or has closed the connection."""

    def is_outage_error(self, error: Exception) -> bool:
        """Return whether `error` is temporary: a connection error, a lock timeout or an exhausted resource."""


class SqlExecutor:
    """Runs the statements of one operation on one connection.

    Attributes:
        backend: The backend of the connection.
        process_id: The random number that identifies this process in the rows that it owns.
        epoch: A number that increases with each new connection, which may reach a replaced or restored database.
        is_retryable: Whether the operation may restart after a connection error, when it is unknown whether its last
            write was committed. An operation clears it before a write that is not idempotent.
    """

    def __init__(self, connection: Connection, backend: Backend, process_id: int, epoch: int) -> None:
        self._connection = connection
        self.backend = backend
        self.process_id = process_id
        self.epoch = epoch
        self.is_retryable = True

    async def fetch_rows(self, statement: str, /, **params: Any) -> Sequence[Any]:
        """Execute `statement` with `params` and return its rows."""
        return await self._connection.fetch_rows(statement, params)

    async def fetch_value(self, statement: str, /, **params: Any) -> Any:
        """Execute `statement` with `params` and return the first column of the first row, or None."""
        rows = await self._connection.fetch_rows(statement, params)
        return rows[0][0] if rows else None

    async def execute_statement(self, statement: str, /, **params: Any) -> int:
        """Execute `statement` with `params` and return the number of affected rows."""
        return await self._connection.execute_statement(statement, params)

    async def execute_batch(self, statement: str, rows: Sequence[Params]) -> None:
        """Execute `statement` once with each item of `rows`."""
        if rows:
            await self._connection.execute_batch(statement, rows)

    async def acquire_lock(self, key: str) -> None:
        """Lock the hex string `key` until the current write transaction ends."""
        await self.backend.acquire_lock(self, key)

    async def find_dead_processes(self, process_ids: Collection[int]) -> set[int]:
        """Return the items of `process_ids` whose liveness lock is not held."""
        other_ids = {*process_ids} - {self.process_id}
        return {process_id for process_id in other_ids if not await self.backend.is_process_alive(self, process_id)}

    @asynccontextmanager
    async def begin_transaction(self, *, read_only: bool = False) -> AsyncIterator[None]:
        """Commit when the block exits normally. After an exception, the pool rolls back by closing the connection."""
        backend = self.backend
        await self.execute_statement(backend.begin_snapshot_statement if read_only else backend.begin_write_statement)
        yield
        await self.execute_statement("COMMIT")
