"""SQL helpers that transfer many rows in one call.

sqlite3 releases the GIL once for every row, and during ingestion reacquiring it takes milliseconds.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import orjson

JSON_LIST = "(SELECT value FROM json_each(?))"
"""The right operand of IN. It takes one parameter, from `to_json_list`."""

_MAX_VARIABLES = 32_766
_CHUNK_LENGTHS = (512, 64, 8, 1)

_column_counts: dict[str, int] = {}


class WhereClause:
    """A conjunction of SQL conditions. User input must go only into `values`."""

    def __init__(self) -> None:
        self._conditions: list[str] = []
        self.values: list[Any] = []

    def add_condition(self, condition: str, *values: Any) -> None:
        """Add `condition` with its parameter `values`, unless one of them is None."""
        if None not in values:
            self._conditions.append(condition)
            self.values += values

    def __str__(self) -> str:
        return " AND ".join(self._conditions) or "1"


def build_id_filter(ids: Iterable[int] | None) -> WhereClause:
    """Select the rows whose `id` is in `ids`, or all rows if it is None."""
    where = WhereClause()
    where.add_condition(f"id IN {JSON_LIST}", None if ids is None else to_json_list(ids))
    return where


def insert_rows(db: sqlite3.Connection, statement: str, rows: Sequence[Sequence[Any]], suffix: str = "") -> list[Any]:
    """Execute `statement VALUES rows suffix` in chunks, and return the rows of its RETURNING clause."""
    returned_rows = []
    for placeholders, values in _split_into_chunks(rows):
        returned_rows += db.execute(f"{statement} VALUES {placeholders} {suffix}", values).fetchall()
    return returned_rows


def execute_in(db: sqlite3.Connection, statement: str, keys: Iterable[Any]) -> list[Any]:
    """Execute `statement IN (keys)` in chunks, and return the result rows."""
    return [
        row
        for placeholders, values in _split_into_chunks([(key,) for key in keys])
        for row in db.execute(f"{statement} IN ({placeholders})", values)
    ]


def fetch_value(db: sqlite3.Connection, query: str, *values: Any) -> Any:
    """Return the first column of the first row of `query`, or None if there is no row."""
    row = db.execute(query, values).fetchone()
    return row and row[0]


def fetch_rows(db: sqlite3.Connection, query: str, values: Sequence[Any] = ()) -> list[list[Any]]:
    """Return the rows of `query`, transferred as one JSON value. The result must not contain floats."""
    if query not in _column_counts:
        _column_counts[query] = len(db.execute(f"SELECT * FROM ({query}) LIMIT 0", values).description)
    columns = [f"c{index}" for index in range(_column_counts[query])]
    # JSON has no bytes type, so a prefix letter distinguishes blobs from text.
    tagged_columns = ", ".join(
        f"CASE typeof({name}) WHEN 'text' THEN 't' || {name} WHEN 'blob' THEN 'b' || hex({name}) ELSE {name} END"
        for name in columns
    )
    json_query = (
        f"WITH result ({', '.join(columns)}) AS ({query})"
        f" SELECT json_group_array(json_array({tagged_columns})) FROM result"
    )
    return [
        [cell if type(cell) is not str else cell[1:] if cell[0] == "t" else bytes.fromhex(cell[1:]) for cell in row]
        for row in orjson.loads(fetch_value(db, json_query, *values))
    ]


def get_last_id(db: sqlite3.Connection, table: str) -> int:
    """Return the highest id that the AUTOINCREMENT `table` has ever had."""
    return fetch_value(db, "SELECT seq FROM sqlite_sequence WHERE name = ?", table) or 0


def to_json_list(numbers: Iterable[int]) -> str:
    """Encode `numbers` as the parameter of JSON_LIST."""
    return orjson.dumps(list(numbers)).decode()


def _split_into_chunks(rows: Sequence[Sequence[Any]]) -> Iterator[tuple[str, list[Any]]]:
    # Chunks have a few fixed lengths, so that their statements stay in the prepared statement cache.
    start = 0
    for length in _CHUNK_LENGTHS:
        while len(rows) - start >= length and length * len(rows[0]) <= _MAX_VARIABLES:
            row_placeholders = f"({','.join('?' * len(rows[0]))})"
            yield ",".join([row_placeholders] * length), list(chain.from_iterable(rows[start : start + length]))
            start += length
