"""Accumulates a turn's summary. The result does not depend on the order in which spans are added."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import orjson

from adktrace.otlp.span import MAX_TIME_NS, Span
from adktrace.semconv.attributes import PERMISSION_REQUEST_ID, TASK_ID
from adktrace.semconv.live_report import LiveStep
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import NANOSECONDS_PER_SECOND, OTHER, PICODOLLARS_PER_DOLLAR, UNKNOWN, parse_text
from adktrace.sidecar.storage.span_labels import get_step_labels
from adktrace.sidecar.storage.turn_parts import (
    TurnPart,
    TurnParts,
    add_ended_part,
    add_reported_parts,
    list_own_parts,
    remove_ended_step,
)
from adktrace.sidecar.storage.turn_requests import TurnRequest, TurnRequests, add_request_step
from adktrace.sidecar.storage.unfinished_steps import UnfinishedStep, to_unfinished_steps

RUNNING = "running"
LOST = "lost"
SUSPENDED = "suspended"

MAX_INT64 = 2**63 - 1
MAX_TOOL_NAMES = 500
MAX_MODEL_NAMES = 500

THIRD_PARTY_IDLE_SECONDS = 10
"""The idle time after which third-party calls and turns are counted. Batch processors buffer spans for five seconds."""
LOST_AFTER_SECONDS = 600
"""The idle time after which a running turn is marked as lost."""

_IDENTITY_FIELDS = ("service", "agent", "session_id", "user_id")
_UNTIMED_RANK = (MAX_TIME_NS, 0)


class RunningTurn(NamedTuple):
    """An unfinished turn, as a live report describes it."""

    turn_id: str
    age_seconds: float
    trace_id: bytes
    service: str
    agent: str
    invocation_id: str
    session_id: str
    user_id: str
    steps: Sequence[LiveStep] = ()
    report_age_seconds: float = 0.0
    """The time since the report arrived. The other ages are as of the report."""


FindingKind = Literal["tool_loop", "context_growth", "cache_miss", "truncated_output", "retry_storm", "task_failed"]


class Finding(NamedTuple):
    """A problem that a turn's steps show. `message` states the evidence, and `span_id` is hexadecimal."""

    kind: FindingKind
    message: str
    span_id: str


class TurnScore(NamedTuple):
    """One value of a score. Of two with the same name, the greater tuple is the newer."""

    time_ns: int
    value: float
    comment: str


@dataclass(slots=True)
class ModelUsage:
    """Sums over model calls. `uncounted_calls` and `unpriced_calls` are missing from the token and cost sums."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: int = 0
    """In picodollars."""
    uncounted_calls: int = 0
    unpriced_calls: int = 0

    def __add__(self, other: ModelUsage) -> ModelUsage:
        return ModelUsage(*(left + right for left, right in zip(self.to_list(), other.to_list(), strict=True)))

    def to_list(self) -> list[int]:
        """Return the fields in declaration order, which is also their stored form."""
        cost = min(self.cost, MAX_INT64)
        return [self.calls, self.input_tokens, self.output_tokens, cost, self.uncounted_calls, self.unpriced_calls]

    @property
    def tokens(self) -> tuple[int, int] | tuple[None, None]:
        """The input and output token counts, or two Nones if any call did not report them."""
        return (None, None) if self.uncounted_calls else (self.input_tokens, self.output_tokens)

    @property
    def cost_usd(self) -> float | None:
        """The cost in dollars, or None if any call is unpriced."""
        return None if self.unpriced_calls else self.cost / PICODOLLARS_PER_DOLLAR


@dataclass(slots=True)
class PendingSummary:
    """What the spans so far imply about a turn that has no first-party root span."""

    identity_ranks: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each identity field that is set, the (start, negated duration) of the span that supplied it."""
    end_ns: int | None = None
    is_third_party: bool = False
    is_counted: bool = False
    """Whether the invocation metrics include the turn."""
    is_root_presumed: bool = False
    """Whether the turn consists of model calls whose parent span is missing, and may belong to a longer run."""
    task_trace_ids: set[str] = field(default_factory=set)
    """The hexadecimal trace ids of the background tasks whose root span has arrived."""
    last_task_end: tuple[int, str] = (0, "")
    """The end time and the outcome of the latest of those root spans."""

    def to_stored_fields(self) -> dict[str, Any]:
        """Return the stored JSON object. Its keys are a stored format, and unset fields are omitted."""
        stored_fields: dict[str, Any] = dict(self.identity_ranks)
        if self.end_ns is not None:
            stored_fields["end"] = self.end_ns
        if self.is_third_party:
            stored_fields["foreign"] = 1
        if self.is_counted:
            stored_fields["counted"] = 1
        if self.is_root_presumed:
            stored_fields["presumed"] = 1
        if self.task_trace_ids:
            stored_fields |= {"task_traces": sorted(self.task_trace_ids), "task_end": self.last_task_end}
        return stored_fields

    @classmethod
    def from_stored_fields(cls, stored_fields: dict[str, Any]) -> PendingSummary:
        """Create a summary from the result of `to_stored_fields`."""
        return cls(
            identity_ranks={name: tuple(stored_fields[name]) for name in _IDENTITY_FIELDS if name in stored_fields},
            end_ns=stored_fields.get("end"),
            is_third_party="foreign" in stored_fields,
            is_counted="counted" in stored_fields,
            is_root_presumed="presumed" in stored_fields,
            task_trace_ids=set(stored_fields.get("task_traces", ())),
            last_task_end=tuple(stored_fields.get("task_end", (0, ""))),
        )


