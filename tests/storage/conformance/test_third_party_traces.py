"""Traces with other libraries' spans give exact turns and metrics, whatever the order, grouping and duplication."""

import random
from itertools import count

import pytest

from adktrace.otlp.attribute_values import decode_attribute
from adktrace.sidecar.storage.queries import StepFilter
from adktrace.sidecar.storage.turn_reports import to_turn_summary
from adktrace.sidecar.storage.turn_summary import LOST_AFTER_SECONDS, THIRD_PARTY_IDLE_SECONDS
from tests.storage.helpers import (
    FakeClock,
    get_samples,
    is_sidecar_store,
    read_stored_requests,
    sidecar_store_only,
    sum_samples,
)
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans, build_request, decode_spans

CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.provider.name": "openai"}
USAGE = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
CACHED = {"gen_ai.usage.cache_read.input_tokens": 800}
FAILED = {"error.type": "RateLimitError"}
CHAIN = {"openinference.span.kind": "CHAIN"}
COST_USD, CACHED_COST_USD = 0.0035, 0.0025
START_NS = 1_790_000_000 * 10**9

service_numbers = count()


class Trace(TurnSpans):
    """A trace whose spans each have a scope. Equal seeds give equal ids."""

    def __init__(self, seed):
        super().__init__(random.Random(seed), start_ns=START_NS)
        self.scopes = {}

    def add_span(self, parent, attributes=None, start=1, end=2, scope="library"):
        span = self.add_plain_span("span", attributes, start, end, parent.span_id if parent else b"")
        self.scopes[span.span_id] = scope
        return span

    def add_agent(self, parent, name="planner", attributes=None, start=0, end=100):
        agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        return self.add_span(parent, agent | (attributes or {}), start, end)

    def add_tool(self, parent, name="search", attributes=None, **options):
        tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        return self.add_span(parent, tool | (attributes or {}), **options)

    def serialize_spans(self, spans, service):
        # Concatenated protobuf messages are merged.
        return b"".join(build_request([span], service, self.scopes.get(span.span_id, "adktrace")) for span in spans)


class Harness:
    def __init__(self, backend, store):
        self.backend, self.store = backend, store
        self.service = ""

    def start_service(self):
        self.service = f"service-{next(service_numbers)}"

    def send_spans(self, trace, spans):
        self.store.write_request(trace.serialize_spans(spans, self.service)).result()

    def advance_clock(self, seconds=THIRD_PARTY_IDLE_SECONDS):
        self.store.options.clock.now += seconds
        self.backend.apply_idle_timeouts(self.store)

    def sum_metric(self, name, **labels):
        return sum_samples(self.store, name, service=self.service, **labels)

    def get_turns(self, trace):
        return [to_turn_summary(turn) for turn in self.store.find_turns_by_trace(trace.trace_id)]

    def get_agreed_turn(self, trace):
        """Return the only turn of `trace` after the idle timeout, and check that the metrics have its figures."""
        self.advance_clock()
        [turn] = self.get_turns(trace)
        if is_sidecar_store(self.store):
            assert {
                "turns": self.sum_metric("invocations_total", outcome=turn.outcome),
                "calls": (self.sum_metric("model_calls_total"), self.sum_metric("tool_calls_total")),
                "tool_errors": self.sum_metric("tool_calls_total", outcome="error"),
                "input_tokens": self.sum_metric("model_tokens_total", direction="input"),
                "unpriced_calls": self.sum_metric("model_unpriced_calls_total"),
                "cost": pytest.approx(self.sum_metric("model_cost_usd_total")),
            } == {
                "turns": 1,
                "calls": (turn.model_calls, turn.tool_calls),
                "tool_errors": turn.tool_errors,
                "input_tokens": turn.reported_input_tokens,
                "unpriced_calls": turn.unpriced_calls,
                "cost": turn.priced_cost_usd,
            }
        return turn


@pytest.fixture
def harness(backend, tmp_path):
    with backend.open_store(tmp_path, clock=FakeClock()) as store:
        harness = Harness(backend, store)
        harness.start_service()
        yield harness


