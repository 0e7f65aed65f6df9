import pytest

from adktrace.sidecar.storage.base import FORWARDING_RESULTS, Checkpoint
from tests.storage.helpers import build_turn_spans, get_samples, sidecar_store_only, sum_samples, write_spans
from tests.support.spans import decode_spans

pytestmark = sidecar_store_only

DESTINATIONS = ("first", "second")


@pytest.fixture
def store(backend, tmp_path):
    with backend.open_store(tmp_path, destinations=DESTINATIONS) as store:
        yield store


@pytest.fixture
def requests(store, rng):
    """Three stored requests, each with the 8 spans of one trace."""
    requests = [build_turn_spans(rng, 1) for _ in range(3)]
    for spans in requests:
        write_spans(store, spans)
    return requests


def count_forwarded(store, **labels):
    return sum_samples(store, "sidecar_forwarded_spans_total", **labels)


def test_batches_are_read_in_order_of_arrival(store, requests):
    batches = store.read_batches(0, 10)
    assert [(batch.position, batch.span_count) for batch in batches] == [(8, 8), (16, 8), (24, 8)]
    assert [decode_spans(batch.request) for batch in batches] == requests
    assert (store.read_batches(11), store.read_batches(24), store.get_end_position()) == ([batches[1]], [], 24)
    assert (store.get_batch_remainder(11), store.get_batch_remainder(24)) == ((16, 5), (24, 0))


def test_batch_positions_are_found_by_trace(store, requests):
    trace_ids = {requests[0][0].trace_id, requests[2][0].trace_id}
    assert [store.find_batch_positions(trace_ids, before) for before in (1, 17, 18)] == [[], [8], [8, 24]]


def test_registered_destination_has_counters_at_zero(store):
    store.register_destination("first").result()
    counters = {
        dict(labels)["result"]: value
        for (name, labels), value in get_samples(store).items()
        if name == "adktrace_sidecar_forwarded_spans_total"
    }
    assert counters == dict.fromkeys(FORWARDING_RESULTS, 0)


def test_repeated_checkpoint_is_counted_once(store, requests):
    checkpoints = [Checkpoint(8, {"sent": 6, "refused": 2}, backfilled_count=3), Checkpoint(16, {"sent": 8})]
    store.save_checkpoints("first", checkpoints[:1]).result()
    store.save_checkpoints("first", checkpoints).result()
    assert [count_forwarded(store, result=result) for result in ("sent", "refused", "recalled")] == [14, 2, 3]


def test_destinations_have_independent_state_that_survives_a_restart(backend, tmp_path, store, requests):
    trace_ids = [spans[0].trace_id for spans in requests]
    store.save_checkpoints("first", [Checkpoint(8, {"sent": 8}, frozenset(trace_ids[:1]))]).result()
    store.close()
    with backend.open_store(tmp_path, destinations=DESTINATIONS) as reopened:
        assert [reopened.get_cursor(name) for name in DESTINATIONS] == [8, 0]
        assert [reopened.get_backlog_size(name) for name in DESTINATIONS] == [16, 24]
        assert [reopened.get_sampled_trace_ids(name, trace_ids) for name in DESTINATIONS] == [{trace_ids[0]}, set()]
        assert reopened.get_delivery(trace_ids[0]).forwarded == {"first": True, "second": False}
        assert [reopened.get_delivery(id).stored for id in (trace_ids[1], b"\x01" * 16)] == [True, False]
