"""Steps, the units of work that monitors observe, with a detail type for each kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from adktrace.core.content import Content, FunctionCall
from adktrace.core.frozen_dataclasses import optimize_init
from adktrace.core.model import GenerationConfig, ModelResponse, ToolDeclaration, Usage

StepKind = Literal["invocation", "agent", "model", "tool", "callback", "permission", "artifact", "task"]
Outcome = Literal["ok", "error", "cancelled", "denied", "skipped", "suspended"]
Origin = Literal["turn", "agent_tool", "task"]
DecidedBy = Literal["rule", "grant", "sandbox", "user", "no_prompter", "timeout", "error", "malformed", "cancelled"]
ResourceKind = Literal["file", "web", "tool"]
ArtifactOperation = Literal["save", "load", "list", "delete"]
ArtifactScope = Literal["session", "user"]


@optimize_init
@dataclass(frozen=True, slots=True)
class InvocationDetail:
    """The detail of an invocation step. The step name is the name of its first agent.

    Attributes:
        origin: What started the invocation: "turn", "agent_tool" or "task".
        reply: The final message, once the step has ended.
        turn_number: The 1-based number of the turn in its session. 0 unless it is the root invocation of a turn.
        resumed: True if the step continues an invocation that was suspended or interrupted. It has the same turn id.
        earlier_duration: The seconds for which a resumed turn or task ran before it was suspended.
        session_wait: The seconds that a turn spent locking and loading its session. The duration includes them.
        prompt_hash: The label `prompt` of the turn's first LlmAgent, once the step has ended.
    """

    kind: ClassVar[StepKind] = "invocation"
    origin: Origin
    reply: Content | None = None
    turn_number: int = 0
    resumed: bool = False
    session_wait: float = 0.0
    prompt_hash: str = ""
    earlier_duration: float = 0.0


@optimize_init
@dataclass(frozen=True, slots=True)
class AgentDetail:
    """The detail of an agent step. The step name is the agent name.

    Attributes:
        workflow: True for a workflow agent.
        transferred_to: The name of the agent that control was transferred to.
    """

    kind: ClassVar[StepKind] = "agent"
    workflow: bool = False
    transferred_to: str | None = None


@optimize_init
@dataclass(frozen=True, slots=True)
class ModelDetail:
    """The detail of one model call attempt. The step name is the requested model.

    Each retry and each fallback call is a separate step.

    Attributes:
        provider: The provider name.
        config: The generation settings.
        instruction: The system instruction.
        contents: The messages sent to the model.
        tools: The tools declared to the model.
        streamed: True if the response is streamed.
        attempt: The attempt number, starting at 1.
        fallback: True if the fallback model is called.
        response: The response, once the step has ended.
        usage: The provider's token counts, also for a failed attempt. None for a skipped call.
        server_address: The host and port of the model's API, if the model has them.
        usage_incomplete: True if the call was interrupted, so that the provider may bill more than `usage`.
        cost_usd: The cost in US dollars, once the step has ended. None if it is unknown.
        prompt_hash: The label `prompt`: a hash of the agent's instruction template and tools. Empty for a summary.
    """

    kind: ClassVar[StepKind] = "model"
    provider: str
    config: GenerationConfig
    instruction: str = ""
    contents: Sequence[Content] = ()
    tools: Sequence[ToolDeclaration] = ()
    streamed: bool = False
    attempt: int = 1
    fallback: bool = False
    response: ModelResponse | None = None
    usage: Usage | None = None
    server_address: tuple[str, int] | None = None
    usage_incomplete: bool = False
    cost_usd: float | None = None
    prompt_hash: str = ""


@optimize_init
@dataclass(frozen=True, slots=True)
class ToolDetail:
    """The detail of a tool step. The step name is the tool name.

    Attributes:
        call: The model's tool call.
        known: False if the agent has no tool with that name.
        result: The tool result, once the step has ended.
        permission_wait: The seconds during which at least one of its permission prompts was pending.
        mcp_protocol_version: The protocol version of the MCP server that was called, once the step has ended.
        server_address: The host and port of that server, if it is reached over HTTP.
    """

    kind: ClassVar[StepKind] = "tool"
    call: FunctionCall
    known: bool = True
    result: Mapping[str, Any] | None = None
    permission_wait: float = 0.0
    mcp_protocol_version: str | None = None
    server_address: tuple[str, int] | None = None


@optimize_init
@dataclass(frozen=True, slots=True)
class CallbackDetail:
    """The detail of one callback call. The step name is the callback point, such as "before_model".

    Attributes:
        function: The name of the callback function.
        answered: True if the callback returned a value.
    """

    kind: ClassVar[StepKind] = "callback"
    function: str
    answered: bool = False


@dataclass(frozen=True, slots=True)
class PermissionDetail:
    """The detail of a permission step. The step name is the resource kind, and a denial has the outcome "denied".

    Attributes:
        resource_kind: "file", "web" or "tool".
        resource: The path, URL or tool name.
        mode: A file mode, an HTTP method or "call".
        reason: The tool's explanation for the user.
        tool: The name of the requesting tool.
        forced: True if the tool passed `force_prompt=True`.
        allowed: The decision, or None before it is made and if the request was cancelled.
        decided_by: The source of the decision.
        rule: The rule that made the decision or required the prompt.
        approver: The value of `Approval.by`.
        request_id: The id of the stored request, in the step that suspends and in the step that resumes.
        expires_at: The time at which that request is denied if it is unanswered, in seconds since the epoch.
        approval_wait: In the step that resumes, the seconds from the request to its answer or expiry.
    """

    kind: ClassVar[StepKind] = "permission"
    resource_kind: ResourceKind
    resource: str
    mode: str
    reason: str = ""
    tool: str = ""
    forced: bool = False
    allowed: bool | None = None
    decided_by: DecidedBy | None = None
    rule: str | None = None
    approver: str | None = None
    request_id: str | None = None
    expires_at: float | None = None
    approval_wait: float | None = None


@dataclass(frozen=True, slots=True)
class ArtifactDetail:
    """The detail of an artifact step. The step name is the artifact name, or "" for a list operation.

    Attributes:
        operation: "save", "load", "list" or "delete".
        scope: "session" or "user".
        owner_session_id: The session that owns the artifact: in a task, the parent session. Empty in the user scope.
        version: The version that was saved or loaded.
        size: The size in bytes.
        mime_type: The media type.
        missing: True if the artifact or version does not exist.
    """

    kind: ClassVar[StepKind] = "artifact"
    operation: ArtifactOperation
    scope: ArtifactScope = "session"
    owner_session_id: str = ""
    version: int | None = None
    size: int | None = None
    mime_type: str | None = None
    missing: bool = False


@dataclass(frozen=True, slots=True)
class TaskDetail:
    """The detail of a background task step. The step name is the task kind.

    Attributes:
        task_id: The id of the task.
        title: The title of the task.
        launched_by: The id of the step that spawned the task. It is not the parent, because a task is a root step.
        cancel_requested: True if the task has ended after a request to cancel it.
        resumed: True if the step continues a task that was suspended or interrupted.
        earlier_duration: The seconds for which a resumed task ran before it was suspended.
    """

    kind: ClassVar[StepKind] = "task"
    task_id: str
    title: str = ""
    launched_by: int | None = None
    cancel_requested: bool = False
    resumed: bool = False
    earlier_duration: float = 0.0


Detail = (
    InvocationDetail
    | AgentDetail
    | ModelDetail
    | ToolDetail
    | CallbackDetail
    | PermissionDetail
    | ArtifactDetail
    | TaskDetail
)


class PrivateValue(NamedTuple):
    """A frozen JSON `value` that error text may quote. `kind` and `name` make up the marker that replaces it."""

    kind: Literal["argument", "message", "result", "state"]
    name: str
    value: Any


class _PrivateValuesSlot:
    """Storage outside the dataclass fields, so that `repr` and `asdict` of an error do not include the state."""

    __slots__ = ("_private_values",)


@dataclass(frozen=True, slots=True)
class StepError(_PrivateValuesSlot):
    """An exception as text, because a traceback would give monitors access to the runtime's objects.

    Attributes:
        type: The name of the exception class.
        message: The exception message.
        stack: The formatted traceback.
    """

    type: str
    message: str
    stack: str = ""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def attach_private_values(error: StepError, values: Sequence[PrivateValue]) -> None:
    """Record that the text of `error` may quote `values`."""
    object.__setattr__(error, "_private_values", tuple(values))


def get_private_values(error: StepError) -> Sequence[PrivateValue]:
    """Return the values that `attach_private_values` recorded for `error`."""
    return getattr(error, "_private_values", ())


@optimize_init
@dataclass(frozen=True, slots=True)
class StateChange:
    """The change of one state key during a step.

    Attributes:
        key: The state key.
        before: The previous value, or None if the key was added.
        after: The new value, or None if the key was removed.
        added: True if the key did not exist before.
        removed: True if the key was removed.
    """

    key: str
    before: Any = None
    after: Any = None
    added: bool = False
    removed: bool = False


@optimize_init
@dataclass(frozen=True, slots=True)
class Step:
    """A unit of work, at its start or at its end.

    Attributes:
        id: An id that is unique in the process, and equal at the start and the end.
        parent_id: The id of the enclosing step, or None for a root step.
        kind: The step kind, which determines the type of `detail`.
        name: The name of the agent, model, tool or other subject.
        detail: The kind-specific fields.
        start_ns: The start time, in nanoseconds since the epoch.
        outcome: None at the start. At the end, "ok", "error", "cancelled", "denied", "skipped" or "suspended".
            A suspended step waits for an approval, and is reported again when its turn is resumed.
        duration: The duration in seconds, from a monotonic clock.
        error: The error, if the step failed.
        state_changes: The state changes of this step, excluding those of its children.
    """

    id: int
    parent_id: int | None
    kind: StepKind
    name: str
    detail: Detail
    start_ns: int
    outcome: Outcome | None = None
    duration: float = 0.0
    error: StepError | None = None
    state_changes: tuple[StateChange, ...] = ()
