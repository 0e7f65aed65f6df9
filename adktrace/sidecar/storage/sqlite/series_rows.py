"""The `series` table: cumulative metrics, committed together with the spans that they count."""

import sqlite3

import orjson

from adktrace.metrics.aggregation import Series, SeriesChanges
from adktrace.metrics.definitions import METRICS
from adktrace.sidecar.storage.sqlite.database import UnreadableRowError
from adktrace.sidecar.storage.sqlite.sql import fetch_value, insert_rows


def load_series(db: sqlite3.Connection) -> list[Series]:
    """Return every stored series. Raise UnreadableRowError if one cannot be decoded."""
    # One result row holds all series, so a scrape does not reacquire the GIL once for each.
    rows = fetch_value(db, "SELECT group_concat('[' || name || ',' || state || ']') FROM series") or ""
    try:
        return [
            Series(METRICS[metric], tuple(labels), created, updated, evicted, int(total), buckets, dict(exemplars))
            for (metric, labels, evicted), (created, updated, total, buckets, exemplars) in orjson.loads(f"[{rows}]")
        ]
    except LookupError, TypeError, ValueError:
        raise UnreadableRowError("the series table cannot be decoded") from None


def save_series(db: sqlite3.Connection, changes: SeriesChanges) -> None:
    """Delete the removed series of `changes`, and write the updated ones."""
    db.executemany("DELETE FROM series WHERE name = ?", [(_encode_key(series),) for series in changes.removed])
    rows = [(_encode_key(series), _encode_state(series)) for series in changes.updated]
    insert_rows(db, "INSERT INTO series", rows, "ON CONFLICT DO UPDATE SET state = excluded.state")


def _encode_key(series: Series) -> str:
    return orjson.dumps((series.metric.name, series.labels, series.evicted)).decode()


def _encode_state(series: Series) -> str:
    # The total is a string, because a sum of nanoseconds can exceed 64 bits.
    state = (series.created, series.updated, str(series.total), series.buckets, list(series.exemplars.items()))
    return orjson.dumps(state).decode()
