import random

import pytest

from tests.storage.helpers import FakeClock
from tests.support.clickhouse import drop_new_databases


@pytest.fixture(autouse=True)
def drop_clickhouse_databases():
    with drop_new_databases():
        yield


@pytest.fixture
def rng():
    return random.Random(7)


@pytest.fixture
def clock():
    return FakeClock()
