"""The grant, task and prompt stores of the database session service."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from adktrace.core.permissions import Approval, PermissionRequest, Remember
from adktrace.services.serialization import decode_json, decode_request, decode_task, encode_json, hash_key
from adktrace.services.sessions.sql_journal import hash_turn, replace_requests
from adktrace.services.sql.backend import SqlExecutor
from adktrace.services.sql.database import ChangePoller, Database
from adktrace.services.types import SessionKey, TaskRecord, get_grant_owners, get_session_key

_UPSERT_GRANT = """INSERT INTO adktrace_grants (holder, resource, body) VALUES (:owner, :resource, :body)
    ON CONFLICT (holder, resource) DO UPDATE SET body = excluded.body"""

# A process that was only disconnected may find its task "interrupted". Its final status must then be reported again.
_UPSERT_TASK = """INSERT INTO adktrace_tasks (task_key, app_key, user_key, session_key, process, done, body)
    VALUES (:task, :app, :user, :session, :process, :done, :body)
    ON CONFLICT (task_key) DO UPDATE SET process = excluded.process, done = excluded.done, body = excluded.body,
        launch = NULL, reported = adktrace_tasks.reported AND adktrace_tasks.process = excluded.process"""
NO_PROCESS_ID = -1
"""The owner of an interrupted task, and of a suspended task, which is the only such task that is not done."""
QUEUED_PROCESS_ID = -2
"""The owner of a task that waits for a worker."""

_UPSERT_PROMPT = """INSERT INTO adktrace_prompts (prompt_key, session_key, process, body)
    VALUES (:prompt, :session, :process, :body)
    ON CONFLICT (prompt_key) DO UPDATE SET process = excluded.process RETURNING answer"""
_DELETE_PROMPT = "DELETE FROM adktrace_prompts WHERE prompt_key = :prompt"


class DatabaseGrantStore:
    """A GrantStore in `database`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add_grant(self, session: SessionKey, scope: Remember, resource: str, approver: str | None) -> None:
        """Grant `resource` to `session`, its user or its application, according to `scope`."""
        await self._database.run_operation(
            lambda sql: sql.execute_statement(
                _UPSERT_GRANT,
                owner=hash_key(*get_grant_owners(session)[scope]),
                resource=hash_key(resource),
                body=encode_json(Approval(True, scope, approver)),
            )
        )

    async def find_grant(self, session: SessionKey, resource: str) -> Approval | None:
        """Return the narrowest grant of `resource` that applies to `session`, or None."""
        owners = [hash_key(*owner) for owner in get_grant_owners(session).values()]
        query = "SELECT holder, body FROM adktrace_grants WHERE holder IN :keys AND resource = :resource"
        bodies = dict(
            await self._database.run_operation(
                lambda sql: sql.fetch_rows(query, keys=owners, resource=hash_key(resource))
            )
        )
        return next((Approval(**decode_json(bodies[owner])) for owner in owners if owner in bodies), None)

    async def revoke_grants(self, session: SessionKey, scope: Remember) -> None:
        """Delete every grant with `scope` that applies to `session`."""
        await self._database.run_operation(lambda sql: delete_grants(sql, session, scope))


async def delete_grants(sql: SqlExecutor, session: SessionKey, scope: Remember) -> None:
    """Delete every grant with `scope` that applies to `session`."""
    owner = hash_key(*get_grant_owners(session)[scope])
    await sql.execute_statement("DELETE FROM adktrace_grants WHERE holder = :owner", owner=owner)


