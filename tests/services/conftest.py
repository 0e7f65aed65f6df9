import subprocess
import sys
from pathlib import Path

import pytest
from obstore.store import LocalStore

from adktrace.services.sessions.in_memory import InMemorySessionService
from adktrace.services.sessions.sql_service import DatabaseSessionService
from tests.services.gcs import run_gcs
from tests.services.helpers import ArtifactLocation
from tests.support.postgres import run_postgres
from tests.support.s3 import run_s3


@pytest.fixture(scope="package")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with run_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def gcs():
    with run_gcs() as server:
        yield server


@pytest.fixture(params=["memory", "directory", "s3", "gcs"])
def store_location(request, tmp_path):
    if request.param in ("s3", "gcs"):
        server = request.getfixturevalue(request.param)
        url = server.generate_url()
        return ArtifactLocation(url, server.options, server.open_store(url))
    return ArtifactLocation(tmp_path, {}, LocalStore(tmp_path)) if request.param == "directory" else None


def _create_database_url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").create_schema()
    return f"sqlite:///{tmp_path}/test.db" if request.param == "sqlite" else None


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    return _create_database_url(request, tmp_path)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def url_or_none(request, tmp_path):
    return _create_database_url(request, tmp_path)


@pytest.fixture
async def create_service():
    """A factory of database services that are closed at teardown. They are as isolated as separate processes."""
    services = []

    def create_and_track(url, service_class=DatabaseSessionService):
        services.append(service_class(url))
        return services[-1]

    yield create_and_track
    for service in services:
        await service.close()


@pytest.fixture
def sessions(url_or_none, create_service):
    return create_service(url_or_none) if url_or_none else InMemorySessionService()


@pytest.fixture
def peer(url_or_none, create_service, sessions):
    """A second service for the same sessions, or `sessions` itself for the in-memory backend."""
    return create_service(url_or_none) if url_or_none else sessions


@pytest.fixture
def spawn_process():
    """A factory of processes that each run one function of the module `subprocesses`."""
    processes = []

    def start_process(function_name, *arguments):
        command = [sys.executable, "-m", "tests.services.subprocesses", function_name, *map(str, arguments)]
        root = Path(__file__).parents[2]
        processes.append(subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()
