"""The artifact service that stores everything in the memory of the process."""

from collections.abc import Sequence
from threading import Lock

from adktrace.core.content import Part
from adktrace.services.artifacts.base import Artifact, Owner, get_owner, validate_artifact, validate_version
from adktrace.services.types import SessionKey


class InMemoryArtifactService:
    """Stores artifacts until the process exits. Any thread and any event loop may use it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._artifacts_by_owner: dict[Owner, dict[str, list[Part]]] = {}

    async def save(self, session: SessionKey, name: str, part: Part) -> int:
        """Store a new version of an artifact.

        Args:
            session: The session that owns the artifact.
            name: The name, of 1 to 1,024 characters. With the prefix `user:`, the session's user owns the artifact.
            part: The content.

        Returns:
            The version number, starting at 0.

        Raises:
            TypeError: `name` is not a str, or `part` is not a Part.
            ValueError: `name` is empty or too long.
        """
        validate_artifact(name, part)
        with self._lock:
            parts = self._artifacts_by_owner.setdefault(get_owner(session, name), {}).setdefault(name, [])
            parts.append(part)
            return len(parts) - 1

    async def load(self, session: SessionKey, name: str, version: int | None = None) -> Artifact | None:
        """Load one version of an artifact.

        Args:
            session: The session that owns the artifact.
            name: The name of the artifact.
            version: The version number, or None for the latest.

        Returns:
            The `version` and `part`, or None if the artifact or version does not exist.

        Raises:
            TypeError: `version` is not an int or None.
        """
        validate_version(version)
        parts = self._get_parts(session, name)
        if version is None:
            version = len(parts) - 1
        return Artifact(version, parts[version]) if 0 <= version < len(parts) else None

    async def list(self, session: SessionKey) -> Sequence[str]:
        """List the artifacts that a session can load.

        Args:
            session: The identifier of the session.

        Returns:
            The sorted names of the session's and its user's artifacts.
        """
        with self._lock:
            return sorted(
                [*self._artifacts_by_owner.get(session[:], ()), *self._artifacts_by_owner.get(session[:2], ())]
            )

    async def versions(self, session: SessionKey, name: str) -> Sequence[int]:
        """List the versions of an artifact.

        Args:
            session: The session that owns the artifact.
            name: The name of the artifact.

        Returns:
            The version numbers in ascending order, or an empty list if the artifact does not exist.
        """
        return list(range(len(self._get_parts(session, name))))

    async def delete(self, session: SessionKey, name: str) -> bool:
        """Delete every version of an artifact. The next save creates version 0.

        Args:
            session: The session that owns the artifact.
            name: The name of the artifact.

        Returns:
            Whether the artifact existed.
        """
        with self._lock:
            return self._artifacts_by_owner.get(get_owner(session, name), {}).pop(name, None) is not None

    async def delete_user(self, app_name: str, user_id: str) -> None:
        """Delete every artifact of a user and of their sessions, including deleted sessions.

        Args:
            app_name: The name of the application.
            user_id: The id of the user, who need not exist.
        """
        with self._lock:
            for owner in [owner for owner in self._artifacts_by_owner if owner[:2] == (app_name, user_id)]:
                del self._artifacts_by_owner[owner]

    def _get_parts(self, session: SessionKey, name: str) -> Sequence[Part]:
        return self._artifacts_by_owner.get(get_owner(session, name), {}).get(name, ())
