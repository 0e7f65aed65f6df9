"""Describes a model request for the journal, with its messages as a reference to the events."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from adktrace.core.content import Content
from adktrace.core.events import Event
from adktrace.core.model import ModelRequest
from adktrace.runtime.history import History
from adktrace.services.journal import MessageSegment, RequestRecord
from adktrace.services.serialization import encode_json

MAX_STORED_MESSAGES = 8
"""The limit for the messages of one request that are not in the history. A callback may rewrite every message."""

type PackedRequest = tuple[Any, ...]
"""A RequestRecord in the form that `journal_packing` defines."""


def describe_request(request: ModelRequest, history: History, messages: Sequence[Content]) -> PackedRequest:
    """Return the record of `request`, which was built from the `messages` of `history`."""
    segments = None if request.contents is messages else _describe_messages(request.contents, messages)
    return (
        RequestRecord,
        request.instruction,
        tuple(request.tools),
        request.config,
        request.output_schema,
        history.source,
        history.read_count,
        segments,
    )


def describe_summary_request(request: ModelRequest, history: History) -> PackedRequest:
    """Return the record of a request to summarize `history`. It has a digest, because the transcript is a copy."""
    segments = [compute_digest(request.contents)]
    return (*describe_request(request, history, request.contents)[:-1], segments)


def _describe_messages(contents: Sequence[Content], messages: Sequence[Content]) -> list[MessageSegment]:
    indexes = {id(message): index for index, message in enumerate(messages)}
    segments: list[MessageSegment] = []
    stored_count = 0
    for position in reversed(range(len(contents))):
        content = contents[position]
        index = position if position < len(messages) and messages[position] == content else indexes.get(id(content))
        if index is None:
            stored_count += 1
            if stored_count > MAX_STORED_MESSAGES:
                segments.append(compute_digest(contents[: position + 1]))
                break
            segments.append(content)
        elif segments and isinstance(last := segments[-1], tuple) and last[0] == index + 1:
            segments[-1] = index, last[1]
        else:
            segments.append((index, index + 1))
    return segments[::-1]


def compute_digest(contents: Sequence[Content]) -> str:
    """Return "COUNT:HASH" for the messages `contents`."""
    body = encode_json([content for content in contents if isinstance(content, Content)])
    return f"{len(contents)}:{blake2b(body, digest_size=16).hexdigest()}"


def rebuild_messages(
    record: RequestRecord, earlier_events: Sequence[Event], invocation_events: Sequence[Event]
) -> list[Content | str]:
    """Return the messages of `record`. A str is the digest of older messages that a callback had rewritten.

    Args:
        record: The request.
        earlier_events: The session's events before the turn, or none for a request inside an agent tool.
        invocation_events: The later events of the session, or the events of the agent tool's invocation.
    """
    messages = History(earlier_events, invocation_events[: record.event_count], *record.history).build_messages()
    segments = [(0, len(messages))] if record.segments is None else record.segments
    return [item for part in segments for item in (messages[slice(*part)] if isinstance(part, tuple) else (part,))]
