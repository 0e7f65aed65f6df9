"""Suspending a turn for an approval, answering the request, and resuming."""

import asyncio

import pytest
from pydantic import BaseModel

from adktrace import (
    AgentTool,
    Approval,
    BaseAgent,
    FunctionTool,
    InMemorySessionService,
    LoopAgent,
    ParallelAgent,
    Part,
    Permissions,
    RunConfig,
    Runner,
    SequentialAgent,
    SessionKey,
    SessionPrompter,
    TaskSpec,
    ToolAccess,
    ToolContext,
    Usage,
    exit_loop,
)
from tests.durable_turns.helpers import IDS, LOOK_UP, REFUND, Shop, approve_and_resume, create_runner
from tests.runtime.helpers import RecordingRunner


@pytest.fixture
def shop():
    return Shop()


async def test_another_process_answers_and_resumes_the_same_turn(shop, sessions, peer):
    first = create_runner(shop.create_agent(LOOK_UP, REFUND), sessions, labels={"team": "eu"})
    second = create_runner(shop.create_agent(LOOK_UP, REFUND), peer)

    suspended = await first.run_turn()
    assert (suspended.status, suspended.text, shop.effects) == ("suspended", "", ["look_up"])
    [request] = await second.approvals.list_pending()
    assert [request] == suspended.pending_approvals == await second.approvals.pending(**IDS)
    assert (request.tool_args, request.labels, request.turn_id) == ({"amount": 5}, {"team": "eu"}, suspended.turn_id)
    assert request.expires_at == request.created_at + 3600
    assert await second.approvals.list_pending(labels={"team": "eu"}) == [request]
    assert await second.approvals.list_pending(labels={"team": "us"}) == []
    assert await second.resume(request.turn_id, **IDS) == suspended
    assert not second.monitor.steps

    assert not await second.approvals.answer(request.id, True, user_id="other", session_id="s")
    assert await second.approvals.answer(request.id, Approval(True, by="lead"), **IDS)
    assert not await first.approvals.answer(request.id, False, **IDS)
    assert (await first.approvals.list_pending(), await first.approvals.list_resumable()) == ([], [request])
    result = await second.resume(request.turn_id, **IDS)

    assert (result.status, result.text, result.turn_id) == ("completed", "done", suspended.turn_id)
    assert (result.usage, shop.effects) == (Usage(30, 3), ["look_up", "refund 5"])
    assert second.agent.model.get_results() == [{"result": "found"}, {"result": "refunded 5"}]
    assert (await first.load_session()).state == {"lookups": 1}
    assert await first.resume(request.turn_id, **IDS) == result
    assert await first.approvals.list_resumable() == []


async def test_monitors_see_each_call_complete_once(shop):
    runner = create_runner(shop.create_agent(LOOK_UP, REFUND))
    suspended = await runner.run_turn(labels={"team": "eu"})
    part_length = len(runner.monitor.steps)
    await approve_and_resume(runner)

    steps = runner.monitor.steps
    assert [(step.kind, step.outcome) for step in steps] == [
        *[("model", "ok"), ("tool", "ok"), ("model", "ok")],
        *[(kind, "suspended") for kind in ("permission", "tool", "agent", "invocation")],
        *[(kind, "ok") for kind in ("permission", "tool", "model", "agent", "invocation")],
    ]
    request, asked, answered = suspended.pending_approvals[0], steps[3].detail, steps[part_length].detail
    assert (asked.request_id, asked.expires_at, asked.allowed) == (request.id, request.expires_at, None)
    assert (answered.request_id, answered.approver, answered.decided_by) == (request.id, "lead", "user")
    assert answered.approval_wait > 0
    assert [step.detail.resumed for step in runner.monitor.of_kind("invocation")] == [False, True]


async def test_resumed_turn_retains_labels_and_limits(shop):
    labels = []
    agent = shop.create_agent(LOOK_UP, REFUND, after_tool_callback=lambda ctx, call, result: labels.append(ctx.labels))
    runner = create_runner(agent)
    suspended = await runner.run_turn(labels={"team": "eu"}, config=RunConfig(max_model_calls=2))
    with pytest.raises(RuntimeError, match="limit of 2 model calls") as raised:
        await approve_and_resume(runner)
    assert await runner.approvals.list_resumable() == []
    assert (labels, raised.value.turn_id) == ([{"team": "eu"}] * 2, suspended.turn_id)


async def test_denial_holds_after_its_rule_is_removed(shop):
    sessions = InMemorySessionService()
    await create_runner(shop.create_agent(REFUND), sessions).run_turn()
    runner = create_runner(shop.create_agent(REFUND), sessions, ask=())
    assert (await approve_and_resume(runner, allow=False)).status == "completed"
    assert (shop.effects, runner.get_outcomes("tool")) == ([], ["denied"])


