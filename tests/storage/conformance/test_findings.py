import json
import random
from itertools import permutations

import pytest

from tests.storage.helpers import find_turn, is_sidecar_store, sum_samples, write_spans
from tests.support.spans import MILLISECOND, TurnSpans

START_NS = 1_800_000_000 * 10**9
CACHE_READ, PROMPT = "gen_ai.usage.cache_read.input_tokens", "adktrace.label.prompt"
TRUNCATED = {"gen_ai.response.finish_reasons": ["length"]}


def create_turn(rng, *calls, index=0, session="s", user="ada"):
    """Return a turn with one model call for each (input tokens, attributes) of `calls`."""
    turn = TurnSpans(rng, user, session, start_ns=START_NS + index * 1000 * MILLISECOND)
    for position, (input_tokens, attributes) in enumerate(calls):
        turn.add_model_call(input_tokens, attributes=attributes, start=10 * position, end=10 * position + 5)
    turn.add_root()
    return turn


def create_third_party_turn(rng, calls):
    """Return a turn with one tool call for each (tool, arguments, result) of `calls`."""
    turn = TurnSpans(rng)
    for index, (tool, arguments, result) in enumerate(calls):
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
        content = {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": result}
        turn.add_plain_span(f"execute_tool {tool}", attributes | content, start=index + 1, end=index + 1.5)
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "clerk"}
    turn.add_plain_span("invoke_agent clerk", attributes, start=0, end=100, parent=b"").span_id = turn.root_id
    turn.turn_id = turn.trace_id.hex()
    return turn


def list_kinds(store, turn):
    return [finding.kind for finding in find_turn(store, turn.turn_id).findings]


@pytest.mark.parametrize(
    ("calls", "expected_kinds"),
    [
        ([(2000, {}), (2400, {CACHE_READ: 1900}), (2900, {CACHE_READ: 2300})], []),
        ([(2000, {CACHE_READ: 1900}), (2400, {})], ["cache_miss"]),
        ([(9000, {CACHE_READ: 8000}), (1200, {})], []),
        ([(9000, {CACHE_READ: 8000, PROMPT: "a"}), (7000, TRUNCATED), (9500, {CACHE_READ: 8000, PROMPT: "a"})], []),
        ([(2000, {CACHE_READ: 1900}), (2400, {"gen_ai.agent.name": "expert"})], []),
        ([(2000, {CACHE_READ: 1900}), (2400, {"gen_ai.request.model": "gpt-4o-mini"})], []),
        ([(100, {}), (3000, {})], []),
        ([(2000, {}), (40_000, {})], ["context_growth"]),
        ([(80_000, {}), (95_000, {}), (110_000, {})], ["context_growth"]),
        ([(110_000, {}), (100_000, {})], []),
        ([(tokens, {"gen_ai.request.model": "gpt-4.1"}) for tokens in (95_000, 110_000)], []),
        ([(100, {}), (200, TRUNCATED)], ["truncated_output"]),
        ([(100, TRUNCATED), (200, {})], []),
    ],
)
def test_model_call_findings(store, rng, calls, expected_kinds):
    turn = create_turn(rng, *calls)
    write_spans(store, turn.spans)
    assert list_kinds(store, turn) == expected_kinds


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize(
    ("first_call", "second_call", "expected_kind"),
    [((2000, {}), (40_000, {}), "context_growth"), ((2000, {CACHE_READ: 1900}), (2400, {}), "cache_miss")],
)
@pytest.mark.parametrize("is_same_turn", [False, True])
def test_ordinary_call_is_compared_with_one_that_arrives_after_its_turn_ended(
    store, rng, order, first_call, second_call, expected_kind, is_same_turn
):
    if is_same_turn:
        turn = create_turn(rng, first_call, second_call)
        requests = [[span] for span in turn.spans]
    else:
        turn = create_turn(rng, second_call, index=1)
        requests = [create_turn(rng, first_call).spans, turn.spans[:1], turn.spans[1:]]
    for index in order:
        write_spans(store, requests[index])
    assert list_kinds(store, turn) == [expected_kind]


@pytest.mark.parametrize(
    ("failure_starts", "success_start", "expected_kinds"),
    [((0, 30), 80, ["retry_storm"]), ((0, 10), 20, []), ((0,), 80, []), ((110, 200), 400, [])],
)
def test_retry_storm_needs_most_of_the_turn(store, rng, failure_starts, success_start, expected_kinds):
    turn = create_turn(rng)
    for start in failure_starts:
        turn.add_model_call(None, None, outcome="error", start=start, end=start + 1)
    turn.add_model_call(start=success_start, end=success_start + 5)
    write_spans(store, turn.spans)
    assert list_kinds(store, turn) == expected_kinds


