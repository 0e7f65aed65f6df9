import pytest

from tests.cli.helpers import start_demo
from tests.support.sidecar import SidecarProcess


@pytest.fixture(scope="package")
def demo(tmp_path_factory):
    with start_demo(tmp_path_factory.mktemp("demo")) as process:
        yield process


@pytest.fixture(scope="package")
def sidecar(tmp_path_factory):
    """A shared sidecar. Each test queries only the turns that it sent."""
    with SidecarProcess(tmp_path_factory.mktemp("sidecar")) as process:
        yield process
