"""Encodes ids for storage and for the `lookups` index."""

from collections.abc import Collection
from zlib import crc32

import orjson

PARTITION_BITS = 12
"""A partition of `lookups` (column `era`) covers 2**PARTITION_BITS consecutive turn rows."""


def pack_id(id: str) -> bytes | str:
    """Return `id` as 16 bytes if it is 32 lowercase hexadecimal digits, and otherwise unchanged."""
    if len(id) == 32:
        try:
            packed = bytes.fromhex(id)
        except ValueError:
            return id
        if packed.hex() == id:
            return packed
    return id


def unpack_id(packed: bytes | str) -> str:
    """Reverse `pack_id`."""
    return packed.hex() if isinstance(packed, bytes) else packed


def pack_ids(ids: Collection[str]) -> bytes | str:
    """Return `ids` as 16 bytes if it is one packable id, and otherwise as a sorted JSON array."""
    if len(ids) == 1 and isinstance(packed := pack_id(*ids), bytes):
        return packed
    return orjson.dumps(sorted(ids)).decode()


def unpack_ids(packed: bytes | str) -> set[str]:
    """Reverse `pack_ids`."""
    return {packed.hex()} if isinstance(packed, bytes) else set(orjson.loads(packed))


def split_ids(concatenated: bytes, id_size: int) -> list[bytes]:
    """Split `concatenated` into ids of `id_size` bytes."""
    return [concatenated[start : start + id_size] for start in range(0, len(concatenated), id_size)]


def compute_checksum(*parts: str) -> int:
    """Return a 32-bit index key for `parts`. Keys can collide, so a lookup must verify the rows that it finds."""
    return crc32("\0".join(parts).encode(errors="replace")) - 2**31
