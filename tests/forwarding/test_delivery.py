"""Delivery to a destination, for each class of response."""

from collections import Counter
from itertools import pairwise
from random import Random
from threading import Event
from time import monotonic

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adktrace.sidecar.forwarding.backlog import MAX_REQUEST_BYTES
from adktrace.sidecar.forwarding.delivery import MAX_CONSECUTIVE_REJECTIONS
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.forwarding.harness import (
    build_turn_spans,
    get_backlog_size,
    get_span_ids,
    open_forwarding_store,
    wait_for_results,
)
from tests.forwarding.receiver import BAD_DATA, INTERNAL_ERROR, TOO_LARGE, UNAVAILABLE, ErrorResponse, Receiver
from tests.storage.helpers import FakeClock, corrupt_stored_batch, get_samples, sum_samples, write_spans
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans, build_request

REJECT_CURSOR_UPDATES = "CREATE TRIGGER reject_update BEFORE UPDATE ON cursors BEGIN SELECT raise(ABORT, 'full'); END"


def create_rejecting_handler(bad_spans, error_response):
    bad = set(get_span_ids(bad_spans))
    return lambda spans: error_response if bad.intersection(get_span_ids(spans)) else None


def test_spans_are_forwarded_unchanged(tmp_path, receiver, rng):
    request = build_request(build_turn_spans(rng, 2)) + build_request(build_turn_spans(rng, 1), "bank")
    with open_forwarding_store(tmp_path, receiver.url) as store:
        store.write_request(request).result()
        assert wait_for_results(store) == {"sent": 24}
    assert [received.body for received in receiver.requests] == [request]


def test_small_batches_are_merged_and_large_batches_are_split(tmp_path, receiver, rng):
    small, large = build_turn_spans(rng, 10), TurnSpans(rng)
    for _ in range(12):
        large.add_tool_call(attributes={"page": "x" * 400_000})
    with SqliteStore(tmp_path / "data") as store:
        for span in small:
            write_spans(store, [span])
        write_spans(store, large.spans)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        assert wait_for_results(store) == {"sent": 92}
    assert receiver.spans == small + large.spans
    assert [len(request.spans) for request in receiver.requests] == [82, 2, 2, 2, 2, 2]
    assert max(len(request.body) for request in receiver.requests) <= MAX_REQUEST_BYTES


def test_backlog_is_rate_limited(tmp_path, receiver, rng):
    with open_forwarding_store(tmp_path, receiver.url, forward_rate="400") as store:
        # At any machine speed, the rate limit gives each request a minimum start time.
        started = monotonic()
        write_spans(store, build_turn_spans(rng, 25))
        assert wait_for_results(store) == {"sent": 200}
    assert [len(request.spans) for request in receiver.requests] == [40] * 5
    assert all(request.time - started >= 0.099 * index for index, request in enumerate(receiver.requests))


def test_outage_does_not_block_other_destinations(tmp_path, receiver, rng, caplog):
    receiver.stop()
    spans = build_turn_spans(rng, 100)
    with Receiver("grpc") as other, open_forwarding_store(tmp_path, receiver.url, other.url) as store:
        write_spans(store, spans)
        assert wait_for_results(store, 1) == {"sent": 800}
        wait_until(lambda: "wait on disk" in caplog.text)
        assert get_backlog_size(store) == 800
        receiver.start()
        assert wait_for_results(store) == {"sent": 800}
    assert receiver.spans == other.spans == spans
    assert caplog.text.count("wait on disk") == caplog.text.count("accepts spans again") == 1


def test_restart_resumes_within_batch(tmp_path, receiver, rng):
    spans = build_turn_spans(rng, 100)
    receiver.respond = create_rejecting_handler(spans[-1:], UNAVAILABLE)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, spans)
        wait_until(lambda: get_backlog_size(store) == 300)
    receiver.respond = lambda spans: None
    with open_forwarding_store(tmp_path, receiver.url) as store:
        assert wait_for_results(store) == {"sent": 800}
    assert receiver.spans == spans


