"""Two replicas on one database behave as one server."""

from contextlib import ExitStack

import httpx
import pytest

from tests.server.helpers import find_turn, list_open_steps, report_open_tools
from tests.support.clickhouse import get_location, read_database_bytes
from tests.support.clickhouse_front import PASSWORD, ClickHouseFront
from tests.support.programs import wait_until
from tests.support.sidecar import ServerProcess
from tests.support.spans import TurnSpans, build_request

TOKEN = "s3cret"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module")
def front(directory):
    with ClickHouseFront(directory) as front:
        yield front


@pytest.fixture(scope="module")
def replicas(directory, front):
    with ExitStack() as stack:
        environment = {"ADKTRACE_CLICKHOUSE": front.url}
        yield [stack.enter_context(ServerProcess(directory / name, token=TOKEN, env=environment)) for name in "ab"]


def test_each_replica_lists_the_steps_reported_to_the_other(replicas, rng):
    turns = [TurnSpans(rng), TurnSpans(rng)]
    for replica, turn in zip(replicas, turns, strict=True):
        report_open_tools(replica, turn, process_id=turn.turn_id)
    wait_until(lambda: all(list_open_steps(replica, turn) for replica in replicas for turn in turns))
    assert list_open_steps(replicas[0].restart(), turns[1])

    report_open_tools(replicas[1], process_id=turns[0].turn_id)
    wait_until(lambda: not any(list_open_steps(replica, turns[0]) for replica in replicas))
    for index, span in enumerate(turns[0].add_typical_steps().spans):
        replicas[index % 2].send(build_request([span]))
    assert all(find_turn(replica, turns[0].turn_id, outcome="ok", model_calls=3) for replica in replicas)


def test_sign_in_and_sign_out_apply_to_every_replica(replicas):
    def send_request(replica, method, path, cookie="", **options):
        headers = {"host": "traces.example", "cookie": cookie} if cookie else {"host": "traces.example"}
        return httpx.request(method, replica.url + path, headers=headers, trust_env=False, timeout=60, **options)

    first, second = replicas
    cookie = send_request(first, "POST", "/login", data={"token": TOKEN}).headers["set-cookie"].partition(";")[0]
    assert send_request(second, "GET", "/live", cookie).status_code == 200
    send_request(second, "POST", "/logout", cookie)
    assert send_request(second, "GET", "/live", cookie).status_code == 401
    wait_until(lambda: send_request(first, "GET", "/live", cookie).status_code == 401)
    assert send_request(first.restart(), "GET", "/live", cookie).status_code == 401


def test_erasure_removes_live_steps_from_every_replica_and_from_storage(replicas, directory, rng):
    erased, retained = TurnSpans(rng, user='grace "g" hopper'), TurnSpans(rng)
    for turn in (erased, retained):
        report_open_tools(replicas[0], turn, process_id=turn.turn_id)
    wait_until(lambda: all(list_open_steps(replica, turn) for replica in replicas for turn in (erased, retained)))
    assert b"hopper" in read_database_bytes(get_location(directory))
    assert replicas[1].http.delete(f"/api/users/{erased.user}").raise_for_status().json()["turns"] == 1
    report_open_tools(replicas[0], erased, retained, process_id=retained.turn_id)
    wait_until(lambda: not any(list_open_steps(replica, erased) for replica in replicas))
    assert all(list_open_steps(replica, retained) for replica in replicas)
    assert b"hopper" not in read_database_bytes(get_location(directory))


def test_replica_recovers_from_an_outage_of_clickhouse(replicas, front, rng):
    replica, turn = replicas[0], TurnSpans(rng)
    request = build_request(TurnSpans(rng).add_typical_steps().spans)
    front.inject_fault = lambda statement: "error"
    with pytest.raises(httpx.HTTPStatusError, match="503"):
        replica.send(request)
    report_open_tools(replica, turn, process_id=turn.turn_id)
    assert [replica.http.get(path).status_code for path in ("/healthz", "/", "/api/turns")] == [503] * 3
    assert replica.read_metric("adktrace_server_retried_requests_total") == 1
    front.inject_fault = lambda statement: None
    wait_until(lambda: list_open_steps(replicas[1], turn) and replica.http.get("/healthz").is_success)
    replica.send(request)
    assert PASSWORD not in replica.log
