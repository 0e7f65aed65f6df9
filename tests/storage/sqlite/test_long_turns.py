from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.deduplication import UNINDEXED_SEGMENTS
from adktrace.sidecar.storage.sqlite.ingest import WriteResult
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.storage.helpers import FakeClock, find_turn, read_stored_spans, write_spans
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans


def write_individually(store, spans, **source):
    for span in spans:
        write_spans(store, [span], **source)


def measure_write_cost(store, spans):
    """Return the SQLite instruction count and changed row count of storing `spans`."""
    ticks = []

    def start_counting(transaction):
        transaction.db.set_progress_handler(lambda: ticks.append(1), 1)
        return transaction.db.total_changes

    def stop_counting(transaction):
        transaction.db.set_progress_handler(None, 0)
        return transaction.db.total_changes

    before = store.submit_write(start_counting).result()
    write_spans(store, spans)
    changes = store.submit_write(stop_counting).result() - before
    return len(ticks), changes


def test_write_cost_does_not_grow_with_turn_length(store, rng):
    turn = TurnSpans(rng)

    def build_tool_calls(count):
        return [
            turn.add_tool_call(attributes={"adktrace.invocation.id": rng.randbytes(16).hex()}) for _ in range(count)
        ]

    def measure_min_cost():
        return min(measure_write_cost(store, build_tool_calls(1)) for _ in range(UNINDEXED_SEGMENTS + 1))

    write_individually(store, build_tool_calls(3 * UNINDEXED_SEGMENTS))
    early = measure_min_cost()
    write_individually(store, build_tool_calls(12 * UNINDEXED_SEGMENTS))
    late = measure_min_cost()
    assert late[0] < 1.2 * early[0]
    assert late[1] <= early[1]
    assert all(find_turn(store, id) for id in sorted(find_turn(store, turn.turn_id).invocation_ids)[::50])


def test_duplicates_in_long_trace_are_detected_until_expiry(tmp_path, rng):
    clock, turn = FakeClock(), TurnSpans(rng)
    options = StoreOptions(retention_seconds=100, clock=clock)
    old, recent = ([turn.add_tool_call() for _ in range(3 * UNINDEXED_SEGMENTS)] for _ in range(2))
    with SqliteStore(tmp_path, options) as store:
        write_individually(store, old)
        clock.now += 60
        write_individually(store, recent)
    with SqliteStore(tmp_path, options) as store:
        assert write_spans(store, old + recent) == WriteResult(duplicate=len(old + recent))
        clock.now += 60
        wait_until(lambda: read_stored_spans(store) == recent)
        assert write_spans(store, old + recent) == WriteResult(accepted=len(old), duplicate=len(recent))
        clock.now += 200
        wait_until(lambda: not read_stored_spans(store))
        with store.open_snapshot() as db:
            assert db.execute("SELECT count(*) FROM long_traces").fetchone() == (0,)


def test_nested_model_spans_in_long_trace_are_counted_once(store, rng):
    turn = TurnSpans(rng)
    call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 7}
    outer = turn.add_plain_span("chat gpt-4o", call)
    inner = turn.add_plain_span("chat gpt-4o", call, parent=outer.span_id)
    write_individually(
        store, [inner, *(turn.add_plain_span("GET /") for _ in range(3 * UNINDEXED_SEGMENTS)), outer], scope="client"
    )
    assert find_turn(store, turn.trace_id.hex()).total_usage.input_tokens == 7
