"""Executes or resumes one turn: locks the session, runs the root invocation and builds the result."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter, time_ns
from typing import Any

from adktrace.core.content import Content, Part
from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY
from adktrace.core.model import sum_usages
from adktrace.core.steps import InvocationDetail, StateChange, Step
from adktrace.runtime.agent import (
    RESERVED_AUTHORS,
    AgentResult,
    AgentTree,
    BaseAgent,
    get_internals,
    list_reachable_agents,
    run_agent,
    run_invocation,
)
from adktrace.runtime.concurrency import count_cancel_requests
from adktrace.runtime.contexts import CallbackContext
from adktrace.runtime.errors import OutputValidationError
from adktrace.runtime.invocation import Invocation, check_reentry, session_lock_owners
from adktrace.runtime.permissions.stored_requests import list_turn_requests
from adktrace.runtime.playback import JournalIndex, create_mismatch_error
from adktrace.runtime.resumption import (
    create_missing_turn_error,
    read_journal_index,
    record_input,
    restore_invocation,
    run_part,
    start_playback,
)
from adktrace.runtime.run import Run
from adktrace.runtime.state import WorkingState
from adktrace.runtime.steps import StepScope, step_ids
from adktrace.runtime.suspension import Suspension
from adktrace.runtime.turn import TurnResult, current_turn
from adktrace.runtime.uploads import save_uploads
from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR
from adktrace.services.journal import StoredRequest
from adktrace.services.types import LockedSession, TaskRecord

_WAITING_TURN_DETAIL = InvocationDetail("turn")


class _SessionWait:
    """Measures the wait of `invocation` for its session, and announces it for live reports under `agent_name`."""

    __slots__ = ("_hook_args", "_recorder", "_started_at")

    def __init__(self, invocation: Invocation, agent_name: str) -> None:
        self._recorder = recorder = invocation.services.recorder
        self._started_at = perf_counter()
        self._hook_args = None
        # A resume may find that another process has finished the turn, and then has no step to end a report.
        if recorder.wait_start_hooks and not invocation.turn_number:
            step = Step(next(step_ids), None, "invocation", agent_name, _WAITING_TURN_DETAIL, time_ns())
            self._hook_args = invocation.get_readonly_context(agent_name, EMPTY), step
            recorder.call_hooks(recorder.wait_start_hooks, *self._hook_args)

    def end_wait(self) -> float:
        """Announce the end of the wait, and return its duration in seconds."""
        if self._hook_args is not None:
            self._recorder.call_hooks(self._recorder.wait_end_hooks, *self._hook_args)
        return perf_counter() - self._started_at


def run_turn(invocation: Invocation, tree: AgentTree, state_updates: Mapping[str, Any] | None) -> Awaitable[TurnResult]:
    """Lock the session of `invocation`, apply the frozen `state_updates`, and run an agent of `tree`."""
    return _run_locked(invocation, tree, partial(_start_turn, invocation, tree, state_updates))


async def resume_turn(
    invocation: Invocation, tree: AgentTree, temporary_values: Mapping[str, Any] | None
) -> TurnResult:
    """Continue the turn of `invocation` from its journal, unless it has completed or still waits."""
    index, requests = await _read_turn(invocation)
    if result := _find_stored_result(invocation, tree, index, requests):
        return result
    return await _run_locked(invocation, tree, partial(_continue_turn, invocation, tree, temporary_values))


async def _run_locked(
    invocation: Invocation, tree: AgentTree, run_in_session: Callable[[LockedSession, float], Awaitable[TurnResult]]
) -> TurnResult:
    sessions = invocation.services.sessions
    outer_turn, outer_lock_owners = current_turn.get(), session_lock_owners.get()
    check_reentry(sessions, invocation.session_key)
    invocation.turn.initial_cancel_count = count_cancel_requests()
    wait = _SessionWait(invocation, tree.root.name)
    current_turn.set(invocation.turn)
    session_lock_owners.set((*outer_lock_owners, invocation))
    try:
        async with sessions.open(invocation.session_key) as session:
            invocation.session = session
            return await run_in_session(session, wait.end_wait())
    except BaseException as error:
        invocation.turn.tag_error(error)
        if invocation.session is None:
            # A turn that fails or is cancelled before it has its session is also reported to monitors.
            root, session_wait = Run(invocation, tree.root.name, WorkingState.from_values(EMPTY)), wait.end_wait()
            if not invocation.turn_number:  # A resume that never held the session is no part of its turn.
                with root.record_step(tree.root.name, InvocationDetail, origin="turn", session_wait=session_wait):
                    raise
        raise
    finally:
        invocation.turn.ended = True
        invocation.histories.clear()
        if current_turn.get() is invocation.turn:
            current_turn.set(outer_turn)
            session_lock_owners.set(outer_lock_owners)


def _start_turn(
    invocation: Invocation,
    tree: AgentTree,
    state_updates: Mapping[str, Any] | None,
    session: LockedSession,
    session_wait: float,
) -> Awaitable[TurnResult]:
    invocation.earlier_events, invocation.turn_number = session.events, _count_turns(session.events) + 1
    invocation.journal.open_part(session, invocation.turn.id)
    agent, state = tree.select_starting_agent(session.events), WorkingState.from_values(session.state, state_updates)
    root = Run(invocation, agent.name, state)

    async def prepare_turn(step: StepScope) -> None:
        for key, value in (state_updates or EMPTY).items():
            step.record_state_change(StateChange(key, session.state.get(key), value, added=key not in session.state))
        if tasks := session.unreported_tasks:
            report = Content("user", [Part(_format_task_report(task)) for task in tasks])
            await invocation.append_event("system", report, state, reported_tasks=tuple([task.id for task in tasks]))
        if invocation.user_content is None:
            if state_updates:
                await invocation.append_event("system", None, state)
        elif invocation.turn.config.save_input_blobs_as_artifacts:
            invocation.user_content = await save_uploads(invocation.user_content, CallbackContext(root))
        record_input(root, state_updates)

    return _run_root(root, tree, agent, prepare_turn, session_wait)


async def _continue_turn(
    invocation: Invocation,
    tree: AgentTree,
    temporary_values: Mapping[str, Any] | None,
    session: LockedSession,
    session_wait: float,
) -> TurnResult:
    # Another process may have continued the turn while this one waited for the lock.
    index, requests = await _read_turn(invocation)
    if result := _find_stored_result(invocation, tree, index, requests):
        return result
    assert index.input is not None
    try:
        agent = tree.get_agent(index.input.agent_name)
    except LookupError:
        raise create_mismatch_error(f'the step "agent {index.input.agent_name}" has no agent.') from None
    root = Run(invocation, agent.name, start_playback(invocation, index, requests, temporary_values))
    return await _run_root(root, tree, agent, None, session_wait)


async def _read_turn(invocation: Invocation) -> tuple[JournalIndex, list[StoredRequest]]:
    """Restore `invocation` from its journal, and return the journal and the turn's own stored requests."""
    sessions, key, turn_id = invocation.services.sessions, invocation.session_key, invocation.turn.id
    index = await read_journal_index(sessions, key, turn_id)
    if index is None or index.input is None:
        raise await create_missing_turn_error(sessions, key, turn_id, has_journal=index is not None)
    restore_invocation(invocation, index, index.input)
    return index, (await list_turn_requests(sessions, key, turn_id)).get("", [])


