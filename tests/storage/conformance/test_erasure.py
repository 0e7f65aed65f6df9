import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from adktrace.redaction.sanitize import sanitize_id
from adktrace.sidecar.storage import queries
from adktrace.sidecar.storage.base import Checkpoint, ErasureResult
from adktrace.sidecar.storage.turn_summary import RunningTurn
from tests.storage.helpers import (
    assert_stored_spans,
    get_samples,
    is_sidecar_store,
    read_stored_spans,
    sum_samples,
    write_spans,
)
from tests.support.spans import TurnSpans

USER = "erased-user-4471"
CONTENT = "private-content-9920"


def build_turn(rng, user=USER, trace_id=None):
    """Return a turn of 11 spans, with a row in every step table and a span without the user id."""
    turn, text = TurnSpans(rng, user), CONTENT if user == USER else "public"
    turn.trace_id = trace_id or turn.trace_id
    turn.add_plain_span(f"GET /{text}")
    turn.add_tool_call(outcome="error").status.message = text
    turn.add_permission()
    return turn.add_typical_steps()


def get_present_spans(store):
    return [span for span in read_stored_spans(store) if span.span_id]


def assert_erased(backend, directory):
    stored_bytes = backend.read_stored_bytes(directory)
    assert USER.encode() not in stored_bytes
    assert CONTENT.encode() not in stored_bytes


def test_erasure_removes_only_the_user(backend, store, tmp_path, rng):
    turns = [build_turn(rng, user) for user in [USER, "bob"] * 40]
    spans = [span for turn in turns for span in turn.spans]
    rng.shuffle(spans)
    for start in range(0, len(spans), 50):
        write_spans(store, spans[start : start + 50])
    if is_sidecar_store(store):
        store.save_checkpoints("jaeger", [Checkpoint(100, {"sent": 100})]).result()
    other_turns, samples = [store.get_turn(turn.turn_id) for turn in turns[1::2]], get_samples(store)
    assert CONTENT.encode() in backend.read_stored_bytes(tmp_path)

    assert store.erase_user(USER) == ErasureResult(40, 440)

    assert_erased(backend, tmp_path)
    assert [store.get_turn(turn.turn_id) for turn in turns[1::2]] == other_turns
    assert not any(store.find_turns(id) for turn in turns[::2] for id in (turn.turn_id, turn.trace_id.hex()))
    assert len(store.list_permission_decisions(queries.PermissionQuery()).decisions) == 40
    other_trace_ids = {turn.trace_id for turn in turns[1::2]}
    expected_ids = [span.span_id if span.trace_id in other_trace_ids else b"" for span in spans]
    assert_stored_spans(store, [span for span in spans if span.trace_id in other_trace_ids])
    if is_sidecar_store(store):
        assert get_samples(store) == samples
        assert (store.get_cursor("jaeger"), store.get_end_position()) == (100, 880)
        assert [span.span_id for span in read_stored_spans(store)] == expected_ids
    assert store.erase_user(USER) == ErasureResult(0, 0)


def test_erased_turn_is_not_stored_again_but_new_turns_are(backend, tmp_path, rng):
    turn = build_turn(rng)
    with backend.open_store(tmp_path) as store:
        write_spans(store, turn.spans)
        store.erase_user(USER)
    with backend.open_store(tmp_path) as store:
        turn.add_model_call()
        turn.add_plain_span(CONTENT)
        turn.add_step("task", "task").trace_id = rng.randbytes(16)
        assert [write_spans(store, [span]).accepted for span in turn.spans] == [0] * 14
        store.record_running_turns([RunningTurn(turn.turn_id, 1, turn.trace_id, "shop", "", "", "", USER)]).result()
        assert_erased(backend, tmp_path)
        if is_sidecar_store(store):
            assert sum_samples(store, "model_tokens_total") == 330
        for trace_id in (None, turn.trace_id):
            assert write_spans(store, build_turn(rng, trace_id=trace_id).spans).accepted == 11


