"""Scores: numeric evaluations of a turn, by a user or by code."""

import re
from dataclasses import dataclass

MAX_SCORE_NAME_LENGTH = 128
MAX_SCORE_MAGNITUDE = 10**9
MAX_COMMENT_LENGTH = 4000
"""A longer comment is truncated and not rejected, because it is usually an end user's text."""

# Filters use these operators to separate a name from a value.
_is_valid_name = re.compile(rf"[^<>=]{{1,{MAX_SCORE_NAME_LENGTH}}}").fullmatch


@dataclass(frozen=True, slots=True)
class Score:
    """One value of the score `name`. `comment` is content."""

    name: str
    value: float
    comment: str = ""


def create_score(name: object, value: object, comment: object) -> Score:
    """Validate a caller's score. Raise TypeError or ValueError, with a message that names the invalid argument."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}.")
    if not (_is_valid_name(name := name.strip()) and name.isprintable()):
        raise ValueError(f"name must be 1 to {MAX_SCORE_NAME_LENGTH} printable characters without '<', '>' or '='.")
    if not isinstance(value, int | float):
        raise TypeError(f"value must be a number or a boolean, got {type(value).__name__}.")
    if not abs(value) <= MAX_SCORE_MAGNITUDE:
        raise ValueError(f"value must be a number from -{MAX_SCORE_MAGNITUDE:,} to {MAX_SCORE_MAGNITUDE:,}.")
    if not isinstance(comment, str | None):
        raise TypeError(f"comment must be a string, got {type(comment).__name__}.")
    return Score(name, float(value), comment or "")