@pytest.mark.parametrize(
    ("backend", "seed"), [*(("sqlite", seed) for seed in range(6)), ("clickhouse", 0)], indirect=["backend"]
)
def test_findings_and_counts_are_independent_of_arrival_order(backend, tmp_path, clock, rng, seed):
    turns = [
        create_turn(rng, (2000, {PROMPT: "aaaa"}), (2100, {CACHE_READ: 1900, PROMPT: "aaaa"})),
        create_turn(rng, (2200, {PROMPT: "bbbb"} | TRUNCATED), (2300, {PROMPT: "bbbb"}), index=1),
        create_turn(rng, (2400, {PROMPT: "bbbb"}), index=2),
        create_turn(rng, (2400, {}), index=1, user="bob"),
    ]
    task = turns[2].add_step("task", "run_task index", {"error.type": "KeyError"}, "error", start=200, end=300)
    spans = [span for turn in turns for span in turn.spans] * 2
    random.Random(seed).shuffle(spans)
    with backend.open_store(tmp_path, clock=clock) as store:
        for span in spans:
            write_spans(store, [span])
    with backend.open_store(tmp_path, clock=clock) as store:
        for _ in range(2):
            clock.now += 20
            backend.apply_idle_timeouts(store)
            write_spans(store, [turns[1].add_tool_call(), turns[2].add_tool_call()])
        assert [list_kinds(store, turn) for turn in turns] == [[], ["cache_miss"], ["task_failed"], []]
        [cache_miss], [task_failure] = (find_turn(store, turn.turn_id).findings for turn in turns[1:3])
        assert cache_miss.span_id == turns[1].spans[0].span_id.hex()
        assert cache_miss.message.endswith("read 1,900. The prompt hash changed from aaaa to bbbb.")
        assert task_failure[1:] == ("The background task index failed with KeyError.", task.span_id.hex())
        if is_sidecar_store(store):
            assert sum_samples(store, "findings_total") == 2
            assert sum_samples(store, "findings_total", kind="cache_miss", service="shop", agent="clerk") == 1


def format_tool_message(index):
    return json.dumps({"output": {"content": "none", "type": "tool", "id": f"lc_{index}", "tool_call_id": str(index)}})


POLLS = [("poll", "{}", "pending")] * 7 + [("poll", "{}", "done")]


@pytest.mark.parametrize(
    ("calls", "is_loop"),
    [
        ([("search", '{"a": 1, "b": 2}', "none")] * 3 + [("search", '{"b":2,"a":1}', "none")] * 2, True),
        ([("search", "q", format_tool_message(index)) for index in range(5)], True),
        ([("search", "q", "none")] * 4, False),
        ([("search", f'{{"page": {page}}}', "[]") for page in range(8)], False),
        (POLLS, False),
        ([call for poll in POLLS for call in (("sleep", '{"seconds": 5}', "ok"), poll)], False),
        ([("search", "{}", "{}")] * 8, False),
        ([("search", "__REDACTED__", "__REDACTED__")] * 8, False),
    ],
)
def test_third_party_tool_loops(backend, tmp_path, clock, rng, calls, is_loop):
    turn = create_third_party_turn(rng, calls)
    with backend.open_store(tmp_path, clock=clock) as store:
        for span in [turn.spans[-1], *turn.spans[:-1]]:
            write_spans(store, [span], scope="library")
        clock.now += 20
        backend.apply_idle_timeouts(store)
        assert list_kinds(store, turn) == ["tool_loop"] * is_loop
        if is_sidecar_store(store):
            assert sum_samples(store, "findings_total") == is_loop


def test_stored_digests_differ_between_traces(backend, store, tmp_path, rng):
    turns = [create_third_party_turn(rng, [("search", "4711-secret", "none")] * 5) for _ in range(2)]
    write_spans(store, turns[0].spans + turns[1].spans, scope="library")
    records = [parsed.record for turn in turns for parsed in store.get_turn(turn.turn_id).spans]
    assert len({record.arguments_digest for record in records if record.step == "tool"}) == 2
    assert b"4711-secret" not in backend.read_stored_bytes(tmp_path)


def test_imported_findings_are_not_counted(backend, tmp_path, clock, rng):
    turn = create_turn(rng, (100, TRUNCATED | {"adktrace.imported": True}))
    with backend.open_store(tmp_path, clock=clock) as store:
        write_spans(store, turn.spans)
        clock.now += 20
        backend.apply_idle_timeouts(store)
        assert list_kinds(store, turn) == ["truncated_output"]
        if is_sidecar_store(store):
            assert sum_samples(store, "findings_total") == 0


def test_large_turn_is_checked_once_it_is_idle(backend, tmp_path, clock, rng):
    turn = create_turn(rng, *[(100, {})] * 2100, (100, TRUNCATED))
    with backend.open_store(tmp_path, clock=clock) as store:
        write_spans(store, turn.spans[::-1])
        for _ in range(2):
            clock.now += 20
            backend.apply_idle_timeouts(store)
            assert list_kinds(store, turn) == ["truncated_output"]
            if is_sidecar_store(store):
                assert sum_samples(store, "findings_total") == 1
