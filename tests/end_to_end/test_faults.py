"""Kills the sidecar under load, while its destinations stop and restart.

The long form: FAULT_KILLS=50 pytest -s tests/end_to_end/test_faults.py. FAULT_SEED picks another history.
"""

import os
import time
from collections import Counter
from random import Random

import pytest

from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.end_to_end.load import LoadThread
from tests.forwarding.harness import get_span_ids
from tests.forwarding.receiver import Receiver
from tests.storage.helpers import read_stored_spans
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess

KILLS = int(os.environ.get("FAULT_KILLS") or 5)
SEED = int(os.environ.get("FAULT_SEED") or 1)

LABELS = {
    "invocations_total": "outcome",
    "invocation_duration_seconds_count": "origin",
    "model_calls_total": "outcome",
    "model_tokens_total": "direction",
    "model_duration_seconds_count": "model",
    "tool_calls_total": "outcome",
    "tool_duration_seconds_count": "tool",
    "permission_decisions_total": "outcome",
    "permission_wait_seconds_count": "outcome",
    "artifact_operations_total": "operation",
    "artifact_version_count": "scope",
    "artifact_version_sum": "scope",
    "artifact_size_bytes_sum": "scope",
}


def wait_for_acknowledgements(loads):
    before = [len(load.acknowledged) for load in loads]
    wait_until(
        lambda: all(len(load.acknowledged) > previous_count for load, previous_count in zip(loads, before, strict=True))
    )


@pytest.mark.timeout(600 + 30 * KILLS)
def test_no_acknowledged_span_is_lost_and_none_counts_twice(tmp_path):
    rng = Random(SEED)
    with (
        Receiver("grpc") as grpc_receiver,
        Receiver("http") as http_receiver,
        SidecarProcess(tmp_path, "--forward", grpc_receiver.url, "--forward", http_receiver.url) as sidecar,
    ):
        destinations, stopped = (grpc_receiver, http_receiver), set()
        loads = [LoadThread(sidecar.endpoint, rng.random()) for _ in range(3)]
        for load in loads:
            load.start()
        for _ in range(KILLS):
            wait_for_acknowledgements(loads)
            time.sleep(rng.uniform(0, 0.4))
            toggled = rng.choice(destinations)
            toggled.start() if toggled in stopped else toggled.stop()
            stopped ^= {toggled}
            time.sleep(rng.uniform(0, 0.4))
            sidecar.restart()
        for destination in stopped:
            destination.start()
        for load in loads:
            load.finish()
            assert not load.is_alive()
        sidecar.wait_until_forwarded(300)
        metrics = sidecar.scrape_metrics()

    acknowledged = sorted(id for load in loads for id in load.acknowledged)
    with SqliteStore(sidecar.data) as store:
        assert get_span_ids(read_stored_spans(store)) == acknowledged
    for destination in destinations:
        assert set(get_span_ids(destination.spans)) == set(acknowledged)
        forwarded = metrics.sum_by_label(
            "adktrace_sidecar_forwarded_spans_total", "result", destination=destination.url
        )
        assert forwarded == {"sent": len(acknowledged)}
    received = metrics.sum_by_label("adktrace_sidecar_spans_total", "result")
    duplicates = received.pop("duplicate", 0)
    assert received == {"accepted": len(acknowledged)}
    expected = sum((load.expected for load in loads), Counter())
    assert expected == {
        (name, value): total
        for name, label in LABELS.items()
        for value, total in metrics.sum_by_label(f"adktrace_{name}", label).items()
    }
    dollars = (expected["model_tokens_total", "input"] * 2.5 + expected["model_tokens_total", "output"] * 10) / 1e6
    assert metrics.sum_samples("adktrace_model_cost_usd_total") == pytest.approx(dollars, rel=1e-12)
    repeats = [len(destination.spans) - len(acknowledged) for destination in destinations]
    print(f"{KILLS} kills, {len(acknowledged)} spans, {duplicates:.0f} received twice, {repeats} forwarded twice")
