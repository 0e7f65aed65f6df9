import time
from collections import Counter

import pytest

from adktrace.semconv import attributes as names
from adktrace.sidecar.storage.queries import StepFilter
from adktrace.sidecar.storage.results.base import to_datetime
from tests.storage.helpers import write_spans
from tests.support.spans import MILLISECOND, TurnSpans, encode_key_values

MINUTE_MS = 60_000


@pytest.fixture
def turn(rng):
    return TurnSpans(rng, start_ns=time.time_ns() - 200 * MINUTE_MS * MILLISECOND)


def add_failure(turn, message, error_type="RuntimeError", line=7, start=None):
    start = len(turn.spans) if start is None else start
    span = turn.add_tool_call("fetch", {names.ERROR_TYPE: error_type}, outcome="error", start=start, end=start + 1)
    stack = f'Traceback (most recent call last):\n  File "/srv/tools.py", line {line}, in fetch\n{error_type}: ...\n'
    error = {"exception.message": message, "exception.stacktrace": stack}
    span.events.add(name="exception", attributes=encode_key_values(error))
    return span


def get_tool_health(store, turn, **filters):
    write_spans(store, turn.spans)
    [tool] = store.get_tool_report(StepFilter(**filters)).tools
    return tool


def test_groups_are_separated_by_type_location_and_code(store, turn):
    for message in ["Request failed: 503"] * 9 + ["Request failed: 401", "ORA-00060: deadlock", "ORA-01017: denied"]:
        add_failure(turn, message)
    add_failure(turn, "Request failed: 503", line=9)
    add_failure(turn, "Request failed: 503", "OSError")
    groups = get_tool_health(store, turn).failures
    assert [(group.error_type, group.location, group.codes, group.count) for group in groups] == [
        ("RuntimeError", "/srv/tools.py:7 in fetch", ["503"], 9),
        ("RuntimeError", "/srv/tools.py:7 in fetch", ["401"], 1),
        ("RuntimeError", "/srv/tools.py:7 in fetch", ["ORA-00060"], 1),
        ("RuntimeError", "/srv/tools.py:7 in fetch", ["ORA-01017"], 1),
        ("RuntimeError", "/srv/tools.py:9 in fetch", ["503"], 1),
        ("OSError", "/srv/tools.py:7 in fetch", ["503"], 1),
    ]


def test_variants_are_the_latest_and_the_most_frequent_messages(store, turn):
    for count, city in enumerate(["Oslo", "Rome", "Lima", "Bern", "Doha", "Kyiv"], 2):
        for _ in range(count):
            add_failure(turn, f"unknown city {city}")
    latest = add_failure(turn, "unknown city Riga")
    [group] = get_tool_health(store, turn).failures
    variants = [(variant.message[-4:], variant.count) for variant in group.variants]
    assert variants == [("Riga", 1), ("Kyiv", 7), ("Doha", 6), ("Bern", 5), ("Lima", 4)]
    assert (group.count, group.more_variants, group.last.span_id) == (28, 2, latest.span_id.hex())


def test_frequent_errors_do_not_displace_a_new_one(store, turn):
    for line in [*range(12)] * 2:
        add_failure(turn, "unknown city", line=line)
    add_failure(turn, "refused", "ConnectionError")
    add_failure(turn, "latest", line=99)
    tool = get_tool_health(store, turn)
    assert ([group.message for group in tool.failures[-2:]], tool.more_groups) == (["refused", "latest"], 4)


def test_any_period_matches_a_count_of_the_single_calls(backend, store, turn, rng):
    calls = [(rng.randrange(200 * MINUTE_MS), rng.choice(["ok", "error", "error", "denied"])) for _ in range(300)]
    for start, outcome in calls:
        turn.add_tool_call("fetch", outcome=outcome, start=start, end=start + 1)
    for index in range(0, len(calls), 20):
        write_spans(store, turn.spans[index : index + 20])
    calls = [(turn.start_ns + start * MILLISECOND, outcome) for start, outcome in calls]
    for _ in range(backend.scale_count(60)):
        since, until = sorted(time_ns for time_ns, _ in rng.sample(calls, 2))
        [tool] = store.get_tool_report(StepFilter(since=str(since), until=str(until))).tools
        counts = Counter(outcome for time_ns, outcome in calls if since <= time_ns < until)
        assert (tool.calls, tool.errors, tool.denied) == (counts.total(), counts["error"], counts["denied"])
        assert sum(group.count for group in tool.failures) == sum(tool.errors_over_time) == counts["error"]
        last_success = max((time_ns for time_ns, outcome in calls if outcome == "ok" and time_ns < until), default=0)
        run = [time_ns for time_ns, outcome in calls if outcome == "error" and last_success < time_ns < until]
        assert tool.failing_since == (to_datetime(min(run)) if run and tool.errors else None)


def test_short_period_excludes_older_failures_but_reports_the_start_of_their_run(store, turn):
    add_failure(turn, "earlier run", start=10 * MINUTE_MS)
    turn.add_tool_call("fetch", start=20 * MINUTE_MS, end=21 * MINUTE_MS)
    failures = [add_failure(turn, "down", start=minute * MINUTE_MS) for minute in (125, 184, 199)]
    tool = get_tool_health(store, turn, since="15m")
    assert (tool.calls, tool.errors, tool.failing_since) == (1, 1, to_datetime(failures[0].start_time_unix_nano))
