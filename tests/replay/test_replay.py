import asyncio
import json
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel

from adktrace import (
    BaseAgent,
    Blob,
    Compaction,
    Content,
    FunctionTool,
    LlmAgent,
    McpToolset,
    ModelError,
    ParallelAgent,
    Part,
    Permissions,
    Plugin,
    RetryPolicy,
    RunConfig,
    Runner,
    SequentialAgent,
    ToolAccess,
    ToolContext,
    WebAccess,
)
from adktrace.testing import ScriptedModel, call, fail, replay_turn, say
from adktrace.testing.replay import step_order
from tests.durable_turns.helpers import BLOCK, IDS, LOOK_UP, REFUND, Shop, approve_and_resume, create_runner
from tests.mcp_tools.conftest import SERVER_COMMAND
from tests.replay.helpers import assert_replays, cancel_turn, record_turn, reload_recording


def create_agent(*script, name="a", instruction="", **options):
    return LlmAgent(name, ScriptedModel(script), instruction, **options)


async def test_a_turn_replays_on_the_state_and_history_of_its_start(sessions, tmp_path):
    shop = Shop()
    agent = shop.create_agent([LOOK_UP, REFUND], instruction="{user:plan} {lookups?}")
    runner = Runner(agent, session_service=sessions)
    await runner.run("chat", **IDS, state={"user:plan": "basic"})
    result = await runner.run("go", **IDS, state={"note": 1})
    await runner.run("chat", **IDS, state={"user:plan": "gold"})
    session, request_count = await runner.get_session(**IDS), len(agent.model.requests)

    recording = reload_recording(await runner.export_turn(result.turn_id), tmp_path)
    report = await assert_replays(runner, recording)

    assert recording.document["state"] == {"user:plan": "basic"}
    assert (report.result.text, report.result.usage) == (result.text, result.usage)
    assert (shop.effects, len(agent.model.requests)) == (["look_up", "refund 5"], request_count)
    assert await runner.get_session(**IDS) == session
    with pytest.raises(KeyError, match="no journal of the turn"):
        await runner.export_turn(result.turn_id, user_id="another")


async def test_a_changed_instruction_is_a_diff():
    recording = await record_turn(Runner(create_agent(say("hi"), instruction="Be brief.\nBe kind.")))
    report = await replay_turn(create_agent(instruction="Be brief.\nBe rude."), recording)
    assert str(report).split("\n") == [
        "Divergence in instruction at agent a > model call 1:",
        *("--- recorded", "+++ replayed", "@@ -1,2 +1,2 @@", " Be brief.", "-Be kind.", "+Be rude."),
    ]
    assert report.result.text == "hi"


async def test_plugins_run_from_a_runner_or_the_argument():
    class Suffix(Plugin):
        def before_model_callback(self, ctx, request):
            request.instruction += "!"

    runner = Runner(create_agent(say("hi")), plugins=[Suffix()])
    recording = await record_turn(runner)
    await assert_replays(runner, recording)
    await assert_replays(runner.agent, recording, plugins=[Suffix()])
    assert (await replay_turn(runner.agent, recording)).divergence.field == "instruction"


async def test_changed_routing_stops_at_the_unrecorded_model_call():
    first, second = create_agent(say("1"), name="first"), create_agent(say("2"), name="second")
    recording = await record_turn(Runner(SequentialAgent("root", sub_agents=[first])))
    report = await replay_turn(SequentialAgent("root", sub_agents=[second]), recording)
    divergence = report.divergence
    assert (divergence.field, report.result, report.error) == ("step", None, None)
    assert divergence.expected == "agent root > agent first > model call 1"
    assert divergence.actual == "agent root > agent second > model call 1"


async def test_output_validation_runs():
    class Answer(BaseModel):
        count: int

    agent = create_agent(say("no"), say('{"count": 2}'), output_schema=Answer)
    recording = await record_turn(Runner(agent))
    assert (await assert_replays(agent, recording)).result.output == Answer(count=2)
    report = await replay_turn(create_agent(output_schema=Answer, output_retries=0), recording)
    assert "OutputValidationError" in report.divergence.actual


async def test_a_skipped_tool_has_no_result_to_replay():
    shop = Shop()
    recording = await record_turn(Runner(shop.create_agent(REFUND, before_tool_callback=lambda ctx, call: "blocked")))
    divergence = (await replay_turn(shop.create_agent(), recording)).divergence
    assert (divergence.field, divergence.expected, shop.effects) == ("result", {"result": "blocked"}, [])


