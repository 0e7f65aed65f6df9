import pytest
from pydantic import BaseModel

from adktrace import (
    AgentTool,
    BaseAgent,
    LoopAgent,
    ModelCallLimitError,
    OutputValidationError,
    ParallelAgent,
    RunConfig,
    SequentialAgent,
    Usage,
    exit_loop,
)
from adktrace.testing import call, fail, say
from tests.runtime.helpers import (
    BlockingTool,
    RecordingRunner,
    assert_calls_have_responses,
    create_agent,
    get_request_texts,
    get_tool_results,
)


def call_transfer(name):
    return call("transfer_to_agent", {"agent_name": name})


async def test_transfer_target_stays_active_until_it_transfers_back():
    billing = create_agent("billing", say("refunded"), call_transfer("root"))
    runner = RecordingRunner(
        create_agent("root", call_transfer("billing"), say("hello"), say("still me"), sub_agents=[billing])
    )
    assert [(await runner.run_turn()).text for _ in range(2)] == ["refunded", "hello"]
    runner.assert_tree("""
        invocation root
          agent root
            model m
            tool transfer_to_agent
            agent billing
              model m
        invocation billing
          agent billing
            model m
            tool transfer_to_agent
          agent root
            model m
    """)
    assert (await runner.run_turn()).text == "still me"
    for request in billing.model.requests + runner.agent.model.requests:
        assert_calls_have_responses(request.contents)


async def test_active_agent_persists_across_callback_replies_and_failed_turns():
    billing = create_agent("billing", say("one"), fail(RuntimeError()), say("two"), say("three"))
    runner = RecordingRunner(
        create_agent("root", call_transfer("billing"), sub_agents=[billing], after_agent_callback=lambda ctx: "Bye.")
    )
    assert (await runner.run_turn()).text == "one\n\nBye."
    with pytest.raises(RuntimeError):
        await runner.run_turn()
    assert [(await runner.run_turn()).text for _ in range(2)] == ["two", "three"]


async def test_agent_that_cannot_transfer_to_parent_does_not_stay_active():
    one_way = create_agent("one_way", call_transfer("root"), say("cannot transfer"), disallow_transfer_to_parent=True)
    runner = RecordingRunner(
        create_agent(
            "root", call_transfer("unknown_agent"), call_transfer("one_way"), say("root again"), sub_agents=[one_way]
        )
    )
    assert [(await runner.run_turn()).text for _ in range(2)] == ["cannot transfer", "root again"]
    assert runner.get_outcomes("tool") == ["error", "ok", "error"]


async def test_transfer_loop_stops_at_the_model_call_limit():
    runner = RecordingRunner(
        create_agent(
            "a", call_transfer("b"), repeat=True, sub_agents=[create_agent("b", call_transfer("a"), repeat=True)]
        )
    )
    with pytest.raises(ModelCallLimitError, match="max_model_calls"):
        await runner.run_turn()
    assert len(runner.get_outcomes("model")) == 500


async def test_agent_tool_runs_a_nested_invocation_in_the_same_turn():
    expert = create_agent("expert", say("42", input_tokens=2))
    runner = RecordingRunner(
        create_agent("a", call("expert", {"request": "why?"}, input_tokens=1), say("ok"), tools=[AgentTool(expert)])
    )
    turn = await runner.run_turn()
    assert (get_tool_results(turn), turn.usage, get_request_texts(expert)) == ([{"result": "42"}], Usage(3), ["why?"])
    runner.assert_tree("""
        invocation a
          agent a
            model m
            tool expert
              invocation expert
                agent expert
                  model m
            model m
    """)
    inner, outer = runner.monitor.of_kind("invocation")
    assert (inner.detail.origin, outer.detail.origin) == ("agent_tool", "turn")
    assert runner.monitor.contexts[inner.id].turn_id == turn.turn_id
    assert runner.monitor.contexts[inner.id].invocation_id != turn.invocation_id


async def test_model_call_limit_includes_agent_tools():
    expert = create_agent("expert", call("unknown_tool"), repeat=True)
    runner = RecordingRunner(create_agent("a", call("expert", {"request": "go"}), repeat=True, tools=[expert]))
    with pytest.raises(ModelCallLimitError):
        await runner.run_turn(config=RunConfig(max_model_calls=4))
    assert len(runner.get_outcomes("model")) == 4


async def test_sequential_agent_passes_each_reply_to_the_next_sub_agent():
    editor = create_agent("editor", say("final"), instruction="Edit: {draft}")
    runner = RecordingRunner(
        SequentialAgent(name="pipeline", sub_agents=[create_agent("writer", say("rough"), output_key="draft"), editor])
    )
    assert (await runner.run_turn()).text == "final"
    assert (get_request_texts(editor), editor.model.requests[0].instruction) == (
        ["hi", "[writer] said: rough\n"],
        "Edit: rough",
    )
    runner.assert_tree("""
        invocation pipeline
          agent pipeline
            agent writer
              model m
            agent editor
              model m
    """)
    assert [step.detail.workflow for step in runner.monitor.of_kind("agent")] == [False, False, True]


