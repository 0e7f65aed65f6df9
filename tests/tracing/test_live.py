import asyncio
import inspect
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import adktrace
from adktrace import Permissions, ToolAccess, ToolContext, TracingMonitor
from adktrace.semconv.live_report import MAX_STEPS, LiveReport, LiveStep, decode_reports, encode_report
from adktrace.tracing.export.exit_hooks import shut_down_export
from adktrace.tracing.live.location import classify_file, format_user_location, get_task_frames
from tests.support.programs import wait_until
from tests.tracing.receiver import find_span
from tests.tracing.turns import create_runner, do_work


def get_next_line_location():
    frame = inspect.currentframe().f_back
    return f"{__file__}:{frame.f_lineno + 1} in {frame.f_code.co_name}"


def wait_for_status(receiver, status, step_count=3):
    def get_latest_steps():
        live_steps = receiver.reports[-1].steps if receiver.reports else ()
        return len(live_steps) == step_count and live_steps[-1].status == status and live_steps

    return wait_until(get_latest_steps)


async def test_waiting_tool_is_reported_running_then_stalled_then_removed(monitor_factory, receiver):
    released, locations = asyncio.Event(), []

    async def wait_for_release():
        locations.append(get_next_line_location())
        await released.wait()

    async def do_work():
        await wait_for_release()

    monitor = monitor_factory(stalled_after=4)
    turn = asyncio.create_task(create_runner(do_work, monitor).run("Go", user_id="ada", session_id="monday"))
    root, agent, tool = await asyncio.to_thread(wait_for_status, receiver, "stalled")
    assert "running" in {step.status for report in receiver.reports for step in report.steps}
    released.set()
    result = await turn
    assert monitor.flush(60)
    span = find_span(receiver.spans, "execute_tool do_work")
    ids = (span.trace_id.hex(), span.span_id.hex(), agent.span_id, result.turn_id, result.invocation_id)
    assert tool == LiveStep(
        "tool", "do_work", "stalled", tool.age_seconds, *ids, "monday", "ada", "clerk", "", locations[0]
    )
    assert (root.origin, root.status, root.location) == ("turn", "stalled", locations[0])
    assert root.age_seconds >= tool.age_seconds >= 4
    shut_down_export(60)
    assert receiver.reports[-1].steps == ()
    assert [report.sequence for report in receiver.reports] == list(range(1, len(receiver.reports) + 1))


@pytest.mark.parametrize("receiver", ["http"], indirect=True)
async def test_permission_prompt_and_sync_tool_report_status_and_location(receiver):
    approval, released, locations = asyncio.Event(), threading.Event(), {}

    async def prompt_user(request):
        return await approval.wait()

    async def request_refund(ctx: ToolContext):
        await ctx.request_permission(ToolAccess("refund"), "Refund")

    def block_thread():
        locations["block_thread"] = get_next_line_location()
        released.wait(60)

    # Two monitors of one service share a report.
    prompting_runner = create_runner(
        request_refund, TracingMonitor(stalled_after=0), permissions=Permissions(prompter=prompt_user)
    )
    turns = asyncio.gather(prompting_runner.run("Go"), create_runner(block_thread, TracingMonitor()).run("Go"))
    await asyncio.to_thread(wait_until, lambda: receiver.reports and len(receiver.reports[-1].steps) == 7)
    steps = {step.name: step for step in receiver.reports[-1].steps}
    approval.set()
    released.set()
    await turns
    assert steps["tool"].status == steps["request_refund"].status == "awaiting_permission"
    assert steps["tool"].location.startswith(__file__)
    assert (steps["block_thread"].status, steps["block_thread"].location) == ("running", locations["block_thread"])


async def test_blocked_loop_reports_blocking_line(receiver):
    reported_steps = []

    async def do_work():
        reported_steps.extend(wait_for_status(receiver, "loop_blocked"))

    await create_runner(do_work, TracingMonitor()).run("Go")
    assert {step.status for step in reported_steps} == {"loop_blocked"}
    assert reported_steps[-1].location.endswith(("in wait_until", "in get_latest_steps"))


async def test_short_steps_are_never_reported(receiver):
    await create_runner(do_work, TracingMonitor()).run("Go")
    await asyncio.sleep(1.3)
    assert [signal for signal, *_ in receiver.attempts if signal == "logs"] == []


@pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)
async def test_reporting_pauses_silently_if_logs_are_unsupported(receiver, caplog):
    receiver.respond = lambda signal, body: "unsupported" if signal == "logs" else b""

    def count_attempts():
        return sum(signal == "logs" for signal, *_ in receiver.attempts)

    async def do_work():
        await asyncio.to_thread(wait_until, count_attempts)
        await asyncio.sleep(1.3)

    await create_runner(do_work, TracingMonitor()).run("Go")
    assert (len(receiver.wait_for_spans(5)), count_attempts(), caplog.records) == (5, 1, [])


STEP = LiveStep("tool", "do_work", "running", 1.5, "ab" * 16, "cd" * 8, location="app.py:1 in do_work")


@pytest.mark.parametrize("name", ["do_work", "w" * 1000])
def test_report_is_bounded_and_counts_omitted_steps(name):
    step = replace(STEP, name=name)
    request = encode_report(LiveReport("p", 1, "shop", [step] * (MAX_STEPS + 7)))
    [report] = decode_reports(request)
    assert request.ByteSize() < 4 * 2**20
    assert set(report.steps) == {step}
    assert report.omitted == (("tool", "running", MAX_STEPS + 7 - len(report.steps)),)


@given(st.data())
def test_corrupt_report_never_raises_or_yields_invalid_step(data):
    request = encode_report(LiveReport("p", 1, "shop", [STEP], [("tool", "running", 2)]))
    body = request.resource_logs[0].scope_logs[0].log_records[0].body
    fragments = ['"tool"', '"running"', "1.5", '"p"', f'"{STEP.trace_id}"', "2]", "[{", "{"]
    replacements = st.sampled_from(["null", "[]", "{}", "-1", "1e99", '"x"', "true", "[[]]]", ""])
    body.string_value = body.string_value.replace(data.draw(st.sampled_from(fragments)), data.draw(replacements))
    for report in decode_reports(ExportLogsServiceRequest.FromString(request.SerializeToString())):
        assert set(report.steps) <= {STEP, replace(STEP, trace_id="")}
        assert set(report.omitted) <= {("tool", "running", 2)}


@pytest.mark.parametrize(
    ("package", "expected"),
    [("runtime", "runtime"), ("services", "runtime"), ("testing", "runtime"), ("models", "models"), ("cli", "user")],
)
def test_package_frames_are_classified_by_directory(package, expected):
    assert classify_file(str(Path(adktrace.__file__).parent / package / "__init__.py")) == expected


async def test_tasks_that_await_each_other_have_a_location():
    async def await_task(index):
        await tasks[index]

    # asyncio cannot cancel a cycle of tasks, so a shield keeps each cancellation from propagating.
    async def await_shielded_task(index):
        await asyncio.shield(tasks[index])

    tasks = [asyncio.create_task(await_task(1)), asyncio.create_task(await_shielded_task(0))]
    await asyncio.sleep(0)
    location = format_user_location(get_task_frames(tasks[0]))
    tasks[1].cancel()
    await asyncio.wait(tasks)
    assert location.endswith("in await_task")
