"""The monitor extension point, and the read-only context that monitors receive."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, final

from adktrace.core.content import Content
from adktrace.core.immutable import EMPTY
from adktrace.core.snapshot import materialize_state
from adktrace.core.steps import Step

SESSION_WAIT_HOOK_NAMES = ("__adktrace_wait_start__", "__adktrace_wait_end__")
"""Optional internal hooks `(ctx, step)` around a turn's wait for its session, for live reports.

A turn's invocation step needs the session's state and active agent, so it starts after the wait and is backdated.
"""
TASK_TRACE_HOOK_NAMES = ("__adktrace_capture_trace__", "__adktrace_attach_trace__")
"""Optional internal hooks for a task that runs in a worker, which cannot inherit the context that spawned it.

The first is called as `(ctx, (launching step id, values))` and adds strings to the dict `values`. The worker calls the
second as `(ctx, values)` before the task's step starts.
"""
SCORE_HOOK_NAME = "__adktrace_score__"
"""An optional internal hook `(ctx, score)` for `Runner.record_score`."""

PENDING_REQUESTS_HOOK_NAME = "__adktrace_pending_requests__"
"""An optional internal hook `(ctx, snapshot)` that a runner with `suspend_for` calls periodically."""


@final
@dataclass(frozen=True, init=False)
class ReadonlyContext:
    """An immutable snapshot for monitors and instruction providers. It references no service, session or invocation.

    Attributes:
        invocation_id: The id of the current invocation.
        agent_name: The name of the running agent.
        turn_id: The id of the current turn, or "" outside a turn.
        user_id: The id of the user.
        session_id: The id of the session, or "" without a session.
        app_name: The runner's `app_name`.
        user_content: The message that started the invocation.
        state: The state at the time of the snapshot.
        labels: The labels of the turn.
    """

    __slots__ = (
        "_state",
        "agent_name",
        "app_name",
        "invocation_id",
        "labels",
        "session_id",
        "turn_id",
        "user_content",
        "user_id",
    )

    invocation_id: str
    agent_name: str
    turn_id: str
    user_id: str
    session_id: str
    app_name: str
    user_content: Content | None
    state: Mapping[str, Any]
    labels: Mapping[str, str]

    def __init__(
        self,
        invocation_id: str = "",
        agent_name: str = "",
        turn_id: str = "",
        user_id: str = "",
        session_id: str = "",
        app_name: str = "",
        user_content: Content | None = None,
        state: Mapping[str, Any] = EMPTY,
        labels: Mapping[str, str] = EMPTY,
    ) -> None:
        set_attribute = object.__setattr__
        set_attribute(self, "invocation_id", invocation_id)
        set_attribute(self, "agent_name", agent_name)
        set_attribute(self, "turn_id", turn_id)
        set_attribute(self, "user_id", user_id)
        set_attribute(self, "session_id", session_id)
        set_attribute(self, "app_name", app_name)
        set_attribute(self, "user_content", user_content)
        set_attribute(self, "_state", state)
        set_attribute(self, "labels", labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadonlyContext, tuple(getattr(self, field.name) for field in fields(self))

    # Also declared as a field above, so that `==`, `repr` and `dataclasses.replace` include it.
    @property  # type: ignore[no-redef]
    def state(self) -> Mapping[str, Any]:
        """The state as a frozen dict. Its layers are merged on first access, because most monitors never read it."""
        return materialize_state(self._state)  # type: ignore[attr-defined]

    @property
    def session_key(self) -> str:
        """A unique "user_id/session_id" string for the session, or "" without a session."""
        return format_session_key(self.user_id, self.session_id)


def format_session_key(user_id: str, session_id: str) -> str:
    """Join `user_id` and `session_id` with "/", or return "" if `session_id` is empty.

    Applications key their data by the result, so "/" inside an id is escaped to prevent collisions.
    """
    if not session_id:
        return ""
    return "/".join([text.replace("%", "%25").replace("/", "%2F") for text in (user_id, session_id)])


class Monitor:
    """The base class for observers of steps. Both methods run on the event loop, so they must not block.

    A step starts and ends in the same asyncio task and contextvars context, properly nested. Monitors are called in
    list order at the start of a step and in reverse order at its end. A background task runs in a copy of the context
    that spawned it.
    """

    def on_start(self, ctx: ReadonlyContext, step: Step) -> None:
        """Handle the start of a step. The default does nothing.

        Args:
            ctx: The context at the start of the step.
            step: The step, with `outcome` None.
        """

    def on_end(self, ctx: ReadonlyContext, step: Step) -> None:
        """Handle the end of a step. The default does nothing.

        Args:
            ctx: The context at the end of the step.
            step: The step, with its outcome, duration, error and state changes.
        """