async def test_parallel_branches_receive_earlier_events_but_not_sibling_events():
    a, b, c, d = (create_agent(name, say(name.upper()), repeat=True, output_key=name) for name in "abcd")
    stages = [ParallelAgent("first", sub_agents=[a, b]), ParallelAgent("second", sub_agents=[c, d])]
    runner = RecordingRunner(SequentialAgent("pipeline", sub_agents=stages))
    assert (await runner.run_turn()).text == "C\n\nD"
    assert (get_request_texts(b), get_request_texts(d)) == (["hi"], ["hi", "[a] said: A\n", "[b] said: B\n"])
    assert (await runner.load_session()).state == {"a": "A", "b": "B", "c": "C", "d": "D"}
    await runner.run_turn()
    assert "[a] said: A\n" not in get_request_texts(b)


async def test_parallel_branch_exception_cancels_siblings_and_propagates():
    blocking_tool = BlockingTool()
    branches = [
        create_agent("slow", call("wait_for_release"), tools=[blocking_tool]),
        create_agent("failing", fail(KeyError("missing_key"))),
    ]
    runner = RecordingRunner(ParallelAgent("parallel", sub_agents=branches))
    with pytest.raises(KeyError, match="missing_key"):
        await runner.run_turn()
    assert blocking_tool.cancelled
    runner.assert_tree("""
        invocation parallel [error]
          agent parallel [error]
            agent slow [cancelled]
              model m
              tool wait_for_release [cancelled]
            agent failing [error]
              model m [error]
    """)


async def test_escalation_exits_only_the_innermost_loop():
    critic = create_agent("critic", say("again"), call("exit_loop"), tools=[exit_loop])
    loop = LoopAgent("loop", sub_agents=[create_agent("writer", say("v1"), say("v2")), critic])
    runner = RecordingRunner(SequentialAgent("pipeline", sub_agents=[loop, create_agent("last", say("published"))]))
    assert (await runner.run_turn()).text == "published"
    runner.assert_tree("""
        invocation pipeline
          agent pipeline
            agent loop
              agent writer
                model m
              agent critic
                model m
              agent writer
                model m
              agent critic
                model m
                tool exit_loop
            agent last
              model m
    """)


async def test_loop_agent_stops_at_max_iterations():
    worker = create_agent("worker", say("more"), repeat=True)
    await RecordingRunner(LoopAgent("loop", sub_agents=[worker], max_iterations=3)).run_turn()
    assert [request.contents[-1].role for request in worker.model.requests] == ["user"] * 3


async def test_custom_agent_emits_events_and_runs_sub_agents():
    class Router(BaseAgent):
        async def run(self, ctx):
            await ctx.emit("thinking")
            ctx.state["sub_agent_reply"] = (await ctx.run(self.sub_agents[0])).text
            return f"{len(ctx.events)} events"

    runner = RecordingRunner(Router("router", sub_agents=[create_agent("b", say("yes"))]))
    turn = await runner.run_turn()
    assert [event.text for event in turn.events] == ["thinking", "yes", "3 events"]
    assert (turn.text, (await runner.load_session()).state) == ("3 events", {"sub_agent_reply": "yes"})
    runner.assert_tree("""
        invocation router
          agent router
            agent b
              model m
    """)


def test_generator_run_method_and_duplicate_agent_names_are_rejected():
    class GeneratorAgent(BaseAgent):
        async def run(self, ctx):
            yield

    with pytest.raises(TypeError, match="not yield"):
        GeneratorAgent("y")
    with pytest.raises(ValueError, match="Two different agents"):
        RecordingRunner(create_agent("a", sub_agents=[create_agent("a")]))


class Rating(BaseModel):
    score: int


async def test_invalid_output_is_retried_until_it_matches_the_schema():
    agent = create_agent(
        "a", say("great"), say('```json\n{"score": 9}\n```'), output_schema=Rating, output_key="rating"
    )
    runner = RecordingRunner(agent)
    assert (await runner.run_turn()).output == Rating(score=9)
    assert "Invalid JSON" in get_request_texts(agent)[-1]
    assert agent.model.requests[0].output_schema == Rating.model_json_schema()
    assert (await runner.load_session()).state == {"rating": {"score": 9}}


@pytest.mark.parametrize(("reply", "output"), [('{"score": 9}', Rating(score=9)), ("No idea.", None)])
async def test_unsummarized_tool_result_is_the_output_if_it_matches_the_schema(reply, output):
    tool = AgentTool(create_agent("judge", say(reply)), skip_summarization=True)
    turn = await RecordingRunner(
        create_agent("a", call("judge", {"request": "Rate"}), tools=[tool], output_schema=Rating)
    ).run_turn()
    assert (turn.text, turn.output) == (reply, output)


@pytest.mark.parametrize(("reason", "attempts", "message"), [("stop", 3, "score"), ("length", 1, "max_output_tokens")])
async def test_output_retries_are_limited(reason, attempts, message):
    runner = RecordingRunner(create_agent("a", say("{}", finish_reason=reason), repeat=True, output_schema=Rating))
    with pytest.raises(OutputValidationError, match=message):
        await runner.run_turn()
    assert len(runner.get_outcomes("model")) == attempts
