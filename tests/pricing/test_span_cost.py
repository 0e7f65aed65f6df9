"""The cost of spans in a real sidecar."""

import json
import random

import pytest

from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans, build_request

PRICES = '[models."in-house-*"]\ninput = 1\noutput = 2\n\n[models."openai:gpt-4o-mini"]\ninput = 10\noutput = 20\n'
TOKENS = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prices")
    (directory / "prices.toml").write_text(PRICES)
    with SidecarProcess(directory, "--prices", directory / "prices.toml") as process:
        yield process


def send_call(sidecar, model, attributes, error_message=""):
    """Send one third-party model span, and return its turn."""
    turn = TurnSpans(random.Random(repr((model, attributes, error_message))))
    common = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": model}
    span = turn.add_plain_span(f"chat {model}", common | attributes, parent=b"")
    if error_message:
        span.status.code, span.status.message = 2, error_message
    sidecar.send(build_request(turn.spans, scope="app"))
    return sidecar.get(f"/api/turns/{turn.trace_id.hex()}")


@pytest.mark.parametrize(
    ("model", "attributes", "expected_microdollars"),
    [
        ("openai/gpt-4o", {}, 3500),
        ("gpt-audio", {"gen_ai.usage.audio.input_tokens": 1000}, 33_000),
        ("gpt-audio", {"llm.token_count.completion_details.audio": "100"}, 8900),
        ("gemini-2.5-flash-image", {"gen_ai.usage.image.output_tokens": 100}, 3300),
        ("claude-haiku-4-5", {"gen_ai.usage.details.cache_write_1h_tokens": 1000}, 2500),
        ("gpt-5", {"openai.request.service_tier": "priority", "openai.response.service_tier": "flex"}, 1125),
        ("gpt-5", {"llm.invocation_parameters": '{"service_tier": "priority"}'}, 4500),
        ("gpt-5", {"openai.response.service_tier": "scale"}, None),
        ("llama-3.3-70b-versatile", {"server.address": "api.groq.com"}, 669),
        ("llama-3.3-70b-versatile", {"server.address": "localhost"}, None),
        ("claims-reader", {"llm.cost.total": 0.0125}, 12_500),
        ("claims-reader", {"langfuse.observation.cost_details": '{"input": 0.01, "output": 0.02}'}, 30_000),
        ("claims-reader", {"gen_ai.cost.total_cost": 0.0}, None),
        ("gpt-4o", {"operation.cost": 0.5}, 500_000),
        ("gpt-4o", {"llm.cost.total": float("nan"), "gen_ai.usage.cost": -1}, 3500),
        ("gpt-4o-mini", {"operation.cost": 0.5}, 12_000),
    ],
)
def test_attributes_determine_cost(sidecar, model, attributes, expected_microdollars):
    expected = None if expected_microdollars is None else pytest.approx(expected_microdollars / 1e6)
    assert send_call(sidecar, model, TOKENS | attributes)["cost_usd"] == expected


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (
            TOKENS | {"gen_ai.usage.cache_read_input_tokens": 900, "gen_ai.usage.cache_creation_input_tokens": 200},
            (2100, 100),
        ),
        (TOKENS | {"gen_ai.usage.cache_read_input_tokens": 900}, (1000, 100)),
        (TOKENS | {"gen_ai.usage.cache_read_input_tokens": 900, "gen_ai.usage.total_tokens": 2000}, (1900, 100)),
        (TOKENS | {"gen_ai.usage.reasoning_tokens": 400}, (1000, 500)),
        (TOKENS | {"gen_ai.usage.reasoning_tokens": 40, "gen_ai.usage.total_tokens": 1140}, (1000, 140)),
        (
            {"langfuse.observation.usage_details": json.dumps({"input": 50, "input_cached_tokens": 20, "output": 5})},
            (70, 5),
        ),
        ({"mlflow.chat.tokenUsage": json.dumps({"input_tokens": 50, "output_tokens": 5})}, (50, 5)),
        ({"llm.cost.total": 0.01}, (None, None)),
    ],
)
def test_totals_include_tokens_that_are_reported_separately(sidecar, attributes, expected):
    turn = send_call(sidecar, "gpt-4o", attributes)
    assert (turn["input_tokens"], turn["output_tokens"]) == expected


def test_embedding_call_is_priced(sidecar):
    attributes = {"gen_ai.operation.name": "embeddings", "gen_ai.usage.input_tokens": 10**6}
    assert send_call(sidecar, "text-embedding-3-large", attributes)["cost_usd"] == 0.13


@pytest.mark.parametrize(("message", "expected"), [("Request timed out.", None), ("Rate limit reached.", 0)])
def test_failed_call_is_unpriced_if_it_timed_out(sidecar, message, expected):
    assert send_call(sidecar, "gpt-4o", {}, message)["cost_usd"] == expected


def test_stored_cost_is_unchanged_by_another_prices_file(tmp_path):
    (tmp_path / "prices.toml").write_text(PRICES)
    turn = TurnSpans(random.Random(1))
    turn.add_model_call(1000, 100, "in-house-8b")
    turn.add_model_call(1000, 100, "gpt-4o-mini", {"gen_ai.provider.name": "openai", "adktrace.cost.usd": 0.5})
    turn.add_model_call(1000, 100, "gpt-4o")
    turn.add_root()
    with SidecarProcess(tmp_path, "--prices", tmp_path / "prices.toml") as sidecar:
        sidecar.send(build_request(turn.spans))
        (tmp_path / "prices.toml").write_text('[models."*"]\ninput = 99\noutput = 99\n')
        sidecar.restart()
        stored_turn = sidecar.get(f"/api/turns/{turn.turn_id}")
        assert sidecar.read_metric("adktrace_model_cost_usd_total") == pytest.approx(0.0167)
    assert stored_turn["cost_usd"] == 0.0167
    model_spans = [span for span in stored_turn["spans"] if span["name"].startswith("chat")]
    assert sorted(span["cost_usd"] for span in model_spans) == [0.0012, 0.0035, 0.012]
    assert all(span["attributes"]["adktrace.cost.usd"] == span["cost_usd"] for span in model_spans)
