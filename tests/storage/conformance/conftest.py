"""To test another backend, add a class like SqliteBackend to BACKENDS."""

from contextlib import closing

import pytest

from adktrace.sidecar.parser import RequestParser
from adktrace.sidecar.storage.clickhouse.store import ClickHouseStore
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.block_writer import save_missing_block
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from adktrace.sidecar.storage.sqlite.third_party_traces import process_idle_timeouts
from tests.storage.helpers import read_recoverable_bytes
from tests.support.clickhouse import get_location, read_database_bytes


class SqliteBackend:
    def open_store(self, directory, keep_content=False, **options):
        """Return a context manager for the store that `directory` identifies. Reopening it must show the same data."""
        return closing(SqliteStore(directory, StoreOptions(**options), RequestParser(keep_content)))

    def scale_count(self, count):
        """Return how many of `count` random examples to run."""
        return count

    def apply_idle_timeouts(self, store):
        """Return once `store` has applied the idle timeouts that are due by its clock."""
        while store.submit_write(process_idle_timeouts).result():
            pass

    def update_indexes(self, store):
        """Return once `store` has built the indexes that it builds in the background."""
        while store.submit_write(lambda transaction: save_missing_block(transaction.db)).result():
            pass

    def read_stored_bytes(self, directory):
        """Return everything that can be recovered from the storage of `directory`, including deleted data."""
        return read_recoverable_bytes(directory)


class ClickHouseBackend:
    def open_store(self, directory, keep_content=False, **options):
        return ClickHouseStore(get_location(directory), StoreOptions(**options), RequestParser(keep_content))

    def scale_count(self, count):
        """Each write has a fixed cost of about 0.1 seconds."""
        return count // 10

    def apply_idle_timeouts(self, store):
        """Queries apply them."""

    def update_indexes(self, store):
        """Writes update them."""

    def read_stored_bytes(self, directory):
        return read_database_bytes(get_location(directory))


BACKENDS = {"sqlite": SqliteBackend(), "clickhouse": ClickHouseBackend()}


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture
def store(backend, tmp_path):
    with backend.open_store(tmp_path) as store:
        yield store
