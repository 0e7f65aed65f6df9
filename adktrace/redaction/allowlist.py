"""The allowlist that decides which attributes of third-party spans are retained, and in what form."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Any

from adktrace.redaction.attribute_keys import KeyKind, classify_key
from adktrace.redaction.credentials import MASK, is_secret, mask_credentials, mask_value
from adktrace.redaction.sql import is_sql, remove_sql_literals
from adktrace.redaction.third_party_spans import scrub_message, scrub_stack
from adktrace.semconv.values import MAX_TEXT_LENGTH

DROP = sentinel("DROP")
"""Returned instead of a value if the attribute must be removed."""

MAX_IDENTIFIER_LENGTH = 128
MAX_NAME_WORDS = 8

# MLflow encodes every value as JSON, so an identifier may be quoted.
_IDENTIFIER = re.compile(r'(?P<quote>"?)(?P<text>(?:[\w-](?:[\w.:+-]|/(?!/))*+)?)(?P=quote)', re.ASCII)
# Langfuse, LangSmith and MLflow send token counts as a JSON object whose values are all numbers.
_is_usage_json = re.compile(
    r'(?=.*?(?:[tT]okens|"input|"total))\{(?:[{},\s\d.eE+-]|"\w{1,64}+":|null)*+', re.ASCII
).fullmatch
_is_parameterized_command = re.compile(r"[A-Z]{1,32}+(?: \?)*+").fullmatch
_URL_BEFORE_QUERY = re.compile(r"(?!data:)[^?#]*+", re.IGNORECASE)
_QUERY_KEYS = ("url.query", "url.fragment")


class AttributeAllowlist:
    """Removes content from attributes, and masks the credentials in what remains.

    Args:
        keep_content: Whether to retain every attribute that has no bytes.
        keep_attributes: Glob patterns of keys to retain as `keep_content` does. `glob.escape` makes one from a key.

    Attributes:
        is_exempt: Returns a true value for a key that either argument retains.
    """

    def __init__(self, keep_content: bool = False, keep_attributes: Iterable[str] = ()) -> None:
        patterns = ["*"] if keep_content else keep_attributes
        self.is_exempt = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match

    def scrub_attribute(self, key: str, value: Any, is_in_content_event: bool = False) -> Any:
        """Return `value` itself, a scrubbed copy or `DROP` for the attribute `key` of a span, event or link."""
        if self.is_exempt(key):
            return _mask_attribute(key, value)
        kind = classify_key(key, is_in_content_event)
        if kind is KeyKind.PAYLOAD:
            return DROP
        if is_secret(key, value):
            return _mask_attribute(key, value)
        if type(value) is list:
            if kind not in (KeyKind.UNKNOWN, KeyKind.METADATA, KeyKind.NAME):
                return DROP
            items = [_scrub_scalar(kind, item) for item in value]
            scrubbed = DROP if DROP in items else mask_value(items)
        else:
            scrubbed = _scrub_scalar(kind, value)
        return value if scrubbed == value else scrubbed

    def scrub_source_attribute(self, key: str, value: Any) -> Any:
        """Scrub an attribute of a resource or scope. It describes a process, so only its key can mark it as content."""
        if classify_key(key) in (KeyKind.UNKNOWN, KeyKind.NAME):
            return _mask_attribute(key, value)
        return self.scrub_attribute(key, value)


def _scrub_scalar(kind: KeyKind, value: Any) -> Any:
    if type(value) is str:
        return _STRING_SCRUBBERS[kind](value)
    return DROP if type(value) in (bytes, list, dict) else value


def _mask_attribute(key: str, value: Any) -> Any:
    if _contains_bytes(value):
        return DROP
    if is_secret(key, value):
        masked: Any = [MASK] if type(value) is list else MASK
    elif key in _QUERY_KEYS and type(value) is str:
        masked = mask_credentials(f"?{value}")[1:]
    else:
        masked = mask_value(value)
    return value if masked == value else masked


def _contains_bytes(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_contains_bytes, value.values()))
    return any(map(_contains_bytes, value)) if type(value) is list else type(value) is bytes


def _scrub_unknown(text: str) -> Any:
    if text.startswith("{"):
        return text if _is_usage_json(text) else DROP
    # A masked identifier is accepted too, so that a forwarded span passes the next sidecar unchanged.
    match = _IDENTIFIER.fullmatch(text.replace(MASK, "_")) if len(text) <= MAX_TEXT_LENGTH else None
    return mask_credentials(text) if match and len(match["text"]) <= MAX_IDENTIFIER_LENGTH else DROP


def _scrub_metadata(text: str) -> Any:
    return mask_credentials(text) if len(text) <= MAX_TEXT_LENGTH else DROP


def _scrub_url(text: str) -> Any:
    # Masking comes first, because a password may contain "?" or "#".
    match = _URL_BEFORE_QUERY.match(mask_credentials(text))
    return match[0] if match else DROP


def _scrub_statement(text: str) -> Any:
    if is_sql(text):
        return mask_credentials(remove_sql_literals(text))
    return text if _is_parameterized_command(text) else DROP


_STRING_SCRUBBERS: dict[KeyKind, Callable[[str], Any]] = {
    KeyKind.CONTENT: lambda _: DROP,
    KeyKind.UNKNOWN: _scrub_unknown,
    KeyKind.METADATA: _scrub_metadata,
    KeyKind.NAME: lambda text: _scrub_metadata(text) if len(text.split()) <= MAX_NAME_WORDS else DROP,
    KeyKind.USAGE: lambda text: text if text.isdecimal() or _is_usage_json(text) else DROP,
    KeyKind.URL: _scrub_url,
    KeyKind.SQL: _scrub_statement,
    KeyKind.ERROR_MESSAGE: lambda text: scrub_message(text, keep_content=False),
    KeyKind.STACK_TRACE: scrub_stack,
}
