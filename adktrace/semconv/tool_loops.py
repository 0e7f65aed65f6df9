"""The rule that identifies a tool loop. A monitor applies it to values, and the sidecar to digests."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import Attributes
from adktrace.semconv.values import parse_count, parse_text

MIN_LOOP_CALLS = 5
_MAX_LOOPS = 10


class ComparableCall(NamedTuple):
    """A completed tool call. `arguments` and `result` are only compared for equality."""

    start_ns: int
    span_id: str
    tool: str
    arguments: Hashable
    result: object


class ToolLoop(NamedTuple):
    """`call_count` identical calls of `tool`, of which `span_id` is the first."""

    tool: str
    call_count: int
    span_id: str


def find_tool_loops(calls: Iterable[ComparableCall]) -> list[ToolLoop]:
    """Return the longest loops among `calls`, which may be in any order."""
    groups: defaultdict[Hashable, list[ComparableCall]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: (call.start_ns, call.span_id)):
        groups[call.tool, call.arguments].append(call)
    constant_groups, polling_groups = [], []
    for group in sorted(groups.values(), key=len, reverse=True):
        if any(call.result != group[0].result for call in group):
            polling_groups.append(group)
        elif len(group) >= MIN_LOOP_CALLS:
            constant_groups.append(group)
    return [
        ToolLoop(group[0].tool, len(group), group[0].span_id)
        for group in constant_groups[:_MAX_LOOPS]
        if not any(_accompanies_polling(group, polls) for polls in polling_groups)
    ]


def _accompanies_polling(group: Sequence[ComparableCall], polls: Sequence[ComparableCall]) -> bool:
    """Return whether `group` alternates with `polls`, as a tool that sleeps or scrolls between two reads does."""
    return sum(group[0].start_ns <= poll.start_ns <= group[-1].start_ns for poll in polls) >= len(group) - 1


def build_loop_attributes(loops: Sequence[ToolLoop]) -> Attributes:
    """Return the span attributes that report `loops`, which must not be empty."""
    return dict(
        zip((names.LOOP_TOOLS, names.LOOP_CALL_COUNTS, names.LOOP_SPAN_IDS), zip(*loops, strict=True), strict=True)
    )


def parse_loop_attributes(attributes: Attributes) -> list[ToolLoop]:
    """Reverse `build_loop_attributes`, and skip invalid entries."""
    columns = [attributes.get(key) for key in (names.LOOP_TOOLS, names.LOOP_CALL_COUNTS, names.LOOP_SPAN_IDS)]
    rows = zip(*(column[:_MAX_LOOPS] if type(column) is list else () for column in columns), strict=False)
    return [
        ToolLoop(parse_text(tool), call_count, parse_text(span_id))
        for tool, count, span_id in rows
        if (call_count := parse_count(count))
    ]
