"""The complete span tree of each feature, exported through an application's tracer provider."""

import asyncio
import os
from textwrap import dedent
from unittest.mock import patch

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from adktrace import (
    AgentTool,
    Approval,
    BaseAgent,
    Compaction,
    DatabaseSessionService,
    InMemorySessionService,
    LoopAgent,
    McpToolset,
    ModelError,
    ObjectStoreArtifactService,
    ParallelAgent,
    Part,
    Permissions,
    Plugin,
    RetryPolicy,
    SequentialAgent,
    SessionPrompter,
    TaskSpec,
    ToolAccess,
    ToolContext,
    TracingMonitor,
    exit_loop,
    load_memory,
)
from adktrace.testing import ScriptedModel, call, calls, fail, say
from tests.mcp_tools.conftest import SERVER_COMMAND
from tests.runtime.helpers import BlockingTool, RecordingRunner, create_agent, create_tool_agent, get_tool_results

REQUIRED_ATTRIBUTES = (
    "adktrace.invocation.id",
    "adktrace.turn.id",
    "gen_ai.conversation.id",
    "gen_ai.agent.name",
    "user.id",
)
COMPARED_ATTRIBUTES = (
    "adktrace.invocation.origin",
    "adktrace.agent.transferred_to",
    "adktrace.state.changed_keys",
    "adktrace.model.attempt",
    "adktrace.model.fallback",
    "adktrace.permission.decided_by",
    "adktrace.permission.approver",
    "adktrace.artifact.version",
    "gen_ai.usage.input_tokens",
    "error.type",
)


class TracingRunner(RecordingRunner):
    def __init__(self, agent, **options):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        with patch.dict(os.environ, OTEL_TRACES_EXPORTER="none", ADKTRACE_ENDPOINT=""):
            monitor = TracingMonitor(tracer_provider=provider)
        super().__init__(agent, [monitor], **options)

    def assert_spans(self, expected):
        """Assert the names, non-ok outcomes, links and COMPARED_ATTRIBUTES of the spans since the last call."""
        spans = sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)
        self.exporter.clear()
        names = {span.context.span_id: span.name for span in spans}

        def format_children(parent, indent):
            for span in spans:
                if (span.parent and span.parent.span_id) == (parent and parent.context.span_id):
                    assert_common_attributes(span, parent)
                    links = [f"<- {names[link.context.span_id]}" for link in span.links]
                    yield indent + " ".join([span.name, *format_annotations(span), *links])
                    yield from format_children(span, indent + "  ")

        tree_lines = list(format_children(None, ""))
        assert "\n".join(tree_lines) == dedent(expected).strip()
        assert len(tree_lines) == len(spans)
        assert len({span.context.trace_id for span in spans}) == sum(span.parent is None for span in spans)
        assert (len(self.monitor.started), self.monitor_errors) == (len(self.monitor.steps), 0)
        return spans


def format_annotations(span):
    if span.attributes["adktrace.outcome"] != "ok":
        yield f"[{span.attributes['adktrace.outcome']}]"
    for key in COMPARED_ATTRIBUTES:
        value = span.attributes.get(key)
        if value not in (None, "turn") and (value or key == "adktrace.artifact.version"):
            yield f"{key.rpartition('.')[2]}={','.join(value) if isinstance(value, tuple) else value}"


def assert_common_attributes(span, parent):
    attributes = span.attributes
    assert all(attributes[key] for key in REQUIRED_ATTRIBUTES)
    assert (
        (span.status.status_code is StatusCode.ERROR)
        == (attributes["adktrace.outcome"] == "error")
        == bool(span.events)
    )
    if parent is not None:
        assert attributes["adktrace.turn.id"] == parent.attributes["adktrace.turn.id"]
        same_invocation = attributes["adktrace.invocation.id"] == parent.attributes["adktrace.invocation.id"]
        assert same_invocation == (attributes.get("adktrace.invocation.origin") != "agent_tool")


async def test_transfer_spans():
    billing = create_agent("billing", say("refunded"), call("transfer_to_agent", {"agent_name": "root"}))
    root = create_agent(
        "root", call("transfer_to_agent", {"agent_name": "billing"}), say("hello"), sub_agents=[billing]
    )
    runner = TracingRunner(root)
    await runner.run_turn()
    await runner.run_turn()
    runner.assert_spans("""
        invoke_runner root
          invoke_agent root transferred_to=billing
            chat m
            execute_tool transfer_to_agent
            invoke_agent billing
              chat m
        invoke_runner billing
          invoke_agent billing transferred_to=root
            chat m
            execute_tool transfer_to_agent
          invoke_agent root
            chat m
    """)


