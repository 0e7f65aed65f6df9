"""Arguments, the message and the state in exported error text."""

import subprocess
import warnings
from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock

import httpx
import pytest
from opentelemetry import trace

from adktrace import AgentTool, ModelError, Runner, TaskSpec, ToolContext, TracingMonitor
from adktrace.redaction import private_values
from adktrace.testing import RecordingMonitor, call, fail, say
from tests.tracing.receiver import find_span, get_attributes
from tests.tracing.test_content import KEY, get_exported_bytes
from tests.tracing.turns import create_agent, create_runner, run_and_flush

PRIVATE = "Zoë Canary7731"


def assert_not_exported(monitor, receiver):
    assert monitor.flush(60)
    assert receiver.spans
    assert b"anary7731" not in get_exported_bytes(receiver)


def get_error_message(receiver, span_name="execute_tool do_work"):
    return get_attributes(find_span(receiver.spans, span_name).events[0])["exception.message"]


def raise_chained(text):
    raise RuntimeError("The lookup failed.") from LookupError(text)


FAILURES = {
    "KeyError": lambda text: {}[text],
    "FileNotFoundError": lambda text: Path(text).read_text(),
    "CalledProcessError": lambda text: subprocess.run(["false", text], check=True),
    "HTTP": lambda text: httpx.Response(404, request=httpx.Request("GET", f"http://a.test/{text}")).raise_for_status(),
    "returned": lambda text: {"error": f"No patient named {text}"},
    "returned mapping": lambda text: {"error": {"message": text}},
    "cause": raise_chained,
    "truncated": lambda text: {"error": ". " * 243 + text},
}


@pytest.mark.parametrize("fail_with", FAILURES.values(), ids=FAILURES)
async def test_argument_is_replaced_in_a_tool_error(receiver, fail_with):
    def do_work(name: str):
        return fail_with(name)

    monitor = TracingMonitor()
    await run_and_flush(create_runner(do_work, monitor, args={"name": PRIVATE}), monitor, receiver)
    assert b"<argument nam" in get_exported_bytes(receiver)
    assert b"Canary" not in get_exported_bytes(receiver)


@pytest.mark.parametrize(
    ("capture_content", "expected"),
    [(False, "<argument city>, <message>, <state a>, <state user:b>"), (True, "Paris, Hello, first, second")],
)
async def test_markers_depend_on_content_capture_and_reach_only_spans(
    monitor_factory, receiver, capture_content, expected
):
    async def do_work(city: str, ctx: ToolContext):
        raise LookupError(f"{city}, {ctx.user_content.text}, {ctx.state.pop('a')}, {ctx.state['user:b']}")

    monitor, recorder = monitor_factory(capture_content=capture_content), RecordingMonitor()
    runner = create_runner(do_work, monitor, recorder, args={"city": "Paris"})
    await run_and_flush(runner, monitor, receiver, "Hello", state={"a": "first", "user:b": "second"})
    assert get_error_message(receiver) == expected
    [response] = runner.agent.model.requests[-1].contents[-1].function_responses
    assert response.response == {"error": "LookupError: Paris, Hello, first, second"}
    error = recorder.of_kind("tool")[0].error
    assert (error.message, list(asdict(error))) == ("Paris, Hello, first, second", ["type", "message", "stack"])


async def test_argument_is_replaced_in_the_ancestors_of_a_failed_callback(receiver):
    async def do_work(name: str):
        pass

    monitor = TracingMonitor()
    script = [call("do_work", {"name": PRIVATE})]
    agent = create_agent(script, tools=[do_work], before_tool_callback=lambda ctx, call: {}[call.args["name"]])
    with pytest.raises(KeyError, match=PRIVATE):
        await Runner(agent, monitors=[monitor]).run("Go")
    assert_not_exported(monitor, receiver)
    assert get_error_message(receiver, "invoke_runner clerk") == "'<argument name>'"


