from adktrace.sidecar.storage.base import Checkpoint
from tests.storage.helpers import (
    assert_stored_spans,
    build_turn_spans,
    find_turn,
    is_sidecar_store,
    read_stored_spans,
    sidecar_store_only,
    sum_samples,
    write_spans,
)
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans


def test_expired_spans_are_deleted_and_metrics_are_retained(backend, tmp_path, rng, clock):
    with backend.open_store(tmp_path, retention_seconds=100, clock=clock) as store:
        old, recent = TurnSpans(rng).add_typical_steps(), TurnSpans(rng, start_ns=1).add_typical_steps()
        write_spans(store, old.spans)
        clock.now += 60
        write_spans(store, recent.spans)
        clock.now += 60
        wait_until(lambda: find_turn(store, old.turn_id) is None)

        assert_stored_spans(store, recent.spans)
        assert find_turn(store, recent.invocation_id).total_usage.calls == 3
        if is_sidecar_store(store):
            assert sum_samples(store, "model_calls_total") == 6


def test_turn_summary_is_retained_until_its_last_span_expires(backend, tmp_path, rng, clock):
    with backend.open_store(tmp_path, retention_seconds=100, clock=clock) as store:
        turn = TurnSpans(rng).add_typical_steps()
        write_spans(store, turn.spans[:4])
        clock.now += 60
        write_spans(store, turn.spans[4:])
        clock.now += 60
        wait_until(lambda: len(read_stored_spans(store)) == 4)
        assert find_turn(store, turn.invocation_id).total_usage.calls == 3
        clock.now += 60
        wait_until(lambda: find_turn(store, turn.turn_id) is None)


@sidecar_store_only
def test_spans_that_expire_during_forwarding_are_counted_once(backend, tmp_path, rng, clock):
    with backend.open_store(tmp_path, retention_seconds=100, destinations=("remote",), clock=clock) as store:
        write_spans(store, build_turn_spans(rng, 1))
        clock.now += 60
        write_spans(store, build_turn_spans(rng, 1))
        clock.now += 60
        wait_until(lambda: sum_samples(store, "sidecar_forwarded_spans_total", result="expired") == 8)
        store.save_checkpoints("remote", [Checkpoint(16, {"sent": 16})]).result()
        assert sum_samples(store, "sidecar_forwarded_spans_total") == 16
