"""Selects the turns that match a filter, by evaluating one mask for each condition over the columns of each block."""

import sqlite3
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import cache, partial
from heapq import nlargest
from itertools import chain, compress, count, repeat
from typing import Any, NamedTuple

import orjson

from adktrace.core.labels import REPLAY_LABEL
from adktrace.sidecar.storage.filter_syntax import ScoreFilter, parse_score_filter, split_label_filter
from adktrace.sidecar.storage.queries import TurnFilter
from adktrace.sidecar.storage.replays import includes_replays
from adktrace.sidecar.storage.sqlite.blocks import Block, BlockRows, list_blocks, load_columns
from adktrace.sidecar.storage.sqlite.ids import PARTITION_BITS, compute_checksum, pack_id
from adktrace.sidecar.storage.sqlite.label_rows import find_ids_with_key, find_label_ids, load_labels
from adktrace.sidecar.storage.sqlite.sql import WhereClause, fetch_value, to_json_list
from adktrace.sidecar.storage.sqlite.text_index import find_matching_rows
from adktrace.sidecar.storage.sqlite.turn_lookup import ROWS_WITH_CHECKSUM
from adktrace.sidecar.storage.sqlite.turn_rows import encode_name_line
from adktrace.sidecar.storage.text_search import SearchTerm, expand_name, normalize_text, parse_search_query
from adktrace.sidecar.storage.turn_summary import LOST, RUNNING, SUSPENDED

_BLOCKS_PER_CHUNK = 64

type _Mask = int
"""One byte for each row of a block, which is 1 if the row matches. As an integer, masks combine in one operation."""

type SortKey = tuple[int, int]
"""A turn's sort value and row id."""


class _SortOrder(NamedTuple):
    bound: str
    column_names: tuple[str, ...]
    get_values: Callable[[Block], Sequence[int]]


_SORT_ORDERS = {
    None: _SortOrder("max_start", ("start",), lambda block: block.get_integers("start")),
    "duration": _SortOrder("max_duration", ("duration", "unfinished_duration"), Block.get_durations),
    "cost": _SortOrder("max_cost", ("cost",), lambda block: block.get_integers("cost")),
    "tokens": _SortOrder("max_tokens", ("input_tokens", "output_tokens"), Block.get_token_counts),
}


