"""Reads the stored requests of suspended turns, and denies those that have expired."""

import logging
from dataclasses import replace
from time import time

from adktrace.services.journal import Resolution, StoredRequest, get_journal_store
from adktrace.services.types import SessionKey, SessionService, get_session_key

logger = logging.getLogger("adktrace")


async def list_stored_requests(sessions: SessionService, scope: str | SessionKey) -> list[StoredRequest]:
    """Return the requests of a session or of the application named `scope`, oldest first.

    The first caller in any process to see that a request has expired stores the denial and logs it.
    """
    store = get_journal_store(sessions)
    if store is None:
        return []
    requests, is_stale = list(await store.list_requests(scope)), False
    for index, item in enumerate(requests):
        request = item.request
        if item.resolution is None and request.expires_at is not None and request.expires_at <= time():
            resolution = Resolution(None, request.expires_at)
            if not await store.resolve_request(get_session_key(request), request.id, resolution):
                is_stale = True  # Another caller has resolved or deleted it.
                continue
            requests[index] = replace(item, resolution=resolution)
            logger.warning(
                "The permission request %s of the tool %r in the turn %s was unanswered for %g s, so it is denied.",
                request.id,
                request.tool_name,
                request.turn_id,
                request.expires_at - request.created_at,
            )
    return await list_stored_requests(sessions, scope) if is_stale else requests


async def list_turn_requests(sessions: SessionService, key: SessionKey, turn_id: str) -> dict[str, list[StoredRequest]]:
    """Return the requests of a turn in the session `key` by task id, which is "" for the turn's own."""
    requests_by_task: dict[str, list[StoredRequest]] = {}
    for item in await list_stored_requests(sessions, key):
        if item.request.turn_id == turn_id:
            requests_by_task.setdefault(item.request.task_id, []).append(item)
    return requests_by_task
