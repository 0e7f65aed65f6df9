import re

import pytest

from adktrace import LoopAgent, ParallelAgent, Runner, SequentialAgent, ToolContext, TracingMonitor
from adktrace.testing import call, fail, say
from tests.tracing.receiver import find_span, format_tree, get_attributes
from tests.tracing.turns import create_agent, run_and_flush, run_every_kind_of_step

EVERY_KIND_TREE = """
invoke_runner clerk
  invoke_agent clerk
    callback before_agent
    chat gpt-4o [error]
    chat gpt-4o
    execute_tool publish_post
      request_permission web
      save_artifact
      load_artifact
      list_artifacts
    chat gpt-4o
    execute_tool erase_data [denied]
      request_permission file [denied]
    chat gpt-4o
    execute_tool unknown_tool [error]
    chat gpt-4o
run_task index
  invoke_runner clerk
"""
COMMON_ATTRIBUTES = {
    "adktrace.invocation.id",
    "adktrace.turn.id",
    "adktrace.step",
    "adktrace.outcome",
    "gen_ai.conversation.id",
    "gen_ai.agent.name",
    "user.id",
}


def get_specific_attributes(span):
    return {
        key: value
        for key, value in get_attributes(span).items()
        if key not in (*COMMON_ATTRIBUTES, "adktrace.label.prompt")
    }


async def test_every_step_kind_has_expected_span(monitor_factory, receiver):
    monitor = monitor_factory()
    result = await run_every_kind_of_step(monitor)
    assert monitor.flush(60)
    spans = receiver.spans
    assert format_tree(spans) == EVERY_KIND_TREE
    assert receiver.requests[0].resource_spans[0].scope_spans[0].scope.name == "adktrace"
    for span in spans:
        attributes = get_attributes(span)
        assert attributes.keys() >= COMMON_ATTRIBUTES
        assert (attributes["adktrace.turn.id"], attributes["user.id"]) == (result.turn_id, "ada")
        assert (span.kind == span.SPAN_KIND_CLIENT) == (attributes["adktrace.step"] == "model")
        assert (span.status.code == 2) == ("error.type" in attributes) == (attributes["adktrace.outcome"] == "error")
        assert attributes["adktrace.step"] == "model" or not any("usage" in key for key in attributes)

    failed, retried, *_ = [span for span in spans if span.name == "chat gpt-4o"]
    [event] = failed.events
    assert (event.name, get_attributes(event)["exception.message"]) == ("exception", "Overloaded")
    assert get_attributes(failed)["error.type"] == get_attributes(event)["exception.type"] == "ModelError"
    assert get_specific_attributes(retried) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.request.temperature": 1.0,
        "gen_ai.request.max_tokens": 50,
        "gen_ai.request.stop_sequences": ["END"],
        "gen_ai.response.id": "response_2",
        "gen_ai.response.model": "gpt-4o",
        "gen_ai.response.finish_reasons": ["tool_call"],
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 30,
        "gen_ai.usage.cache_write.input_tokens": 10,
        "gen_ai.usage.reasoning.output_tokens": 5,
        "adktrace.model.attempt": 2,
        "adktrace.cost.usd": 0.0004125,
    }
    runner_spans = [span for span in spans if span.name == "invoke_runner clerk"]
    assert {get_attributes(span)["gen_ai.operation.name"] for span in runner_spans} == {"invoke_runner"}
    assert get_specific_attributes(find_span(spans, "request_permission web")) == {
        "adktrace.permission.outcome": "allowed",
        "adktrace.permission.decided_by": "user",
        "adktrace.permission.resource_kind": "web",
        "adktrace.permission.resource": "https://example.test/post",
        "adktrace.permission.mode": "POST",
        "adktrace.permission.reason": "Post it",
        "adktrace.permission.forced": False,
        "adktrace.permission.approver": "ops",
        "adktrace.permission.tool": "publish_post",
    }
    assert get_specific_attributes(find_span(spans, "save_artifact")) == {
        "adktrace.app.name": "shop",
        "adktrace.artifact.operation": "save",
        "adktrace.artifact.name": "post.md",
        "adktrace.artifact.scope": "session",
        "adktrace.artifact.version": 0,
        "adktrace.artifact.size": 5,
        "adktrace.artifact.mime_type": "text/plain",
    }
    assert get_attributes(find_span(spans, "load_artifact"))["adktrace.artifact.missing"] is True
    assert get_attributes(find_span(spans, "execute_tool unknown_tool"))["adktrace.tool.unknown"] is True
    tool, task = find_span(spans, "execute_tool publish_post"), find_span(spans, "run_task index")
    assert get_attributes(tool)["adktrace.state.changed_keys"] == ["draft"]
    assert [(link.trace_id, link.span_id) for link in task.links] == [(tool.trace_id, tool.span_id)]
    assert task.trace_id != tool.trace_id
    assert not task.parent_span_id