class DatabaseTaskStore:
    """A TaskStore in `database`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._completion_poller = ChangePoller(database, _find_ended_tasks)
        self._cancellation_poller = ChangePoller(database, _find_cancelled_tasks)

    async def save_task(self, task: TaskRecord) -> None:
        """Insert or update `task`, with this process as its owner."""
        task_hash, row = hash_key(task.id), build_task_row(task)

        async def write_task(sql: SqlExecutor) -> None:
            is_suspended = task.status == "suspended"
            await sql.execute_statement(_UPSERT_TASK, **row, process=NO_PROCESS_ID if is_suspended else sql.process_id)
            if is_suspended:
                await apply_cancellation(sql, task_hash)
            if task.done:
                self._completion_poller.notify_subscribers(task_hash)

        if task.done or task.status == "suspended":
            # Without this write, the status would be "running" for the lifetime of the process.
            await asyncio.wrap_future(self._database.run_with_retry(write_task, ordering_key=task_hash))
        else:
            await self._database.run_operation(write_task, ordering_key=task_hash, needs_liveness_lock=True)

    async def get_task(self, task_id: str) -> TaskRecord | None:
        """Return the task with `task_id`, or None."""
        tasks = await self._database.run_operation(lambda sql: _select_tasks(sql, task_key=hash_key(task_id)))
        return tasks[0] if tasks else None

    async def list_tasks(
        self, app_name: str, user_id: str | None = None, session_id: str | None = None
    ) -> Sequence[TaskRecord]:
        """Return the tasks of `app_name`, oldest first, filtered by `user_id` and `session_id` unless they are None."""
        if user_id is None:
            filters = {"app_key": hash_key(app_name)}
        elif session_id is None:
            filters = {"app_key": hash_key(app_name), "user_key": hash_key(user_id)}
        else:
            filters = {"session_key": hash_key(app_name, user_id, session_id)}
        tasks = await self._database.run_operation(lambda sql: _select_tasks(sql, **filters))
        return [task for task in tasks if session_id in (None, task.parent.session_id)]

    async def wait_for_task(self, task_id: str) -> TaskRecord:
        """Wait until the task is done in any process and return it. Raise KeyError if `task_id` is unknown."""

        async def get_ended_task() -> TaskRecord | None:
            task = await self.get_task(task_id)
            if task is None:
                raise KeyError(task_id)
            return task if task.done else None

        return await self._completion_poller.wait_for_result(hash_key(task_id), get_ended_task)

    async def request_cancel(self, task_id: str) -> bool:
        """Record a cancellation request. Return False if `task_id` is unknown or the task is done."""
        task_hash = hash_key(task_id)

        async def set_cancelled_flag(sql: SqlExecutor) -> int:
            await _select_tasks(sql, task_key=task_hash)  # Marks the task as interrupted if its process is dead.
            row_count = await sql.execute_statement(
                "UPDATE adktrace_tasks SET cancelled = TRUE WHERE task_key = :task AND NOT done", task=task_hash
            )
            await apply_cancellation(sql, task_hash)
            return row_count

        is_requested = await self._database.run_operation(set_cancelled_flag) > 0
        if is_requested:
            self._cancellation_poller.notify_subscribers(task_hash)
        return is_requested

    async def wait_for_cancel(self, task_id: str) -> None:
        """Wait until any process has called `request_cancel` with `task_id`."""
        await self._cancellation_poller.wait_for_change(hash_key(task_id))


def build_task_row(task: TaskRecord) -> dict[str, Any]:
    """Return the statement parameters for the row of `task`, without its owner."""
    parent = task.parent
    return {
        "task": hash_key(task.id),
        "app": hash_key(parent.app_name),
        "user": hash_key(parent.user_id),
        "session": hash_key(*parent),
        "done": task.done,
        "body": encode_json(task),
    }


async def apply_cancellation(sql: SqlExecutor, task_hash: str, dead_owner: int = NO_PROCESS_ID) -> None:
    """End the task if its cancellation is requested and it has no owner or `dead_owner`, because no process would."""
    owners = f"({NO_PROCESS_ID}, {QUEUED_PROCESS_ID}, {dead_owner})"
    condition = f"task_key = :task AND process IN {owners} AND cancelled AND NOT done"
    if body := await sql.fetch_value(f"SELECT body FROM adktrace_tasks WHERE {condition}", task=task_hash):
        task = replace(decode_task(body), status="cancelled", ended_at=time.time())
        statement = f"UPDATE adktrace_tasks SET done = TRUE, body = :body WHERE {condition}"
        async with sql.begin_transaction():
            if await sql.execute_statement(statement, task=task_hash, body=encode_json(task)):
                await replace_requests(sql, hash_turn(task.session, task.turn_id), ())


async def find_dead_owners(sql: SqlExecutor, rows: Sequence[Any]) -> set[int]:
    """Return the values in the `process` column of the task `rows` that identify a dead process."""
    return await sql.find_dead_processes({row["process"] for row in rows} - {NO_PROCESS_ID, QUEUED_PROCESS_ID})


async def list_unreported_tasks(sql: SqlExecutor, session_hash: str) -> list[TaskRecord]:
    """Return the session's ended tasks that have not been marked as reported, oldest first."""
    return [task for task in await _select_tasks(sql, session_key=session_hash, reported=False) if task.done]


async def mark_tasks_reported(sql: SqlExecutor, session_hash: str, task_ids: Sequence[str]) -> None:
    """Exclude `task_ids` from the session's unreported tasks."""
    await sql.execute_batch(
        "UPDATE adktrace_tasks SET reported = TRUE WHERE task_key = :task AND session_key = :session",
        [{"task": hash_key(task_id), "session": session_hash} for task_id in task_ids],
    )


async def delete_ended_tasks(sql: SqlExecutor, session_hash: str) -> None:
    """Delete the records of the session's ended tasks."""
    statement = "DELETE FROM adktrace_tasks WHERE session_key = :session AND done"
    await sql.execute_statement(statement, session=session_hash)


async def _select_tasks(sql: SqlExecutor, **filters: Any) -> list[TaskRecord]:
    """Return the tasks whose columns equal `filters`, oldest first.

    Tasks of dead processes become "interrupted", or "pending" if another worker can continue them.
    """
    condition = " AND ".join(f"{column} = :{column}" for column in filters)
    query = f"""SELECT id, task_key, process, done, body, launch IS NOT NULL AS has_launch
        FROM adktrace_tasks WHERE {condition} ORDER BY id"""
    rows = await sql.fetch_rows(query, **filters)
    if dead_ids := await find_dead_owners(sql, [row for row in rows if not row["done"]]):
        orphaned_rows = [row for row in rows if not row["done"] and row["process"] in dead_ids]
        await sql.execute_batch(
            "UPDATE adktrace_tasks SET done = TRUE, process = :process, body = :body WHERE id = :id AND NOT done",
            [
                {"id": row["id"], "process": NO_PROCESS_ID, "body": _mark_body_interrupted(row["body"])}
                for row in orphaned_rows
                if not row["has_launch"]
            ],
        )
        for row in orphaned_rows:
            if row["has_launch"]:
                await apply_cancellation(sql, row["task_key"], row["process"])
        rows = await sql.fetch_rows(query, **filters)
    return sorted((_decode_task_row(row, dead_ids) for row in rows), key=lambda task: task.created_at)


