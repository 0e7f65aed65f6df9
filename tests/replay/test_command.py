"""The command, and the example that goes from a failed turn's id to a passing test."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import capture_error, capture_output
from tests.support.sidecar import build_environment, run_command

RUNNER = ("--runner", "shop:create_runner")


@pytest.fixture
def turn_id(tmp_path, monkeypatch):
    """The id of the example's failed turn. The current directory is a copy of the example."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "examples/replay_failed_turn", tmp_path / "example"))
    return run_python("shop.py").stdout.removeprefix("Failed turn: ").strip()


def run_python(*arguments):
    return subprocess.run([sys.executable, "-B", *arguments], capture_output=True, text=True, env=build_environment())


def test_the_example_goes_from_a_failed_turn_to_a_passing_test(turn_id):
    output = capture_output("replay", turn_id, *RUNNER, "--save", "failed.json")
    assert "It holds the user's conversation" in output
    assert output.endswith("No divergence.\nThe replayed turn failed with KeyError: 'status'\n")

    source = Path("shop.py").read_text()
    Path("shop.py").write_text(source.replace("ORDERS[order_id]", "ORDERS[order_id.upper()]"))
    process = run_command("replay", "failed.json", *RUNNER, "--live-tool", "find_order", "--save-replay", "order.json")
    assert (process.returncode, process.stderr) == (1, "")
    assert "Divergence in result at agent support > model call 1 > tool find_order:" in process.stdout
    assert '-  "error": "KeyError: \'a-1001\'"\n+  "status": "shipped"\n' in process.stdout

    assert "1 passed" in run_python("-m", "pytest", "--asyncio-mode=auto", "test_shop.py").stdout
    Path("shop.py").write_text(source)
    assert "1 failed" in run_python("-m", "pytest", "--asyncio-mode=auto", "test_shop.py").stdout


def test_each_usage_error_is_one_line(turn_id):
    Path("damaged.json").write_text("{")
    assert "damaged.json is damaged" in capture_error("replay", "damaged.json", *RUNNER)
    assert "missing.json: No such file" in capture_error("replay", "missing.json", *RUNNER)
    assert "no journal of the turn" in capture_error("replay", "0" * 32, *RUNNER)
    assert "must be a Runner" in capture_error("replay", turn_id, "--runner", "shop:agent")
    assert "No module named 'MODULE'" in capture_error("replay", turn_id, "--runner", "MODULE:RUNNER")
    assert "The tools are: find_order." in capture_error("replay", turn_id, *RUNNER, "--live-tool", "find")
