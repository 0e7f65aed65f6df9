"""A runner's reports of pending approvals on their way to a server."""

import asyncio

import pytest

from adktrace import InMemorySessionService, TracingMonitor
from tests.durable_turns.helpers import IDS, approve_and_resume
from tests.durable_turns.test_observation import create_shop_runner, frequent_polls  # noqa: F401 - It is a fixture.
from tests.server.helpers import create_sidecar
from tests.support.programs import wait_until


@pytest.fixture(scope="module")
def sidecar(server, tmp_path_factory):
    with create_sidecar(tmp_path_factory.mktemp("sidecar"), server) as process:
        yield process


@pytest.mark.usefixtures("frequent_polls")
@pytest.mark.parametrize("service", ["forwarded", "direct"])
async def test_server_lists_a_reported_request_until_it_is_answered(server, sidecar, service):
    def list_request_ids():
        return [item["request_id"] for item in server.get("/api/approvals", service=service)["approvals"]]

    sessions = InMemorySessionService()
    monitor = TracingMonitor((sidecar if service == "forwarded" else server).endpoint, service_name=service)
    # The runner of the turn has no monitor, so only the other runner's reports describe the request.
    async with create_shop_runner([], sessions) as runner, create_shop_runner([monitor], sessions):
        [request] = (await runner.run("hi", **IDS)).pending_approvals
        await asyncio.to_thread(wait_until, lambda: list_request_ids() == [request.id])
        assert "refund" in server.http.get("/permissions", params={"service": service}).raise_for_status().text
        await approve_and_resume(runner)
        await asyncio.to_thread(wait_until, lambda: list_request_ids() == [])
