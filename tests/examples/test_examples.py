import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

from adktrace.testing import ScriptedModel

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_example(name):
    process = subprocess.run([sys.executable, EXAMPLES_DIRECTORY / f"{name}.py"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.splitlines()


def test_every_example_is_listed_and_tested():
    readme = (EXAMPLES_DIRECTORY / "README.md").read_text(encoding="utf-8")
    for path in EXAMPLES_DIRECTORY.glob("*.py"):
        assert f"({path.name})" in readme
        assert f"test_{path.stem}_output" in globals()


def test_adaptive_instruction_output():
    assert [line for line in run_example("adaptive_instruction") if line.startswith("[")] == [
        "[monday] You teach Python. Explain every term. Record quiz scores.",
        "[monday] You teach Python. Be brief and skip the basics.",
        "[tuesday] You teach Python. Be brief and skip the basics.",
    ]


def test_logging_monitor_output():
    pattern = r"(\w+) (turn=\w{32} invocation=\w{32}) (.*) in [\d.]+ ms"
    levels, ids, steps = zip(*re.findall(pattern, "\n".join(run_example("logging_monitor"))), strict=True)
    assert (levels, len(set(ids))) == (("INFO", "WARNING", "INFO", "INFO", "INFO"), 1)
    assert steps == (
        "model scripted: ok",
        "tool get_stock: ConnectionError: The warehouse is unreachable.",
        "model scripted: ok",
        "agent clerk: ok",
        "invocation clerk: ok",
    )


def test_user_preferences_output():
    assert run_example("user_preferences") == [
        'summary.json version 0: {"message": "Hello", "language": "French", "reply": "Bonjour !"}',
        'summary.json version 1: {"message": "Goodbye", "language": "French", "reply": "Au revoir !"}',
    ]


def test_model_config_output():
    first, _, second, saved = run_example("model_config")
    metadata = json.loads(saved.removeprefix("response.json version 1: "))
    assert (first, second) == ("temperature: 0.1", "temperature: 0.9")
    assert (metadata["id"], metadata["finish_reason"], metadata["usage"]["input_tokens"]) == ("response_2", "stop", 20)


def test_inspect_artifacts_output():
    files = [
        {"name": "note.txt", "type": "text/plain", "bytes": 10},
        {"name": "sales.csv", "type": "text/csv", "bytes": 19},
    ]
    assert run_example("inspect_artifacts")[0] == str({"files": files})


def test_ask_permission_output():
    assert run_example("ask_permission")[:-1] == [
        "wrote notes.txt: Buy tea.",
        "declined: Replace notes.txt",
        "declined: Create ../notes.txt",
    ]


def test_background_agent_output():
    assert run_example("background_agent")[1:3] == [
        "researcher completed: The report is saved: steel wins.",
        "artifacts of the session: ['report.md']",
    ]


async def test_examples_send_expected_model_requests():
    config, preferences, background = (
        runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))
        for name in ("model_config", "user_preferences", "background_agent")
    )
    await config["main"](poet := ScriptedModel(config["SCRIPT"]))
    await preferences["main"](greeter := ScriptedModel(preferences["SCRIPT"]))
    await background["main"](
        assistant := ScriptedModel(background["ASSISTANT_SCRIPT"]), ScriptedModel(background["RESEARCHER_SCRIPT"])
    )
    assert [request.config.temperature for request in poet.requests] == [0.1, 0.9]
    assert greeter.requests[0].instruction == "Answer in French."
    assert "steel wins" in assistant.requests[-1].contents[-2].text