def test_shutdown_forwards_recent_spans(tmp_path, receiver, rng):
    spans = build_turn_spans(rng, 3)
    with open_forwarding_store(tmp_path, receiver.url, stop_seconds=120) as store:
        write_spans(store, spans)
    assert receiver.spans == spans
    with SqliteStore(tmp_path / "data", StoreOptions(destinations=store.options.destinations)) as store:
        assert get_backlog_size(store) == 0


def test_retry_after_delay_is_respected(tmp_path, receiver, rng):
    receiver.respond = lambda spans: (
        None if receiver.requests else ErrorResponse("RESOURCE_EXHAUSTED", 429, retry_after=1)
    )
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, build_turn_spans(rng, 1))
        assert wait_for_results(store) == {"sent": 8}
    assert [current.time - previous.time >= 1 for previous, current in pairwise(receiver.requests)] == [True]


@pytest.mark.parametrize(
    "error_response",
    [
        UNAVAILABLE,
        INTERNAL_ERROR,
        ErrorResponse("RESOURCE_EXHAUSTED", 429, "server busy"),
        ErrorResponse("UNAUTHENTICATED", 401),
        ErrorResponse("INVALID_ARGUMENT", 400, "API key not valid"),
        ErrorResponse("PERMISSION_DENIED", 403),
        ErrorResponse("UNIMPLEMENTED", 404),
        ErrorResponse("UNKNOWN", 307),
    ],
    ids=lambda error_response: error_response.code,
)
def test_destination_failure_loses_no_spans(tmp_path, receiver, rng, caplog, error_response):
    receiver.respond, spans = lambda spans: error_response, build_turn_spans(rng, 2)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, spans)
        wait_until(lambda: "wait on disk" in caplog.text)
        assert get_backlog_size(store) == 16
        receiver.respond = lambda spans: None
        assert wait_for_results(store) == {"sent": 16}
    assert receiver.spans == spans
    assert {request.headers.get(":path", "/v1/traces") for request in receiver.requests} == {"/v1/traces"}


@pytest.mark.parametrize(
    "error_response", [BAD_DATA, INTERNAL_ERROR, TOO_LARGE], ids=lambda error_response: error_response.code
)
def test_rejected_spans_are_counted_and_others_are_delivered(tmp_path, receiver, rng, caplog, error_response):
    spans = build_turn_spans(rng, 10)
    bad = [spans[0], spans[37], spans[38], spans[79]]
    receiver.respond = create_rejecting_handler(bad, error_response)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, spans)
        assert wait_for_results(store) == {"sent": 76, "refused": 4}
    assert receiver.spans == [span for span in spans if span not in bad]
    assert error_response.message in caplog.text


def test_bad_data_response_to_every_request_rejects_all_spans(tmp_path, receiver, rng):
    receiver.respond = lambda spans: BAD_DATA
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, build_turn_spans(rng, 5))
        assert wait_for_results(store) == {"refused": 40}


def test_rejection_streak_limits_requests_and_loses_no_valid_span(tmp_path, receiver, rng):
    too_old, fresh = build_turn_spans(rng, 140), build_turn_spans(rng, 5)
    receiver.respond = create_rejecting_handler(too_old, BAD_DATA)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, too_old + fresh)
        assert wait_for_results(store) == {"sent": 40, "refused": 1120}
    assert get_span_ids(receiver.spans) == get_span_ids(fresh)
    assert len(receiver.requests) < 400


def test_internal_error_on_every_span_retains_backlog(tmp_path, receiver, rng, caplog):
    receiver.respond = lambda spans: INTERNAL_ERROR if spans else None
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, build_turn_spans(rng, 50))
        wait_until(lambda: "wait on disk" in caplog.text)
        receiver.respond = lambda spans: None
        assert wait_for_results(store) == {
            "sent": 400 - MAX_CONSECUTIVE_REJECTIONS,
            "refused": MAX_CONSECUTIVE_REJECTIONS,
        }


def test_lower_size_limit_splits_requests(tmp_path, receiver, rng):
    receiver.respond, spans = lambda spans: TOO_LARGE if len(spans) > 10 else None, build_turn_spans(rng, 10)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, spans)
        assert wait_for_results(store) == {"sent": 80}
    assert receiver.spans == spans


