"""Decides which third-party spans describe the same model or tool call, and merges their figures."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache

from adktrace.pricing.providers import remove_model_prefix, remove_provider_prefix
from adktrace.semconv.step_record import StepRecord
from adktrace.sidecar.storage.span_tree import SpanNode
from adktrace.sidecar.translators import is_inside_model_step

# These limits keep the time linear in the number of spans.
_MAX_NESTING = 32
_MAX_COMPARED_CALLS = 64

_SNAPSHOT_DATE = re.compile(r"[-@]20\d\d-?\d\d-?\d\d$")
_WORD = re.compile(r"[^\W_]+")
_FIRST_VALUE_FIELDS = (
    *("agent", "model", "response_model", "finish_reason", "time_to_first_chunk", "deduplication_key"),
    *("arguments_digest", "result_digest"),
)
_TOKEN_FIELDS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")


@dataclass(slots=True, eq=False)
class Call:
    """One model or tool call."""

    nodes: list[SpanNode]
    """The spans that describe it, outermost first."""
    record: StepRecord
    supplemented: StepRecord | None = None
    """If a first-party span reports the call with unknown figures, its record. `record` then has the full figures."""

    @property
    def duration_ns(self) -> int | None:
        """The duration of the outermost span that covers only the call, or None."""
        records = [(node.span, node.record) for node in self.nodes if node.record]
        span = next((span for span, record in records if record.timed and not record.completes_earlier_span), None)
        if span is None:
            # A span without a duration that completes no other span is an ordinary call.
            return self.nodes[0].span.duration_ns if len(records) == 1 and self.record.timed else None
        end_ns = max([span.end_ns, *(other.end_ns for other, record in records if record.completes_earlier_span)])
        return span.duration_ns if end_ns == span.end_ns else replace(span, end_ns=end_ns).duration_ns


def merge_calls(nodes: Sequence[SpanNode]) -> tuple[list[Call], dict[SpanNode | None, list[Call]]]:
    """Return the third-party calls of the depth-first `nodes`, and apart those that each first-party span describes."""
    outer_nodes = _find_outer_nodes(nodes)
    inner_calls: defaultdict[SpanNode | None, list[Call]] = defaultdict(list)
    for node in reversed(nodes):
        if (record := node.record) and record.step in ("model", "tool") and not node.parsed.is_first_party:
            calls = inner_calls.pop(node, [])
            if record.counted:
                calls = _merge_nested_calls(Call([node], record), calls)
            inner_calls[outer_nodes.get(node)] += calls
    calls = _attach_detached_calls(inner_calls.pop(None, [])[::-1], nodes, inner_calls)
    if len({call.nodes[0].span.scope for call in calls}) > 1:
        calls = _merge_concurrent_calls(calls, lambda record: record.deduplication_key)
        calls = _merge_concurrent_calls(calls, lambda record: _get_model_key(record, record.input_tokens))
        # A gateway may resolve an alias to another model name.
        calls = _merge_concurrent_calls(
            calls, lambda record: record.output_tokens and (record.input_tokens, record.output_tokens)
        )
        calls = _merge_concurrent_calls(calls, lambda record: record.tool or _get_model_key(record, None))
    return calls, inner_calls


def supplement_call(node: SpanNode, inner_calls: Sequence[Call]) -> Call | None:
    """Return the first-party model call `node` with the figures that only its `inner_calls` have, or None."""
    own, successes = node.record, [call for call in inner_calls if call.record.outcome == "ok"]
    if own is None or own.step != "model" or own.cost is not None or len(successes) != 1:
        return None
    [inner] = successes
    record = replace(own, cost=inner.record.cost)
    if own.input_tokens is None and own.output_tokens is None:
        record = replace(record, **{field: getattr(inner.record, field) for field in _TOKEN_FIELDS})
    return None if record == own else Call([node], record, own)


def get_model_name(record: StepRecord) -> str:
    """Return the requested model without a provider prefix, or else the response's model without its snapshot date."""
    return _normalize_model_name(record.model, record.response_model)


@lru_cache(maxsize=1024)
def _normalize_model_name(model: str, response_model: str) -> str:
    return remove_provider_prefix(model) or _SNAPSHOT_DATE.sub("", remove_provider_prefix(response_model))