def build_gateway_call(trace):
    request = trace.add_span(trace.add_span(trace.add_agent(None), CHAT | USAGE), {"http.request.method": "POST"})
    trace.add_span(request, CHAT | USAGE | CACHED | {"gen_ai.request.model": "openai/gpt-4o"}, scope="gateway")
    return {"model_calls": 1, "input_tokens": 1000, "cost_usd": CACHED_COST_USD}


def build_inner_span_without_usage(trace):
    trace.add_span(trace.add_span(trace.add_agent(None), CHAT | USAGE), CHAT, scope="client")
    return {"model_calls": 1, "cost_usd": COST_USD}


def build_retried_call(trace):
    outer = trace.add_span(trace.add_agent(None), CHAT | USAGE, 1, 9)
    trace.add_span(outer, CHAT | FAILED, 2, 3, "client")
    trace.add_span(outer, CHAT | USAGE, 4, 8, "client")
    return {"outcome": "ok", "model_calls": 2, "cost_usd": COST_USD}


def build_sum_over_two_calls(trace, inner_usage=USAGE):
    total = {key: 2 * value for key, value in USAGE.items()}
    outer = trace.add_span(trace.add_agent(None), CHAT | total, 1, 9)
    for start in (2, 5):
        trace.add_span(outer, CHAT | inner_usage, start, start + 2, "client")
    return {"model_calls": 2, "input_tokens": 2000, "cost_usd": 2 * COST_USD}


def build_sum_over_two_calls_without_usage(trace):
    return build_sum_over_two_calls(trace, {})


def build_request_and_log_record(trace):
    agent = trace.add_agent(None)
    for start in (1, 2):
        trace.add_span(agent, CHAT, start, 5)
        trace.add_span(agent, CHAT | USAGE, 7 + start, 7 + start)
    return {"model_calls": 2, "cost_usd": 2 * COST_USD}


def build_consecutive_calls_of_which_one_lacks_usage(trace):
    agent = trace.add_agent(None)
    trace.add_span(agent, CHAT, 1, 2)
    trace.add_span(agent, CHAT | USAGE, 3, 4)
    return {"model_calls": 2, "input_tokens": None, "cost_usd": None}


def build_parallel_calls_that_two_libraries_report(trace):
    request = trace.add_span(None, {}, 0, 100)
    agent = trace.add_agent(request)
    for _ in range(2):
        trace.add_span(agent, CHAT | USAGE, 1, 9)
        trace.add_span(request, CHAT | USAGE | CACHED, 2, 8, "client")
    return {"model_calls": 2, "cost_usd": 2 * CACHED_COST_USD}


def build_model_call_in_tool_in_model_span(trace):
    trace.add_span(trace.add_tool(trace.add_span(trace.add_agent(None), CHAT | USAGE)), CHAT | USAGE)
    return {"model_calls": 2, "tool_calls": 1}


def build_mcp_client_and_server(trace):
    agent = trace.add_agent(None)
    trace.add_span(agent, CHAT | USAGE)
    trace.add_tool(trace.add_span(trace.add_tool(agent, "docs_search")), "search", FAILED, scope="server")
    return {"tool_calls": 1, "tool_errors": 1, "tools": ["docs_search"]}


def build_tool_that_calls_another_tool(trace):
    trace.add_tool(trace.add_tool(None, "research"), "search", scope="server")
    return {"tool_calls": 2, "input_tokens": 0}


def build_agent_without_model_spans(trace):
    trace.add_tool(trace.add_agent(None))
    return {"model_calls": 0, "input_tokens": None, "cost_usd": None}


def build_delegate_without_model_spans(trace):
    agent = trace.add_agent(None)
    trace.add_span(agent, CHAT | USAGE)
    trace.add_agent(trace.add_tool(agent), "remote", start=1)
    return {"model_calls": 1, "input_tokens": None, "reported_input_tokens": 1000}


def build_failed_chain_under_request(trace):
    request = trace.add_span(None, {"session.id": "visit-1", "enduser.id": "ada@example.com"}, 0, 100, "web")
    trace.add_span(trace.add_span(request, CHAIN | FAILED, 1, 9), CHAT | USAGE, 2, 3)
    return {"outcome": "error", "session_id": "visit-1", "user_id": "ada@example.com"}


