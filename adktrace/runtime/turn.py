"""The configuration, shared counters and result of one turn."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from adktrace.core.events import Event
from adktrace.core.frozen_dataclasses import optimize_init
from adktrace.core.immutable import EMPTY
from adktrace.core.model import Usage
from adktrace.core.permissions import PermissionRequest
from adktrace.runtime.concurrency import count_cancel_requests
from adktrace.runtime.errors import CostLimitError, ModelCallLimitError
from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR

logger = logging.getLogger("adktrace")

EventSink = Callable[[Event], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class RunConfig:
    """The configuration of one turn.

    Attributes:
        save_input_blobs_as_artifacts: Whether to save each blob of the user's message as an artifact, and send the
            model the artifact name instead of the data.
        max_model_calls: The limit for the entire turn, including agent tools, retries, summaries and background tasks.
        stream_timeout: The seconds for which a stream's full queue may block the turn without being read, or None for
            no limit. The turn is then cancelled, which releases its session.
        max_cost_usd: The cost of the same calls, in US dollars, at which no further call starts. Unpriced calls add
            nothing to it. None sets no limit.

    Raises:
        ValueError: `max_model_calls` or `max_cost_usd` is negative or not a number, or `stream_timeout` is not a
            positive number.
    """

    save_input_blobs_as_artifacts: bool = False
    max_model_calls: int = 500
    stream_timeout: float | None = 30.0
    max_cost_usd: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.max_model_calls, int | float) or self.max_model_calls < 0:
            raise ValueError(f"max_model_calls must be 0 or more, got {self.max_model_calls!r}.")
        timeout = self.stream_timeout
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"stream_timeout must be a number of seconds above 0, or None, got {timeout!r}.")
        if self.max_cost_usd is not None and not (
            isinstance(self.max_cost_usd, int | float) and self.max_cost_usd >= 0
        ):
            raise ValueError(f"max_cost_usd must be an int or float of 0 or more, or None, got {self.max_cost_usd!r}.")


DEFAULT_CONFIG = RunConfig()


@optimize_init
@dataclass(frozen=True, slots=True)
class TurnResult:
    """The result of a turn that has completed or is suspended. After a resume, it covers the entire turn.

    Attributes:
        text: The text of the reply.
        output: The validated reply of an agent with an `output_schema`, or None.
        events: The events that the agents appended to the session.
        usage: The total token usage of the turn's model calls, excluding those of background tasks.
        turn_id: The id of the turn.
        invocation_id: The id of the turn's root invocation.
        session_id: The id of the session, which is generated if the caller passed none.
        finish_reason: The model's finish reason: "length" for a truncated reply, "content_filter" for a refusal.
        cost_usd: The cost of the same calls as `usage`, in US dollars, or None if one of them is unpriced.
        status: "completed", or "suspended" if the turn waits for an approval. It then has no reply.
        pending_approvals: The requests for which a suspended turn waits.
    """

    text: str
    output: Any
    events: Sequence[Event] = field(repr=False)
    usage: Usage
    turn_id: str
    invocation_id: str
    session_id: str
    finish_reason: str | None = None
    cost_usd: float | None = None
    status: Literal["completed", "suspended"] = "completed"
    pending_approvals: Sequence[PermissionRequest] = ()


class Turn:
    """The mutable data that all invocations of one turn share."""

    __slots__ = (
        "__weakref__",
        "config",
        "cost",
        "ended",
        "has_unpriced_call",
        "id",
        "initial_cancel_count",
        "labels",
        "model_call_count",
        "prompt_hash",
    )

    def __init__(self, turn_id: str, config: RunConfig, labels: Mapping[str, str] = EMPTY) -> None:
        self.id = turn_id
        self.config = config
        self.labels = labels
        self.prompt_hash = ""
        self.model_call_count = 0
        self.cost = 0
        self.has_unpriced_call = False
        self.ended = False
        self.initial_cancel_count = 0

    async def raise_if_cancelled(self) -> None:
        """Raise CancelledError if user code has suppressed a cancellation of the current task during this turn."""
        if count_cancel_requests() > self.initial_cancel_count:
            # An anyio cancel scope cancels again at the next suspension, and handles only its own exception.
            await asyncio.sleep(0)
            raise asyncio.CancelledError

    def tag_error(self, error: BaseException) -> None:
        """Give `error` the attribute `turn_id`, even if its class is frozen."""
        vars(error)["turn_id"] = self.id

    def count_model_call(self) -> None:
        """Increment `model_call_count`, or raise ModelCallLimitError if it has reached `config.max_model_calls`."""
        if self.model_call_count >= self.config.max_model_calls:
            raise ModelCallLimitError(
                f"The turn reached its limit of {self.config.max_model_calls} model calls. "
                "If the agent is not in an infinite loop, increase RunConfig(max_model_calls=...)."
            )
        self.model_call_count += 1

    def add_cost(self, cost: int | None, model_name: str) -> None:
        """Add the picodollars `cost` of a call to `model_name`. None is an unpriced call."""
        if cost is not None:
            self.cost += cost
        elif not self.has_unpriced_call:
            self.has_unpriced_call = True
            if self.config.max_cost_usd is not None:
                logger.warning("A call to %r is unpriced, so it does not count toward max_cost_usd.", model_name)

    def check_cost_limit(self) -> None:
        """Raise CostLimitError if `cost` has reached `config.max_cost_usd`."""
        limit = self.config.max_cost_usd
        if limit is not None and (cost_usd := self.cost / PICODOLLARS_PER_DOLLAR) >= limit:
            raise CostLimitError(
                f"The turn has cost ${cost_usd:g}, which reaches its limit of ${limit:g}. "
                "To allow further model calls, increase RunConfig(max_cost_usd=...)."
            )


current_turn: ContextVar[Turn | None] = ContextVar("adktrace_turn", default=None)
