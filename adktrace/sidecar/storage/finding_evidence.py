"""Extracts from a turn's steps the little that findings depend on. Evidence merges in any order."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from adktrace.otlp.span import Span
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.tool_loops import ComparableCall, ToolLoop, find_tool_loops, parse_loop_attributes
from adktrace.semconv.values import UNKNOWN, parse_text
from adktrace.sidecar.storage.call_merging import Call
from adktrace.sidecar.storage.turn_summary import Finding

EVIDENCE_STEPS = ("model", "invocation", "task")

_INVOCATION_SUFFIX_LENGTH = 8


class ModelCall(NamedTuple):
    """One attempt to call a model. The order of the fields is a stored format, and sorts calls by time."""

    start_ns: int
    duration_ns: int
    span_id: str
    invocation: str
    """The end of the first-party invocation id, which distinguishes the invocations of one turn."""
    agent: str
    provider: str
    model: str
    prompt_hash: str
    outcome: str
    finish_reason: str
    input_tokens: int | None
    cache_read_tokens: int


@dataclass(slots=True)
class TurnEvidence:
    """The evidence in some or all of the steps of one turn."""

    model_calls: list[ModelCall] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """The findings that no further step can retract."""
    root_invocation: str = ""
    """The `ModelCall.invocation` of the calls that continue the session's conversation."""
    is_imported: bool = False

    def add_step(self, span: Span, record: StepRecord) -> None:
        """Add the first-party step `span`, whose kind must be in EVIDENCE_STEPS."""
        invocation = record.invocation_id[-_INVOCATION_SUFFIX_LENGTH:]
        if names.IMPORTED in span.attributes:
            self.is_imported = True
        if record.step == "model":
            self.add_model_call(span, record, invocation)
            return
        if names.LOOP_TOOLS in span.attributes:
            self.findings += map(_describe_loop, parse_loop_attributes(span.attributes))
        if record.origin == "turn":
            self.root_invocation = invocation
        elif record.step == "task" and (cause := _describe_task_failure(span, record)):
            message = f"The background task {record.task_kind or UNKNOWN} {cause}."
            self.findings.append(Finding("task_failed", message, span.span_id.hex()))

    def add_evidence(self, other: TurnEvidence) -> None:
        """Add `other`, which is from other steps of the same turn."""
        self.model_calls += other.model_calls
        self.findings += other.findings
        self.root_invocation = max(self.root_invocation, other.root_invocation)
        self.is_imported |= other.is_imported

    def serialize(self) -> str:
        """Return the stored JSON form."""
        calls, findings = list(map(tuple, self.model_calls)), list(map(tuple, self.findings))
        return orjson.dumps((calls, findings, self.root_invocation, self.is_imported)).decode()

    @classmethod
    def parse(cls, text: str) -> TurnEvidence:
        """Reverse `serialize`."""
        calls, findings, root_invocation, is_imported = orjson.loads(text)
        return cls(list(map(ModelCall._make, calls)), list(map(Finding._make, findings)), root_invocation, is_imported)

    def add_model_call(self, span: Span, record: StepRecord, invocation: str) -> None:
        """Add the model call `span`, unless it was skipped or cancelled, or has invalid times."""
        if record.outcome in ("ok", "error") and (duration_ns := span.duration_ns) is not None:
            values = (
                span.start_ns,
                duration_ns,
                span.span_id.hex(),
                invocation,
                record.agent,
                record.provider,
                record.model or record.response_model,
                parse_text(span.attributes.get(names.PROMPT_LABEL)),
                record.outcome,
                record.finish_reason,
                record.input_tokens,
                record.cache_read_tokens,
            )
            # This runs for every model call, and takes half as long as the constructor.
            self.model_calls.append(tuple.__new__(ModelCall, values))


def collect_third_party_evidence(calls: Iterable[Call]) -> dict[str, TurnEvidence]:
    """Return, by turn id, the evidence in all reconciled `calls` of one trace."""
    evidence: defaultdict[str, TurnEvidence] = defaultdict(TurnEvidence)
    tool_calls: defaultdict[str, list[ComparableCall]] = defaultdict(list)
    for call in calls:
        if call.supplemented:
            continue  # Its first-party span is evidence already.
        span, record = call.nodes[0].span, call.record
        evidence[record.turn_id].is_imported |= names.IMPORTED in span.attributes
        # An operation such as an embedding is not part of a conversation.
        if record.step == "model" and not record.operation:
            evidence[record.turn_id].add_model_call(span, record, "")
        elif record.arguments_digest:
            digests = record.arguments_digest, record.result_digest
            tool_calls[record.turn_id].append(ComparableCall(span.start_ns, span.span_id.hex(), record.tool, *digests))
    for turn_id, turn_calls in tool_calls.items():
        evidence[turn_id].findings += map(_describe_loop, find_tool_loops(turn_calls))
    return evidence


def _describe_loop(loop: ToolLoop) -> Finding:
    message = (
        f"{loop.tool or UNKNOWN} was called {loop.call_count:,} times with the same arguments and the same result."
    )
    return Finding("tool_loop", message, loop.span_id)


def _describe_task_failure(span: Span, record: StepRecord) -> str:
    if record.outcome == "error":
        return f"failed with {record.error_type}" if record.error_type else "failed"
    is_interrupted = record.outcome in ("cancelled", "lost") and names.TASK_CANCEL_REQUESTED not in span.attributes
    return "was interrupted" if is_interrupted else ""
