"""Commits the results of one model response's tool calls, with their state changes, as one event."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from adktrace.core.content import Content, FunctionCall, FunctionResponse, Part
from adktrace.core.events import Event
from adktrace.runtime.agent import AgentRun
from adktrace.runtime.history import INTERRUPTED_RESULT, PENDING_RESULT
from adktrace.runtime.journal import join_key
from adktrace.runtime.run import Actions, Run
from adktrace.runtime.suspension import Suspension
from adktrace.runtime.tools.results import ToolResult
from adktrace.services.state_merge import StateConflictError

_NOT_STARTED_RESULT = {"error": "The call was cancelled before the tool started. It did not run."}
_PERMISSION_CANCELLED_RESULT = {
    "error": "The call was cancelled while it waited for permission. The action that required it did not run."
}


class ResultBatch:
    """The results of `calls`, which the model of `agent_run` requested in the step `model_key`.

    Only the commit detects a state conflict. A call whose writes can conflict therefore waits for the commit inside its
    step, so that a conflict fails that step and replaces its result.

    Attributes:
        final_result: After the commit, the result of the last call that set `skip_summarization`, or None.
        suspensions: The suspension of each call that waits for an approval, by call id.
    """

    __slots__ = (
        "_agent_run",
        "_call_event_id",
        "_calls",
        "_conflicts",
        "_event",
        "_interruptions",
        "_is_submitted",
        "_model_key",
        "_results",
        "_waiters",
        "final_result",
        "suspensions",
    )

    def __init__(
        self, agent_run: AgentRun, calls: Sequence[FunctionCall], model_key: str, call_event_id: str | None
    ) -> None:
        self.suspensions: dict[str, Suspension] = {}
        self._model_key = model_key
        self._call_event_id = call_event_id
        self.final_result: ToolResult | None = None
        self._agent_run = agent_run
        self._calls = calls
        self._results: dict[str, tuple[ToolResult, Run]] = {}
        self._interruptions: dict[str, ToolResult] = {}
        self._waiters: dict[str, asyncio.Event] = {}
        self._conflicts: dict[str, StateConflictError] = {}
        self._is_submitted = False
        self._event: Event | None = None

    def add_result(self, call_id: str, result: ToolResult, run: Run) -> None:
        """Record the `result` of the call `call_id`, which `run` executed."""
        self._results[call_id] = result, run
        if self._waiters and len(self._results) == len(self._calls):
            self._notify_waiters()

    def add_suspension(self, call_id: str, suspension: Suspension, run: Run) -> None:
        """Record that the call `call_id` waits for an approval. The event reports it as pending."""
        self.suspensions[call_id] = suspension
        self.add_result(call_id, PENDING_RESULT, run)

    def mark_interrupted(self, call_id: str, *, was_awaiting_permission: bool = False) -> None:
        """Record that the tool of `call_id` started. This determines what is stored if the call has no result."""
        self._interruptions[call_id] = _PERMISSION_CANCELLED_RESULT if was_awaiting_permission else INTERRUPTED_RESULT

    async def wait_for_commit(self, call_id: str, result: ToolResult, run: Run) -> StateConflictError | None:
        """Add `result`, and return None once it is committed, or the conflict that discarded the writes of `run`."""
        notification = self._waiters[call_id] = asyncio.Event()
        self._results[call_id] = result, run
        while self._event is None:
            if call_id in self._conflicts:
                return self._conflicts.pop(call_id)
            if self._is_submitted or len(self._results) < len(self._calls):
                notification.clear()
                await notification.wait()
                continue
            try:
                await self.commit_results()
            except StateConflictError as error:
                if error not in self._conflicts.values():
                    raise
        return None

    async def commit_results(self) -> Event:
        """Unless it is committed, append the event and merge the calls' actions into the agent's. Return the event."""
        if self._event is not None:
            return self._event
        agent_run, merged, final_result = self._agent_run, None, None
        # A suspended batch applies no actions and has no step key, because it is committed again when it completes.
        for call in () if self.suspensions else self._calls:
            result, run = self._results[call.id]
            if actions := run.actions:
                merged = merged or replace(agent_run.actions or Actions())
                merged.escalate |= actions.escalate
                merged.transfer_to_agent = merged.transfer_to_agent or actions.transfer_to_agent
                if actions.skip_summarization:
                    final_result = result
        self._event = event = await self._append_event(
            merged, None if self.suspensions else join_key(self._model_key, "results")
        )
        agent_run.actions, self.final_result = merged or agent_run.actions, final_result
        if self._waiters:
            self._notify_waiters()
        return event

    async def commit_partial_results(self) -> None:
        """After a failure, append the results that exist, and mark the other calls as interrupted."""
        for call_id in self.suspensions:
            del self._results[call_id]
            self.mark_interrupted(call_id, was_awaiting_permission=True)
        while not self._is_submitted:
            with suppress(StateConflictError):  # Each conflict discards its writes, so the loop terminates.
                await self._append_event(None, None)

    async def _append_event(self, actions: Actions | None, key: str | None) -> Event:
        parts = []
        for call in self._calls:
            entry = self._results.get(call.id)
            result = entry[0] if entry else self._interruptions.get(call.id, _NOT_STARTED_RESULT)
            parts.append(Part(None, None, None, FunctionResponse(call.name, result, call.id)))
        fields = {"transfer_to": actions.transfer_to_agent, "escalate": bool(actions.escalate)} if actions else {}
        if self._call_event_id is not None:
            fields["call_event_id"] = self._call_event_id
        self._is_submitted = True
        try:
            return await self._agent_run.append_event(
                Content("tool", tuple(parts)), key, select_discarded_keys=self._fail_conflicting_calls, **fields
            )
        except StateConflictError:
            self._is_submitted = False
            raise

    def _fail_conflicting_calls(self, error: StateConflictError) -> set[str]:
        """Fail each waiting call that wrote a key of `error` or of another failed call. Return the keys to discard."""
        keys = set(error.keys)
        while call_id := next((item for item in self._waiters if keys & self._results[item][1].state.written_keys), ""):
            run = self._results.pop(call_id)[1]
            keys |= run.state.written_keys
            run.state.written_keys.clear()
            self._conflicts[call_id] = error
            self.mark_interrupted(call_id)
            self._waiters.pop(call_id).set()
        retained_keys = {key for _, run in self._results.values() for key in run.state.written_keys}
        return (keys - retained_keys).union(error.keys)

    def _notify_waiters(self) -> None:
        for notification in self._waiters.values():
            notification.set()
