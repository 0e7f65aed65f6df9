"""Units, placeholder values, and parsers for untyped attribute values. An invalid value is parsed as absent."""

OTHER = "other"
"""Replaces a value that is unrecognized or exceeds a cardinality limit."""
UNKNOWN = "unknown"
"""Replaces a missing value."""

NANOSECONDS_PER_SECOND = 10**9
PICODOLLARS_PER_DOLLAR = 10**12

MAX_TOKEN_COUNT = 10**9
MAX_COST_USD = 10**6
MAX_SECONDS = 366 * 86_400
MAX_TEXT_LENGTH = 1024


def parse_text(value: object) -> str:
    """Return the str or int `value` as a str of at most `MAX_TEXT_LENGTH` characters, or "" for other types."""
    if type(value) is str:
        return value if len(value) <= MAX_TEXT_LENGTH else value[:MAX_TEXT_LENGTH]
    return str(value) if type(value) is int else ""


def format_label_value(value: object) -> str:
    """Return the string, number or boolean `value` as a label value, or "" for other types."""
    return str(value).lower() if type(value) in (bool, float) else parse_text(value)


def parse_count(value: object, limit: int = MAX_TOKEN_COUNT) -> int | None:
    """Return `value` as an int from 0 to `limit`, or None. JavaScript sends floats, and some exporters strings."""
    if type(value) is not int:
        if not (type(value) is float and value.is_integer()) and not (
            type(value) is str and value.isdecimal() and len(value) < 20
        ):
            return None
        value = int(value)
    return value if 0 <= value <= limit else None


def parse_cost(value: object) -> int | None:
    """Return the US dollars `value`, a number or its text from 0 to `MAX_COST_USD`, in picodollars, or None."""
    if type(value) is str:
        try:
            value = float(value)
        except ValueError:
            return None
    if (type(value) is float or type(value) is int) and 0 <= value <= MAX_COST_USD:
        return round(value * PICODOLLARS_PER_DOLLAR)
    return None


def parse_seconds(value: object) -> float | None:
    """Return `value` if it is a number from 0 to `MAX_SECONDS`, or None."""
    return value if (type(value) is float or type(value) is int) and 0 <= value <= MAX_SECONDS else None