def build_run_under_request_with_remote_parent(trace):
    request = trace.add_span(None, {}, 0, 100, "web")
    request.parent_span_id, request.kind = b"upstream", request.SPAN_KIND_SERVER
    trace.add_span(request, CHAT | USAGE, 1, 2)
    trace.add_tool(request, start=3, end=4)
    return {"outcome": "ok", "model_calls": 1, "tool_calls": 1}


def build_interrupt(trace):
    interrupt = {"error.type": "langgraph.errors.GraphInterrupt"}
    agent = trace.add_agent(None, attributes=interrupt)
    trace.add_span(agent, CHAT | USAGE)
    trace.add_tool(agent, attributes=interrupt)
    return {"outcome": "ok", "tool_errors": 0}


def build_calls_inside_first_party_tool(trace):
    trace.add_root()
    trace.add_model_call(1000, 100)
    tool = trace.add_tool_call("docs_search", start=10, end=50)
    server_tool = trace.add_tool(tool, "search", start=11, end=49, scope="server")
    trace.add_span(trace.add_agent(server_tool, "reader", start=12, end=48), CHAT | USAGE, 13, 20)
    return {"turn_id": trace.turn_id, "user_id": "ada", "tools": ["docs_search"], "tool_calls": 1, "model_calls": 2}


def build_call_with_missing_parent_during_first_party_turn(trace):
    trace.add_root()
    trace.add_span(None, CHAT | USAGE, 10, 20).parent_span_id = b"not sent"
    return {"turn_id": trace.turn_id, "input_tokens": 1000}


def build_gateway_span_inside_first_party_model_call(trace):
    trace.add_root()
    trace.add_span(trace.add_model_call(1000, 100), CHAT | USAGE)
    return {"turn_id": trace.turn_id, "model_calls": 1, "input_tokens": 1000}


def build_gateway_span_whose_http_client_span_is_missing(trace):
    trace.add_root()
    trace.add_model_call(1000, 100, "openai/gpt-4o", start=1, end=9)
    for usage in (USAGE, USAGE | {"gen_ai.usage.input_tokens": 7}):
        trace.add_span(None, CHAT | usage, 2, 8, "gateway").parent_span_id = b"missing!"
    return {"turn_id": trace.turn_id, "model_calls": 2, "input_tokens": 1007}


def build_mcp_server_span_whose_client_span_is_missing(trace):
    trace.add_root()
    trace.add_tool_call("search", start=1, end=9)
    trace.add_tool(None, start=2, end=8).parent_span_id = b"missing!"
    return {"turn_id": trace.turn_id, "tool_calls": 1}


def build_alias_that_a_detached_gateway_span_resolves(trace):
    trace.add_span(trace.add_agent(None), CHAT | USAGE | {"gen_ai.request.model": "alias"}, 1, 9)
    trace.add_span(None, CHAT | USAGE, 2, 8, "gateway").parent_span_id = b"missing!"
    return {"model_calls": 1, "input_tokens": 1000, "cost_usd": COST_USD}


def build_response_id_on_hosts_with_different_clocks(trace):
    agent = trace.add_agent(None)
    for start, scope in ((1, "client"), (50, "gateway")):
        trace.add_span(agent, CHAT | USAGE | {"gen_ai.response.id": "resp-1"}, start, start + 5, scope)
    return {"model_calls": 1, "input_tokens": 1000}


def build_parallel_tool_calls_that_two_libraries_report(trace):
    agent = trace.add_agent(None)
    for scope in ("framework", "framework", "mcp", "mcp"):
        trace.add_tool(agent, start=1, end=9, scope=scope)
    trace.add_span(agent, CHAT | USAGE, 10, 11)
    return {"tool_calls": 2}


