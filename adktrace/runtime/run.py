"""The internal execution state behind the public contexts.

Runtime code works with a `Run`. User code receives a context from `contexts.py`, which wraps one.
"""

from asyncio import CancelledError
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import time
from typing import Any

from adktrace.core.content import FunctionCall
from adktrace.core.ids import generate_id
from adktrace.core.immutable import EMPTY
from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.permissions import Access, FileAccess, PermissionRequest
from adktrace.core.steps import ArtifactDetail, ArtifactOperation, Detail, PermissionDetail
from adktrace.runtime.errors import PermissionDeniedError
from adktrace.runtime.invocation import Invocation
from adktrace.runtime.journal import format_label, join_key
from adktrace.runtime.permission_wait import PermissionWaitTimer
from adktrace.runtime.permissions import Decision, Permissions
from adktrace.runtime.state import WorkingState, WriteLog
from adktrace.runtime.steps import NOOP_STEP, RecordedStep, StepScope
from adktrace.runtime.suspension import Suspension
from adktrace.services.artifacts.base import USER_PREFIX
from adktrace.services.journal import PermissionRecord, StoredRequest


@dataclass(slots=True)
class Actions:
    """Control flow requests, applied after all tool calls of a model response. Each one ends the agent's run.

    Attributes:
        transfer_to_agent: The name of the agent that continues the conversation.
        escalate: Whether to exit the innermost LoopAgent.
        skip_summarization: Whether this call's result is the reply, without a further model call.
    """

    transfer_to_agent: str | None = None
    escalate: bool = False
    skip_summarization: bool = False


