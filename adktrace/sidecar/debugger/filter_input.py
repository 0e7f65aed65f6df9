"""Replaces pasted ids and names in query parameters with the stored values that they mean."""

import re

from adktrace.pricing.providers import remove_provider_prefix
from adktrace.sidecar.storage.base import TraceReader
from adktrace.sidecar.storage.pasted_ids import list_id_candidates
from adktrace.sidecar.storage.queries import QueryParams, TurnQuery

_RESOLVED_PARAMETERS = ("user", "session", "service", "agent", "tool", "model")
_ELLIPSIS = re.compile(r"…|\.\.\.")


def resolve_filters[T: QueryParams](reader: TraceReader, params: T) -> T:
    """Return `params` with each padded, quoted, shortened or linked value resolved. A stored value is unchanged."""
    values = {name: value for name in _RESOLVED_PARAMETERS if (value := getattr(params, name, None))}
    return params.model_copy(update={name: _resolve_value(reader, name, value) for name, value in values.items()})


def _resolve_value(reader: TraceReader, name: str, value: str) -> str:
    candidates = [candidate.id for candidate in list_id_candidates(value)]
    if name == "model":
        candidates = list(dict.fromkeys([*candidates, *map(remove_provider_prefix, candidates)]))
    # Lists show the last 8 characters of a session id, and a double click selects them without the ellipsis.
    is_shortened = bool(_ELLIPSIS.search(value) or (name == "session" and re.fullmatch("[0-9a-f]{8}", value.strip())))
    if len(candidates) == 1 and not is_shortened:
        return value
    for candidate in candidates:
        if reader.list_turns(TurnQuery.model_validate({name: candidate, "limit": 1})).turns:
            return candidate
    if name not in ("user", "session") or not (is_shortened or "/" in value):
        return value
    matches = reader.search_id(value)
    ids = {turn.user_id if name == "user" else turn.session_id for turn in matches.turns + matches.sessions}
    if name == "user" and matches.user_id:
        ids = {matches.user_id}
    return (ids.pop() if len(ids) == 1 else None) or value