class TurnSelection:
    """The turns that match `params`."""

    def __init__(self, db: sqlite3.Connection, params: TurnFilter) -> None:
        self._db, self._blocks = db, list_blocks(db)
        self._params = params
        self._column_names: set[str] = set()
        self._conditions: list[Callable[[Block], _Mask]] = []
        if params.since or params.until:
            self._filter_by_period(*params.get_bounds_ns())
        if params.outcome:
            self._add_condition(partial(_match_texts, "outcome", lambda value: value == params.outcome), "outcome")
        self._filter_by_ids(params)
        self._filter_by_names(params)
        if params.label:
            self._require_ids("labels", find_label_ids(db, list(map(split_label_filter, params.label))))
        if params.tool_outcome:
            self._filter_by_tool_outcome(params.tool, params.tool_outcome)
        if kind := params.finding:
            self._add_condition(partial(_match_texts, "findings", lambda kinds: kind in kinds.split()), "findings")
        for score_filter in params.score:
            self._add_condition(partial(_match_score, parse_score_filter(score_filter)), "scores")
        if params.min_duration_ms:
            self._filter_by_duration(round(params.min_duration_ms * 1e6))
        if params.q:
            self._filter_by_text(parse_search_query(params.q))

    def exclude_unfinished_turns(self) -> None:
        """Remove the running, suspended and lost turns from the selection."""
        self._add_condition(
            partial(_match_texts, "outcome", lambda value: value not in (RUNNING, LOST, SUSPENDED)), "outcome"
        )

    def exclude_replays(self, by: str = "") -> None:
        """Remove the replayed turns from the selection, unless the filter or the grouping `by` names their label."""
        if not includes_replays(self._params, by) and (ids := find_ids_with_key(self._db, REPLAY_LABEL)):
            self._add_condition(
                lambda block: _create_full_mask(block) ^ _match_integers(block.get_integers("labels"), ids), "labels"
            )

    def scan_chunks(self, column_names: Iterable[str]) -> Iterator[list[BlockRows]]:
        """Yield the matching rows with the columns `column_names`, a bounded number of blocks at a time."""
        names = set(column_names)
        for start in range(0, len(self._blocks), _BLOCKS_PER_CHUNK):
            if chunk := self._select_rows(self._blocks[start : start + _BLOCKS_PER_CHUNK], names):
                yield chunk

    def find_largest(self, limit: int, sort: str | None = None, cursor: SortKey | None = None) -> list[SortKey]:
        """Return the `limit` largest keys below `cursor`, in descending order. The default `sort` is the start time."""
        order = _SORT_ORDERS[sort]

        def get_upper_bound(block: Block) -> SortKey:
            return getattr(block.bounds, order.bound), block.id + 1 << PARTITION_BITS

        blocks = [block for block in self._blocks if sort or not cursor or block.bounds.min_start <= cursor[0]]
        blocks.sort(key=get_upper_bound, reverse=True)
        keys: list[SortKey] = []
        chunk_size = 1
        while blocks:
            chunk = self._select_rows(blocks[:chunk_size], {"offset", *order.column_names})
            candidates: Iterable[SortKey] = chain.from_iterable(
                zip(
                    rows.select_values(order.get_values(rows.block)),
                    map(rows.block.first_row_id.__add__, rows.get_integers("offset")),
                    strict=True,
                )
                for rows in chunk
            )
            keys = nlargest(limit, chain(keys, filter(cursor.__gt__, candidates) if cursor else candidates))
            blocks = [block for block in blocks[chunk_size:] if len(keys) < limit or get_upper_bound(block) > keys[-1]]
            chunk_size = min(4 * chunk_size, _BLOCKS_PER_CHUNK)
        return keys

    def _select_rows(self, blocks: Sequence[Block], column_names: Set[str]) -> list[BlockRows]:
        # Loading into copies releases the columns together with the result.
        blocks = [Block(block.id, block.bounds, block.is_stored) for block in blocks]
        load_columns(self._db, blocks, self._column_names | column_names)
        selected = []
        for block in blocks:
            mask = full_mask = _create_full_mask(block)
            for condition in self._conditions:
                mask = mask and mask & condition(block)
            if mask:
                selected.append(BlockRows(block, None if mask == full_mask else mask.to_bytes(block.row_count)))
        return selected

    def _add_condition(self, condition: Callable[[Block], _Mask], *column_names: str) -> None:
        self._conditions.append(condition)
        self._column_names.update(column_names)

    def _require_ids(self, column_name: str, ids: Set[int]) -> None:
        self._blocks = self._blocks if ids else []
        self._add_condition(lambda block: _match_integers(block.get_integers(column_name), ids), column_name)

    def _fetch_list(self, query: str, *values: Any) -> list[Any]:
        return list(orjson.loads(fetch_value(self._db, query, *values)))

    def _filter_by_period(self, first_ns: int, last_ns: int) -> None:
        def match_period(block: Block) -> _Mask:
            if first_ns <= block.bounds.min_start and block.bounds.max_start <= last_ns:
                return _create_full_mask(block)
            return int.from_bytes([first_ns <= start_ns <= last_ns for start_ns in block.get_integers("start")])

        self._blocks = [
            block for block in self._blocks if block.bounds.max_start >= first_ns and block.bounds.min_start <= last_ns
        ]
        self._add_condition(match_period, "start")

    def _filter_by_duration(self, min_duration_ns: int) -> None:
        self._blocks = [block for block in self._blocks if block.bounds.max_duration >= min_duration_ns]
        self._add_condition(
            lambda block: int.from_bytes([duration_ns >= min_duration_ns for duration_ns in block.get_durations()]),
            *_SORT_ORDERS["duration"].column_names,
        )

    def _filter_by_ids(self, params: TurnFilter) -> None:
        if params.session:
            query = f"SELECT json_group_array(id) FROM turns WHERE id IN ({ROWS_WITH_CHECKSUM}) AND session_id = ?"
            row_ids = sorted(self._fetch_list(query, compute_checksum(params.session), pack_id(params.session)))
            self._retain_blocks({row_id >> PARTITION_BITS for row_id in row_ids})
            self._add_condition(partial(_match_rows, row_ids), "offset")
        if params.user is not None:
            query = """
                SELECT json_group_array(value) FROM json_each(?)
                WHERE EXISTS (SELECT 1 FROM lookups WHERE era = value AND checksum = ?)
            """
            block_ids = to_json_list(block.id for block in self._blocks)
            self._retain_blocks(set(self._fetch_list(query, block_ids, compute_checksum(params.user))))
            self._add_condition(partial(_match_texts, "user", params.user.__eq__), "user")

    def _retain_blocks(self, block_ids: Set[int]) -> None:
        self._blocks = [block for block in self._blocks if block.id in block_ids]

    def _filter_by_names(self, params: TurnFilter) -> None:
        where = WhereClause()
        where.add_condition("service = ?", params.service)
        where.add_condition("agent = ?", params.agent)
        where.add_condition("instr(tools, ?)", params.tool and encode_name_line(params.tool))
        where.add_condition("instr(models, ?)", params.model and encode_name_line(params.model))
        if where.values:
            query = f"SELECT json_group_array(id) FROM shapes WHERE {where}"
            self._require_ids("shape", set(self._fetch_list(query, *where.values)))

    def _filter_by_tool_outcome(self, tool: str | None, outcome: str) -> None:
        @cache
        def has_outcome(encoded_pairs: str | None) -> bool:
            if encoded_pairs is None:
                return outcome == "ok"
            return any(pair[1] == outcome and tool in (None, pair[0]) for pair in orjson.loads(encoded_pairs))

        self._add_condition(partial(_match_texts, "tool_outcomes", has_outcome), "tool_outcomes")

    def _filter_by_text(self, terms: Sequence[SearchTerm]) -> None:
        """Require each of `terms` in a turn's names, label values or indexed text."""
        if not terms[0].tokens:
            self._blocks = []
            return
        query = "SELECT json_group_array(json_array(id, service, agent, json(tools), json(models))) FROM shapes"
        names_by_shape = {
            id: [service, agent, *tools, *models] for id, service, agent, tools, models in self._fetch_list(query)
        }
        values_by_id = {id: labels.values() for id, labels in load_labels(self._db).items()}
        names = set(chain(*names_by_shape.values(), *values_by_id.values()))
        normalized_names = {name: normalize_text(expand_name(name)) for name in names}
        for term in terms:
            matches = {name for name, text in normalized_names.items() if term.matches_text(text)}
            shape_ids = {id for id, values in names_by_shape.items() if not matches.isdisjoint(values)}
            label_ids = {id for id, values in values_by_id.items() if not matches.isdisjoint(values)}
            row_ids = find_matching_rows(self._db, term)
            if not matches:
                self._blocks = [block for block in self._blocks if _slice_row_ids(row_ids, block)]
            self._add_condition(partial(_match_term, shape_ids, label_ids, row_ids), "shape", "labels", "offset")


