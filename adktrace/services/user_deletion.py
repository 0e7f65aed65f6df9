"""The optional protocol with which a service deletes a user, and the steps that session services share."""

import asyncio
from contextlib import suppress
from typing import Protocol

from adktrace.core.permissions import Approval
from adktrace.services.types import SessionKey, SessionService

_POLL_INTERVAL_SECONDS = 0.2


class UserDeletingService(Protocol):
    """The method that `Runner.delete_user` requires of the session, artifact and memory services."""

    async def delete_user(self, app_name: str, user_id: str) -> None:
        """Delete everything that the service stores for the user. The user need not exist."""


async def delete_user_sessions(sessions: SessionService, app_name: str, user_id: str) -> None:
    """Stop the user's tasks, wait for their turns, and delete their sessions and tasks until none remains."""
    while keys := await _list_session_keys(sessions, app_name, user_id):
        await _interrupt_work(sessions, keys)
        deletion = asyncio.create_task(_delete_sessions(sessions, keys))
        try:
            # A running turn may start another task or prompt, and wait for it.
            while not (await asyncio.wait([deletion], timeout=_POLL_INTERVAL_SECONDS))[0]:
                await _interrupt_work(sessions, keys)
            deletion.result()
        finally:
            deletion.cancel()


async def _list_session_keys(sessions: SessionService, app_name: str, user_id: str) -> list[SessionKey]:
    """Return the user's sessions, including those that were deleted while one of their tasks was running."""
    keys = [task.parent for task in await sessions.tasks.list_tasks(app_name, user_id)]
    keys += [SessionKey(app_name, user_id, session_id) for session_id in await sessions.list(app_name, user_id)]
    return list(dict.fromkeys(keys))


async def _interrupt_work(sessions: SessionService, keys: list[SessionKey]) -> None:
    """Request cancellation of the user's tasks, and deny the pending prompts of the next session to delete."""
    for key in keys[-1:]:
        for task in await sessions.tasks.list_tasks(key.app_name, key.user_id):
            if not task.done:
                await sessions.tasks.request_cancel(task.id)
        for request in await sessions.prompts.list_pending_requests(key):
            await sessions.prompts.answer_request(key, request.id, Approval(False))


async def _delete_sessions(sessions: SessionService, keys: list[SessionKey]) -> None:
    """Delete the sessions in `keys` from last to first, and remove each from `keys` afterwards."""
    while keys:
        for task in await sessions.tasks.list_tasks(*keys[-1]):
            if not task.done:
                with suppress(KeyError):  # A concurrent call deleted the task.
                    await sessions.tasks.wait_for_task(task.id)
        await sessions.delete(keys[-1])
        keys.pop()
