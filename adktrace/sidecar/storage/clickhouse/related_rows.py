"""Loads every stored row on which the summaries of some turns depend."""

from collections.abc import Collection, Iterable
from string.templatelib import Template

from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.span_rows import RowKey, SpanRow, fetch_span_rows, match_scores, match_traces
from adktrace.sidecar.storage.clickhouse.sql import match_ids, split_into_chunks


def load_related_rows(
    db: Database,
    rows: dict[RowKey, SpanRow],
    seed_rows: Collection[SpanRow] = (),
    seed_turn_ids: Iterable[str] = (),
    seed_trace_ids: Iterable[bytes] = (),
    condition: Template = t"1",
) -> bool:
    """Add to `rows` the seeds' turns and traces, and what those depend on. Return whether `rows` changed.

    Other first-party turns in a trace are loaded only if it is linked or a seed, since a caller's trace can have any
    number of them. Rows that do not meet `condition` are skipped.
    """
    seen_turn_ids, seen_trace_ids, seen_whole_ids = {""}, set[bytes](), set[bytes]()
    turn_ids, whole_ids, has_changed = set(seed_turn_ids), set(seed_trace_ids), False
    while seed_rows or turn_ids or whole_ids:
        for row in seed_rows:
            turn_ids.add(row.turn_id)
            if row.scores:
                turn_ids.add(row.scores[0].target_id)
            whole_ids.update(row.list_linked_trace_ids())
        turn_ids -= seen_turn_ids
        whole_ids -= seen_whole_ids
        trace_ids = {row.key[0] for row in seed_rows} - seen_trace_ids | whole_ids
        seen_turn_ids |= turn_ids
        seen_trace_ids |= trace_ids
        seen_whole_ids |= whole_ids
        found_rows: list[SpanRow] = []
        ids: list[str | bytes] = [*turn_ids, *trace_ids]
        for chunk in split_into_chunks(ids):
            chunk_rows = fetch_span_rows(db, t"{_match_related_rows(chunk, whole_ids)} AND {condition}", rows)
            rows |= {row.key: row for row in chunk_rows}
            found_rows += chunk_rows
        seed_rows, turn_ids, whole_ids, has_changed = found_rows, set(), set(), has_changed or bool(found_rows)
    return has_changed


def _match_related_rows(ids: list[str | bytes], whole_trace_ids: set[bytes]) -> Template:
    turn_ids, trace_ids = [id for id in ids if isinstance(id, str)], [id for id in ids if isinstance(id, bytes)]
    whole_ids = [id for id in trace_ids if id in whole_trace_ids]
    return t"""{match_ids(ids)} AND ({match_scores(turn_ids, trace_ids)} OR if(
        kind IN ('first_party', 'report') AND turn_id != '',
        turn_id IN {turn_ids} OR {match_traces(whole_ids)},
        {match_traces(trace_ids)}
    ))"""
