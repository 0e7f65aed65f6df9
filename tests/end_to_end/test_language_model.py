"""The same path with a real language model, whose reported token counts are the expected values."""

from adktrace import CallbackContext, GenerationConfig, LlmAgent, Part, ProviderModel, Runner, TracingMonitor
from adktrace.testing import replay_turn
from tests.end_to_end.backend_queries import fetch_turn_spans, format_tree, query_sums, wait_until_visible
from tests.models.language_model import MODEL, run_language_model
from tests.replay.helpers import reload_recording

TREE = f"""\
invoke_runner guide
  invoke_agent guide
    chat {MODEL}
    callback after_model
      save_artifact
"""


async def save_response(ctx: CallbackContext, response):
    await ctx.save_artifact("answer.txt", Part(text=response.content.text))


async def test_token_counts_match_and_turns_replay_without_the_server(tmp_path, sidecar, jaeger, prometheus):
    monitor = TracingMonitor(sidecar.endpoint)
    with run_language_model(tmp_path) as (base_url, usages):
        agent = LlmAgent(
            name="guide",
            model=ProviderModel(MODEL, base_url=base_url),
            instruction="Answer in one sentence.",
            generation_config=GenerationConfig(max_output_tokens=12),
            after_model_callback=save_response,
        )
        runner = Runner(agent, app_name="atlas", monitors=[monitor])
        result = await runner.run("What is the capital of France?", user_id="ada", session_id="monday")
        async with runner.stream("And of Italy?", user_id="ada", session_id="monday") as stream:
            events = [event async for event in stream]
    assert result.text
    assert any(event.partial for event in events)
    # The model's server has stopped.
    for turn_id, text in ((result.turn_id, result.text), (events[-1].turn_id, events[-1].text)):
        report = await replay_turn(runner, reload_recording(await runner.export_turn(turn_id), tmp_path))
        assert (report.divergence, report.result.text) == (None, text)
    wait_until_visible(monitor, sidecar, jaeger, prometheus)

    in_jaeger = {}
    for turn in (result, events[-1]):
        spans = fetch_turn_spans(jaeger, "atlas", turn.turn_id)
        assert format_tree(spans) == TREE
        attributes = [span["attributes"] for span in spans]
        found_ids = {(item["adktrace.turn.id"], item["adktrace.invocation.id"]) for item in attributes}
        assert found_ids == {(turn.turn_id, turn.invocation_id)}
        [chat] = [item for item in attributes if item["adktrace.step"] == "model"]
        in_jaeger[chat["gen_ai.response.id"]] = chat["gen_ai.usage.input_tokens"], chat["gen_ai.usage.output_tokens"]
    reported = {id: (usage["prompt_tokens"], usage["completion_tokens"]) for id, usage in usages.items()}
    assert in_jaeger == reported

    totals = dict(zip(("input", "output"), map(sum, zip(*reported.values(), strict=True)), strict=True))
    assert sidecar.scrape_metrics().sum_by_label("adktrace_model_tokens_total", "direction", service="atlas") == totals
    assert query_sums(prometheus, 'model_tokens_total{service="atlas"}', "direction") == totals
    assert query_sums(prometheus, 'artifact_version_count{service="atlas"}', "scope") == {"session": 2}
    assert query_sums(prometheus, 'artifact_version_sum{service="atlas"}', "scope") == {"session": 0 + 1}
