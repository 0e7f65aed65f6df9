"""The `batches` table: compressed OTLP requests. Format 1 stored third-party step records beside them."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from compression import zstd
from itertools import groupby
from operator import attrgetter

import orjson

from adktrace.otlp.messages import ShallowSpan
from adktrace.otlp.requests import Source, join_request, read_span, split_request
from adktrace.semconv.attributes import TRANSLATION
from adktrace.semconv.step_record import StepRecord
from adktrace.sidecar.parser import ParsedSpan, parse_stored_span
from adktrace.sidecar.storage.base import SpanBatch
from adktrace.sidecar.storage.sqlite.frames import compress_frame
from adktrace.sidecar.storage.sqlite.sql import execute_in, fetch_value, get_last_id

_TRACE_ID_FIELD_PREFIX = b"\n\x10"
_EMPTY_SOURCE = Source(b"", b"", b"", b"", "", "", "")


def save_batch(db: sqlite3.Connection, position: int, spans: Sequence[ParsedSpan], arrived_at: float) -> None:
    """Store `spans` as one batch whose last span has `position`."""
    by_source = groupby(spans, attrgetter("source"))
    request = join_request((source, [parsed.raw for parsed in group]) for source, group in by_source)
    third_party_records = {
        str(index): parsed.record.to_stored_fields()
        for index, parsed in enumerate(spans)
        if not parsed.is_first_party and parsed.record and TRANSLATION not in parsed.span.attributes
    }
    records_blob = _compress_records(third_party_records)
    db.execute(
        "INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)",
        (position, len(spans), arrived_at, get_last_id(db, "turns"), records_blob, compress_frame(request)),
    )


def read_batches(db: sqlite3.Connection, after_position: int, limit: int) -> list[SpanBatch]:
    """Return up to `limit` decompressed batches that end after `after_position`."""
    query = "SELECT id, spans, arrived, request FROM batches WHERE id > ? ORDER BY id LIMIT ?"
    return [
        SpanBatch(position, span_count, arrived_at, zstd.decompress(request))
        for position, span_count, arrived_at, request in db.execute(query, (after_position, limit)).fetchall()
    ]


def read_trace_spans(db: sqlite3.Connection, position: int, trace_ids: Set[bytes] | None) -> Iterator[ParsedSpan]:
    """Yield the spans of `trace_ids` in the batch at `position`. None selects all that are not erased."""
    query = "SELECT foreign_facts, request FROM batches WHERE id = ?"
    records_blob, request = db.execute(query, (position,)).fetchone()
    third_party_records = orjson.loads(zstd.decompress(records_blob)) if records_blob else {}
    index = -1
    for source, raw_spans in split_request(zstd.decompress(request)):
        for raw in raw_spans:
            index += 1
            # The trace id is almost always the first field, so spans of other traces need no parsing.
            trace_id = raw[2:18] if raw[:2] == _TRACE_ID_FIELD_PREFIX else ShallowSpan.FromString(raw).trace_id
            if not raw or (trace_ids is not None and trace_id not in trace_ids):
                continue
            span, _ = read_span(source, raw)
            if (stored_fields := third_party_records.get(str(index))) is not None:
                yield ParsedSpan(source, raw, span, StepRecord.from_stored_fields(stored_fields, trace_id.hex()), False)
            else:
                yield parse_stored_span(source, raw, span)


def load_trace_spans(
    db: sqlite3.Connection, trace_ids: Set[bytes]
) -> tuple[defaultdict[bytes, list[ParsedSpan]], dict[bytes, int]]:
    """Return, by trace id, the stored spans of `trace_ids` and the position of each trace's first batch."""
    spans: defaultdict[bytes, list[ParsedSpan]] = defaultdict(list)
    first_positions: dict[bytes, int] = {}
    for position in sorted({row[0] for row in execute_in(db, "SELECT batch FROM pieces WHERE trace_id", trace_ids)}):
        for parsed in read_trace_spans(db, position, trace_ids):
            spans[parsed.span.trace_id].append(parsed)
            first_positions.setdefault(parsed.span.trace_id, position)
    return spans, first_positions


def erase_batch_spans(db: sqlite3.Connection, position: int, keys: Set[bytes]) -> None:
    """Empty the spans of the batch at `position` whose trace id and span id, concatenated, are in `keys`."""
    query = "SELECT foreign_facts, request FROM batches WHERE id = ?"
    records_blob, request = db.execute(query, (position,)).fetchone()
    third_party_records = orjson.loads(zstd.decompress(records_blob)) if records_blob else {}
    groups, index = [], 0
    for source, raw_spans in split_request(zstd.decompress(request)):
        retained_spans = []
        for raw in raw_spans:
            message = ShallowSpan.FromString(raw)
            if is_erased := message.trace_id + message.span_id in keys:
                third_party_records.pop(str(index), None)
            retained_spans.append(b"" if is_erased else raw)
            index += 1
        groups.append((source if any(retained_spans) else _EMPTY_SOURCE, retained_spans))
    db.execute(
        "UPDATE batches SET foreign_facts = ?, request = ? WHERE id = ?",
        (_compress_records(third_party_records), compress_frame(join_request(groups)), position),
    )


def get_start_position(db: sqlite3.Connection) -> int:
    """Return the number of spans that retention has deleted."""
    position = fetch_value(db, "SELECT id - spans FROM batches ORDER BY id LIMIT 1")
    return get_end_position(db) if position is None else int(position)


def get_end_position(db: sqlite3.Connection) -> int:
    """Return the number of spans ever stored."""
    return get_last_id(db, "batches")


def get_batch_remainder(db: sqlite3.Connection, after_position: int) -> tuple[int, int]:
    """Return the next batch's position and its span count after `after_position`, which is 0 without such a batch."""
    query = "SELECT id, min(spans, id - :after) FROM batches WHERE id > :after ORDER BY id LIMIT 1"
    return db.execute(query, {"after": after_position}).fetchone() or (after_position, 0)


def find_batch_positions(db: sqlite3.Connection, trace_ids: Collection[bytes], before_position: int) -> list[int]:
    """Return the sorted positions of the batches that contain `trace_ids` and start before `before_position`."""
    query = "SELECT batch, batch - spans + 1 FROM pieces JOIN batches ON batches.id = batch WHERE trace_id"
    return sorted({position for position, start in execute_in(db, query, trace_ids) if start < before_position})


def _compress_records(records: Mapping[str, object]) -> bytes | None:
    return compress_frame(orjson.dumps(records)) if records else None
