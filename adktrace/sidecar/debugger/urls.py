"""Builds the URLs of the debugger's pages."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from adktrace.semconv import attributes as names
from adktrace.semconv.values import parse_text
from adktrace.sidecar.storage.filter_syntax import BUILT_IN_GROUP_KEYS
from adktrace.sidecar.storage.results.turns import TurnSpan, TurnSummary


def build_url(path: str, /, **params: object) -> str:
    """Return `path` with a query string of the `params` that are neither None nor empty."""
    query = urlencode({name: value for name, value in params.items() if value not in (None, "")}, doseq=True, safe=":")
    return f"{path}?{query}" if query else path


def build_group_url(by: str, key: str | None, filters: Mapping[str, Any]) -> str | None:
    """Return the URL of the turns that match `filters` and have the value `key` of `by`, or None if there is none."""
    return build_url("/", **add_group_filter(filters, by, key)) if key or by not in BUILT_IN_GROUP_KEYS else None


def add_group_filter(filters: Mapping[str, Any], by: str, key: str | None) -> dict[str, Any]:
    """Return `filters` with the condition that `by` has the value `key`."""
    if by in BUILT_IN_GROUP_KEYS:
        return {**filters, by: key}
    labels = [*filters.get("label", ()), f"{by.removeprefix('label:')}:{key or ''}"]
    return {**filters, "label": list(dict.fromkeys(labels))}


def build_turn_url(turn_id: str, **params: object) -> str:
    """Return the URL of a turn's page. A `turn_id` that is not a safe path segment becomes a query parameter."""
    if re.fullmatch(r"[\w-]+", turn_id, re.ASCII):
        return build_url(f"/turns/{turn_id}", **params)
    return build_url("/turns", id=turn_id, **params)


def build_session_url(turn: TurnSummary) -> str:
    """Return the URL of the session that contains `turn`."""
    anonymous = None if turn.user_id else "true"
    return build_url("/session", session=turn.session_id, user=turn.user_id, anonymous=anonymous, service=turn.service)


def build_artifact_url(span: TurnSpan) -> str:
    """Return the URL of the history of the artifact that `span` accessed, with that access as its fragment."""

    def get_attribute(key: str) -> str:
        return parse_text(span.attributes.get(key))

    is_user_scoped = get_attribute(names.ARTIFACT_SCOPE) == "user"
    url = build_url(
        "/artifact",
        name=get_attribute(names.ARTIFACT_NAME),
        app=get_attribute(names.APP),
        user=get_attribute(names.USER_ID),
        session="" if is_user_scoped else get_attribute(names.ARTIFACT_SESSION) or get_attribute(names.SESSION_ID),
    )
    return f"{url}#use-{span.span_id}"
