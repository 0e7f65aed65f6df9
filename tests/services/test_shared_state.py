"""Concurrent writes to `user:` and `app:` keys are merged, or fail with StateConflictError."""

import asyncio
import json
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from adktrace import (
    BaseAgent,
    InMemorySessionService,
    LlmAgent,
    ParallelAgent,
    Runner,
    StateConflictError,
    ToolContext,
)
from adktrace.core.snapshot import ABSENT
from adktrace.services.sql.backend import SqlExecutor
from adktrace.services.state_merge import StateBase, merge_write
from adktrace.testing import ScriptedModel, call, calls, say
from tests.services.helpers import KEY, append_events, build_event, list_tool_results

CONFLICT = object()
OTHER_KEY = KEY._replace(session_id="other")


class FunctionAgent(BaseAgent):
    def __init__(self, function, name="app"):
        super().__init__(name)
        self.function = function

    async def run(self, ctx):
        await self.function(ctx)


async def write_from_other_session(sessions, values):
    await append_events(sessions, build_event(state_delta=values), key=OTHER_KEY)


def create_tool_runner(sessions, tools, *responses, **options):
    agent = LlmAgent("app", ScriptedModel([*responses, say("Done.")], repeat=True), tools=tools)
    return Runner(agent, session_service=sessions, **options)


@pytest.mark.parametrize(
    ("base", "written", "stored", "expected"),
    [
        (StateBase([1]), [1, 2], [1, 3], [1, 3, 2]),
        (StateBase([1]), [1, 2], [1, 2], [1, 2, 2]),
        (StateBase(ABSENT), [1], [2], [2, 1]),
        (StateBase(ABSENT, ["header"]), ["header", 1], ["header", 2], ["header", 2, 1]),
        (StateBase(ABSENT, {"n": 0, "a": []}), {"n": 0, "a": [1]}, {"n": 1, "a": [2]}, {"n": 1, "a": [2, 1]}),
        (StateBase({"a": 1, "b": 1}), {"b": 1}, {"a": 1, "b": 2, "c": 3}, {"b": 2, "c": 3}),
        (StateBase({}), {"a": {"x": [1]}}, {"a": {"x": [2], "y": 0}}, {"a": {"x": [2, 1], "y": 0}}),
        (StateBase({"a": 1}), {"a": True}, {"a": 1, "b": 2}, {"a": True, "b": 2}),
        (StateBase([1]), [1], ABSENT, ABSENT),
        (StateBase(1), ABSENT, ABSENT, ABSENT),
        (StateBase(0), 1, 1, CONFLICT),
        (StateBase(ABSENT, 0), 1, 1, CONFLICT),
        (StateBase(ABSENT, "mine"), "mine", "theirs", CONFLICT),
        (StateBase({"n": 0}), {"n": 1}, {"n": 1}, CONFLICT),
        (StateBase([1]), [1, 2], [], CONFLICT),
        (StateBase([1]), [], [1, 2], CONFLICT),
        (StateBase([1]), [1, 2], ABSENT, CONFLICT),
        (StateBase([1]), ABSENT, [1, 2], CONFLICT),
        (StateBase(ABSENT), [1], {"a": 1}, CONFLICT),
    ],
)
def test_merge_rules(base, written, stored, expected):
    if expected is CONFLICT:
        with pytest.raises(StateConflictError, match=r'state\["user:k"\]'):
            merge_write("user:k", base, written, stored)
    else:
        assert repr(merge_write("user:k", base, written, stored)) == repr(expected)


@pytest.mark.parametrize("key", ["user:cart", "app:cart"])
async def test_writing_turn_sees_merged_value(sessions, peer, key):
    async def append_items(ctx):
        stale_cart = ctx.state.get(key, [])
        await write_from_other_session(peer, {key: ["other"]})
        ctx.state[key] = [*stale_cart, 1]
        await ctx.emit("first")
        ctx.state[key] = [*stale_cart, 1, 2]
        await ctx.emit(json.dumps(ctx.state[key]))

    result = await Runner(FunctionAgent(append_items), session_service=sessions).run("Go", *KEY[1:])
    session = await peer.get(KEY)
    assert json.loads(result.text) == session.state[key] == ["other", 1, 2]
    assert result.events == list(session.events[1:])
    assert result.events[0].state_delta == {key: ["other", 1]}


