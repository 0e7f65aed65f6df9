"""Decompression of gzip, deflate and zstd data up to a size limit."""

import re
import zlib
from collections.abc import Callable
from compression import zstd
from functools import partial
from typing import Any

from adktrace.otlp.errors import BadRequestError, TooLargeError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_CHUNK_BYTES = 8 << 10
# The magic number of a frame, or of a skippable frame.
_ZSTD_SIGNATURE = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")


def is_zstd(data: bytes) -> bool:
    """Return whether `data` starts with a zstd frame."""
    return _ZSTD_SIGNATURE.match(data) is not None


def decompress_data(data: bytes, max_bytes: int) -> bytes:
    """Decompress `data` in the format of its signature. Raise TooLargeError once the result exceeds `max_bytes`."""
    create_stream: Callable[[], Any] = (
        zstd.ZstdDecompressor if is_zstd(data) else partial(zlib.decompressobj, _GZIP_OR_ZLIB)
    )
    parts, size, stream = [], 0, create_stream()
    try:
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            while chunk:
                if stream.eof:
                    # The data may consist of several gzip members or zstd frames.
                    stream = create_stream()
                if part := stream.decompress(chunk, max_bytes + 1 - size):
                    parts.append(part)
                chunk, size = stream.unused_data, size + len(part)
                if size > max_bytes:
                    raise TooLargeError(f"{max_bytes >> 20} MiB after decompression")
    except zlib.error, zstd.ZstdError:
        raise BadRequestError("The body is declared as compressed, but is not valid gzip, deflate or zstd.") from None
    if data and not stream.eof:
        raise BadRequestError("The compressed body is truncated.")
    return b"".join(parts)