@dataclass(slots=True)
class Turn:
    """The summary of one turn."""

    turn_id: str
    start_ns: int
    duration_ns: int | None = None
    """The sum over its parts, which excludes the time between them."""
    outcome: str = RUNNING
    service: str = ""
    agent: str = ""
    session_id: str = ""
    user_id: str = ""
    invocation_ids: set[str] = field(default_factory=set)
    trace_ids: set[bytes] = field(default_factory=set)
    tools: set[str] = field(default_factory=set)
    tool_calls: int = 0
    tool_errors: int = 0
    denials: int = 0
    usage: dict[str, ModelUsage] = field(default_factory=dict)
    """By model. Calls that a callback short-circuited are excluded."""
    pending: PendingSummary | None = field(default_factory=PendingSummary)
    """None once a first-party root span has arrived."""
    task_ids: set[str] = field(default_factory=set)
    """The tasks added since the turn was loaded. They are indexed, but not stored with the summary."""
    labels: dict[str, str] = field(default_factory=dict)
    tool_outcomes: set[tuple[str, str]] = field(default_factory=set)
    """The distinct pairs of a tool name and the outcome of a call."""
    cache_read_tokens: int = 0
    findings: list[Finding] = field(default_factory=list)
    scores: dict[str, TurnScore] = field(default_factory=dict)
    """The newest value of each name."""
    parts: TurnParts = ()
    """Empty if the only part is a successful first one, which the other fields describe."""
    requests: TurnRequests = ()

    @property
    def total_usage(self) -> ModelUsage:
        """The usage summed over all models."""
        return sum(self.usage.values(), ModelUsage())

    @property
    def is_finalized(self) -> bool:
        """Whether a first-party root span has arrived."""
        return self.pending is None

    @property
    def is_third_party(self) -> bool:
        """Whether the turn is inferred from another framework's spans."""
        return self.pending is not None and self.pending.is_third_party

    @property
    def lost_steps(self) -> list[UnfinishedStep]:
        """The steps that were open when a part of the turn, or one of its tasks, was lost."""
        return [step for part in self.parts if self.get_part_outcome(part) == LOST for step in part.steps]

    @property
    def pending_until_ns(self) -> int | None:
        """The latest expiry of a request for which no decision has arrived, or None if there is no such request."""
        return max(request.expires_ns for request in self.requests) or None if self.requests else None

    def list_parts(self) -> TurnParts:
        """Return `parts`, including the one that the other fields describe."""
        if self.pending is not None or any(part.has_ended for part in self.parts):
            return self.parts
        return (TurnPart("first", self.start_ns, self.duration_ns, self.outcome), *self.parts)

    def get_part_outcome(self, part: TurnPart) -> str:
        """Return the outcome of `part`. Parts never overlap, so an unended one is lost if another follows."""
        is_running = part.kind == "unended" and self.outcome != LOST and part is list_own_parts(self.parts)[-1]
        return part.outcome or (RUNNING if is_running else LOST)

    def encode_parts_and_requests(self) -> str | None:
        """Return the stored JSON form of `parts` and `requests`, or None if both are empty."""
        return orjson.dumps((self.parts, self.requests), default=list).decode() if self.parts or self.requests else None

    def decode_parts_and_requests(self, text: str) -> None:
        """Set `parts` and `requests` from the result of `encode_parts_and_requests`."""
        parts, requests = orjson.loads(text)
        self.parts = tuple(
            TurnPart._make((*values, tuple(map(UnfinishedStep._make, steps)))) for *values, steps in parts
        )
        self.requests = tuple(map(TurnRequest._make, requests))

    @property
    def needs_counting(self) -> bool:
        """Whether this is a finished third-party turn that the invocation metrics do not include yet."""
        if self.pending is None or self.pending.task_trace_ids:
            return False
        return self.outcome not in (RUNNING, LOST) and not self.pending.is_counted

    def add_step(self, span: Span, record: StepRecord, is_first_party: bool) -> None:
        """Add `span`, which must not be a duplicate, with its parsed `record`."""
        step = record.step if record.counted or record.outcome == SUSPENDED else None
        if step == "model":
            self._add_model_call(record)
        elif step == "tool":
            self._add_tool_call(record)
        elif step == "permission":
            self.denials += record.decision == "denied"
            if PERMISSION_REQUEST_ID in span.attributes:
                self.requests = add_request_step(self.requests, span, record)
        elif step == "task" and (task_id := parse_text(span.attributes.get(TASK_ID))):
            self.task_ids.add(task_id)
        if record.invocation_id:
            self.invocation_ids.add(record.invocation_id)
        if self.parts:
            self.parts = remove_ended_step(self.parts, span.span_id.hex())
        if is_first_party and record.origin == "turn":
            self._apply_root_span(span, record)
        elif self.pending is not None:
            self._update_identity_and_times(self.pending, span, record)
            if is_first_party:
                for key, value in get_step_labels(span).items():
                    self.labels[key] = min(value, self.labels.get(key, value))
                self._add_trace(self.pending, span, record)

    def add_call(self, record: StepRecord) -> None:
        """Add only the totals of the third-party call `record`. An agent step stands for model calls without spans."""
        if record.step == "model":
            self._add_model_call(record)
        elif record.step == "tool":
            self._add_tool_call(record)
        else:
            self.usage[UNKNOWN] = self.usage.get(UNKNOWN, ModelUsage()) + ModelUsage(
                uncounted_calls=1, unpriced_calls=1
            )

    def replace_summary(self, turn: Turn) -> None:
        """Copy the fields of the reconciled `turn`, except its findings, its scores and whether it is counted."""
        turn.findings, turn.scores = self.findings, self.scores
        if turn.pending and self.pending:
            turn.pending.is_counted |= self.pending.is_counted
        for summary_field in fields(Turn):
            setattr(self, summary_field.name, getattr(turn, summary_field.name))

    def apply_live_report(self, report: RunningTurn, now_ns: int, outcome: str = RUNNING) -> None:
        """Add the ids and steps of `report`, and set `outcome`, RUNNING or LOST, unless the reported part has ended."""
        reported_ns = now_ns - int(report.report_age_seconds * NANOSECONDS_PER_SECOND)
        steps = to_unfinished_steps(report.steps, reported_ns)
        parts = add_reported_parts(self.list_parts(), steps.values(), is_lost=outcome == LOST)
        for part in parts:
            for step in part.steps:
                self.trace_ids.add(bytes.fromhex(step.trace_id))
                if step.step == "tool":
                    self.add_tool_name(step.name or UNKNOWN)
        if self.pending is None:
            self._apply_parts(parts, outcome if list_own_parts(parts)[-1].span_id in steps else self.outcome)
            return
        self.parts = parts
        start_ns = reported_ns - int(report.age_seconds * NANOSECONDS_PER_SECOND)
        span = Span(report.trace_id, b"", b"", "", start_ns, reported_ns, {}, report.service)
        record = StepRecord(
            "agent",
            agent=report.agent,
            turn_id=report.turn_id,
            invocation_id=report.invocation_id,
            session_id=report.session_id,
            user_id=report.user_id,
        )
        self.outcome = outcome
        self.add_step(span, record, is_first_party=True)

    def collapse_excess_models(self) -> None:
        """Merge the usage of the models beyond MAX_MODEL_NAMES into OTHER."""
        if len(self.usage) > MAX_MODEL_NAMES:
            # Alphabetical order retains the same names for any order of spans.
            for model in sorted(self.usage.keys() - {OTHER})[MAX_MODEL_NAMES:]:
                self.usage[OTHER] = self.usage.pop(model) + self.usage.get(OTHER, ModelUsage())

    def _add_model_call(self, record: StepRecord) -> None:
        if record.outcome == "skipped":
            return
        model = record.model or record.response_model or UNKNOWN
        usage = self.usage.get(model) or self.usage.setdefault(model, ModelUsage())
        usage.calls += 1
        usage.input_tokens += record.input_tokens or 0
        usage.output_tokens += record.output_tokens or 0
        if record.cache_read_tokens:
            self.cache_read_tokens += min(record.cache_read_tokens, record.input_tokens or 0)
        if record.cost is None:
            usage.unpriced_calls += 1
        else:
            usage.cost += record.cost
        # A call without counts used no tokens only if it failed at no cost.
        if record.cost != 0 or record.outcome == "ok":
            usage.uncounted_calls += record.input_tokens is None or record.output_tokens is None

    def _add_tool_call(self, record: StepRecord) -> None:
        if record.outcome != SUSPENDED:
            self.tool_calls += 1
            self.tool_errors += record.outcome == "error"
        self.tool_outcomes.add((record.tool or UNKNOWN, record.outcome))
        self.add_tool_name(record.tool or UNKNOWN)

    def add_tool_name(self, name: str) -> None:
        """Add `name` to `tools`, which retains the first MAX_TOOL_NAMES in alphabetical order."""
        self.tools.add(name)
        if len(self.tools) > MAX_TOOL_NAMES:
            self.tools.remove(max(self.tools))
            self.tool_outcomes = {pair for pair in self.tool_outcomes if pair[0] in self.tools}

    def _apply_root_span(self, span: Span, record: StepRecord) -> None:
        if self.pending is not None and not self.parts and record.outcome == "ok" and not record.is_resumed:
            # This is the common case, and needs no parts.
            self.start_ns, self.duration_ns, self.outcome = min(span.start_ns, MAX_TIME_NS), span.duration_ns, "ok"
        else:
            parts, is_earliest = add_ended_part(self.list_parts(), span, record)
            self._apply_parts(parts, self.outcome)
            if not is_earliest:
                return
        self.pending = None
        self.service, self.agent, self.labels = span.service, record.agent, get_step_labels(span)
        self.session_id, self.user_id = record.session_id, record.user_id

    def _apply_parts(self, parts: TurnParts, reported_outcome: str) -> None:
        """Derive the times and the outcome from `parts`. An unended last part is lost if `reported_outcome` is LOST."""
        own_parts = list_own_parts(parts)
        durations_ns = [part.duration_ns for part in own_parts if part.duration_ns is not None]
        self.start_ns = own_parts[0].start_ns
        self.duration_ns = min(sum(durations_ns), MAX_TIME_NS) if durations_ns else None
        self.outcome = own_parts[-1].outcome or (LOST if reported_outcome == LOST else RUNNING)
        is_implied = len(own_parts) == 1 and own_parts[0].kind == "first" and not own_parts[0].span_id
        self.parts = parts[1:] if is_implied else parts

    def _add_trace(self, pending: PendingSummary, span: Span, record: StepRecord) -> None:
        """Add the trace of the first-party `span`, and update the outcome if a background task has ended."""
        if len(span.trace_id) == 16:
            self.trace_ids.add(span.trace_id)
        if record.step == "task" and not span.parent_id:
            pending.task_trace_ids.add(span.trace_id.hex())
            pending.last_task_end = max(pending.last_task_end, (min(span.end_ns, MAX_TIME_NS), record.outcome))
        if pending.task_trace_ids:
            self._apply_task_outcome(pending)

    def _apply_task_outcome(self, pending: PendingSummary) -> None:
        """Use the outcome of the last task if every trace is an ended or lost task's, as in a worker's sidecar."""
        lost_ends = {
            part.steps[0].trace_id: (part.start_ns + (part.duration_ns or 0), LOST)
            for part in self.parts
            if part.kind == "lost_task" and part.steps and part.steps[0].trace_id not in pending.task_trace_ids
        }
        if len(self.trace_ids) == len(pending.task_trace_ids) + len(lost_ends):
            _, self.outcome = max([pending.last_task_end, *lost_ends.values()])
        elif self.outcome != LOST:
            self.outcome = RUNNING

    def _update_identity_and_times(self, pending: PendingSummary, span: Span, record: StepRecord) -> None:
        is_timed, ranks = span.duration_ns is not None, pending.identity_ranks
        # Earlier spans, then longer ones, are closer to the root of the tree.
        rank = (span.start_ns, span.start_ns - span.end_ns) if is_timed else _UNTIMED_RANK
        values = (span.service, record.agent, record.session_id, record.user_id)
        for name, value in zip(_IDENTITY_FIELDS, values, strict=True):
            if value and (name not in ranks or (rank, value) < (ranks[name], getattr(self, name))):
                ranks[name] = rank
                setattr(self, name, value)
        if is_timed:
            self.start_ns = span.start_ns if pending.end_ns is None else min(self.start_ns, span.start_ns)
            pending.end_ns = max(pending.end_ns or 0, span.end_ns)
            self.duration_ns = min(pending.end_ns - self.start_ns, MAX_TIME_NS)
