"""A step's cost on a page agrees with its turn's stored total."""

import random

import pytest

from adktrace.sidecar.debugger.turn_detail import build_turn_detail
from adktrace.sidecar.parser import RequestParser
from adktrace.sidecar.storage.base import TurnWithSpans
from adktrace.sidecar.storage.turn_summary import ModelUsage, Turn
from tests.support.spans import TurnSpans, build_request


@pytest.mark.parametrize(
    ("stored_usage", "expected"),
    [({"cost": 350 * 10**6}, 0.00035), ({"cost": 700 * 10**6}, None), ({"unpriced_calls": 1}, None)],
)
def test_cost_that_the_span_does_not_state_is_shown_only_if_it_equals_the_total(stored_usage, expected):
    spans = TurnSpans(random.Random(1))
    [parsed] = RequestParser(keep_content=False).parse_request(build_request([spans.add_model_call(100, 10)]))
    del parsed.span.attributes["adktrace.cost.usd"]
    turn = Turn(spans.turn_id, spans.start_ns, usage={"gpt-4o": ModelUsage(1, 100, 10, **stored_usage)})
    [step] = build_turn_detail(TurnWithSpans(turn, [parsed], []), [], None).spans
    assert step.cost_usd == expected