async def test_a_live_model_gets_the_results_of_matching_calls_only():
    shop = Shop()
    recording = await record_turn(Runner(shop.create_agent([LOOK_UP, REFUND])))
    await assert_replays(shop.create_agent([LOOK_UP, REFUND]), recording, live_model=True)
    agent = shop.create_agent(REFUND, ("refund", {"amount": 6}))
    report = await replay_turn(agent, recording, live_model=True)
    matching, other = agent.model.get_results()
    assert (matching, report.divergence.field, report.result.text) == ({"result": "refunded 5"}, "tool_call", "done")
    assert "no result for this call of refund" in other["error"]
    assert shop.effects == ["look_up", "refund 5"]


async def test_an_approval_does_not_cover_a_live_call_with_other_arguments():
    shop = Shop()
    permissions = Permissions(
        ask=[ToolAccess("refund")], prompter=lambda request: shop.effects.append("prompt") or True
    )
    recording = await record_turn(Runner(shop.create_agent(REFUND), permissions=permissions))
    await assert_replays(shop.create_agent(), recording, live_tools=["refund"])
    runner = Runner(shop.create_agent(("refund", {"amount": 5000})), permissions=permissions)
    for subject in (runner, runner.agent):
        await replay_turn(subject, recording, live_tools=["refund"], live_model=True)
    assert shop.effects == ["prompt", "refund 5", "refund 5"]


async def test_a_denial_replays_and_a_changed_rule_diverges():
    agent, permissions = Shop().create_agent(REFUND), Permissions(deny=[ToolAccess("refund")])
    denied, allowed = await record_turn(Runner(agent, permissions=permissions)), await record_turn(Runner(agent))
    await assert_replays(agent, denied)
    assert (await replay_turn(Runner(agent), denied)).divergence.field == "result"
    assert "denied" in (await replay_turn(Runner(agent, permissions=permissions), allowed)).divergence.actual["error"]


async def test_an_unknown_live_tool_is_rejected():
    agent = Shop().create_agent()
    with pytest.raises(ValueError, match=r"unknown tool 'refnud'\. The tools are: look_up, refund\."):
        await replay_turn(agent, await record_turn(Runner(agent)), live_tools=["refnud"])


async def test_retries_and_the_fallback_replay_without_their_delays():
    error = ModelError("Overloaded.", retryable=True, status=529)
    fallback = ScriptedModel([fail(error), fail(error)])
    recording = await record_turn(
        Runner(create_agent(fail(error), fail(error), fallback_model=fallback, retry=RetryPolicy(2, 0)))
    )
    agent = create_agent(fallback_model=ScriptedModel([]), retry=RetryPolicy(2, 3600, 3600))
    report = await assert_replays(agent, recording)
    assert (type(report.error).__name__, report.error.status, report.result) == ("ModelError", 529, None)
    assert (await replay_turn(create_agent(retry=RetryPolicy(2, 0)), recording)).divergence.field == "step"


async def test_a_recorded_tool_error_has_its_class():
    class OrderMissingError(LookupError):
        pass

    def find_order():
        raise OrderMissingError("A1")

    def describe_error(ctx, call, error):
        return "missing" if isinstance(error, OrderMissingError) else None

    agent = create_agent(call("find_order"), say("no"), tools=[find_order], on_tool_error_callback=describe_error)
    await assert_replays(agent, await record_turn(Runner(agent)))


@pytest.mark.parametrize("plan", [[BLOCK], [LOOK_UP, [BLOCK, REFUND]]])
@pytest.mark.parametrize("is_idempotent", [False, True])
async def test_a_cancelled_turn_and_its_resume_replay(sessions, plan, is_idempotent):
    shop = Shop()
    agent = shop.create_agent(*plan, tools=[FunctionTool(shop.block, idempotent=is_idempotent)])
    runner = Runner(agent, session_service=sessions)
    turn_id = await cancel_turn(runner, shop.is_blocked)
    assert (await assert_replays(agent, await runner.export_turn(turn_id, **IDS))).result is None
    await runner.resume(turn_id, **IDS)
    effects = list(shop.effects)
    assert (await assert_replays(agent, await runner.export_turn(turn_id, **IDS))).result.text == "done"
    assert shop.effects == effects


async def test_a_turn_that_was_cancelled_in_a_hanging_callback_replays(monkeypatch):
    monkeypatch.setattr(step_order, "STALL_TIMEOUT_SECONDS", 0.05)
    is_blocked = asyncio.Event()

    async def block_forever(ctx):
        is_blocked.set()
        await asyncio.Event().wait()

    runner = Runner(create_agent(say("hi"), after_agent_callback=block_forever))
    recording = await runner.export_turn(await cancel_turn(runner, is_blocked))
    assert (await assert_replays(runner, recording)).result is None


