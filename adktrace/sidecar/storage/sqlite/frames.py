"""Compresses stored values as Zstandard frames."""

from compression import zstd

# SQLite does not detect a changed byte, and a changed span must not be shown or forwarded, so frames have a checksum.
# The compressor is thread-safe, and reusing it avoids allocating its tables for every frame.
_compressor = zstd.ZstdCompressor(
    options={zstd.CompressionParameter.compression_level: 2, zstd.CompressionParameter.checksum_flag: 1}
)


def compress_frame(data: bytes) -> bytes:
    """Return `data` as one complete frame."""
    return _compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)
