"""Keeps the findings of turns consistent with their evidence, and counts each kind once per turn."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Set
from hashlib import blake2b

from adktrace.metrics.definitions import FINDINGS
from adktrace.semconv.values import UNKNOWN
from adktrace.sidecar.storage.finding_evidence import TurnEvidence
from adktrace.sidecar.storage.findings import detect_findings, has_large_call, has_notable_call
from adktrace.sidecar.storage.sqlite.evidence_rows import (
    EvidenceParts,
    discard_evidence,
    load_evidence,
    restore_evidence,
    save_evidence,
)
from adktrace.sidecar.storage.sqlite.sql import JSON_LIST, fetch_rows, insert_rows, to_json_list
from adktrace.sidecar.storage.sqlite.transaction import Transaction
from adktrace.sidecar.storage.sqlite.turn_rows import TurnRow, load_turns_by_row
from adktrace.sidecar.storage.turn_summary import RUNNING, THIRD_PARTY_IDLE_SECONDS

_FIRST_PARTY_IDLE_SECONDS = 3
"""A late span can retract a finding, but not decrement a counter, so a finding is counted after this idle time."""
_MAX_CALLS_ON_ARRIVAL = 2000
"""Detection reads all of a turn's evidence. For a turn with more model calls, it waits for that idle time too."""

_SELECT_NEIGHBORS = f"""
    SELECT turn,
        (SELECT turn FROM session_turns WHERE session = own.session AND start_ns < own.start_ns
            ORDER BY start_ns DESC LIMIT 1),
        (SELECT turn FROM session_turns WHERE session = own.session AND start_ns > own.start_ns
            ORDER BY start_ns LIMIT 1)
    FROM session_turns AS own WHERE turn IN {JSON_LIST}
        AND EXISTS (SELECT 1 FROM session_turns WHERE session = own.session AND turn != own.turn)
"""


def update_findings(
    transaction: Transaction,
    turns: Collection[TurnRow],
    parts: EvidenceParts,
    newly_finalized_ids: Set[int] = frozenset(),
    can_discard: bool = False,
) -> None:
    """Store `parts`, then update the findings of the saved `turns` and of the turns that follow them in a session.

    `newly_finalized_ids` are the rows whose first root span is in `parts`. With `can_discard`, their evidence is
    discarded unless it is likely to be needed. It cannot be restored until the current batch is stored.
    """
    db = transaction.db
    restore_evidence(db, [turn for turn in turns if turn.is_finalized and turn.row_id not in newly_finalized_ids])
    ended_turns = [turn for turn in turns if turn.outcome != RUNNING]
    small_turns = {turn.row_id: turn for turn in ended_turns if not _is_large(turn)}
    _restart_idle_timeouts(transaction, [turn for turn in ended_turns if turn.row_id not in small_turns])
    all_parts = {**load_evidence(db, small_turns), **parts}
    discarded_ids: set[int] = set()
    if can_discard:
        discarded_ids = {id for id, turn in small_turns.items() if id in newly_finalized_ids and not turn.parts}
        discarded_ids -= {
            id for (id, key), part in all_parts.items() if type(key) is bytes or part.findings or has_notable_call(part)
        }
    save_evidence(db, {key: part for key, part in parts.items() if key[0] not in discarded_ids})
    _detect_and_save(transaction, small_turns, _merge_parts(all_parts), discarded_ids)
    discard_evidence(db, discarded_ids)


