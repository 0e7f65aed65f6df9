"""Where a turn's labels come from, and what a text search finds."""

import json
import random

import pytest

from adktrace.sidecar.storage.queries import TurnQuery
from tests.storage.helpers import FakeClock, find_turn, is_sidecar_store, sidecar_store_only, sum_samples, write_spans
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans, encode_key_values

RESOURCE = {"service.version": "2.0 (rc 1)", "deployment.environment.name": "prod"}
BUILT_IN_LABELS = {"version": "2.0 (rc 1)", "environment": "prod"}
TEXTS = {
    "french": "Le café de Zoë est fermé",
    "chinese": "我想申请退款谢谢",
    "scrambled": "款式不退",
    "thai": "ขอคืนเงินได้ไหม",
    "korean": "환불을 원해요",
    "hindi": "मुझे किताब चाहिए",
    "arabic": "أريد اِسْتِرْدَاد المال",
    "russian": "Нужен Возврат,\n денег",
    "syntax": "cats NOT dogs, ORA-00060 at 5030",
}


def search_turns(store, text):
    return {turn.user_id for turn in store.list_turns(TurnQuery(q=text)).turns}


def build_turn_with_message(rng, user, text):
    turn = TurnSpans(rng, user)
    messages = json.dumps([{"role": "user", "parts": [{"type": "text", "content": text}]}])
    turn.add_model_call(attributes={"gen_ai.input.messages": messages})
    turn.add_root()
    return turn


def build_third_party_turn(rng, attributes):
    turn = TurnSpans(rng)
    common = {"user.id": "third", "gen_ai.agent.name": "planner"}
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "book", "error.type": "SoldOut"}
    turn.add_plain_span("execute_tool book", common | tool | attributes).status.code = 2
    root = turn.add_plain_span("invoke_agent", common | {"gen_ai.operation.name": "invoke_agent"}, 0, 9, parent=b"")
    root.span_id = turn.root_id
    return turn


@pytest.fixture(scope="module")
def searched_store(backend, tmp_path_factory):
    rng = random.Random(2)
    turns = [build_turn_with_message(rng, user, text) for user, text in TEXTS.items()]
    failed = TurnSpans(rng, "failed")
    failed.add_tool_call("get_weather", {"error.type": "ReadTimeout"}, outcome="error").status.message = "Got 503"
    failed.add_step("agent", "invoke_agent", {"gen_ai.agent.name": "BillingExpert"})
    failed.add_root(labels={"tenant": "Müller GmbH"})
    with backend.open_store(tmp_path_factory.mktemp("store"), keep_content=True) as store:
        for span in (span for turn in (*turns, failed) for span in turn.spans):
            write_spans(store, [span])
        write_spans(
            store, build_third_party_turn(rng, {"gen_ai.tool.call.result": '{"city": "Łódź"}'}).spans, scope="x"
        )
        yield store


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        *[(query, {"french"}) for query in ("cafe", "CAFÉ zoe", "cafe\u0301", "ferm", '"de zoë"')],
        ("退款", {"chinese"}),
        ("退", {"chinese", "scrambled"}),
        ("คืนเงิน", {"thai"}),
        ("환불", {"korean"}),
        ("किताब", {"hindi"}),
        ("استرداد", {"arabic"}),
        ("денег возврат", {"russian"}),
        *[(query, {"syntax"}) for query in ("NOT", "ora-00060", 'cats" NOT (dogs*', "^cats + dogs:")],
        *[(query, {"failed"}) for query in ("503", "timeout", "ReadTimeout", "weather 503 muller", "billing")],
        *[(query, {"third"}) for query in ("lodz", "soldout book", "planner")],
        *[(query, set()) for query in ('"zoë de"', "cafe OR cats", "ORA-01017", "कताब", "user", "*", '"', "\0", "%")],
    ],
)
def test_search_finds_words_in_any_script(searched_store, query, expected):
    assert search_turns(searched_store, query) == expected


