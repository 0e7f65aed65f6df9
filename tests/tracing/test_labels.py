import pytest

from adktrace import AgentBuilder, LlmAgent, ReadonlyContext, Runner, TaskSpec, ToolContext
from adktrace.testing import RecordingMonitor, ScriptedModel, call, say
from tests.tracing.receiver import get_attributes


def create_agent(name="clerk", script=(), **options):
    return LlmAgent(name, ScriptedModel([*script, say("Done")], repeat=True), **options)


def get_prompt_hash(state=None, **options):
    monitor = RecordingMonitor()
    Runner(create_agent(**options), monitors=[monitor]).run_sync("Go", state=state)
    return monitor.of_kind("model")[0].detail.prompt_hash


async def test_labels_reach_every_context_and_span(monitor_factory, receiver):
    seen_labels = []

    async def start_task(ctx: ToolContext):
        seen_labels.append(ctx.labels)
        await ctx.spawn_task(TaskSpec("index"))

    async def run_index_task(params, ctx):
        seen_labels.append(ctx.labels)

    def get_instruction(ctx: ReadonlyContext):
        seen_labels.append(ctx.labels)
        return "Help."

    expert = create_agent("expert", instruction=get_instruction)
    agent = create_agent(script=[call("start_task"), call("expert", {"request": "x"})], tools=[start_task, expert])
    monitor = monitor_factory()
    options = {"labels": {"region": "eu", "tenant": "none"}, "task_kinds": {"index": run_index_task}}
    async with Runner(agent, monitors=[monitor], **options) as runner:
        await runner.run("Go", labels={"tenant": "東京", "api_key": "hunter2"})
    assert monitor.flush(60)
    assert seen_labels == [{"region": "eu", "tenant": "東京", "api_key": "hunter2"}] * 3
    with pytest.raises(TypeError):
        seen_labels[0]["tenant"] = "other"
    spans = [get_attributes(span) for span in receiver.spans]
    assert {span["adktrace.step"] for span in spans} == {"invocation", "agent", "model", "tool", "task"}
    for span in spans:
        assert [span[f"adktrace.label.{key}"] for key in seen_labels[0]] == ["eu", "東京", "[REDACTED]"]
    prompts = {(span["adktrace.step"], span["gen_ai.agent.name"]): span.get("adktrace.label.prompt") for span in spans}
    assert prompts["invocation", "clerk"] == prompts["model", "clerk"] != prompts["model", "expert"]


async def test_stream_and_builder_accept_labels():
    seen_labels = []
    builder = AgentBuilder("clerk").with_model(ScriptedModel([say("Done")], repeat=True)).with_labels({"a": "1"})
    runner = builder.with_before_agent_callback(lambda ctx: seen_labels.append(ctx.labels)).build()
    async with runner.stream("Go", labels={"b": "2"}) as events:
        assert [event async for event in events]
    await runner.run("Go")
    assert seen_labels == [{"a": "1", "b": "2"}, {"a": "1"}]


@pytest.mark.parametrize(
    ("labels", "error_type", "message"),
    [
        (["a"], TypeError, "must be a mapping"),
        ({"tenant": 7}, TypeError, "'tenant' must be a str"),
        ({7: "a"}, TypeError, "key must be a str"),
        ({"a:b": "c"}, ValueError, "'a:b'"),
        ({"": "c"}, ValueError, "1 to 64"),
        ({"a": "x" * 257}, ValueError, "limit is 256"),
        ({f"k{index}": "" for index in range(17)}, ValueError, "at most 16"),
    ],
)
def test_invalid_labels_are_rejected(labels, error_type, message):
    with pytest.raises(error_type, match=message):
        Runner(create_agent(), labels=labels)
    with pytest.raises(error_type, match=message):
        Runner(create_agent()).run_sync("Go", labels=labels)


def test_prompt_hash_depends_only_on_template_and_tools():
    def find_order(order_id: str):
        return order_id

    def create_provider(text):
        return lambda ctx: text

    baseline = get_prompt_hash({"name": "Ada"}, instruction="Greet {name}.")
    assert baseline == get_prompt_hash({"name": "Bob"}, instruction="Greet {name}.") == "87786c33"
    hashes = [
        baseline,
        get_prompt_hash({"name": "Ada"}, instruction="Greet {name}!"),
        get_prompt_hash({"name": "Ada"}, instruction="Greet {name}.", tools=[find_order]),
        get_prompt_hash(instruction=create_provider("Be brief.")),
        get_prompt_hash(instruction=create_provider("Be thorough.")),
    ]
    assert len(set(hashes)) == len(hashes)