async def test_a_failed_branch_cancels_its_sibling_as_in_the_original():
    slow, failing = create_agent(say("late", delay=60), name="slow"), create_agent(fail(OSError("x"), delay=0.01))
    agent = ParallelAgent("root", sub_agents=[slow, failing])
    assert isinstance((await assert_replays(agent, await record_turn(Runner(agent)))).error, OSError)


async def test_a_call_that_completed_while_a_sibling_failed_is_no_divergence():
    failing = create_agent(fail(OSError("x"), delay=0.01), name="failing")

    async def finish_late():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "finished"

    agent = ParallelAgent("root", sub_agents=[create_agent(call("finish_late"), tools=[finish_late]), failing])
    recording = await record_turn(Runner(agent))
    assert "finished" in [step.get("result", {}).get("result") for step in recording.document["parts"][0]["steps"]]
    assert isinstance((await assert_replays(agent, recording)).error, OSError)


async def test_the_timeout_of_a_custom_agent_replays():
    class TimeoutAgent(BaseAgent):
        async def run(self, ctx):
            try:
                await asyncio.wait_for(ctx.run(self.sub_agents[0]), 0.05)
            except TimeoutError:
                return "timeout"

    agent = TimeoutAgent("root", sub_agents=[create_agent(say("late", delay=60))])
    assert (await assert_replays(agent, await record_turn(Runner(agent)))).result.text == "timeout"


@pytest.mark.parametrize("is_allowed", [True, False])
@pytest.mark.parametrize("tool_call", [REFUND, ("fetch", {}), ("worker", {"request": "go"})])
async def test_a_resumed_turn_replays_with_the_turns_in_between(sessions, tmp_path, tool_call, is_allowed):
    async def fetch(ctx: ToolContext):
        return await ctx.request_permission(WebAccess("https://shop.test/orders"))

    shop = Shop()
    worker = shop.create_agent(REFUND, name="worker")
    agent = shop.create_agent([LOOK_UP, tool_call], tools=[fetch, worker], instruction="{note?}")
    runner = create_runner(agent, sessions)
    turn_id = (await runner.run("go", **IDS)).turn_id
    assert (await assert_replays(agent, await runner.export_turn(turn_id))).result.status == "suspended"
    await runner.run("chat", **IDS, state={"note": "later"})
    await approve_and_resume(runner, is_allowed)

    recording = reload_recording(await runner.export_turn(turn_id), tmp_path)
    for subject in (agent, runner):
        assert (await assert_replays(subject, recording)).result.text == "done"
    await assert_replays(agent, recording, live_tools=["fetch", "refund"])
    changed = shop.create_agent(tools=[fetch, worker], instruction="")
    assert (await replay_turn(changed, recording)).divergence.expected == "later"


async def test_compaction_replays():
    agent = LlmAgent("a", ScriptedModel([say("text")], repeat=True), compaction=Compaction(4, 1))
    runner = Runner(agent)
    recordings = [await record_turn(runner) for _ in range(4)]
    assert "/summary" in json.dumps(recordings[2].document)
    for recording in recordings:
        await assert_replays(agent, recording)


async def test_uploads_artifacts_and_memory_replay_at_their_recorded_versions(sessions, tmp_path):
    class Reader(BaseAgent):
        async def run(self, ctx):
            data = (await ctx.load_artifact("scan.bin")).as_bytes()
            version = await ctx.save_artifact("notes", Part("new"))
            memories = [memory.text for memory in await ctx.search_memory("parrot")]
            return f"{data} {version} {await ctx.list_artifacts()} {memories} {await ctx.load_artifact('none')}"

    agent = SequentialAgent("root", sub_agents=[create_agent(say("hi"), instruction="{artifact.notes}"), Reader("b")])
    runner = Runner(agent, session_service=sessions)
    await Runner(create_agent(say("ok")), "root", session_service=sessions).run("my parrot", **IDS)
    await runner.add_session_to_memory(**IDS)
    for name in ("notes", "notes", "unread"):
        await runner.save_artifact(name, Part("old"), **IDS)
    message = Content("user", [Part(inline_data=Blob(b"\xff\x00", name="scan.bin"))])
    recording = await record_turn(runner, message, config=RunConfig(save_input_blobs_as_artifacts=True))

    report = await assert_replays(runner, reload_recording(recording, tmp_path))
    assert report.result.text == r"b'\xff\x00' 2 ['notes', 'scan.bin', 'unread'] ['my parrot'] None"
    assert await runner.load_artifact("notes", 3, **IDS) is None


async def test_mcp_tools_replay_without_their_server():
    async with Runner(
        create_agent(call("add_numbers", {"a": 1, "b": 2}), say("3"), tools=[toolset := create_toolset()])
    ) as runner:
        recording = await record_turn(runner)
    await assert_replays(create_agent(tools=[McpToolset(command=["adktrace-missing-server"])]), recording)
    await assert_replays(create_agent(tools=[toolset]), recording, live_tools=["add_numbers"])


