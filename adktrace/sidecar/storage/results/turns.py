"""Results about turns: lists, totals, details, sessions and search matches."""

from dataclasses import field
from datetime import datetime
from typing import Any

from adktrace.sidecar.storage.results.approvals import TurnApproval, TurnPartSummary
from adktrace.sidecar.storage.results.base import result_model


@result_model
class Usage:
    """Model calls with their tokens and cost. Calls that a callback short-circuited are excluded."""

    model_calls: int
    input_tokens: int | None
    """Null if any call did not report its tokens."""
    output_tokens: int | None
    cost_usd: float | None
    """Null if any call could not be priced."""
    unpriced_calls: int
    priced_cost_usd: float
    """The cost of the calls that could be priced."""
    reported_input_tokens: int
    """The tokens of the calls that reported them."""
    reported_output_tokens: int


@result_model
class FindingSummary:
    """A problem that the sidecar detected in a turn."""

    kind: str
    """`tool_loop`, `context_growth`, `cache_miss`, `truncated_output`, `retry_storm` or `task_failed`."""
    message: str
    """The evidence."""
    span_id: str
    """The step that shows it."""


@result_model
class ScoreSummary:
    """The newest value of one of a turn's scores."""

    name: str
    value: float
    comment: str | None
    """Null unless content was captured."""


@result_model
class TurnSummary(Usage):
    """One turn. The fields that it shares with Usage are described there."""

    turn_id: str
    started_at: datetime
    duration_ms: float | None
    """Without the time during which the turn was suspended."""
    outcome: str
    """`ok`, `error`, `cancelled`, `denied`, `skipped`, `suspended`, `running`, or `lost` if its process died."""
    service: str
    agent: str | None
    user_id: str | None
    session_id: str | None
    invocation_ids: list[str]
    trace_ids: list[str]
    tools: list[str]
    tool_calls: int
    tool_errors: int
    denials: int
    models: dict[str, Usage]
    labels: dict[str, str]
    findings: list[FindingSummary]
    scores: list[ScoreSummary]


@result_model
class TurnList:
    """One page of turns, newest first unless they are sorted."""

    turns: list[TurnSummary]
    next: str | None
    """Pass it as `cursor` for the next page. Null on the last page."""


@result_model
class SpanError:
    """The error of a failed span."""

    type: str
    message: str
    stack: str


@result_model
class SpanEvent:
    """An event of a span."""

    name: str
    time_ns: int
    attributes: dict[str, Any]


@result_model
class TurnSpan:
    """One span or live step of a turn."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    step: str | None
    """The kind of step. Null for a span that is not a step, such as an HTTP request."""
    outcome: str
    start_ns: int
    end_ns: int | None
    duration_ms: float | None
    attributes: dict[str, Any]
    events: list[SpanEvent]
    changed_keys: list[str]
    """The state keys that the step wrote."""
    counted: bool = False
    """Whether the turn's totals include it. False if another span reports the same work."""
    launched_by: str | None = None
    """On a background task, the span that launched it."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    error: SpanError | None = None
    status: str | None = None
    """On a step that has not ended, its live status."""
    location: str | None = None
    """On a step that has not ended, the source line at which it is suspended."""


@result_model
class TimeSplit:
    """A turn's duration in four parts. Overlapping time is attributed to the step that ends last."""

    model_ms: float
    tool_ms: float
    permission_ms: float
    other_ms: float


@result_model
class TurnDetail(TurnSummary):
    """One turn in full. The fields that it shares with TurnSummary are described there."""

    spans: list[TurnSpan]
    """Ordered by start time, including the spans of the tasks that the turn launched."""
    live_steps: list[TurnSpan]
    """Steps that have not ended."""
    time_split: TimeSplit | None
    first_failure: str | None
    """The span id of the first step that failed with no failed step under it."""
    related_turn_ids: list[str]
    """Other turns with one of its invocation or trace ids."""
    jaeger_url: str | None
    parts: list[TurnPartSummary] = field(default_factory=list)
    """Empty unless the turn was suspended or resumed."""
    approvals: list[TurnApproval] = field(default_factory=list)


@result_model
class Interval:
    """Turn counts and latency percentiles for one time interval."""

    start: datetime
    end: datetime
    turns: int
    errors: int
    p50_ms: float | None
    p95_ms: float | None


@result_model
class Overview:
    """Totals over the turns that match."""

    turns: int
    errors: int
    p50_ms: float | None
    p95_ms: float | None
    usage: Usage
    models: dict[str, Usage]
    intervals: list[Interval]
    partial: bool
    """Always false: the result covers all matching turns."""


@result_model
class TranscriptMessage:
    """The user's message or the reply of a turn."""

    role: str
    """`user` or `assistant`."""
    text: str


@result_model
class SessionTurn:
    """A turn with its 1-based number in the session."""

    number: int
    turn: TurnSummary
    so_far: Usage
    """The running total, this turn included."""
    missing_before: int = 0
    """The number of turns directly before this one that this sidecar does not store."""
    messages: list[TranscriptMessage] = field(default_factory=list)
    """Empty unless content was captured."""


@result_model
class Session:
    """A session's totals and one page of its turns."""

    session_id: str
    turn_count: int
    usage: Usage
    models: dict[str, Usage]
    turns: list[SessionTurn]
    """Oldest first."""
    next: int | None
    """Pass it as `after` for later turns."""
    partial: bool
    """Always false: the totals cover all stored turns."""
    missing_turns: int = 0
    """The number of turns before the latest stored one that this sidecar does not store. The totals exclude them."""


@result_model
class Names:
    """The services, agents, tools, models and labels of recent turns."""

    services: list[str]
    agents: list[str]
    tools: list[str]
    models: list[str]
    labels: dict[str, list[str]]
    """The values of each key."""


@result_model
class Matches:
    """The objects that an id identifies."""

    turns: list[TurnSummary]
    span_id: str | None
    """Set if the id is a span's or a task's."""
    sessions: list[TurnSummary]
    """The latest turn of each session with this id."""
    user_id: str | None
    """Set if the id is a user's."""
