"""Everything that depends on undocumented behaviour of asyncpg.

tests/services/test_asyncpg_driver.py checks each assumption against the installed version.
"""

from collections.abc import Iterable
from contextlib import suppress
from errno import EINVAL
from socket import AF_INET, AF_INET6
from typing import Any

from adktrace.services.sql.libpq import SocketOption

try:
    import asyncpg  # type: ignore[import-untyped]
except ModuleNotFoundError as error:
    raise ImportError(
        'PostgreSQL requires the database extra. Install it with: pip install "adktrace[database]"'
    ) from error

_CLOSE_TIMEOUT_SECONDS = 2
_CONNECTION_ERRORS = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.IdleInTransactionSessionTimeoutError,
)
_TEMPORARY_SERVER_ERRORS = (
    asyncpg.InsufficientResourcesError,
    asyncpg.LockNotAvailableError,
    asyncpg.QueryCanceledError,
    asyncpg.ReadOnlySQLTransactionError,  # A standby that has not been promoted yet.
    asyncpg.TransactionRollbackError,
)


class _ForkSafeConnection(asyncpg.Connection):  # type: ignore[misc]
    def __del__(self) -> None:
        """Skip asyncpg's finalizer. In a forked child, it would end the session on the socket that the parent uses."""


async def open_connection(dsn: str, socket_options: Iterable[SocketOption] = (), **options: Any) -> Any:
    """Connect to `dsn` with asyncpg's `options`. The caller must close the connection: its finalizer does not."""
    connection = await asyncpg.connect(dsn, connection_class=_ForkSafeConnection, **options)
    try:
        if (connected_socket := get_socket(connection)).family in (AF_INET, AF_INET6):
            for option in socket_options:
                connected_socket.setsockopt(*option)
    except OSError as error:
        connection.terminate()
        if error.errno == EINVAL:
            raise ValueError("A keepalives parameter or tcp_user_timeout in url is out of range.") from error
        raise
    return connection


def get_socket(connection: Any) -> Any:
    """Return the socket of `connection`."""
    return connection._transport.get_extra_info("socket")  # noqa: SLF001 - asyncpg has no option or accessor for it


async def close_connection(connection: Any) -> None:
    """Close `connection`, gracefully if the server responds. This never raises."""
    with suppress(Exception):
        await connection.close(timeout=_CLOSE_TIMEOUT_SECONDS)
    connection.terminate()


def is_connection_error(error: Exception) -> bool:
    """Return whether `error` means that the server is unreachable or has closed the connection."""
    # These two classes also report programming errors, and only the message distinguishes the cases.
    if isinstance(error, asyncpg.InterfaceError):
        return "connection is closed" in str(error)
    if isinstance(error, asyncpg.InternalClientError):
        # The server has sent a FATAL message on an idle connection, but has not closed the socket yet.
        return "cannot switch to state" in str(error)
    return isinstance(error, _CONNECTION_ERRORS) and not isinstance(error, asyncpg.QueryCanceledError)


def is_outage_error(error: Exception) -> bool:
    """Return whether `error` is a connection error or another temporary server condition."""
    return is_connection_error(error) or isinstance(error, _TEMPORARY_SERVER_ERRORS)


def parse_row_count(command_tag: str) -> int:
    """Return the row count in a `command_tag` such as "INSERT 0 1", or 0 if it has none."""
    row_count = command_tag.rpartition(" ")[2]
    return int(row_count) if row_count.isdigit() else 0
