import random

import pytest

from adktrace.sidecar.storage.queries import TurnQuery
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.storage.helpers import read_recoverable_bytes, write_spans
from tests.support.spans import TurnSpans


@pytest.mark.parametrize("word_count", [1, 4000])
def test_repeated_erasures_leave_no_token(tmp_path, word_count):
    rng = random.Random(word_count)
    with SqliteStore(tmp_path) as store:
        for index in range(8):
            turn = TurnSpans(rng, f"user{index}")
            words = [f"{'qrstuvwx'[index]}zzsecret{index}", *(rng.randbytes(6).hex() for _ in range(word_count))]
            turn.add_tool_call(attributes={"gen_ai.tool.call.result": " ".join(words)})
            turn.add_root()
            write_spans(store, turn.spans)
        for index in range(7):
            store.erase_user(f"user{index}")
            assert f"zzsecret{index}".encode() not in read_recoverable_bytes(tmp_path)
        assert len(store.list_turns(TurnQuery(q="xzzsecret7")).turns) == 1
