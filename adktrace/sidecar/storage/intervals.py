"""Divides a period into the intervals of a chart."""

HOUR_NS = 3600 * 10**9
DAY_NS = 24 * HOUR_NS
MAX_INTERVALS = 48
TREND_INTERVALS = 24

_STEPS_SECONDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_STEPS_NS = [round(seconds * 1e9) for seconds in _STEPS_SECONDS]


def get_interval_starts(first_ns: int, last_ns: int) -> range:
    """Return the start times of aligned intervals of a round length that cover `first_ns` through `last_ns`."""
    min_step_ns = (last_ns - first_ns) // MAX_INTERVALS
    step_ns = next((step for step in _STEPS_NS if step > min_step_ns), (min_step_ns // DAY_NS + 1) * DAY_NS)
    return range(first_ns - first_ns % step_ns, last_ns + 1, step_ns)


def narrow_period(
    first_ns: int, last_ns: int, oldest_turn_ns: int | None, newest_turn_ns: int | None, latest_step_ns: int
) -> tuple[int, int]:
    """Narrow `first_ns` and `last_ns` to the stored turns. `latest_step_ns` may extend the end beyond them."""
    first_ns = min(max(first_ns, oldest_turn_ns or last_ns), last_ns)
    return first_ns, max(first_ns, min(last_ns, max(int(newest_turn_ns or last_ns), latest_step_ns)))
