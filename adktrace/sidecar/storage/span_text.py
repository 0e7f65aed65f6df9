"""Extracts the searchable text of spans: errors, captured content, and the names that a turn's summary lacks."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson

from adktrace.redaction.attribute_keys import KeyKind, classify_key, is_content_event
from adktrace.semconv import attributes as names
from adktrace.semconv.values import parse_text
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.span_fields import get_span_error
from adktrace.sidecar.storage.text_search import expand_name, normalize_text
from adktrace.sidecar.storage.turn_summary import Turn

_FIRST_PARTY_CONTENT_KEYS = (
    *(names.SYSTEM_INSTRUCTIONS, names.INPUT_MESSAGES, names.OUTPUT_MESSAGES),
    *(names.TOOL_ARGUMENTS, names.TOOL_RESULT, names.STATE_CHANGES),
)
_TEXT_KINDS = (KeyKind.PAYLOAD, KeyKind.CONTENT, KeyKind.ERROR_MESSAGE)
# These fields of a message would make "user" and "text" match every turn.
_STRUCTURE_FIELDS = ("role", "type", "finish_reason")
# `normalize_text` never produces this token, so no phrase matches across two texts.
_TEXT_SEPARATOR = " \u00b6 "

_JSON_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4}|\\[nrt\\])+")

_expand_cached_name = lru_cache(maxsize=1024)(expand_name)


def extract_texts(parsed: ParsedSpan, turn: Turn | None = None) -> list[str]:
    """Return the searchable texts of `parsed`, without the agent name if it is the final one of `turn`."""
    span, record = parsed.span, parsed.record
    attributes = span.attributes
    texts: list[str] = []
    if span.failed or span.events or (record is not None and record.outcome == "error"):
        error_type, message = get_span_error(span, record)
        texts += _expand_cached_name(error_type), message, span.status_message
        texts += (
            parse_text(span.exception.get("exception.type")),
            *_extract_strings(span.exception.get("exception.message")),
        )
    if record is None or not parsed.is_first_party:
        texts += span.name, _expand_cached_name(record.agent) if record else ""
        texts += _extract_content(attributes, False)
        for event in span.events:
            texts += _extract_content(event.attributes, is_content_event(event.name))
        return texts
    if not attributes.keys().isdisjoint(_FIRST_PARTY_CONTENT_KEYS):
        texts += _extract_strings([attributes.get(key) for key in _FIRST_PARTY_CONTENT_KEYS])
    if record.step == "artifact":
        texts.append(parse_text(attributes.get(names.ARTIFACT_NAME)))
    elif record.step in ("task", "callback"):
        texts.append(span.name)
    elif record.step == "agent" and not (turn and turn.is_finalized and turn.agent == record.agent):
        texts.append(_expand_cached_name(record.agent))
    return texts


def build_document(texts: Iterable[str]) -> str:
    """Return the tokens of the distinct `texts`. Each model call repeats the earlier messages."""
    return _TEXT_SEPARATOR.join(map(normalize_text, filter(None, dict.fromkeys(texts))))


def _extract_content(attributes: Mapping[str, Any], is_in_content_event: bool) -> list[str]:
    keys = filter(_is_event_text_key if is_in_content_event else _is_text_key, attributes)
    return [text for key in keys for text in _extract_strings(attributes[key])]


@lru_cache(maxsize=4096)
def _is_text_key(key: str) -> bool:
    return classify_key(key) in _TEXT_KINDS and key.rpartition(".")[2] not in _STRUCTURE_FIELDS


def _is_event_text_key(key: str) -> bool:
    return classify_key(key, is_in_content_event=True) in _TEXT_KINDS


def _extract_strings(value: object) -> Iterator[str]:
    """Yield the values inside `value`. JSON is decoded, because an escape sequence would hide a word."""
    stack = [(value, False)]
    while stack:
        item, is_nested = stack.pop()
        if type(item) is str and item.startswith(("{", "[", '"')):
            with suppress(orjson.JSONDecodeError):
                stack.append((orjson.loads(item), True))
                continue
            # Content that was truncated is invalid JSON.
            yield _JSON_ESCAPES.sub(_decode_escapes, item)
        elif type(item) is dict:
            is_message = "role" in item or "content" in item or "text" in item
            stack += [(field, True) for key, field in item.items() if not (is_message and key in _STRUCTURE_FIELDS)]
        elif type(item) is list:
            stack += [(element, True) for element in item]
        elif type(item) is str or (is_nested and type(item) in (int, float)):
            yield str(item)


def _decode_escapes(match: re.Match[str]) -> str:
    text: str = json.loads(f'"{match[0]}"')
    return text
