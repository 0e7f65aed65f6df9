"""One sidecar process, with a real Jaeger behind it and a real Prometheus scraping it."""

import pytest

from adktrace.tracing.export.exit_hooks import shut_down_export
from tests.support.jaeger import Jaeger
from tests.support.prometheus import Prometheus
from tests.support.sidecar import SidecarProcess


@pytest.fixture(scope="package")
def jaeger(tmp_path_factory):
    with Jaeger(tmp_path_factory.mktemp("jaeger")) as jaeger:
        yield jaeger


@pytest.fixture(scope="package")
def sidecar(tmp_path_factory, jaeger):
    with SidecarProcess(tmp_path_factory.mktemp("sidecar"), "--forward", jaeger.forward_url) as sidecar:
        yield sidecar
        shut_down_export(0)


@pytest.fixture(scope="package")
def prometheus(tmp_path_factory, sidecar):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), sidecar.url) as prometheus:
        yield prometheus
