from dataclasses import replace

import pytest

from adktrace.semconv.live_report import LiveReport, LiveStep
from adktrace.sidecar.debugger.turn_detail import build_turn_detail
from adktrace.sidecar.live import LiveSteps, processes
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.support.spans import TurnSpans, build_request


class LiveStepsHarness:
    """A LiveSteps instance with a manually advanced clock."""

    def __init__(self, store):
        self.store, self.now = store, 0.0
        self.live = LiveSteps(store, lambda: self.now)

    def send_report(self, *steps, process="p", sequence=1, service="shop", omitted=()):
        self.live.add_report(LiveReport(process, sequence, service, steps, omitted))

    def advance_clock(self, seconds):
        self.now += seconds
        self.live.update_statuses()
        return [(step.step, step.status, step.age_seconds) for step in self.live.list_steps()]

    def get_gauge_values(self):
        return {tuple(sample.labels.values()): sample.value for sample in self.live.build_gauges()[0].samples}


@pytest.fixture
def harness(tmp_path):
    with SqliteStore(tmp_path, StoreOptions(max_label_values=2)) as store:
        yield LiveStepsHarness(store)


@pytest.fixture
def turn(rng):
    return TurnSpans(rng)


@pytest.fixture
def tool(turn):
    return LiveStep("tool", "search", "running", 2, turn.trace_id.hex(), "ab" * 8, turn.root_id.hex(), turn.turn_id)


def test_step_is_lost_after_report_timeout_and_evicted_after_retention(harness, tool):
    harness.send_report(tool)
    assert harness.advance_clock(3) == [("tool", "running", 5)]
    assert harness.advance_clock(1.5) == [("tool", "lost", 6.5)]
    assert harness.advance_clock(processes.LOST_RETENTION_SECONDS) == []


def test_out_of_order_report_is_ignored(harness, tool):
    harness.send_report(sequence=2)
    harness.send_report(tool, sequence=1)
    assert harness.advance_clock(5) == []


@pytest.mark.parametrize("is_late", [False, True])
def test_timed_out_step_ends_when_its_spans_arrive(harness, turn, tool, is_late):
    harness.send_report(tool)
    if is_late:
        assert harness.advance_clock(5) == [("tool", "lost", 7)]
    harness.store.write_request(build_request([turn.add_root()])).result()
    assert harness.advance_clock(5) == []


def test_task_can_be_lost_after_its_turn_ends(harness, turn, tool):
    harness.store.write_request(build_request([turn.add_root()])).result()
    harness.send_report(replace(tool, step="task", trace_id="cd" * 16, parent_span_id=""))
    assert harness.advance_clock(5) == [("task", "lost", 7)]


def test_gauge_counts_omitted_steps_and_limits_service_labels(harness, tool):
    for service in "abcd":
        harness.send_report(tool, process=service, service=service, omitted=[("tool", "running", 9)])
    assert harness.get_gauge_values() == {
        (service, "tool", "running"): number for service, number in (("a", 10), ("b", 10), ("other", 20))
    }


def test_least_recently_updated_processes_are_evicted_at_memory_limit(harness, tool):
    steps = [replace(tool, location="x" * 1000)] * 5000
    for number in range(10):
        harness.send_report(*steps, process=str(number), service=str(number))
    assert {step.service for step in harness.live.list_steps()} == {"7", "8", "9"}


def test_lost_step_duration_in_turn_detail_ends_at_last_report(harness, turn, tool):
    harness.store.write_request(build_request([turn.add_root()])).result()
    harness.send_report(replace(tool, step="task", trace_id="cd" * 16, parent_span_id=""))
    for seconds, duration_ms in [(3, 5000), (60, 2000)]:
        harness.advance_clock(seconds)
        detail = build_turn_detail(harness.store.get_turn(turn.turn_id), harness.live.list_steps(), None)
        assert [step.duration_ms for step in detail.live_steps] == [duration_ms]
