"""The full-text index `turn_text`.

A turn has several documents, whose row ids are its own row id followed by a slot number. Before SQLite 3.43, FTS5 can
delete a document only if it is given the document's tokens, so `turn_documents` stores them.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from compression import zstd
from itertools import batched
from zlib import crc32

import orjson

from adktrace.sidecar.storage.span_text import build_document
from adktrace.sidecar.storage.sqlite.frames import compress_frame
from adktrace.sidecar.storage.sqlite.sql import JSON_LIST, fetch_rows, fetch_value, insert_rows, to_json_list
from adktrace.sidecar.storage.sqlite.turn_rows import TurnRow
from adktrace.sidecar.storage.text_search import SearchTerm

TEXT_TABLES = ("turn_text", "turn_text_config", "turn_text_data", "turn_text_idx", "turn_documents", "text_sizes")

_SLOT_BITS = 20
_APPENDED_SLOTS = 1 << _SLOT_BITS - 1
_PAGES_PER_MERGE = 256
_MIN_COMPRESSED_LENGTH = 128
_MAX_REBUILT_PAGES = 32
_DOCUMENTS_PER_DELETE = 64
_MAX_DELETED_RATIO = 0.1
"""Of deleted to live documents, by size. Above it, all segments are merged."""

type Document = tuple[int, str]


def append_document(turn: TurnRow, texts: Iterable[str]) -> Document:
    """Return a further document of `turn`, which must be saved afterwards."""
    turn.document_count += 1
    return turn.row_id << _SLOT_BITS | turn.document_count % _APPENDED_SLOTS, build_document(texts)


def replace_trace_document(turn: TurnRow, trace_id: bytes, texts: Iterable[str]) -> Document:
    """Return the document that replaces the one of `turn` for `trace_id`. `turn` must be saved afterwards."""
    turn.document_count = turn.document_count or 1
    return turn.row_id << _SLOT_BITS | _APPENDED_SLOTS | crc32(trace_id) % _APPENDED_SLOTS, build_document(texts)


def save_documents(db: sqlite3.Connection, documents: Sequence[Document]) -> None:
    """Index `documents`, which replace those with the same row ids."""
    if not documents:
        return
    # FTS5 writes a new segment whenever a row id decreases.
    documents = sorted(dict(documents).items())
    _delete_selected(db, f"SELECT id FROM turn_documents WHERE id IN {JSON_LIST}", (id for id, _ in documents))
    rows = [(id, _compress_tokens(tokens)) for id, tokens in documents]
    insert_rows(db, "INSERT INTO turn_documents", rows)
    insert_rows(db, "INSERT INTO turn_text (rowid, text)", documents)
    db.execute("UPDATE text_sizes SET live_bytes = live_bytes + ?", [sum(len(stored) for _, stored in rows)])


def delete_documents(db: sqlite3.Connection, turn_row_ids: Iterable[int]) -> None:
    """Delete the documents of the turns with `turn_row_ids`."""
    query = f"""
        SELECT document.id FROM json_each(?) CROSS JOIN turn_documents AS document
        WHERE document.id >= value << {_SLOT_BITS} AND document.id < (value + 1) << {_SLOT_BITS}
    """
    _delete_selected(db, query, turn_row_ids)


def _delete_selected(db: sqlite3.Connection, id_query: str, keys: Iterable[int]) -> None:
    """Delete the documents whose row ids `id_query` returns for the JSON list of `keys`."""
    ids = sorted(id for (id,) in fetch_rows(db, id_query, [to_json_list(keys)]))
    for chunk in batched(ids, _DOCUMENTS_PER_DELETE, strict=False):
        condition, values = f"FROM turn_documents WHERE id IN {JSON_LIST}", [to_json_list(chunk)]
        rows = fetch_rows(db, f"SELECT id, tokens {condition}", values)
        commands = [("delete", id, _decompress_tokens(stored)) for id, stored in rows]
        insert_rows(db, "INSERT INTO turn_text (turn_text, rowid, text)", commands)
        db.execute(f"DELETE {condition}", values)
        db.execute(
            "UPDATE text_sizes SET live_bytes = live_bytes - :size, deleted_bytes = deleted_bytes + :size",
            {"size": sum(len(stored) for _, stored in rows)},
        )


def _compress_tokens(tokens: str) -> bytes | str:
    return tokens if len(tokens) < _MIN_COMPRESSED_LENGTH else compress_frame(tokens.encode())


def _decompress_tokens(stored: bytes | str) -> str:
    return stored if isinstance(stored, str) else zstd.decompress(stored).decode()


def find_matching_rows(db: sqlite3.Connection, term: SearchTerm) -> list[int]:
    """Return the row id of the turn of each document that contains `term`, in ascending order."""
    # Tokens contain no quotation mark, so the quoted string is never FTS5 syntax.
    phrase = f'"{term.tokens}"{"*" if term.is_prefix else ""}'
    query = f"SELECT json_group_array(rowid >> {_SLOT_BITS}) FROM turn_text(?)"
    return sorted(orjson.loads(fetch_value(db, query, phrase)))


def reclaim_index_space(db: sqlite3.Connection) -> bool:
    """Continue a merge, or start one if the index has too many deleted documents. Return whether any work was done."""
    is_due = fetch_value(db, "SELECT deleted_bytes > ? * live_bytes FROM text_sizes", _MAX_DELETED_RATIO)
    return merge_segments(db) or bool(is_due and merge_segments(db, is_forced=True))


def merge_segments(db: sqlite3.Connection, is_forced: bool = False) -> bool:
    """Do a bounded amount of merging, which removes the tokens of deleted documents. Return whether any was done.

    With `is_forced`, start to merge all segments. Otherwise, continue a merge or start one that FTS5 considers due.
    """
    if is_forced:
        db.execute("UPDATE text_sizes SET deleted_bytes = 0")
        # FTS5 is certain to drop deletion markers, which contain tokens, only if the segments are on several levels.
        # A new segment ensures that, unless the index is so small that FTS5 moves all of it to the same level.
        if not fetch_value(db, f"SELECT 1 FROM turn_text_data LIMIT 1 OFFSET {_MAX_REBUILT_PAGES}"):
            _rebuild_index(db)
            return False
        _add_empty_segment(db)
    change_count = db.total_changes
    page_count = -_PAGES_PER_MERGE if is_forced else _PAGES_PER_MERGE
    db.execute("INSERT INTO turn_text (turn_text, rank) VALUES ('merge', ?)", (page_count,))
    return db.total_changes - change_count > 1


def _rebuild_index(db: sqlite3.Connection) -> None:
    db.execute("INSERT INTO turn_text (turn_text) VALUES ('delete-all')")
    rows = fetch_rows(db, "SELECT id, tokens FROM turn_documents")
    insert_rows(db, "INSERT INTO turn_text (rowid, text)", sorted((id, _decompress_tokens(data)) for id, data in rows))


def _add_empty_segment(db: sqlite3.Connection) -> None:
    db.execute("INSERT INTO turn_text (rowid, text) VALUES (0, '0')")
    db.execute("INSERT INTO turn_text (turn_text, rowid, text) VALUES ('delete', 0, '0')")
    # A savepoint makes FTS5 write its pending changes.
    db.execute("SAVEPOINT flush_text")
    db.execute("RELEASE flush_text")
