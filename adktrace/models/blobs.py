"""Conversion of a blob to content that the model's API accepts."""

import codecs
import re
from contextlib import suppress

from pydantic_ai.messages import BinaryContent

from adktrace.core.content import Blob
from adktrace.core.text import replace_surrogates
from adktrace.models.providers import Api

_COMMON_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", "application/pdf")
_MEDIA_TYPES_BY_API: dict[Api, tuple[str, ...]] = {
    "chat": (*_COMMON_MEDIA_TYPES, "image/gif", "audio/wav", "audio/mpeg"),
    "responses": (*_COMMON_MEDIA_TYPES, "image/gif"),
    "anthropic": (*_COMMON_MEDIA_TYPES, "image/gif"),
    "gemini": (*_COMMON_MEDIA_TYPES, "image/heic", "image/heif", "audio/", "video/"),
}
_MEDIA_TYPE_ALIASES = {"image/jpg": "image/jpeg", "audio/mp3": "audio/mpeg", "audio/x-wav": "audio/wav"}
_TEXT_TYPE_SUFFIXES = ("/json", "+json", "ndjson", "/xml", "+xml", "yaml", "/toml", "/sql", "/javascript")
# The types that browsers send for unrecognized text files, such as Markdown or logs, and for CSV files on Windows.
_AMBIGUOUS_MEDIA_TYPES = ("", "application/octet-stream", "application/vnd.ms-excel")


def to_user_content(blob: Blob, api: Api) -> str | BinaryContent:
    """Return `blob` as binary content if `api` accepts its type, otherwise as text or as a placeholder."""
    media_type = blob.mime_type.partition(";")[0].strip().lower()
    media_type = _MEDIA_TYPE_ALIASES.get(media_type, media_type)
    if blob.data and media_type.startswith(_MEDIA_TYPES_BY_API[api]):
        return BinaryContent(blob.data, media_type=media_type)
    label = replace_surrogates(f"Attachment {blob.name or 'without a name'}, {media_type}")
    has_text_type = media_type.startswith("text/") or media_type.endswith(_TEXT_TYPE_SUFFIXES)
    if has_text_type or (media_type in _AMBIGUOUS_MEDIA_TYPES and _is_decodable_text(blob)):
        return f"[{label}]\n{_decode_text(blob)}"
    # The blob stays in the history, so an error here would fail every later turn of the session.
    return f"[{label}, {len(blob.data)} bytes. You cannot read this file.]"


def _is_decodable_text(blob: Blob) -> bool:
    # The last character of the sample may be truncated.
    return not re.search("[\0\ufffd]", _decode_text(Blob(blob.data[:4096], blob.mime_type))[:-1])


def _decode_text(blob: Blob) -> str:
    """Decode `blob` by its byte order mark or its charset parameter, defaulting to UTF-8."""
    if blob.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return blob.data.decode("utf-16", errors="replace")
    charset_match = re.search(r'charset="?([\w-]+)', blob.mime_type, re.IGNORECASE)
    if charset_match and not blob.data.startswith(codecs.BOM_UTF8):
        with suppress(LookupError, ValueError):
            return replace_surrogates(blob.data.decode(charset_match[1]))
    return blob.data.decode("utf-8-sig", errors="replace")