@pytest.mark.parametrize("capture_content", [False, True])
async def test_both_export_paths_produce_identical_spans(receiver, provider, capture_content):
    monitor = TracingMonitor(tracer_provider=provider, capture_content=capture_content)
    await run_every_kind_of_step(monitor)
    assert monitor.flush(60)
    by_sdk = {"opentelemetry": [], "adktrace": []}
    resources = []
    for request in receiver.requests:
        [resource] = request.resource_spans
        resources.append(get_attributes(resource.resource))
        # The SDK leaves out the trace flags.
        sdk_name = "adktrace" if resource.scope_spans[0].spans[0].flags & 0xFF else "opentelemetry"
        for span in resource.scope_spans[0].spans:
            span.status.SetInParent()
            span.attributes.sort(key=lambda pair: pair.key)
            for message in (span, *span.links):
                message.flags &= ~0xFF
            by_sdk[sdk_name].append(span)
    assert format_tree(by_sdk["adktrace"]) == EVERY_KIND_TREE
    assert by_sdk["adktrace"] == by_sdk["opentelemetry"]
    assert resources == [resources[0]] * len(resources)


async def test_workflow_agents_produce_nested_spans(monitor_factory, receiver):
    def exit_loop(ctx: ToolContext) -> None:
        ctx.actions.escalate = True

    both = ParallelAgent(
        "both", sub_agents=[create_agent([say("L", delay=0.01)], "left"), create_agent([say("R")], "right")]
    )
    again = LoopAgent(
        "again", sub_agents=[create_agent([say("More."), call("exit_loop")], "critic", tools=[exit_loop])]
    )
    monitor = monitor_factory()
    runner = Runner(SequentialAgent("line", sub_agents=[both, again]), monitors=[monitor])
    assert (
        format_tree(await run_and_flush(runner, monitor, receiver))
        == """
invoke_runner line
  invoke_workflow line
    invoke_workflow both
      invoke_agent left
        chat scripted
      invoke_agent right
        chat scripted
    invoke_workflow again
      invoke_agent critic
        chat scripted
      invoke_agent critic
        chat scripted
        execute_tool exit_loop
"""
    )


async def test_delegation_transfer_and_background_task_produce_expected_tree(monitor_factory, receiver):
    script = [
        call("expert", {"request": "?"}),
        call("slow", {"request": "?"}),
        call("transfer_to_agent", {"agent_name": "billing"}),
    ]
    delegates = [create_agent([say("!")], "expert"), create_agent([say("!")], "slow", background=True)]
    billing = create_agent([say("Never.")], "billing", before_model_callback=lambda ctx, request: "Cached.")
    monitor = monitor_factory()
    async with Runner(create_agent(script, tools=delegates, sub_agents=[billing]), monitors=[monitor]) as runner:
        await runner.run("Go")
    assert monitor.flush(60)
    spans = receiver.spans
    assert (
        format_tree(spans)
        == """
invoke_runner clerk
  invoke_agent clerk
    chat scripted
    execute_tool expert
      invoke_runner expert
        invoke_agent expert
          chat scripted
    chat scripted
    execute_tool slow
    chat scripted
    execute_tool transfer_to_agent
    invoke_agent billing
      callback before_model
      chat scripted [skipped]
run_task agent
  invoke_runner slow
    invoke_agent slow
      chat scripted
"""
    )
    invocations = [get_attributes(find_span(spans, f"invoke_runner {name}")) for name in ("clerk", "expert", "slow")]
    assert [attributes["adktrace.invocation.origin"] for attributes in invocations] == ["turn", "agent_tool", "task"]
    assert len({attributes["adktrace.invocation.id"] for attributes in invocations}) == 3
    assert len({get_attributes(span)["adktrace.turn.id"] for span in spans}) == 1
    assert find_span(spans, "run_task agent").links[0].span_id == find_span(spans, "execute_tool slow").span_id


async def test_failed_turn_and_step_outside_turn_are_exported(monitor_factory, receiver):
    monitor = monitor_factory()
    runner = Runner(create_agent([fail(KeyError("gone"))]), monitors=[monitor])
    with pytest.raises(KeyError):
        await runner.run("Go")
    await runner.delete_artifact("a.txt", user_id="ada", session_id="monday")
    assert monitor.flush(60)
    expected = (
        "\ninvoke_runner clerk [error]\n  invoke_agent clerk [error]\n    chat scripted [error]\ndelete_artifact\n"
    )
    assert format_tree(receiver.spans) == expected
    assert re.search(r"line \d+, in generate", get_attributes(receiver.spans[0].events[0])["exception.stacktrace"])
    assert get_attributes(find_span(receiver.spans, "delete_artifact"))["adktrace.turn.id"] == ""
