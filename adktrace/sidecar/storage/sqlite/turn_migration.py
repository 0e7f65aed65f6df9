"""The part of format 2 that gives turns their labels, tool outcomes, cached tokens and search documents."""

import sqlite3
from collections import defaultdict
from compression import zstd
from contextlib import suppress

from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.span_labels import collect_labels, limit_labels
from adktrace.sidecar.storage.span_text import extract_texts
from adktrace.sidecar.storage.sqlite.batches import read_trace_spans
from adktrace.sidecar.storage.sqlite.label_rows import save_labels
from adktrace.sidecar.storage.sqlite.text_index import append_document, save_documents
from adktrace.sidecar.storage.sqlite.turn_rows import encode_tool_outcomes, load_turns
from adktrace.sidecar.storage.turn_summary import Turn


def index_turns(db: sqlite3.Connection) -> None:
    """Fill the new columns of `turns`, and `turn_text`, from the spans that `db` stored in format 1."""
    db.execute("UPDATE turns SET tool_outcomes = '[]' WHERE tool_calls")
    for (position,) in db.execute("SELECT id FROM batches ORDER BY id").fetchall():
        spans_by_turn: defaultdict[str, list[ParsedSpan]] = defaultdict(list)
        # A corrupt batch is reported when a query reads it, and must not prevent the upgrade.
        with suppress(zstd.ZstdError):
            for parsed in read_trace_spans(db, position, None):
                spans_by_turn[parsed.record.turn_id if parsed.record else parsed.span.trace_id.hex()].append(parsed)
        _index_spans(db, spans_by_turn)


def _index_spans(db: sqlite3.Connection, spans_by_turn: dict[str, list[ParsedSpan]]) -> None:
    turns, documents = list(load_turns(db, spans_by_turn).values()), []
    for turn in turns:
        spans, addition = spans_by_turn[turn.turn_id], Turn(turn.turn_id, 0)
        for parsed in spans:
            if (record := parsed.record) and record.counted and record.step in ("model", "tool"):
                addition.add_call(record)
        turn.tool_outcomes |= {pair for pair in addition.tool_outcomes if pair[0] in turn.tools}
        turn.cache_read_tokens += addition.cache_read_tokens
        steps = (parsed.span for parsed in spans if parsed.record and parsed.span.service == turn.service)
        turn.labels = limit_labels(collect_labels((parsed.span for parsed in spans), steps) | turn.labels)
        if texts := [text for parsed in spans for text in extract_texts(parsed, turn)]:
            documents.append(append_document(turn, texts))
    save_documents(db, documents)
    labels_ids = save_labels(db, [turn.labels for turn in turns], max((turn.row_id for turn in turns), default=0))
    db.executemany(
        "UPDATE turns SET labels_id = ?, tool_outcomes = ?, cache_read_tokens = ?, document_count = ? WHERE id = ?",
        [
            (labels_id, encode_tool_outcomes(turn), turn.cache_read_tokens, turn.document_count, turn.row_id)
            for turn, labels_id in zip(turns, labels_ids, strict=True)
        ],
    )