class Run:
    """The execution state of one agent, tool call, callback or task handler.

    Attributes:
        invocation: The enclosing invocation.
        agent_name: The agent to which steps are attributed.
        state: The state that the code reads and writes.
        key: The step key in the journal.
        tool_call: The call being executed, or None outside a tool call.
        actions: The requested actions, or None until `get_or_create_actions` is called.
        permission_timer: The wait timer, or None until `get_or_create_permission_timer` is called.
        permission_results: Whether each permission request was allowed, in order.
        permission_cancellation: The exception that most recently cancelled a permission request, or None.
        has_tool_started: Whether the tool has been called.
        unawaited_method: The name of a context method that was called without `await`, or "".
        write_log: The state keys that the code has written, or None until `get_or_create_write_log` is called.
        is_in_doubt: Whether an interrupted execution of this call may have taken effect.
        is_idempotent: Whether the call may run again after it was interrupted.
        has_nested_invocation: Whether the call has started an agent.
        has_output: Whether the journal has the tool's own result, so that only callbacks remain.
        key_counts: The number of child steps with each label.
    """

    __slots__ = (
        "actions",
        "agent_name",
        "has_nested_invocation",
        "has_output",
        "has_tool_started",
        "invocation",
        "is_idempotent",
        "is_in_doubt",
        "key",
        "key_counts",
        "permission_cancellation",
        "permission_results",
        "permission_timer",
        "state",
        "tool_call",
        "unawaited_method",
        "write_log",
    )

    def __init__(
        self,
        invocation: Invocation,
        agent_name: str,
        state: WorkingState,
        key: str = "",
        tool_call: FunctionCall | None = None,
    ) -> None:
        self.invocation = invocation
        self.agent_name = agent_name
        self.state = state
        self.tool_call = tool_call
        self.actions: Actions | None = None
        self.permission_timer: PermissionWaitTimer | None = None
        self.permission_results: list[bool] = []
        self.permission_cancellation: CancelledError | None = None
        self.has_tool_started = False
        self.unawaited_method = ""
        self.key = key
        self.write_log: WriteLog | None = None
        self.is_in_doubt = self.is_idempotent = self.has_nested_invocation = self.has_output = False
        self.key_counts: dict[str, int] = {}

    @property
    def tool_name(self) -> str:
        """The name of the tool being executed, or "" outside a tool call."""
        return "" if self.tool_call is None else self.tool_call.name

    def create_key(self, label: str) -> str:
        """Return the step key of the next child step with `label`."""
        index = self.key_counts.get(label, 0)
        self.key_counts[label] = index + 1
        return join_key(self.key, label, index)

    def get_or_create_write_log(self) -> WriteLog:
        """Return `write_log`, creating it on first use."""
        if self.write_log is None:
            self.write_log = WriteLog(self.invocation.caller_write_log)
        return self.write_log

    def get_written_values(self) -> Mapping[str, Any]:
        """Return the current value of each state key that the code has written. ABSENT marks a removal."""
        if self.write_log is None:
            return EMPTY
        return {key: self.state.get_layer(key).get(key) for key in tuple(self.write_log.original_values)}

    async def commit_start_if_held(self) -> None:
        """Commit that this call may act from here on, if it would otherwise run again after a crash."""
        journal = self.invocation.journal
        if self.key in journal.held_calls and not (self.is_idempotent or journal.is_replaying):
            await journal.start_call(self.key)

    def get_or_create_actions(self) -> Actions:
        """Return `actions`, creating it on first use."""
        if self.actions is None:
            self.actions = Actions()
        return self.actions

    def get_or_create_permission_timer(self) -> PermissionWaitTimer:
        """Return `permission_timer`, creating it on first use."""
        if self.permission_timer is None:
            self.permission_timer = PermissionWaitTimer(self.invocation.permission_timer)
        return self.permission_timer

    def get_readonly_context(self) -> ReadonlyContext:
        """Return a ReadonlyContext with a snapshot of the current state."""
        return self.invocation.get_readonly_context(self.agent_name, self.state.get_snapshot())

    def check_awaited(self) -> None:
        """Raise TypeError if a context method was called without `await` since the last check."""
        if self.unawaited_method:
            method_name, self.unawaited_method = self.unawaited_method, ""
            raise create_unawaited_error(method_name)

    def record_step[**P](
        self, name: str, detail_type: Callable[P, Detail], /, *_: P.args, **fields: P.kwargs
    ) -> StepScope:
        """Return a context manager for a step. `detail_type(**fields)` is called only if there are monitors."""
        recorder = self.invocation.services.recorder
        if not recorder.is_active:
            return NOOP_STEP
        return RecordedStep(recorder, self.get_readonly_context, name, detail_type, fields)

    def record_artifact_step(self, operation: ArtifactOperation, name: str) -> StepScope:
        """Return a context manager for the step of `operation` on the artifact `name`."""
        if not isinstance(name, str):
            raise TypeError(f"An artifact name must be a str, got {type(name).__name__}.")
        if name.startswith(USER_PREFIX):
            return self.record_step(name, ArtifactDetail, operation=operation, scope="user")
        owner_session_id = self.invocation.owner_key.session_id
        return self.record_step(name, ArtifactDetail, operation=operation, owner_session_id=owner_session_id)

    async def require_permission(self, access: Access, reason: str) -> None:
        """Request `access`, and raise PermissionDeniedError if it is denied."""
        if not await self.request_permission(access, reason):
            raise self.create_permission_error()

    def create_permission_error(self) -> PermissionDeniedError:
        """Return the error that reports a denied permission to the model."""
        return PermissionDeniedError(f"Permission to run {self.tool_name} was denied.")

    async def request_permission(
        self, access: Access, reason: str, force_prompt: bool = False, *, key: str | None = None
    ) -> bool:
        """Decide `access` in the permission step `key`, and return whether it is allowed.

        Raises:
            Suspension: A person must decide, and the policy has `suspend_for`.
        """
        if not isinstance(access, Access):
            raise TypeError(f"access must be a FileAccess, WebAccess or ToolAccess, got {type(access).__name__}.")
        services, journal = self.invocation.services, self.invocation.journal
        permissions = services.permissions
        if permissions is None:
            return True
        is_file = isinstance(access, FileAccess)
        files_directory = services.directories.get_path(self.invocation.owner_key) if is_file else None
        resource_kind, resource, mode = permissions.describe(access, files_directory)
        request = self._create_request(access, reason, force_prompt)
        is_from_code, key = key is None, key or self.create_key(format_label("permission", request.action))
        if entry := await journal.take_entry("permission", key):
            record: PermissionRecord = entry.value
            if journal.is_replaying or (
                record.resource == resource
                and not (record.allowed and permissions.denies_access(access, files_directory))
            ):
                self.permission_results.append(record.allowed)
                return record.allowed
        await journal.wait_until_live(key)
        with self.record_step(
            resource_kind,
            PermissionDetail,
            resource_kind=resource_kind,
            resource=resource,
            mode=mode,
            reason=reason,
            tool=self.tool_name,
            forced=force_prompt,
        ) as step:
            decision = await self._decide_request(permissions, request, files_directory, key, step)
        record = PermissionRecord(resource, decision.allowed, decision.decided_by, decision.rule, decision.approver)
        journal.entries.append(("permission", key, record))
        self.permission_results.append(decision.allowed)
        if is_from_code and key in journal.requests:
            await self.commit_start_if_held()
        return decision.allowed

    def _create_request(self, access: Access, reason: str, force_prompt: bool) -> PermissionRequest:
        invocation = self.invocation
        return PermissionRequest(
            generate_id(),
            access,
            reason,
            *invocation.owner_key,
            turn_id=invocation.turn.id,
            agent_name=self.agent_name,
            tool_name=self.tool_name,
            forced=force_prompt,
            tool_args=None if self.tool_call is None else self.tool_call.args,
            labels=invocation.turn.labels,
            task_id=invocation.journal.task_id,
            created_at=time(),
        )

    async def _decide_request(
        self,
        permissions: Permissions,
        request: PermissionRequest,
        files_directory: Path | None,
        key: str,
        step: StepScope,
    ) -> Decision:
        """Return the decision on `request` and record it in `step`, or raise Suspension."""
        timer, prompt_count = self.get_or_create_permission_timer(), 0
        journal = self.invocation.journal
        sessions, stored = self.invocation.services.sessions, journal.requests.get(key)

        def start_timer() -> None:
            nonlocal prompt_count
            prompt_count += 1
            timer.adjust_pending_count(1)

        try:
            if journal.replay is None:
                decision = await permissions.decide(request, files_directory, sessions, start_timer, stored)
            else:
                decision = await journal.replay.decide_request(request, files_directory, key)
        except CancelledError as cancellation:
            self.permission_cancellation = cancellation
            step.update_detail(decided_by="cancelled")
            raise
        finally:
            timer.adjust_pending_count(-prompt_count)
        if decision.request is not None:
            step.update_detail(
                request_id=decision.request.id, expires_at=decision.request.expires_at, rule=decision.rule
            )
            if decision.is_pending:
                journal.entries.append(("request", key, None))
                raise Suspension([StoredRequest(decision.request, key, decision.rule)])
            if stored is not None and stored.resolution is not None:
                step.update_detail(approval_wait=max(0.0, stored.resolution.resolved_at - stored.request.created_at))
        if stored is not None and self.write_log is not None:
            self.write_log.ignored_keys = ()
        step.update_detail(
            allowed=decision.allowed, decided_by=decision.decided_by, rule=decision.rule, approver=decision.approver
        )
        step.set_outcome("ok" if decision.allowed else "denied", decision.error)
        return decision


def create_unawaited_error(method_name: str) -> TypeError:
    """Return the error for a call of the context method `method_name` without `await`."""
    return TypeError(
        f"ctx.{method_name}(...) was not awaited. Write `await ctx.{method_name}(...)` in an `async def` function."
    )
