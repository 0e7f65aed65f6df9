"""The path to a ClickHouse server: URLs, TLS, credentials, errors and timeouts."""

import logging
import threading

import pytest

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.storage.clickhouse.location import ClickHouseLocation
from adktrace.sidecar.storage.clickhouse.store import ClickHouseStore
from adktrace.sidecar.storage.queries import BreakdownQuery, TurnQuery
from tests.cli.test_demo import create_certificate
from tests.storage.helpers import find_turn, write_spans
from tests.support.clickhouse_front import PASSWORD, ClickHouseFront
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans


@pytest.fixture
def front(tmp_path):
    with ClickHouseFront(tmp_path) as front:
        yield front


@pytest.fixture(autouse=True)
def check_logs_for_password(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert not any("word-7731" in record.getMessage() for record in caplog.get_records("call"))


def open_store(url, **options):
    return ClickHouseStore(ClickHouseLocation.from_url(url), **options)


def test_values_reach_sql_only_as_parameters(front, rng):
    text = "zq'); DROP TABLE turns; -- \\ \\N {p0:String} %s \t\n\0 é"
    turn = TurnSpans(rng, text, text, text)
    turn.add_tool_call(text)
    turn.add_root(labels={"tenant": text})
    with open_store(front.url) as store:
        write_spans(store, turn.spans)
        label = f"tenant:{find_turn(store, turn.turn_id).labels['tenant']}"
        filters = {"user": text, "session": text, "agent": text, "tool": text, "label": label, "q": "zq drop"}
        assert [listed.turn_id for listed in store.list_turns(TurnQuery(**filters)).turns] == [turn.turn_id]
        assert [group.key for group in store.get_breakdown(BreakdownQuery(by="user", **filters)).groups] == [text]
        assert store.search_id(text).user_id == text
        assert store.erase_user(text).spans == 2
    assert not any("zq" in statement or turn.turn_id in statement for statement in front.statements)


def test_large_request_stays_within_the_limits_of_http_fields(front, rng):
    turns = [TurnSpans(rng) for _ in range(2500)]
    with open_store(front.url) as store:
        assert write_spans(store, [turn.add_root() for turn in turns]).accepted == len(turns)
        assert len(store.load_turns([turn.turn_id for turn in turns])) == len(turns)
        assert store.erase_user("ada").turns == len(turns)


@pytest.mark.parametrize("fault", ["error", "disconnect", "timeout"])
def test_failed_insert_is_not_acknowledged_and_its_retry_counts_once(front, rng, fault):
    turn, released = TurnSpans(rng).add_typical_steps(), threading.Event()

    def inject_fault(statement):
        if not statement.startswith("INSERT INTO `spans`"):
            return None
        return released.wait(60) if fault == "timeout" else fault

    open_store(front.url).close()
    with open_store(front.url, timeout_seconds=3 if fault == "timeout" else 60) as store:
        front.inject_fault = inject_fault
        with pytest.raises(UnavailableError, match=r"ClickHouse at http://127\.0\.0\.1:\d+/test_\w+ failed"):
            write_spans(store, turn.spans)
    front.inject_fault = lambda statement: None
    released.set()
    with open_store(front.url) as store:
        write_spans(store, turn.spans)
        assert find_turn(store, turn.turn_id).total_usage.tokens == (300, 30)
        assert store.database.fetch_column(t"SELECT count() FROM steps") == [8]


def test_health_check_and_queries_fail_during_an_outage_and_then_recover(front, rng):
    spans = TurnSpans(rng).add_typical_steps().spans
    with open_store(front.url) as store:
        front.inject_fault = lambda statement: "error"
        wait_until(store.get_health_error)
        for operation in (lambda: write_spans(store, spans), lambda: store.list_turns(TurnQuery())):
            with pytest.raises(UnavailableError, match="TOO_MANY_PARTS"):
                operation()
        front.inject_fault = lambda statement: None
        wait_until(lambda: store.get_health_error() is None)
        assert write_spans(store, spans).accepted == 8


def test_wrong_password_and_stopped_server_raise_startup_error(tmp_path):
    with ClickHouseFront(tmp_path) as front, pytest.raises(StartupError, match="Authentication failed") as refused:
        open_store(front.url.replace("7731", "7731x"))
    with pytest.raises(StartupError, match="Connection refused") as stopped:
        open_store(front.url)
    assert "7731" not in f"{refused.value} {stopped.value}".replace(front.url.rpartition("@")[2].partition("/")[0], "")


def test_tls_certificate_is_verified(tmp_path, rng):
    _, certificate, _, key = create_certificate(tmp_path, "IP:127.0.0.1", is_ca_signed=False)
    with ClickHouseFront(tmp_path, (certificate, key)) as front:
        with pytest.raises(StartupError, match="CERTIFICATE_VERIFY_FAILED"):
            open_store(front.url)
        with open_store(f"{front.url}?ca_cert={certificate}") as store:
            assert write_spans(store, TurnSpans(rng).add_typical_steps().spans).accepted == 8


def test_url_has_defaults_and_is_shown_without_credentials():
    location = ClickHouseLocation.from_url(' "https://ada:p%40ss%2Fword-7731@db.test?cluster=main"\r\n')
    options = location.client_options
    assert (options["interface"], options["port"], options["password"]) == ("https", 8443, PASSWORD)
    assert (str(location), location.cluster) == ("https://db.test/adktrace", "main")
    assert "7731" not in repr(location)


@pytest.mark.parametrize(
    "url",
    [
        "ada:secret@db.test",
        "tcp://ada:secret@db.test:9000",
        "https://ada:secret/x@db.test",
        "https://ada:1/secret@db.test",
        "https://ada:1#secret@db.test",
        "https://db.test?password=secret",
        "https://db.test/a`secret",
        "http://ada:secret@db.test?ca_cert=ca.pem",
    ],
)
def test_invalid_url_is_rejected_without_repeating_it(url):
    with pytest.raises(ValueError, match=r"expected|URL|name") as raised:
        ClickHouseLocation.from_url(url)
    assert "secret" not in str(raised.value)
