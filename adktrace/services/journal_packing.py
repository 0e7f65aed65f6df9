"""The packed form of journal entries, in which a record is its type followed by the values of all its fields.

`("tool", key, ToolRecord, result, None, None, True)` is the packed form of `("tool", key, ToolRecord(result))`. Most
journals are never read, and every retained object slows each later garbage collection. The runtime therefore writes
the records that every turn has in this form, and they are constructed only when they are read or serialized.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import islice
from typing import Any

from adktrace.services.journal import (
    JournalEntry,
    ModelRecord,
    PackedEntry,
    PartEnd,
    PartStart,
    RequestRecord,
    ToolRecord,
    TurnInput,
)

_FIELD_COUNTS: dict[type, int] = {
    record_type: len(fields(record_type))
    for record_type in (ModelRecord, PartEnd, PartStart, RequestRecord, ToolRecord, TurnInput)
}


def concatenate_entries(entries: Iterable[PackedEntry]) -> tuple[Any, ...]:
    """Return the items of all `entries` as one tuple."""
    items: list[Any] = []
    for entry in entries:
        items += entry
    return tuple(items)


def unpack_entries(entries: Iterable[tuple[Any, ...]]) -> list[JournalEntry]:
    """Return `entries` with their records constructed. Each may also be a result of `concatenate_entries`."""
    return [(kind, next(items), _read_value(next(items), items)) for items in map(iter, entries) for kind in items]


def _read_value(item: Any, items: Iterator[Any]) -> Any:
    if type(item) is type and item in _FIELD_COUNTS:
        return item(*[_read_value(field_item, items) for field_item in islice(items, _FIELD_COUNTS[item])])
    return item