BUILDERS = [
    build_alias_that_a_detached_gateway_span_resolves,
    build_response_id_on_hosts_with_different_clocks,
    build_parallel_tool_calls_that_two_libraries_report,
    build_gateway_span_whose_http_client_span_is_missing,
    build_mcp_server_span_whose_client_span_is_missing,
    build_gateway_call,
    build_inner_span_without_usage,
    build_retried_call,
    build_sum_over_two_calls,
    build_sum_over_two_calls_without_usage,
    build_request_and_log_record,
    build_consecutive_calls_of_which_one_lacks_usage,
    build_parallel_calls_that_two_libraries_report,
    build_model_call_in_tool_in_model_span,
    build_mcp_client_and_server,
    build_tool_that_calls_another_tool,
    build_agent_without_model_spans,
    build_delegate_without_model_spans,
    build_failed_chain_under_request,
    build_run_under_request_with_remote_parent,
    build_interrupt,
    build_calls_inside_first_party_tool,
    build_call_with_missing_parent_during_first_party_turn,
    build_gateway_span_inside_first_party_model_call,
]


@pytest.mark.parametrize("build_trace", BUILDERS)
def test_turn_and_metrics_are_exact_in_both_orders(harness, build_trace):
    for step in (1, -1):
        trace = Trace(f"order {step}")
        expected = build_trace(trace)
        harness.start_service()
        for span in trace.spans[::step]:
            harness.send_spans(trace, [span])
        turn = harness.get_agreed_turn(trace)
        assert {field: getattr(turn, field) for field in expected} == expected


def build_random_trace(seed):
    trace = Trace(seed)
    rng = trace.rng
    parents = [trace.add_root() if rng.random() < 0.4 else trace.add_span(None, {"user.id": "bob"}, 0, 100, "web")]
    for _ in range(rng.randint(2, 14)):
        parent, start = rng.choice(parents), rng.randint(1, 6)
        options = {"start": start, "end": start + rng.randint(0, 4), "scope": rng.choice(["framework", "client"])}
        error = rng.choice([{}, {}, FAILED])
        match rng.choice(["model", "model", "tool", "agent", "chain", "other"]):
            case "model":
                span = trace.add_span(parent, CHAT | rng.choice([{}, USAGE, USAGE | CACHED]) | error, **options)
            case "tool":
                span = trace.add_tool(parent, rng.choice(["search", "save"]), error, **options)
            case "agent":
                span = trace.add_agent(parent, rng.choice(["planner", "booker"]), error, start, options["end"])
            case kind:
                span = trace.add_span(parent, CHAIN | error if kind == "chain" else {"session.id": "s"}, **options)
        parents.append(span)
    return trace


def read_results(backend, directory, requests, traces):
    """Write `requests`, with a restart halfway. Return the turns and metrics, and the forwarded requests."""
    clock, middle = FakeClock(), len(requests) // 2
    for part in (requests[:middle], requests[middle:]):
        with backend.open_store(directory, clock=clock) as store:
            for request in part:
                store.write_request(request).result()
    with backend.open_store(directory, clock=clock) as store:
        harness = Harness(backend, store)
        harness.advance_clock()
        metrics = {key: value for key, value in get_samples(store).items() if "sidecar" not in key[0]}
        forwarded_requests = read_stored_requests(store)
        return ([harness.get_turns(trace) for trace in traces], metrics), forwarded_requests


def test_any_order_grouping_and_duplication_gives_the_same_turns_and_metrics(backend, tmp_path, rng):
    traces = [build_random_trace(seed) for seed in range(backend.scale_count(80))]
    whole_requests = [trace.serialize_spans(trace.spans, "shop") for trace in traces]
    expected, _ = read_results(backend, tmp_path / "whole", whole_requests, traces)
    assert sum(turn.model_calls for turns in expected[0] for turn in turns) > len(traces)

    single_requests = [trace.serialize_spans([span], "shop") for trace in traces for span in trace.spans] * 2
    rng.shuffle(single_requests)
    requests = []
    while single_requests:
        size = rng.choice([1, 3, 40])
        requests.append(b"".join(single_requests[:size]))
        del single_requests[:size]
    actual, forwarded_requests = read_results(backend, tmp_path / "shuffled", requests, traces)
    assert actual == expected
    assert read_results(backend, tmp_path / "second", forwarded_requests[::-1], traces)[0] == expected


