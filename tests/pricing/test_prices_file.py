import pytest

from adktrace import LlmAgent, Runner
from adktrace.testing import ScriptedModel, say
from tests.support.sidecar import run_command

PRICES = """# Negotiated rates
[models."*-8b"]
input = 7
output = 7

[models."in-house-*"]
input = 0.20
output = 0.60
input_audio = 10

[models."in-house-large"]
input = 1
output = "3"

[models."openai:gpt-4o"]
input = 2.00
cache_read = 1.00
output = 8.00

[models."vllm:qwen3:4b"]
input = 0
output = 0
"""


@pytest.fixture
def prices_path(tmp_path, monkeypatch):
    path = tmp_path / "my prices.toml"
    path.write_text(PRICES)
    monkeypatch.setenv("ADKTRACE_PRICES", f'"{path}" ')
    return path


def measure_cost(name, provider="scripted", **counts):
    model = ScriptedModel([say("Hi.", input_tokens=10**6, output_tokens=10**6, **counts)], name=name, provider=provider)
    return Runner(LlmAgent("clerk", model)).run_sync("Hello").cost_usd


@pytest.mark.parametrize(
    ("name", "provider", "counts", "expected"),
    [
        ("in-house-8b", "vllm", {}, 0.8),
        ("team/In-House-8B", "vllm", {"cache_read_tokens": 500}, 0.8),
        ("in-house-8b", "vllm", {"input_audio_tokens": 500_000}, 5.7),
        ("in-house-large", "vllm", {}, 4),
        ("gpt-4o", "openai", {"cache_read_tokens": 500_000}, 9.5),
        ("openai/gpt-4o", "openai.chat", {}, 10),
        ("gpt-4o", "scripted", {}, 10),
        ("gpt-4o", "azure", {}, 12.5),
        ("qwen3:4b", "vllm", {}, 0),
        ("qwen3:4b", "ollama", {}, None),
    ],
)
def test_most_specific_entry_sets_cost(prices_path, name, provider, counts, expected):
    assert measure_cost(name, provider, **counts) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_and_crlf_are_accepted(prices_path, encoding):
    prices_path.write_text(PRICES, encoding, newline="\r\n")
    assert measure_cost("in-house-8b") == 0.8


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[models."a-*"]\ninput = -1', 'models."a-*".input must be a number from 0'),
        ("[models.a]\ninput = nan", "models.a.input must be a number"),
        ("[models.a]\ninput = true", "models.a.input must be a number"),
        ('[models.a]\ninput = "low\\ncost"', "models.a.input must be a number"),
        ("[models.a]\ninput = 1\nouput = 2", "models.a.ouput is not a known rate. Use input, output"),
        ("[models.a]\noutput = 1", "models.a.input is missing"),
        ("[models.gpt-4.1]\ninput = 1", "Quote a model name that contains a dot"),
        ("[models]\na = 1", "models.a must be a table"),
        ("[model.a]\ninput = 1", "model is not a table of prices"),
        ("[models.a]\ninput = $0.20", "Line 2, at 'input', is not valid TOML"),
        pytest.param("#" * (2**20 + 1), "larger than 1,048,576 bytes", id="too large"),
    ],
)
def test_invalid_file_is_rejected_with_key_and_cause(prices_path, text, expected):
    prices_path.write_text(text)
    with pytest.raises(ValueError, match=r"\ACannot use ADKTRACE_PRICES [^\n]*\Z") as error:
        measure_cost("a")
    assert expected in str(error.value)


def test_sidecar_reports_missing_file_in_one_line(tmp_path):
    result = run_command("sidecar", "--prices", tmp_path / "missing.toml")
    [line] = result.stderr.splitlines()
    assert result.returncode != 0
    assert "--prices" in line
    assert "No such file" in line
