"""Computes the overview and the breakdown, exactly, over all turns that match."""

import sqlite3
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched, chain
from typing import NamedTuple

import orjson

from adktrace.sidecar.storage.intervals import get_interval_starts
from adktrace.sidecar.storage.queries import BreakdownQuery
from adktrace.sidecar.storage.results.groups import Breakdown
from adktrace.sidecar.storage.results.turns import Overview
from adktrace.sidecar.storage.sqlite.block_columns import USAGE_COLUMNS, pack_integers, unpack_texts
from adktrace.sidecar.storage.sqlite.blocks import BlockRows, separate_rollups
from adktrace.sidecar.storage.sqlite.grouping import GroupedRows, Grouping, create_group_getters
from adktrace.sidecar.storage.sqlite.selection import TurnSelection
from adktrace.sidecar.storage.turn_summary import ModelUsage
from adktrace.sidecar.storage.turn_totals import TurnTotals, build_breakdown, build_overview

_COLUMN_NAMES = ("start", "duration", "is_error", *USAGE_COLUMNS)
_BLOCKS_PER_PART = 4

type _TotalsByKey = defaultdict[str | None, TurnTotals]


class _TimedRows(NamedTuple):
    """The selected rows of one block, ordered by duration."""

    first_ns: int
    last_ns: int
    starts_ns: array[int]
    durations_ns: array[int]
    error_flags: bytes


def compute_breakdown(db: sqlite3.Connection, params: BreakdownQuery) -> Breakdown:
    """Return the totals for each value of `params.by`."""
    selection = TurnSelection(db, params)
    selection.exclude_replays(params.by)
    return build_breakdown(_compute_totals(selection, Grouping(db, params.by)), params)


def build_totals_rollup(grouping: Grouping, rows: BlockRows) -> dict[str, bytes]:
    """Return the column that holds the totals of `rows` for each key of `grouping`, followed by their durations."""
    totals: _TotalsByKey = defaultdict(TurnTotals)
    _add_rows(totals, grouping, [rows])
    durations_ns, header = array("q"), []
    for key, group in totals.items():
        durations_ns.extend(chain.from_iterable(group.duration_runs))
        header.append([key, len(durations_ns), group.turns, group.errors, group.first_ns, *group.usage.to_list()])
    return {_get_rollup_name(grouping): b"%b\n%b" % (orjson.dumps(header), pack_integers(durations_ns))}


def _get_rollup_name(grouping: Grouping) -> str:
    return f"totals by {grouping.by}"


def _compute_totals(selection: TurnSelection, grouping: Grouping) -> _TotalsByKey:
    totals: _TotalsByKey = defaultdict(TurnTotals)
    rollup_name = _get_rollup_name(grouping)
    for chunk in selection.scan_chunks([*_COLUMN_NAMES, *grouping.column_names, rollup_name]):
        rollups, remaining_rows = separate_rollups(chunk, rollup_name)
        _add_rollups(totals, rollups)
        # A small part stays in the processor's cache, but repeats the work for each group.
        part_size = len(chunk) if grouping.by == "user" else _BLOCKS_PER_PART
        for part in batched(remaining_rows, part_size, strict=False):
            _add_rows(totals, grouping, part)
    return totals


def _add_rollups(totals: _TotalsByKey, rollups: Iterable[bytes]) -> None:
    entries_by_key = defaultdict(list)
    for rollup in rollups:
        (header, durations_ns), start = unpack_texts(rollup), 0
        for entry in header:
            key, end = entry[:2]
            entries_by_key[key].append(entry[2:])
            if end > start:
                totals[key].duration_runs.append(durations_ns[start:end])
            start = end
    for key, entries in entries_by_key.items():
        group, (turn_counts, error_counts, first_times_ns, *usage) = totals[key], zip(*entries, strict=True)
        group.turns += sum(turn_counts)
        group.errors += sum(error_counts)
        group.first_ns = min(group.first_ns, *first_times_ns)
        group.usage += ModelUsage(*map(sum, usage))


