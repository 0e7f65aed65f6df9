import asyncio
import inspect
import subprocess
import sys

import pytest

import adktrace
from adktrace import (
    AgentBuilder,
    Content,
    DatabaseSessionService,
    InMemorySessionService,
    LlmAgent,
    Part,
    Runner,
    SessionBusyError,
    ToolContext,
    Usage,
    load_memory,
)
from adktrace.testing import ScriptedModel, call, calls, fail, say
from tests.runtime.helpers import (
    BlockingTool,
    RecordingRunner,
    assert_calls_have_responses,
    create_agent,
    create_tool_agent,
    get_request_texts,
    get_tool_results,
)


async def add_numbers(a: int, b: int = 1) -> int:
    return a + b


async def test_turn_returns_text_usage_and_events():
    script = (
        call("add_numbers", {"a": 2}, input_tokens=5, output_tokens=1),
        say("three", input_tokens=9, output_tokens=2),
    )
    runner = RecordingRunner(create_agent("a", *script, tools=[add_numbers]))
    turn = await runner.run_turn("sum")
    assert (turn.text, turn.output, turn.usage, turn.session_id) == ("three", None, Usage(14, 3), "s")
    assert get_tool_results(turn) == [{"result": 3}]
    assert list((await runner.load_session()).events[1:]) == turn.events
    ids = {(ctx.turn_id, ctx.invocation_id, ctx.session_key) for ctx in runner.monitor.contexts.values()}
    assert ids == {(turn.turn_id, turn.invocation_id, "u/s")}
    runner.assert_tree("""
        invocation a
          agent a
            model m
            tool add_numbers
            model m
    """)


async def test_failed_turn_raises_after_its_steps_have_ended():
    runner = RecordingRunner(create_agent("a", fail(RuntimeError("down"))))
    with pytest.raises(RuntimeError, match="down"):
        await runner.run_turn()
    runner.assert_tree("""
        invocation a [error]
          agent a [error]
            model m [error]
    """)


async def test_session_open_error_fails_the_invocation():
    class UnavailableSessionService(InMemorySessionService):
        def open(self, key):
            raise ConnectionError("no database")

    runner = RecordingRunner(create_agent("a"), session_service=UnavailableSessionService())
    with pytest.raises(ConnectionError):
        await runner.run_turn()
    runner.assert_tree("invocation a [error]")


async def test_turn_can_start_without_a_message():
    agent = create_agent("a", say("hello"))
    runner = RecordingRunner(agent)
    turn = await runner.run(None, user_id="u", state={"topic": "tea"})
    assert {ctx.user_content for ctx in runner.monitor.contexts.values()} == {None}
    assert (await runner.load_session(turn.session_id)).state == {"topic": "tea"}
    assert_calls_have_responses(agent.model.requests[0].contents)


async def test_ask_reuses_one_session_and_run_creates_new_ones():
    agent = create_agent("a", say("one"), say("two"), say("three"))
    runner = Runner(agent)
    assert [await runner.ask("first"), await runner.ask("second")] == ["one", "two"]
    assert get_request_texts(agent) == ["first", "one", "second"]
    await runner.run(Content(role="user", parts=[Part(text="new")]), user_id="u")
    assert get_request_texts(agent) == ["new"]


def test_runner_is_reusable_across_event_loops():
    runner = Runner(create_tool_agent(add_numbers, {"a": 1}))

    async def run_concurrent_turns():
        return [turn.text for turn in await asyncio.gather(*(runner.run("x", session_id="s") for _ in range(2)))]

    for _ in range(2):
        assert runner.run_sync("x", session_id="s").text == "done"
        assert asyncio.run(run_concurrent_turns()) == ["done", "done"]


async def test_run_sync_in_a_running_loop_raises_runtime_error():
    with pytest.raises(RuntimeError, match=r"await runner\.run"):
        Runner(create_agent("a")).run_sync("x")


@pytest.mark.parametrize(
    ("options", "parameter_name"),
    [({"message": 5}, "message"), ({"user_id": 7}, "user_id"), ({"state": {"when": object()}}, "when")],
)
async def test_invalid_run_arguments_raise_before_the_session_is_created(options, parameter_name):
    runner = RecordingRunner(create_agent("a"))
    with pytest.raises(TypeError, match=parameter_name):
        await runner.run_turn(**options)
    assert await runner.load_session() is None


async def test_nested_turn_on_the_same_session_raises_session_busy_error():
    async def start_nested_turn(ctx: ToolContext):
        with pytest.raises(SessionBusyError, match="another session_id"):
            await runner.run_turn()
        return "rejected"

    runner = RecordingRunner(create_tool_agent(start_nested_turn))
    assert get_tool_results(await runner.run_turn()) == [{"result": "rejected"}]


