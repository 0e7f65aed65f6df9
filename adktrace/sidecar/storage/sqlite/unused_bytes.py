"""Overwrites the bytes of the database file that no row uses.

`secure_delete` misses two kinds of old data: copies of cells that rebalancing leaves between a page's cell pointers and
its cells, and the end of a reused overflow page. VACUUM removes both, but blocks all writes while it copies the whole
database. The layouts below are specified in https://sqlite.org/fileformat2.html. Only bytes that SQLite never reads are
changed, so an interrupted write or a concurrent reader is harmless.
"""

import os
import sqlite3
import struct
from collections.abc import Iterator
from typing import NamedTuple

from adktrace.sidecar.storage.sqlite.database import PAGE_SIZE, Database, roll_back_transaction
from adktrace.sidecar.storage.sqlite.retention import release_free_pages
from adktrace.sidecar.storage.sqlite.sql import fetch_value

_PAGES_PER_PASS = 2048

_FILE_HEADER_BYTES = 100
_LOCK_PAGE = (1 << 30) // PAGE_SIZE + 1
_POINTER_MAP_ENTRY = struct.Struct(">BI")
_POINTER_MAP_INTERVAL = PAGE_SIZE // _POINTER_MAP_ENTRY.size + 1
_ROOT_PAGE, _FIRST_OVERFLOW_PAGE, _LATER_OVERFLOW_PAGE, _CHILD_PAGE = 1, 3, 4, 5
_INTERIOR_INDEX, _INTERIOR_TABLE, _LEAF_TABLE = 2, 5, 13
_OVERFLOW_CAPACITY = PAGE_SIZE - 4
_MIN_LOCAL_BYTES = (PAGE_SIZE - 12) * 32 // 255 - 23


class _PageHeader(NamedTuple):
    page_type: int
    first_freeblock: int
    cell_count: int
    content_start: int
    pointers_start: int


def zero_unused_bytes(database: Database, last_page: int) -> int | None:
    """Empty the WAL, and zero the unused bytes of a bounded number of pages that end at `last_page`.

    Only the writer may call it, outside any transaction. Passes run from the end of the file to its start, because
    shrinking the file moves pages in that direction.

    Returns:
        The `last_page` of the next pass, which is 0 when all pages are done. None if a reader keeps the WAL in use.
    """
    db = database.write_connection
    if fetch_value(db, "PRAGMA page_size") != PAGE_SIZE or not fetch_value(db, "PRAGMA auto_vacuum"):
        raise sqlite3.OperationalError("another program has changed the page_size or auto_vacuum of spans.db")
    # Free pages keep their content until they are released.
    if release_free_pages(database, is_ingesting=False):
        return last_page
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    db.execute("BEGIN IMMEDIATE")
    try:
        # With an empty WAL and the write lock, the file is current and cannot change.
        if database.get_wal_size():
            return None
        last_page = min(last_page, fetch_value(db, "PRAGMA page_count"))
        next_page = max(last_page - _PAGES_PER_PASS, 0)
        _zero_pages(database.file_descriptor, range(next_page + 1, last_page + 1))
        return next_page
    finally:
        roll_back_transaction(db)
        # The writer would write cached pages back with their old bytes.
        db.execute("PRAGMA shrink_memory")


def _zero_pages(descriptor: int, page_numbers: range) -> None:
    is_changed = False
    for number in page_numbers:
        if number in (_LOCK_PAGE, _get_pointer_map_page(number)):
            continue
        page = _read_page(descriptor, number)
        for start, end in _find_unused_ranges(descriptor, number, page):
            if start < end <= PAGE_SIZE and page.count(0, start, end) < end - start:
                os.pwrite(descriptor, bytes(end - start), (number - 1) * PAGE_SIZE + start)
                is_changed = True
    if is_changed:
        os.fsync(descriptor)