def _add_rows(totals: _TotalsByKey, grouping: Grouping, part: Sequence[BlockRows]) -> None:
    groups = grouping.group_rows(part)
    _add_usage(groups, totals)
    for key, error_count in groups.sum_column("is_error"):
        totals[key].errors += error_count
    for key, durations_ns in groups.split_column("duration"):
        _add_durations(totals[key], array("q", sorted(durations_ns)))
    # Blocks are in order of arrival, so a later part rarely has the first turn of a group.
    min_start_ns = min(rows.block.bounds.min_start for rows in part)
    if any(min_start_ns < totals[key].first_ns for key in groups.keys):
        for key, starts_ns in groups.split_column("start"):
            totals[key].first_ns = min(totals[key].first_ns, *starts_ns)


def compute_overview(db: sqlite3.Connection, selection: TurnSelection) -> Overview:
    """Return the totals of `selection`, by model and by time interval."""
    grouping, totals_by_model = Grouping(db, "model"), defaultdict[str | None, TurnTotals](TurnTotals)
    timed_rows = []
    rollup_name = _get_rollup_name(grouping)
    for chunk in selection.scan_chunks([*_COLUMN_NAMES, *grouping.column_names, rollup_name]):
        rollups, remaining_rows = separate_rollups(chunk, rollup_name)
        _add_rollups(totals_by_model, rollups)
        for rows in remaining_rows:
            _add_usage(grouping.group_rows([rows]), totals_by_model)
        for rows in chunk:
            starts_ns, bounds = rows.get_integers("start"), rows.block.bounds
            first_ns, last_ns = (min(starts_ns), max(starts_ns)) if rows.mask else bounds[:2]
            durations_ns, error_flags = _to_array(rows.get_integers("duration")), bytes(rows.get_integers("is_error"))
            timed_rows.append(_TimedRows(first_ns, last_ns, _to_array(starts_ns), durations_ns, error_flags))
    usage = {model: totals.usage for model, totals in totals_by_model.items() if model is not None}
    if not timed_rows:
        return build_overview({}, 0, usage)
    starts = get_interval_starts(min(rows.first_ns for rows in timed_rows), max(rows.last_ns for rows in timed_rows))
    totals_by_start = {start_ns: TurnTotals() for start_ns in starts}
    for block_rows in timed_rows:
        for start_ns, interval_durations_ns, error_count in _split_by_interval(block_rows, starts.step):
            _add_durations(totals_by_start[start_ns], interval_durations_ns)
            totals_by_start[start_ns].errors += error_count
    return build_overview(totals_by_start, starts.step, usage)


def _to_array(values: Sequence[int]) -> array[int]:
    return values if isinstance(values, array) else array("q", values)


def _split_by_interval(rows: _TimedRows, step_ns: int) -> Iterable[tuple[int, Sequence[int], int]]:
    """Return the start time, sorted durations and error count of each interval that has one of `rows`."""
    if rows.first_ns // step_ns == rows.last_ns // step_ns:
        return [(rows.first_ns - rows.first_ns % step_ns, rows.durations_ns, rows.error_flags.count(1))]
    getters = create_group_getters(map(step_ns.__rfloordiv__, rows.starts_ns))
    return [
        (index * step_ns, array("q", getter(rows.durations_ns)), sum(getter(rows.error_flags)))
        for index, getter in getters.items()
    ]


def _add_durations(totals: TurnTotals, sorted_durations_ns: Sequence[int]) -> None:
    totals.turns += len(sorted_durations_ns)
    if known_durations_ns := sorted_durations_ns[bisect_left(sorted_durations_ns, 0) :]:
        totals.duration_runs.append(known_durations_ns)


def _add_usage(groups: GroupedRows, totals: _TotalsByKey) -> None:
    for name in USAGE_COLUMNS:
        for key, total in groups.sum_column(name):
            usage = totals[key].usage
            setattr(usage, name, getattr(usage, name) + total)
