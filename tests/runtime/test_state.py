import asyncio
import json
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace import AgentTool, ReadonlyContext, TemplateError, ToolContext
from adktrace.core.steps import StateChange
from adktrace.testing import call, calls, fail, say
from tests.runtime.helpers import RecordingRunner, create_agent, create_tool_agent, get_tool_results


async def test_key_prefix_selects_the_scope_and_temp_keys_are_not_persisted():
    async def write_state(ctx: ToolContext):
        ctx.state.update({"app:a": 1, "user:b": 2, "c": 3, "temp:d": 4})

    def build_instruction(ctx):
        return json.dumps(ctx.state)

    agent = create_agent("a", call("write_state"), *[say("ok")] * 4, tools=[write_state], instruction=build_instruction)
    runner = RecordingRunner(agent)
    for options in ({"state": {"temp:e": 5}}, {}, {"session_id": "t"}, {"user_id": "v"}):
        await runner.run_turn(**options)
    assert [set(json.loads(request.instruction)) for request in agent.model.requests[1:]] == [
        {"app:a", "user:b", "c", "temp:d", "temp:e"},
        {"app:a", "user:b", "c"},
        {"app:a", "user:b"},
        {"app:a"},
    ]
    assert "temp:" not in repr(await runner.load_session())


async def test_snapshot_is_deeply_immutable_and_unaffected_by_later_writes():
    contexts = []

    async def write_state(ctx: ToolContext):
        with ctx.state.edit("cart") as cart:
            cart["items"].append("tea")

    await RecordingRunner(create_tool_agent(write_state, instruction=lambda ctx: contexts.append(ctx) or "")).run_turn(
        state={"cart": {"items": []}}
    )
    assert [type(ctx) for ctx in contexts] == [ReadonlyContext] * 2
    assert [json.dumps(ctx.state) for ctx in contexts] == ['{"cart": {"items": []}}', '{"cart": {"items": ["tea"]}}']
    for ctx in contexts:
        with pytest.raises(TypeError):
            ctx.state["cart"] = 1
        with pytest.raises(TypeError, match="read-only"):
            ctx.state.set("cart", 1)
        with pytest.raises(TypeError, match="read-only"):
            ctx.state.edit("cart", default={})
        with pytest.raises(TypeError):
            ctx.state["cart"]["items"].append(1)


def test_in_place_mutation_raises_type_error():
    state, original = ToolContext.allow_all().state, [1]
    state["list"] = original
    original.append(2)
    with pytest.raises(TypeError, match=r'edit\("list"\)'):
        state["list"].append(3)
    with pytest.raises(TypeError, match=r'edit\("new"\)'):
        state.setdefault("new", []).append(3)
    with pytest.raises(TypeError, match="when"):
        state.set("when", object())
    with pytest.raises(KeyError, match="default="), state.edit("absent"):
        pass
    with pytest.raises(ZeroDivisionError), state.edit("list") as items:
        items.extend([5, 1 / 0])
    assert state.to_dict() == {"list": [1], "new": []}


async def test_integer_too_large_for_json_fails_only_the_tool_call():
    def compute_max_integer(bits: int):
        return 2**bits - 1

    script = calls([("compute_max_integer", {"bits": 14_284}), ("compute_max_integer", {"bits": 14_285})]), say("ok")
    longest, too_long = json.loads(
        json.dumps(
            get_tool_results(await RecordingRunner(create_agent("a", *script, tools=[compute_max_integer])).run_turn())
        )
    )
    assert longest == {"result": 2**14_284 - 1}
    assert "4,300 digits" in too_long["error"]
    with pytest.raises(TypeError, match=r'state\["n"\].*digits'):
        ToolContext.allow_all().state["n"] = [-(10**4300)]


async def test_parallel_tool_calls_persist_all_state_changes():
    async def append_entry(n: int, ctx: ToolContext):
        ctx.state[f"key{n}"] = n
        with ctx.state.edit("log", default=[]) as log:
            await asyncio.sleep(0)
            log.append(n)

    def append_ticks(ctx: ToolContext):
        for _ in range(50):
            with ctx.state.edit("ticks", default=[]) as ticks:
                ticks.append(1)

    tool_calls = [("append_entry", {"n": n}) for n in range(3)] + [("append_ticks", {})] * 4
    runner = RecordingRunner(create_agent("a", calls(tool_calls), say("ok"), tools=[append_entry, append_ticks]))
    await runner.run_turn()
    assert (await runner.load_session()).state == {
        "key0": 0,
        "key1": 1,
        "key2": 2,
        "log": [0, 1, 2],
        "ticks": [1] * 200,
    }


