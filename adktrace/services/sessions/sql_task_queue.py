"""The ownership of the tasks that worker processes run. Such a task is a row of `adktrace_tasks` with a `launch`."""

import asyncio
from itertools import islice
from typing import Any

from adktrace.core.immutable import freeze
from adktrace.services.serialization import decode_json, decode_task, encode_json, hash_key
from adktrace.services.sessions.sql_stores import (
    NO_PROCESS_ID,
    QUEUED_PROCESS_ID,
    apply_cancellation,
    build_task_row,
    find_dead_owners,
)
from adktrace.services.sql.backend import SqlExecutor
from adktrace.services.sql.database import Database
from adktrace.services.task_queue import ClaimedTask, TaskLaunch
from adktrace.services.types import TaskRecord

_INSERT_TASK = f"""INSERT INTO adktrace_tasks (task_key, app_key, user_key, session_key, process, done, body, launch)
    VALUES (:task, :app, :user, :session, {QUEUED_PROCESS_ID}, :done, :body, :launch) ON CONFLICT DO NOTHING"""
_IS_OWNED_BY = "task_key = :task AND process = :owner AND NOT done"
# A task that was suspended in the process that spawned it has no launch.
_CLAIM_TASK = f"""UPDATE adktrace_tasks
    SET process = :process, crash_count = crash_count + :crash_count, launch = coalesce(launch, :default_launch)
    WHERE {_IS_OWNED_BY} AND NOT cancelled RETURNING body, launch, crash_count"""
_SELECT_UNFINISHED_TASKS = f"""SELECT task_key, process FROM adktrace_tasks
    WHERE app_key = :app AND NOT done AND launch IS NOT NULL AND process <> {NO_PROCESS_ID} ORDER BY id"""


class DatabaseTaskQueueStore:
    """A TaskQueueStore in `database`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # The `process` column cannot distinguish two claims of this process.
        self._claims: dict[str, object] = {}

    async def enqueue_task(self, record: TaskRecord, launch: TaskLaunch) -> None:
        """Store `record` without an owner, unless a task has its id."""
        row = build_task_row(record) | {"launch": encode_json(launch)}
        await self._database.run_operation(lambda sql: sql.execute_statement(_INSERT_TASK, **row))

    async def claim_task(self, task_id: str) -> ClaimedTask | None:
        """Make this process the task's owner. Return None if the task is unknown, is done or has a live owner."""
        task_hash, claim = hash_key(task_id), object()
        if self._claims.setdefault(task_hash, claim) is not claim:
            return None

        async def write_owner(sql: SqlExecutor) -> Any:
            rows = await sql.fetch_rows("SELECT process FROM adktrace_tasks WHERE task_key = :task", task=task_hash)
            has_crashed = bool(await find_dead_owners(sql, rows))
            if not rows or not (has_crashed or rows[0][0] in (NO_PROCESS_ID, QUEUED_PROCESS_ID, sql.process_id)):
                return None
            return await sql.fetch_rows(
                _CLAIM_TASK,
                task=task_hash,
                owner=rows[0][0],
                process=sql.process_id,
                crash_count=int(has_crashed),
                default_launch=encode_json(TaskLaunch()),
            )

        try:
            rows = await self._database.run_operation(write_owner, ordering_key=task_hash, needs_liveness_lock=True)
        except BaseException:
            await self._release_claim(task_hash, None)  # The write may have been committed.
            raise
        if not rows:
            del self._claims[task_hash]
            return None
        body, launch, crash_count = rows[0]
        return ClaimedTask(decode_task(body), TaskLaunch(**freeze(decode_json(launch))), crash_count)

    async def update_task(self, record: TaskRecord) -> None:
        """Store `record` if this process still owns the task."""
        statement, task_hash = f"UPDATE adktrace_tasks SET body = :body WHERE {_IS_OWNED_BY}", hash_key(record.id)
        body = encode_json(record)
        await self._database.run_operation(
            lambda sql: sql.execute_statement(statement, task=task_hash, owner=sql.process_id, body=body),
            ordering_key=task_hash,
        )

    async def release_task(self, record: TaskRecord) -> None:
        """Store `record` if this process still owns the task, and end the ownership."""
        await self._release_claim(hash_key(record.id), record)

    async def list_unowned_tasks(self, app_name: str, limit: int) -> list[TaskRecord]:
        """Return the oldest `limit` tasks of `app_name` that wait for a worker."""

        async def read_tasks(sql: SqlExecutor) -> list[TaskRecord]:
            rows = await sql.fetch_rows(_SELECT_UNFINISHED_TASKS, app=hash_key(app_name))
            absent_owners = await find_dead_owners(sql, rows) | {QUEUED_PROCESS_ID}
            keys = list(islice((row["task_key"] for row in rows if row["process"] in absent_owners), limit))
            query = "SELECT body FROM adktrace_tasks WHERE task_key IN :keys ORDER BY id"
            return [decode_task(row["body"]) for row in await sql.fetch_rows(query, keys=keys)]

        return await self._database.run_operation(read_tasks)

    async def _release_claim(self, task_hash: str, record: TaskRecord | None) -> None:
        values = {
            "process": NO_PROCESS_ID if record and (record.done or record.status == "suspended") else QUEUED_PROCESS_ID,
            "done": record is not None and record.done,
            "body": record and encode_json(record),
        }
        statement = f"""UPDATE adktrace_tasks SET process = :process, done = :done, body = coalesce(:body, body)
            WHERE {_IS_OWNED_BY}"""

        async def write_release(sql: SqlExecutor) -> None:
            await sql.execute_statement(statement, task=task_hash, owner=sql.process_id, **values)
            await apply_cancellation(sql, task_hash)
            self._claims.pop(task_hash, None)

        await asyncio.wrap_future(self._database.run_with_retry(write_release, ordering_key=task_hash))
