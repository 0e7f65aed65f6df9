"""Converts between a Score and the attributes of the event `gen_ai.evaluation.result`."""

from contextlib import suppress

from adktrace.core.scores import MAX_SCORE_MAGNITUDE, MAX_SCORE_NAME_LENGTH, Score
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import Attributes
from adktrace.semconv.values import parse_text

SCORE_EVENT = "gen_ai.evaluation.result"
SCORE_SPAN = "record_score"
"""The name of a span that exists only to carry a score. It is the only span of its trace, and not a step."""

_POSITIVE_LABELS = ("pass", "passed", "true", "yes", "correct", "relevant", "good", "positive", "thumbs_up")
_NEGATIVE_LABELS = ("fail", "failed", "false", "no", "incorrect", "not_relevant", "bad", "negative", "thumbs_down")
_VALUES_BY_LABEL = dict.fromkeys(_POSITIVE_LABELS, 1.0) | dict.fromkeys(_NEGATIVE_LABELS, 0.0)


def build_score_attributes(score: Score) -> dict[str, str | float]:
    """Return the event attributes of `score`."""
    attributes: dict[str, str | float] = {names.SCORE_NAME: score.name, names.SCORE_VALUE: score.value}
    return attributes | {names.SCORE_COMMENT: score.comment} if score.comment else attributes


def parse_score_attributes(attributes: Attributes) -> Score | None:
    """Return the score in the event `attributes`, or None if it has no name, or neither a number nor a binary label."""
    name, value = parse_text(attributes.get(names.SCORE_NAME)).strip(), attributes.get(names.SCORE_VALUE)
    if value is None:
        value = _VALUES_BY_LABEL.get(parse_text(attributes.get(names.SCORE_LABEL)).lower())
    elif type(value) is str:
        with suppress(ValueError):
            value = float(value)
    if not (name and isinstance(value, int | float) and abs(value) <= MAX_SCORE_MAGNITUDE):
        return None
    comment = attributes.get(names.SCORE_COMMENT)
    return Score(name[:MAX_SCORE_NAME_LENGTH], float(value), comment if type(comment) is str else "")
