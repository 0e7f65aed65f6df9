"""The table `turn_labels`, which holds each distinct combination of labels once."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import orjson

from adktrace.sidecar.storage.sqlite.sql import WhereClause, build_id_filter, fetch_value, insert_rows

NO_LABELS = 0
"""The id of the empty combination, which has no row."""

_MAX_RECENT_COMBINATIONS = 5000


def save_labels(db: sqlite3.Connection, turn_labels: Sequence[Mapping[str, str]], last_row_id: int) -> list[int]:
    """Return the id of each of `turn_labels`. `last_row_id` is the highest row id of their turns."""
    encoded = [orjson.dumps(labels, option=orjson.OPT_SORT_KEYS).decode() if labels else "" for labels in turn_labels]
    saved_rows = insert_rows(
        db,
        "INSERT INTO turn_labels (labels, last_turn)",
        [(text, last_row_id) for text in set(encoded) if text],
        "ON CONFLICT DO UPDATE SET last_turn = max(last_turn, excluded.last_turn) RETURNING labels, id",
    )
    ids = dict(saved_rows)
    return [ids.get(text, NO_LABELS) for text in encoded]


def delete_unused_labels(db: sqlite3.Connection, last_row_id: int) -> None:
    """Delete the combinations that no turn has, among those that no turn after `last_row_id` has had."""
    db.execute(
        "DELETE FROM turn_labels WHERE last_turn <= :row AND id NOT IN (SELECT labels_id FROM turns WHERE id <= :row)",
        {"row": last_row_id},
    )


def find_label_ids(db: sqlite3.Connection, labels: Sequence[tuple[str, str]]) -> set[int]:
    """Return the ids of the combinations that have all `labels`. An empty value means that the key is absent."""
    where = WhereClause()
    for key, value in labels:
        # The substring test rejects most rows without parsing them.
        if value:
            where.add_condition("instr(labels, ?)", orjson.dumps({key: value}).decode()[1:-1])
            where.add_condition("json_extract(labels, ?) = ?", f'$."{key}"', value)
        else:
            where.add_condition("json_extract(labels, ?) IS NULL", f'$."{key}"')
    ids = set(
        orjson.loads(fetch_value(db, f"SELECT json_group_array(id) FROM turn_labels WHERE {where}", *where.values))
    )
    return ids if any(value for _, value in labels) else ids | {NO_LABELS}


def find_ids_with_key(db: sqlite3.Connection, key: str) -> set[int]:
    """Return the ids of the combinations that have the label `key`."""
    query = "SELECT json_group_array(id) FROM turn_labels WHERE instr(labels, ?) AND json_extract(labels, ?) NOT NULL"
    return set(orjson.loads(fetch_value(db, query, key, f'$."{key}"')))


def load_label_values(db: sqlite3.Connection, key: str, ids: Iterable[int] | None = None) -> dict[int, str | None]:
    """Return the value of the label `key` in the combinations `ids`, or in all, by id."""
    where = build_id_filter(ids)
    query = f"SELECT json_group_array(json_array(id, json_extract(labels, ?))) FROM turn_labels WHERE {where}"
    return {NO_LABELS: None, **dict(orjson.loads(fetch_value(db, query, f'$."{key}"', *where.values)))}


def load_labels(db: sqlite3.Connection, ids: Iterable[int] | None = None) -> dict[int, dict[str, str]]:
    """Return the combinations `ids`, or all, by id."""
    where = build_id_filter(ids)
    query = f"SELECT json_group_array(json_array(id, json(labels))) FROM turn_labels WHERE {where}"
    return dict(orjson.loads(fetch_value(db, query, *where.values)))


def load_values_by_key(db: sqlite3.Connection, ids: Iterable[int]) -> dict[str, set[str]]:
    """Return the values that each key has in the combinations `ids`."""
    values_by_key: defaultdict[str, set[str]] = defaultdict(set)
    for labels in load_labels(db, ids).values():
        for key, value in labels.items():
            values_by_key[key].add(value)
    return values_by_key


def find_recent_label_ids(db: sqlite3.Connection) -> list[int]:
    """Return the ids of a bounded number of the most recently used combinations."""
    query = "SELECT json_group_array(id) FROM (SELECT id FROM turn_labels ORDER BY last_turn DESC LIMIT ?)"
    return list(orjson.loads(fetch_value(db, query, _MAX_RECENT_COMBINATIONS)))