async def test_earlier_message_is_replaced_in_a_model_error(receiver):
    monitor = TracingMonitor()
    runner = Runner(create_agent([say("Hello."), fail(ModelError(f"Rejected {PRIVATE}"))]), monitors=[monitor])
    await runner.ask(PRIVATE)
    with pytest.raises(ModelError, match=PRIVATE):
        await runner.ask("Go")
    assert_not_exported(monitor, receiver)


async def test_outer_message_is_replaced_inside_an_agent_tool(receiver):
    monitor, expert = TracingMonitor(), create_agent([fail(LookupError(PRIVATE))], "expert")
    agent = create_agent([call("expert", {"request": "Help"}), say("Done.")], tools=[AgentTool(expert)])
    await Runner(agent, monitors=[monitor]).run(PRIVATE)
    assert_not_exported(monitor, receiver)


async def test_task_parameter_is_replaced(receiver):
    async def do_work(ctx: ToolContext):
        await ctx.spawn_task(TaskSpec("job", params={"name": PRIVATE}))

    monitor = TracingMonitor()
    async with create_runner(do_work, monitor, task_kinds={"job": lambda params, ctx: {}[params["name"]]}) as runner:
        await runner.run("Go")
    assert_not_exported(monitor, receiver)
    assert get_error_message(receiver, "run_task job") == "'<argument name>'"


async def test_marker_does_not_hide_a_credential_from_masking(receiver):
    async def do_work(field: str):
        raise ValueError(f"{field}=hunter2hunter2")

    monitor = TracingMonitor()
    await run_and_flush(create_runner(do_work, monitor, args={"field": "password"}), monitor, receiver)
    assert b"hunter2" not in get_exported_bytes(receiver)


@pytest.mark.parametrize("capture_content", [False, True])
@pytest.mark.parametrize("text", ["my-org/repo", "a_b-c+d/e_f=", "Basic dXNlcjpw-_8", "\\q \\777 \\N{x} %zz &#0;", KEY])
async def test_error_text_causes_no_warning(receiver, text, capture_content):
    async def do_work(value: str):
        raise LookupError(value)

    monitor = TracingMonitor(capture_content=capture_content)
    with warnings.catch_warnings(action="error"):
        await run_and_flush(create_runner(do_work, monitor, args={"value": text}), monitor, receiver)
    assert get_error_message(receiver)


async def test_exception_and_status_that_a_tool_records_have_markers_in_every_copy(monitor_factory, receiver):
    async def do_work(name: str, ctx: ToolContext):
        ctx.state["nickname"] = name[::-1]
        span = trace.get_current_span()
        span.record_exception(LookupError(f"No {name} or {name[::-1]}"), {"attempt": 2})
        span.set_status(trace.StatusCode.ERROR, f"No {name}")

    monitor = monitor_factory()
    await run_and_flush(create_runner(do_work, monitor, args={"name": PRIVATE}), monitor, receiver)
    assert_not_exported(monitor, receiver)
    assert get_error_message(receiver) == "No <argument name> or <state nickname>"
    span = find_span(receiver.spans, "execute_tool do_work")
    assert (span.status.message, get_attributes(span.events[0])["attempt"]) == ("No <argument name>", 2)


async def test_state_is_indexed_once_for_all_errors_of_a_turn(receiver, monkeypatch):
    async def do_work():
        raise LookupError(PRIVATE)

    create_index = Mock(wraps=private_values.ValueIndex)
    monkeypatch.setattr(private_values, "ValueIndex", create_index)
    monitor = TracingMonitor()
    agent = create_agent([call("do_work"), fail(ModelError(f"Rejected {PRIVATE}"))], tools=[do_work])
    with pytest.raises(ModelError):
        await Runner(agent, monitors=[monitor]).run("Go", state={"notes": [PRIVATE]})
    assert_not_exported(monitor, receiver)
    assert [arguments for arguments, _ in create_index.call_args_list].count(([PRIVATE],)) == 1
