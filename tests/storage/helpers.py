"""Writes to a store and reads it back through the protocols, in forms that are easy to compare."""

import sqlite3
import subprocess
import time
from compression import zstd
from contextlib import closing
from itertools import batched

import pytest

from adktrace.metrics.exposition import build_families
from adktrace.otlp.requests import join_request
from adktrace.sidecar.storage.base import Store
from adktrace.sidecar.storage.clickhouse.span_rows import fetch_span_rows
from tests.support.spans import TurnSpans, build_request, decode_spans


class FakeClock:
    def __init__(self):
        # ClickHouse applies a TTL by its own clock, so this one must not be behind it.
        self.now = float(max(1_800_000_000, int(time.time()) + 86_400))

    def __call__(self):
        return self.now


def build_turn_spans(rng, turn_count):
    """Return the spans of `turn_count` turns, 8 for each."""
    return [span for _ in range(turn_count) for span in TurnSpans(rng).add_typical_steps().spans]


def write_spans(store, spans, **source):
    return store.write_request(build_request(spans, **source)).result()


def get_samples(store):
    families = build_families(store.load_series() if is_sidecar_store(store) else [])
    return {
        (sample.name, frozenset(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
    }


def sum_samples(store, name, **labels):
    return sum(
        value
        for (sample_name, sample_labels), value in get_samples(store).items()
        if sample_name == f"adktrace_{name}" and sample_labels >= labels.items()
    )


def find_turn(store, id):
    turns = store.find_turns(id)
    return turns[0] if turns else None


# A server's store has no agent metrics and no forwarding log.
sidecar_store_only = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


def is_sidecar_store(store):
    """Return whether `store` also has agent metrics and a forwarding log, which a server's store does not."""
    return Store in type(store).__mro__


def read_stored_requests(store):
    if is_sidecar_store(store):
        return [batch.request for batch in store.read_batches(0, 10**6)]
    rows = fetch_span_rows(store.database, t"kind != 'report'")
    groups = [(row.parsed.source, [row.parsed.raw]) for row in rows]
    return [join_request(chunk) for chunk in batched(groups, 20, strict=False)]


def read_stored_spans(store):
    return [span for request in read_stored_requests(store) for span in decode_spans(request)]


def assert_stored_spans(store, expected_spans):
    """Check that `store` has exactly `expected_spans`, in that order if it has a forwarding log."""
    spans = [span for span in read_stored_spans(store) if span.span_id]
    if not is_sidecar_store(store):
        spans, expected_spans = (sorted(part, key=lambda span: span.span_id) for part in (spans, expected_spans))
    assert spans == expected_spans


def read_recoverable_bytes(directory):
    """Return the files of a SQLite store, which may be open, followed by every decompressed value of its tables."""
    # Closing spans.db in this process would release the locks of an open store.
    parts = [subprocess.run(["cat", *directory.iterdir()], capture_output=True, check=True).stdout]
    with closing(sqlite3.connect(f"file:{directory}/spans.db?mode=ro", uri=True)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        for (table,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage").fetchall():
            blobs = [cell for row in db.execute(f"SELECT * FROM {table}") for cell in row if isinstance(cell, bytes)]
            parts += [zstd.decompress(blob) for blob in blobs if blob.startswith(b"\x28\xb5\x2f\xfd")]
    return b"".join(parts)


def corrupt_stored_batch(directory, position):
    """Flip one bit in the middle of the batch at `position` of a closed SQLite store."""
    with closing(sqlite3.connect(directory / "spans.db")) as db, db:
        [(request,)] = db.execute("SELECT request FROM batches WHERE id = ?", (position,))
        corrupted = bytearray(request)
        corrupted[len(corrupted) // 2] ^= 1
        db.execute("UPDATE batches SET request = ? WHERE id = ?", (corrupted, position))
