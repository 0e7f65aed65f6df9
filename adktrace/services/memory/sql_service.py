"""The memory service that uses the full-text search of SQLite (FTS5) or PostgreSQL."""

import asyncio
import os
from collections.abc import Iterable, Sequence
from functools import partial
from hashlib import blake2b
from itertools import batched
from typing import Any

from adktrace.core.events import Event
from adktrace.services.memory.base import Memory
from adktrace.services.memory.ranking import IndexedMessage, rank_matches, select_indexable_events
from adktrace.services.memory.tokenizer import tokenize_query
from adktrace.services.serialization import decode_json, encode_json, hash_key
from adktrace.services.sql.backend import Params, SqlExecutor
from adktrace.services.sql.database import Database
from adktrace.services.sql.migrations import Migration, Schema
from adktrace.services.types import Session, SessionKey

CANDIDATE_COUNT = 1000
"""The number of the database's best matches that are ranked again by BM25."""
MAX_INDEXED_TERMS = 40_000
"""The limit for one message. A PostgreSQL tsvector is limited to 1 MB."""
_INSERT_BATCH_SIZE = 200

_CREATE_TABLES: Migration = [
    """CREATE TABLE adktrace_memories (
        id {serial}, user_key {key} NOT NULL, session_key {key} NOT NULL, event_key {key} NOT NULL,
        body {bytes} NOT NULL, UNIQUE (session_key, event_key))""",
    {
        "postgresql": "ALTER TABLE adktrace_memories ADD COLUMN terms TSVECTOR NOT NULL",
        "sqlite": "ALTER TABLE adktrace_memories ADD COLUMN terms TEXT NOT NULL DEFAULT ''",
    },
    {
        "postgresql": "CREATE INDEX adktrace_memories_by_term ON adktrace_memories USING GIN (terms)",
        "sqlite": """CREATE VIRTUAL TABLE adktrace_memory_index
            USING fts5(terms, content=adktrace_memories, content_rowid=id, tokenize=ascii)""",
    },
    {
        "sqlite": """CREATE TRIGGER adktrace_memory_added AFTER INSERT ON adktrace_memories BEGIN
            INSERT INTO adktrace_memory_index (rowid, terms) VALUES (new.id, new.terms); END"""
    },
    {
        "sqlite": """CREATE TRIGGER adktrace_memory_removed AFTER DELETE ON adktrace_memories BEGIN
            INSERT INTO adktrace_memory_index (adktrace_memory_index, rowid, terms)
            VALUES ('delete', old.id, old.terms); END"""
    },
]

MEMORY_SCHEMA = Schema("memory", migrations=[_CREATE_TABLES])

_INSERT_MESSAGE = """INSERT INTO adktrace_memories (user_key, session_key, event_key, body, terms)
    VALUES (:user, :session, :event, :body, {terms}) ON CONFLICT DO NOTHING"""
# FTS5 retains the terms of deleted rows until it merges the segments that contain them.
_MERGE_INDEX_SEGMENTS = "INSERT INTO adktrace_memory_index (adktrace_memory_index) VALUES ('optimize')"
_TERMS_EXPRESSION = {"sqlite": ":terms", "postgresql": "to_tsvector('simple', :terms)"}
_OR_OPERATOR = {"sqlite": " OR ", "postgresql": " | "}
_SELECT_CANDIDATES = {
    "sqlite": """SELECT body FROM adktrace_memory_index JOIN adktrace_memories ON id = adktrace_memory_index.rowid
        WHERE adktrace_memory_index MATCH :query AND user_key = :user ORDER BY rank + 0, id DESC LIMIT :limit""",
    "postgresql": """SELECT body FROM adktrace_memories, to_tsquery('simple', :query) AS query
        WHERE terms @@ query AND user_key = :user ORDER BY ts_rank(terms, query) DESC, id DESC LIMIT :limit""",
}


