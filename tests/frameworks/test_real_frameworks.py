"""Runs each framework's scenarios against a real sidecar, and compares each reported count with the script's."""

import random
import sqlite3
from collections import Counter
from compression import zstd
from contextlib import closing
from functools import cache

import pytest

from adktrace.otlp.requests import join_request, split_request
from tests.frameworks.programs import FRAMEWORKS, SNIPPETS, run_scenarios
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess
from tests.tracing.receiver import Receiver

PRIVATE, CREDENTIAL = b"confidential-words", b"a1B2a1B2"
COUNT_FIELDS = ("model_calls", "tool_calls", "tool_errors", "input_tokens", "output_tokens")
NO_TOKENS = {"input_tokens": None, "output_tokens": None}

# The reported values where the spans lack the information for the true ones. docs/frameworks.md lists each.
KNOWN_LIMITATIONS = {
    ("google-adk", "approval"): {"tool_calls": 2},
    ("google-adk", "rejection"): {"tool_calls": 2, "tool_errors": 1},
    ("google-adk", "tool_retry"): {"tool_errors": 0},
    ("google-adk", "model_error_code"): {"outcome": "ok", **NO_TOKENS},
    ("google-adk-old-schema", "model_error_code"): NO_TOKENS,
    ("google-adk-1", "unknown_tool"): {"tool_calls": 0, "tool_errors": 0},
    ("pydantic-ai", "unknown_tool"): {"tool_calls": 0, "tool_errors": 0},
    ("openai-agents", "approval"): {"tool_calls": 2},
    ("adk-ts", "loop_agent"): {"model_calls": 1},
}
# The session, the user, and how many invocations the scenario `under_http_span` has.
IDS = {
    "google-adk": ("monday", None, 1),
    "google-adk-content": ("monday", None, 1),
    "google-adk-old-schema": ("monday", None, 1),
    "google-adk-1": ("monday", "ada", 1),
    "openinference-adk": ("monday", "ada", 1),
    "pydantic-ai": ("monday", None, 2),
    "openai-agents": (None, None, 0),
    "adk-ts": ("monday", "ada", 1),
    "langgraph": ("monday", "ada", 0),
    "vercel-ai": (None, None, 0),
    "vercel-ai-legacy": (None, None, 0),
}

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def run_forwarding_sidecar(directory, *flags):
    with (
        Receiver() as destination,
        SidecarProcess(directory, "--forward", f"grpc://127.0.0.1:{destination.port}", *flags) as sidecar,
    ):
        sidecar.destination = destination
        yield sidecar


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    """The sidecar that the programs send to. It keeps content, so that its forwarded spans can be replayed."""
    yield from run_forwarding_sidecar(tmp_path_factory.mktemp("keeping"), "--keep-content")


@pytest.fixture(scope="module")
def default_sidecar(tmp_path_factory):
    yield from run_forwarding_sidecar(tmp_path_factory.mktemp("default"))


@pytest.fixture(scope="module")
def scenario_runner(sidecar, tmp_path_factory):
    @cache
    def run_framework(framework):
        scenarios = run_scenarios(framework, sidecar, tmp_path_factory.mktemp(framework))
        return {name: counts | KNOWN_LIMITATIONS.get((framework, name), {}) for name, counts in scenarios.items()}

    return run_framework


@pytest.fixture(scope="module")
def span_replayer(scenario_runner, sidecar, default_sidecar):
    """A function that sends a framework's spans to the default sidecar: twice, shuffled and in small batches."""

    @cache
    def replay_spans(framework):
        scenario_runner(framework)
        rng, spans = random.Random(7), get_forwarded_spans(sidecar, framework) * 2
        rng.shuffle(spans)
        while spans:
            batch = [spans.pop() for _ in range(min(rng.choice([1, 1, 3, 20]), len(spans)))]
            default_sidecar.send(join_request((source, [span]) for source, span in batch))
        return default_sidecar

    return replay_spans


def get_forwarded_spans(sidecar, framework):
    sidecar.wait_until_forwarded()
    sources = [
        group for request in sidecar.destination.requests for group in split_request(request.SerializeToString())
    ]
    return [(source, span) for source, spans in sources if source.service == framework for span in spans]


def list_turns(sidecar, framework):
    return {turn["turn_id"]: turn for turn in sidecar.get("/api/turns", service=framework, limit=1000)["turns"]}


def get_expected_outcomes(counts):
    """Return the outcome of each turn in a scenario. Only the last turn can fail."""
    return ["ok"] * (len(counts["traces"]) - 1) + [counts["outcome"]]


def wait_until_counted(sidecar, framework, scenarios):
    turn_count = sum(len(counts["traces"]) for counts in scenarios.values())
    wait_until(lambda: sidecar.read_metric("adktrace_invocations_total", service=framework) >= turn_count, interval=0.5)


def read_stored_bytes(sidecar):
    files = b"".join(path.read_bytes() for path in sidecar.data.rglob("*") if path.is_file())
    [database] = sidecar.data.glob("*.db")
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as db:
        compressed = [blob for row in db.execute("SELECT request, foreign_facts FROM batches") for blob in row if blob]
    return files + b"".join(map(zstd.decompress, compressed))


