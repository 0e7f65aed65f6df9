import sqlite3
from contextlib import closing

from tests.debugger.helpers import send_turns
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans


def test_corrupt_turn_returns_503_with_the_cause(tmp_path, rng):
    turn = TurnSpans(rng).add_typical_steps()
    with SidecarProcess(tmp_path) as sidecar:
        send_turns(sidecar, turn)
        with closing(sqlite3.connect(sidecar.data / "spans.db", timeout=60)) as db, db:
            db.execute("UPDATE batches SET request = zeroblob(64)")
        for path in ("/api/turns/", "/turns/"):
            response = sidecar.http.get(path + turn.turn_id)
            assert (response.status_code, "corrupt" in response.text) == (503, True)
