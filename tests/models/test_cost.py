"""Everything that sets a call's price reaches the turn's cost, through each provider's client library."""

import pytest

from adktrace import LlmAgent, ModelError, ProviderModel, Runner
from adktrace.testing import RecordingMonitor
from tests.models.helpers import generate_response
from tests.models.server import KEY, MockResponse
from tests.models.wire import anthropic, chat, gemini
from tests.support.programs import find_free_port


async def measure_cost(server, name, streamed=False, **options):
    server.enqueue(MockResponse(("Hi.",)))
    monitor = RecordingMonitor()
    model = ProviderModel(name, base_url=server.url, api_key=KEY, **options)
    runner = Runner(LlmAgent("clerk", model), monitors=[monitor])
    if streamed:
        async with runner.stream("Hello") as events:
            async for _ in events:
                pass
    else:
        await runner.run("Hello")
    [step] = monitor.of_kind("model")
    assert step.detail.server_address == ("127.0.0.1", server.server_port)
    return step.detail.cost_usd


async def test_audio_tokens_have_audio_price(server_factory, streamed, monkeypatch):
    monkeypatch.setitem(chat.USAGE, "prompt_tokens_details", {"audio_tokens": 90})
    cost = await measure_cost(server_factory("chat"), "gpt-audio", streamed)
    assert cost == pytest.approx((10 * 2.5 + 90 * 32 + 20 * 10) / 1e6)


async def test_image_tokens_have_image_price(server_factory, streamed, monkeypatch):
    monkeypatch.setitem(gemini.USAGE, "candidatesTokensDetails", [{"modality": "IMAGE", "tokenCount": 12}])
    cost = await measure_cost(server_factory("gemini"), "gemini-2.5-flash-image", streamed)
    assert cost == pytest.approx((100 * 0.3 + 12 * 30 + 8 * 2.5) / 1e6)


async def test_one_hour_cache_write_has_higher_price(server_factory, streamed, monkeypatch):
    server = server_factory("anthropic")
    standard_cost = await measure_cost(server, "claude-haiku-4-5", streamed)
    write_count = anthropic.INPUT["cache_creation_input_tokens"]
    cache_creation = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": write_count}
    monkeypatch.setitem(anthropic.INPUT, "cache_creation", cache_creation)
    cost = await measure_cost(server, "claude-haiku-4-5", streamed)
    assert cost > standard_cost
    assert cost - standard_cost == pytest.approx(write_count * (2 - 1.25) / 1e6)


async def test_reported_service_tier_selects_price(server_factory, streamed, monkeypatch):
    server = server_factory("chat")
    standard_cost = await measure_cost(server, "gpt-5", streamed)
    monkeypatch.setitem(chat.HEAD, "service_tier", "flex")
    assert await measure_cost(server, "gpt-5", streamed) == pytest.approx(standard_cost / 2)


async def test_provider_argument_selects_price(server_factory):
    server = server_factory("chat")
    assert await measure_cost(server, "llama-3.3-70b-versatile") is None
    assert await measure_cost(server, "llama-3.3-70b-versatile", provider="groq") > 0
    assert await measure_cost(server, "gpt-4o", provider="vllm") is None


async def test_usage_is_incomplete_only_if_provider_may_have_run_call(server):
    server.enqueue(server.build_error(429), server.build_error(504), server.build_partial_stream("Hi", ending="drop"))
    unreachable = ProviderModel(server.wire.NAME, base_url=f"http://127.0.0.1:{find_free_port()}", api_key=KEY)
    for model, expected in [(unreachable, False), (server.model, False), (server.model, True), (server.model, True)]:
        with pytest.raises(ModelError) as error:
            await generate_response(model, streamed=True)
        assert error.value.usage_incomplete is expected, error.value


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}, 5.25),
        ({"cost": 0.25, "is_byok": True}, None),
        ({"cost": 0}, None),
        ({"cost": "free"}, None),
    ],
)
async def test_gateway_reports_cost(server_factory, streamed, monkeypatch, fields, expected):
    for name, value in fields.items():
        monkeypatch.setitem(chat.USAGE, name, value)
    assert await measure_cost(server_factory("chat"), "claims-reader", streamed) == expected
