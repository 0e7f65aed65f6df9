"""Detects tool loops in the application's process, so that no argument, result or digest of one is exported."""

import json
from collections import Counter

from adktrace.core.steps import Step, ToolDetail
from adktrace.redaction.sanitize import sanitize_name
from adktrace.semconv.tool_loops import MIN_LOOP_CALLS, ComparableCall, build_loop_attributes, find_tool_loops
from adktrace.tracing.active_steps import ActiveStep


def track_tool_loops(active_step: ActiveStep, step: Step) -> None:
    """Handle the end of `step`: retain a tool call in its root step, or write a root step's loops to its spans."""
    if type(step.detail) is ToolDetail and step.detail.result is not None:
        root = active_step.list_ancestors()[-1]
        if root.tool_calls is None:
            root.tool_calls = []
        root.tool_calls.append((step.start_ns, active_step.get_span_context().span_id, step.detail))
    elif tool_calls := active_step.tool_calls:
        # A context that outlives the turn references the root step, and must not retain the results.
        active_step.tool_calls = None
        if len(tool_calls) >= MIN_LOOP_CALLS and (loops := find_tool_loops(_to_comparable_calls(tool_calls))):
            for span in filter(None, (active_step.provider_span, active_step.builtin_span)):
                span.set_attributes(build_loop_attributes(loops))


def _to_comparable_calls(tool_calls: list[tuple[int, int, ToolDetail]]) -> list[ComparableCall]:
    call_counts = Counter(detail.call.name for *_, detail in tool_calls)
    return [
        ComparableCall(
            start_ns,
            f"{span_id:016x}",
            sanitize_name(detail.call.name),
            detail.call.malformed_args or json.dumps(detail.call.args, sort_keys=True),
            detail.result,
        )
        for start_ns, span_id, detail in tool_calls
        # The polls between the calls of a loop can number one less than those calls.
        if call_counts[detail.call.name] >= MIN_LOOP_CALLS - 1
    ]
