"""Results about steps across turns: tools, permissions, artifacts, state writes and live steps."""

from datetime import datetime

from adktrace.sidecar.storage.results.base import StepRef, result_model

SAMPLING_HEADER = "adktrace-sampled-sidecars"
"""A response header of a server, with the number of `Sampling.sidecars` unless that is zero."""


@result_model
class FailureVariant:
    """The failures of a group that have the same message."""

    message: str
    count: int
    last: StepRef


@result_model
class FailureGroup:
    """Failures with the same error type, raising location and codes."""

    error_type: str
    message: str
    """The message of the latest failure."""
    count: int
    first: StepRef
    last: StepRef
    location: str
    """The innermost application frame of the stack trace, as `file:line in function`. Empty if unknown."""
    codes: list[str]
    """The status and error codes in the messages, such as `503` or `ORA-00060`."""
    variants: list[FailureVariant]
    """The latest message, and then the most frequent ones."""
    more_variants: int
    """The number of other messages."""


@result_model
class ToolHealth:
    """One tool's call counts and failures."""

    service: str
    tool: str
    calls: int
    errors: int
    denied: int
    failing_since: datetime | None
    """The first failure after the last successful call. Null if no call has failed since then."""
    failures: list[FailureGroup]
    """The largest group first. The group of the latest failure is always included."""
    more_groups: int
    """The number of smaller groups that are omitted."""
    errors_over_time: list[int]
    """In equal intervals from the report's start to its end."""


@result_model
class ToolReport:
    """The call counts and failures of every tool in a period."""

    start: datetime
    end: datetime
    tools: list[ToolHealth]
    """Ordered by descending error count."""
    partial: bool
    """Always false."""


@result_model
class Decision(StepRef):
    """One permission decision."""

    service: str
    tool: str
    decision: str
    decided_by: str
    approver: str
    rule: str
    resource_kind: str
    resource: str
    mode: str
    reason: str
    wait_ms: float | None


@result_model
class PermissionLog:
    """One page of permission decisions."""

    decisions: list[Decision]
    """In reverse order of arrival."""
    next: int | None
    """Pass it as `cursor` for earlier decisions."""


@result_model
class ToolDenials:
    """The trend of one tool's denials."""

    tool: str
    earlier: int
    """Denials in the first half of the period."""
    later: int
    trend: str
    """`rising`, `falling` or `steady`."""
    over_time: list[int]


@result_model
class DenialReport:
    """The denial trends of every tool in a period."""

    start: datetime
    end: datetime
    tools: list[ToolDenials]
    """The largest increase first."""
    partial: bool
    """Always false."""


@result_model
class ArtifactKey:
    """Identifies an artifact."""

    name: str
    app: str
    user_id: str
    session_id: str
    """Empty for a user-scoped artifact."""


@result_model
class ArtifactSummary(ArtifactKey):
    """An artifact with its use counts."""

    highest_version: int | None
    saves: int
    loads: int
    last_used: datetime
    deleted: bool
    """Whether its last use deleted it."""


@result_model
class ArtifactList:
    """The most recently used artifacts."""

    artifacts: list[ArtifactSummary]
    partial: bool
    """More artifacts match than are listed. The counts of each one are complete."""


@result_model
class ArtifactVersion:
    """One version of an artifact, with the steps that used it."""

    version: int
    size: int | None
    written_by: StepRef | None
    """Null if the save is not in the store."""
    read_by: list[StepRef]
    deleted_by: StepRef | None


@result_model
class ArtifactHistory(ArtifactKey):
    """An artifact with its versions."""

    versions: list[ArtifactVersion]
    """Newest first. A number can appear again after a deletion."""
    partial: bool


@result_model
class StateWrite(StepRef):
    """A step that wrote a state key."""

    name: str
    """The name of the step."""


@result_model
class StateWrites:
    """The state writes of a session."""

    keys: dict[str, list[StateWrite]]
    """For each state key, the steps that wrote it, the latest first."""
    partial: bool
    """The result covers only the session's newest turns."""


@result_model
class OpenStep:
    """A step that has not ended."""

    step: str
    name: str
    status: str
    """`running`, `awaiting_permission`, `awaiting_session`, `stalled`, `loop_blocked` or `lost`."""
    age_seconds: float
    location: str
    """Where the code is suspended, as `file:line in function`. Empty if unknown."""
    service: str
    agent: str
    turn_id: str
    invocation_id: str
    session_id: str
    user_id: str
    trace_id: str
    span_id: str
    parent_span_id: str
    pod: str = ""
    """The pod or host of the process. Empty if unknown."""


@result_model
class SampledSidecar:
    """A sidecar that forwards only a sample of its turns to this server."""

    pod: str
    ratio: float
    """The value of its `--sample`."""
    reported_at: datetime
    """When it last reported that."""


@result_model
class Sampling:
    """If `sidecars` is not empty, the totals omit turns, and overstate the rates of failed and slow turns."""

    sidecars: list[SampledSidecar]


@result_model
class LiveList:
    """The steps that have not ended."""

    steps: list[OpenStep]
    """Oldest first."""


@result_model
class Delivery:
    """The storage and forwarding status of a trace."""

    stored: bool
    forwarded: dict[str, bool]
    """For each destination, whether its forwarding cursor has passed the trace."""
