"""Decides which spans and which other turns belong with a turn."""

from collections.abc import Callable, Iterable, Set

from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.turn_summary import Turn

_MAX_RELATED_IDS = 8


def select_turn_spans(turn_id: str, trace_spans: Iterable[ParsedSpan], other_step_ids: Set[bytes]) -> list[ParsedSpan]:
    """Return the spans of the turn `turn_id` among `trace_spans`, ordered by start time.

    A span that is not a step is included unless it descends from one of `other_step_ids`, the steps of other turns.
    """
    spans = [parsed for parsed in trace_spans if parsed.record is None or parsed.record.turn_id == turn_id]
    spans.sort(key=lambda parsed: (parsed.span.start_ns, -parsed.span.end_ns, parsed.span.span_id))
    excluded_ids, selected = set(other_step_ids), []
    for parsed in spans:
        if parsed.record is None and parsed.span.parent_id in excluded_ids:
            excluded_ids.add(parsed.span.span_id)
        else:
            selected.append(parsed)
    return selected


def find_related_turn_ids(
    turn: Turn, find_by_invocation: Callable[[str], Iterable[Turn]], find_by_trace: Callable[[bytes], Iterable[Turn]]
) -> list[str]:
    """Return the ids of the other turns that share an invocation id or a trace id with `turn`, oldest first."""
    # Only third-party frameworks continue an invocation in a later turn.
    invocation_ids = sorted(turn.invocation_ids)[:_MAX_RELATED_IDS] if turn.is_third_party else []
    related = [other for invocation_id in invocation_ids for other in find_by_invocation(invocation_id)]
    related += [other for trace_id in sorted(turn.trace_ids)[:_MAX_RELATED_IDS] for other in find_by_trace(trace_id)]
    related.sort(key=lambda other: other.start_ns)
    return list(dict.fromkeys(other.turn_id for other in related if other.turn_id != turn.turn_id))
