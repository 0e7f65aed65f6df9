import asyncio
import gc
import random
from collections import defaultdict
from contextlib import nullcontext, suppress

import pytest
from opentelemetry import baggage, context, trace

from adktrace import LlmAgent, Part, Runner, ToolContext, TracingMonitor
from adktrace.testing import RecordingMonitor, ScriptedModel, calls, say
from tests.tracing.receiver import Receiver, find_span, format_tree, get_attributes
from tests.tracing.turns import (
    ONE_TOOL_TREE,
    create_agent,
    create_runner,
    do_work,
    run_and_flush,
    run_every_kind_of_step,
)


def use_caller_span(sampled):
    flags, state = trace.TraceFlags(int(sampled)), trace.TraceState([("vendor", "1")])
    return trace.use_span(trace.NonRecordingSpan(trace.SpanContext(0xABC, 0xDEF, True, flags, state)))


@pytest.mark.parametrize("sampled", [True, False])
async def test_turn_is_child_of_caller_whether_or_not_it_is_sampled(monitor_factory, receiver, sampled):
    monitor = monitor_factory()
    with use_caller_span(sampled) as outer:
        spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
        assert trace.get_current_span() is outer
    assert format_tree(spans) == ONE_TOOL_TREE
    root, ids = find_span(spans, "invoke_runner clerk"), (0xABC.to_bytes(16), 0xDEF.to_bytes(8))
    assert ((root.trace_id, root.parent_span_id), list(root.links)) == (ids, [])
    assert {span.trace_state for span in spans} == {"vendor=1"}


@pytest.mark.parametrize("in_thread", [False, True])
async def test_tool_can_use_opentelemetry_api(monitor_factory, provider, receiver, in_thread):
    def run_query():
        trace.get_current_span().set_attribute("shop.rows", [1, 2])
        trace.get_current_span().add_event("queried", {"tenant": baggage.get_baggage("tenant")})
        provider.get_tracer("db").start_span("SELECT").end()

    async def run_query_async():
        run_query()

    tool = run_query if in_thread else run_query_async
    tool.__name__ = "do_work"
    monitor = monitor_factory()
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    await run_and_flush(create_runner(tool, monitor), monitor, receiver)
    context.detach(token)
    provider.force_flush()
    assert format_tree(receiver.spans) == ONE_TOOL_TREE.replace("do_work\n", "do_work\n      SELECT\n")
    span = find_span(receiver.spans, "execute_tool do_work")
    assert (get_attributes(span)["shop.rows"], get_attributes(span.events[0])) == ([1, 2], {"tenant": "acme"})


@pytest.mark.parametrize("has_caller", [False, True])
async def test_only_spans_inside_model_step_have_trace_state_marker(monitor_factory, provider, receiver, has_caller):
    class Instrumented(ScriptedModel):
        async def generate(self, request, on_text=None):
            provider.get_tracer("client").start_span("client call").end()
            return await super().generate(request, on_text)

    monitor = monitor_factory()
    with use_caller_span(True) if has_caller else nullcontext():
        await run_and_flush(Runner(LlmAgent("a", Instrumented([say("Hi")])), monitors=[monitor]), monitor, receiver)
    provider.force_flush()
    spans = receiver.spans
    assert [span.name for span in spans if "adktrace=model" in span.trace_state] == ["client call"]
    assert find_span(spans, "client call").parent_span_id == find_span(spans, "chat scripted").span_id


@pytest.mark.parametrize("order", [1, -1])
async def test_two_monitors_each_export_complete_tree(monitor_factory, receiver, order):
    with Receiver("http") as other:
        monitors = [monitor_factory(), TracingMonitor(other.endpoint)][::order]
        await run_every_kind_of_step(*monitors)
        assert all(monitor.flush(60) for monitor in monitors)
    assert format_tree(receiver.spans) == format_tree(other.spans)
    for spans in (receiver.spans, other.spans):
        assert sorted(span.name for span in spans if not span.parent_span_id) == [
            "invoke_runner clerk",
            "run_task index",
        ]
        assert (
            find_span(spans, "run_task index").links[0].span_id == find_span(spans, "execute_tool publish_post").span_id
        )


async def test_tracing_does_not_use_global_random_generator(receiver):
    monitor = TracingMonitor(receiver.endpoint)
    for _ in range(2):
        random.seed(1)
        spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
        assert random.random() == random.Random(1).random()
    assert len({span.span_id for span in spans}) == 10


def test_garbage_collected_turn_ends_its_spans(monitor_factory, receiver, caplog):
    async def do_work():
        started.set()
        await asyncio.Event().wait()

    monitor, loop, started = monitor_factory(), asyncio.new_event_loop(), asyncio.Event()
    task = loop.create_task(create_runner(do_work, monitor).run("Go"))
    loop.run_until_complete(started.wait())
    loop.close()
    del task
    gc.collect()
    assert monitor.flush(60)
    assert format_tree(receiver.spans).count("[cancelled]") == 3
    assert "detach" not in caplog.text
    assert not trace.get_current_span().get_span_context().is_valid


async def test_concurrent_turns_with_random_cancellation_export_every_step(monitor_factory, receiver, caplog):
    rng = random.Random(7)

    async def yield_randomly():
        for _ in range(rng.randrange(6)):
            await asyncio.sleep(0)

    async def store_artifact(name: str, ctx: ToolContext) -> int:
        await yield_randomly()
        version = await ctx.save_artifact(name, Part(text=name))
        await yield_randomly()
        return version

    def get_status() -> str:
        return "seen"

    async def read_stream(number):
        async with runner.stream("Go", session_id=str(number)) as events:
            async for _ in events:
                if rng.random() < 0.1:
                    break

    async def run_turn(number):
        turn = asyncio.create_task(read_stream(number) if number % 2 else runner.run("Go", session_id=str(number)))
        if rng.random() < 0.5:
            for _ in range(rng.randrange(1, 4)):
                await yield_randomly()
            turn.cancel()
        with suppress(asyncio.CancelledError):
            await turn

    monitor, recorder = monitor_factory(), RecordingMonitor()
    script = [
        calls([("store_artifact", {"name": "a"}), ("store_artifact", {"name": "b"}), ("get_status", {})]),
        say("All of it is stored."),
    ]
    runner = Runner(create_agent(script, tools=[store_artifact, get_status]), monitors=[monitor, recorder])
    await asyncio.gather(*map(run_turn, range(200)))
    assert monitor.flush(60)

    steps, expected, actual = {step.id: step for step in recorder.steps}, defaultdict(set), defaultdict(set)
    for step in recorder.steps:
        parent_start = step.parent_id and steps[step.parent_id].start_ns
        expected[recorder.contexts[step.id].turn_id].add((step.kind, step.outcome, step.start_ns, parent_start))
    starts = {(span.trace_id, span.span_id): span.start_time_unix_nano for span in receiver.spans}
    for span in receiver.spans:
        turn, kind, outcome = (get_attributes(span)[f"adktrace.{key}"] for key in ("turn.id", "step", "outcome"))
        parent_start = starts[span.trace_id, span.parent_span_id] if span.parent_span_id else None
        actual[turn].add((kind, outcome, span.start_time_unix_nano, parent_start))
    assert actual == expected
    assert len(starts) == len(recorder.started)
    assert len({trace_id for trace_id, _ in starts}) == len(actual)
    assert {step.outcome for step in recorder.of_kind("invocation")} == {"ok", "cancelled"}
    assert (caplog.records, runner.monitor_errors) == ([], 0)
