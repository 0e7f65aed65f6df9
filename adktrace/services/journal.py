"""The records of the turn journal, and the optional protocols with which a session service stores them.

A journal is a list of `(kind, step key, value)` entries. A turn has one part for each `run` or `resume` that executed
it, and each part starts with a "part" entry. The field names of these dataclasses are part of the stored format. They
are not frozen, because a frozen dataclass is several times slower to construct, but they are never modified.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from adktrace.core.content import Content
from adktrace.core.events import Event
from adktrace.core.model import GenerationConfig, ModelResponse, ToolDeclaration, Usage
from adktrace.core.permissions import Approval, PermissionRequest
from adktrace.core.steps import DecidedBy
from adktrace.services.types import SessionKey

type EntryKind = Literal[
    "part",  # PartStart
    "input",  # TurnInput
    "event",  # The id of a stored event, or the Event of an agent tool
    "model",  # ModelRecord
    "error",  # The ErrorRecord with which a model call and its callbacks failed
    "callbacks",  # CallbackRecord
    "hold",  # The call has not acted and may run again. The value lists the state keys that it has already written.
    "start",  # The call may act from here on. The value is None.
    "output",  # ToolOutput, if it differs from the call's ToolRecord
    "tool",  # ToolRecord
    "permission",  # PermissionRecord
    "save",  # The artifact version
    "load",  # The artifact version, or None if it is missing
    "task",  # The task id
    "begin",  # In a turn with concurrent steps, an agent, its end, or a call begins. The value is None.
    "request",  # The permission request suspends the turn. The value is None.
    "list",  # The artifact names
    "search",  # The Memory results
    "toolset",  # The ToolDeclarations of a toolset, or an ErrorRecord
    "merge",  # StateWrites with the shared values that an event stored after a merge with another session's writes
    "conflict",  # StateWrites with the shared values that made the commit of an event fail
    "agent",  # The agent has completed. The value is None.
    "end",  # PartEnd
]
type JournalEntry = tuple[EntryKind, str, Any]
type PackedEntry = tuple[Any, ...]
"""An entry as it is written: a JournalEntry, or the packed form of one. `journal_packing.unpack_entries` reads both."""
type PartStatus = Literal["completed", "suspended", "failed", "cancelled"]
type MessageSegment = tuple[int, int] | Content | str
"""A range of the agent's history, a message that a callback supplied, or the digest of several older messages."""
type TemporaryState = Mapping[str, Mapping[str, Sequence[Any]]]
"""For each step key, the `temp:` keys that the step wrote, each with `[value]`, or `[]` if it was removed."""


@dataclass(slots=True)
class PartStart:
    """The number of events that the session had at the start of a part, and the backend's reference to its state."""

    event_count: int
    state_version: Any


@dataclass(slots=True)
class TurnInput:
    """What a turn or task started with.

    Attributes:
        agent_name: The first agent.
        invocation_id: The id of the root invocation.
        turn_number: The number of the turn in its session.
        message: The user's message, with uploads replaced by their references.
        event_count: The number of events that the turn appended before its first agent ran.
        config: The fields of the RunConfig, or None for the default.
        labels: The labels of the turn.
        temporary_keys: The names of the `temp:` keys in the `state` argument.
    """

    agent_name: str
    invocation_id: str
    turn_number: int
    message: Content | None
    event_count: int
    config: Mapping[str, Any] | None
    labels: Mapping[str, str]
    temporary_keys: Sequence[str] = ()


@dataclass(slots=True)
class ErrorRecord:
    """An exception: its class name, `str(error)`, and for a ModelError its keyword arguments."""

    type: str
    message: str
    model_error_fields: Mapping[str, Any] | None = None


@dataclass(slots=True)
class RequestRecord:
    """A model request whose messages are a reference to the events.

    Attributes:
        instruction: The system instruction.
        tools: The tool declarations.
        config: The generation settings.
        output_schema: The JSON schema of the reply.
        history: The agent name, branch and window with which the events were converted to messages.
        event_count: The number of the invocation's events that existed.
        segments: The messages in terms of that history, or None if they equal it.
    """

    instruction: str
    tools: Sequence[ToolDeclaration]
    config: GenerationConfig
    output_schema: Mapping[str, Any] | None
    history: tuple[str, str, int | None]
    event_count: int
    segments: Sequence[MessageSegment] | None = None


@dataclass(slots=True)
class ModelRecord:
    """One attempt of a model call. The attempts of a call share a step key. `cost` is in picodollars."""

    request: RequestRecord
    model_name: str
    response: ModelResponse | None
    usage: Usage | None
    cost: int | None
    error: ErrorRecord | None = None


