"""The `tombstones` table: digests of erased turn, trace and span ids, which keep that data from being stored again."""

import sqlite3
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage import erasure
from adktrace.sidecar.storage.sqlite.sql import execute_in, fetch_value, insert_rows


def save_tombstones(db: sqlite3.Connection, kind: erasure.TombstoneKind, ids: Iterable[bytes | str]) -> None:
    """Mark `ids` as erased."""
    insert_rows(db, "INSERT OR IGNORE INTO tombstones", [(erasure.compute_tombstone(kind, id),) for id in ids])


def find_erased_spans(db: sqlite3.Connection, spans: Sequence[ParsedSpan]) -> set[tuple[bytes, bytes]]:
    """Return the (trace id, span id) pairs of the arriving `spans` that must not be stored."""
    if not fetch_value(db, "SELECT 1 FROM tombstones LIMIT 1"):
        return set()
    return erasure.find_erased_spans(spans, partial(_find_tombstones, db))


def find_erased_turn_ids(db: sqlite3.Connection, turn_ids: Collection[str]) -> set[str]:
    """Return those of `turn_ids` that were erased."""
    ids_by_digest = {erasure.compute_tombstone("turn", id): id for id in turn_ids}
    return {ids_by_digest[digest] for digest in _find_tombstones(db, ids_by_digest)}


def _find_tombstones(db: sqlite3.Connection, digests: Iterable[bytes]) -> set[bytes]:
    return {digest for (digest,) in execute_in(db, "SELECT digest FROM tombstones WHERE digest", digests)}
