import pytest

from adktrace import CallbackContext, Content, ModelResponse, Part, Plugin, ToolContext, Usage
from adktrace.testing import call, fail, say
from tests.runtime.helpers import RecordingRunner, create_agent, create_tool_agent, get_tool_results

REPLIES = [
    "cached",
    Content(role="user", parts=[Part(text="cached")]),
    ModelResponse(Content("model", [Part("cached")])),
]


async def send_ping():
    return {"pong": 1}


async def test_each_callback_is_recorded_as_a_step_in_call_order():
    context_types = []
    callback_names = [
        f"{phase}_{target}_callback" for target in ("agent", "model", "tool") for phase in ("before", "after")
    ]
    runner = RecordingRunner(
        create_tool_agent(
            send_ping, **dict.fromkeys(callback_names, lambda ctx, *rest: context_types.append(type(ctx)))
        )
    )
    await runner.run_turn()
    assert context_types == [CallbackContext] * 3 + [ToolContext] * 2 + [CallbackContext] * 3
    runner.assert_tree("""
        invocation a
          agent a
            callback before_agent
            callback before_model
            model m
            callback after_model
            tool send_ping
              callback before_tool
              callback after_tool
            callback before_model
            model m
            callback after_model
            callback after_agent
    """)


@pytest.mark.parametrize("reply", REPLIES)
async def test_first_before_agent_callback_with_a_result_skips_the_agent(reply):
    async def return_reply(ctx):
        return reply

    runner = RecordingRunner(
        create_agent("a", before_agent_callback=[lambda ctx: None, return_reply, lambda ctx: 1 / 0])
    )
    assert (await runner.run_turn()).text == "cached"
    runner.assert_tree("""
        invocation a
          agent a [skipped]
            callback before_agent
            callback before_agent
    """)


async def test_after_agent_callback_appends_a_reply():
    turn = await RecordingRunner(create_agent("a", say("answer"), after_agent_callback=lambda ctx: "note")).run_turn()
    assert ([event.text for event in turn.events], turn.text) == (["answer", "note"], "answer\n\nnote")


@pytest.mark.parametrize("reply", [*REPLIES, ModelResponse(Content("model", [Part("cached")]), Usage(9, 9))])
async def test_model_callback_result_replaces_response_and_adds_no_usage(reply):
    before_runner = RecordingRunner(create_agent("a", before_model_callback=lambda ctx, request: reply))
    turn = await before_runner.run_turn()
    assert (turn.text, turn.usage, before_runner.get_outcomes("model")) == ("cached", Usage(), ["skipped"])
    assert before_runner.monitor.of_kind("model")[0].detail.usage is None

    after_runner = RecordingRunner(
        create_agent("a", say("real", input_tokens=4), after_model_callback=lambda ctx, response: reply)
    )
    turn = await after_runner.run_turn()
    assert (turn.text, turn.usage, turn.events[0].usage) == ("cached", Usage(4), Usage(4))
    assert after_runner.monitor.of_kind("model")[0].detail.usage == Usage(4)


async def test_before_model_callback_can_mutate_the_request():
    def extend_instruction(ctx, request):
        request.instruction += " Loudly."

    agent = create_tool_agent(send_ping, instruction="Speak.", before_model_callback=extend_instruction)
    await RecordingRunner(agent).run_turn()
    assert [request.instruction for request in agent.model.requests] == ["Speak. Loudly."] * 2


@pytest.mark.parametrize(
    ("options", "result", "outcome"),
    [
        ({"before_tool_callback": lambda ctx, call: {}}, {}, "skipped"),
        ({"before_tool_callback": lambda ctx, call: call.name}, {"result": "send_ping"}, "skipped"),
        ({"after_tool_callback": lambda ctx, call, result: {"original": result}}, {"original": {"pong": 1}}, "ok"),
        ({"after_tool_callback": lambda ctx, call, result: result.update(pong=2)}, {"pong": 2}, "ok"),
    ],
)
async def test_tool_callbacks_skip_the_call_or_replace_its_result(options, result, outcome):
    runner = RecordingRunner(create_tool_agent(send_ping, **options))
    assert (get_tool_results(await runner.run_turn()), runner.get_outcomes("tool")) == ([result], [outcome])


async def test_callback_exception_fails_the_turn_before_the_tool_runs():
    runner = RecordingRunner(create_tool_agent(send_ping, before_tool_callback=lambda ctx, call: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        await runner.run_turn()
    assert [step.outcome for step in runner.monitor.steps] == ["ok", "error", "error", "error", "error"]


async def test_plugin_callbacks_run_before_agent_callbacks_and_handle_errors():
    call_order = []

    class RecoveryPlugin(Plugin):
        def before_agent_callback(self, ctx):
            call_order.append("plugin")

        def on_tool_error_callback(self, ctx, call, error):
            return {"handled": type(error).__name__}

        async def on_model_error_callback(self, ctx, request, error):
            return f"Sorry: {error}"

    agent = create_agent(
        "a",
        call("unknown_tool"),
        fail(RuntimeError("down")),
        before_agent_callback=lambda ctx: call_order.append("agent"),
    )
    runner = RecordingRunner(agent, plugins=[RecoveryPlugin()])
    turn = await runner.run_turn()
    assert (call_order, get_tool_results(turn), turn.text) == (
        ["plugin", "agent"],
        [{"handled": "UnknownToolError"}],
        "Sorry: down",
    )
    runner.assert_tree("""
        invocation a
          agent a
            callback before_agent
            callback before_agent
            model m
            tool unknown_tool [error]
              callback on_tool_error
            model m [error]
            callback on_model_error
    """)


def test_misspelled_plugin_method_raises_type_error():
    class MisspelledPlugin(Plugin):
        def before_modle_callback(self, ctx, request):
            pass

    with pytest.raises(TypeError, match="before_modle_callback"):
        RecordingRunner(create_agent("a"), plugins=[MisspelledPlugin()])


async def test_agent_error_callbacks_handle_tool_and_model_errors():
    agent = create_agent(
        "a",
        call("unknown_tool"),
        fail(RuntimeError("down")),
        on_tool_error_callback=lambda ctx, call, error: {"failed": call.name},
        on_model_error_callback=lambda ctx, request, error: f"It is {error}.",
    )
    turn = await RecordingRunner(agent).run_turn()
    assert (get_tool_results(turn), turn.text) == ([{"failed": "unknown_tool"}], "It is down.")
