from dataclasses import replace
from itertools import permutations

import pytest

from tests.storage.helpers import find_turn, is_sidecar_store, sidecar_store_only, sum_samples, write_spans
from tests.support.spans import TurnSpans, encode_key_values


def add_score_event(span, value, time_ns=1, comment="Wrong refund"):
    key = "label" if isinstance(value, str) else "value"
    attributes = {"name": "thumbs", f"score.{key}": value, "explanation": comment}
    attributes = encode_key_values({f"gen_ai.evaluation.{key}": value for key, value in attributes.items()})
    span.events.add(name="gen_ai.evaluation.result", time_unix_nano=time_ns, attributes=attributes)
    return span


def create_score_span(rng, turn, value, time_ns=1):
    span = TurnSpans(rng).add_plain_span("record_score", {"adktrace.score.turn_id": turn.turn_id}, parent=b"")
    return add_score_event(span, value, time_ns)


def get_scores(store, turn_id):
    return {name: (score.value, score.comment) for name, score in find_turn(store, turn_id).scores.items()}


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_newest_score_counts_in_any_order(backend, tmp_path, rng, order):
    turn = TurnSpans(rng).add_typical_steps()
    requests = [turn.spans, [create_score_span(rng, turn, 1, 10)], [create_score_span(rng, turn, -0.25, 20)]]
    for index in order:
        with backend.open_store(tmp_path) as store:
            write_spans(store, requests[index] * 2)
    with backend.open_store(tmp_path) as store:
        assert get_scores(store, turn.turn_id) == {"thumbs": (-0.25, "Wrong refund")}
        if is_sidecar_store(store):
            assert sum_samples(store, "scores_total") == 1
            assert (
                sum_samples(store, "score_changes_total", direction="increase")
                - sum_samples(store, "score_changes_total", direction="decrease")
                == -0.25
            )


def test_score_changes_nothing_else_in_its_turn(store, rng):
    turn = TurnSpans(rng).add_typical_steps()
    write_spans(store, turn.spans)
    before = store.get_turn(turn.turn_id)
    write_spans(store, [create_score_span(rng, turn, 1)])
    after = store.get_turn(turn.turn_id)
    assert replace(after.turn, scores={}) == before.turn
    assert (after.spans, len(after.score_spans)) == (before.spans, 1)


def test_third_party_event_scores_the_turn_of_its_span_without_the_comment(backend, store, tmp_path, rng):
    first, second = TurnSpans(rng), TurnSpans(rng)
    second.trace_id = first.trace_id
    write_spans(store, first.add_typical_steps().spans + second.add_typical_steps().spans)
    evaluation = TurnSpans(rng).add_plain_span("evaluate", parent=b"")
    evaluation.links.add(trace_id=second.trace_id, span_id=second.root_id)
    other = TurnSpans(rng)
    agent = other.add_plain_span("invoke_agent a", {"gen_ai.operation.name": "invoke_agent"}, parent=b"")
    write_spans(store, [add_score_event(evaluation, "fail"), add_score_event(agent, 0.5)], scope="library")
    scores = [get_scores(store, id) for id in (first.turn_id, second.turn_id, other.trace_id.hex())]
    assert scores == [{}, {"thumbs": (0, "")}, {"thumbs": (0.5, "")}]
    assert b"Wrong refund" not in backend.read_stored_bytes(tmp_path)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "neutral", [1]])
def test_score_without_a_finite_value_is_ignored(store, rng, value):
    turn = TurnSpans(rng).add_typical_steps()
    write_spans(store, [*turn.spans, create_score_span(rng, turn, value)])
    assert get_scores(store, turn.turn_id) == {}


def test_erasure_removes_scores_and_rejects_later_ones(backend, store, tmp_path, rng):
    turn, absent_turn = TurnSpans(rng).add_typical_steps(), TurnSpans(rng)
    pending = create_score_span(rng, absent_turn, 1)
    pending.attributes.extend(encode_key_values({"user.id": "ada"}))
    write_spans(store, [*turn.spans, create_score_span(rng, turn, 1), pending])
    assert b"Wrong refund" in backend.read_stored_bytes(tmp_path)
    store.erase_user("ada")
    assert write_spans(store, [create_score_span(rng, turn, 0, 2)]).accepted == 0
    assert b"Wrong refund" not in backend.read_stored_bytes(tmp_path)


@sidecar_store_only
def test_forwarded_spans_reproduce_scores(backend, store, tmp_path_factory, rng):
    turn = TurnSpans(rng).add_typical_steps()
    write_spans(store, turn.spans)
    write_spans(store, [create_score_span(rng, turn, "pass")], scope="library")
    with backend.open_store(tmp_path_factory.mktemp("destination")) as destination:
        for batch in store.read_batches(0, 10):
            destination.write_request(batch.request).result()
        assert get_scores(destination, turn.turn_id) == {"thumbs": (1, "")}
