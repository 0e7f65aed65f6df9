"""Parsers for durations, sizes, numbers and booleans. Each raises a ValueError that names the expected format."""

import re
from collections.abc import Mapping

_TERM = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*")

_SECONDS_BY_UNIT = {
    unit: seconds
    for seconds, units in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        7 * 86_400: "w week weeks",
        365 * 86_400: "y year years",
    }.items()
    for unit in units.split()
}
_BYTES_BY_UNIT = {"": 1, "b": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_MAX_DURATION_SECONDS = 100 * 365 * 86_400
_MIN_DISK_BYTES = 1 << 20
_MAX_DISK_BYTES = 1 << 60


def parse_duration(text: str) -> float:
    """Parse `text`, such as `30s` or `1d12h`, into seconds."""
    # A number without a unit is rejected: as seconds, a retention of "30" would delete a month of traces.
    # "1M" is rejected too, because it means a month in some programs and a minute in others.
    seconds = _sum_terms(text, _SECONDS_BY_UNIT)
    if not seconds or re.fullmatch(r"[\d.\s]+M", text):
        raise ValueError("Expected a positive duration with its unit, such as 30s, 15m, 36h or 7d.")
    return min(seconds, _MAX_DURATION_SECONDS)


def parse_disk_size(text: str) -> int:
    """Parse `text`, such as `500MB` or `10GiB`, into bytes."""
    size_bytes = _sum_terms(text, _BYTES_BY_UNIT) if len(_TERM.findall(text.lower())) == 1 else 0
    if size_bytes < _MIN_DISK_BYTES:
        raise ValueError("Expected a size of at least 1MiB, such as 500MB or 10GiB.")
    return min(int(size_bytes), _MAX_DISK_BYTES)


def parse_positive_int(text: str) -> int:
    """Parse `text`, which may contain `,` or `_` as thousands separators."""
    if not re.fullmatch(r"\d{1,12}|\d{1,3}([,_]\d{3}){1,3}", text) or not (number := int(re.sub("[,_]", "", text))):
        raise ValueError("Expected a positive integer.")
    return number


def parse_ratio(text: str) -> float:
    """Parse `text`, such as `0.1` or `10%`, into a number from 0 to 1."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", text)
    if not match or (ratio := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise ValueError("Expected a ratio from 0 to 1, such as 0.1 or 10%.")
    return ratio


def parse_boolean(text: str) -> bool:
    """Parse `text`, such as `true`, `no` or `1`, ignoring case."""
    if text.lower() not in _BOOLEANS:
        raise ValueError("Expected true or false.")
    return _BOOLEANS[text.lower()]


def _sum_terms(text: str, units: Mapping[str, float]) -> float:
    """Return the sum of the terms in `text`, or 0 if it contains anything but numbers with a unit from `units`."""
    terms = _TERM.findall(text.lower())
    if _TERM.sub("", text.lower()) or any(unit not in units for _, unit in terms):
        return 0
    return sum(float(number) * units[unit] for number, unit in terms)