async def test_agent_tool_spans():
    runner = TracingRunner(
        create_tool_agent(AgentTool(create_agent("expert", say("42", input_tokens=3))), {"request": "why?"})
    )
    await runner.run_turn()
    runner.assert_spans("""
        invoke_runner a
          invoke_agent a
            chat m
            execute_tool expert
              invoke_runner expert origin=agent_tool
                invoke_agent expert
                  chat m input_tokens=3
            chat m
    """)


async def test_sequential_agent_spans():
    steps = [create_agent("writer", say("rough"), output_key="draft"), create_agent("editor", say("final"))]
    runner = TracingRunner(SequentialAgent("pipeline", sub_agents=steps))
    await runner.run_turn()
    runner.assert_spans("""
        invoke_runner pipeline
          invoke_workflow pipeline
            invoke_agent writer changed_keys=draft
              chat m
            invoke_agent editor
              chat m
    """)


async def test_parallel_agent_spans_with_a_failing_branch():
    blocking_tool = BlockingTool()
    branches = [
        create_agent("fast", say("x")),
        create_agent("slow", call("wait_for_release"), tools=[blocking_tool]),
        create_agent("failing", fail(OSError)),
    ]
    runner = TracingRunner(ParallelAgent("all", sub_agents=branches))
    with pytest.raises(OSError, match=r"^$"):
        await runner.run_turn()
    runner.assert_spans("""
        invoke_runner all [error] type=OSError
          invoke_workflow all [error] type=OSError
            invoke_agent fast
              chat m
            invoke_agent slow [cancelled]
              chat m
              execute_tool wait_for_release [cancelled]
            invoke_agent failing [error] type=OSError
              chat m [error] type=OSError
    """)


async def test_loop_agent_spans():
    runner = TracingRunner(
        LoopAgent("loop", sub_agents=[create_agent("critic", say("again"), call("exit_loop"), tools=[exit_loop])])
    )
    await runner.run_turn()
    runner.assert_spans("""
        invoke_runner loop
          invoke_workflow loop
            invoke_agent critic
              chat m
            invoke_agent critic
              chat m
              execute_tool exit_loop
    """)


async def test_custom_agent_spans_with_durable_services(tmp_path):
    class ArchivingAgent(BaseAgent):
        async def run(self, ctx):
            reply = await ctx.run(self.sub_agents[0])
            ctx.state["version"] = await ctx.save_artifact("reply.txt", Part(text=reply.text))

    sessions = DatabaseSessionService(f"sqlite:///{tmp_path}/sessions.db")
    agent = ArchivingAgent("archiver", sub_agents=[create_agent("writer", say("text"))])
    runner = TracingRunner(
        agent, session_service=sessions, artifact_service=ObjectStoreArtifactService(tmp_path / "artifacts")
    )
    await runner.run_turn()
    await sessions.close()
    runner.assert_spans("""
        invoke_runner archiver
          invoke_agent archiver changed_keys=version
            invoke_agent writer
              chat m
            save_artifact version=0
    """)


async def test_output_retry_spans():
    script = say("nine", input_tokens=1), say("[9]", input_tokens=2)
    runner = TracingRunner(create_agent("a", *script, output_schema=list[int], output_key="scores"))
    await runner.run_turn()
    runner.assert_spans("""
        invoke_runner a
          invoke_agent a changed_keys=scores
            chat m input_tokens=1
            chat m input_tokens=2
    """)


async def test_plugin_callback_spans():
    class RecoveryPlugin(Plugin):
        def before_agent_callback(self, ctx):
            ctx.state["started"] = True

        def before_tool_callback(self, ctx, call):
            return {"cached": True} if call.args else None

        def on_tool_error_callback(self, ctx, call, error):
            return {"handled": True}

        def on_model_error_callback(self, ctx, request, error):
            return "Try later."

    async def compute_reciprocal(by: int = 0):
        return 1 / by

    script = calls([("compute_reciprocal", {"by": 1}), ("compute_reciprocal", {})]), fail(ModelError("Down."))
    runner = TracingRunner(create_agent("a", *script, tools=[compute_reciprocal]), plugins=[RecoveryPlugin()])
    assert (await runner.run_turn()).text == "Try later."
    runner.assert_spans("""
        invoke_runner a
          invoke_agent a
            callback before_agent changed_keys=started
            chat m
            execute_tool compute_reciprocal [skipped]
              callback before_tool
            execute_tool compute_reciprocal [error] type=ZeroDivisionError
              callback before_tool
              callback on_tool_error
            chat m [error] type=ModelError
            callback on_model_error
    """)


