"""The table `turn_evidence`, which saves the detection of findings from reading earlier batches.

Most turns never need their evidence after they end, so it is discarded. A finalized turn without a row is such a turn,
and its evidence is restored from its batches on demand.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from compression import zstd
from contextlib import suppress

from adktrace.sidecar.storage.finding_evidence import EVIDENCE_STEPS, TurnEvidence
from adktrace.sidecar.storage.sqlite.batches import read_trace_spans
from adktrace.sidecar.storage.sqlite.sql import JSON_LIST, execute_in, fetch_rows, insert_rows, to_json_list
from adktrace.sidecar.storage.sqlite.turn_rows import TurnRow

type EvidenceParts = Mapping[tuple[int, int | bytes], TurnEvidence]
"""By turn row and part. A part is a batch position for first-party steps, and a trace id for third-party ones."""


def save_evidence(db: sqlite3.Connection, parts: EvidenceParts) -> None:
    """Insert or replace `parts`."""
    insert_rows(db, "INSERT OR REPLACE INTO turn_evidence", [(*key, part.serialize()) for key, part in parts.items()])


def load_evidence(db: sqlite3.Connection, row_ids: Iterable[int]) -> EvidenceParts:
    """Return the stored parts of the turns with `row_ids`."""
    query = f"SELECT turn, part, evidence FROM turn_evidence WHERE turn IN {JSON_LIST}"
    rows = fetch_rows(db, query, [to_json_list(row_ids)])
    return {(row_id, part): TurnEvidence.parse(text) for row_id, part, text in rows}


def discard_evidence(db: sqlite3.Connection, row_ids: Iterable[int]) -> None:
    """Delete the parts of the turns with `row_ids`, which must be finalized and have only first-party evidence."""
    db.execute(f"DELETE FROM turn_evidence WHERE turn IN {JSON_LIST}", [to_json_list(row_ids)])


def restore_evidence(db: sqlite3.Connection, turns: Collection[TurnRow]) -> None:
    """Rebuild and store the evidence of those of `turns` whose evidence was discarded."""
    if not turns:
        return
    query = "SELECT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM turn_evidence WHERE turn = value)"
    missing_ids = {row_id for (row_id,) in fetch_rows(db, query, [to_json_list(turn.row_id for turn in turns)])}
    turns = [turn for turn in turns if turn.row_id in missing_ids and turn.is_finalized]
    row_ids = {turn.turn_id: turn.row_id for turn in turns}
    trace_ids = {trace_id for turn in turns for trace_id in turn.trace_ids}
    segments = execute_in(db, "SELECT batch, turn FROM pieces WHERE trace_id", trace_ids)
    parts: defaultdict[tuple[int, int | bytes], TurnEvidence] = defaultdict(TurnEvidence)
    for position in {position for position, row_id in segments if row_id in missing_ids}:
        # A corrupt batch is reported when a query reads it, and must not prevent ingestion.
        with suppress(zstd.ZstdError):
            for parsed in read_trace_spans(db, position, trace_ids):
                record = parsed.record
                if record and parsed.is_first_party and record.step in EVIDENCE_STEPS and record.turn_id in row_ids:
                    parts[row_ids[record.turn_id], position].add_step(parsed.span, record)
    save_evidence(db, parts)
