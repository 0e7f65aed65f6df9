"""Looks up the span ids that a trace already has, at a cost that does not grow with the trace.

A segment (a row of `pieces`) lists the spans of one trace and turn in one batch. Most traces have few segments, which
are read in full. The older segments of a longer trace are indexed in `long_traces`.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence

from adktrace.otlp.span import Span
from adktrace.sidecar.storage.sqlite.ids import split_ids
from adktrace.sidecar.storage.sqlite.sql import execute_in, insert_rows

UNINDEXED_SEGMENTS = 16
"""This many of a trace's newest segments stay unindexed, so a trace with fewer needs no index lookup."""


class LongTraceSpanIds:
    """The span ids of the long trace `trace_id`. Of the indexed ids, it contains only those in `arriving_ids`."""

    def __init__(self, db: sqlite3.Connection, trace_id: bytes, arriving_ids: set[bytes]) -> None:
        self._db, self._trace_id = db, trace_id
        self._cached_ids = set(self._find_indexed_ids(arriving_ids))

    def __contains__(self, span_id: object) -> bool:
        return span_id in self._cached_ids

    def add(self, span_id: bytes) -> None:
        """Add `span_id` in memory, like `set.add`."""
        self._cached_ids.add(span_id)

    def update(self, span_ids: Iterable[bytes]) -> None:
        """Add `span_ids` in memory, like `set.update`."""
        self._cached_ids.update(span_ids)

    def _find_indexed_ids(self, span_ids: Iterable[bytes]) -> list[bytes]:
        keys = [self._trace_id + span_id for span_id in span_ids]
        return [key[16:] for (key,) in execute_in(self._db, "SELECT key FROM long_traces WHERE key", keys)]


def load_stored_span_ids(
    db: sqlite3.Connection, arriving: Sequence[Span]
) -> defaultdict[bytes, set[bytes] | LongTraceSpanIds]:
    """Return the stored span ids of each trace of `arriving`. It updates the index, so only the writer may call it."""
    segments_by_trace: defaultdict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
    query = "SELECT trace_id, id, span_ids FROM pieces WHERE indexed = 0 AND trace_id"
    for trace_id, row_id, span_ids in execute_in(db, query, {span.trace_id for span in arriving}):
        segments_by_trace[trace_id].append((row_id, span_ids))
    stored_ids: defaultdict[bytes, set[bytes] | LongTraceSpanIds] = defaultdict(set)
    for trace_id, segments in segments_by_trace.items():
        if len(segments) >= UNINDEXED_SEGMENTS:
            arriving_ids = {span.span_id for span in arriving if span.trace_id == trace_id}
            stored_ids[trace_id] = LongTraceSpanIds(db, trace_id, arriving_ids)
        stored_ids[trace_id].update(split_ids(b"".join([span_ids for _, span_ids in segments]), 8))
        if len(segments) >= 2 * UNINDEXED_SEGMENTS:
            _index_segments(db, trace_id, sorted(segments)[:-UNINDEXED_SEGMENTS])
    return stored_ids


def unindex_segments(db: sqlite3.Connection, before_id: int) -> None:
    """Delete the index entries of the segments with an id below `before_id`. Call it before deleting those."""
    segments = db.execute("SELECT trace_id, span_ids FROM pieces WHERE id < ? AND indexed", (before_id,))
    keys = [trace_id + span_id for trace_id, span_ids in segments for span_id in split_ids(span_ids, 8)]
    execute_in(db, "DELETE FROM long_traces WHERE key", keys)


def _index_segments(db: sqlite3.Connection, trace_id: bytes, segments: Sequence[tuple[int, bytes]]) -> None:
    keys = [(trace_id + span_id,) for _, span_ids in segments for span_id in split_ids(span_ids, 8)]
    insert_rows(db, "INSERT OR IGNORE INTO long_traces", keys)
    execute_in(db, "UPDATE pieces SET indexed = 1 WHERE id", [row_id for row_id, _ in segments])