async def test_retry_and_fallback_spans():
    script = fail(ModelError("Busy.", retryable=True, retry_after=0.001)), say("late", delay=3600)
    fallback_model = ScriptedModel([say("ok", input_tokens=5)], name="fallback")
    runner = TracingRunner(
        create_agent("a", *script, retry=RetryPolicy(2, 0), model_timeout=0.01, fallback_model=fallback_model)
    )
    await runner.run_turn()
    runner.assert_spans("""
        invoke_runner a
          invoke_agent a
            chat m [error] type=ModelError
            chat m [error] attempt=2 type=ModelTimeoutError
            chat fallback attempt=3 fallback=True input_tokens=5
    """)


async def test_background_agent_spans():
    runner = TracingRunner(
        create_tool_agent(
            AgentTool(create_agent("researcher", say("findings"), background=True)), {"request": "search"}
        )
    )
    turn = await runner.run_turn()
    task = await runner.tasks.wait(get_tool_results(turn)[0]["task_id"])
    spans = runner.assert_spans("""
        invoke_runner a
          invoke_agent a
            chat m
            execute_tool researcher
            chat m
        run_task agent <- execute_tool researcher
          invoke_runner researcher origin=task
            invoke_agent researcher
              chat m
    """)
    assert {span.attributes["adktrace.turn.id"] for span in spans} == {turn.turn_id}
    assert [span.attributes["adktrace.task.id"] for span in spans if span.links] == [task.id]


async def test_cancelled_custom_task_spans():
    blocking_tool = BlockingTool()

    async def export_report(params, ctx):
        await ctx.save_artifact("part.csv", Part(text="1"))
        await blocking_tool()

    async def start_task(ctx: ToolContext):
        return await ctx.spawn_task(TaskSpec("export"))

    runner = TracingRunner(create_tool_agent(start_task), task_kinds={"export": export_report})
    [spawn_result] = get_tool_results(await runner.run_turn())
    await blocking_tool.started.wait()
    await runner.tasks.cancel(spawn_result["result"])
    await runner.tasks.wait(spawn_result["result"])
    runner.assert_spans("""
        invoke_runner a
          invoke_agent a
            chat m
            execute_tool start_task
            chat m
        run_task export [cancelled] <- execute_tool start_task
          invoke_runner a [cancelled] origin=task
            save_artifact version=0
    """)


@pytest.mark.parametrize(("allow", "outcome_suffix"), [(True, ""), (False, " [denied]")])
async def test_session_prompter_spans(allow, outcome_suffix):
    sessions, session_ids = InMemorySessionService(), {"user_id": "u", "session_id": "s"}
    permissions = Permissions(ask=[ToolAccess("*")], prompter=SessionPrompter(sessions, app_name="app"))
    runner = TracingRunner(
        create_tool_agent(load_memory, {"query": "x"}), session_service=sessions, permissions=permissions
    )
    turn = asyncio.create_task(runner.run_turn())
    while not (pending := await runner.approvals.pending(**session_ids)):
        await asyncio.sleep(0)
    await runner.approvals.answer(pending[0].id, Approval(allow, by="ops"), **session_ids)
    await turn
    runner.assert_spans(f"""
        invoke_runner a
          invoke_agent a
            chat m
            execute_tool load_memory{outcome_suffix}
              request_permission tool{outcome_suffix} decided_by=user approver=ops
            chat m
    """)


async def test_mcp_tool_spans():
    script = calls([("add_numbers", {"a": 1, "b": 2}), ("raise_error", {}), ("exit_process", {})]), say("done")
    agent = create_agent("a", *script, tools=[McpToolset(command=SERVER_COMMAND, args=["stdio"])])
    async with TracingRunner(agent, permissions=Permissions(deny=[ToolAccess("exit_process")])) as runner:
        await runner.run_turn()
    runner.assert_spans("""
        invoke_runner a
          invoke_agent a
            chat m
            execute_tool add_numbers
            execute_tool raise_error [error] type=ToolError
            execute_tool exit_process [denied]
              request_permission tool [denied] decided_by=rule
            chat m
    """)


async def test_memory_tool_spans():
    runner = TracingRunner(create_tool_agent(load_memory, {"query": "parrot"}))
    await runner.run_turn("I have a parrot")
    runner.exporter.clear()
    await runner.add_session_to_memory(user_id="u", session_id="s")
    [tool_result] = get_tool_results(await runner.run_turn(session_id="later"))
    assert len(tool_result["memories"]) == 1
    runner.assert_spans("""
        invoke_runner a
          invoke_agent a
            chat m
            execute_tool load_memory
            chat m
    """)


async def test_compaction_spans():
    writer = ScriptedModel([say("summary", input_tokens=7)], name="writer")
    runner = TracingRunner(create_agent("a", say("ok"), repeat=True, compaction=Compaction(2, 1, model=writer)))
    await runner.run_turn()
    await runner.run_turn()
    runner.assert_spans("""
        invoke_runner a
          invoke_agent a
            chat m
        invoke_runner a
          invoke_agent a
            chat writer input_tokens=7
            chat m
    """)
