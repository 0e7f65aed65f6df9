import random

import pytest

from tests.support.sidecar import SidecarProcess


@pytest.fixture
def rng(request):
    """A generator seeded with the test's id, so that tests which share a sidecar use distinct span ids."""
    return random.Random(request.node.nodeid)


@pytest.fixture(scope="package")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("sidecar"), "--allow-host", "Traces.Example.test") as sidecar:
        yield sidecar
