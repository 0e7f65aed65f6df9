import pytest

from adktrace.sidecar.storage.sqlite.store import SqliteStore


@pytest.fixture
def store(tmp_path):
    with SqliteStore(tmp_path) as store:
        yield store
