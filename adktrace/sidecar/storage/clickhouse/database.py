"""Runs statements on a pool of ClickHouse clients, and reports every failure as UnavailableError."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from string.templatelib import Template
from typing import Any

lazy import clickhouse_connect
lazy from clickhouse_connect.driver.client import Client
lazy from clickhouse_connect.driver.exceptions import DataError, Error, StreamFailureError
lazy from urllib3.exceptions import HTTPError

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.storage.clickhouse.location import ClickHouseLocation
from adktrace.sidecar.storage.clickhouse.sql import bind_parameters
from adktrace.sidecar.storage.options import StoreOptions

TIMEOUT_SECONDS = 60.0

_CONNECT_TIMEOUT_SECONDS = 5
_RETRY_AFTER_SECONDS = 2
_BINARY_COLUMNS = dict.fromkeys(("parent_id", "source", "payload"), "bytes")
_SETTINGS = {
    # An insert returns once its rows are stored and visible.
    "async_insert": 0,
    "insert_deduplicate": 0,
    # The partition is a function of the sorting key, so all versions of a row are in one partition.
    "do_not_merge_across_partitions_select_final": 1,
    "mutations_sync": 2,
    # A ClickHouse replica that lacks an acknowledged insert must not answer a query.
    "select_sequential_consistency": 1,
    # The query log would retain user ids and search text after an erasure.
    "log_queries": 0,
}
# A majority of replicas stores each insert. Sequential consistency requires that they do so one at a time.
_REPLICATED_SETTINGS = {"insert_quorum": "auto", "insert_quorum_parallel": 0}


class Database:
    """The database at `location`. All methods are thread-safe.

    Attributes:
        is_replicated: Whether the tables are replicated. `select_database` sets it.
    """

    def __init__(self, location: ClickHouseLocation, options: StoreOptions, timeout_seconds: float) -> None:
        self.location, self.options, self.is_replicated = location, options, False
        self._timeout_seconds = timeout_seconds
        self._database_name: str | None = None
        self._idle_clients: list[Client] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def select_database(self, is_replicated: bool) -> None:
        """Use the database of `location`, which must exist, in all later statements. Call it before sharing `self`."""
        self._database_name, self.is_replicated = self.location.database, is_replicated
        for client in self._idle_clients:
            self._configure_client(client)

    def copy_with_timeout(self, timeout_seconds: float) -> Database:
        """Return a separate pool for the selected database, whose statements may take `timeout_seconds`."""
        copy = Database(self.location, self.options, timeout_seconds)
        copy.select_database(self.is_replicated)
        return copy

    def get_expiry_time(self) -> int:
        """Return the Unix time at or before which a row must have arrived to be expired. The TTL deletes it later."""
        return int(max(0, self.options.clock() - self.options.retention_seconds))

    def fetch_rows(self, query: Template) -> Sequence[Sequence[Any]]:
        """Return the rows of `query`."""
        with self._borrow_client() as client:
            return client.query(
                *bind_parameters(query), query_formats={"Tuple": "tuple"}, column_formats=dict(_BINARY_COLUMNS)
            ).result_rows

    def fetch_column(self, query: Template) -> list[Any]:
        """Return the first value of each row of `query`."""
        return [row[0] for row in self.fetch_rows(query)]

    def execute_statement(self, statement: Template) -> None:
        """Run `statement`, which returns no rows."""
        with self._borrow_client() as client:
            # `command` would send the parameters in the URL, which proxies limit in length and log.
            client.raw_query(*bind_parameters(statement))

    def insert_rows(self, table: str, column_types: Mapping[str, str], rows: Sequence[Sequence[Any]]) -> None:
        """Store `rows`, whose values are in the order of `column_types`."""
        if rows:
            with self._borrow_client() as client:
                columns, type_names = list(zip(*rows, strict=True)), list(column_types.values())
                client.insert(table, columns, list(column_types), column_type_names=type_names, column_oriented=True)

    def close(self) -> None:
        """Close the idle clients, and each other one when its statement ends."""
        with self._lock:
            self._is_closed, clients, self._idle_clients = True, self._idle_clients, []
        for client in clients:
            client.close()

    @contextmanager
    def _borrow_client(self) -> Iterator[Client]:
        with self._lock:
            if self._is_closed:
                raise UnavailableError("The store has stopped.")
            client = self._idle_clients.pop() if self._idle_clients else None
        try:
            client = client or self._create_client()
            yield client
        except DataError:
            raise  # The client cannot encode a value, which a retry does not change.
        except (Error, StreamFailureError, HTTPError, OSError) as error:
            raise UnavailableError(self._describe_error(error), _RETRY_AFTER_SECONDS) from None
        finally:
            if client is not None:
                with self._lock:
                    self._idle_clients.append(client)
                if self._is_closed:
                    self.close()

    def _create_client(self) -> Client:
        options = dict(self.location.client_options)
        if self.location.directory is None:
            options |= {
                "connect_timeout": _CONNECT_TIMEOUT_SECONDS,
                "send_receive_timeout": self._timeout_seconds,
                "query_retries": 0,
                # A session would bind the client to one ClickHouse replica.
                "autogenerate_session_id": False,
                "form_encode_query_params": True,
                "dedicated_pool": True,
            }
        client = clickhouse_connect.get_client(settings=dict(_SETTINGS), **options)
        self._configure_client(client)
        return client

    def _configure_client(self, client: Client) -> None:
        client.database = self._database_name
        for name, value in _REPLICATED_SETTINGS.items() if self.is_replicated else ():
            client.set_client_setting(name, value)

    def _describe_error(self, error: Exception) -> str:
        message = " ".join(str(error).split())
        if password := self.location.client_options.get("password"):
            message = message.replace(password, "***")
        return f"ClickHouse at {self.location} failed: {message:.400}"
