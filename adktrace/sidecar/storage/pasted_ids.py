"""Extracts ids from text as people paste it: quoted, wrapped, shortened or inside a link."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

_INVISIBLE_CHARACTERS = re.compile("[\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_ENCLOSING_CHARACTERS = "\"'`“”‘’<>()[],;"  # noqa: RUF001 - Chat programs substitute typographic quotes.
_LINK = re.compile(r"(?:https?://[^/?#\s]+|[\w.-]+:\d+)?(?P<path>/[^?#\s]*)(?:\?(?P<query>[^#\s]*))?(?:#\S*)?")
_LINK_PATH_ID = re.compile(r"/(?:turns|traces?)/([^/]+)")
_LINK_ID_PARAMETERS = ("id", "turn", "traceId", "session", "user")
_MIN_PARTIAL_LENGTH = 6
_GENERATED_ID_LENGTH = 32


class PastedId(NamedTuple):
    """An id, with the step and the user that its link names."""

    id: str
    span_id: str | None = None
    user_id: str | None = None


class PartialId(NamedTuple):
    """The known start and end of an id. One of them may be empty."""

    prefix: str
    suffix: str


def list_id_candidates(user_input: str) -> list[PastedId]:
    """Return the ids that `user_input` may mean, the most literal first."""
    trimmed = _INVISIBLE_CHARACTERS.sub("", user_input).strip()
    unquoted = trimmed.strip(_ENCLOSING_CHARACTERS).strip()
    compact = "".join(unquoted.split())
    traceparent = re.fullmatch(r"(?:traceparent:)?00-(\w{32})-\w{16}-\w\w", compact)
    candidates = [PastedId(id) for id in (user_input, trimmed, unquoted, traceparent[1] if traceparent else compact)]
    if link := _LINK.fullmatch(compact):
        query, path_id = dict(parse_qsl(link["query"] or "")), _LINK_PATH_ID.search(link["path"])
        id = unquote(path_id[1]) if path_id else next((query[key] for key in _LINK_ID_PARAMETERS if key in query), "")
        candidates.append(PastedId(id, query.get("step"), query.get("user")))
    return [candidate for candidate in dict.fromkeys(candidates) if candidate.id]


def list_partial_ids(text: str) -> list[PartialId]:
    """Return the ways to read `text` as a shortened id. An ellipsis marks the omitted part, else it is either end."""
    prefix, ellipsis, suffix = text.replace("...", "…").partition("…")
    # Searching for a part scans many rows, and a client may poll for a complete id that has not arrived yet.
    if not _MIN_PARTIAL_LENGTH <= len(prefix + suffix) < _GENERATED_ID_LENGTH:
        return []
    return [PartialId(prefix, suffix)] if ellipsis else [PartialId(text, ""), PartialId("", text)]
