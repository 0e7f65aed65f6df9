"""A model's name loses only a provider prefix, and a filter accepts it with or without one."""

import random

import pytest

from tests.debugger.helpers import send_turns
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("model_names")) as process:
        yield process


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("openai/gpt-4o", "gpt-4o"),
        ("anthropic:claude-x", "claude-x"),
        ("gemini/models/gemini-x", "gemini-x"),
        ("openrouter/meta-llama/llama-x", "meta-llama/llama-x"),
        ("HuggingFaceTB/SmolLM2", "HuggingFaceTB/SmolLM2"),
        ("my-team/model", "my-team/model"),
        ("openai-team/model", "openai-team/model"),
        ("mistral:7b", "mistral:7b"),
    ],
)
def test_either_spelling_finds_the_turn(sidecar, requested, expected):
    turn = TurnSpans(random.Random(requested))
    turn.add_model_call(model=requested)
    turn.add_root()
    send_turns(sidecar, turn)
    for spelling in (requested, expected):
        [summary] = sidecar.get("/api/turns", model=spelling)["turns"]
        assert (summary["turn_id"], list(summary["models"])) == (turn.turn_id, [expected])
