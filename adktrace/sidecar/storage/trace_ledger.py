"""Tracks what a trace's third-party calls have added to metrics and first-party turns, so that each is added once."""

from dataclasses import dataclass, field, replace
from typing import Any

from adktrace.metrics.definitions import MODEL_UNPRICED_CALLS
from adktrace.metrics.recording import MetricDelta, record_step_metrics, record_usage
from adktrace.semconv.attributes import METERED, TRANSLATION
from adktrace.semconv.values import OTHER, UNKNOWN
from adktrace.sidecar.storage.call_merging import Call
from adktrace.sidecar.storage.turn_summary import MAX_INT64, ModelUsage, Turn


@dataclass(slots=True)
class TraceLedger:
    """What has been added for one trace. Its fields are JSON values, and their names are a stored format."""

    counted_usage: dict[str, list[int]] = field(default_factory=dict)
    """For each call in the metrics, by the id of one of its spans: its input tokens, output tokens and cost."""
    turn_additions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each first-party turn, by id: the usage, tool counts and tool names that were added to its summary."""

    def count_call(self, call: Call, delta: MetricDelta) -> bool:
        """Add to `delta` what it lacks of `call`, and return whether the call is new. Counters cannot decrease."""
        spans, record = [node.span for node in call.nodes], call.record
        if not call.supplemented and any(TRANSLATION not in span.attributes for span in spans):
            return False  # A span in storage format 1 was counted on arrival.
        span_ids = [span.span_id.hex() for span in spans]
        entries = [entry for span_id in span_ids if (entry := self.counted_usage.pop(span_id, None))]
        if (own := call.supplemented) and not entries:
            entries = [[own.input_tokens or 0, own.output_tokens or 0, 0]]  # It was counted on arrival.
        previous = [sum(column) for column in zip([0, 0, 0], *entries, strict=True)]
        current = [record.input_tokens or 0, record.output_tokens or 0, record.cost or 0]
        self.counted_usage[span_ids[0]] = [min(max(pair), MAX_INT64) for pair in zip(previous, current, strict=True)]
        service, trace_id = spans[0].service, spans[0].trace_id
        if any(span.attributes.get(METERED) is True for span in spans):
            return not entries
        if entries:
            input_tokens, output_tokens, cost = (max(0, new - old) for new, old in zip(current, previous, strict=True))
            if input_tokens or output_tokens or cost:
                increase = replace(record, input_tokens=input_tokens, output_tokens=output_tokens, cost=cost)
                record_usage(delta, increase, service)
        elif record.step == "agent":
            delta.counts[MODEL_UNPRICED_CALLS, service, record.agent or UNKNOWN, UNKNOWN] += 1
        else:
            record_step_metrics(delta, record, service, call.duration_ns, trace_id)
        return not entries

    def replace_addition(self, turn: Turn, addition: Turn | None) -> None:
        """Subtract from the first-party `turn` what this trace added before, and add the totals of `addition`."""
        if previous := self.turn_additions.pop(turn.turn_id, None):
            # The turn is smaller than the addition if retention deleted it, and a late span created it again.
            turn.tool_calls = max(0, turn.tool_calls - previous["tool_calls"])
            turn.tool_errors = max(0, turn.tool_errors - previous["tool_errors"])
            turn.tools -= set(previous["tools"])
            turn.tool_outcomes -= set(map(tuple, previous["tool_outcomes"]))
            turn.cache_read_tokens = max(0, turn.cache_read_tokens - previous["cache_read_tokens"])
            for model, values in previous["usage"].items():
                name = model if model in turn.usage else OTHER
                remainder = turn.usage.pop(name, ModelUsage()) + ModelUsage(*(-value for value in values))
                if min(remainder.to_list()) >= 0 and any(remainder.to_list()):
                    turn.usage[name] = remainder
        if addition is None:
            return
        self.turn_additions[turn.turn_id] = {
            "tool_calls": addition.tool_calls,
            "tool_errors": addition.tool_errors,
            "tools": sorted(addition.tools - turn.tools),
            "tool_outcomes": sorted(addition.tool_outcomes - turn.tool_outcomes),
            "cache_read_tokens": addition.cache_read_tokens,
            "usage": {model: usage.to_list() for model, usage in addition.usage.items()},
        }
        turn.tool_calls += addition.tool_calls
        turn.tool_errors += addition.tool_errors
        turn.tool_outcomes |= addition.tool_outcomes
        turn.cache_read_tokens += addition.cache_read_tokens
        for name in addition.tools:
            turn.add_tool_name(name)
        for model, usage in addition.usage.items():
            total = turn.usage.get(model, ModelUsage()) + usage
            # A supplement subtracts an unpriced call, which the turn lacks if retention deleted its summary.
            turn.usage[model] = ModelUsage(*(max(0, value) for value in total.to_list()))
