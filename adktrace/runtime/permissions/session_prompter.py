"""Prompting through the session service, for approvals that arrive in another request, thread or process."""

from collections.abc import Mapping, Sequence
from time import time

from adktrace.core.labels import merge_labels
from adktrace.core.permissions import Approval, PermissionRequest, Remember
from adktrace.runtime.permissions.prompters import to_approval
from adktrace.runtime.permissions.stored_requests import list_stored_requests
from adktrace.services.journal import Resolution, get_journal_store, require_journal_store
from adktrace.services.types import SessionKey, SessionService


class SessionPrompter:
    """A prompter that publishes each request in the session service, where any worker can list and answer it.

    Args:
        session_service: The runner's session service.
        app_name: The runner's application name.
    """

    def __init__(self, session_service: SessionService, *, app_name: str) -> None:
        self._sessions = session_service
        self._app_name = app_name

    async def __call__(self, request: PermissionRequest) -> Approval:
        """Publish a request and wait until it is answered.

        Args:
            request: The request to publish.

        Returns:
            The first answer.

        Raises:
            ValueError: `request.app_name` differs from the prompter's `app_name`.
        """
        if request.app_name != self._app_name:
            raise ValueError(
                f"SessionPrompter has app_name={self._app_name!r}, but the request has app_name={request.app_name!r}, "
                "so `pending` would never list it. Pass the runner's app_name to SessionPrompter."
            )
        return await self._sessions.prompts.ask(request)

    async def pending(self, *, user_id: str, session_id: str) -> Sequence[PermissionRequest]:
        """List the unanswered requests of a session, including those of its suspended turns and its tasks.

        Args:
            user_id: The user who owns the session.
            session_id: The session id.

        Returns:
            The pending requests.
        """
        session_key = SessionKey(self._app_name, user_id, session_id)
        stored = [
            item.request for item in await list_stored_requests(self._sessions, session_key) if not item.resolution
        ]
        return [*stored, *await self._sessions.prompts.list_pending_requests(session_key)]

    async def answer(self, request_id: str, answer: bool | Approval, *, user_id: str, session_id: str) -> bool:
        """Approve or deny a pending request. If it has suspended its turn, call `Runner.resume` afterwards.

        Args:
            request_id: The `id` of the request.
            answer: True, False or an Approval.
            user_id: The user who owns the session.
            session_id: The session id.

        Returns:
            False if the request is not pending in this session, because it was already answered, timed out or belongs
            to another session. Otherwise True.

        Raises:
            TypeError: `answer` is not a bool or an Approval, or its `allow` is not a bool.
            ValueError: `answer.remember` is not a valid scope.
        """
        session_key, approval = SessionKey(self._app_name, user_id, session_id), to_approval(answer)
        store = get_journal_store(self._sessions)
        for item in await list_stored_requests(self._sessions, session_key):
            if store is not None and item.request.id == request_id:
                return await store.resolve_request(session_key, request_id, Resolution(approval, time()))
        return await self._sessions.prompts.answer_request(session_key, request_id, approval)


def _select_requests(
    requests: Sequence[PermissionRequest], labels: Mapping[str, str] | None
) -> list[PermissionRequest]:
    required_items = merge_labels(labels).items()
    matches = [request for request in requests if required_items <= request.labels.items()]
    return sorted(matches, key=lambda request: request.created_at)


class Approvals(SessionPrompter):
    """The type of `runner.approvals`: lists and answers pending requests, and revokes stored grants.

    It is usable from any coroutine, thread or process that shares the session service.
    """

    async def list_pending(self, *, labels: Mapping[str, str] | None = None) -> Sequence[PermissionRequest]:
        """List the unanswered requests of the whole application.

        Args:
            labels: If set, only requests whose turn has all of these labels are listed.

        Returns:
            The requests of suspended turns and tasks and of `SessionPrompter`, oldest first.

        Raises:
            NotImplementedError: A custom session service cannot list the requests of an application.
        """
        prompts = await require_journal_store(self._sessions).list_prompts(self._app_name)
        stored = [
            item.request for item in await list_stored_requests(self._sessions, self._app_name) if not item.resolution
        ]
        return _select_requests([*stored, *prompts], labels)

    async def list_resumable(self, *, labels: Mapping[str, str] | None = None) -> Sequence[PermissionRequest]:
        """List the application's requests that are answered or expired, and whose turn or task has not continued.

        Args:
            labels: If set, only requests whose turn has all of these labels are listed.

        Returns:
            The requests, oldest first. Pass the ids of each to `Runner.resume`.
        """
        stored = await list_stored_requests(self._sessions, self._app_name)
        return _select_requests([item.request for item in stored if item.resolution], labels)

    async def revoke(self, scope: Remember, *, user_id: str, session_id: str = "") -> None:
        """Delete the stored grants of one scope.

        Args:
            scope: "session", "user", or "global" for the whole application.
            user_id: The user whose grants, or whose session's grants, are deleted.
            session_id: The session id. It is required if `scope` is "session".

        Raises:
            ValueError: `scope` is invalid, or it is "session" and `session_id` is empty.
        """
        if scope not in ("user", "global") and not (scope == "session" and session_id):
            raise ValueError(
                'scope must be "user", "global", or "session" with a session_id, '
                f"got scope={scope!r} and session_id={session_id!r}."
            )
        await self._sessions.grants.revoke_grants(SessionKey(self._app_name, user_id, session_id), scope)
