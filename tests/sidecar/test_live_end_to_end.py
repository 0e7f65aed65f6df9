import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess, build_environment

APP = Path(__file__).with_name("hanging_app.py")


@contextmanager
def run_hanging_app(endpoint, tool, service, stalled_after=600, **variables):
    command = [sys.executable, APP, tool, service, str(stalled_after)]
    environment = build_environment(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, **variables)
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as app:
        try:
            yield app
        finally:
            app.kill()


def get_open_steps(sidecar, service):
    return {step["step"]: step for step in sidecar.get("/api/live")["steps"] if step["service"] == service}


def wait_for_tool_step(sidecar, service, status):
    return wait_until(
        lambda: (step := get_open_steps(sidecar, service).get("tool")) and step["status"] == status and step
    )


def find_source_location(tool):
    [line_number] = [n for n, line in enumerate(APP.read_text().splitlines(), 1) if line.endswith(f"# in {tool}")]
    return f"{APP}:{line_number} in {tool}"


def wait_for_outcome(sidecar, turn_id, outcome):
    expected = {"turn_id": turn_id, "session_id": "monday", "outcome": outcome}
    wait_until(lambda: any(expected.items() <= turn.items() for turn in sidecar.get("/api/turns")["turns"]))


@pytest.mark.parametrize(
    ("tool", "status"),
    [
        ("wait_for_input", "running"),
        ("wait_for_input", "stalled"),
        ("request_approval", "awaiting_permission"),
        ("block_loop", "loop_blocked"),
    ],
)
def test_blocked_step_is_listed_with_source_location_until_it_ends(sidecar, tool, status):
    endpoint = f"{sidecar.url}/v1/traces" if status == "stalled" else sidecar.endpoint
    with run_hanging_app(endpoint, tool, status, 1 if status == "stalled" else 600) as app:
        step = wait_for_tool_step(sidecar, status, status)
        assert (step["name"], step["location"]) == (tool, find_source_location(tool))
        labels = {"service": status, "step": "tool", "status": status}
        wait_until(lambda: sidecar.read_metric("adktrace_open_steps", **labels) == 1)
        wait_until(
            lambda: sidecar.read_metric("adktrace_oldest_open_step_seconds", **labels) > step["age_seconds"] >= 1
        )
        wait_for_outcome(sidecar, step["turn_id"], "running")
        app.communicate(b"\n", 60)
    wait_for_outcome(sidecar, step["turn_id"], "ok")
    assert sidecar.get(f"/api/turns/{step['turn_id']}")["invocation_ids"] == [step["invocation_id"]]
    wait_until(lambda: not get_open_steps(sidecar, status))
    assert sidecar.read_metric("adktrace_open_steps", service=status) == 0


def test_turn_is_lost_while_process_is_suspended_and_after_it_is_killed(tmp_path):
    with SidecarProcess(tmp_path, token="s3cret") as sidecar:
        with run_hanging_app(sidecar.endpoint, "wait_for_input", "shop", ADKTRACE_TOKEN="s3cret") as app:
            turn_id = wait_for_tool_step(sidecar, "shop", "running")["turn_id"]
            app.send_signal(signal.SIGSTOP)
            wait_for_outcome(sidecar, turn_id, "lost")
            app.send_signal(signal.SIGCONT)
            wait_for_outcome(sidecar, turn_id, "running")
            assert wait_for_tool_step(sidecar.restart(), "shop", "running")["turn_id"] == turn_id
        assert wait_for_tool_step(sidecar, "shop", "lost")["location"] == find_source_location("wait_for_input")
        assert sidecar.scrape_metrics().sum_by_label("adktrace_open_steps", "status") == {"lost": 3}
        wait_for_outcome(sidecar, turn_id, "lost")
        turn = sidecar.restart().get(f"/api/turns/{turn_id}")
        assert (turn["outcome"], turn["model_calls"]) == ("lost", 1)