def test_every_documented_snippet_is_executed():
    assert {snippet for *_, snippets in FRAMEWORKS.values() for snippet in snippets} == SNIPPETS.keys()


@each_framework
def test_turn_summaries_match_scripted_counts(framework, scenario_runner, sidecar):
    scenarios, turns = scenario_runner(framework), list_turns(sidecar, framework)
    assert turns.keys() == {trace for counts in scenarios.values() for trace in counts["traces"]}
    for name, counts in scenarios.items():
        scenario_turns = [turns[trace] for trace in counts["traces"]]
        columns = {field: [turn[field] for turn in scenario_turns] for field in COUNT_FIELDS}
        actual = {field: None if None in column else sum(column) for field, column in columns.items()}
        unknown = NO_TOKENS if counts.get("tokens_are_partial") else {}
        assert actual == {field: counts[field] for field in COUNT_FIELDS} | unknown, name
        assert [turn["outcome"] for turn in scenario_turns] == get_expected_outcomes(counts), name
        assert {turn["agent"] for turn in scenario_turns} == {"planner"}, name
        assert [turn["cost_usd"] is None for turn in scenario_turns] == [
            turn["input_tokens"] is None for turn in scenario_turns
        ], name


@each_framework
def test_metrics_match_scripted_counts(framework, scenario_runner, sidecar):
    wait_until_counted(sidecar, framework, scenario_runner(framework))
    scenarios, metrics = scenario_runner(framework).values(), sidecar.scrape_metrics()
    for field, name, labels in [
        ("model_calls", "model_calls_total", {}),
        ("tool_calls", "tool_calls_total", {}),
        ("tool_errors", "tool_calls_total", {"outcome": "error"}),
        ("input_tokens", "model_tokens_total", {"direction": "input"}),
        ("output_tokens", "model_tokens_total", {"direction": "output"}),
        ("cached", "model_tokens_total", {"kind": "cache_read"}),
        ("reasoning", "model_tokens_total", {"kind": "reasoning"}),
    ]:
        expected = sum(counts.get(field) or 0 for counts in scenarios)
        assert metrics.sum_samples(f"adktrace_{name}", service=framework, **labels) == expected, field


@each_framework
def test_turn_under_http_span_has_ids_and_complete_tree(framework, scenario_runner, sidecar):
    counts = scenario_runner(framework)["under_http_span"]
    turn = sidecar.get(f"/api/turns/{counts['traces'][0]}")
    assert (turn["session_id"], turn["user_id"], len(turn["invocation_ids"])) == IDS[framework]
    assert [(span["name"], span["step"]) for span in turn["spans"] if not span["parent_id"]] == [("POST /chat", None)]
    steps = Counter(span["step"] for span in turn["spans"] if span["counted"])
    assert (steps["model"], steps["tool"]) == (counts["model_calls"], counts["tool_calls"])


@pytest.mark.parametrize("framework", ["google-adk", "openinference-adk"])
def test_approval_traces_are_related_turns(framework, scenario_runner, sidecar):
    request_trace_id, response_trace_id = scenario_runner(framework)["approval"]["traces"]
    assert sidecar.get(f"/api/turns/{request_trace_id}")["related_turn_ids"] == [response_trace_id]
    assert sidecar.get(f"/api/turns/{response_trace_id}")["related_turn_ids"] == [request_trace_id]


@each_framework
def test_turns_are_independent_of_order_batching_and_duplicates(framework, span_replayer, sidecar):
    replay_sidecar = span_replayer(framework)
    assert list_turns(replay_sidecar, framework) == list_turns(sidecar, framework)


@each_framework
def test_content_requires_keep_content_and_credentials_are_always_masked(framework, span_replayer, sidecar):
    default = span_replayer(framework)
    retained, scrubbed = ([span for _, span in get_forwarded_spans(target, framework)] for target in (sidecar, default))
    assert len(scrubbed) == len(retained)
    assert PRIVATE not in b"".join(scrubbed) + read_stored_bytes(default)
    assert CREDENTIAL not in b"".join(retained) + read_stored_bytes(sidecar)
    # This framework sends no content by default.
    assert (PRIVATE in b"".join(retained)) == (framework != "google-adk")


@each_framework
def test_idle_turns_are_counted_in_invocation_metrics(framework, scenario_runner, span_replayer, sidecar):
    expected = Counter(
        outcome for counts in scenario_runner(framework).values() for outcome in get_expected_outcomes(counts)
    )
    for target in (sidecar, span_replayer(framework)):
        wait_until_counted(target, framework, scenario_runner(framework))
        assert (
            target.scrape_metrics().sum_by_label(
                "adktrace_invocations_total", "outcome", service=framework, agent="planner"
            )
            == expected
        )


@each_framework
def test_metrics_are_independent_of_order_batching_and_duplicates(framework, scenario_runner, span_replayer, sidecar):
    def get_metric_values(target):
        wait_until_counted(target, framework, scenario_runner(framework))
        samples = [sample for sample in target.scrape_metrics().samples if sample.labels.get("service") == framework]
        return {(sample.name, *sample.labels.items()): sample.value for sample in samples}

    assert get_metric_values(span_replayer(framework)) == get_metric_values(sidecar)
