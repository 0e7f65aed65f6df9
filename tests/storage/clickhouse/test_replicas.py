"""Replicas that interleave, or fail, at any statement leave the same results as the SQLite backend, without a merge."""

import random
import time
from itertools import count
from string.templatelib import Template

import pytest

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.storage.queries import OverviewQuery, TurnQuery
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.storage.conformance.test_scores import create_score_span
from tests.storage.helpers import read_stored_spans, write_spans
from tests.support.clickhouse import read_database_bytes
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans, build_request

START_NS = time.time_ns() - 3600 * 10**9
MINUTE_MS = 60_000
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.provider.name": "openai"}
USAGE = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}


def build_requests(seed):
    """Return two requests that each change the start, the calls, the score and the findings of the other's turns."""
    rng = random.Random(seed)
    first, second = (TurnSpans(rng, session=f"s{seed}", start_ns=START_NS + seed + n * 600 * 10**9) for n in range(2))
    cached_call = first.add_model_call(2000, attributes={"gen_ai.usage.cache_read.input_tokens": 1900})
    late_call = second.add_model_call(2100, start=2 * MINUTE_MS, end=3 * MINUTE_MS)
    tool = second.add_tool_call(start=4 * MINUTE_MS, end=5 * MINUTE_MS)
    timing = {"start": 4 * MINUTE_MS + 1, "end": 4 * MINUTE_MS + 9}
    outer = second.add_plain_span("chat", CHAT, parent=tool.span_id, **timing)
    inner = second.add_plain_span("chat", CHAT | USAGE, parent=outer.span_id, **timing)
    return [
        build_request([cached_call, first.add_root(), late_call, create_score_span(rng, second, 1)])
        + build_request([inner], scope="gateway"),
        build_request([late_call, tool, second.add_root(end=6 * MINUTE_MS)]) + build_request([outer], scope="client"),
    ]


def intercept_statements(monkeypatch, store, index, action):
    """Call `action` before the statement number `index` of `store`. Return a list that is non-empty afterwards."""
    numbers, calls = count(), []
    for name in ("fetch_rows", "insert_rows"):

        def run_statement(*arguments, method=getattr(store.database, name)):  # noqa: B008 - It binds the loop's value.
            if next(numbers) == index:
                calls.append(index)
                action()
            return method(*arguments)

        monkeypatch.setattr(store.database, name, run_statement)
    return calls


def assert_equal_to_sqlite(store, directory, requests):
    with SqliteStore(directory / "sqlite") as reference:
        for request in requests:
            reference.write_request(request).result()
        turns, overview = reference.list_turns(TurnQuery(limit=1000)), reference.get_overview(OverviewQuery())
    assert [finding.kind for finding in turns.turns[0].findings] == ["cache_miss"]
    totals = t"SELECT count(), sum(input_tokens), uniqExact(turn_id) FROM steps WHERE step = 'model'"
    for _ in range(2):
        assert (store.list_turns(TurnQuery(limit=1000)), store.get_overview(OverviewQuery())) == (turns, overview)
        usage = overview.usage
        assert store.database.fetch_rows(totals) == [(usage.model_calls, usage.input_tokens, overview.turns)]
        for table in ("spans", "turns"):
            store.database.execute_statement(Template(f"SYSTEM START MERGES {table}"))
            store.database.execute_statement(Template(f"OPTIMIZE TABLE {table} FINAL"))


@pytest.fixture
def replicas(open_replica):
    replicas = open_replica(), open_replica()
    for table in (t"spans", t"turns"):
        replicas[0].database.execute_statement(t"SYSTEM STOP MERGES {table}")
    return replicas


@pytest.mark.parametrize("step", [1, -1])
def test_another_replica_can_write_before_any_statement(replicas, monkeypatch, tmp_path, step):
    all_requests = []
    for index in count():
        own_request, other_request = requests = build_requests(index)[::step]
        with monkeypatch.context() as patches:
            calls = intercept_statements(
                patches, replicas[0], index, lambda request=other_request: replicas[1].write_request(request).result()
            )
            replicas[0].write_request(own_request).result()
        all_requests += requests
        if not calls:
            replicas[1].write_request(other_request).result()
            break
    assert index >= 6
    assert_equal_to_sqlite(replicas[1], tmp_path, all_requests)


def test_retry_on_another_replica_completes_a_write_that_failed_at_any_statement(replicas, monkeypatch, tmp_path):
    def raise_error():
        raise RuntimeError("killed")

    all_requests = []
    for index in count(1):
        all_requests += build_requests(index)
        replicas[1].write_request(all_requests[-2]).result()
        with monkeypatch.context() as patches:
            intercept_statements(patches, replicas[0], index, raise_error)
            if not replicas[0].write_request(all_requests[-1]).exception():
                break
        replicas[1].write_request(all_requests[-1]).result()
    assert index >= 6
    assert_equal_to_sqlite(replicas[1], tmp_path, all_requests)


def test_copies_of_a_span_with_different_start_times_count_once(replicas, monkeypatch, rng):
    turn = TurnSpans(rng)
    span = turn.add_model_call()
    copy = type(span).FromString(span.SerializeToString())
    copy.start_time_unix_nano -= 120 * 10**9
    intercept_statements(monkeypatch, replicas[0], 2, lambda: write_spans(replicas[1], [copy]))
    write_spans(replicas[0], [span])
    assert [turn.model_calls for turn in replicas[1].list_turns(TurnQuery()).turns] == [1]
    assert replicas[1].database.fetch_column(t"SELECT count() FROM steps") == [1]


def test_write_that_overlaps_an_erasure_leaves_no_row(open_replica, monkeypatch, rng):
    writer, eraser = open_replica(), open_replica()
    turn = TurnSpans(rng, "erased-user-4471").add_typical_steps()
    write_spans(writer, turn.spans[:4])
    intercept_statements(monkeypatch, writer, 2, lambda: eraser.erase_user(turn.user))
    write_spans(writer, turn.spans[4:])
    assert (read_stored_spans(eraser), eraser.find_turns(turn.turn_id)) == ([], [])
    wait_until(lambda: turn.user.encode() not in read_database_bytes(eraser.database.location))


def test_closed_store_raises_unavailable_error_for_queries(store):
    store.close()
    with pytest.raises(UnavailableError, match="has stopped"):
        store.find_turns("a")
