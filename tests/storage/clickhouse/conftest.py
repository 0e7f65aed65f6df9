from contextlib import ExitStack

import pytest

from adktrace.sidecar.storage.clickhouse.store import ClickHouseStore
from adktrace.sidecar.storage.options import StoreOptions
from tests.support.clickhouse import get_location


@pytest.fixture
def open_replica(tmp_path):
    """Return a function that opens one more store on the test's database."""
    with ExitStack() as stores:
        yield lambda **options: stores.enter_context(ClickHouseStore(get_location(tmp_path), StoreOptions(**options)))


@pytest.fixture
def store(open_replica):
    return open_replica()