async def test_step_records_only_its_own_state_changes():
    async def write_state(ctx: ToolContext):
        ctx.state["n"] = 2
        ctx.state["n"] = 3
        del ctx.state["old"]

    runner = RecordingRunner(create_tool_agent(write_state, output_key="reply"))
    await runner.run_turn(state={"n": 1, "old": "x"})
    assert {step.kind: step.state_changes for step in runner.monitor.steps if step.state_changes} == {
        "invocation": (StateChange("n", None, 1, added=True), StateChange("old", None, "x", added=True)),
        "tool": (StateChange("n", 1, 3), StateChange("old", "x", removed=True)),
        "agent": (StateChange("reply", None, "done", added=True),),
    }


async def test_writes_persist_after_a_failed_turn_and_later_writes_raise():
    contexts = []

    def write_state(ctx):
        ctx.state["tried"] = True
        contexts.append(ctx)

    runner = RecordingRunner(create_agent("a", fail(RuntimeError()), before_agent_callback=write_state))
    with pytest.raises(RuntimeError):
        await runner.run_turn()
    assert (await runner.load_session()).state == {"tried": True}
    with pytest.raises(RuntimeError, match="after its turn ended"):
        contexts[0].state["late"] = 1


async def test_agent_tool_shares_state_and_discards_its_temp_keys():
    def copy_temp_key(ctx):
        ctx.state.update({"copied": ctx.state["temp:outer"], "temp:inner": 1})

    async def read_state(ctx: ToolContext):
        return dict(ctx.state)

    inner = AgentTool(create_agent("b", say("x"), before_agent_callback=copy_temp_key))
    runner = RecordingRunner(
        create_agent("a", call("b", {"request": "go"}), call("read_state"), say("ok"), tools=[inner, read_state])
    )
    assert get_tool_results(await runner.run_turn(state={"temp:outer": 7}))[1] == {"copied": 7, "temp:outer": 7}
    assert (await runner.load_session()).state == {"copied": 7}


async def test_monitored_write_does_not_copy_the_state():
    peak_bytes = []

    async def write_state(ctx: ToolContext):
        tracemalloc.start()
        ctx.state.update({"n": len(peak_bytes), "temp:n": 1})
        await ctx.list_artifacts()
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    runner, large_state = (
        RecordingRunner(create_tool_agent(write_state)),
        {f"key{number}": number for number in range(50_000)},
    )
    await runner.run_turn(state=large_state)
    await runner.run_turn()
    assert peak_bytes[-1] < sys.getsizeof(large_state) / 4
    assert runner.monitor.contexts[runner.monitor.steps[-1].id].state == large_state | {"n": 1, "temp:n": 1}


keys = st.sampled_from(["a", "b", "user:a", "app:a", "temp:a"])


@given(st.lists(st.lists(st.tuples(keys, st.none() | st.integers()), max_size=6), min_size=1, max_size=3))
def test_state_behaves_as_a_dict_across_turns(turns):
    expected, pending = {}, list(turns)

    async def apply_changes(ctx: ToolContext):
        for key, value in pending.pop(0):
            for target in (ctx.state, expected):
                target.pop(key, None) if value is None else target.update({key: value})
            assert dict(ctx.state) == expected

    async def run_turns():
        runner = RecordingRunner(create_tool_agent(apply_changes))
        for _ in turns:
            assert get_tool_results(await runner.run_turn()) == [{"result": None}]
            assert runner.monitor.contexts[runner.monitor.steps[-1].id].state == expected
            expected.pop("temp:a", None)
            assert (await runner.load_session()).state == expected

    asyncio.run(run_turns())


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Help {user:name}{absent?}.", "Help Ada."),
        ("{tags} {artifact.user:none.txt?}", '["é", 1] '),
        ('{"a": {"b": 1}} {} {1} {{name}}', '{"a": {"b": 1}} {} {1} {name}'),
        ("{nested}", "{user:name}"),
    ],
)
async def test_instruction_template_substitutes_placeholders(template, expected):
    agent = create_agent("a", say("ok"), instruction=template)
    await RecordingRunner(agent).run_turn(state={"user:name": "Ada", "tags": ["é", 1], "nested": "{user:name}"})
    assert agent.model.requests[0].instruction == expected


@pytest.mark.parametrize("name", ["topic", "artifact.notes.txt"])
async def test_missing_placeholder_raises_template_error(name):
    with pytest.raises(TemplateError, match=rf"\{{{name}\?\}}"):
        await RecordingRunner(create_agent("a", instruction=f"{{{name}}}")).run_turn()
