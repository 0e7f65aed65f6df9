"""Finds a user's turns and traces, and deletes their rows."""

from collections.abc import Collection, Mapping, Set
from string.templatelib import Template

from adktrace.sidecar.storage.base import ErasureResult
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.ingest import build_turn_rows, update_step_columns
from adktrace.sidecar.storage.clickhouse.related_rows import load_related_rows
from adktrace.sidecar.storage.clickhouse.row_set import RowSet
from adktrace.sidecar.storage.clickhouse.session_findings import update_session_findings
from adktrace.sidecar.storage.clickhouse.span_rows import RowKey, SpanRow, insert_span_rows
from adktrace.sidecar.storage.clickhouse.sql import select_keys, split_into_chunks
from adktrace.sidecar.storage.clickhouse.summaries import build_summaries
from adktrace.sidecar.storage.clickhouse.tombstones import purge_rows, save_tombstones, wait_for_part_removal
from adktrace.sidecar.storage.clickhouse.turn_rows import insert_turn_rows
from adktrace.sidecar.storage.erasure import (
    TombstoneKind,
    build_user_id_patterns,
    get_stored_user_ids,
    has_user_id,
    select_erased_span_ids,
)


def erase_user(db: Database, user_id: str) -> ErasureResult:
    """Implement `UserEraser.erase_user`."""
    user_ids, result = get_stored_user_ids(user_id), ErasureResult(0, 0)
    # No query returns expired rows, but the TTL may not have deleted them yet.
    for table in (t"turns", t"spans"):
        db.execute_statement(t"ALTER TABLE {table} DELETE WHERE arrived_at <= {db.get_expiry_time()}")
    # No index has the user id of a span outside the user's turns, so this scans every payload.
    patterns = build_user_id_patterns(user_ids)
    trace_ids = db.fetch_column(t"""
        SELECT DISTINCT trace_id FROM spans
        WHERE user_id IN {list(user_ids)} OR multiSearchAny(payload, {patterns}) OR multiSearchAny(source, {patterns})
    """)
    for chunk in split_into_chunks(trace_ids):
        _erase_traces(db, user_ids, chunk, result)
    # What remains are summaries whose spans have expired, and replaced versions.
    _delete_matching_rows(db, t"turns", t"cityHash64(user_id)", t"SELECT cityHash64(arrayJoin({list(user_ids)}))")
    _delete_matching_rows(db, t"id_index", t"key", select_keys(user_ids))
    wait_for_part_removal(db)
    return result


def _delete_matching_rows(db: Database, table: Template, hash_expression: Template, hash_query: Template) -> None:
    """Delete by a hash of the user id, because ClickHouse retains the text of a deletion."""
    hashes = db.fetch_column(hash_query)
    db.execute_statement(t"ALTER TABLE {table} DELETE WHERE {hash_expression} IN {hashes:Array(UInt64)}")


def _erase_traces(db: Database, user_ids: Set[str], trace_ids: list[bytes], result: ErasureResult) -> None:
    rows: dict[RowKey, SpanRow] = {}
    loaded_ids, pending_ids = set[bytes](), set(trace_ids)
    erased_turn_ids: set[str] = set()
    erased_span_ids: dict[bytes, set[bytes]] = {}
    # An erased trace can contain further turns, which can have further traces.
    while pending_ids:
        load_related_rows(db, rows, seed_trace_ids=pending_ids)
        loaded_ids |= pending_ids
        row_set = RowSet(rows.values())
        turns = {id: summary.turn for id, summary in build_summaries(row_set).items() if summary.turn}
        erased_turn_ids |= {id for id, turn in turns.items() if turn.user_id in user_ids}
        other_turn_ids = {id for id, turn in turns.items() if turn.user_id} - erased_turn_ids
        score_rows = row_set.group_score_rows()
        owned_ids = {row.key[0] for id in erased_turn_ids for row in score_rows[id]}
        owned_ids.update(*(turns[id].trace_ids for id in erased_turn_ids))
        for trace_id in loaded_ids - erased_span_ids.keys():
            spans = list(row_set.spans[trace_id].values())
            if trace_id in owned_ids or any(has_user_id(parsed, user_ids) for parsed in spans):
                turn_ids = row_set.get_step_turn_ids(trace_id)
                erased_span_ids[trace_id] = erased_ids = select_erased_span_ids(
                    spans,
                    user_ids,
                    {span_id for span_id, turn_id in turn_ids.items() if turn_id in erased_turn_ids},
                    {span_id for span_id, turn_id in turn_ids.items() if turn_id in other_turn_ids},
                )
                retained_ids = {turn_id for span_id, turn_id in turn_ids.items() if span_id not in erased_ids}
                erased_turn_ids |= set(turn_ids.values()) - retained_ids - other_turn_ids
        owned_ids.update(row.key[0] for id in erased_turn_ids for row in score_rows[id])
        owned_ids.update(*(turns[id].trace_ids for id in erased_turn_ids))
        pending_ids = owned_ids - erased_span_ids.keys()

    erased_span_ids = {trace_id: span_ids for trace_id, span_ids in erased_span_ids.items() if span_ids}
    save_tombstones(db, _list_tombstones(row_set, erased_turn_ids, erased_span_ids))
    erased_rows = {
        row
        for row in rows.values()
        if row.turn_id in erased_turn_ids or row.key[2] in erased_span_ids.get(row.key[0], ())
    }
    if erased_rows:
        _replace_remaining_turns(db, [row for row in rows.values() if row not in erased_rows], erased_turn_ids)
        purge_rows(db, erased_rows, erased_turn_ids)
    result.turns += len(erased_turn_ids)
    result.spans += sum(map(len, erased_span_ids.values()))


def _list_tombstones(
    row_set: RowSet, turn_ids: Set[str], span_ids_by_trace: Mapping[bytes, Set[bytes]]
) -> list[tuple[TombstoneKind, bytes | str]]:
    tombstones: list[tuple[TombstoneKind, bytes | str]] = [("turn", turn_id) for turn_id in turn_ids]
    for trace_id, span_ids in span_ids_by_trace.items():
        if len(span_ids) == len(row_set.spans[trace_id]):
            tombstones.append(("trace", trace_id))
        else:
            tombstones.append(("shared_trace", trace_id))
            tombstones += [("span", trace_id + span_id) for span_id in span_ids]
    return tombstones


def _replace_remaining_turns(db: Database, rows: Collection[SpanRow], erased_turn_ids: Set[str]) -> None:
    """Summarize other users' turns from the remaining `rows`, since a summary has the text of all its spans."""
    row_set = RowSet(rows)
    insert_span_rows(db, update_step_columns(row_set, rows))
    summaries = {id: summary for id, summary in build_summaries(row_set).items() if id not in erased_turn_ids}
    turn_rows = build_turn_rows(db, summaries, is_forced=True)
    insert_turn_rows(db, turn_rows)
    versions = {row.turn.turn_id: row.version for row in turn_rows}
    for turn_ids in split_into_chunks(versions):
        new_version = t"{[versions[id] for id in turn_ids]:Array(UInt128)}[indexOf({turn_ids}, turn_id)]"
        db.execute_statement(t"ALTER TABLE turns DELETE WHERE turn_id IN {turn_ids} AND version < {new_version}")
    update_session_findings(db, summaries)
