"""Interaction with an application's samplers, limits, processors and signal handlers."""

import gc
import signal

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult

from adktrace import Monitor, TracingMonitor
from adktrace.testing import RecordingMonitor
from adktrace.tracing.active_steps import SharedStepState
from tests.tracing.receiver import find_span, format_tree, get_attributes
from tests.tracing.turns import ONE_TOOL_TREE, create_runner, do_work, run_and_flush, run_every_kind_of_step


async def test_sampler_receives_user_id():
    class OnlyAda(Sampler):
        def should_sample(self, parent_context, trace_id, name, kind=None, attributes=None, *rest):
            return SamplingResult(Decision.RECORD_AND_SAMPLE if attributes["user.id"] == "ada" else Decision.DROP)

        def get_description(self):
            return "OnlyAda"

    provider, exporter = TracerProvider(OnlyAda(), shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    runner = create_runner(do_work, TracingMonitor(tracer_provider=provider))
    for user in ("ada", "bob"):
        await runner.run("Go", user_id=user)
    assert [span.attributes["user.id"] for span in exporter.get_finished_spans()] == ["ada"] * 5


async def test_span_at_attribute_limit_retains_step_attributes(monitor_factory, receiver):
    async def do_work():
        trace.get_current_span().set_attributes({f"row.{number}": number for number in range(200)})
        raise ValueError

    monitor = monitor_factory()
    attributes = get_attributes(
        find_span(await run_and_flush(create_runner(do_work, monitor), monitor, receiver), "execute_tool do_work")
    )
    assert (attributes["adktrace.step"], attributes["adktrace.outcome"], attributes["gen_ai.tool.name"]) == (
        "tool",
        "error",
        "do_work",
    )


@pytest.mark.parametrize("joined", [(True, True), (True, False), (False, True), (False, False)])
async def test_two_monitors_assign_same_span_ids(provider, receiver, joined):
    monitors = [TracingMonitor(receiver.endpoint, tracer_provider=provider if joins else None) for joins in joined]
    await run_every_kind_of_step(*monitors, recorder := RecordingMonitor())
    assert all(monitor.flush(60) for monitor in monitors)
    assert len({(span.trace_id, span.span_id, span.parent_span_id) for span in receiver.received_spans}) == len(
        recorder.steps
    )


def count_shared_states():
    gc.collect()
    return sum(type(instance) is SharedStepState for instance in gc.get_objects())


async def test_failing_provider_loses_no_span_and_leaks_no_step_state(receiver, caplog):
    # A captured traceback would retain the state through its frames.
    caplog.set_level("CRITICAL", "adktrace")

    class Broken(RandomIdGenerator):
        def generate_span_id(self):
            raise RuntimeError

    provider = TracerProvider(id_generator=Broken(), shutdown_on_exit=False)
    runner, initial_count = create_runner(do_work, TracingMonitor(tracer_provider=provider)), count_shared_states()
    assert (await runner.run("Go")).text == "Done."
    assert (runner.monitor_errors, format_tree(receiver.wait_for_spans(5))) == (1, ONE_TOOL_TREE)
    assert count_shared_states() <= initial_count


@pytest.mark.parametrize("error", [BaseException(), SystemExit(), GeneratorExit()])
async def test_monitor_exception_does_not_fail_turn(error):
    class Broken(Monitor):
        def on_start(self, ctx, step):
            raise error

    runner = create_runner(do_work, Broken())
    assert ((await runner.run("Go")).text, runner.monitor_errors) == ("Done.", 5)


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
async def test_signal_handler_exception_propagates_through_monitor(hook):
    def raise_timeout(number, frame):
        raise TimeoutError

    def raise_signal_in_hook(self, ctx, step):
        if step.kind == "agent":
            signal.raise_signal(signal.SIGUSR1)

    recorder, previous_handler = RecordingMonitor(), signal.signal(signal.SIGUSR1, raise_timeout)
    try:
        with pytest.raises(TimeoutError):
            await create_runner(do_work, recorder, type("Busy", (Monitor,), {hook: raise_signal_in_hook})()).run("Go")
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert sorted(step.id for step in recorder.steps) == sorted(step.id for step in recorder.started)


@pytest.mark.parametrize(
    "options", [{"capture_content": "false"}, {"live": "no"}, {"stalled_after": "60"}, {"endpoint": 4317}], ids=str
)
def test_invalid_option_type_raises(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        TracingMonitor(**options)


async def test_exporter_none_disables_export_unless_endpoint_is_explicit(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "None")
    for endpoint in (None, receiver.endpoint):
        monitor = TracingMonitor(endpoint)
        await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert format_tree(receiver.spans) == ONE_TOOL_TREE


def test_malformed_header_value_is_not_logged(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hunter2")
    TracingMonitor()
    assert "name=value" in caplog.text
    assert "hunter2" not in caplog.text