def _find_stored_result(
    invocation: Invocation, tree: AgentTree, index: JournalIndex, requests: Sequence[StoredRequest]
) -> TurnResult | None:
    """Return the result of a turn that has completed, or that is suspended and has no answer. Otherwise None."""
    end = index.parts[-1].end
    if end is not None and end.status == "completed":
        result = AgentResult(end.reply, None, end.finish_reason)
        if end.has_output:
            result.output = _parse_stored_output(tree, index.events, invocation.turn.id)
        return _build_result(invocation, index.events, result)
    if end is not None and end.status == "suspended" and requests and not any(item.resolution for item in requests):
        return _build_result(invocation, index.events, AgentResult(), requests)
    return None


def _parse_stored_output(tree: AgentTree, events: Sequence[Event], turn_id: str) -> Any:
    """Return the last reply of the turn that is valid for its author's `output_schema`, as the schema's type."""
    parsers = {agent.name: get_internals(agent).parse_output for agent in list_reachable_agents(tree.root)}
    for event in reversed(events):
        if event.turn_id == turn_id and event.text and (parse_output := parsers.get(event.author)):
            with suppress(OutputValidationError):
                return parse_output(event.text)
    return None


async def _run_root(
    root: Run,
    tree: AgentTree,
    agent: BaseAgent,
    prepare: Callable[[StepScope], Awaitable[None]] | None,
    session_wait: float,
) -> TurnResult:
    invocation = root.invocation
    execute = partial(run_part, root, partial(run_agent, root, tree, agent))
    try:
        result = await run_invocation(root, "turn", execute, prepare, session_wait)
    except Suspension as suspension:
        return _build_result(invocation, invocation.events, AgentResult(), suspension.requests)
    finally:
        root.state.close()
    return _build_result(invocation, invocation.events, result)


def _build_result(
    invocation: Invocation, events: Sequence[Event], result: AgentResult, requests: Sequence[StoredRequest] = ()
) -> TurnResult:
    turn_id = invocation.turn.id
    return TurnResult(
        text=result.text,
        output=result.output,
        events=[
            event
            for event in events
            if event.turn_id == turn_id and event.author not in RESERVED_AUTHORS and not event.summarizes_through
        ],
        usage=sum_usages(invocation.usages),
        turn_id=turn_id,
        invocation_id=invocation.id,
        session_id=invocation.session_key.session_id,
        finish_reason=result.finish_reason,
        cost_usd=None if None in invocation.costs else sum(filter(None, invocation.costs)) / PICODOLLARS_PER_DOLLAR,
        status="suspended" if requests else "completed",
        pending_approvals=[item.request for item in requests] if requests else (),
    )


def _count_turns(events: Sequence[Event]) -> int:
    """Return the number of turns in `events`, reading backwards only as far as the last event with a turn number."""
    unnumbered_turn_ids: set[str] = set()
    for event in reversed(events):
        if event.resumed:
            continue
        if event.turn_number:
            return event.turn_number + len(unnumbered_turn_ids - {event.turn_id})
        unnumbered_turn_ids.add(event.turn_id)
    return len(unnumbered_turn_ids)


def _format_task_report(task: TaskRecord) -> str:
    """Describe the outcome of the background task `task` for the model."""
    text = f"[system] The background task {task.id} ({task.title or task.kind}) ended as {task.status}."
    if task.status == "completed":
        result = task.result if isinstance(task.result, str) else json.dumps(task.result, ensure_ascii=False)
        return f"{text} Its result: {result}\n"
    return f"{text} {task.error}\n" if task.error else f"{text}\n"
