"""Stores spans and reports, and keeps the summaries of their turns exact without a lock.

Replicas write parts of one turn concurrently. Each stores its rows, and the summaries that follow from the rows that
it has read, and then reads again. The replica that stores its rows last therefore sees them all. A summary's version
grows with its set of rows, so that replica's summary replaces the others.

A request that fails midway is not acknowledged. Its retry finds only duplicates, and writes the summaries again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.related_rows import load_related_rows
from adktrace.sidecar.storage.clickhouse.row_set import RowSet
from adktrace.sidecar.storage.clickhouse.session_findings import update_session_findings
from adktrace.sidecar.storage.clickhouse.span_rows import RowKey, SpanRow, insert_span_rows
from adktrace.sidecar.storage.clickhouse.sql import MINUTE_NS, match_ids, split_into_chunks
from adktrace.sidecar.storage.clickhouse.summaries import Summary, build_summaries
from adktrace.sidecar.storage.clickhouse.tombstones import count_tombstones, exclude_erased_rows, purge_rows
from adktrace.sidecar.storage.clickhouse.turn_rows import TurnRow, insert_turn_rows, select_turns
from adktrace.sidecar.storage.turn_summary import Turn

_MAX_KNOWN_VERSIONS = 2000


def ingest_rows(db: Database, new_rows: Sequence[SpanRow]) -> set[SpanRow]:
    """Store `new_rows`, which have one version, and return those that are neither duplicates nor erased."""
    if tombstone_count := count_tombstones(db):
        new_rows = exclude_erased_rows(db, new_rows)
    if not new_rows:
        return set()
    rows: dict[RowKey, SpanRow] = {}
    load_related_rows(db, rows, new_rows)
    is_from_other_write = t"version != {new_rows[0].version:UInt128}"
    accepted_rows = _add_new_rows(rows, new_rows)
    is_first_round = True
    while True:
        # An erasure in progress has written its tombstones, but may not have deleted its rows.
        retained_rows = exclude_erased_rows(db, list(rows.values())) if tombstone_count else list(rows.values())
        row_set = RowSet(retained_rows)
        changed_rows = list(update_step_columns(row_set, retained_rows))
        insert_span_rows(db, changed_rows)
        summaries = build_summaries(row_set)
        insert_turn_rows(db, build_turn_rows(db, summaries))
        # Rows that other replicas store after the next read are their responsibility.
        if not (is_first_round or changed_rows):
            break
        # A known write that was only partly visible reads again itself, so its rows need not be transferred twice.
        known_versions = list({row.version for row in rows.values()})[:_MAX_KNOWN_VERSIONS]
        is_unknown = t"{is_from_other_write} AND version NOT IN {known_versions:Array(UInt128)}"
        if not load_related_rows(db, rows, list(rows.values()), condition=is_unknown):
            break
        load_related_rows(db, rows, list(rows.values()), condition=is_from_other_write)
        is_first_round = False
    update_session_findings(db, summaries)
    # An erasure that began meanwhile may have deleted its rows before these were stored.
    if count_tombstones(db) != tombstone_count:
        purge_rows(db, set(retained_rows).difference(exclude_erased_rows(db, retained_rows)))
    return accepted_rows


def update_step_columns(row_set: RowSet, rows: Iterable[SpanRow]) -> Iterator[SpanRow]:
    """Set the step columns of `rows`, and yield those that changed."""
    for row in rows:
        if (step := row_set.build_step_columns(row)) != row.step:
            if row.step is not None:
                # Of two concurrent updates, the one that knows more of the trace has the higher version.
                row.version = max(row.version + 1, row.version >> 64 << 64 | len(row_set.spans[row.key[0]]))
            row.step = step
            yield row


def build_turn_rows(db: Database, summaries: Mapping[str, Summary], is_forced: bool = False) -> list[TurnRow]:
    """Return the rows of `summaries`, and a deletion for each other minute in which one of the turns may be stored.

    With `is_forced`, they also replace summaries of more rows.
    """
    starts_ns = {id: summary.list_possible_starts_ns() for id, summary in summaries.items() if summary.totals.is_shared}
    versions = {id: summary.version for id, summary in summaries.items()}
    # A stored summary may start at a span that has expired or been erased since.
    for chunk in split_into_chunks(starts_ns):
        stored_turns = select_turns(db, t"{match_ids(chunk)} AND turn_id IN {chunk}")
        for turn_id, start_ns, version in db.fetch_rows(t"SELECT turn_id, start_ns, version {stored_turns}"):
            starts_ns[turn_id].add(start_ns)
            if is_forced:
                versions[turn_id] = max(versions[turn_id], version + 1)
    turn_rows = []
    for turn_id, summary in summaries.items():
        minutes = {start_ns // MINUTE_NS for start_ns in starts_ns.get(turn_id, ())}
        if summary.turn:
            turn_rows.append(summary.build_row(summary.turn, versions[turn_id]))
            minutes.discard(summary.turn.start_ns // MINUTE_NS)
        turn_rows += [
            TurnRow(Turn(turn_id, minute * MINUTE_NS), summary.totals.arrived_at, versions[turn_id], is_deleted=True)
            for minute in minutes
        ]
    return turn_rows


def _add_new_rows(rows: dict[RowKey, SpanRow], new_rows: Iterable[SpanRow]) -> set[SpanRow]:
    """Add to `rows` the reports and the first copy of each span in `new_rows`, and return them."""
    span_keys = {(trace_id, span_id) for trace_id, _, span_id in rows}
    added_rows = set()
    for row in new_rows:
        if row.report or (row.key[0], row.key[2]) not in span_keys:
            span_keys.add((row.key[0], row.key[2]))
            row.is_shared = row.key in rows
            rows[row.key] = row
            added_rows.add(row)
    return added_rows
