"""Links the spans of one trace to their ancestors, which decide each step's turn and agent."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from math import inf

from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.sidecar.parser import ParsedSpan


@dataclass(slots=True, eq=False)
class SpanNode:
    """A span, and what follows from its ancestors."""

    parsed: ParsedSpan
    span: Span
    record: StepRecord | None
    """For a third-party span, a copy that reconciliation updates."""
    parent: SpanNode | None
    step_parent: SpanNode | None
    """The nearest ancestor that is a step."""
    turn_id: str
    agent: str
    has_all_ancestors: bool
    """Whether the ancestors reach a span without a parent."""
    has_first_party_ancestor: bool


def build_span_tree(spans: Sequence[ParsedSpan]) -> list[SpanNode]:
    """Return a node for each of the distinct `spans` of one trace, depth first and with siblings by start time."""
    ordered = sorted(spans, key=lambda parsed: (parsed.span.start_ns, -parsed.span.end_ns, parsed.span.span_id))
    span_ids = {parsed.span.span_id for parsed in ordered}
    children: defaultdict[bytes, list[ParsedSpan]] = defaultdict(list)
    for parsed in reversed(ordered):
        children[parsed.span.parent_id].append(parsed)
    periods = _find_first_party_periods(ordered)
    nodes: dict[bytes, SpanNode] = {}
    # The second part of this list reaches the spans whose parent ids form a cycle.
    for top in [parsed for parsed in ordered if parsed.span.parent_id not in span_ids] + ordered:
        stack: list[tuple[ParsedSpan, SpanNode | None]] = [(top, None)]
        while stack:
            parsed, parent = stack.pop()
            if (span_id := parsed.span.span_id) not in nodes:
                turn_id = parent.turn_id if parent else _find_enclosing_turn(parsed.span, periods)
                nodes[span_id] = node = _create_node(parsed, parent, turn_id)
                stack += [(child, node) for child in children.get(span_id, ())]
    return list(nodes.values())


def _create_node(parsed: ParsedSpan, parent: SpanNode | None, turn_id: str) -> SpanNode:
    record, agent = parsed.record, parent.agent if parent else ""
    if record is not None:
        agent = record.agent or agent
        if parsed.is_first_party:
            turn_id = record.turn_id or turn_id
        else:
            record = copy(record)
            record.turn_id = turn_id
    return SpanNode(
        parsed,
        parsed.span,
        record,
        parent,
        step_parent=parent and (parent if parent.record else parent.step_parent),
        turn_id=turn_id,
        agent=agent,
        has_all_ancestors=parent.has_all_ancestors if parent else not parsed.span.parent_id,
        has_first_party_ancestor=bool(parent and (parent.has_first_party_ancestor or parent.parsed.is_first_party)),
    )


def _find_first_party_periods(ordered_spans: Iterable[ParsedSpan]) -> list[tuple[int, float, str]]:
    """Return the sorted start, end and id of each first-party turn in the trace. An unfinished turn ends at `inf`."""
    periods: dict[str, tuple[int, float, str]] = {}
    for parsed in ordered_spans:
        if parsed.is_first_party and (record := parsed.record) and record.turn_id:
            start_ns, end_ns, turn_id = periods.get(record.turn_id, (parsed.span.start_ns, inf, record.turn_id))
            is_top = record.origin == "turn" or record.step == "task"
            periods[turn_id] = (start_ns, parsed.span.end_ns if is_top and end_ns == inf else end_ns, turn_id)
    return sorted(periods.values())


def _find_enclosing_turn(span: Span, periods: Sequence[tuple[int, float, str]]) -> str:
    """Return the first-party turn during which `span` started if its parent is missing, and otherwise the trace id."""
    if span.parent_id and (index := bisect_left(periods, (span.start_ns,))):
        _, end_ns, turn_id = periods[index - 1]
        if span.start_ns <= end_ns:
            return turn_id
    return span.trace_id.hex()
