"""Derives turns and calls from all spans of a trace. The result depends only on the set of spans, not their order."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage
from opentelemetry.proto.trace.v1.trace_pb2 import SpanFlags

from adktrace.otlp.messages import ShallowSpan
from adktrace.semconv.attributes import METERED
from adktrace.semconv.step_record import StepRecord
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.call_merging import Call, get_model_name, merge_calls, supplement_call
from adktrace.sidecar.storage.span_labels import collect_labels
from adktrace.sidecar.storage.span_tree import SpanNode, build_span_tree
from adktrace.sidecar.storage.turn_summary import RUNNING, ModelUsage, Turn
from adktrace.sidecar.translators import is_inside_model_step
from adktrace.sidecar.translators.annotations import build_summary_attributes, serialize_attributes
from adktrace.sidecar.translators.common import get_session_and_user

type _Step = tuple[SpanNode, StepRecord]

_RECEIVER_SPAN_KINDS = (SpanMessage.SPAN_KIND_SERVER, SpanMessage.SPAN_KIND_CONSUMER)
# These fields describe a span and not its call, so they are not merged.
_SPAN_FIELDS = (
    *("timed", "completes_earlier_span", "may_be_root", "turn_outcome", "turn_outcome_ns", "is_empty_response"),
    *("invocation_id", "session_id", "user_id"),
)


@dataclass(slots=True)
class ReconciledTrace:
    """What the spans of one trace describe together."""

    nodes: list[SpanNode]
    """Every span. A third-party record has its turn and agent, and is `counted` on only one span of each call."""
    calls: list[Call]
    """The third-party model and tool calls, one "agent" call for each run whose model calls have no spans, and the
    first-party calls that third-party spans supplement."""
    turn: Turn | None
    """The turn of the steps that are outside every first-party turn. Its id is the trace id."""
    root: SpanNode | None
    """The step that ended `turn`."""
    ended_turn_ids: set[str]
    """The turns whose part of this trace has ended."""
    first_party_tools: dict[str, set[str]]
    """By turn id, the tools that first-party spans report."""

    def get_turn_spans(self, turn_id: str) -> list[ParsedSpan]:
        """Return the spans of the turn `turn_id` with their reconciled records, and those above all steps."""
        return [
            replace(node.parsed, record=node.record)
            for node in self.nodes
            if node.turn_id == turn_id or not (node.record or node.step_parent)
        ]

    def group_nodes_by_turn(self) -> dict[str, list[SpanNode]]:
        """Return, by turn id, the nodes of each turn that has a step, followed by the ancestors above all steps."""
        nodes_by_turn: dict[str, list[SpanNode]] = {node.turn_id: [] for node in self.nodes if node.record}
        for node in self.nodes:
            if node.turn_id in nodes_by_turn:
                nodes_by_turn[node.turn_id].append(node)
        for nodes in nodes_by_turn.values():
            ancestor = nodes[0].parent
            while ancestor and not (ancestor.record or ancestor.step_parent):
                nodes.append(ancestor)
                ancestor = ancestor.parent
        return nodes_by_turn

    def sum_first_party_additions(self) -> dict[str, Turn]:
        """Return, by turn id, the totals of the third-party calls inside first-party turns."""
        additions: dict[str, Turn] = {}
        for call in self.calls:
            if self.turn is None or call.record.turn_id != self.turn.turn_id:
                addition = additions.setdefault(call.record.turn_id, Turn(call.record.turn_id, 0))
                addition.add_call(call.record)
                if call.supplemented:
                    counted = Turn(addition.turn_id, 0)
                    counted.add_call(call.supplemented)
                    addition.cache_read_tokens -= counted.cache_read_tokens
                    for model, usage in counted.usage.items():
                        addition.usage[model] += ModelUsage(*(-value for value in usage.to_list()))
        return additions

    def is_call_final(self, call: Call) -> bool:
        """Return whether spans that are still open can change neither the labels nor the usage of `call`."""
        record = call.record
        if record.turn_id in self.ended_turn_ids:
            return True
        is_measured = record.step == "tool" or record.input_tokens is not None
        return is_measured and bool(record.agent or call.nodes[0].has_first_party_ancestor)

    def serialize_annotations(self, node: SpanNode, record: StepRecord) -> bytes:
        """Return the attributes to append to the span of `node`, whose reconciled record is `record`."""
        if node is self.root and self.turn and record.step in ("agent", "invocation"):
            turn = self.turn
            record = replace(record, step="invocation", outcome=turn.outcome, agent=turn.agent)
            record.session_id, record.user_id = turn.session_id, turn.user_id
        return serialize_attributes(build_summary_attributes(record))


def reconcile_trace(spans: Sequence[ParsedSpan], default_start_ns: int = 0) -> ReconciledTrace:
    """Reconcile the distinct `spans` of one trace. A turn without any valid timestamp starts at `default_start_ns`."""
    nodes = build_span_tree(spans)
    for node in nodes:
        if node.record and node.record.step in ("model", "tool") and not node.parsed.is_first_party:
            node.record.agent = node.agent
    calls, inner_calls = merge_calls(nodes)
    _apply_calls(nodes, calls)
    for node in nodes:
        if node.parsed.is_first_party and (call := supplement_call(node, inner_calls.get(node, ()))):
            node.record = call.record
            calls.append(call)
    calls += _find_unmeasured_runs(nodes)
    trace = ReconciledTrace(nodes, calls, None, None, set(), {})
    for node in nodes:
        if node.parsed.is_first_party and (record := node.record):
            if record.origin == "turn" or record.step == "task":
                trace.ended_turn_ids.add(record.turn_id)
            elif record.step == "tool" and record.tool:
                trace.first_party_tools.setdefault(record.turn_id, set()).add(record.tool)
    if nodes:
        _infer_turn(trace, Turn(nodes[0].span.trace_id.hex(), default_start_ns))
    return trace


def _apply_calls(nodes: Sequence[SpanNode], calls: Sequence[Call]) -> None:
    """Give the first span of each of `calls` the merged figures, and mark all other call spans as not counted."""
    calls_by_node = {call.nodes[0]: call for call in calls}
    for node in nodes:
        if node.parsed.is_first_party or (own := node.record) is None or own.step not in ("model", "tool"):
            continue
        call = calls_by_node.get(node)
        record = node.record = copy(call.record) if call else own
        record.counted, record.model = call is not None, get_model_name(record)
        if call:
            call.record = record
            for field in _SPAN_FIELDS:
                setattr(record, field, getattr(own, field))


def _find_unmeasured_runs(nodes: Sequence[SpanNode]) -> list[Call]:
    """Return a call for each third-party agent that has no model span, although it may have called a model."""
    model_nodes = [node for node in nodes if node.record and node.record.step == "model"]
    third_party_turn_ids = {node.turn_id for node in model_nodes if not node.parsed.is_first_party}
    measured_agents = {(node.turn_id, node.agent) for node in model_nodes}
    covered_nodes: set[SpanNode | None] = set()
    runs = []
    for node in reversed(nodes):
        if (record := node.record) is None:
            continue
        # A model call without an agent may belong to any agent of its turn.
        is_measured = node.turn_id in third_party_turn_ids and (
            not record.agent or not measured_agents.isdisjoint({(node.turn_id, record.agent), (node.turn_id, "")})
        )
        is_run = record.may_omit_model_calls and (record.agent or not node.step_parent)
        if is_run and not is_measured and node not in covered_nodes:
            runs.append(Call([node], StepRecord("agent", agent=node.agent, turn_id=node.turn_id)))
            covered_nodes.add(node)
        if record.step == "model" or node in covered_nodes:
            covered_nodes.add(node.step_parent)
    return runs


def _infer_turn(trace: ReconciledTrace, turn: Turn) -> None:
    """Fill in `turn` from the spans that belong to it, and add it to `trace` if one of them is a third-party step."""
    members = [node for node in trace.nodes if node.turn_id == turn.turn_id]
    steps = [(node, node.record) for node in members if node.record]
    if all(node.parsed.is_first_party or is_inside_model_step(node.span) for node, _ in steps):
        return
    trace.turn = turn
    turn.trace_ids.add(members[0].span.trace_id)
    for node, record in steps:
        turn.add_step(node.span, record, node.parsed.is_first_party)
    for call in trace.calls:
        if call.record.step == "agent" and call.record.turn_id == turn.turn_id:
            turn.add_call(call.record)
    for node in members:
        if node.record is None and not (turn.session_id and turn.user_id):
            session_id, user_id = get_session_and_user(node.span.attributes)
            turn.session_id, turn.user_id = turn.session_id or session_id, turn.user_id or user_id
    turn.labels = collect_labels((node.span for node in members), (node.span for node, _ in steps))
    if (pending := turn.pending) is None:
        return
    pending.is_third_party = True
    pending.is_counted = any(node.span.attributes.get(METERED) is True for node, _ in steps)
    trace.root, pending.is_root_presumed = _find_root(steps)
    turn.outcome = _infer_outcome(steps, trace.root) if trace.root else RUNNING
    if trace.root and not pending.is_root_presumed:
        trace.ended_turn_ids.add(turn.turn_id)


def _find_root(steps: Sequence[_Step]) -> tuple[SpanNode | None, bool]:
    """Return the step that ended the turn, or None, and whether a framework's span may still arrive above it."""
    tops = [(node, record) for node, record in steps if node.step_parent is None]
    if not tops:
        return None, False
    # Clocks differ between hosts, so a span that lacks ancestors may seem to start before the root.
    node, record = min(
        tops, key=lambda step: (not step[0].has_all_ancestors, step[0].span.start_ns, not step[1].may_be_root)
    )
    is_run = record.step in ("agent", "invocation")
    if _is_inside_request(node) or (record.may_be_root and is_run and (record.agent or record.step == "invocation")):
        return node, False
    if is_run and len(tops) == 1 and record.outcome == "error" and record.agent:
        return node, False
    if not all(record.may_be_root for _, record in tops):
        return None, False
    # Some frameworks wrap every operation in a chain, so a chain is a run only if it contains calls.
    parents = {node.step_parent for node, _ in steps}
    if all(node in parents and record.step == "agent" for node, record in tops):
        return node, False
    return (node, True) if all(record.step == "model" for _, record in steps) else (None, False)