def test_shared_trace_keeps_the_other_users_spans(backend, store, tmp_path, rng):
    turn = build_turn(rng)
    other_turns = [build_turn(rng, "bob", turn.trace_id) for _ in range(2)]
    other_spans = [turn.add_plain_span("batch job", parent=b""), *other_turns[0].spans, *other_turns[1].spans]
    turn.spans.pop()
    for _ in range(30):
        turn.add_plain_span(CONTENT)
    for span in other_spans + turn.spans:
        write_spans(store, [span])
    assert store.erase_user(USER) == ErasureResult(1, 41)
    turn.add_plain_span(CONTENT)
    assert not any(write_spans(store, [span]).accepted for span in other_spans + turn.spans)
    assert_stored_spans(store, other_spans)
    assert_erased(backend, tmp_path)


def test_third_party_turn_is_erased_and_counted_once(backend, store, tmp_path, rng):
    turn = TurnSpans(rng)
    turn.add_plain_span("chat", {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 7})
    attributes = {"gen_ai.operation.name": "invoke_agent", "user.id": USER}
    turn.add_plain_span("invoke_agent", attributes, 0, 9, parent=b"").span_id = turn.root_id
    write_spans(store, turn.spans, scope="other")
    assert store.erase_user(USER) == ErasureResult(1, 2)
    assert write_spans(store, turn.spans, scope="other").accepted == 0
    if is_sidecar_store(store):
        assert (sum_samples(store, "invocations_total"), sum_samples(store, "model_tokens_total")) == (1, 7)
    assert_erased(backend, tmp_path)


@pytest.mark.parametrize("turn_user", [USER, "bob"])
def test_tool_failure_that_is_indexed_with_a_later_batch_is_erased(backend, tmp_path, rng, turn_user):
    turn = TurnSpans(rng)
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search", "user.id": USER}
    turn.add_plain_span("execute_tool search", attributes).status.MergeFrom(Status(code=2, message=CONTENT))
    attributes = {"gen_ai.operation.name": "invoke_agent", "user.id": turn_user}
    turn.add_plain_span("invoke_agent", attributes, 0, 9, parent=b"").span_id = turn.root_id
    with backend.open_store(tmp_path, keep_content=True) as store:
        write_spans(store, turn.spans, scope="other")
        write_spans(store, build_turn(rng, "bob").spans)
        store.erase_user(USER)
        assert_erased(backend, tmp_path)
        assert bool(store.find_turns(turn.trace_id.hex())) == (turn_user != USER)


@pytest.mark.parametrize(
    ("key", "value"), [("user.id", USER), ("enduser.id", USER), ("user.id", 4471), ("context.userId", USER)]
)
def test_trace_outside_any_turn_is_erased(store, rng, key, value):
    trace, other_trace = TurnSpans(rng), TurnSpans(rng)
    trace.add_plain_span("GET /profile", {key: value})
    trace.add_plain_span("SELECT")
    other_trace.add_plain_span("GET /profile", {key: f"{value}0"})
    write_spans(store, trace.spans + other_trace.spans, scope="web")
    assert store.erase_user(str(value)) == ErasureResult(0, 2)
    assert [span.trace_id for span in get_present_spans(store)] == [other_trace.trace_id]


def test_custom_key_does_not_erase_another_users_turn(store, rng):
    turn = build_turn(rng, "bob")
    turn.add_tool_call(attributes={"target.user_id": USER})
    write_spans(store, turn.spans)
    assert store.erase_user(USER) == ErasureResult(0, 0)
    assert_stored_spans(store, turn.spans)


@pytest.mark.parametrize("user_id", ["0123456789abcdef" * 2, "x" * 5000, "Zoë/ 1"], ids=["hex", "long", "unicode"])
def test_user_is_found_by_the_id_that_the_application_passed(store, rng, user_id):
    write_spans(store, build_turn(rng, sanitize_id(user_id)).spans)
    assert store.erase_user(user_id) == ErasureResult(1, 11)


def test_empty_user_id_raises_value_error(store):
    with pytest.raises(ValueError, match="must not be empty"):
        store.erase_user("")
