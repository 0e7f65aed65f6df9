"""Decides which spans an erasure removes, and recognizes them by their tombstones when they are sent again."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from hashlib import blake2b
from typing import Literal

from adktrace.otlp.attribute_values import decode_attribute
from adktrace.otlp.messages import ShallowResource
from adktrace.redaction.sanitize import sanitize_id
from adktrace.semconv.attributes import TRANSLATED_USER_ID, USER_ID
from adktrace.semconv.values import parse_text
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.scores import find_scores

type TombstoneKind = Literal["turn", "trace", "shared_trace", "span"]
"""A `shared_trace` still has spans of other users, so each of its erased spans has a `span` tombstone."""

_USER_KEYS = (TRANSLATED_USER_ID, USER_ID, "enduser.id")
_CUSTOM_USER_KEY = re.compile(r"(?:^|[._])user[._]?id$", re.IGNORECASE)
# The end of a user id's attribute key, followed by an integer value of each possible size.
_INTEGER_ID_PATTERNS = [b"user.id\x12%c\x18" % size for size in range(2, 12)]
_is_trace_id = re.compile("[0-9a-f]{32}").fullmatch


def get_stored_user_ids(user_id: str) -> frozenset[str]:
    """Return the forms in which senders record `user_id`. Raise ValueError if it is empty."""
    if not user_id:
        raise ValueError("The user id must not be empty.")
    return frozenset((parse_text(user_id), sanitize_id(user_id)))


def build_user_id_patterns(user_ids: Set[str]) -> list[bytes]:
    """Return byte strings of which a serialized span or resource with one of `user_ids` contains at least one."""
    # A short string value follows its tag and length, which keep an id such as "1" from matching every span.
    patterns = [b"\n%c%b" % (len(data), data) if len(data) < 128 else data for data in map(str.encode, user_ids)]
    return patterns + _INTEGER_ID_PATTERNS if any(map(str.isdecimal, user_ids)) else patterns


def get_span_user_id(parsed: ParsedSpan) -> str:
    """Return the user id in the record, the attributes or the resource of `parsed`, or "" if there is none."""
    if user_id := (parsed.record and parsed.record.user_id) or _find_user_id(parsed.span.attributes):
        return user_id
    if b"user.id" not in parsed.source.resource:
        return ""
    return _find_user_id(dict(map(decode_attribute, ShallowResource.FromString(parsed.source.resource).attributes)))


def has_user_id(parsed: ParsedSpan, user_ids: Set[str]) -> bool:
    """Return whether `parsed` has one of `user_ids`, also under an application's own key such as `context.userId`."""
    return get_span_user_id(parsed) in user_ids or any(
        parse_text(value) in user_ids and _CUSTOM_USER_KEY.search(key) for key, value in parsed.span.attributes.items()
    )


def select_erased_span_ids(
    spans: Sequence[ParsedSpan], user_ids: Set[str], erased_step_ids: Set[bytes], other_step_ids: Set[bytes]
) -> set[bytes]:
    """Return the ids of the spans to erase among `spans`, which are one trace of a user with `user_ids`.

    `erased_step_ids` are the spans of erased turns, and `other_step_ids` those of other users' turns. Every other span
    follows its nearest ancestor that has an owner. Without one, it is erased unless the trace has another user.
    """
    span_user_ids = {parsed.span.span_id: get_span_user_id(parsed) for parsed in spans}
    erased_ids = {id for id, user_id in span_user_ids.items() if user_id in user_ids or id in erased_step_ids}
    erased_ids = _add_descendants(erased_ids, spans, other_step_ids)
    is_shared = any(id not in erased_ids and (user_id or id in other_step_ids) for id, user_id in span_user_ids.items())
    return erased_ids if is_shared else set(span_user_ids)


def compute_tombstone(kind: TombstoneKind, id: bytes | str) -> bytes:
    """Return the digest that marks `id` as erased. It is a stored format. A span's id is prefixed by its trace id."""
    data = id.encode(errors="replace") if isinstance(id, str) else id
    return blake2b(data, digest_size=16, person=kind.encode()).digest()


def find_erased_spans(
    spans: Sequence[ParsedSpan], find_tombstones: Callable[[Iterable[bytes]], Set[bytes]]
) -> set[tuple[bytes, bytes]]:
    """Return the (trace id, span id) pairs of the arriving `spans` that belong to something erased.

    `find_tombstones` returns the stored digests among its argument.
    """

    def find_erased_ids[T: (bytes, str)](kind: TombstoneKind, ids: Iterable[T]) -> set[T]:
        ids_by_digest = {compute_tombstone(kind, id): id for id in set(ids)}
        return {ids_by_digest[digest] for digest in find_tombstones(ids_by_digest)}

    spans_by_trace: defaultdict[bytes, list[ParsedSpan]] = defaultdict(list)
    for parsed in spans:
        spans_by_trace[parsed.span.trace_id].append(parsed)
    turn_ids = find_erased_ids("turn", (parsed.record.turn_id for parsed in spans if parsed.record))
    trace_ids = find_erased_ids("trace", spans_by_trace)
    shared_trace_ids = find_erased_ids("shared_trace", spans_by_trace)
    scores = [score for score in find_scores(spans) if score.has_own_trace]
    target_ids = {score.target_id for score in scores}
    target_trace_ids = (bytes.fromhex(id) for id in target_ids if _is_trace_id(id))
    erased_target_ids = find_erased_ids("turn", target_ids) | set(
        map(bytes.hex, find_erased_ids("trace", target_trace_ids))
    )
    erased_spans = {(score.trace_id, score.span_id) for score in scores if score.target_id in erased_target_ids}
    if not (turn_ids or trace_ids or shared_trace_ids):
        return erased_spans

    for trace_id, trace_spans in spans_by_trace.items():
        erased_ids = {
            parsed.span.span_id for parsed in trace_spans if parsed.record and parsed.record.turn_id in turn_ids
        }
        # A caller's trace can continue with a new turn, of this user or of another.
        new_step_ids = {
            parsed.span.span_id for parsed in trace_spans if parsed.is_first_party and get_span_user_id(parsed)
        } - erased_ids
        if trace_id in trace_ids:
            new_ids = _add_descendants(new_step_ids, trace_spans, erased_ids)
            erased_ids = {parsed.span.span_id for parsed in trace_spans} - new_ids
        elif trace_id in shared_trace_ids:
            keys = (trace_id + id for parsed in trace_spans for id in (parsed.span.span_id, parsed.span.parent_id))
            erased_ids.update(key[len(trace_id) :] for key in find_erased_ids("span", keys))
        erased_spans.update((trace_id, id) for id in _add_descendants(erased_ids, trace_spans, new_step_ids))
    return erased_spans


def _find_user_id(attributes: Mapping[str, object]) -> str:
    return next(filter(None, (parse_text(attributes.get(key)) for key in _USER_KEYS)), "")


def _add_descendants(span_ids: Set[bytes], spans: Iterable[ParsedSpan], excluded_ids: Set[bytes]) -> set[bytes]:
    """Return `span_ids` with their descendants among `spans`, without the subtrees of `excluded_ids`."""
    child_ids: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for parsed in spans:
        if parsed.span.span_id not in excluded_ids:
            child_ids[parsed.span.parent_id].append(parsed.span.span_id)
    found_ids = list(span_ids)
    for span_id in found_ids:
        found_ids += child_ids.pop(span_id, ())
    return set(found_ids)
