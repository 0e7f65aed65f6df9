"""The protocol that a memory backend implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from adktrace.services.types import Session, SessionKey


@dataclass(frozen=True, slots=True)
class Memory:
    """A message that matched a search.

    Attributes:
        text: The text of the message.
        author: "user", or the name of the agent that wrote the message.
        session_id: The id of the session that contains the message.
        timestamp: The time of the message, in seconds since the Unix epoch.
        score: The relevance. A higher score is a better match.
    """

    text: str
    author: str
    session_id: str
    timestamp: float
    score: float


class MemoryService(Protocol):
    """Indexes and searches the messages of past sessions."""

    async def add_session(self, session: Session) -> None:
        """Index the messages of `session`, skipping those that are already indexed."""

    async def search(self, app_name: str, user_id: str, query: str, limit: int = 10) -> Sequence[Memory]:
        """Return up to `limit` of the user's messages that match `query`, in descending order of score."""

    async def forget_session(self, key: SessionKey) -> None:
        """Delete the messages of the session `key` from the index."""
