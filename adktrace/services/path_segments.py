"""Encoding of any string as one path segment that is valid on every file system and object store."""

import re
from hashlib import sha256

MAX_SEGMENT_LENGTH = 128

# Uppercase letters are escaped because some file systems are case-insensitive. Windows reserves device names.
_UNSAFE_BYTE = re.compile(rb"[^a-z0-9_.@-]|\A[.-]|\.\Z|\A(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|\Z)).")
_ESCAPE_SEQUENCE = re.compile(rb"=([0-9a-f]{2})")
_EMPTY_SEGMENT = "="
_TRUNCATION_MARKER = "=="


def encode_segment(text: str) -> str:
    """Return a segment that is unique to `text`. Lowercase ASCII names are unchanged."""
    data = text.encode(errors="surrogatepass")
    segment = _UNSAFE_BYTE.sub(lambda match: b"=%02x" % match[0][0], data[: MAX_SEGMENT_LENGTH + 1]).decode()
    if len(segment) > MAX_SEGMENT_LENGTH:
        suffix = _TRUNCATION_MARKER + sha256(data).hexdigest()
        return segment[: MAX_SEGMENT_LENGTH - len(suffix)] + suffix
    return segment or _EMPTY_SEGMENT


def decode_segment(segment: str) -> str | None:
    """Return the string that `segment` encodes, or None if `segment` was truncated."""
    if _TRUNCATION_MARKER in segment:
        return None
    if segment == _EMPTY_SEGMENT:
        return ""
    data = _ESCAPE_SEQUENCE.sub(lambda match: bytes([int(match[1], 16)]), segment.encode())
    return data.decode(errors="surrogatepass")
