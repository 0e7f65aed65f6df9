"""The artifact service for a directory, S3 or GCS."""

import os
from collections.abc import Sequence
from typing import Any

from adktrace.core.content import Part
from adktrace.core.threads import run_in_thread
from adktrace.services.artifacts.base import Artifact, Owner, get_owner, validate_artifact, validate_version
from adktrace.services.artifacts.layout import ArtifactLayout
from adktrace.services.artifacts.urls import create_object_backend
from adktrace.services.synchronization import KeyedLocks
from adktrace.services.types import SessionKey


class ObjectStoreArtifactService:
    """Stores artifacts in a directory or bucket that any number of processes may share.

    Every operation raises RuntimeError if a newer release wrote the store.

    Args:
        folder_or_url: A directory path, "s3://bucket/prefix" or "gs://bucket/prefix".
        **options: obstore options for a bucket, such as `endpoint`, `region`, `access_key_id` and
            `secret_access_key`. obstore also reads the `AWS_*` and `GOOGLE_*` environment variables.

    Raises:
        ValueError: `folder_or_url` or the endpoint is empty, malformed or unsupported.
        TypeError: `options` were passed with a directory path.
        ImportError: `folder_or_url` names a bucket, and `adktrace[object-store]` is not installed.
    """

    def __init__(self, folder_or_url: str | os.PathLike[str], **options: Any) -> None:
        self._layout = ArtifactLayout(create_object_backend(folder_or_url, options))
        self._save_locks = KeyedLocks[tuple[Owner, str]]()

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
        owner = get_owner(session, name)
        # Serializing the saves of one process is cheaper than resolving their conflicts.
        await self._save_locks.acquire((owner, name))
        try:
            return await run_in_thread(lambda: self._layout.save_version(owner, name, part))
        finally:
            self._save_locks.release((owner, name))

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
        return await run_in_thread(lambda: self._layout.load_version(get_owner(session, name), name, version))

    async def list(self, session: SessionKey) -> Sequence[str]:
        """List the artifacts that a session can load.

        Args:
            session: The identifier of the session.

        Returns:
            The sorted names of the session's and its user's artifacts.
        """
        list_names = self._layout.list_names
        return await run_in_thread(lambda: sorted([*list_names(session[:]), *list_names(session[:2])]))

    async def versions(self, session: SessionKey, name: str) -> Sequence[int]:
        """List the versions of an artifact.

        Args:
            session: The session that owns the artifact.
            name: The name of the artifact.

        Returns:
            The version numbers in ascending order, or an empty list if the artifact does not exist.
        """
        return list(range(await run_in_thread(lambda: self._layout.count_versions(get_owner(session, name), name))))

    async def delete(self, session: SessionKey, name: str) -> bool:
        """Delete every version of an artifact. The next save creates version 0.

        Args:
            session: The session that owns the artifact.
            name: The name of the artifact.

        Returns:
            Whether the artifact existed.
        """
        return await run_in_thread(lambda: self._layout.delete_artifact(get_owner(session, name), name))

    async def delete_user(self, app_name: str, user_id: str) -> None:
        """Delete every artifact of a user and of their sessions, including deleted sessions.

        Args:
            app_name: The name of the application.
            user_id: The id of the user, who need not exist.
        """
        await run_in_thread(lambda: self._layout.delete_user(app_name, user_id))