def test_call_waits_for_its_agent_while_the_run_continues(harness):
    trace = Trace(1)
    agent = trace.add_agent(None)
    harness.send_spans(trace, [trace.add_span(agent, CHAT | USAGE)])
    harness.advance_clock(120)
    if is_sidecar_store(harness.store):
        assert harness.sum_metric("model_calls_total") + harness.sum_metric("invocations_total") == 0
    harness.send_spans(trace, [agent])
    assert harness.get_agreed_turn(trace).agent == "planner"
    if is_sidecar_store(harness.store):
        assert harness.sum_metric("model_calls_total", agent="planner") == 1


def test_calls_of_a_lost_run_are_counted(harness):
    trace = Trace(1)
    agent = trace.add_agent(None)
    harness.send_spans(trace, [trace.add_span(agent, CHAT | USAGE), trace.add_tool(agent, attributes=FAILED)])
    for seconds in (THIRD_PARTY_IDLE_SECONDS, LOST_AFTER_SECONDS):
        harness.advance_clock(seconds)
    assert [turn.outcome for turn in harness.get_turns(trace)] == ["lost"]
    if is_sidecar_store(harness.store):
        assert harness.sum_metric("model_calls_total") == harness.sum_metric("tool_calls_total", outcome="error") == 1
    report = harness.store.get_tool_report(StepFilter(since="0"))
    assert [(tool.tool, tool.calls) for tool in report.tools] == [("search", 1)]


@sidecar_store_only
def test_calls_of_a_run_that_is_never_idle_are_counted(harness):
    trace = Trace(1)
    agent = trace.add_agent(None)
    for _ in range(13):
        harness.send_spans(trace, [trace.add_span(agent, CHAT | USAGE | {"gen_ai.agent.name": "planner"})])
        harness.advance_clock(5)
    assert harness.sum_metric("model_calls_total", agent="planner") == 12


@sidecar_store_only
def test_late_span_adds_only_the_usage_that_its_call_lacked(harness):
    trace = Trace(1)
    outer = trace.add_span(trace.add_agent(None), CHAT)
    harness.send_spans(trace, trace.spans)
    for _ in range(2):
        harness.advance_clock()
        outer = trace.add_span(outer, CHAT | USAGE)
        harness.send_spans(trace, [outer])
    harness.advance_clock()
    assert [harness.sum_metric(f"{name}_total") for name in ("invocations", "model_calls", "model_tokens")] == [
        1,
        1,
        1100,
    ]
    assert harness.sum_metric("model_cost_usd_total") == COST_USD


def test_long_trace_sent_span_by_span_is_exact_when_its_root_arrives(harness):
    trace = Trace(1)
    agent = trace.add_agent(None, end=1000)
    call_count = harness.backend.scale_count(130)
    for start in range(1, call_count + 1):
        harness.send_spans(trace, [trace.add_span(agent, CHAT | USAGE, start, start + 1)])
    harness.send_spans(trace, [agent])
    assert [(turn.outcome, turn.model_calls) for turn in harness.get_turns(trace)] == [("ok", call_count)]
    assert harness.get_agreed_turn(trace).model_calls == call_count


def test_parent_cycle_is_stored_and_counted(harness):
    trace = Trace(1)
    first = trace.add_span(None, CHAT | USAGE)
    first.parent_span_id = trace.add_span(first, CHAT | USAGE).span_id
    harness.send_spans(trace, trace.spans)
    assert [turn.model_calls for turn in harness.get_turns(trace)] == [1]


def test_first_party_turn_shows_third_party_spans_and_counts_each_call_on_one(harness):
    trace = Trace(1)
    build_calls_inside_first_party_tool(trace)
    harness.send_spans(trace, trace.spans)
    spans = harness.store.get_turn(trace.turn_id).spans
    assert len(spans) == len(trace.spans)
    records = [parsed.record for parsed in spans if not parsed.is_first_party]
    assert [(record.step, record.agent, record.counted) for record in records] == [
        ("tool", "clerk", False),
        ("agent", "reader", True),
        ("model", "reader", True),
    ]


