"""Decides whether a replayed value equals a recorded one, apart from what a recording cannot or need not retain."""

import json
import re
from datetime import UTC, datetime, timedelta
from functools import cached_property
from time import time
from typing import Any

from adktrace.redaction.credentials import MASK
from adktrace.runtime.recording.turn_recording import Json

UNKNOWN_VALUE = "[unrecorded temp: value]"
"""Replaces the value of a `temp:` key, which is never stored. It matches any value, and any text inside a string."""

_SECONDS_PER_DAY = 86_400
_GENERATED_VALUE = re.compile(
    r"""(?<![0-9A-Za-z])(?:
        (?P<id>[0-9a-f]{8}-?(?:[0-9a-f]{4}-?){3}[0-9a-f]{12})
      | (?P<date>\d{4}-\d\d-\d\d)(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?
      | (?P<epoch>[12]\d{9})(?:\d{3}){0,3}(?:\.\d+)?
    )(?![0-9A-Za-z])""",
    re.VERBOSE,
)
_QUOTED_MASK = re.compile(rf"""["']?{re.escape(MASK)}["']?""")
_QUOTED_UNKNOWN_VALUE = re.compile(rf"""["']?{re.escape(UNKNOWN_VALUE)}["']?""")
_WHITESPACE = re.compile(r"(\s+)")


class ValueMatcher:
    """Compares masked JSON values with those of the recording `document`."""

    def __init__(self, document: Json) -> None:
        self._document = document

    @cached_property
    def _recorded_values(self) -> set[str]:
        return {match[0] for match in _GENERATED_VALUE.finditer(json.dumps(self._document))}

    def match_values(self, expected: Any, actual: Any) -> bool:
        """Return whether `actual` equals `expected`, except for credentials, `temp:` values, new ids and timestamps."""
        match expected, actual:
            case dict(), dict():
                return expected.keys() == actual.keys() and all(
                    self.match_values(item, actual[key]) for key, item in expected.items()
                )
            case list(), list():
                return len(expected) == len(actual) and all(map(self.match_values, expected, actual, strict=True))
            case str(), str():
                return expected == actual or self._match_texts(expected, actual)
            case (bool(), _) | (_, bool()):
                return expected is actual or actual == UNKNOWN_VALUE
            case int() | float(), int() | float():
                return expected == actual or self._match_texts(str(expected), str(actual))
        return bool(expected == actual or actual == UNKNOWN_VALUE or MASK in (expected, actual))

    def _match_texts(self, expected: str, actual: str) -> bool:
        if UNKNOWN_VALUE in actual:
            return _match_segments(_QUOTED_UNKNOWN_VALUE.split(actual), expected)
        expected_matches = _GENERATED_VALUE.finditer(expected)

        def restore_value(match: re.Match[str]) -> str:
            original = next(expected_matches, None)
            is_generated = original and original.lastgroup == match.lastgroup and self._is_generated(match)
            return original[0] if original and is_generated else match[0]

        actual = _GENERATED_VALUE.sub(restore_value, actual)
        expected_words, actual_words = (_WHITESPACE.split(_QUOTED_MASK.sub(MASK, text)) for text in (expected, actual))
        return len(expected_words) == len(actual_words) and all(
            map(_match_words, expected_words, actual_words, strict=True)
        )

    def _is_generated(self, match: re.Match[str]) -> bool:
        """Return whether `match` is the current time in some time zone, or an id that is not in the recording."""
        if match["date"]:
            now = datetime.now(UTC)
            is_current = any(match["date"] == f"{now + timedelta(hours=hours):%Y-%m-%d}" for hours in (-12, 0, 14))
        else:
            is_current = not match["epoch"] or abs(int(match["epoch"]) - time()) < _SECONDS_PER_DAY
        return is_current and match[0] not in self._recorded_values


def _match_words(first: str, second: str) -> bool:
    """Return whether two words are equal, or one has a mask where the other has a secret that was not recognized."""
    if (MASK in first) == (MASK in second):
        return first == second
    masked, unmasked = (first, second) if MASK in first else (second, first)
    return _match_segments(masked.split(MASK), unmasked)


def _match_segments(segments: list[str], text: str) -> bool:
    """Return whether `text` consists of two or more `segments` with any text between them."""
    first, *middle, last = segments
    position, end = len(first), len(text) - len(last)
    if position > end or not (text.startswith(first) and text.endswith(last)):
        return False
    for segment in middle:
        if (position := text.find(segment, position, end)) < 0:
            return False
        position += len(segment)
    return True
