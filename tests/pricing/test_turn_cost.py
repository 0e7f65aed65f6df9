import math

import pytest
from prometheus_client import CollectorRegistry

from adktrace import AgentTool, CostLimitError, LlmAgent, MetricsMonitor, ModelError, RetryPolicy, RunConfig, Runner
from adktrace.testing import ScriptedModel, call, fail, say

ONE_DOLLAR = {"input_tokens": 0, "output_tokens": 100_000}


def create_agent(*script, name="clerk", model_name="gpt-4o", **options):
    model = ScriptedModel(script, name=model_name)
    return LlmAgent(name, model, retry=RetryPolicy(initial_delay=0), **options)


def list_orders() -> str:
    """List the orders."""
    return "None."


def test_cost_includes_agent_tools_and_equals_metric():
    researcher = create_agent(say("Found.", **ONE_DOLLAR), name="researcher")
    agent = create_agent(
        fail(ModelError("Overloaded.", retryable=True)),
        call("researcher", {"request": "Search"}, **ONE_DOLLAR),
        say("Done.", input_tokens=10, output_tokens=1, cache_read_tokens=800_000),
        tools=[AgentTool(researcher)],
    )
    registry = CollectorRegistry()
    result = Runner(agent, monitors=[MetricsMonitor(registry)]).run_sync("Hello")
    samples = [sample for family in registry.collect() for sample in family.samples]
    assert result.cost_usd == 3.000035
    assert sum(s.value for s in samples if s.name == "adktrace_model_cost_usd_total") == pytest.approx(3.000035)


def test_timed_out_attempt_makes_cost_unknown():
    agent = create_agent(say("Late.", delay=60), say("Done.", **ONE_DOLLAR), model_timeout=0.2)
    assert Runner(agent).run_sync("Hello").cost_usd is None


@pytest.mark.parametrize(("limit", "expected_call_count"), [(0, 0), (0.5, 1), (2, 2)])
def test_limit_raises_before_next_call_and_skips_error_callback(limit, expected_call_count):
    script = [call("list_orders", **ONE_DOLLAR)] * 5
    agent = create_agent(*script, tools=[list_orders], on_model_error_callback=lambda ctx, request, error: "Recovered.")
    with pytest.raises(CostLimitError, match="max_cost_usd"):
        Runner(agent).run_sync("Hello", config=RunConfig(max_cost_usd=limit))
    assert len(agent.model.requests) == expected_call_count


def test_limit_counts_agent_tools():
    researcher = create_agent(say("Found.", **ONE_DOLLAR), name="researcher")
    agent = create_agent(call("researcher", {"request": "Search"}), say("Done."), tools=[AgentTool(researcher)])
    with pytest.raises(CostLimitError):
        Runner(agent).run_sync("Hello", config=RunConfig(max_cost_usd=1))


def test_last_call_may_exceed_limit():
    result = Runner(create_agent(say("Done.", **ONE_DOLLAR))).run_sync("Hello", config=RunConfig(max_cost_usd=0.1))
    assert result.cost_usd == 1


def test_unpriced_calls_under_limit_log_one_warning(caplog):
    agent = create_agent(call("list_orders"), say("Done."), model_name="in-house", tools=[list_orders])
    assert Runner(agent).run_sync("Hello", config=RunConfig(max_cost_usd=1)).cost_usd is None
    assert caplog.text.count("'in-house' is unpriced") == 1


@pytest.mark.parametrize("limit", [-1, math.nan, "1"])
def test_invalid_limit_is_rejected(limit):
    with pytest.raises(ValueError, match="max_cost_usd"):
        RunConfig(max_cost_usd=limit)