@sidecar_store_only
def test_stored_spans_have_what_was_read_as_attributes(harness):
    trace = Trace(1)
    build_gateway_call(trace)
    trace.add_span(trace.spans[0], CHAT | FAILED | {"adktrace.outcome": "ok"}, 50, 60)
    harness.send_spans(trace, trace.spans)
    [batch] = harness.store.read_batches(0)
    pairs = [
        [decode_attribute(item.SerializeToString()) for item in span.attributes] for span in decode_spans(batch.request)
    ]
    assert all(len(dict(span_pairs)) == len(span_pairs) for span_pairs in pairs)
    root, call, _, duplicate, failed_call = map(dict, pairs)
    assert (root["adktrace.step"], root["adktrace.outcome"], failed_call["adktrace.outcome"]) == (
        "invocation",
        "error",
        "error",
    )
    assert call.items() >= {
        ("adktrace.step", "model"),
        ("adktrace.turn.id", trace.trace_id.hex()),
        ("adktrace.agent.name", "planner"),
        ("adktrace.usage.input_tokens", 1000),
        ("adktrace.cost.usd", CACHED_COST_USD),
    }
    assert duplicate["adktrace.counted"] is False
    assert "adktrace.cost.usd" not in duplicate


@sidecar_store_only
def test_calls_are_counted_before_retention_deletes_their_spans(backend, tmp_path):
    with backend.open_store(tmp_path, clock=FakeClock(), retention_seconds=1) as store:
        harness, trace = Harness(backend, store), Trace(1)
        harness.start_service()
        build_gateway_call(trace)
        harness.send_spans(trace, trace.spans)
        harness.advance_clock(2)
        wait_until(lambda: not store.read_batches(0))
        assert harness.sum_metric("model_tokens_total", direction="input") == 1000


def test_erasure_removes_third_party_spans_of_a_first_party_turn_and_counts_them(harness):
    trace = Trace(1)
    build_calls_inside_first_party_tool(trace)
    for span in trace.spans[::-1]:
        harness.send_spans(trace, [span])
    harness.store.erase_user("ada")
    harness.advance_clock()
    assert harness.get_turns(trace) == []
    assert harness.store.get_span_ids([trace.trace_id]) == set()
    if is_sidecar_store(harness.store):
        assert (harness.sum_metric("model_calls_total"), harness.sum_metric("invocations_total")) == (2, 1)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("trace_state", ["", "adktrace=model"])
@pytest.mark.parametrize("own_tokens", [(None, None), (1000, 100)])
def test_inner_span_supplies_the_figures_that_a_first_party_call_lacks(harness, own_tokens, trace_state, step):
    trace = Trace("supplement")
    trace.add_root()
    trace.add_span(trace.add_model_call(*own_tokens, "openai/alias"), CHAT | USAGE).trace_state = trace_state
    for span in trace.spans[::step] * 2:
        harness.send_spans(trace, [span])
    for _ in range(2):
        harness.advance_clock()
        [turn] = harness.get_turns(trace)
        assert (turn.model_calls, turn.input_tokens, turn.cost_usd) == (1, 1000, COST_USD)
        if is_sidecar_store(harness.store):
            assert (
                harness.sum_metric("model_calls_total", model="alias") == harness.sum_metric("model_calls_total") == 1
            )
            assert harness.sum_metric("model_tokens_total", model="alias") == 1100
            assert harness.sum_metric("model_cost_usd_total", model="alias") == pytest.approx(COST_USD)
        harness.send_spans(trace, [trace.add_span(trace.spans[0])])


def test_client_span_of_a_first_party_call_that_is_exported_elsewhere_is_no_turn(harness):
    trace = Trace("elsewhere")
    span = trace.add_span(trace.add_model_call(), CHAT | USAGE)
    span.trace_state = "adktrace=model"
    harness.send_spans(trace, [span])
    harness.advance_clock(LOST_AFTER_SECONDS)
    assert harness.get_turns(trace) == []
    if is_sidecar_store(harness.store):
        assert harness.sum_metric("model_calls_total") == 0
