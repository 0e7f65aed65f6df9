"""Counts finished turns by the labels that are exposed to Prometheus."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from adktrace.core.labels import REPLAY_LABEL
from adktrace.metrics import definitions
from adktrace.metrics.recording import MetricDelta, SeriesKey
from adktrace.sidecar.storage.turn_summary import SUSPENDED, Turn

type CountedTotals = tuple[int, ...]

# In the order of the result of `get_counted_totals`, which ends with the number of times that the turn has ended.
_SERIES = (
    (definitions.LABEL_MODEL_CALLS,),
    (definitions.LABEL_COST,),
    (definitions.LABEL_TOKENS, "input"),
    (definitions.LABEL_TOKENS, "cache_read"),
    (definitions.LABEL_TOKENS, "output"),
    (definitions.LABEL_TOOL_CALLS, "error"),
    (definitions.LABEL_TOOL_CALLS, "other"),
)


def get_metric_label_names(keys: Iterable[str]) -> dict[str, str]:
    """Return the Prometheus label name of `version` and of each of `keys`. Of keys with one name, the first is used."""
    keys_by_name = {definitions.to_prometheus_name(key): key for key in reversed(["version", *keys])}
    return {key: name for name, key in keys_by_name.items()}


def get_counted_totals(turn: Turn) -> CountedTotals | None:
    """Return the totals of `turn` that the label metrics count, or None if it is not counted yet."""
    if turn.pending is not None and not turn.pending.is_counted:
        return None
    calls = cost = input_tokens = output_tokens = 0
    for usage in turn.usage.values():
        calls += usage.calls
        cost += usage.cost
        input_tokens += usage.input_tokens
        output_tokens += usage.output_tokens
    tool_counts = (turn.tool_errors, turn.tool_calls - turn.tool_errors)
    end_count = len(_list_endings(turn)) if turn.parts else 1
    return calls, cost, input_tokens, turn.cache_read_tokens, output_tokens, *tool_counts, end_count


def _list_endings(turn: Turn) -> list[tuple[str, int | None]]:
    """Return the outcome and duration of each end of `turn`. A turn that fails and is resumed ends more than once."""
    if turn.pending is not None or not turn.parts:
        return [(turn.outcome, turn.duration_ns)]
    return [
        (part.outcome, None if part.duration_ns is None else part.duration_ns + part.earlier_duration_ns)
        for part in turn.list_parts()
        if part.has_ended and part.outcome != SUSPENDED
    ]


def record_label_metrics(
    delta: MetricDelta, turn: Turn, previous: CountedTotals | None, names_by_key: Mapping[str, str]
) -> CountedTotals | None:
    """Add to `delta` what `turn` gained since its totals were `previous`, by each label in `names_by_key`.

    Returns:
        The totals that are counted afterwards.
    """
    labels = [(turn.service, name, turn.labels[key]) for key, name in names_by_key.items() if key in turn.labels]
    if not labels or REPLAY_LABEL in turn.labels or (totals := get_counted_totals(turn)) is None:
        return previous
    increases = totals
    if previous is not None:
        increases = tuple(max(0, total - counted) for total, counted in zip(totals, previous, strict=True))
        if not any(increases):
            return totals
    endings = _list_endings(turn)[-increases[-1] :] if increases[-1] else []
    counts = delta.counts
    for label_values in labels:
        for outcome, duration_ns in endings:
            counts[definitions.LABEL_TURNS, *label_values, outcome] += 1
            if duration_ns is not None:
                sample = (duration_ns, min(turn.trace_ids, default=b""))
                delta.samples[definitions.LABEL_TURN_DURATION, *label_values].append(sample)
        for key, increase in zip(_get_series_keys(label_values), increases, strict=False):
            counts[key] += increase
    return totals


@lru_cache(maxsize=1024)
def _get_series_keys(label_values: tuple[str, ...]) -> list[SeriesKey]:
    return [series[:1] + label_values + series[1:] for series in _SERIES]