def _detect_and_save(
    transaction: Transaction,
    ended_turns: dict[int, TurnRow],
    evidence: defaultdict[int, TurnEvidence],
    ordinary_ids: Set[int] = frozenset(),
) -> None:
    """Update the findings of `ended_turns` and their successors. Both dicts are keyed by turn row, and are extended.

    The turns with `ordinary_ids` are known to have no finding on their own.
    """
    db = transaction.db
    session_rows = [
        (row_id, _compute_session_key(turn), turn.start_ns)
        for row_id, turn in ended_turns.items()
        if turn.session_id and row_id in evidence and evidence[row_id].model_calls
    ]
    insert_rows(db, "INSERT OR REPLACE INTO session_turns", session_rows)
    neighbors = fetch_rows(db, _SELECT_NEIGHBORS, [to_json_list(row[0] for row in session_rows)])
    previous_ids = {row_id: previous_id for row_id, previous_id, _ in neighbors if previous_id}
    previous_ids |= {next_id: row_id for row_id, _, next_id in neighbors if next_id}
    if other_ids := {*previous_ids, *previous_ids.values()} - ended_turns.keys():
        evidence |= _merge_parts(load_evidence(db, other_ids))
        # Discarded evidence has no notable call, so it matters only before a large call or after a notable one.
        needed_ids = {previous_id for id, previous_id in previous_ids.items() if has_large_call(evidence[id])}
        needed_ids |= {id for id, previous_id in previous_ids.items() if has_notable_call(evidence[previous_id])}
        if missing_ids := [id for id in needed_ids & other_ids if not evidence[id].model_calls]:
            restore_evidence(db, load_turns_by_row(db, missing_ids))
            evidence |= _merge_parts(load_evidence(db, missing_ids))
        ended_turns |= {turn.row_id: turn for turn in load_turns_by_row(db, list(other_ids & previous_ids.keys()))}

    changed_findings, countable_turns = {}, []
    for row_id, turn in ended_turns.items():
        turn_evidence = evidence[row_id]
        previous_evidence = evidence.get(previous_ids.get(row_id, 0))
        if row_id in ordinary_ids and previous_evidence is None and not turn.findings:
            continue
        findings = detect_findings(turn, turn_evidence, previous_evidence)
        if findings != turn.findings:
            changed_findings[turn.turn_id] = findings
        if findings and not turn_evidence.is_imported:
            countable_turns.append(turn)
    _restart_idle_timeouts(transaction, countable_turns)
    if changed_findings:
        changed_turns = transaction.load_or_create_turns(changed_findings)
        for turn_id, turn in changed_turns.items():
            turn.findings = changed_findings[turn_id]
        transaction.save_turns(changed_turns.values())


def count_due_findings(transaction: Transaction) -> None:
    """Add the findings of idle turns to the metrics, except the kinds that were counted for a turn before."""
    db = transaction.db
    query = "SELECT turn, counted_kinds FROM finding_counts WHERE due_at <= ?"
    counted_kinds = {row_id: set(kinds.split()) for row_id, kinds in fetch_rows(db, query, [transaction.now])}
    if not counted_kinds:
        return
    large_turns = {turn.row_id: turn for turn in load_turns_by_row(db, list(counted_kinds)) if _is_large(turn)}
    evidence = _merge_parts(load_evidence(db, large_turns))
    _detect_and_save(transaction, large_turns, evidence)
    for turn in load_turns_by_row(db, [row_id for row_id in counted_kinds if not evidence[row_id].is_imported]):
        for kind in {finding.kind for finding in turn.findings} - counted_kinds[turn.row_id]:
            transaction.metric_delta.counts[FINDINGS, turn.service, turn.agent or UNKNOWN, kind] += 1
            counted_kinds[turn.row_id].add(kind)
    rows = [(row_id, " ".join(sorted(kinds)), None) for row_id, kinds in counted_kinds.items()]
    insert_rows(db, "INSERT OR REPLACE INTO finding_counts", rows)


def _is_large(turn: TurnRow) -> bool:
    return sum([usage.calls for usage in turn.usage.values()]) > _MAX_CALLS_ON_ARRIVAL


def _restart_idle_timeouts(transaction: Transaction, turns: Iterable[TurnRow]) -> None:
    rows = [
        (
            turn.row_id,
            transaction.now + (THIRD_PARTY_IDLE_SECONDS if turn.is_third_party else _FIRST_PARTY_IDLE_SECONDS),
        )
        for turn in turns
    ]
    conflict_clause = "ON CONFLICT DO UPDATE SET due_at = excluded.due_at"
    insert_rows(transaction.db, "INSERT INTO finding_counts (turn, due_at)", rows, conflict_clause)


def _merge_parts(parts: EvidenceParts) -> defaultdict[int, TurnEvidence]:
    """Return the evidence by turn row. It reuses and modifies the first of each turn's `parts`."""
    evidence: defaultdict[int, TurnEvidence] = defaultdict(TurnEvidence)
    for (row_id, _), part in parts.items():
        if (merged := evidence.setdefault(row_id, part)) is not part:
            merged.add_evidence(part)
    return evidence


def _compute_session_key(turn: TurnRow) -> int:
    ids = f"{turn.service}\0{turn.user_id}\0{turn.session_id}".encode(errors="replace")
    return int.from_bytes(blake2b(ids, digest_size=8).digest(), signed=True)