@dataclass(slots=True)
class StateWrites:
    """The state `values` that a step set, the keys that it removed, and the names of the `temp:` keys that it wrote."""

    values: Mapping[str, Any]
    removed_keys: Sequence[str] = ()
    temporary_keys: Sequence[str] = ()


@dataclass(slots=True)
class CallbackRecord:
    """The reply of the callbacks of one point, if there is one, and their state writes."""

    reply: Content | None
    writes: StateWrites | None


@dataclass(slots=True)
class ToolRecord:
    """A completed call, including the effects of its callbacks. `actions` has the field values of `Actions`."""

    result: Mapping[str, Any]
    writes: StateWrites | None = None
    actions: tuple[str | None, bool, bool] | None = None
    has_tool_run: bool = True


@dataclass(slots=True)
class ToolOutput:
    """What the tool itself returned or raised, without the effects of callbacks.

    `key_counts` has the number of the call's child steps by label, from which the later callbacks continue.
    """

    result: Mapping[str, Any] | None
    error: ErrorRecord | None
    writes: StateWrites | None
    actions: tuple[str | None, bool, bool] | None
    key_counts: Mapping[str, int] | None = None


@dataclass(slots=True)
class PermissionRecord:
    """The decision on the resolved `resource`."""

    resource: str
    allowed: bool
    decided_by: DecidedBy
    rule: str | None = None
    approver: str | None = None


@dataclass(slots=True)
class PartEnd:
    """How a part ended. A part without this record is running, or its process died.

    `duration` is in seconds, and is set only if the part was suspended.
    """

    status: PartStatus
    reply: Content | None = None
    finish_reason: str | None = None
    has_output: bool = False
    error: ErrorRecord | None = None
    duration: float = 0.0


class StoredJournal(NamedTuple):
    """A turn's `entries`, all `events` of its session, and the complete state at the start of each part."""

    entries: Sequence[JournalEntry]
    events: Sequence[Event]
    part_states: Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Resolution:
    """The `approval` of a stored request, or None if the request expired, and its time in seconds since the epoch."""

    approval: Approval | None
    resolved_at: float


@dataclass(frozen=True, slots=True)
class StoredRequest:
    """The `request` for which the step `step_key` suspended its turn or task.

    Attributes:
        request: The request, with its resolved access.
        step_key: The key of the permission step.
        rule: The rule that required the approval.
        temporary_state: The `temp:` writes of the turn. They are here because the journal outlives the turn.
        resolution: None while the request is pending.
    """

    request: PermissionRequest
    step_key: str
    rule: str | None = None
    temporary_state: TemporaryState | None = None
    resolution: Resolution | None = None


class JournalingSession(Protocol):
    """The optional extension of LockedSession. Without it, a turn cannot be suspended, resumed or exported."""

    def start_journal(self, turn_id: str) -> list[PackedEntry]:
        """Start a part of the turn, and return the list to which the caller appends its entries.

        The entries are stored atomically with the next event, by `flush_journal`, or when the lock is released.
        """

    async def flush_journal(self, requests: Sequence[StoredRequest] | None = None) -> None:
        """Commit the entries, and atomically replace the turn's stored requests unless `requests` is None.

        A request that is already stored retains its resolution. Raise SessionLostError if the lock is not held.
        """


class JournalStore(Protocol):
    """The optional attribute `journals` of a SessionService."""

    async def read_journal(self, session: SessionKey, turn_id: str) -> StoredJournal | None:
        """Return the journal of a turn without waiting for the session's lock, or None if it has none."""

    async def find_session(self, app_name: str, turn_id: str) -> SessionKey | None:
        """Return the oldest session of `app_name` that has a journal of `turn_id`, or None. It may scan them all."""

    async def list_requests(self, scope: str | SessionKey) -> Sequence[StoredRequest]:
        """Return the stored requests of a session, or of the application named `scope`, oldest first."""

    async def resolve_request(self, session: SessionKey, request_id: str, resolution: Resolution) -> bool:
        """Store `resolution`. Return False if `request_id` is unknown in `session` or already has one."""

    async def list_prompts(self, app_name: str) -> Sequence[PermissionRequest]:
        """Return the application's unanswered requests in the PromptStore."""


def get_journal_store(sessions: object) -> JournalStore | None:
    """Return the journal store of the session service `sessions`, or None if it has none."""
    return getattr(sessions, "journals", None)


def require_journal_store(sessions: object) -> JournalStore:
    """Return the journal store of the session service `sessions`, or raise NotImplementedError."""
    if (store := get_journal_store(sessions)) is None:
        raise NotImplementedError(
            f"{type(sessions).__name__} stores no turn journals, so it cannot suspend or resume a turn. "
            "Use DatabaseSessionService or InMemorySessionService."
        )
    return store