class DatabaseMemoryService:
    """Stores a full-text index in SQLite or PostgreSQL, optionally in the same database as the sessions.

    The first operation connects, and creates or migrates the tables. Every operation raises ConnectionError if the
    server is unreachable, and RuntimeError if a newer release wrote the database.

    Args:
        url: A file path or database URL, as for `DatabaseSessionService`.

    Raises:
        ValueError: `url` is empty, malformed or unsupported.
        ImportError: `url` names PostgreSQL, and `adktrace[database]` is not installed.
    """

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self._database = Database(url, MEMORY_SCHEMA)

    async def add_session(self, session: Session) -> None:
        """Index a session's messages. Messages that are already indexed are skipped.

        Args:
            session: The session to index.
        """
        query = "SELECT event_key FROM adktrace_memories WHERE session_key = :session"
        rows = await self._database.run_operation(lambda sql: sql.fetch_rows(query, session=hash_key(*session.key)))
        new_rows = await asyncio.to_thread(_build_new_rows, session, {row["event_key"] for row in rows})
        for batch in batched(new_rows, _INSERT_BATCH_SIZE, strict=False):
            await self._database.run_operation(partial(_insert_rows, rows=batch))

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
        user_hash, terms = hash_key(app_name, user_id), await asyncio.to_thread(tokenize_query, query)
        if not terms:
            return []
        dialect = self._database.backend.dialect
        expression = _OR_OPERATOR[dialect].join(_hash_terms(user_hash, terms))
        rows = await self._database.run_operation(
            lambda sql: sql.fetch_rows(
                _SELECT_CANDIDATES[dialect], query=expression, user=user_hash, limit=max(limit, CANDIDATE_COUNT)
            )
        )
        return await asyncio.to_thread(
            lambda: rank_matches([IndexedMessage(*decode_json(row["body"])) for row in rows], terms, limit)
        )

    async def forget_session(self, key: SessionKey) -> None:
        """Delete a session's messages from the index.

        Args:
            key: The identifier of the session.
        """
        statement = "DELETE FROM adktrace_memories WHERE session_key = :session"
        await self._database.run_operation(lambda sql: sql.execute_statement(statement, session=hash_key(*key)))

    async def delete_user(self, app_name: str, user_id: str) -> None:
        """Delete all of a user's messages from the index.

        Args:
            app_name: The name of the application.
            user_id: The id of the user, who need not exist.
        """

        async def delete_user_rows(sql: SqlExecutor) -> None:
            statement = "DELETE FROM adktrace_memories WHERE user_key = :user"
            await sql.execute_statement(statement, user=hash_key(app_name, user_id))
            if sql.backend.dialect == "sqlite":
                await sql.execute_statement(_MERGE_INDEX_SEGMENTS)
            await sql.backend.purge_deleted_rows(sql)

        await self._database.run_operation(delete_user_rows)

    async def close(self) -> None:
        """Close the connections. The next use reconnects."""
        await self._database.close()


async def _insert_rows(sql: SqlExecutor, rows: Sequence[Params]) -> None:
    async with sql.begin_transaction():
        await sql.execute_batch(_INSERT_MESSAGE.format(terms=_TERMS_EXPRESSION[sql.backend.dialect]), rows)


def _build_new_rows(session: Session, stored_event_hashes: set[str]) -> list[dict[str, Any]]:
    user_hash, session_hash = hash_key(*session.key[:2]), hash_key(*session.key)

    def build_row(event: Event, event_hash: str) -> dict[str, Any]:
        message = IndexedMessage.from_event(session, event)
        terms = " ".join(_hash_terms(user_hash, list(message.term_counts)[:MAX_INDEXED_TERMS]))
        body = encode_json(message)
        return {"user": user_hash, "session": session_hash, "event": event_hash, "body": body, "terms": terms}

    return [
        build_row(event, event_hash)
        for event in select_indexable_events(session)
        if (event_hash := hash_key(event.id)) not in stored_event_hashes
    ]


def _hash_terms(user_hash: str, terms: Iterable[str]) -> list[str]:
    """Hash each of `terms` with `user_hash`.

    A search therefore reads only that user's index entries, and no query text is interpreted as search syntax.
    """
    return [
        "t" + blake2b((user_hash + term).encode(errors="surrogatepass"), digest_size=8).hexdigest() for term in terms
    ]