def _find_unused_ranges(descriptor: int, number: int, page: bytes) -> Iterator[tuple[int, int]]:
    role, parent = (_ROOT_PAGE, 0) if number == 1 else _read_pointer_map_entry(descriptor, number)
    if role in (_ROOT_PAGE, _CHILD_PAGE):
        header = _parse_page_header(page, number)
        yield header.pointers_start + 2 * header.cell_count, header.content_start
        offset = header.first_freeblock
        while offset:
            next_offset, size = struct.unpack_from(">HH", page, offset)
            yield offset + 4, offset + size
            offset = next_offset if next_offset > offset else 0
    elif role in (_FIRST_OVERFLOW_PAGE, _LATER_OVERFLOW_PAGE) and not any(page[:4]):
        # This is the last page of a chain. Only the cell that owns the chain tells how much of it is used.
        while role == _LATER_OVERFLOW_PAGE:
            number, (role, parent) = parent, _read_pointer_map_entry(descriptor, parent)
        for first_page, overflow_bytes in _list_overflows(_read_page(descriptor, parent), parent):
            if first_page == number:
                yield 4 + (overflow_bytes % _OVERFLOW_CAPACITY or _OVERFLOW_CAPACITY), PAGE_SIZE


def _list_overflows(page: bytes, number: int) -> Iterator[tuple[int, int]]:
    """Yield the first overflow page and the overflowing byte count of each cell of `page` that has an overflow."""
    header = _parse_page_header(page, number)
    is_table = header.page_type == _LEAF_TABLE
    max_local_bytes = PAGE_SIZE - 35 if is_table else (PAGE_SIZE - 12) * 64 // 255 - 23
    for offset in struct.unpack_from(f">{header.cell_count}H", page, header.pointers_start):
        payload_bytes, start = _parse_varint(page, offset + 4 if header.page_type == _INTERIOR_INDEX else offset)
        if payload_bytes > max_local_bytes:
            if is_table:
                _, start = _parse_varint(page, start)
            local_bytes = _MIN_LOCAL_BYTES + (payload_bytes - _MIN_LOCAL_BYTES) % _OVERFLOW_CAPACITY
            if local_bytes > max_local_bytes:
                local_bytes = _MIN_LOCAL_BYTES
            yield struct.unpack_from(">I", page, start + local_bytes)[0], payload_bytes - local_bytes


def _parse_page_header(page: bytes, number: int) -> _PageHeader:
    start = _FILE_HEADER_BYTES if number == 1 else 0
    page_type, first_freeblock, cell_count, content_start = struct.unpack_from(">BHHH", page, start)
    size = 12 if page_type in (_INTERIOR_INDEX, _INTERIOR_TABLE) else 8
    return _PageHeader(page_type, first_freeblock, cell_count, content_start, start + size)


def _parse_varint(page: bytes, offset: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset`, and the offset after it."""
    value = 0
    for index in range(offset, offset + 8):
        value = value << 7 | page[index] & 0x7F
        if page[index] < 0x80:
            return value, index + 1
    return value << 8 | page[offset + 8], offset + 9


def _get_pointer_map_page(number: int) -> int:
    map_page = (number - 2) // _POINTER_MAP_INTERVAL * _POINTER_MAP_INTERVAL + 2
    return map_page + (map_page == _LOCK_PAGE)


def _read_pointer_map_entry(descriptor: int, number: int) -> tuple[int, int]:
    """Return the role and the parent of the page `number`."""
    map_page = _get_pointer_map_page(number)
    offset = (map_page - 1) * PAGE_SIZE + (number - map_page - 1) * _POINTER_MAP_ENTRY.size
    return _POINTER_MAP_ENTRY.unpack(os.pread(descriptor, _POINTER_MAP_ENTRY.size, offset))


def _read_page(descriptor: int, number: int) -> bytes:
    return os.pread(descriptor, PAGE_SIZE, (number - 1) * PAGE_SIZE)