@pytest.mark.parametrize(("rejected", "expected"), [(3, {"sent": 5, "refused": 3}), (99, {"refused": 8})])
def test_partial_success_is_counted_and_not_retried(tmp_path, receiver, rng, caplog, rejected, expected):
    receiver.respond = lambda spans: rejected
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, build_turn_spans(rng, 1))
        assert wait_for_results(store) == expected
    assert len(receiver.requests) == 1
    assert "too old" in caplog.text


def test_spans_expired_during_outage_are_counted_once(tmp_path, receiver, rng):
    receiver.respond, clock, fresh = lambda spans: UNAVAILABLE, FakeClock(), build_turn_spans(rng, 1)
    with open_forwarding_store(tmp_path, receiver.url, options={"clock": clock, "retention_seconds": 60}) as store:
        write_spans(store, build_turn_spans(rng, 200))
        wait_until(lambda: receiver.requests)
        clock.now += 61
        wait_until(lambda: sum_samples(store, "sidecar_forwarded_spans_total", result="expired"))
        write_spans(store, fresh)
        receiver.respond = lambda spans: None
        assert wait_for_results(store) == {"expired": 1600, "sent": 8}
    assert receiver.spans[-8:] == fresh


def test_result_counters_are_initialized(tmp_path, receiver):
    with open_forwarding_store(tmp_path, receiver.url) as store:
        store.submit_write(lambda transaction: None).result()
        listed = {dict(labels).get("result") for name, labels in get_samples(store) if "forwarded" in name}
    assert listed == {"sent", "refused", "expired", "sampled_out", "recalled", "erased"}


@settings(max_examples=15)
@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=12), min_size=1, max_size=6))
def test_each_span_is_sent_once_or_refused(tmp_path_factory, batches):
    directory, turn = tmp_path_factory.mktemp("store"), TurnSpans(Random(1))
    built_batches = [[(turn.add_tool_call(), bad) for bad in batch] for batch in batches]
    bad = [span for batch in built_batches for span, is_bad in batch if is_bad][: MAX_CONSECUTIVE_REJECTIONS - 1]
    with SqliteStore(directory / "data") as store:
        for batch in built_batches:
            write_spans(store, [span for span, _ in batch])
    with Receiver("grpc") as receiver:
        receiver.respond = create_rejecting_handler(bad, BAD_DATA)
        with open_forwarding_store(directory, receiver.url) as store:
            assert Counter(wait_for_results(store)) == Counter(sent=len(turn.spans) - len(bad), refused=len(bad))
    assert receiver.spans == [span for span in turn.spans if span not in bad]


def test_hung_destination_does_not_block_shutdown(tmp_path, receiver, rng):
    received, released = Event(), Event()
    receiver.respond = lambda spans: received.set() or (released.wait(120) and None)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        write_spans(store, build_turn_spans(rng, 1))
        assert received.wait(60)
    assert receiver.requests == []
    released.set()
    with open_forwarding_store(tmp_path, receiver.url) as store:
        assert wait_for_results(store) == {"sent": 8}


def test_failed_checkpoint_is_retried_without_resending(tmp_path, receiver, rng):
    spans = build_turn_spans(rng, 100)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        store.submit_write(lambda transaction: transaction.db.execute(REJECT_CURSOR_UPDATES).close()).result()
        write_spans(store, spans)
        wait_until(lambda: len(receiver.spans) == 800)
        assert get_backlog_size(store) == 800
        store.submit_write(lambda transaction: transaction.db.execute("DROP TRIGGER reject_update").close()).result()
        assert wait_for_results(store) == {"sent": 800}
    assert receiver.spans == spans


def test_corrupt_spans_are_counted_and_skipped(tmp_path, receiver, rng, caplog):
    before, corrupt, after = (build_turn_spans(rng, 2) for _ in range(3))
    with SqliteStore(tmp_path / "data") as store:
        for spans in (before, corrupt, after):
            write_spans(store, spans)
    corrupt_stored_batch(tmp_path / "data", 32)
    with open_forwarding_store(tmp_path, receiver.url) as store:
        assert wait_for_results(store) == {"sent": 32, "expired": 16}
    assert receiver.spans == before + after
    assert "16 spans are lost" in caplog.text
