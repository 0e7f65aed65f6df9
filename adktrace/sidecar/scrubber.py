"""Applies the redaction rules to serialized spans, resources and scopes."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from adktrace.core.steps import PrivateValue
from adktrace.otlp.attribute_values import decode_attribute, encode_attribute
from adktrace.otlp.messages import ShallowResource, ShallowScope, ShallowSpan
from adktrace.otlp.requests import AttributeCache, Source
from adktrace.otlp.span import Span
from adktrace.redaction.allowlist import DROP, AttributeAllowlist
from adktrace.redaction.attribute_keys import MAX_KEY_LENGTH, KeyKind, classify_key, is_content_event
from adktrace.redaction.credentials import mask_and_truncate
from adktrace.redaction.third_party_spans import remove_content_from_name, scrub_message, scrub_name
from adktrace.redaction.tool_arguments import FailedToolArguments, find_tool_arguments, replace_tool_arguments
from adktrace.semconv.attributes import DROPPED_ATTRIBUTES

type _ScrubCache = AttributeCache[bytes | str]
"""Maps a serialized attribute to its scrubbed form, or to its key if it is dropped."""

_DROPPED_ATTRIBUTES_PREFIX = KeyValue(key=DROPPED_ATTRIBUTES).SerializeToString()
_MAX_CACHED_KEY_COUNT = 64
_ERROR_KINDS = (KeyKind.ERROR_MESSAGE, KeyKind.STACK_TRACE)


class SpanScrubber:
    """Masks credentials and removes content. Scrubbing its own output changes nothing.

    Args:
        keep_content: Whether to only mask credentials and remove bytes.
        keep_attributes: Glob patterns of attribute keys to treat as `keep_content` does.
    """

    def __init__(self, keep_content: bool, keep_attributes: Iterable[str] = ()) -> None:
        allowlist = AttributeAllowlist(keep_content, keep_attributes)
        self._keep_content, self._is_exempt = keep_content, allowlist.is_exempt
        self._span_cache = _create_cache(allowlist.scrub_attribute)
        self._content_event_cache = _create_cache(partial(allowlist.scrub_attribute, is_in_content_event=True))
        self._source_cache = _create_cache(allowlist.scrub_source_attribute)
        self._failed_tool_arguments = FailedToolArguments()

    def scrub_source(self, source: Source) -> Source:
        """Return `source` with the attributes of its resource and scope scrubbed."""
        return source._replace(
            resource=self._scrub_header(ShallowResource, source.resource),
            scope=self._scrub_header(ShallowScope, source.scope),
        )

    def record_failed_tools(self, raw_spans: Iterable[bytes]) -> None:
        """Record the arguments of the tools that raised in `raw_spans`, since a parent may precede its child."""
        for raw in raw_spans:
            if b"exception.message" in raw and not self._keep_content:
                with suppress(DecodeError):  # `read_span` repairs or reports it.
                    message = ShallowSpan.FromString(raw)
                    self._collect_arguments(message.trace_id, dict(map(decode_attribute, message.attributes)))

    def remove_content_from_name(self, span: Span) -> str:
        """Return the name of the unscrubbed `span` without the content that its attributes also have."""
        return remove_content_from_name(span.name, span.attributes.items(), self._is_exempt)

    def scrub_span(self, raw: bytes) -> bytes:
        """Return the serialized span `raw` scrubbed, or `raw` itself if nothing changes.

        The keys dropped from the span, its events and its links are added to its `DROPPED_ATTRIBUTES`.
        """
        message = ShallowSpan.FromString(raw)
        dropped_keys: list[str] = []
        original_attributes = message.attributes[:]
        is_changed = _scrub_attributes(message, self._span_cache, dropped_keys)
        if dropped_keys:
            message.name = remove_content_from_name(
                message.name, map(decode_attribute, original_attributes), self._is_exempt
            )
        is_changed |= self._scrub_text(message, "name", scrub_name)
        if message.status.message:
            is_changed |= self._scrub_text(message.status, "message", scrub_message)
        for event in message.events:
            cache = self._content_event_cache if is_content_event(event.name) else self._span_cache
            is_changed |= _scrub_attributes(event, cache, dropped_keys) | self._scrub_text(event, "name", scrub_name)
        for link in message.links:
            is_changed |= _scrub_attributes(link, self._span_cache, dropped_keys)
        if message.status.code == Status.STATUS_CODE_ERROR or _has_exception(message):
            attributes = dict(map(decode_attribute, original_attributes)) if dropped_keys else {}
            if arguments := self._collect_arguments(message.trace_id, attributes):
                self._replace_arguments(message, arguments)
                is_changed = True
        return _serialize_message(message, dropped_keys) if is_changed else raw

    def scrub_message(self, text: str, attributes: Mapping[str, Any]) -> str:
        """Return the error message `text` scrubbed. `attributes` are those of its span, before scrubbing."""
        text = scrub_message(text, self._keep_content)
        if arguments := find_tool_arguments(attributes, self._is_exempt):
            [text] = replace_tool_arguments([text], arguments)
        return text

    def _collect_arguments(self, trace_id: bytes, attributes: Mapping[str, Any]) -> list[PrivateValue]:
        """Record the tool arguments in the `attributes` of a failed span, and return them with those of its trace."""
        arguments = find_tool_arguments(attributes, self._is_exempt)
        self._failed_tool_arguments.add_arguments(trace_id, arguments)
        return arguments + self._failed_tool_arguments.get_arguments(trace_id)

    def _replace_arguments(self, message: Any, arguments: list[PrivateValue]) -> None:
        """Replace `arguments` in the status message and in the error attributes of the span `message`."""
        error_attributes = [
            (owner, index, key, value)
            for owner in (message, *message.events)
            for index, (key, value) in enumerate(map(decode_attribute, owner.attributes))
            if classify_key(key) in _ERROR_KINDS and type(value) is str and not self._is_exempt(key)
        ]
        status_message, *texts = replace_tool_arguments(
            [message.status.message, *(value for *_, value in error_attributes)], arguments
        )
        message.status.message = status_message
        for (owner, index, key, _), text in zip(error_attributes, texts, strict=True):
            owner.attributes[index] = encode_attribute(key, text)

    def _scrub_header(self, message_type: Any, raw: bytes) -> bytes:
        message = message_type.FromString(raw)
        dropped_keys: list[str] = []
        is_changed = _scrub_attributes(message, self._source_cache, dropped_keys)
        return _serialize_message(message, dropped_keys) if is_changed else raw

    def _scrub_text(self, message: Any, field: str, scrub: Callable[[str, bool], str]) -> bool:
        original = getattr(message, field)
        scrubbed = scrub(original, self._keep_content)
        if scrubbed != original:
            setattr(message, field, scrubbed)
        return bool(scrubbed != original)


def _has_exception(message: Any) -> bool:
    return any(event.name == "exception" for event in message.events)


def _create_cache(scrub: Callable[[str, Any], Any]) -> _ScrubCache:
    def scrub_serialized(raw: bytes) -> bytes | str:
        key, value = decode_attribute(raw)
        scrubbed = scrub(key, value)
        if scrubbed is value:
            return raw
        return key[: 2 * MAX_KEY_LENGTH] if scrubbed is DROP else encode_attribute(key, scrubbed)

    return AttributeCache(scrub_serialized)


def _scrub_attributes(message: Any, cache: _ScrubCache, dropped_keys: list[str]) -> bool:
    """Scrub the attributes of `message` in place and extend `dropped_keys`. Return whether anything changed."""
    original = message.attributes[:]
    results = list(map(cache.__getitem__, original))
    if results == original:
        return False
    message.attributes[:] = [result for result in results if type(result) is bytes]
    dropped_keys += [result for result in results if type(result) is str]
    return True


def _serialize_message(message: Any, dropped_keys: list[str]) -> bytes:
    """Serialize `message`, with `dropped_keys` added to the keys that a previous sidecar dropped."""
    if dropped_keys:
        for index, attribute in enumerate(message.attributes[:]):
            if attribute.startswith(_DROPPED_ATTRIBUTES_PREFIX):
                if type(previous_keys := decode_attribute(attribute)[1]) is list:
                    dropped_keys = [*map(str, previous_keys), *dropped_keys]
                del message.attributes[index]
                break
        encode = _encode_dropped_keys_cached if len(dropped_keys) <= _MAX_CACHED_KEY_COUNT else _encode_dropped_keys
        message.attributes.append(encode(tuple(dropped_keys)))
    return bytes(message.SerializeToString())


def _encode_dropped_keys(keys: tuple[str, ...]) -> bytes:
    return encode_attribute(DROPPED_ATTRIBUTES, sorted(set(map(_sanitize_key, keys))))


# Spans of one kind lose the same keys.
_encode_dropped_keys_cached = lru_cache(maxsize=256)(_encode_dropped_keys)
_sanitize_key = lru_cache(maxsize=4096)(partial(mask_and_truncate, limit=MAX_KEY_LENGTH))
