"""Converts the turn rows of one block to packed columns, whose rows are ordered by duration."""

import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set
from itertools import compress, count
from operator import itemgetter
from typing import Any

import orjson

from adktrace.sidecar.storage.sqlite.ids import PARTITION_BITS
from adktrace.sidecar.storage.sqlite.sql import build_id_filter, fetch_value
from adktrace.sidecar.storage.turn_summary import MAX_INT64, TurnScore

NO_DURATION = -1
"""The duration of a turn that has not ended, or whose duration is unknown."""

USAGE_COLUMNS = ("calls", "input_tokens", "output_tokens", "cost", "uncounted_calls", "unpriced_calls")
"""In the order of the fields of ModelUsage."""

_IS_UNFINISHED = "outcome IN ('running', 'lost', 'suspended')"
_INTEGER_EXPRESSIONS = {
    "duration": f"iif({_IS_UNFINISHED} OR duration_ns IS NULL, {NO_DURATION}, duration_ns)",
    "unfinished_duration": f"iif({_IS_UNFINISHED}, coalesce(duration_ns, 0), 0)",
    "offset": f"id % {1 << PARTITION_BITS}",
    "start": "start_ns",
    "shape": "shape",
    "labels": "labels_id",
    "is_error": "outcome = 'error'",
    "tool_calls": "tool_calls",
    "tool_errors": "tool_errors",
    "cache_read_tokens": "cache_read_tokens",
}
_TEXT_EXPRESSIONS = {
    "outcome": "outcome",
    "user": "iif(typeof(user_id) = 'blob', lower(hex(user_id)), user_id)",
    "tool_outcomes": "iif(tool_outcomes IS NULL AND NOT tool_calls, '[]', tool_outcomes)",
    "findings": """iif(findings IS NULL, '',
        (SELECT group_concat(json_extract(value, '$[0]'), ' ') FROM json_each(findings)))""",
}
_EXPRESSIONS = _INTEGER_EXPRESSIONS | _TEXT_EXPRESSIONS | {"usage": "json(usage)", "scores": "json(scores)"}
_NO_USAGE = [0] * len(USAGE_COLUMNS)


def build_columns(db: sqlite3.Connection, block_id: int, names: Set[str] | None = None) -> dict[str, bytes]:
    """Return at least the packed columns `names` of the block `block_id`, or all of them. An empty block has none."""
    names = {*_EXPRESSIONS, "split_model"} if names is None else names | {"duration"}
    has_models = "split_model" in names
    if has_models or not names.isdisjoint(USAGE_COLUMNS):
        names |= {"usage", "shape"}
    expressions = {
        name: f"json_group_array({expression})" for name, expression in _EXPRESSIONS.items() if name in names
    }
    query = f"SELECT {', '.join(expressions.values())} FROM turns WHERE id >= ? AND id < ?"
    row = db.execute(query, (block_id << PARTITION_BITS, block_id + 1 << PARTITION_BITS)).fetchone()
    values: dict[str, Sequence[Any]] = dict(zip(expressions, map(orjson.loads, row), strict=True))
    if not (durations := values["duration"]):
        return {}
    reorder = create_getter(sorted(range(len(durations)), key=durations.__getitem__))
    values = {name: reorder(column) for name, column in values.items()}
    columns = {"scores": _pack_scores(values.pop("scores"))} if "scores" in values else {}
    if usage := values.pop("usage", None):
        totals = [models[0] if len(models) == 1 else _sum_usage(models) for models in usage]
        values.update(zip(USAGE_COLUMNS, zip(*totals, strict=True), strict=True))
        columns |= _build_split_columns(db, values["shape"], usage) if has_models else {}
    return columns | {
        name: _pack_texts(column) if name in _TEXT_EXPRESSIONS else pack_integers(column)
        for name, column in values.items()
    }


def create_getter(indexes: Sequence[int]) -> itemgetter[Any]:
    """Return a function that selects the items at the non-empty `indexes` of a sequence, as a sequence."""
    return itemgetter(*indexes) if len(indexes) > 1 else itemgetter(slice(indexes[0], indexes[0] + 1))


def unpack_integers(data: bytes) -> array[int]:
    """Decode a column of integers, whose first byte is its array type code."""
    return array(chr(data[0]), data[1:])


def unpack_texts(data: bytes) -> tuple[list[Any], array[int]]:
    """Decode a JSON list followed by integers, such as the distinct texts of a column and each row's index."""
    values, _, indexes = data.partition(b"\n")
    return orjson.loads(values), unpack_integers(indexes)


def _build_split_columns(
    db: sqlite3.Connection, shape_ids: Sequence[int], usage: Sequence[list[list[int]]]
) -> dict[str, bytes]:
    """Return one `split_` row for each model of each turn that has several."""
    indexes = [index for index, turn_usage in enumerate(usage) if len(turn_usage) > 1]
    if not indexes:
        return {}
    where = build_id_filter({shape_ids[index] for index in indexes})
    query = f"SELECT json_group_array(json_array(id, json(models))) FROM shapes WHERE {where}"
    models_by_shape = dict(orjson.loads(fetch_value(db, query, *where.values)))
    split_rows = [
        (model, index, *model_usage)
        for index in indexes
        for model, model_usage in zip(models_by_shape[shape_ids[index]], usage[index], strict=True)
    ]
    models, *integers = zip(*split_rows, strict=True)
    columns = zip(("index", *USAGE_COLUMNS), integers, strict=True)
    return {"split_model": _pack_texts(models)} | {f"split_{name}": pack_integers(column) for name, column in columns}


def _pack_scores(scores: Sequence[dict[str, Any] | None]) -> bytes:
    """Encode, for each score name, the indexes of the rows that have it and their values."""
    columns: defaultdict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    for index in compress(count(), scores):
        for name, score in (scores[index] or {}).items():
            columns[name][0].append(index)
            columns[name][1].append(TurnScore(*score).value)
    return orjson.dumps(columns)


def _sum_usage(rows: Sequence[Sequence[int]]) -> list[int]:
    return [min(sum(column), MAX_INT64) for column in zip(_NO_USAGE, *rows, strict=True)]


def pack_integers(values: Sequence[int]) -> bytes:
    """Encode `values` in the narrowest array type that holds them."""
    for type_code in "BHIi":
        try:
            return type_code.encode() + array(type_code, values).tobytes()
        except OverflowError:
            continue
    return b"q" + array("q", values).tobytes()


def _pack_texts(values: Iterable[Hashable]) -> bytes:
    indexes: defaultdict[Hashable, int] = defaultdict(count().__next__)
    packed_indexes = pack_integers(list(map(indexes.__getitem__, values)))
    return b"%b\n%b" % (orjson.dumps(list(indexes)), packed_indexes)
