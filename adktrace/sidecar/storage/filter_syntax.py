"""The syntax of the label and score filters, and of the key of a breakdown."""

import operator
import re
from collections.abc import Callable
from contextlib import suppress
from math import isfinite
from typing import NamedTuple

from adktrace.core.labels import LABEL_KEY_PATTERN

BUILT_IN_GROUP_KEYS = ("agent", "model", "user", "service")

_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
    "==": operator.eq,
}
_SCORE_FILTER = re.compile(r"(.*[^<>=])([<>=]=?)([^<>=]+)")


class ScoreFilter(NamedTuple):
    """Matches a turn if `compare(score, value)` holds for its score `name`."""

    name: str
    compare: Callable[[float, float], bool]
    value: float


def split_label_filter(text: str) -> tuple[str, str]:
    """Return the key and the value of `text`, which is KEY:VALUE or KEY=VALUE. Raise ValueError for other forms."""
    key, *values = re.split(r"[:=]", text, maxsplit=1)
    if not values or not LABEL_KEY_PATTERN.fullmatch(key.strip()):
        raise ValueError("expected KEY:VALUE, such as tenant:acme, or KEY: for the turns without that label")
    return key.strip(), values[0]


def parse_score_filter(text: str) -> ScoreFilter:
    """Parse `text`, such as `thumbs<1`. Raise ValueError for other forms."""
    if match := _SCORE_FILTER.fullmatch(text):
        with suppress(ValueError):
            if (name := match[1].strip()) and isfinite(value := float(match[3])):
                return ScoreFilter(name, _COMPARISONS[match[2]], value)
    raise ValueError("expected a name, one of <, <=, =, >= or >, and a number, such as thumbs<1")


def validate_group_key(text: str) -> str:
    """Return `text` without padding. Raise ValueError unless it can be the `by` of a breakdown."""
    if not LABEL_KEY_PATTERN.fullmatch(text.strip().removeprefix("label:")):
        raise ValueError("expected a label's key, or user, agent, model or service")
    return text.strip()
