"""The SQLite lookups behind the id search."""

import sqlite3
from collections.abc import Sequence
from typing import Literal, override

from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import MAX_MATCHES
from adktrace.sidecar.storage.pasted_ids import PartialId
from adktrace.sidecar.storage.queries import TurnQuery
from adktrace.sidecar.storage.results.turns import TurnList
from adktrace.sidecar.storage.search import IdIndex
from adktrace.sidecar.storage.sqlite.ids import compute_checksum, pack_id, unpack_id
from adktrace.sidecar.storage.sqlite.sql import fetch_rows
from adktrace.sidecar.storage.sqlite.turn_lookup import ROWS_WITH_CHECKSUM, find_turns, load_turn_spans
from adktrace.sidecar.storage.sqlite.turn_queries import list_turns
from adktrace.sidecar.storage.sqlite.turn_rows import TurnRow, load_turns_by_row
from adktrace.sidecar.storage.turn_summary import Turn

# Span ids and parts of session and user ids are not indexed, so a search scans only the newest rows.
_MAX_SCANNED_ROWS = 250_000


class SqliteIdIndex(IdIndex):
    """An IdIndex over the snapshot `db`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    @override
    def find_turns(self, id: str) -> list[TurnRow]:
        return find_turns(self._db, id)

    @override
    def find_turns_by_task(self, task_id: str) -> list[TurnRow]:
        row_ids = self._fetch_row_ids(f"id IN ({ROWS_WITH_CHECKSUM})", compute_checksum(task_id))
        return load_turns_by_row(self._db, row_ids)

    @override
    def find_turns_by_span(self, span_id: bytes) -> list[TurnRow]:
        query = f"""
            SELECT DISTINCT turn FROM pieces WHERE turn NOT NULL AND trace_id = (
                SELECT trace_id FROM pieces WHERE id > (SELECT max(id) FROM pieces) - {_MAX_SCANNED_ROWS}
                AND instr(span_ids, ?) % 8 = 1 ORDER BY id DESC
            ) LIMIT {MAX_MATCHES}
        """
        return load_turns_by_row(self._db, [row_id for (row_id,) in fetch_rows(self._db, query, [span_id])])

    @override
    def find_turns_by_partial_id(self, partial_id: PartialId) -> list[TurnRow]:
        prefix, suffix = partial_id
        id_range = [bytes.fromhex(prefix.ljust(32, padding)) for padding in "0f"]
        row_ids = self._fetch_row_ids("turn_id BETWEEN ? AND ? AND hex(turn_id) LIKE ?", *id_range, f"%{suffix}")
        if not (row_ids or suffix):
            row_ids = self._fetch_row_ids("id IN (SELECT turn FROM pieces WHERE trace_id BETWEEN ? AND ?)", *id_range)
        return load_turns_by_row(self._db, row_ids)

    @override
    def complete_id(self, field: Literal["session_id", "user_id"], partial_ids: Sequence[PartialId]) -> list[str]:
        condition = " OR ".join(
            ["substr(text, 1, ?) = ? AND substr(text, length(text) + 1 - ?) = ?"] * len(partial_ids)
        )
        query = f"""
            SELECT DISTINCT {field} FROM (
                SELECT {field}, iif(typeof({field}) = 'blob', lower(hex({field})), {field}) AS text FROM turns
                WHERE id > (SELECT max(id) FROM turns) - {_MAX_SCANNED_ROWS}
            ) WHERE {condition} LIMIT {MAX_MATCHES}
        """
        values = [value for partial_id in partial_ids for part in partial_id for value in (len(part), part)]
        return [unpack_id(id) for (id,) in fetch_rows(self._db, query, values)]

    @override
    def find_sessions(self, session_id: str) -> list[TurnRow]:
        query = f"""
            SELECT turns.id, max(start_ns) AS latest FROM turns CROSS JOIN shapes ON shapes.id = shape
            WHERE turns.id IN ({ROWS_WITH_CHECKSUM}) AND session_id = ?
            GROUP BY service, user_id ORDER BY latest DESC LIMIT {MAX_MATCHES}
        """
        rows = fetch_rows(self._db, query, [compute_checksum(session_id), pack_id(session_id)])
        return load_turns_by_row(self._db, [row_id for row_id, _ in rows])

    @override
    def list_turns(self, params: TurnQuery) -> TurnList:
        return list_turns(self._db, params)

    @override
    def load_turn_spans(self, turn: Turn) -> list[ParsedSpan]:
        return load_turn_spans(self._db, turn)

    def _fetch_row_ids(self, condition: str, *values: bytes | int | str) -> list[int]:
        query = f"SELECT id FROM turns WHERE {condition} LIMIT {MAX_MATCHES}"
        return [row_id for (row_id,) in fetch_rows(self._db, query, values)]
