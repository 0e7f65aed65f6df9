"""The protocol that an artifact service implements, and the validation that all of them share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from adktrace.core.content import Part
from adktrace.services.types import SessionKey

USER_PREFIX = "user:"
MAX_NAME_LENGTH = 1024

type Owner = tuple[str, ...]
"""The app name and user id, followed by the session id unless the user owns the artifact."""


class Artifact(NamedTuple):
    """One version of an artifact: its `version` number and its content `part`."""

    version: int
    part: Part


class ArtifactService(Protocol):
    """Stores versioned parts by name. The session's user owns the names that start with `user:`."""

    async def save(self, session: SessionKey, name: str, part: Part) -> int:
        """Store `part` as a new version of `name`, and return the version number, starting at 0."""

    async def load(self, session: SessionKey, name: str, version: int | None = None) -> Artifact | None:
        """Return `version` of `name`, or the latest if `version` is None. Return None if it does not exist."""

    async def list(self, session: SessionKey) -> Sequence[str]:
        """Return the sorted names of the artifacts of `session` and its user."""

    async def versions(self, session: SessionKey, name: str) -> Sequence[int]:
        """Return the version numbers of `name` in ascending order."""

    async def delete(self, session: SessionKey, name: str) -> bool:
        """Delete every version of `name`, and return whether it existed."""


def get_owner(session: SessionKey, name: str) -> Owner:
    """Return the prefix of `session` that owns the artifact `name`."""
    return session[:2] if name.startswith(USER_PREFIX) else session[:]


def validate_artifact(name: str, part: Part) -> None:
    """Raise TypeError or ValueError unless `part` can be saved as `name`."""
    if not isinstance(name, str):
        raise TypeError(f"The artifact name must be a str, got {type(name).__name__}.")
    if not isinstance(part, Part):
        raise TypeError(
            f"part must be a Part, got {type(part).__name__}. "
            "Use Part(text=...) or Part(inline_data=Blob(data=..., mime_type=...))."
        )
    if name in ("", USER_PREFIX):
        raise ValueError(
            f'The artifact name must not be empty, got {name!r}. Use a name such as "report.md" or "user:notes.txt".'
        )
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"The artifact name must have at most {MAX_NAME_LENGTH} characters, got {len(name)}.")


def validate_version(version: int | None) -> None:
    """Raise TypeError unless `version` is an int or None."""
    if version is not None and type(version) is not int:
        raise TypeError(f"version must be an int, or None for the latest, got {type(version).__name__}.")
