import random

import pytest

from tests.debugger.conftest import browser, page  # noqa: F401 - Importing a fixture registers it.
from tests.support.sidecar import ServerProcess


@pytest.fixture
def rng(request):
    return random.Random(request.node.nodeid)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("server")) as process:
        yield process
