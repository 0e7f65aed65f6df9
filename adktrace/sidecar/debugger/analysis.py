"""Analysis of one turn's spans: their tree, the first failure, and the time spent in each kind of step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from typing import NamedTuple

from adktrace.sidecar.storage.results.turns import TimeSplit, TurnSpan

_TIMED_STEP_KINDS = ("model", "tool", "permission")

type _Interval = tuple[int, int, str]
"""The start and the end in nanoseconds, and the step kind."""


class SpanNode(NamedTuple):
    """A span's position in the tree. `parent_index` is an index in the list that `build_span_tree` returns."""

    span: TurnSpan
    depth: int
    parent_index: int | None
    is_last_child: bool


def build_span_tree(unsorted_spans: Iterable[TurnSpan]) -> list[SpanNode]:
    """Return each span once, in preorder, even if the parent ids are missing or cyclic.

    A background task is a child of the step that launched it.
    """
    spans = sorted(unsorted_spans, key=lambda span: span.start_ns)
    index_by_key: dict[tuple[str, str | None], int] = {
        (span.trace_id, span.span_id): index for index, span in enumerate(spans)
    }
    index_by_span_id: dict[str | None, int] = {span.span_id: index for index, span in enumerate(spans)}
    parents = [
        index_by_key.get((span.trace_id, span.parent_id), index_by_span_id.get(span.launched_by)) for span in spans
    ]
    _break_cycles(parents)
    children: defaultdict[int | None, list[int]] = defaultdict(list)
    for index, parent in enumerate(parents):
        children[parent].append(index)
    nodes: list[SpanNode] = []
    stack: list[tuple[int, int, int | None]] = [(index, 0, None) for index in reversed(children[None])]
    while stack:
        index, depth, parent_index = stack.pop()
        if index in children:
            stack += [(child, depth + 1, len(nodes)) for child in reversed(children[index])]
        nodes.append(SpanNode(spans[index], depth, parent_index, children[parents[index]][-1] == index))
    return nodes


def _break_cycles(parents: list[int | None]) -> None:
    """Set one element of each cycle in `parents` to None."""
    visited_from: dict[int, int] = {}
    for start in range(len(parents)):
        index: int | None = start
        while index is not None and index not in visited_from:
            visited_from[index] = start
            index = parents[index]
        if index is not None and visited_from[index] == start:
            parents[index] = None


def find_first_failure(nodes: list[SpanNode]) -> TurnSpan | None:
    """Return the earliest failed step that has no failed descendant, because a failure propagates to ancestors."""
    root_causes, has_failed_descendant = [], set()
    for index in reversed(range(len(nodes))):
        span, _, parent_index, _ = nodes[index]
        is_failed_step = span.outcome == "error" and span.step is not None
        if is_failed_step and index not in has_failed_descendant:
            root_causes.append(span)
        if is_failed_step or index in has_failed_descendant:
            has_failed_descendant.add(parent_index)
    candidates = root_causes[::-1] or [node.span for node in nodes if node.span.outcome == "error"]
    return min(candidates, key=lambda span: span.end_ns or span.start_ns, default=None)


def compute_time_split(nodes: list[SpanNode], start_ns: int, duration_ns: int) -> TimeSplit:
    """Divide `duration_ns` among model calls, tool calls, permission waits and other work.

    Each instant is attributed to the innermost open step. Among concurrent steps, it is attributed to the one that
    ends last, because the turn waits for that one.
    """
    end_ns = start_ns + duration_ns
    pending = sorted(_find_self_time_intervals(nodes), reverse=True)
    totals_ns = dict.fromkeys(_TIMED_STEP_KINDS, 0)
    # End times are negated, so that the interval that ends last is at the top of the heap.
    active: list[tuple[int, str]] = []
    current_ns = start_ns
    while current_ns < end_ns:
        while pending and pending[-1][0] <= current_ns:
            _, interval_end_ns, kind = pending.pop()
            heappush(active, (-interval_end_ns, kind))
        while active and -active[0][0] <= current_ns:
            heappop(active)
        next_ns = min(pending[-1][0], end_ns) if pending else end_ns
        if active:
            next_ns = min(next_ns, -active[0][0])
            totals_ns[active[0][1]] += next_ns - current_ns
        current_ns = next_ns
    other_ns = duration_ns - sum(totals_ns.values())
    return TimeSplit(*(total_ns / 1e6 for total_ns in (*totals_ns.values(), other_ns)))


def _find_self_time_intervals(nodes: list[SpanNode]) -> Iterator[_Interval]:
    """Yield the intervals in which a timed step was open and none of its timed descendants was.

    Background tasks are excluded, because the turn does not wait for them.
    """
    intervals: dict[int, _Interval] = {}
    child_intervals: defaultdict[int | None, list[_Interval]] = defaultdict(list)
    # Maps a node's index to the index of the nearest timed step: the node itself or an ancestor.
    nearest_timed: dict[int | None, int | None] = {None: None}
    last_model_child: dict[int | None, int] = {}
    for index, (span, _, parent_index, _) in enumerate(nodes):
        if span.step == "task" or parent_index not in nearest_timed:
            continue
        # Some frameworks keep a model span open while the tools that it requested run as its siblings.
        model_index = last_model_child.get(parent_index)
        is_in_model = model_index is not None and span.end_ns is not None and span.end_ns <= intervals[model_index][1]
        nearest_timed[index] = ancestor_index = model_index if is_in_model else nearest_timed[parent_index]
        if interval := _get_interval(span):
            intervals[index] = interval
            child_intervals[ancestor_index].append(interval)
            nearest_timed[index] = index
            if span.step == "model":
                last_model_child[parent_index] = index
    for index, (start_ns, end_ns, kind) in intervals.items():
        for child_start_ns, child_end_ns, _ in sorted(child_intervals.get(index, ())):
            if start_ns < min(child_start_ns, end_ns):
                yield start_ns, min(child_start_ns, end_ns), kind
            start_ns = max(start_ns, child_end_ns)
        if start_ns < end_ns:
            yield start_ns, end_ns, kind


def _get_interval(span: TurnSpan) -> _Interval | None:
    if span.step not in _TIMED_STEP_KINDS or not span.duration_ms:
        return None
    if not (span.counted or span.status or span.outcome == "suspended"):
        return None
    return span.start_ns, span.end_ns or span.start_ns + round(span.duration_ms * 1e6), span.step
