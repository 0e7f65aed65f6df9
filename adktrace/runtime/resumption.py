"""Starts and ends the journaled parts of a turn or task, and restores its root invocation from the journal."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from time import perf_counter
from typing import Any

from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY
from adktrace.core.snapshot import ABSENT
from adktrace.runtime.agent import AgentResult
from adktrace.runtime.invocation import Invocation
from adktrace.runtime.playback import JournalIndex, Playback
from adktrace.runtime.run import Run
from adktrace.runtime.state import WorkingState
from adktrace.runtime.suspension import Suspension, find_suspension
from adktrace.runtime.turn import DEFAULT_CONFIG, RunConfig
from adktrace.services.journal import PartEnd, StoredRequest, TurnInput, require_journal_store
from adktrace.services.types import SessionKey, SessionService


async def read_journal_index(sessions: SessionService, key: SessionKey, turn_id: str) -> JournalIndex | None:
    """Return the journal of the turn `turn_id` in the session `key`, or None if it has none."""
    stored = await require_journal_store(sessions).read_journal(key, turn_id)
    return stored and JournalIndex(stored, turn_id)


async def create_missing_turn_error(
    sessions: SessionService, key: SessionKey, turn_id: str, *, has_journal: bool = False
) -> KeyError:
    """Return the error for a turn whose input is not in a journal of the session `key`."""
    session = None if has_journal else await sessions.get(key)
    if session is not None and any(event.turn_id == turn_id for event in session.events):
        return KeyError(f"The turn {turn_id!r} has no journal, because an earlier adktrace release stored it.")
    return KeyError(f"User {key.user_id!r} has no turn {turn_id!r} in the session {key.session_id!r}.")


def record_input(root: Run, state_updates: Mapping[str, Any] | None) -> None:
    """Record what the invocation of `root` starts with. It is stored with the event of the user's message."""
    invocation = root.invocation
    turn, journal = invocation.turn, invocation.journal
    config = None if turn.config is DEFAULT_CONFIG else asdict(turn.config)
    writes = journal.describe_writes("", state_updates) if state_updates else None
    journal.entries.append(
        (
            "input",
            "",
            TurnInput,
            root.agent_name,
            invocation.id,
            invocation.turn_number,
            invocation.user_content,
            len(invocation.events),
            config,
            turn.labels,
            writes.temporary_keys if writes else (),
        )
    )


def restore_invocation(invocation: Invocation, index: JournalIndex, turn_input: TurnInput) -> None:
    """Give `invocation` and its turn the identity, limits and totals that `index` records."""
    turn = invocation.turn
    invocation.id, invocation.turn_number = turn_input.invocation_id, turn_input.turn_number
    invocation.user_content, turn.labels = turn_input.message, turn_input.labels
    turn.config = DEFAULT_CONFIG if turn_input.config is None else RunConfig(**turn_input.config)
    invocation.usages[:] = [attempt.usage for attempt in index.attempts if attempt.usage is not None]
    invocation.costs[:] = [attempt.cost for attempt in index.attempts]
    turn.model_call_count, turn.cost = len(index.attempts), sum(filter(None, invocation.costs))


def start_playback(
    invocation: Invocation,
    index: JournalIndex,
    requests: Sequence[StoredRequest],
    temporary_values: Mapping[str, Any] | None = None,
) -> WorkingState:
    """Prepare the locked and restored `invocation` to replay `index`, and return its state at the turn's start."""
    first_part, turn_input, journal = index.parts[0], index.input, invocation.journal
    assert turn_input is not None
    state = WorkingState.from_values(first_part.state)
    journal.attach_playback(Playback(index, partial(_load_part, invocation, index, state)), requests)
    first_count = first_part.start.event_count
    invocation.earlier_events = index.events[:first_count]
    invocation.events[:] = index.events[first_count : first_count + turn_input.event_count]
    for event in invocation.events:
        state.replay_commit(event)
    for key, value in {**journal.get_temporary_writes(""), **(temporary_values or EMPTY)}.items():
        if value is not ABSENT:
            state.replay_write(key, value)
    return state


def _load_part(invocation: Invocation, index: JournalIndex, state: WorkingState, part_index: int) -> None:
    """Replace the replayed state and events with those that the session had when the part `part_index` started."""
    session, previous = invocation.session, index.parts[part_index - 1]
    assert session is not None
    if part_index < len(index.parts):
        values, event_count = index.parts[part_index].state, index.parts[part_index].start.event_count
    else:
        values, event_count = session.state, len(index.events)
        invocation.journal.open_part(session, invocation.turn.id)
    committed_keys = None
    if previous.end is None or previous.end.status != "suspended":
        # The replay may have passed the point at which the part stopped, so some writes are not committed.
        replayed_ids = {event.id for event in invocation.events}
        events = index.events[previous.start.event_count : event_count]
        committed_keys = _list_written_keys([e for e in events if e.turn_id == invocation.turn.id], replayed_ids)
    state.rebase_values(values, committed_keys)
    invocation.events[:] = index.events[index.parts[0].start.event_count : event_count]
    invocation.histories.clear()


def _list_written_keys(events: Sequence[Event], excluded_ids: set[str]) -> set[str]:
    return {
        key
        for event in events
        if event.id not in excluded_ids
        for key in (*(event.state_delta or ()), *event.state_removed)
    }


async def run_part(root: Run, execute: Callable[[], Awaitable[AgentResult]]) -> AgentResult:
    """Await `execute`, which runs the root invocation of `root`, and record how it ends.

    Raises:
        Suspension: The part is suspended, and its requests are stored.
    """
    journal, started_at = root.invocation.journal, perf_counter()
    try:
        result = await execute()
        if journal.playback is not None:
            await journal.wait_until_live("")
            if root.state.uncommitted_keys:
                await root.invocation.append_event(root.agent_name, None, root.state)
    except BaseException as error:
        suspension = find_suspension(error)
        if suspension is None:
            await journal.record_failure(error)
            raise
        await journal.end_part(PartEnd("suspended", duration=perf_counter() - started_at), suspension.requests)
        raise Suspension(suspension.requests) from None
    has_output = result.output is not None
    journal.entries.append(
        ("end", "", PartEnd, "completed", result.content, result.finish_reason, has_output, None, 0.0)
    )
    if journal.requests:
        await journal.flush_entries([])
    return result
