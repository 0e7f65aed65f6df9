"""Groups selected rows by a label, user, agent, model or service, without running Python code for each row."""

import sqlite3
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from operator import itemgetter
from typing import Any, override

import orjson

from adktrace.sidecar.storage.filter_syntax import BUILT_IN_GROUP_KEYS
from adktrace.sidecar.storage.sqlite.block_columns import USAGE_COLUMNS, create_getter
from adktrace.sidecar.storage.sqlite.blocks import Block, BlockRows
from adktrace.sidecar.storage.sqlite.label_rows import load_label_values
from adktrace.sidecar.storage.sqlite.sql import build_id_filter, fetch_value

_MIN_GROUPS_FOR_ARRAY = 256
_SEVERAL_MODELS = object()
_SHAPE_EXPRESSIONS = {"service": "json_array(service)", "agent": "json_array(agent)", "model": "json(models)"}


@dataclass(slots=True)
class _ModelRows(BlockRows):
    """One row for each model of each selected turn that called several. Its usage is that of the model alone."""

    @override
    def select_values[T](self, column: Sequence[T]) -> Sequence[T]:
        return self.select_split_values(list(map(column.__getitem__, self.block.get_integers("split_index"))))

    @override
    def get_integers(self, name: str) -> Sequence[int]:
        if name in USAGE_COLUMNS:
            return self.select_split_values(self.block.get_integers(f"split_{name}"))
        return self.select_values(self.block.get_integers(name))

    def select_split_values[T](self, column: Sequence[T]) -> Sequence[T]:
        mask = self.mask and bytes(map(self.mask.__getitem__, self.block.get_integers("split_index")))
        return BlockRows(self.block, mask).select_values(column)


def create_group_getters(keys: Iterable[Any]) -> dict[Any, itemgetter[Any]]:
    """Return, for each distinct key, a function that selects the items at its indexes in `keys` from a sequence."""
    # An array makes a group's index objects adjacent in memory, which avoids a cache miss for each selected item.
    indexes: defaultdict[Any, array[int]] = defaultdict(partial(array, "I"))
    deque(map(array.append, map(indexes.__getitem__, keys), count(), strict=False), maxlen=0)
    return {key: create_getter(group_indexes) for key, group_indexes in indexes.items()}


def _concatenate_integers(columns: Sequence[Sequence[int]]) -> array[int]:
    arrays = [column for column in columns if isinstance(column, array)]
    if len(arrays) == len(columns) and len({column.typecode for column in arrays}) == 1:
        return array(arrays[0].typecode, b"".join(arrays))
    return array("q", chain.from_iterable(columns))


class GroupedRows:
    """The rows of `parts`, grouped by `keys`, which has one item for each row."""

    def __init__(self, parts: Sequence[BlockRows], keys: Iterable[Any]) -> None:
        self.parts, self._getters = parts, create_group_getters(keys)
        self._getters.pop(_SEVERAL_MODELS, None)
        self.keys = self._getters.keys()

    def split_values[T](self, get_values: Callable[[BlockRows], Iterable[T]]) -> Iterator[tuple[Any, Sequence[T]]]:
        """Yield each key with its rows' values. `get_values` returns the values of one part."""
        values: list[T] = []
        for rows in self.parts:
            values += get_values(rows)
        return ((key, getter(values)) for key, getter in self._getters.items())

    def split_column(self, name: str) -> Iterator[tuple[Any, Sequence[int]]]:
        """Yield each key with its rows' values of the integer column `name`."""
        if len(self._getters) < _MIN_GROUPS_FOR_ARRAY:
            return self.split_values(lambda rows: rows.get_integers(name))
        # With many groups, selecting from one array causes far fewer cache misses than from a list of int objects.
        values = _concatenate_integers([rows.get_integers(name) for rows in self.parts])
        return ((key, getter(values)) for key, getter in self._getters.items())

    def sum_column(self, name: str) -> Iterable[tuple[Any, int]]:
        """Return each key with its sum of the integer column `name`, or nothing if all values are 0."""
        if not any(rows.block.columns[name][1:].strip(b"\0") for rows in self.parts):
            return ()
        return ((key, sum(values)) for key, values in self.split_column(name))


class Grouping:
    """Assigns rows to the values of `by`. A row without a value has the key None.

    With `block`, it can group only the rows of that block.

    Attributes:
        by: The argument, with the prefix `label:` if it is a label's key.
        column_names: The columns that `group_rows` reads.
    """

    def __init__(self, db: sqlite3.Connection, by: str, block: Block | None = None) -> None:
        self.by = by if by in BUILT_IN_GROUP_KEYS or by.startswith("label:") else f"label:{by}"
        self._keys_by_id: dict[int, object] = {}
        if by in _SHAPE_EXPRESSIONS:
            where = build_id_filter(None if block is None else set(block.get_integers("shape")))
            query = f"SELECT json_group_array(json_array(id, {_SHAPE_EXPRESSIONS[by]})) FROM shapes WHERE {where}"
            for id, names in orjson.loads(fetch_value(db, query, *where.values)):
                self._keys_by_id[id] = _SEVERAL_MODELS if len(names) > 1 else "".join(names) or None
            self.column_names = ["shape"]
        elif by == "user":
            self.column_names = ["user"]
        else:
            ids = None if block is None else set(block.get_integers("labels"))
            self._keys_by_id.update(load_label_values(db, by.removeprefix("label:"), ids))
            self.column_names = ["labels"]
        if by == "model":
            self.column_names += [f"split_{name}" for name in ("model", "index", *USAGE_COLUMNS)]

    def group_rows(self, chunk: Sequence[BlockRows]) -> GroupedRows:
        """Group the rows of `chunk`."""
        parts = self._list_parts(chunk)
        return GroupedRows(parts, chain.from_iterable(map(self._get_keys, parts)))

    def group_parts(self, chunk: Sequence[BlockRows]) -> Iterator[tuple[BlockRows, dict[Any, itemgetter[Any]]]]:
        """Yield parts of `chunk` that are ordered by duration, each with its result of `create_group_getters`."""
        return ((rows, create_group_getters(self._get_keys(rows))) for rows in self._list_parts(chunk))

    def _list_parts(self, chunk: Sequence[BlockRows]) -> list[BlockRows]:
        split_rows = [rows for rows in chunk if self.by == "model" and "split_model" in rows.block.columns]
        return [*chunk, *(_ModelRows(rows.block, rows.mask) for rows in split_rows)]

    def _get_keys(self, rows: BlockRows) -> Iterable[object]:
        if isinstance(rows, _ModelRows):
            models, indexes = rows.block.get_texts("split_model")
            return map(models.__getitem__, rows.select_split_values(indexes))
        if self.by == "user":
            user_ids, indexes = rows.block.get_texts("user")
            if "" in user_ids:
                user_ids[user_ids.index("")] = None
            return map(user_ids.__getitem__, rows.select_values(indexes))
        return map(self._keys_by_id.__getitem__, rows.get_integers(self.column_names[0]))