def create_toolset():
    return McpToolset(command=SERVER_COMMAND, args=["stdio"])


async def test_a_background_task_is_not_started_and_its_report_is_replayed():
    worker = create_agent(say("found"), name="worker", background=True)
    agent = create_agent(call("worker", {"request": "go"}), say("started"), say("reported"), tools=[worker])
    runner = Runner(agent)
    first = await record_turn(runner)
    await runner.close()
    second = await record_turn(runner, None, state={"note": 1})
    assert second.document["task_reports"]
    for recording in (first, second):
        await assert_replays(runner, recording)
    assert len(worker.model.requests) == 1


@pytest.mark.parametrize("key_values", [([1], [2]), ("mine", "theirs")])
async def test_a_concurrent_write_of_another_session_replays(sessions, key_values):
    own_value, other_value = key_values

    async def write_value(ctx: ToolContext):
        ctx.state.get("user:value", type(own_value)())
        await Runner(create_agent(say("ok")), session_service=sessions).run("x", "u", state={"user:value": other_value})
        ctx.state["user:value"] = own_value

    agent = create_agent(call("write_value"), say("ok"), tools=[write_value], instruction="{user:value?}")
    recording = await record_turn(Runner(agent, session_service=sessions))
    assert {"merge", "conflict"} & {step["kind"] for step in recording.document["parts"][0]["steps"]}
    await assert_replays(agent, recording)


async def test_generated_ids_and_timestamps_are_no_divergence():
    def write_state(ctx):
        ctx.state["seen"] = [time.time(), time.time_ns(), str(uuid.uuid4()), ctx.invocation_id]

    def build_instruction(ctx):
        return f"It is {datetime.now(UTC)} in the turn {ctx.turn_id}. Orders ship on {ship_date}."

    ship_date = "2020-01-01"
    agent = create_agent(say("hi"), instruction=build_instruction, before_agent_callback=write_state)
    recording = await record_turn(Runner(agent))
    await assert_replays(agent, recording)
    ship_date = "2020-01-02"
    assert (await replay_turn(agent, recording)).divergence.field == "instruction"


async def test_temp_values_are_not_stored_and_are_no_divergence(sessions):
    def write_draft(ctx: ToolContext):
        ctx.state["temp:draft"], ctx.state["temp:unused"] = "two words", "never stored"

    agent = create_agent(call("write_draft"), say("ok"), tools=[write_draft], instruction="{temp:tone} {temp:draft?}.")
    recording = await record_turn(Runner(agent, session_service=sessions), state={"temp:tone": "calm"})
    assert "never stored" not in json.dumps(recording.document)
    assert (await assert_replays(agent, recording)).unknown_keys == ["temp:draft", "temp:tone", "temp:unused"]
    report = await replay_turn(agent, recording, state={"temp:tone": "loud"})
    assert report.divergence.actual == "loud ."
    assert "temp:draft" in str(report)


async def test_credentials_are_masked_and_are_no_divergence():
    api_key, secrets = "sk-proj-" + "a1B2" * 8, ["correct horse", "hunter2hunter", "48151623", "cookie-value"]

    def log_in(password: str, ctx: ToolContext):
        ctx.state["session_token"] = "hunter2hunter"
        return {"credentials": {"passcode": 48151623, "note": "correct horse"}, "cookies": ["cookie-value"]}

    def build_instruction(ctx):
        state = ctx.state
        return f"Use {api_key}, {state['credentials']['db']}, {state['pwd']} and {state.get('session_token')}."

    first = create_agent(
        call("log_in", {"password": "correct horse"}), say("ok"), tools=[log_in], instruction=build_instruction
    )
    agent = SequentialAgent("root", sub_agents=[first, create_agent(say("ok"), name="b")])
    message = Content("user", [Part(f"key {api_key}"), Part(inline_data=Blob(f"KEY={api_key}".encode(), "text/plain"))])
    state = {"credentials": {"db": "correct horse"}, "pwd": "x1"}
    recording = await record_turn(Runner(agent), message, state=state)
    assert [secret for secret in (api_key, *secrets) if secret in json.dumps(recording.document)] == []
    await assert_replays(agent, recording)
    await assert_replays(agent, recording, live_tools=["log_in"])


async def test_the_size_of_a_recording_is_linear_in_its_model_calls():
    sizes = []
    for call_count in (20, 40):
        recording = await record_turn(Runner(Shop().create_agent(*[LOOK_UP] * call_count)))
        sizes.append(len(json.dumps(recording.document)))
    assert sizes[1] < 2.1 * sizes[0]