async def test_new_deny_rule_overrides_an_approval(shop):
    sessions = InMemorySessionService()
    await create_runner(shop.create_agent(REFUND), sessions).run_turn()
    permissions = Permissions(deny=[ToolAccess("refund")])
    await approve_and_resume(
        RecordingRunner(shop.create_agent(REFUND), session_service=sessions, permissions=permissions)
    )
    assert shop.effects == []


async def test_expiry_is_a_denial_that_is_logged_once(shop, sessions, caplog):
    runner = create_runner(shop.create_agent(REFUND), sessions, suspend_for=0.01)
    [request] = (await runner.run_turn()).pending_approvals
    await asyncio.sleep(0.02)
    assert not await runner.approvals.answer(request.id, True, **IDS)
    assert (await runner.approvals.list_pending(), await runner.approvals.list_resumable()) == ([], [request])
    assert (await runner.resume(request.turn_id, **IDS)).status == "completed"
    assert (shop.effects, runner.monitor.of_kind("permission")[-1].detail.decided_by) == ([], "timeout")
    assert caplog.text.count(request.id) == 1


async def test_approval_covers_one_call_unless_it_is_remembered(shop):
    runner = create_runner(shop.create_agent(*[("refund", {"amount": amount}) for amount in (1, 2, 3)]))
    await runner.run_turn()
    [request] = (await approve_and_resume(runner)).pending_approvals
    assert (request.tool_args, shop.effects) == ({"amount": 2}, ["refund 1"])
    await runner.approvals.answer(request.id, Approval(True, remember="session"), **IDS)
    assert (await runner.resume(request.turn_id, **IDS)).status == "completed"
    assert shop.effects == ["refund 1", "refund 2", "refund 3"]


async def test_parallel_calls_are_answered_separately(shop, sessions):
    runner = create_runner(shop.create_agent([REFUND, LOOK_UP, ("refund", {"amount": 7})]), sessions)
    first, second = (await runner.run_turn()).pending_approvals
    assert (await runner.load_session()).state == {"lookups": 1}
    await runner.approvals.answer(first.id, True, **IDS)
    assert (await runner.resume(first.turn_id, **IDS)).pending_approvals == [second]
    assert (await approve_and_resume(runner)).status == "completed"
    assert shop.effects == ["look_up", "refund 5", "refund 7"]
    assert runner.agent.model.get_results() == [{"result": text} for text in ("refunded 5", "found", "refunded 7")]
    assert (await runner.load_session()).state == {"lookups": 1}


async def test_user_keeps_talking_while_the_call_is_pending(shop, sessions):
    runner = create_runner(shop.create_agent(LOOK_UP, REFUND, instruction="Lookups: {lookups?}"), sessions)
    model = runner.agent.model
    await runner.run_turn()
    assert (await runner.run_turn("chat", state={"lookups": 7})).text == "hello"
    assert model.get_results()[-1]["status"] == "pending"

    result = await approve_and_resume(runner)
    assert model.get_results() == [{"result": "found"}, {"result": "refunded 5"}]
    assert [content.text for content in model.requests[-1].contents[-3:-1]] == ["chat", "hello"]
    assert "refunded 5" in model.requests[-1].contents[-1].text
    assert (model.requests[-1].instruction, (await runner.load_session()).state) == ("Lookups: 7", {"lookups": 7})
    assert "hello" not in [event.text for event in result.events]

    resumed_messages = model.requests[-1].contents
    assert (await runner.run_turn("chat")).events[0].turn_number == 3
    assert model.requests[-1].contents[:-2] == resumed_messages


async def test_tool_that_asks_repeats_no_save_write_or_task(shop, sessions):
    async def publish(ctx: ToolContext):
        version = await ctx.save_artifact("draft", Part("text"))
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        ctx.state["user:log"] = [*ctx.state.get("user:log", []), "publish"]
        await ctx.spawn_task(TaskSpec("notify"))
        try:
            allowed = [await ctx.request_permission(ToolAccess(name)) for name in ("legal", "editor")]
        except Exception:  # noqa: BLE001 - A tool's own error handling must not intercept the suspension.
            return "failed"
        shop.effects.append(f"publish {version} {allowed}")
        return "published"

    kinds = {"notify": lambda params, ctx: shop.effects.append("notify")}
    async with create_runner(shop.create_agent(("publish", {}), tools=[publish]), sessions, task_kinds=kinds) as runner:
        await runner.run_turn()
        assert (await approve_and_resume(runner)).status == "suspended"
        assert (await approve_and_resume(runner, allow=False)).status == "completed"
    assert sorted(shop.effects) == ["notify", "publish 0 [True, False]"]
    assert (await runner.load_session()).state == {"count": 1, "user:log": ["publish"]}
    assert await runner.artifact_service.versions(SessionKey("app", "u", "s"), "draft") == [0]


