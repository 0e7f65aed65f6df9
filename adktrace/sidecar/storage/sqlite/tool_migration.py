"""The part of format 2 that gives tool calls exact times, and failures their raising location and codes."""

import sqlite3
from collections.abc import Iterator
from compression import zstd
from contextlib import suppress

import orjson

from adktrace.otlp.requests import read_span, split_request
from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.sidecar.parser import parse_first_party_record
from adktrace.sidecar.storage.error_codes import find_error_codes
from adktrace.sidecar.storage.span_fields import get_raising_location
from adktrace.sidecar.storage.sqlite.tool_call_rows import ToolCallRows


def index_tool_calls(db: sqlite3.Connection) -> None:
    """Fill `tool_calls` and the new columns of `tool_failures` from the spans that `db` stored in format 1."""
    db.create_function("find_error_codes", 1, find_error_codes)
    db.execute("UPDATE tool_failures SET codes = find_error_codes(message)")
    for position, records_blob, request in db.execute("SELECT id, foreign_facts, request FROM batches ORDER BY id"):
        rows = ToolCallRows(position)
        # A corrupt batch is reported when a query reads it, and must not prevent the upgrade.
        with suppress(zstd.ZstdError):
            for span, record in _read_tool_calls(records_blob, request):
                rows.add_call(span, record)
                if record.outcome == "error" and span.start_ns < 2**63:
                    db.execute(
                        "UPDATE tool_failures SET location = ? WHERE (service, tool, time_ns, span_id) = (?, ?, ?, ?)",
                        (get_raising_location(span), span.service, record.tool, span.start_ns, span.span_id),
                    )
        rows.save_times(db)


def _read_tool_calls(records_blob: bytes | None, request: bytes) -> Iterator[tuple[Span, StepRecord]]:
    stored_records = orjson.loads(zstd.decompress(records_blob)) if records_blob else {}
    raw_spans = ((source, raw) for source, group in split_request(zstd.decompress(request)) for raw in group)
    for index, (source, raw) in enumerate(raw_spans):
        stored_fields = stored_records.get(str(index))
        if stored_fields is None and b"tool" not in raw:
            continue
        span, _ = read_span(source, raw)
        record = StepRecord.from_stored_fields(stored_fields, "") if stored_fields else parse_first_party_record(span)
        if record is not None and record.step == "tool" and record.counted:
            yield span, record
