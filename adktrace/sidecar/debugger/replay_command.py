"""The `adktrace replay` command that a turn's page offers."""

import re

from adktrace.semconv.attributes import STEP
from adktrace.sidecar.storage.results.turns import TurnDetail

_is_runtime_id = re.compile(r"[0-9a-f]{32}").fullmatch
# These characters are literal in every shell.
_is_portable_id = re.compile(r"[\w@.:+/=-]+", re.ASCII).fullmatch


def build_replay_command(turn: TurnDetail) -> str | None:
    """Return the command for `turn`, or None if the runtime did not run it.

    Senders control the ids. The user and session only avoid a scan, so they are omitted unless they need no quoting,
    which also excludes an id that was masked or truncated.
    """
    if not (_is_runtime_id(turn.turn_id) and any(STEP in span.attributes for span in turn.spans)):
        return None
    command = f"adktrace replay {turn.turn_id}"
    if _is_portable_id(turn.user_id or "") and _is_portable_id(turn.session_id or ""):
        command += f" --user={turn.user_id} --session={turn.session_id}"
    return f"{command} --runner MODULE:RUNNER"