def _find_outer_nodes(nodes: Sequence[SpanNode]) -> dict[SpanNode, SpanNode]:
    """Map each third-party call span to the span that describes the same call and precedes it in `nodes`."""
    outer_nodes: dict[SpanNode, SpanNode] = {}
    depths: dict[SpanNode, int] = {}
    # For each step, the nearest step above it that is not a chain, which is an agent step without a name.
    enclosing_nodes: dict[SpanNode, SpanNode | None] = {}
    requests: defaultdict[tuple[bytes, str, str], list[SpanNode]] = defaultdict(list)
    for node in nodes:
        if (record := node.record) is None:
            continue
        outer = node.step_parent
        if outer and outer.record and outer.record.step == "agent" and not outer.record.agent:
            outer = enclosing_nodes[outer]
        enclosing_nodes[node] = outer
        if node.parsed.is_first_party:
            continue
        if outer and outer.record and outer.record.step == "model" and record.step == "tool":
            outer.record.timed &= outer.parsed.is_first_party
        if record.step == "model" and record.counted:
            siblings = requests[node.span.parent_id, node.span.scope, get_model_name(record)]
            if record.completes_earlier_span and siblings:
                outer = siblings.pop()
            elif record.input_tokens is None and record.outcome == "ok" and not record.finish_reason:
                siblings.append(node)
        if outer and _is_same_call(outer, node) and depths.get(outer, 0) < _MAX_NESTING:
            outer_nodes[node], depths[node] = outer, depths.get(outer, 0) + 1
    return outer_nodes


def _attach_detached_calls(
    calls: list[Call], nodes: Sequence[SpanNode], inner_calls: defaultdict[SpanNode | None, list[Call]]
) -> list[Call]:
    """Add to `inner_calls` the `calls` that lack ancestors and repeat a first-party span, and return the others.

    The HTTP or MCP client span between a first-party step and a server's span may be exported to another backend.
    """
    first_party_nodes = [node for node in nodes if node.parsed.is_first_party]
    first_party_nodes.sort(key=_get_start_ns)
    other_calls = []
    for call in calls:
        node, match = call.nodes[0], None
        if not (node.has_all_ancestors or node.has_first_party_ancestor):
            end = bisect_left(first_party_nodes, node.span.end_ns, key=_get_start_ns)
            candidates = reversed(first_party_nodes[max(0, end - _MAX_COMPARED_CALLS) : end])
            match = next((other for other in candidates if _is_repeated(other, inner_calls.get(other, ()), call)), None)
        if match:
            inner_calls[match].append(call)
        elif node.has_first_party_ancestor or not is_inside_model_step(node.span):
            other_calls.append(call)
    return other_calls


def _get_start_ns(node: SpanNode) -> int:
    return node.span.start_ns


def _is_repeated(node: SpanNode, attached_calls: Sequence[Call], call: Call) -> bool:
    """Return whether `call` repeats the first-party `node`, which starts before it ends and has `attached_calls`."""
    first, second, span = node.record, call.record, call.nodes[0].span
    if first is None or node.span.end_ns <= span.start_ns or not _is_same_call(node, call.nodes[0]):
        return False
    if any(other.record.outcome == "ok" and other.nodes[0].span.scope == span.scope for other in attached_calls):
        return False
    if _has_tokens(first) and _has_tokens(second):
        return (first.input_tokens, first.output_tokens) == (second.input_tokens, second.output_tokens)
    return _get_model_key(first, None) == _get_model_key(second, None)


def _is_same_call(outer_node: SpanNode, inner_node: SpanNode) -> bool:
    outer, inner = outer_node.record, inner_node.record
    if outer is None or inner is None or outer.step != inner.step:
        return False
    if inner.step != "tool":
        return inner.step == "model" and outer.operation == inner.operation
    if (outer_node.span.service, outer_node.span.scope) == (inner_node.span.service, inner_node.span.scope):
        return outer.tool == inner.tool and _are_compatible(outer.deduplication_key, inner.deduplication_key)
    # A client may prefix the name of an MCP server's tool, and replace its punctuation.
    outer_words, inner_words = _WORD.findall(outer.tool.lower()), _WORD.findall(inner.tool.lower())
    return outer_words[-len(inner_words) :] == inner_words or not inner_words


