"""Stores blocks, each with rollups: its totals by agent, model and label, which queries add instead of its rows."""

import sqlite3

import orjson

from adktrace.sidecar.storage.sqlite.block_columns import build_columns
from adktrace.sidecar.storage.sqlite.blocks import BLOCK_ID_RANGE, Block, BlockBounds, BlockRows
from adktrace.sidecar.storage.sqlite.grouping import Grouping
from adktrace.sidecar.storage.sqlite.label_rows import load_values_by_key
from adktrace.sidecar.storage.sqlite.sql import fetch_value, insert_rows, to_json_list

# Building the query models is slow, and a small store never needs them for ingestion.
lazy from adktrace.sidecar.storage.sqlite.group_statistics import build_statistics_rollup
lazy from adktrace.sidecar.storage.sqlite.totals import build_totals_rollup

# These bound the time and space that rollups take. A query reads the rows of a block that lacks its rollup.
_MAX_ROLLUP_LABELS = 6
_MAX_TOTALS_GROUPS = 256
_MAX_STATISTICS_GROUPS = 8


def save_missing_block(db: sqlite3.Connection) -> bool:
    """Store one missing block, and return whether more are missing.

    The newest block and the oldest are never stored, because ingestion and retention keep changing them.
    """
    first_id, last_id = db.execute(f"SELECT {BLOCK_ID_RANGE}").fetchone()
    db.execute("DELETE FROM turn_blocks WHERE ?1 IS NULL OR id <= ?1", (first_id,))
    if first_id is None:
        return False
    stored_ids = orjson.loads(fetch_value(db, "SELECT json_group_array(id) FROM turn_blocks"))
    missing_ids = set(range(first_id + 1, last_id)).difference(stored_ids)
    if missing_ids:
        block_id = min(missing_ids)
        columns = build_columns(db, block_id)
        block = Block(block_id, BlockBounds(), False, columns)
        block.bounds = _calculate_bounds(block)
        columns |= _build_rollups(db, block) if columns else {}
        db.execute("INSERT INTO turn_blocks VALUES (?, ?)", (block_id, to_json_list(block.bounds)))
        insert_rows(db, "INSERT INTO turn_columns", [(block_id, name, data) for name, data in columns.items()])
    return len(missing_ids) > 1


def _calculate_bounds(block: Block) -> BlockBounds:
    if not block.row_count:
        return BlockBounds(0, 0, 0, 0, 0)
    starts_ns = block.get_integers("start")
    columns = (starts_ns, block.get_durations(), block.get_integers("cost"), block.get_token_counts())
    return BlockBounds(min(starts_ns), *map(max, columns))


def _build_rollups(db: sqlite3.Connection, block: Block) -> dict[str, bytes]:
    values_by_key = load_values_by_key(db, set(block.get_integers("labels")))
    value_counts = sorted((len(values), f"label:{key}") for key, values in values_by_key.items())
    rows = BlockRows(block, None)
    rollups: dict[str, bytes] = {}
    for by in ("agent", "model"):
        rollups |= build_totals_rollup(Grouping(db, by, block), rows)
    for value_count, by in value_counts[:_MAX_ROLLUP_LABELS]:
        grouping = Grouping(db, by, block)
        if value_count <= _MAX_TOTALS_GROUPS:
            rollups |= build_totals_rollup(grouping, rows)
        if value_count <= _MAX_STATISTICS_GROUPS:
            rollups |= build_statistics_rollup(grouping, rows)
    return rollups