async def test_write_and_delete_without_read_replace(sessions, peer):
    async def replace_values(ctx):
        await write_from_other_session(peer, {"user:a": [1], "user:b": 2})
        ctx.state["user:a"] = [2]
        assert ctx.state["user:a"] == [2]
        del ctx.state["user:b"]

    await write_from_other_session(peer, {"user:b": 1})
    await Runner(FunctionAgent(replace_values), session_service=sessions).run("Go", *KEY[1:])
    assert (await peer.get(KEY)).state == {"user:a": [2]}


@pytest.mark.parametrize("read_state", [lambda state: state, lambda state: state.to_dict()])
async def test_conflict_outside_tool_fails_turn_and_stores_nothing(sessions, peer, read_state):
    async def increment_count(ctx):
        ctx.state["user:count"] = read_state(ctx.state).get("user:count", 0) + 1
        ctx.state["counted"] = True
        await write_from_other_session(peer, {"user:count": 1})
        await ctx.emit("Counted.")

    with pytest.raises(StateConflictError) as error_info:
        await Runner(FunctionAgent(increment_count), session_service=sessions).run("Go", *KEY[1:])
    session = await peer.get(KEY)
    assert error_info.value.keys == ("user:count",)
    assert (session.state, [event.text for event in session.events]) == ({"user:count": 1}, ["Go"])


async def test_conflict_fails_only_its_tool_step_and_retry_succeeds(sessions, peer):
    steps = []

    async def buy_item(ctx: ToolContext) -> int:
        """Buy an item."""
        credits = ctx.state["user:credits"] = ctx.state["user:credits"] - 1
        with ctx.state.edit("items", default=[]) as items:
            items.append("tea")
        if credits == 9:
            await write_from_other_session(peer, {"user:credits": 5, "user:log": ["other"]})
        return credits

    async def log_visit(ctx: ToolContext) -> str:
        """Log the visit."""
        with ctx.state.edit("user:log", default=[]) as log:
            log.append("visit")
        return "logged"

    both_calls = calls([("buy_item", {}), ("log_visit", {})])
    monitor = SimpleNamespace(on_end=lambda ctx, step: steps.append(step))
    runner = create_tool_runner(sessions, [buy_item, log_visit], both_calls, call("buy_item"), monitors=[monitor])
    await write_from_other_session(peer, {"user:credits": 10})
    failed, logged, retried = list_tool_results(await runner.run("Go", *KEY[1:]))
    assert failed["error"].startswith("StateConflictError")
    assert (logged, retried) == ({"result": "logged"}, {"result": 4})
    assert [(step.name, step.error.type) for step in steps if step.error] == [("buy_item", "StateConflictError")]
    assert (await peer.get(KEY)).state == {"user:credits": 4, "user:log": ["other", "visit"], "items": ["tea"]}


async def test_parallel_branches_of_agent_tool_store_their_writes():
    async def append_name(ctx):
        with ctx.state.edit("user:names", default=[]) as names:
            names.append(ctx.agent_name)

    team = ParallelAgent("team", sub_agents=[FunctionAgent(append_name, name) for name in "ab"])
    runner = create_tool_runner(None, [team], call("team", {"request": "Go"}))
    await runner.run("Go", *KEY[1:])
    assert (await runner.session_service.get(KEY)).state == {"user:names": ["a", "b"]}


