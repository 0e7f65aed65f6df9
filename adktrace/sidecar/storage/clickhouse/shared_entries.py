"""The `shared_entries` table, through which the replicas of a server exchange live reports and other small values."""

from collections.abc import Collection, Sequence
from typing import override

from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.sql import split_into_chunks
from adktrace.sidecar.storage.clickhouse.tombstones import wait_for_part_removal
from adktrace.sidecar.storage.shared_entries import EntryKind, SharedEntry, SharedEntryTable

_COLUMN_TYPES = {
    "kind": "LowCardinality(String)",
    "key": "String",
    "value": "String",
    "ttl_seconds": "Float64",
    "version": "UInt64",
    "initial_age_seconds": "Float64",
}


class ClickHouseEntryTable(SharedEntryTable):
    """The shared entries in `db`."""

    def __init__(self, db: Database) -> None:
        self._db = db

    @override
    def save_entries(self, entries: Sequence[SharedEntry]) -> None:
        self._db.insert_rows("shared_entries", _COLUMN_TYPES, entries)

    @override
    def load_entries(self, saved_within_seconds: float | None) -> list[SharedEntry]:
        is_recent = (
            t"1" if saved_within_seconds is None else t"saved_at >= toFloat64(now64(3)) - {saved_within_seconds}"
        )
        query = t"""
            SELECT kind, key, value, ttl_seconds, version, initial_age_seconds + toFloat64(now64(3)) - saved_at AS age
            FROM shared_entries FINAL
            WHERE {is_recent} AND age < ttl_seconds
        """
        return list(map(SharedEntry._make, self._db.fetch_rows(query)))

    @override
    def delete_entries(self, kind: EntryKind, substrings: Collection[str]) -> None:
        query = t"""
            SELECT DISTINCT SHA256(value) FROM shared_entries
            WHERE kind = {kind} AND multiSearchAny(value, {list(substrings)})
        """
        # ClickHouse retains the text of a deletion, so that must not contain `substrings`.
        for digests in split_into_chunks(self._db.fetch_column(query)):
            self._db.execute_statement(
                t"ALTER TABLE shared_entries DELETE WHERE SHA256(value) IN {digests:Array(FixedString(32))}"
            )
        wait_for_part_removal(self._db)
