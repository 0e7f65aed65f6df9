import pytest

from tests.forwarding.harness import open_forwarding_store, wait_for_results
from tests.storage.helpers import write_spans
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans


@pytest.mark.parametrize("sample", ["100%", "1%"])
def test_erased_spans_that_wait_in_a_retry_are_not_forwarded(tmp_path, receiver, rng, caplog, sample):
    erased_turn, other_turn = TurnSpans(rng, "ada").add_typical_steps(), TurnSpans(rng, "bob").add_typical_steps()
    for turn in (erased_turn, other_turn):
        turn.add_tool_call(outcome="error")
    receiver.stop()
    with open_forwarding_store(tmp_path, receiver.url, sample=sample) as store:
        write_spans(store, erased_turn.spans + other_turn.spans)
        wait_until(lambda: "Cannot forward" in caplog.text)
        store.erase_user("ada")
        receiver.start()
        assert wait_for_results(store) == {"erased": 9, "sent": 9}
    assert receiver.spans == other_turn.spans
