"""The entries of a session's event log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from adktrace.core.content import Content
from adktrace.core.frozen_dataclasses import optimize_init
from adktrace.core.model import Usage


@optimize_init
@dataclass(frozen=True, slots=True)
class Event:
    """One entry of a session's event log, or one chunk of a streamed response.

    Attributes:
        id: The unique id of the event.
        author: An agent name, "user" or "system".
        turn_id: The id of the turn that produced it.
        invocation_id: The id of the invocation that produced it.
        timestamp: The creation time, in seconds since the epoch.
        content: The message, if any.
        partial: True for a chunk of streamed text. A chunk is not stored, and the complete message follows it.
        branch: The parallel branch, as a path of agent names.
        state_delta: The state values written since the previous event, by key.
        state_removed: The state keys removed since the previous event.
        usage: The token counts of the model call that produced it.
        transfer_to: The name of the agent that control is transferred to.
        escalate: True if the event ends the enclosing loop.
        summarizes_through: On a compaction event, the id of the last event that `content` summarizes.
        reported_tasks: The ids of the background tasks whose completion it reports to the agent.
        finish_reason: Why the model stopped. "length" marks a truncated response and "content_filter" a refusal.
        restarts: On a partial event, True if the streaming attempt failed and its text must be discarded.
        turn_number: The 1-based number of its turn in the session, or 0 if it is not recorded.
        resumed: True if `Runner.resume` appended it. Events of later turns may precede it.
        call_event_id: On tool results that a resumed turn appended, the id of the earlier event with their calls.
    """

    id: str
    author: str
    turn_id: str
    invocation_id: str
    timestamp: float
    content: Content | None = None
    partial: bool = False
    branch: str = ""
    state_delta: Mapping[str, Any] | None = None
    state_removed: tuple[str, ...] = ()
    usage: Usage | None = None
    transfer_to: str | None = None
    escalate: bool = False
    summarizes_through: str | None = None
    reported_tasks: tuple[str, ...] = ()
    finish_reason: str | None = None
    restarts: bool = False
    turn_number: int = 0
    resumed: bool = False
    call_event_id: str | None = None

    @property
    def text(self) -> str:
        """The text of `content`, or "" without content."""
        return "" if self.content is None else self.content.text
