"""Finds the scores in spans, and applies them to turns and metrics."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from adktrace.core.scores import MAX_COMMENT_LENGTH
from adktrace.metrics.definitions import SCORE_CHANGES, SCORES
from adktrace.metrics.recording import MetricDelta
from adktrace.otlp.span import MAX_TIME_NS
from adktrace.redaction.sanitize import sanitize_name, sanitize_text
from adktrace.semconv.attributes import IMPORTED, SCORE_TURN_ID
from adktrace.semconv.score_event import SCORE_EVENT, SCORE_SPAN, parse_score_attributes
from adktrace.semconv.values import parse_text
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.turn_summary import Turn, TurnScore

MAX_SCORE_NAMES = 64


class ReceivedScore(NamedTuple):
    """A score in the span with `trace_id` and `span_id`."""

    trace_id: bytes
    span_id: bytes
    target_id: str
    """The id of the scored turn, or the hexadecimal id of its trace."""
    target_span_id: bytes
    """Selects the turn if that trace has several."""
    has_own_trace: bool
    is_imported: bool
    name: str
    time_ns: int
    value: float
    comment: str


def find_scores(spans: Iterable[ParsedSpan]) -> Iterator[ReceivedScore]:
    """Yield the valid scores in the events of `spans`."""
    for parsed in spans:
        span = parsed.span
        for event in span.events:
            if event.name == SCORE_EVENT and (score := parse_score_attributes(event.attributes)):
                yield ReceivedScore(
                    span.trace_id,
                    span.span_id,
                    *_get_target(parsed),
                    has_own_trace=span.name == SCORE_SPAN and not span.parent_id,
                    is_imported=IMPORTED in span.attributes,
                    name=sanitize_name(score.name),
                    time_ns=min(event.time_ns or span.end_ns, MAX_TIME_NS),
                    value=score.value,
                    comment=sanitize_text(score.comment, MAX_COMMENT_LENGTH),
                )


def apply_score(turn: Turn, score: ReceivedScore, delta: MetricDelta) -> None:
    """Set `score` on `turn` unless that has a newer value, and add the change to `delta`."""
    previous, current = turn.scores.get(score.name), TurnScore(score.time_ns, score.value, score.comment)
    if previous is not None and previous >= current:
        return
    turn.scores[score.name] = current
    if len(turn.scores) > MAX_SCORE_NAMES:
        # Alphabetical order retains the same names for any order of arrival.
        del turn.scores[max(turn.scores)]
    if score.name in turn.scores and not score.is_imported:
        scale = SCORE_CHANGES.scale
        change = round(score.value * scale) - (0 if previous is None else round(previous.value * scale))
        delta.counts[SCORES, turn.service, score.name] += previous is None
        delta.counts[SCORE_CHANGES, turn.service, score.name, "increase"] += max(change, 0)
        delta.counts[SCORE_CHANGES, turn.service, score.name, "decrease"] += max(-change, 0)


def _get_target(parsed: ParsedSpan) -> tuple[str, bytes]:
    span, record = parsed.span, parsed.record
    if turn_id := parse_text(span.attributes.get(SCORE_TURN_ID)):
        return turn_id, b""
    if record and record.turn_id and parsed.is_first_party:
        return record.turn_id, b""
    # An evaluator's own span links to the span that it evaluates.
    target = span.links[0] if record is None and span.links else span
    return target.trace_id.hex(), target.span_id
