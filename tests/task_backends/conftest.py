import asyncio
from uuid import uuid4

import pytest

from adktrace import TemporalTaskBackend
from tests.services.conftest import create_service, postgres, url
from tests.support.temporal import TemporalServer
from tests.task_backends.application import Application

__all__ = ["create_service", "postgres", "url"]


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    with TemporalServer(tmp_path_factory.mktemp("temporal")) as server:
        yield server


class Deployment:
    """Creates runners that share only their storage and Temporal. Without `address`, tasks run in process."""

    def __init__(self, directory, url, create_service, address):
        self.application, self.url, self.address = Application(directory), url, address
        self.task_queue = uuid4().hex
        self._create_service = create_service
        self._workers, self._runners = [], []

    def create_runner(self, **options):
        backend = self.address and TemporalTaskBackend(self.address, task_queue=self.task_queue, heartbeat_timeout=2)
        self._runners.append(self.application.create_runner(self._create_service(self.url), backend, **options))
        return self._runners[-1]

    def start_worker(self, shutdown_timeout=0, **options):
        runner = self.create_runner(**options)
        if self.address:
            self._workers.append(asyncio.create_task(runner.run_worker(shutdown_timeout)))
        return runner

    async def stop_workers(self):
        while self._workers:
            worker = self._workers.pop()
            worker.cancel()
            with pytest.raises(asyncio.CancelledError):
                await worker

    async def close(self):
        await self.stop_workers()
        for runner in self._runners:
            await runner.close(timeout=0)


@pytest.fixture
async def create_deployment(tmp_path, create_service):
    deployments = []

    def create_and_track(address, url=tmp_path / "sessions.db"):
        deployments.append(Deployment(tmp_path, url, create_service, address))
        return deployments[-1]

    yield create_and_track
    for deployment in deployments:
        await deployment.close()