def _decode_task_row(row: Any, dead_ids: set[int]) -> TaskRecord:
    task = decode_task(row["body"])
    is_waiting_for_worker = row["process"] == QUEUED_PROCESS_ID or row["process"] in dead_ids
    return replace(task, status="pending") if task.status == "running" and is_waiting_for_worker else task


def _mark_body_interrupted(body: bytes) -> bytes:
    error = "The process that ran the task stopped before the task ended."
    return encode_json(replace(decode_task(body), status="interrupted", error=error, ended_at=time.time()))


async def _find_ended_tasks(sql: SqlExecutor, keys: list[str]) -> set[str]:
    query = "SELECT task_key, process FROM adktrace_tasks WHERE task_key IN :keys AND NOT done"
    rows = await sql.fetch_rows(query, keys=keys)
    dead_ids = await find_dead_owners(sql, rows)
    return set(keys) - {row["task_key"] for row in rows if row["process"] not in dead_ids}


async def _find_cancelled_tasks(sql: SqlExecutor, keys: list[str]) -> list[str]:
    rows = await sql.fetch_rows("SELECT task_key FROM adktrace_tasks WHERE task_key IN :keys AND cancelled", keys=keys)
    return [row["task_key"] for row in rows]


class DatabasePromptStore:
    """A PromptStore in `database`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._approval_poller = ChangePoller(database, _find_resolved_prompts)

    async def ask(self, request: PermissionRequest) -> Approval:
        """Publish `request` and wait for its approval from any process."""
        database, session = self._database, get_session_key(request)
        prompt_hash = hash_key(*session, request.id)

        async def publish_request(sql: SqlExecutor) -> Approval | None:
            # This also restores the row if another process presumed this one dead and deleted it.
            body = await sql.fetch_value(
                _UPSERT_PROMPT,
                prompt=prompt_hash,
                session=hash_key(*session),
                process=sql.process_id,
                body=encode_json(request),
            )
            return None if body is None else Approval(**decode_json(body))

        async def delete_request(sql: SqlExecutor) -> None:
            await sql.execute_statement(_DELETE_PROMPT, prompt=prompt_hash)

        try:
            return await self._approval_poller.wait_for_result(
                prompt_hash,
                lambda: database.run_operation(publish_request, ordering_key=prompt_hash, needs_liveness_lock=True),
            )
        finally:
            await asyncio.wrap_future(database.run_with_retry(delete_request, ordering_key=prompt_hash))

    async def list_pending_requests(self, session: SessionKey) -> Sequence[PermissionRequest]:
        """Return the unanswered requests of `session`, oldest first."""
        rows = await self._database.run_operation(lambda sql: prune_prompts(sql, session))
        return [decode_request(row["body"]) for row in rows if row["answer"] is None]

    async def answer_request(self, session: SessionKey, request_id: str, approval: Approval) -> bool:
        """Resolve a request with `approval`. Return False if `request_id` is not pending in `session`."""
        prompt_hash = hash_key(*session, request_id)

        async def write_approval(sql: SqlExecutor) -> int:
            await prune_prompts(sql, session)
            sql.is_retryable = False  # A retry could not distinguish this approval from a concurrent one.
            return await sql.execute_statement(
                "UPDATE adktrace_prompts SET answer = :approval WHERE prompt_key = :prompt AND answer IS NULL",
                approval=encode_json(approval),
                prompt=prompt_hash,
            )

        is_stored = await self._database.run_operation(write_approval) > 0
        if is_stored:
            self._approval_poller.notify_subscribers(prompt_hash)
        return is_stored


async def prune_prompts(sql: SqlExecutor, session: SessionKey) -> list[Any]:
    """Delete the requests of `session` whose process is dead, and return the remaining rows."""
    rows = await sql.fetch_rows(
        "SELECT prompt_key, process, body, answer FROM adktrace_prompts WHERE session_key = :session ORDER BY id",
        session=hash_key(*session),
    )
    dead_ids = await sql.find_dead_processes([row["process"] for row in rows])
    await sql.execute_batch(
        _DELETE_PROMPT, [{"prompt": row["prompt_key"]} for row in rows if row["process"] in dead_ids]
    )
    return [row for row in rows if row["process"] not in dead_ids]


async def _find_resolved_prompts(sql: SqlExecutor, keys: list[str]) -> set[str]:
    query = "SELECT prompt_key FROM adktrace_prompts WHERE prompt_key IN :keys AND answer IS NULL"
    return set(keys) - {row["prompt_key"] for row in await sql.fetch_rows(query, keys=keys)}