async def test_merge_adds_no_commit(url, create_service, monkeypatch):
    sessions, statements, execute_statement = create_service(url), [], SqlExecutor.execute_statement

    async def record_statement(sql, statement, /, **params):
        statements.append(statement)
        return await execute_statement(sql, statement, **params)

    async def append_item(key: str, ctx: ToolContext) -> None:
        """Append an item."""
        ctx.state[key] = [*ctx.state.get(key, []), 1]

    await sessions.get(KEY)
    monkeypatch.setattr(SqlExecutor, "execute_statement", record_statement)
    counts = []
    for key in ("items", "user:items"):
        await create_tool_runner(sessions, [append_item], call("append_item", {"key": key})).run("Go")
        counts.append((len(statements), statements.count("COMMIT")))
        statements.clear()
    assert counts[0] == counts[1]


async def test_custom_service_without_merge_stores_last_write():
    class CustomService(InMemorySessionService):
        @asynccontextmanager
        async def open(self, key):
            async with super().open(key) as session:
                yield SimpleNamespace(state=session.state, events=(), unreported_tasks=(), append=session.append)

    async def increment_count(ctx):
        ctx.state["user:count"] = ctx.state.get("user:count", 0) + 1

    runner = Runner(FunctionAgent(increment_count), session_service=CustomService())
    for _ in range(2):
        await runner.run("Go", *KEY[1:])
    assert (await runner.session_service.get(KEY)).state == {"user:count": 2}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("branch_names", ["x", "xy"])
async def test_every_acknowledged_write_is_stored_once(sessions, peer, branch_names, seed):
    """Sessions, parallel branches and parallel calls write concurrently, with random delays."""
    rng, counted_labels = random.Random(seed), set()

    async def write_label(label: str, ctx: ToolContext) -> dict:
        """Append the label, and increment the counter in half of the calls."""
        await asyncio.sleep(rng.random() / 200)
        with ctx.state.edit("app:data", default={}) as data:
            data.setdefault("log", []).append(label)
            data[label] = True
        if rng.random() < 0.5:
            counted_labels.add(label)
            ctx.state["user:count"] = ctx.state.get("user:count", 0) + 1
        await asyncio.sleep(rng.random() / 200)
        return {"label": label}

    def create_branch(name):
        responses = [
            calls([("write_label", {"label": f"{name}{index}{suffix}"}) for suffix in "ab"]) for index in range(3)
        ]
        return LlmAgent(name, ScriptedModel([*responses, say("Done.")]), tools=[write_label])

    async def run_session(index):
        root = ParallelAgent("app", sub_agents=[create_branch(f"{name}{index}") for name in branch_names])
        return await Runner(root, session_service=(sessions, peer)[index // 3]).run("Go", "ada", str(index))

    results = [item for turn in await asyncio.gather(*map(run_session, range(6))) for item in list_tool_results(turn)]
    acknowledged = [result for result in results if "label" in result]
    state = (await sessions.get(KEY._replace(session_id="0"))).state
    labels = sorted(result["label"] for result in acknowledged)
    assert 0 < len(acknowledged) < len(results) == 36 * len(branch_names)
    assert all(result["error"].startswith("StateConflictError") for result in results if "label" not in result)
    stored_labels, expected_count = sorted(state["app:data"]["log"]), len(counted_labels.intersection(labels))
    assert stored_labels == sorted(state["app:data"].keys() - {"log"})
    if branch_names == "x":
        assert (stored_labels, state["user:count"]) == (labels, expected_count)
    else:
        # A branch's event also commits the other branch's changes of the same key, and that call may still fail.
        assert set(stored_labels) >= set(labels)
        assert expected_count <= state["user:count"] <= len(counted_labels)


async def test_processes_lose_no_update(url, create_service, spawn_process):
    processes = [spawn_process("update_shared_state", url, name) for name in "ab"]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.close()
    success_counts = [int(process.stdout.readline()) for process in processes]
    state = (await create_service(url).get(KEY._replace(session_id="a0"))).state
    assert sorted(state["user:log"]) == [f"{name}{index}" for name in "ab" for index in range(10)]
    assert state["user:count"] == sum(success_counts)