def test_erasure_leaves_no_word_or_label_in_the_storage(backend, rng, tmp_path):
    erased, retained = build_turn_with_message(rng, "eve", "zyzzyva"), build_turn_with_message(rng, "bob", "quokka")
    erased.spans[-1].attributes.extend(encode_key_values({"adktrace.label.tenant": "evecorp"}))
    with backend.open_store(tmp_path) as store:
        write_spans(store, erased.spans + retained.spans)
        store.erase_user("eve")
        assert (search_turns(store, "zyzzyva"), search_turns(store, "quokka")) == (set(), {"bob"})
        stored_bytes = backend.read_stored_bytes(tmp_path)
    assert b"yzzyva" not in stored_bytes
    assert b"evecorp" not in stored_bytes


def test_retention_removes_words_and_labels(backend, rng, tmp_path):
    clock, turn = FakeClock(), build_turn_with_message(rng, "eve", "zyzzyva")
    with backend.open_store(tmp_path, clock=clock, retention_seconds=60) as store:
        write_spans(store, turn.spans, resource=RESOURCE)
        clock.now += 50
        write_spans(store, build_turn_with_message(rng, "bob", "quokka").spans)
        clock.now += 20
        wait_until(lambda: not find_turn(store, turn.turn_id))
        assert (search_turns(store, "zyzzyva"), search_turns(store, "quokka")) == (set(), {"bob"})
        assert store.get_filter_values().labels == {}


@pytest.mark.parametrize("step", [1, -1])
def test_root_span_and_resource_determine_the_labels_in_any_order(store, rng, step):
    turn = TurnSpans(rng)
    turn.add_model_call(attributes={"adktrace.label.prompt": "aaa"})
    turn.add_root(labels={"prompt": "bbb", "environment": "canary", "": "x", "empty": ""})
    for span in turn.spans[::step]:
        write_spans(store, [span], resource=RESOURCE)
    assert find_turn(store, turn.turn_id).labels == BUILT_IN_LABELS | {"prompt": "bbb", "environment": "canary"}


def test_third_party_turn_has_labels_tool_outcomes_and_label_metrics(backend, rng, tmp_path):
    clock, turn = FakeClock(), build_third_party_turn(rng, {"adktrace.label.tenant": "Acme Corp"})
    with backend.open_store(tmp_path, clock=clock) as store:
        write_spans(store, turn.spans, scope="x", resource=RESOURCE)
        [listed] = store.list_turns(TurnQuery(label="tenant:Acme Corp", tool="book", tool_outcome="error")).turns
        assert listed.labels == BUILT_IN_LABELS | {"tenant": "Acme Corp"}
        for _ in range(2):
            clock.now += 700
            backend.apply_idle_timeouts(store)
            if is_sidecar_store(store):
                assert sum_samples(store, "label_turns_total", version="2.0 (rc 1)") == 1
                assert sum_samples(store, "label_tool_calls_total", outcome="error") == 1


@pytest.mark.parametrize("is_request_first", [True, False])
def test_turn_has_the_labels_of_the_request_span_above_it(store, rng, is_request_first):
    turn = TurnSpans(rng)
    request = turn.add_plain_span("POST /chat", {"adktrace.label.plan": "pro"}, -1, 200, parent=b"")
    root = turn.add_root(labels={"tenant": "acme"})
    root.parent_span_id = request.span_id
    for span, scope in [(request, "http"), (root, "adktrace")][:: 1 if is_request_first else -1]:
        write_spans(store, [span], scope=scope)
    assert [listed.labels for listed in store.list_turns(TurnQuery()).turns] == [{"plan": "pro", "tenant": "acme"}]


@sidecar_store_only
def test_each_metric_label_has_its_own_cardinality_limit_and_counts_late_calls(backend, rng, tmp_path):
    turns = [TurnSpans(rng) for _ in range(5)]
    with backend.open_store(tmp_path, metric_labels=("app.tenant",), max_label_values=2) as store:
        for index, turn in enumerate(turns):
            root = turn.add_root(labels={"app.tenant": f"t{index}", "version": f"v{index // 4}", "hidden": "x"})
            write_spans(store, [turn.add_model_call(10, 1), root, root])
        write_spans(store, [turns[0].add_model_call(5, 1)])
        assert [sum_samples(store, "label_turns_total", app_tenant=value) for value in ("t0", "other")] == [1, 3]
        assert [sum_samples(store, "label_turns_total", version=value) for value in ("v0", "v1")] == [4, 1]
        assert sum_samples(store, "label_tokens_total", label="app_tenant", app_tenant="t0", kind="input") == 15
        assert sum_samples(store, "label_turns_total", label="hidden") == 0
