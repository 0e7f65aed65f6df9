"""Formats numbers, times and attribute values for the debugger's pages and the terminal."""

import json
import re
from datetime import UTC, datetime
from math import floor, log10

import orjson

_find_long_integer = re.compile(r"\d{19}").search

MAX_VALUE_LENGTH = 20_000

_UNIT_SECONDS = {"d": 86_400, "h": 3600, "min": 60, "s": 1}


def format_number(value: int | None) -> str:
    """Format `value` with thousands separators. None is `unknown`."""
    return "unknown" if value is None else f"{value:,}"


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, which is pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(part: float, total: float) -> str:
    """Format `part / total` as an integer percentage that is never rounded to 0% or 100%."""
    percent = 100 * part / total if total else 0
    return "<1%" if 0 < percent < 1 else ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def format_duration(milliseconds: float | None) -> str:
    """Format `milliseconds` in the largest applicable units. None is `unknown`."""
    if milliseconds is None:
        return "unknown"
    if 0 < milliseconds < 9.95:
        return f"{milliseconds:.1f} ms" if milliseconds >= 0.1 else "<0.1 ms"
    if milliseconds < 999.5:
        return f"{milliseconds:.0f} ms"
    if milliseconds < 59_950:
        return f"{milliseconds / 1000:.{2 if milliseconds < 9995 else 1}f} s"
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def format_usd(amount: float) -> str:
    """Format `amount` with at least two significant digits, so that a small cost is not rounded to zero."""
    if amount <= 0:
        return "$0"
    return f"${amount:,.{2 if amount >= 1 else max(4, 1 - floor(log10(amount)))}f}"


def format_size(size_bytes: int) -> str:
    """Format `size_bytes` in B, KiB or MiB."""
    if size_bytes < 1024:
        return f"{size_bytes} B"
    return f"{size_bytes / 2**10:.1f} KiB" if size_bytes < 2**20 else f"{size_bytes / 2**20:,.1f} MiB"


def format_timestamp(timestamp: datetime) -> str:
    """Format `timestamp` like `Jan 5, 14:30:00`, with the year unless it is the current one."""
    year = "" if timestamp.year == datetime.now(UTC).year else f" {timestamp.year}"
    return f"{timestamp:%b} {timestamp.day}{year}, {timestamp:%H:%M:%S}"


def format_iso_time(timestamp: datetime) -> str:
    """Format `timestamp` in ISO 8601, with `Z` for UTC."""
    return timestamp.isoformat().replace("+00:00", "Z")


def format_relative_time(timestamp: datetime) -> str:
    """Format `timestamp` relative to the current time, such as `5 min ago`."""
    age_seconds = (datetime.now(UTC) - timestamp).total_seconds()
    for unit, unit_seconds in _UNIT_SECONDS.items():
        if count := int(abs(age_seconds) // unit_seconds):
            return f"{count} {unit} ago" if age_seconds > 0 else f"in {count} {unit}"
    return "just now"


def shorten_id(id: str) -> str:
    """Return the last 8 characters of a 32-character `id`, because generated ids start with a timestamp."""
    return f"…{id[-8:]}" if len(id) == 32 else id


def format_value(value: object, indent: bool = True) -> str:
    """Return a string unchanged and any other `value` as JSON, truncated to MAX_VALUE_LENGTH characters."""
    text = value if isinstance(value, str) else format_json(value, indent)
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    return f"{text[:MAX_VALUE_LENGTH]}… ({len(text) - MAX_VALUE_LENGTH:,} more characters in the export)"


def format_json(value: object, indent: bool = True) -> str:
    """Serialize `value` as JSON, with bytes replaced by their length."""
    try:
        return orjson.dumps(value, lambda data: f"<{len(data)} bytes>", orjson.OPT_INDENT_2 * indent).decode()
    except orjson.JSONEncodeError:
        return "(nested too deeply to show)"


def parse_json(value: object) -> object:
    """Parse `value` if it is a string of valid JSON. Otherwise return it unchanged."""
    if not isinstance(value, str):
        return value
    try:
        parsed = orjson.loads(value)
        # orjson rounds an integer that exceeds 64 bits to a float.
        return json.loads(value, parse_int=orjson.Fragment) if _find_long_integer(value) else parsed
    except ValueError, RecursionError:
        return value


def format_measure(value: float | None, name: str) -> str:
    """Format `value` in the unit of the compared measure `name`."""
    if value is None:
        return "-"
    if name == "duration_ms":
        return format_duration(value)
    if name == "cost_usd":
        return format_usd(value)
    return f"{100 * value:.3g}%" if name in ("error_rate", "tool_error_rate", "cache_hit_rate") else f"{value:,.4g}"


def format_change(baseline: float | None, candidate: float | None) -> str:
    """Format the change from `baseline` to `candidate` as a signed percentage, or `-` if it has none."""
    return f"{(candidate - baseline) / abs(baseline):+z,.0%}" if baseline and candidate is not None else "-"
