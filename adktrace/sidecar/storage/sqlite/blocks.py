"""Blocks: the turn summaries of 4,096 consecutive row ids as packed columns, which queries scan instead of rows.

The table `turns` is authoritative. A trigger deletes a stored block when one of its turns changes, the writer stores
it again between commits, and a reader builds any block that is missing.
"""

import sqlite3
from array import array
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, field
from itertools import compress
from operator import add
from typing import Any, NamedTuple

import orjson

from adktrace.sidecar.storage.sqlite.block_columns import build_columns, unpack_integers, unpack_texts
from adktrace.sidecar.storage.sqlite.ids import PARTITION_BITS
from adktrace.sidecar.storage.sqlite.sql import JSON_LIST, to_json_list
from adktrace.sidecar.storage.turn_summary import MAX_INT64

BLOCK_ID_RANGE = f"(SELECT min(id) FROM turns) >> {PARTITION_BITS}, (SELECT max(id) FROM turns) >> {PARTITION_BITS}"


class BlockBounds(NamedTuple):
    """The extreme values of a block, by which a query skips it. The defaults mean that they are unknown."""

    min_start: int = 0
    max_start: int = MAX_INT64
    max_duration: int = MAX_INT64
    max_cost: int = MAX_INT64
    max_tokens: int = MAX_INT64


@dataclass(slots=True)
class Block:
    """The turns of the block `id`. `load_columns` fills `columns`."""

    id: int
    bounds: BlockBounds
    is_stored: bool
    columns: dict[str, bytes] = field(default_factory=dict)

    @property
    def first_row_id(self) -> int:
        """The row id to which the column `offset` is relative."""
        return self.id << PARTITION_BITS

    @property
    def row_count(self) -> int:
        """The number of turns."""
        return (len(self.columns["is_error"]) - 1) if self.columns else 0

    def get_integers(self, name: str) -> array[int]:
        """Return the integer column `name`."""
        return unpack_integers(self.columns[name])

    def get_texts(self, name: str) -> tuple[list[Any], array[int]]:
        """Return the distinct values of the text column `name`, and the index of each row's value."""
        return unpack_texts(self.columns[name])

    def get_scores(self) -> dict[str, list[float | None]]:
        """Return, for each score name, each row's value or None."""
        return {
            name: list(map(dict(zip(indexes, values, strict=True)).get, range(self.row_count)))
            for name, (indexes, values) in orjson.loads(self.columns["scores"]).items()
        }

    def get_token_counts(self) -> list[int]:
        """Return the sums of input and output tokens."""
        return list(map(add, self.get_integers("input_tokens"), self.get_integers("output_tokens"), strict=True))

    def get_durations(self) -> Sequence[int]:
        """Return the durations, including the time so far of each unfinished turn."""
        durations, unfinished = self.get_integers("duration"), self.get_integers("unfinished_duration")
        return durations if durations[0] >= 0 else list(map(max, durations, unfinished, strict=True))


@dataclass(slots=True)
class BlockRows:
    """The rows of `block` whose byte in `mask` is 1, or all rows if `mask` is None."""

    block: Block
    mask: bytes | None

    def select_values[T](self, column: Sequence[T]) -> Sequence[T]:
        """Return the selected items of `column`, which has one item for each turn of the block."""
        return column if self.mask is None else list(compress(column, self.mask))

    def get_integers(self, name: str) -> Sequence[int]:
        """Return the selected items of the integer column `name`."""
        return self.select_values(self.block.get_integers(name))


def separate_rollups(chunk: Sequence[BlockRows], name: str) -> tuple[list[bytes], list[BlockRows]]:
    """Return the rollups `name` of the completely selected blocks of `chunk`, and the rows that they do not cover."""
    rollups, remaining_rows = [], []
    for rows in chunk:
        if rows.mask is None and name in rows.block.columns:
            rollups.append(rows.block.columns[name])
        else:
            remaining_rows.append(rows)
    return rollups, remaining_rows


def list_blocks(db: sqlite3.Connection) -> list[Block]:
    """Return the blocks of all turns, without their columns."""
    query = f"SELECT {BLOCK_ID_RANGE}, json_group_array(json_array(id, json(bounds))) FROM turn_blocks"
    first_id, last_id, stored_json = db.execute(query).fetchone()
    stored_bounds = dict(orjson.loads(stored_json))
    return [
        Block(id, BlockBounds(*stored_bounds[id]), True) if id in stored_bounds else _describe_missing_block(db, id)
        for id in (range(first_id, last_id + 1) if first_id is not None else ())
    ]


def load_columns(db: sqlite3.Connection, blocks: Collection[Block], names: Set[str]) -> None:
    """Load at least the columns `names` of `blocks`, in one call for all that are stored."""
    names = names | {"is_error"}  # Its size gives the number of rows.
    stored_blocks = {block.id: block for block in blocks if block.is_stored}
    query = f"""
        SELECT json_group_array(json_array(block, name, length(data))), CAST(group_concat(data, '') AS BLOB)
        FROM turn_columns WHERE block IN {JSON_LIST} AND name IN {JSON_LIST}
    """
    if stored_blocks:
        values = (to_json_list(stored_blocks), orjson.dumps(list(names)).decode())
        (directory, data), offset = db.execute(query, values).fetchone(), 0
        for block_id, name, size in orjson.loads(directory):
            stored_blocks[block_id].columns[name] = data[offset : offset + size]
            offset += size
    for block in blocks:
        if not block.is_stored:
            block.columns = build_columns(db, block.id, names)


def _describe_missing_block(db: sqlite3.Connection, block_id: int) -> Block:
    query = "SELECT coalesce(min(start_ns), 0), coalesce(max(start_ns), 0) FROM turns WHERE id >= ? AND id < ?"
    row_ids = (block_id << PARTITION_BITS, block_id + 1 << PARTITION_BITS)
    return Block(block_id, BlockBounds(*db.execute(query, row_ids).fetchone()), False)