def _merge_nested_calls(outer: Call, inner_calls: list[Call]) -> list[Call]:
    """Return the calls that `outer` and its `inner_calls` describe. Both lists have the latest call first."""
    if outer.record.step == "tool":
        for inner in inner_calls:
            outer = _merge_pair(outer, inner)
        # A server may report a failure that its client does not.
        if inner_calls and outer.record.outcome == "ok" and (last := inner_calls[0].record).outcome == "error":
            outer.record = replace(
                outer.record, outcome="error", error_type=last.error_type, error_message=last.error_message
            )
        return [outer]
    successes = [call for call in inner_calls if call.record.outcome == "ok"]
    if not inner_calls or (outer.record.outcome == "ok" and not successes):
        return [outer, *inner_calls]  # The inner calls are failed attempts.
    last_call = successes[0] if outer.record.outcome == "ok" else inner_calls[0]
    other_successes = [call for call in successes if call is not last_call]
    if not other_successes:
        merged = _merge_pair(outer, last_call)
    elif all(_has_tokens(call.record) for call in successes) or not _has_tokens(outer.record):
        merged = Call(last_call.nodes + outer.nodes, last_call.record)  # The outer span only sums several calls.
    else:
        # Only the sum is known, so one of the calls carries it.
        merged = Call(last_call.nodes + outer.nodes, outer.record)
        for call in other_successes:
            call.record = replace(call.record, input_tokens=0, output_tokens=0, cost=0)
    return [merged if call is last_call else call for call in inner_calls]


def _merge_concurrent_calls(calls: list[Call], get_key: Callable[[StepRecord], Hashable]) -> list[Call]:
    """Merge overlapping `calls` with equal keys that different libraries report. A false key matches nothing."""
    merged_calls: list[Call] = []
    candidates: defaultdict[Hashable, list[Call]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.nodes[0].span.start_ns):
        record = call.record
        if key := get_key(record):
            earlier_calls = candidates[record.turn_id, record.step, record.tool, record.operation, record.outcome, key]
            matches = (other for other in earlier_calls[-_MAX_COMPARED_CALLS:] if _is_concurrent_report(other, call))
            if match := next(matches, None):
                merged = _merge_pair(match, call)
                match.nodes, match.record = merged.nodes, merged.record
                continue
            earlier_calls.append(call)
        merged_calls.append(call)
    return merged_calls


def _get_model_key(record: StepRecord, input_tokens: int | None) -> Hashable:
    return record.step == "model" and (
        _SNAPSHOT_DATE.sub("", remove_model_prefix(get_model_name(record))),
        input_tokens,
    )


def _is_concurrent_report(earlier: Call, later: Call) -> bool:
    if len(earlier.nodes) > _MAX_NESTING:
        return False
    first, second = earlier.record, later.record
    has_same_id = bool(first.deduplication_key) and first.deduplication_key == second.deduplication_key
    is_compatible = all(
        _are_compatible(getattr(first, field), getattr(second, field))
        for field in ("deduplication_key", "agent", "input_tokens", "output_tokens")
    )
    if later.nodes[0].span.start_ns < earlier.nodes[0].span.end_ns:
        is_same_call = has_same_id or is_compatible
    else:
        # Another host's clock may differ. A tool call's id is unique only within one response.
        is_same_call = has_same_id and is_compatible and first.step == "model"
    scopes = {node.span.scope for node in earlier.nodes}
    return is_same_call and scopes.isdisjoint(node.span.scope for node in later.nodes)


def _merge_pair(outer: Call, inner: Call) -> Call:
    """Return one call with the outcome and names of `outer`, and the usage of the call that reports more."""
    first, second = outer.record, inner.record
    record = copy(max(first, second, key=_rank_usage))
    record.outcome, record.error_type, record.error_message = first.outcome, first.error_type, first.error_message
    for field in _FIRST_VALUE_FIELDS:
        setattr(record, field, getattr(first, field) or getattr(second, field))
    if record.cost is None:
        record.cost = second.reported_cost if first.reported_cost is None else first.reported_cost
    return Call(outer.nodes + inner.nodes, record)


def _rank_usage(record: StepRecord) -> tuple[int, ...]:
    parts = (record.cache_read_tokens, record.cache_write_tokens, record.reasoning_tokens, record.service_tier)
    return (
        bool(record.input_tokens) + bool(record.output_tokens),
        _has_tokens(record),
        record.cost is not None,
        sum(map(bool, parts)) + len(record.usage_details or ()),
        record.reported_cost is not None,
    )


def _has_tokens(record: StepRecord) -> bool:
    return record.input_tokens is not None and record.output_tokens is not None


def _are_compatible(first: object, second: object) -> bool:
    return not first or not second or first == second
