"""Corrects the findings that depend on the previous turn of a session, which may arrive later or elsewhere.

A replica compares neighboring turns after it has stored its own, so one of two concurrent writes sees the other.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.related_rows import load_related_rows
from adktrace.sidecar.storage.clickhouse.row_set import RowSet
from adktrace.sidecar.storage.clickhouse.span_rows import RowKey, SpanRow
from adktrace.sidecar.storage.clickhouse.sql import BUCKETS_PER_MINUTE, MINUTE_NS, select_keys, split_into_chunks
from adktrace.sidecar.storage.clickhouse.summaries import Summary, build_summaries
from adktrace.sidecar.storage.clickhouse.tombstones import exclude_erased_rows
from adktrace.sidecar.storage.clickhouse.turn_rows import TurnRow, insert_turn_rows, select_turns
from adktrace.sidecar.storage.finding_evidence import TurnEvidence
from adktrace.sidecar.storage.findings import detect_findings
from adktrace.sidecar.storage.turn_summary import RUNNING, Finding, Turn

_MAX_ROUNDS = 3


class _StoredTurn(NamedTuple):
    start_ns: int
    turn_id: str
    version: int
    findings: list[Finding]
    evidence: str
    trace_ids: list[bytes]


def update_session_findings(db: Database, summaries: Mapping[str, Summary]) -> None:
    """Correct the findings of the stored `summaries`, and of the turns that follow them."""
    turns = [
        turn
        for summary in summaries.values()
        if (turn := summary.turn) and turn.outcome != RUNNING and turn.session_id and summary.evidence.model_calls
    ]
    known_summaries = dict(summaries)
    for _ in range(_MAX_ROUNDS if turns else 0):
        pairs = [
            (previous, stored)
            for previous, stored in _fetch_neighbors(db, turns)
            if previous.turn_id in summaries or stored.turn_id in summaries
            if stored.turn_id not in known_summaries or _correct_row(known_summaries, previous, stored)
        ]
        # A new row replaces the stored one, so it must be built from spans that are at least as recent.
        known_summaries |= _load_summaries(db, [stored for _, stored in pairs])
        if not (rows := [row for pair in pairs if (row := _correct_row(known_summaries, *pair))]):
            return
        insert_turn_rows(db, rows)


def _correct_row(summaries: Mapping[str, Summary], previous: _StoredTurn, stored: _StoredTurn) -> TurnRow | None:
    """Return a row that replaces `stored`, or None if its findings are right or another write is moving it."""
    summary = summaries.get(stored.turn_id)
    if summary is None or (turn := summary.turn) is None or turn.start_ns != stored.start_ns:
        return None
    findings = detect_findings(turn, summary.evidence, TurnEvidence.parse(previous.evidence))
    if findings == stored.findings:
        return None
    return summary.build_row(replace(turn, findings=findings), max(summary.version, stored.version + 1))


def _load_summaries(db: Database, turns: list[_StoredTurn]) -> dict[str, Summary]:
    if not turns:
        return {}
    rows: dict[RowKey, SpanRow] = {}
    inferred_ids = [id for turn in turns for id in turn.trace_ids if id.hex() == turn.turn_id]
    load_related_rows(db, rows, (), [turn.turn_id for turn in turns], inferred_ids)
    return build_summaries(RowSet(exclude_erased_rows(db, list(rows.values()))))


def _fetch_neighbors(db: Database, turns: list[Turn]) -> Iterator[tuple[_StoredTurn, _StoredTurn]]:
    """Yield the consecutive turns of the sessions of `turns`, from shortly before the earliest of `turns`."""
    first_bucket = min(turn.start_ns for turn in turns) // MINUTE_NS * BUCKETS_PER_MINUTE
    sessions: defaultdict[tuple[str, ...], list[_StoredTurn]] = defaultdict(list)
    for keys in split_into_chunks({f"{turn.service}/{turn.user_id}/{turn.session_id}" for turn in turns}):
        # The latest earlier minute suffices, unless its index entry is of a turn that has moved.
        condition = t"""bucket IN (
            SELECT bucket FROM id_index WHERE key IN ({select_keys(keys)})
            QUALIFY bucket >= {first_bucket} OR dense_rank() OVER (
                PARTITION BY key, bucket >= {first_bucket} ORDER BY intDiv(bucket, {BUCKETS_PER_MINUTE}) DESC
            ) <= 2
        ) AND evidence != '' AND concat(service, '/', user_id, '/', session_id) IN {keys}"""
        columns = t"service, user_id, session_id, start_ns, turn_id, version, findings, evidence, trace_ids"
        for row in db.fetch_rows(t"SELECT {columns} {select_turns(db, condition)}"):
            sessions[tuple(row[:3])].append(_StoredTurn(*row[3:]))
    for session_turns in sessions.values():
        yield from pairwise(sorted(session_turns))
