"""Parses the times of filters, including every form that the pages and the commands print."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

from adktrace.core.text import strip_quotes
from adktrace.sidecar.config.quantities import parse_duration

_FORMAT_HINT = (
    "expected an age with its unit such as 15m or 2d, now, a time such as 2027-01-05 14:30 or Jan 5, 14:30, "
    "or Unix time"
)
_MAX_TIME_LENGTH = 100
_DAY_OFFSETS = {"today": 0, "yesterday": 1}
_MONTH_FORMATS = ("%b %d %Y", "%B %d %Y")
_PRINTED_TIME = re.compile(
    r"(?:(?P<day>today|yesterday)|(?P<date>[a-z]+ \d\d?)\b(?:,? (?P<year>\d{4}))?)?,? ?"
    r"(?P<clock>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?)?"
)


def parse_time_ns(text: str) -> int:
    """Parse `text` as an age, a date and time that defaults to UTC, or Unix time in seconds or a finer unit."""
    text = _normalize_time_text(text)
    # A shorter number is an age without its unit, not a time in 1970.
    if number := re.fullmatch(r"(0|\d{9,19})(?:\.(\d+))?", text):
        digits = next(digits for digits in (9, 6, 3, 0) if len(number[1]) <= 20 - digits)
        return int(number[1] + (number[2] or "").ljust(digits, "0")[:digits])
    if timestamp := parse_timestamp(text, UTC):
        return (timestamp - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000
    if re.fullmatch(r"(just )?now|0 ?[smhdw]", text):
        return time.time_ns()
    try:
        age_seconds = parse_duration(re.sub(r"^(?:(?:now ?)?- ?|last )| ago$", "", text))
    except ValueError:
        raise ValueError(_FORMAT_HINT) from None
    return time.time_ns() - round(age_seconds * 1e9)


def parse_timestamp(text: str, default_zone: tzinfo | None) -> datetime | None:
    """Parse `text` as a date, a time of day or both, or return None. A `default_zone` of None is the local zone."""
    text = _normalize_time_text(text)
    if text.endswith(" utc"):
        text, default_zone = text.removesuffix(" utc"), UTC
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-|\d{8}(t|$)", text):
            # A plus sign that was not escaped in a URL arrives as a space.
            parsed = datetime.fromisoformat(re.sub(r"(:\d\d(?:\.\d+)?) (?=\d\d:?\d\d$)", r"\1+", text).upper())
        else:
            parsed = _parse_printed_time(text, datetime.now(default_zone))
        if parsed.tzinfo:
            return parsed
        return parsed.replace(tzinfo=default_zone) if default_zone else parsed.astimezone()
    return None


def _normalize_time_text(text: str) -> str:
    text = " ".join(strip_quotes(text).lower().split())
    if len(text) > _MAX_TIME_LENGTH:
        raise ValueError(_FORMAT_HINT)
    return text


def _parse_printed_time(text: str, now: datetime) -> datetime:
    """Parse `text`, such as `jan 5, 14:30:00`, into a naive datetime. `now` supplies an omitted year or date."""
    match = _PRINTED_TIME.fullmatch(text)
    if not match or not any(match.groups()):
        raise ValueError(_FORMAT_HINT)
    day = now.date() - timedelta(days=_DAY_OFFSETS.get(match["day"], 0))
    if match["date"]:
        month_format = _MONTH_FORMATS[len(match["date"].partition(" ")[0]) > 3]
        day = day.strptime(f"{match['date']} {match['year'] or now.year}", month_format)
    hour, _, remainder = (match["clock"] or "0:00").partition(":")
    return datetime.fromisoformat(f"{day}T{hour:0>2}:{remainder}")
