"""Removal of binary data from text. For example, a tool's bytes reach a monitor as base64."""

import re
from base64 import b64decode

from adktrace.redaction.credentials import TRUNCATION_MARKER

BINARY = "<binary>"

_DATA_URL = re.compile(r"(?<=;base64,)[\w+/=%-]++", re.ASCII)
_LONG_BASE64 = re.compile(
    r"(?<![\w+/-])(?:[\w+/-]{60,76}+\r?\n){2,}+[\w+/-]*+=*+|(?<![\w+/-])[\w+/-]{200,}+=*+", re.ASCII
)
_BYTES_LITERAL = re.compile(r"""(?<![\w'"\\])b(['"])(?:(?!\1)[^\\\n]|\\.)*+\1?""")
_is_base64 = re.compile(rf"[\w+/-]{{8,}}+={{0,2}}{TRUNCATION_MARKER}?", re.ASCII).fullmatch
_MAGIC_NUMBERS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"%PDF", b"RIFF", b"PK\x03\x04", b"\x1f\x8b\x08", b"OggS")


def remove_binary(text: str) -> str:
    """Replace base64 data, data URL payloads and bytes literals in `text` with `BINARY`."""
    if _is_base64(text) and _is_encoded_file(text):
        return BINARY
    if ";base64," in text:
        text = _DATA_URL.sub(BINARY, text)
    if "\\x" in text:
        text = _BYTES_LITERAL.sub(lambda match: BINARY if "\\x" in match[0] else match[0], text)
    return (
        _LONG_BASE64.sub(lambda match: BINARY if _has_base64_letter_case(match[0]) else match[0], text)
        if len(text) > 120
        else text
    )


def _is_encoded_file(text: str) -> bool:
    """Return whether `text` is padded or starts with a magic number. Other short base64 may be an id."""
    header = b64decode(text[:8].replace("-", "+").replace("_", "/"))
    return header.startswith(_MAGIC_NUMBERS) or (text.endswith("=") and len(text) % 4 == 0)


def _has_base64_letter_case(candidate: str) -> bool:
    """Return whether `candidate` has the upper-case letters of base64, unlike a hash, a separator line or a path."""
    return sum(map(str.isupper, candidate[:200])) > 20 and not (
        candidate.isupper() and "AAAAAAAAAAAAAAAA" not in candidate
    )
