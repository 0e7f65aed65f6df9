"""Adds to a session's page what only the spans of its turns record: their numbers and their messages."""

from collections.abc import Iterator, Sequence
from itertools import batched, takewhile

from adktrace.semconv.attributes import TURN_NUMBER
from adktrace.semconv.values import parse_count
from adktrace.sidecar.debugger.conversation import MessagePart, parse_conversation
from adktrace.sidecar.debugger.turn_detail import convert_stored_span
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import TraceReader
from adktrace.sidecar.storage.queries import SessionQuery, TurnQuery
from adktrace.sidecar.storage.results.turns import Session, TranscriptMessage, TurnSummary

_SHOWN_LABELS = ("", "data")
_TURNS_PER_READ = 25


def add_transcript(reader: TraceReader, params: SessionQuery, session: Session) -> None:
    """Set the number and the messages of each turn of `session`, and count the turns that are not stored."""
    if not session.turns:
        return
    first_turn = session.turns[0].turn
    # The numbers of different users' sessions are unrelated.
    is_one_session = len({entry.turn.user_id for entry in session.turns}) == 1
    previous_number = 0
    if params.after:
        previous_number = _find_latest_number(reader, params, first_turn.started_at.isoformat()) or params.after
    turn_spans = _load_spans(reader, [entry.turn for entry in session.turns])
    for entry, spans in zip(session.turns, turn_spans, strict=True):
        entry.messages = _extract_messages(spans)
        if is_one_session:
            entry.number = _get_turn_number(spans) or previous_number + 1
            entry.missing_before = max(entry.number - previous_number - 1, 0)
            previous_number = entry.number
    if is_one_session:
        latest_number = _find_latest_number(reader, params, None) if session.next else previous_number
        session.missing_turns = max((latest_number or 0) - session.turn_count, 0)


def _load_spans(reader: TraceReader, turns: Sequence[TurnSummary]) -> Iterator[Sequence[ParsedSpan]]:
    """Yield the spans of each of `turns`. A read has a fixed cost, and captured content limits its size."""
    for turn_ids in batched((turn.turn_id for turn in turns), _TURNS_PER_READ, strict=False):
        spans_by_turn = reader.load_spans_by_turn(turn_ids)
        yield from (spans_by_turn.get(turn_id, ()) for turn_id in turn_ids)


def _find_latest_number(reader: TraceReader, params: SessionQuery, until: str | None) -> int | None:
    """Return the recorded number of the latest turn of the session that started before `until`."""
    query = TurnQuery(session=params.session, user=params.user, service=params.service, until=until, limit=1)
    return next(map(_get_turn_number, _load_spans(reader, reader.list_turns(query).turns)), None)


def _get_turn_number(spans: Sequence[ParsedSpan]) -> int | None:
    return next(filter(None, (parse_count(parsed.span.attributes.get(TURN_NUMBER)) for parsed in spans)), None)


def _extract_messages(spans: Sequence[ParsedSpan]) -> list[TranscriptMessage]:
    """Return the user's message and the reply: from the root span, or else from the first and last model calls."""
    steps = [(parsed, parsed.record) for parsed in spans if parsed.record]
    sources = [parsed for parsed, record in steps if parsed.is_first_party and record.origin == "turn"]
    sources = sources or [parsed for parsed, record in steps if record.step == "model"]
    first_parts, last_parts = (_find_conversation(candidates) for candidates in (sources, sources[::-1]))
    input_parts = first_parts[: len(first_parts) - len(_get_trailing_parts(first_parts, "assistant", "model"))]
    parts_by_role = {
        "user": _get_trailing_parts(input_parts, "user"),
        "assistant": _get_trailing_parts(last_parts, "assistant", "model"),
    }
    return [
        TranscriptMessage(role, text)
        for role, parts in parts_by_role.items()
        if (text := "\n".join(part.text for part in parts if part.label in _SHOWN_LABELS))
    ]


def _find_conversation(spans: Sequence[ParsedSpan]) -> list[MessagePart]:
    return next(filter(None, (parse_conversation(convert_stored_span(parsed)) for parsed in spans)), [])


def _get_trailing_parts(parts: list[MessagePart], *roles: str) -> list[MessagePart]:
    return list(takewhile(lambda part: part.role in roles, reversed(parts)))[::-1]
