"""Resolves an id of unknown kind to turns, sessions, a user, a task or a span."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

from adktrace.semconv.attributes import TASK_ID
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.pasted_ids import PartialId, PastedId, list_id_candidates, list_partial_ids
from adktrace.sidecar.storage.queries import TurnQuery
from adktrace.sidecar.storage.results.turns import Matches, TurnList, TurnSummary
from adktrace.sidecar.storage.turn_reports import to_turn_summary
from adktrace.sidecar.storage.turn_summary import Turn


class IdIndex(Protocol):
    """The lookups that a backend provides to `search_id`."""

    def find_turns(self, id: str) -> Sequence[Turn]:
        """Return the turns with the turn, invocation or trace id `id`."""

    def find_turns_by_task(self, task_id: str) -> Sequence[Turn]:
        """Return the turns that may have launched `task_id`. False positives are allowed."""

    def find_turns_by_span(self, span_id: bytes) -> Sequence[Turn]:
        """Return the turns of the trace that contains `span_id`."""

    def find_turns_by_partial_id(self, partial_id: PartialId) -> Sequence[Turn]:
        """Return the turns whose turn id matches the hexadecimal `partial_id`, else whose trace id starts with it."""

    def complete_id(self, field: Literal["session_id", "user_id"], partial_ids: Sequence[PartialId]) -> Sequence[str]:
        """Return the distinct values of `field` that match one of `partial_ids`."""

    def find_sessions(self, session_id: str) -> Sequence[Turn]:
        """Return the latest turn of each service and user that has a session `session_id`."""

    def list_turns(self, params: TurnQuery) -> TurnList:
        """Return one page of the turns that match `params`, newest first."""

    def load_turn_spans(self, turn: Turn) -> Iterable[ParsedSpan]:
        """Return the spans of `turn`."""


def search_id(index: IdIndex, user_input: str) -> Matches:
    """Look up `user_input` verbatim, then as the id that it quotes or links to, then as a shortened id."""
    candidates = list_id_candidates(user_input)
    for candidate in candidates:
        matches = _find_complete_id(index, candidate)
        if matches.turns or matches.sessions or matches.user_id:
            return matches
    id = candidates[-1].id if candidates else ""
    if matches_by_digits := _find_hexadecimal_id(index, id.lower().removeprefix("0x").replace("-", "")):
        return matches_by_digits
    if not (partial_ids := list_partial_ids(id)):
        return Matches([], None, [], None)
    sessions = [turn for id in index.complete_id("session_id", partial_ids) for turn in index.find_sessions(id)]
    user_ids = index.complete_id("user_id", partial_ids)
    return Matches([], None, _to_summaries(sessions), user_ids[0] if len(user_ids) == 1 else None)


def _find_complete_id(index: IdIndex, candidate: PastedId) -> Matches:
    id = candidate.id
    turns = index.find_turns(id)
    sessions = [turn for turn in index.find_sessions(id) if candidate.user_id in (None, turn.user_id)]
    user_id = id if index.list_turns(TurnQuery(user=id, limit=1)).turns else None
    return Matches(_to_summaries(turns), candidate.span_id if turns else None, _to_summaries(sessions), user_id)


def _find_hexadecimal_id(index: IdIndex, digits: str) -> Matches | None:
    """Look up `digits` as a task, span, turn, invocation or trace id, and then as a part of a turn or trace id."""
    if not digits or not re.fullmatch(r"[0-9a-f]{0,32}(?:(?:…|\.\.\.)[0-9a-f]{0,32}|\.)?", digits):
        return None
    digits = digits if digits.endswith("...") else digits.removesuffix(".")
    if task_match := _find_task(index, digits):
        return task_match
    if re.fullmatch(r"\w{16}", digits) and (turns := index.find_turns_by_span(bytes.fromhex(digits))):
        return Matches(_to_summaries(turns), digits, [], None)
    turns = index.find_turns(digits) or [
        turn for partial_id in list_partial_ids(digits) for turn in index.find_turns_by_partial_id(partial_id)
    ]
    return Matches(_to_summaries(turns), None, [], None) if turns else None


def _to_summaries(turns: Iterable[Turn]) -> list[TurnSummary]:
    return [to_turn_summary(turn) for turn in turns]


def _find_task(index: IdIndex, task_id: str) -> Matches | None:
    for turn in index.find_turns_by_task(task_id):
        for parsed in index.load_turn_spans(turn):
            if parsed.record and parsed.record.step == "task" and parsed.span.attributes.get(TASK_ID) == task_id:
                return Matches([to_turn_summary(turn)], parsed.span.span_id.hex(), [], None)
    return None