@pytest.mark.parametrize("order", [("count_and_ask", "look_up"), ("look_up", "count_and_ask"), ("count_and_ask",) * 2])
async def test_parallel_writes_to_one_key_are_each_applied_once(shop, order):
    async def count_and_ask(ctx: ToolContext):
        ctx.state["lookups"] = ctx.state.get("lookups", 0) + 1
        await asyncio.sleep(0)
        return await ctx.request_permission(ToolAccess("x"))

    runner = create_runner(shop.create_agent([(name, {}) for name in order], tools=[count_and_ask]))
    result = await runner.run_turn()
    while result.status == "suspended":
        result = await approve_and_resume(runner)
    assert (await runner.load_session()).state == {"lookups": 2}


async def test_callbacks_are_not_repeated_and_temporary_state_survives(shop, sessions, peer):
    def count_call(ctx, *arguments):
        shop.effects.append("callback")
        ctx.state["app:calls"] = [*ctx.state.get("app:calls", []), 1]

    def store_token(ctx: ToolContext):
        ctx.state["temp:tool"] = "b"

    def create_agent():
        return shop.create_agent(
            ("store_token", {}),
            REFUND,
            tools=[store_token],
            instruction="{temp:turn}{temp:tool?}",
            before_agent_callback=count_call,
            before_model_callback=count_call,
        )

    await create_runner(create_agent(), sessions).run_turn(state={"temp:turn": "a"})
    runner = create_runner(create_agent(), peer)
    await approve_and_resume(runner)
    assert (shop.effects.count("callback"), runner.agent.model.requests[-1].instruction) == (4, "ab")
    assert (await runner.load_session()).state == {"app:calls": [1] * 4}


class Router(BaseAgent):
    """Runs its sub-agents concurrently, after reading state that a later turn changes."""

    async def run(self, ctx):
        await ctx.emit("routing")
        if ctx.state.get("user:route") == "all":
            await asyncio.gather(*map(ctx.run, self.sub_agents))


def create_tree(shop, shape):
    worker, other = shop.create_agent(LOOK_UP, REFUND, name="worker"), shop.create_agent(LOOK_UP, name="other")
    match shape:
        case "agent_tool":
            return shop.create_agent([("worker", {"request": "go"}), LOOK_UP], tools=[worker])
        case "nested_agent_tool":
            middle = shop.create_agent(("worker", {"request": "go"}), name="middle", tools=[AgentTool(worker)])
            return shop.create_agent(LOOK_UP, ("middle", {"request": "go"}), tools=[middle])
        case "transfer":
            return shop.create_agent(LOOK_UP, ("transfer_to_agent", {"agent_name": "worker"}), sub_agents=[worker])
        case "sequential":
            return SequentialAgent("a", sub_agents=[other, worker])
        case "parallel":
            return ParallelAgent("a", sub_agents=[worker, other])
        case "loop":
            closer = shop.create_agent(("exit_loop", {}), name="closer", tools=[exit_loop])
            return LoopAgent("a", sub_agents=[other, worker, closer])
    return Router("a", sub_agents=[worker, other])


@pytest.mark.parametrize(
    "shape", ["agent_tool", "nested_agent_tool", "transfer", "sequential", "parallel", "loop", "custom"]
)
async def test_every_composition_suspends_and_resumes(shop, sessions, peer, shape):
    first, second = create_runner(create_tree(shop, shape), sessions), create_runner(create_tree(shop, shape), peer)
    assert (await first.run_turn(state={"user:route": "all"})).status == "suspended"
    assert (shop.effects, (await first.load_session()).state["lookups"]) == (["look_up"] * 2, 2)
    await create_runner(shop.create_agent(), peer).run_turn("chat", session_id="t", state={"user:route": "none"})

    result = await approve_and_resume(second)
    assert (result.status, shop.effects) == ("completed", ["look_up", "look_up", "refund 5"])
    assert (await first.load_session()).state == {"lookups": 2, "user:route": "none"}
    model_steps = [*first.monitor.of_kind("model"), *second.monitor.of_kind("model")]
    assert result.usage.output_tokens == len(model_steps)
    agent_names = [
        step.name for runner in (first, second) for step in runner.monitor.of_kind("agent") if step.outcome == "ok"
    ]
    assert len(agent_names) == len(set(agent_names))


