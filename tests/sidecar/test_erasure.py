import subprocess
import sys

import pytest

from adktrace.semconv.live_report import LiveReport, LiveStep, encode_report
from tests.storage.helpers import read_recoverable_bytes
from tests.support.sidecar import SidecarProcess, run_command
from tests.support.spans import TurnSpans, build_request

KILLED_ERASURE = """
import os, signal, sys
from pathlib import Path
from adktrace.sidecar.storage.sqlite import erasure, store

delete_turns, calls = erasure._delete_turns, []

def kill_in_second_transaction(*arguments):
    if calls:
        os.kill(os.getpid(), signal.SIGKILL)
    calls.append(delete_turns(*arguments))

erasure._delete_turns = kill_in_second_transaction
store.SqliteStore(Path(sys.argv[1])).erase_user(sys.argv[2])
"""


@pytest.mark.parametrize("user", ["team/zoë %41?#/", ".."])
def test_command_erases_the_user(sidecar, rng, user):
    sidecar.send(build_request(TurnSpans(rng, user).add_typical_steps().spans))
    output = run_command("erase", "--user", user, "--url", sidecar.url).stdout
    assert "Erased 1 turn and 8 spans" in output
    assert "forwarded" in output
    assert not sidecar.get("/api/turns", user=user)["turns"]


def test_empty_user_id_is_rejected(sidecar):
    assert sidecar.http.delete("/api/users/").status_code == 400


def test_live_steps_are_erased_and_not_reported_again(tmp_path, rng):
    def build_step(user):
        ids = {"turn_id": rng.randbytes(16).hex(), "trace_id": rng.randbytes(16).hex(), "span_id": "ab" * 8}
        return LiveStep("tool", "search", "running", 2.0, user_id=user, **ids)

    steps = [build_step("live-user-4471"), build_step("bob")]
    with SidecarProcess(tmp_path) as sidecar:
        for sequence in (1, 2):
            sidecar.send(encode_report(LiveReport("process", sequence, "shop", steps)).SerializeToString(), "/v1/logs")
            if sequence == 1:
                assert sidecar.http.delete("/api/users/live-user-4471").json() == {"turns": 1, "spans": 0}
            assert [step["user_id"] for step in sidecar.get("/api/live")["steps"]] == ["bob"]
        assert b"live-user-4471" not in read_recoverable_bytes(sidecar.data)


def test_killed_erasure_can_be_repeated(tmp_path, rng):
    turns = [TurnSpans(rng, user).add_typical_steps() for user in ["killed-user-4471", "bob"] * 40]
    with SidecarProcess(tmp_path) as sidecar:
        sidecar.send(build_request([span for turn in turns for span in turn.spans]))
        sidecar.kill()
        command = [sys.executable, "-c", KILLED_ERASURE, sidecar.data, "killed-user-4471"]
        assert subprocess.run(command, timeout=120).returncode == -9
        sidecar.start()
        assert sidecar.http.delete("/api/users/killed-user-4471").json() == {"turns": 8, "spans": 64}
        assert b"killed-user-4471" not in read_recoverable_bytes(sidecar.data)
        assert {len(sidecar.get(f"/api/turns/{turn.turn_id}")["spans"]) for turn in turns[1::2]} == {8}