def _create_full_mask(block: Block) -> _Mask:
    return int.from_bytes(b"\1" * block.row_count)


def _match_integers(column: array[int], values: Set[int]) -> _Mask:
    if not values:
        return 0
    if column.typecode == "B":
        return int.from_bytes(column.tobytes().translate(bytes(map(values.__contains__, range(256)))))
    return int.from_bytes(bytes(map(values.__contains__, column)))


def _match_texts(column_name: str, predicate: Callable[[Any], bool], block: Block) -> _Mask:
    values, indexes = block.get_texts(column_name)
    return _match_integers(indexes, set(compress(count(), map(predicate, values))))


def _match_score(score_filter: ScoreFilter, block: Block) -> _Mask:
    indexes, values = orjson.loads(block.columns["scores"]).get(score_filter.name, ((), ()))
    mask = bytearray(block.row_count)
    for index in compress(indexes, map(score_filter.compare, values, repeat(score_filter.value), strict=False)):
        mask[index] = 1
    return int.from_bytes(mask)


def _slice_row_ids(sorted_row_ids: list[int], block: Block) -> list[int]:
    start, end = (bisect_left(sorted_row_ids, id << PARTITION_BITS) for id in (block.id, block.id + 1))
    return sorted_row_ids[start:end]


def _match_rows(sorted_row_ids: list[int], block: Block) -> _Mask:
    offsets = set(map(block.first_row_id.__rsub__, _slice_row_ids(sorted_row_ids, block)))
    return _match_integers(block.get_integers("offset"), offsets)


def _match_term(shape_ids: Set[int], label_ids: Set[int], sorted_row_ids: list[int], block: Block) -> _Mask:
    return (
        _match_integers(block.get_integers("shape"), shape_ids)
        | _match_integers(block.get_integers("labels"), label_ids)
        | _match_rows(sorted_row_ids, block)
    )
