import random
from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data import providers

from adktrace.pricing.cost import calculate_cost
from adktrace.semconv.attributes import USAGE_DETAILS
from adktrace.semconv.step_record import StepRecord

CALL_TIME = datetime(2027, 1, 6, 12, tzinfo=UTC)
CALL_TIME_NS = int(CALL_TIME.timestamp()) * 10**9
TOKENS = {"input_tokens": 3000, "output_tokens": 200}


def calculate_usd(outcome="ok", **fields):
    cost = calculate_cost(StepRecord("model", outcome, **fields), CALL_TIME_NS)
    return None if cost is None else cost / 1e12


def calculate_library_usd(provider, model, context=None, **counts):
    price = genai_prices.calc_price(
        genai_prices.Usage(**counts),
        model,
        provider_id=provider,
        genai_request_timestamp=CALL_TIME,
        price_context=context,
    )
    return pytest.approx(float(price.total_price), rel=1e-6)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google", "deepseek", "perplexity", "groq", "aws"])
def test_cost_matches_library_for_random_usage_and_tier(provider):
    rng = random.Random(provider)
    comparison_count = 0
    for model in next(entry for entry in providers if entry.id == provider).models:
        contexts = [{}, *(variant.when for variant in model.price_variants or ())]
        for size in (5000, 200_000, 200_001, 900_000):
            counts = {"input_tokens": size, "output_tokens": 2000}
            counts |= {name: rng.randrange(200, 400) for name in ("cache_read_tokens", "cache_write_tokens")}
            details = {name: rng.randrange(1, 50) + 50 * name.startswith("input") for name in USAGE_DETAILS}
            details = rng.choice([{}, details])
            reasoning, context = rng.randrange(400), rng.choice(contexts)
            actual = calculate_usd(
                provider=provider,
                model=model.id,
                reasoning_tokens=reasoning,
                usage_details=details,
                service_tier=next(iter(context.values()), ""),
                **counts,
            )
            if actual is not None and model.is_match(model.id):
                expected = calculate_library_usd(
                    provider, model.id, context, output_reasoning_tokens=reasoning, **counts, **details
                )
                assert actual == expected, (model.id, context)
                comparison_count += 1
    assert comparison_count >= 20


@pytest.mark.parametrize(
    ("provider", "address", "model", "expected_provider", "expected_model"),
    [
        ("openai", "", "openai/gpt-4o", "openai", "gpt-4o"),
        ("", "", "openai:gpt-4o", "openai", "gpt-4o"),
        ("openai.responses", "127.0.0.1", "gpt-4o", "openai", "gpt-4o"),
        ("langchain", "", "gpt-4o", "openai", "gpt-4o"),
        ("gemini", "", "anthropic/claude-haiku-4-5", "anthropic", "claude-haiku-4-5"),
        ("openai", "gateway.internal", "claude-haiku-4-5", "anthropic", "claude-haiku-4-5"),
        ("gcp.gemini", "", "models/gemini-2.5-flash", "google", "gemini-2.5-flash"),
        ("", "", "gemini/gemini-2.5-flash", "google", "gemini-2.5-flash"),
        ("vertex_ai", "", "publishers/google/models/gemini-2.5-flash", "google", "gemini-2.5-flash"),
        ("openai", "api.groq.com", "llama-3.3-70b-versatile", "groq", "llama-3.3-70b-versatile"),
        ("openai", "api.groq.com", "openai/gpt-oss-120b", "groq", "openai/gpt-oss-120b"),
        ("groq.chat", "127.0.0.1", "llama-3.3-70b-versatile", "groq", "llama-3.3-70b-versatile"),
        ("litellm", "", "groq/llama-3.3-70b-versatile", "groq", "llama-3.3-70b-versatile"),
        ("", "", "groq:llama-3.3-70b-versatile", "groq", "llama-3.3-70b-versatile"),
        ("openai", "openrouter.ai", "deepseek/deepseek-r1", "openrouter", "deepseek/deepseek-r1"),
        ("", "", "openrouter/deepseek/deepseek-r1", "openrouter", "deepseek/deepseek-r1"),
        ("azure.ai.openai", "", "gpt-4o", "azure", "gpt-4o"),
        ("", "", "accounts/fireworks/models/qwen3-235b-a22b", "fireworks", "accounts/fireworks/models/qwen3-235b-a22b"),
        ("", "", "us.amazon.nova-pro-v1:0", "aws", "us.amazon.nova-pro-v1:0"),
        ("x_ai", "", "grok-3", "x-ai", "grok-3"),
        ("mistral_ai", "", "mistral-large-latest", "mistral", "mistral-large-latest"),
    ],
)
def test_serving_provider_determines_price(provider, address, model, expected_provider, expected_model):
    actual = calculate_usd(provider=provider, server_address=address, model=model, **TOKENS)
    assert actual == calculate_library_usd(expected_provider, expected_model, **TOKENS)


@pytest.mark.parametrize(
    ("provider", "address", "model"),
    [
        *((name, "", "gpt-4o") for name in ("ollama", "ollama_chat", "hosted_vllm", "llama.cpp", "LM Studio")),
        ("openai", "localhost", "deepseek-r1:8b"),
        ("openai", "localhost", "mistral:7b"),
        ("openai", "localhost", "mistral:instruct"),
        ("openai", "localhost", "gpt-oss-20b"),
        ("openai", "", "openai/gpt-oss-20b"),
        ("openai", "gpu.internal", "deepseek-ai/DeepSeek-R1"),
        ("openai", "gpu.internal", "mistralai/Mistral-7B-Instruct"),
        ("openai", "gpu.internal", "google/gemma-3-27b-it"),
        ("openai", "gpu.internal", "deepseek/deepseek-r1"),
        ("gemini", "", "ollama_chat/deepseek-r1"),
        ("", "", "deepseek-r1"),
        ("openai", "api.groq.com", "gpt-4o"),
        ("openai", "", "whisper-1"),
    ],
)
def test_model_without_list_price_at_its_server_is_unpriced(provider, address, model):
    assert calculate_usd(provider=provider, server_address=address, model=model, **TOKENS) is None


def test_response_model_determines_price():
    expected = calculate_library_usd("openai", "gpt-4o", **TOKENS)
    assert calculate_usd(provider="openai", model="my-deployment", **TOKENS) is None
    assert calculate_usd(provider="openai", model="my-deployment", response_model="gpt-4o", **TOKENS) == expected
    assert calculate_usd(provider="openai", model="gpt-4o", response_model="x", **TOKENS) == expected


def test_tier_without_list_price_is_unpriced():
    assert calculate_usd(provider="openai", model="gpt-5", service_tier="scale", **TOKENS) is None
    assert calculate_usd(provider="azure", model="gpt-5", service_tier="flex", **TOKENS) is None


def test_contradictory_counts_are_unpriced():
    assert calculate_usd(model="gpt-audio", usage_details={"input_audio_tokens": 3001}, **TOKENS) is None


@pytest.mark.parametrize(
    ("outcome", "error_type", "expected"),
    [
        ("ok", "", None),
        ("cancelled", "", None),
        ("error", "RateLimitError", 0),
        ("error", "ConnectTimeout", 0),
        ("error", "APITimeoutError", None),
        ("error", "DEADLINE_EXCEEDED", None),
        ("error", "504", None),
    ],
)
def test_call_without_usage_is_free_only_if_rejected(outcome, error_type, expected):
    assert calculate_usd(outcome, model="gpt-4o", error_type=error_type) == expected