def _is_inside_request(node: SpanNode) -> bool:
    """Return whether the span through which the trace entered the process of `node` has arrived, and thus ended."""
    if node.has_all_ancestors:
        return True
    while node.parent:
        node = node.parent
    message = ShallowSpan.FromString(node.parsed.raw)
    return bool(message.kind in _RECEIVER_SPAN_KINDS or message.flags & SpanFlags.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK)


def _infer_outcome(steps: Sequence[_Step], root: SpanNode) -> str:
    """Return the outcome that the latest of `steps` reports. At equal times, a failure takes precedence."""
    reported_outcomes, last_step_outcomes = [], []
    for node, record in steps:
        span = node.span
        is_bare_call = node is root and record.step in ("model", "tool")
        if outcome := record.turn_outcome or (record.outcome if is_bare_call and record.counted else ""):
            time_ns = 0 if span.duration_ns is None else record.turn_outcome_ns or span.end_ns
            reported_outcomes.append((time_ns, outcome == "error", outcome))
        if outcome := _get_outcome_if_last_step(node.parsed.record or record):
            last_step_outcomes.append((span.start_ns, outcome != "ok", outcome))
    outcome = max(reported_outcomes)[2] if reported_outcomes else "ok"
    return max(last_step_outcomes)[2] if outcome == "ok" and last_step_outcomes else outcome


def _get_outcome_if_last_step(record: StepRecord) -> str:
    """Return the outcome of a turn whose root succeeds if no model call starts after `record`, or "" if unknown."""
    if record.is_empty_response:
        return "error"
    if record.step == "tool" and record.outcome == "cancelled":
        return "cancelled"
    # A model call with no agent and no turn outcome, such as a history summary, is not a response to the user.
    return "ok" if record.step == "model" and (record.agent or record.turn_outcome) else ""
