"""The memory service whose index is in the memory of the process."""

import asyncio
from collections.abc import Sequence
from threading import Lock

from adktrace.services.memory.base import Memory
from adktrace.services.memory.ranking import IndexedMessage, rank_matches, select_indexable_events
from adktrace.services.memory.tokenizer import tokenize_query
from adktrace.services.types import Session, SessionKey


class _InvertedIndex:
    """The messages of one user, by session and by term."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._messages_by_session: dict[str, dict[str, IndexedMessage]] = {}
        self._messages_by_term: dict[str, dict[int, IndexedMessage]] = {}

    def add_session(self, session: Session) -> None:
        with self._lock:
            messages = self._messages_by_session.setdefault(session.key.session_id, {})
            for event in select_indexable_events(session):
                if event.id not in messages:
                    message = messages[event.id] = IndexedMessage.from_event(session, event)
                    for term in message.term_counts:
                        self._messages_by_term.setdefault(term, {})[id(message)] = message

    def delete_session(self, session_id: str) -> None:
        with self._lock:
            for message in self._messages_by_session.pop(session_id, {}).values():
                for term in message.term_counts:
                    del self._messages_by_term[term][id(message)]
                    if not self._messages_by_term[term]:
                        del self._messages_by_term[term]

    def search_messages(self, query: str, limit: int) -> list[Memory]:
        terms = tokenize_query(query)
        matches: dict[int, IndexedMessage] = {}
        with self._lock:
            for term in terms:
                matches.update(self._messages_by_term.get(term, {}))
        return rank_matches(matches.values(), terms, limit)


class InMemoryMemoryService:
    """Stores a full-text index until the process exits. Any thread and any event loop may use it."""

    def __init__(self) -> None:
        self._indexes_by_user: dict[tuple[str, str], _InvertedIndex] = {}

    async def add_session(self, session: Session) -> None:
        """Index a session's messages. Messages that are already indexed are skipped.

        Args:
            session: The session to index.
        """
        index = self._indexes_by_user.setdefault(session.key[:2], _InvertedIndex())
        await asyncio.to_thread(index.add_session, session)

    async def search(self, app_name: str, user_id: str, query: str, limit: int = 10) -> Sequence[Memory]:
        """Search one user's indexed messages.

        Args:
            app_name: The name of the application.
            user_id: The id of the user.
            query: Plain text. A message matches if it contains any of its words.
            limit: The maximum number of results.

        Returns:
            The matches in descending order of score.
        """
        index = self._indexes_by_user.get((app_name, user_id))
        return [] if index is None else await asyncio.to_thread(index.search_messages, query, limit)

    async def forget_session(self, key: SessionKey) -> None:
        """Delete a session's messages from the index.

        Args:
            key: The identifier of the session.
        """
        if index := self._indexes_by_user.get(key[:2]):
            await asyncio.to_thread(index.delete_session, key.session_id)

    async def delete_user(self, app_name: str, user_id: str) -> None:
        """Delete all of a user's messages from the index.

        Args:
            app_name: The name of the application.
            user_id: The id of the user, who need not exist.
        """
        self._indexes_by_user.pop((app_name, user_id), None)