async def test_custom_agent_waits_for_its_other_children_before_it_suspends(shop):
    async def look_up_slowly(ctx: ToolContext):
        await asyncio.sleep(0.01)
        return await shop.look_up(ctx)

    slow = shop.create_agent(("look_up_slowly", {}), REFUND, name="slow", tools=[look_up_slowly])
    runner = create_runner(Router("a", sub_agents=[shop.create_agent(REFUND, name="fast"), slow]))
    result = await runner.run_turn(state={"user:route": "all"})
    assert [request.agent_name for request in result.pending_approvals] == ["fast", "slow"]
    await approve_and_resume(runner)
    assert (await approve_and_resume(runner)).status == "completed"
    assert shop.effects == ["look_up", "refund 5", "refund 5"]


async def test_streams_deliver_each_event_once(shop):
    runner = create_runner(shop.create_agent(LOOK_UP, REFUND))
    async with runner.stream("hi", **IDS) as stream:
        events = [event async for event in stream]
    [request] = stream.result.pending_approvals
    await runner.approvals.answer(request.id, True, **IDS)
    async with runner.resume_stream(request.turn_id, **IDS) as stream:
        events += [event async for event in stream]
    assert (stream.result.text, stream.result.events) == ("done", events)


async def test_concurrent_resumes_run_the_tool_once(shop, sessions, peer):
    runners = [create_runner(shop.create_agent(REFUND), service) for service in (sessions, peer, peer)]
    [request] = (await runners[0].run_turn()).pending_approvals
    await runners[1].approvals.answer(request.id, True, **IDS)
    results = await asyncio.gather(*(runner.resume(request.turn_id, **IDS) for runner in runners))
    assert (results, shop.effects) == ([results[0]] * 3, ["refund 5"])


async def test_stored_result_has_the_type_of_the_output_schema(shop, sessions):
    class Receipt(BaseModel):
        amount: int

    runner = create_runner(shop.create_agent(reply='{"amount": 5}', output_schema=Receipt), sessions)
    result = await runner.run_turn()
    assert (await runner.resume(result.turn_id, **IDS)).output == Receipt(amount=5)


async def test_declared_permissions_suspend(shop):
    tool = FunctionTool(shop.refund, name="pay", permissions=[ToolAccess("bank")])
    runner = create_runner(shop.create_agent(("pay", {"amount": 5}), tools=[tool]))
    assert (await runner.run_turn()).pending_approvals[0].access == ToolAccess("bank")
    await approve_and_resume(runner)
    assert shop.effects == ["refund 5"]


async def test_list_pending_includes_prompts_of_waiting_turns(shop, sessions):
    permissions = Permissions(ask=[ToolAccess("refund")], prompter=SessionPrompter(sessions, app_name="app"))
    runner = RecordingRunner(shop.create_agent(REFUND), session_service=sessions, permissions=permissions)
    turn = asyncio.create_task(runner.run_turn())
    while not (requests := await runner.approvals.list_pending()):
        await asyncio.sleep(0.01)
    await runner.approvals.answer(requests[0].id, True, **IDS)
    assert ((await turn).status, shop.effects) == ("completed", ["refund 5"])


async def test_delete_user_erases_journals_and_requests(shop, sessions):
    runner = create_runner(shop.create_agent(REFUND), sessions)
    result = await runner.run_turn()
    await runner.delete_user("u")
    assert await runner.approvals.list_pending() == []
    with pytest.raises(KeyError, match="has no turn"):
        await runner.resume(result.turn_id, **IDS)
    assert await runner.load_session() is None


@pytest.mark.parametrize("value", [0, -1, True, "60", float("inf"), float("nan")])
def test_invalid_suspend_for_is_rejected(value):
    with pytest.raises(ValueError, match="suspend_for must be"):
        Permissions(suspend_for=value)


async def test_custom_session_service_runs_ordinary_turns_only(shop):
    class LockedSession:
        state, events, unreported_tasks = {}, (), ()

        async def append(self, event):
            pass

        async def __aenter__(self):
            return self

        async def __aexit__(self, *exc_info):
            pass

    class Service:
        durable = False

        def open(self, key):
            return LockedSession()

    runner = Runner(shop.create_agent([LOOK_UP, REFUND]), session_service=Service())
    result = await runner.run("hi")
    assert (result.text, shop.effects) == ("done", ["look_up", "refund 5"])
    with pytest.raises(NotImplementedError, match="Service stores no turn journals"):
        create_runner(shop.create_agent(), Service())
