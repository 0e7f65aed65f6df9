"""The ClickHouse lookups behind the id search."""

from collections.abc import Sequence
from string.templatelib import Template
from typing import Literal, override

from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import MAX_MATCHES
from adktrace.sidecar.storage.clickhouse import turn_lookup
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.sql import join_sql, match_ids
from adktrace.sidecar.storage.clickhouse.turn_lookup import fetch_oldest_turns
from adktrace.sidecar.storage.clickhouse.turn_queries import list_turns, match_recent_rows
from adktrace.sidecar.storage.clickhouse.turn_rows import fetch_turns, select_turns
from adktrace.sidecar.storage.pasted_ids import PartialId
from adktrace.sidecar.storage.queries import TurnQuery
from adktrace.sidecar.storage.results.turns import TurnList
from adktrace.sidecar.storage.search import IdIndex
from adktrace.sidecar.storage.turn_summary import Turn

# Span ids and parts of ids are not indexed, so a search scans only the newest rows.
_MIN_SCANNED_SPANS = 50_000_000
_MIN_SCANNED_TURNS = 5_000_000


class ClickHouseIdIndex(IdIndex):
    """An IdIndex over `db`."""

    def __init__(self, db: Database) -> None:
        self._db = db

    @override
    def find_turns(self, id: str) -> list[Turn]:
        return turn_lookup.find_turns(self._db, id)

    @override
    def find_turns_by_task(self, task_id: str) -> list[Turn]:
        return fetch_oldest_turns(self._db, t"{match_ids([task_id])} AND has(task_ids, {task_id})")

    @override
    def find_turns_by_span(self, span_id: bytes) -> list[Turn]:
        is_recent = match_recent_rows(self._db, t"spans", _MIN_SCANNED_SPANS)
        query = t"SELECT trace_id FROM spans WHERE {is_recent} AND span_id = {span_id:FixedString(8)} LIMIT 1"
        return [turn for id in self._db.fetch_column(query) for turn in turn_lookup.find_turns_by_trace(self._db, id)]

    @override
    def find_turns_by_partial_id(self, partial_id: PartialId) -> list[Turn]:
        is_recent = match_recent_rows(self._db, t"turns", _MIN_SCANNED_TURNS)
        turns = fetch_oldest_turns(self._db, t"{is_recent} AND {_match_partial_id(t'turn_id', partial_id)}")
        if turns or partial_id.suffix:
            return turns
        has_trace = t"arrayExists(id -> startsWith(lower(hex(id)), {partial_id.prefix}), trace_ids)"
        return fetch_oldest_turns(self._db, t"{is_recent} AND {has_trace}")

    @override
    def complete_id(self, field: Literal["session_id", "user_id"], partial_ids: Sequence[PartialId]) -> list[str]:
        column, is_recent = Template(field), match_recent_rows(self._db, t"turns", _MIN_SCANNED_TURNS)
        matches = join_sql(" OR ", (_match_partial_id(column, partial_id) for partial_id in partial_ids))
        turns = select_turns(self._db, t"{is_recent} AND ({matches})")
        return self._db.fetch_column(t"SELECT DISTINCT {column} {turns} LIMIT {MAX_MATCHES}")

    @override
    def find_sessions(self, session_id: str) -> list[Turn]:
        clauses = t"ORDER BY start_ns DESC LIMIT 1 BY service, user_id LIMIT {MAX_MATCHES}"
        return fetch_turns(self._db, t"{match_ids([session_id])} AND session_id = {session_id}", clauses)[::-1]

    @override
    def list_turns(self, params: TurnQuery) -> TurnList:
        return list_turns(self._db, params)

    @override
    def load_turn_spans(self, turn: Turn) -> list[ParsedSpan]:
        return turn_lookup.load_turn_spans(self._db, turn)


def _match_partial_id(column: Template, partial_id: PartialId) -> Template:
    return t"startsWith({column}, {partial_id.prefix}) AND endsWith({column}, {partial_id.suffix})"