async def test_completed_tool_results_persist_after_cancellation():
    blocking_tool = BlockingTool()

    async def make_payment(ctx: ToolContext):
        ctx.state["paid"] = True
        return "paid"

    agent = create_agent(
        "a", calls([("make_payment", {}), ("wait_for_release", {})]), say("back"), tools=[make_payment, blocking_tool]
    )
    runner = RecordingRunner(agent)
    turn = asyncio.create_task(runner.run_turn())
    await blocking_tool.started.wait()
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn
    runner.assert_tree("""
        invocation a [cancelled]
          agent a [cancelled]
            model m
            tool make_payment
            tool wait_for_release [cancelled]
    """)
    assert (await runner.run_turn()).text == "back"
    completed, interrupted = agent.model.requests[-1].contents[2].function_responses
    assert completed.response == {"result": "paid"}
    assert "interrupted" in interrupted.response["error"]
    assert (await runner.load_session()).state == {"paid": True}


CRASH_SCRIPT = """
import os, sys
from adktrace import DatabaseSessionService, LlmAgent, Runner
from adktrace.testing import ScriptedModel, call
async def exit_process(): os._exit(9)
agent = LlmAgent("a", ScriptedModel([call("exit_process")]), tools=[exit_process])
Runner(agent, "app", session_service=DatabaseSessionService(sys.argv[1])).run_sync("go", "u", "s", {"cart": [1]})
"""


async def test_session_is_usable_after_a_process_crash_in_a_tool(tmp_path):
    url = f"sqlite:///{tmp_path}/sessions.db"
    assert subprocess.run([sys.executable, "-c", CRASH_SCRIPT, url], check=False).returncode == 9
    agent = create_agent("a", say("back", finish_reason="length"))
    runner = RecordingRunner(agent, session_service=DatabaseSessionService(url))
    turn = await runner.run_turn()
    contents = agent.model.requests[0].contents
    assert [content.role for content in contents] == ["user", "model", "tool", "user"]
    assert_calls_have_responses(contents)
    session = await runner.load_session()
    assert session.events[-1] == turn.events[-1]
    with pytest.raises(TypeError, match="edit"):
        session.state["cart"].append(2)
    await runner.session_service.close()


async def test_memory_search_is_scoped_to_the_user():
    runner = RecordingRunner(create_tool_agent(load_memory, {"query": "parrot"}))
    await runner.run_turn("My parrot is called Polly")
    await runner.add_session_to_memory(user_id="u", session_id="s")
    [same_user], [other_user] = (
        get_tool_results(await runner.run_turn(session_id="t")),
        get_tool_results(await runner.run_turn(user_id="v")),
    )
    assert [memory["text"] for memory in same_user["memories"]] == ["My parrot is called Polly"]
    assert other_user == {"memories": []}


async def test_builder_has_a_method_for_every_option():
    options = {*inspect.signature(LlmAgent).parameters, *inspect.signature(Runner).parameters} - {"name", "agent"}
    assert {name.removeprefix("with_") for name in dir(AgentBuilder) if name.startswith("with_")} == options
    model = ScriptedModel([call("add_numbers", {"a": 1}), say("two")])
    builder = AgentBuilder.create("a").with_model(model).with_instruction("Add.").with_app_name("sums")
    runner = builder.with_tools(add_numbers).with_tools([load_memory]).build()
    assert (await runner.ask("1+1"), runner.app_name) == ("two", "sums")
    assert [tool.name for tool in model.requests[0].tools] == ["add_numbers", "load_memory"]


def test_every_public_name_is_importable():
    names = sorted(adktrace.__all__)
    assert [name for name in names if getattr(adktrace, name).__name__ != name] == ["TextSink"]  # An alias.
    assert dir(adktrace) == sorted(names)
    assert not hasattr(adktrace, "Runer")


def test_star_import_and_pydoc_work_without_extras():
    script = """
import pydoc, sys
sys.modules.update(dict.fromkeys(["asyncpg", "obstore", "mcp", "pydantic_ai"]))
from adktrace import *
assert Runner and DatabaseSessionService(":memory:")
assert "class Runner" in pydoc.render_doc("adktrace", renderer=pydoc.plaintext)
DatabaseSessionService("postgresql://127.0.0.1/db")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "line 7" in process.stderr
    assert "adktrace[database]" in process.stderr.splitlines()[-1]


def test_first_turn_imports_no_heavy_module_and_creates_no_directory(tmp_path):
    script = """
import sys, threading
from adktrace import LlmAgent, Runner
from adktrace.testing import ScriptedModel, call, say
async def add_numbers(a: int, b: int = 1): return a + b
LlmAgent("real", "gemini-2.5-flash")
model = ScriptedModel([call("add_numbers", {"a": 1}), say("hi")])
runner = Runner(LlmAgent("a", model, tools=[add_numbers]))
assert runner.run_sync("x").events[1].content.function_responses[0].response == {"result": 2}
loaded = {"grpc", "fastapi", "httpx", "sqlalchemy", "opentelemetry", "pydantic", "pydantic_ai"} & set(sys.modules)
assert not loaded and threading.active_count() == 1 and not __import__("os").listdir("."), loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
