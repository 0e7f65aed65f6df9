"""Executes one background task and maintains its record."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from time import time
from typing import Any, NamedTuple

from adktrace.core.backoff import Backoff
from adktrace.core.content import Content, Part
from adktrace.core.ids import generate_invocation_id
from adktrace.core.immutable import thaw
from adktrace.core.private_values import iterate_argument_values
from adktrace.core.rate_limited_logging import RateLimitedLogger
from adktrace.core.steps import TaskDetail
from adktrace.runtime.agent import AgentResult, BaseAgent, get_agent_tree, run_agent, run_invocation
from adktrace.runtime.concurrency import count_cancel_requests, is_interruption
from adktrace.runtime.contexts import ToolContext, require_await
from adktrace.runtime.invocation import Invocation, Services, current_task_parent, session_lock_owners
from adktrace.runtime.permissions.stored_requests import list_turn_requests
from adktrace.runtime.playback import JournalIndex
from adktrace.runtime.resumption import read_journal_index, record_input, restore_invocation, run_part, start_playback
from adktrace.runtime.run import Run
from adktrace.runtime.state import TEMP_PREFIX, WorkingState
from adktrace.runtime.step_errors import get_error_message
from adktrace.runtime.steps import NOOP_STEP, current_step
from adktrace.runtime.suspension import Suspension, find_suspension
from adktrace.runtime.tools.call_recovery import hold_suspended_call, recover_call
from adktrace.runtime.tools.results import to_json
from adktrace.runtime.turn import Turn
from adktrace.services.journal import StoredRequest
from adktrace.services.task_queue import TaskLaunch
from adktrace.services.types import TaskRecord

logger = logging.getLogger("adktrace")

_UNCOPIED_STATE_PREFIXES = ("app:", "user:", TEMP_PREFIX)
HANDLER_KEY = "/tool:handler#0"
"""A handler is journaled like a tool call: after a suspension it runs again from its start."""
_CANCEL_WATCH_BACKOFF = Backoff(initial_seconds=0.5, max_seconds=5.0)


class TaskTarget(NamedTuple):
    """The agent or async handler that runs a task, and whether the handler may run again after an interruption."""

    agent_or_handler: BaseAgent | Callable[..., Any]
    is_idempotent: bool = False


class TaskContext(ToolContext):
    """The context of a task handler: a ToolContext for the task's sub-session, with progress reporting."""

    __slots__ = ("_task_run",)

    def __init__(self, run: Run, task_run: TaskRun) -> None:
        super().__init__(run)
        self._task_run = task_run

    @property
    def task_id(self) -> str:
        """The id of the running task."""
        return self._task_run.record.id

    @require_await
    async def report_progress(self, fraction: float | None = None, message: str = "") -> None:
        """Store the task's progress in its record. This has no effect after the task has ended.

        Args:
            fraction: The completed fraction from 0 to 1, or None if it is unknown.
            message: A description of the current activity.

        Raises:
            ValueError: `fraction` is out of range.
        """
        if fraction is not None and not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, or None, got {fraction}.")
        if not self._task_run.record.done:
            await self._task_run.save_record(progress=fraction, progress_message=str(message))


class TaskRun:
    """One execution of a background task, until it ends or is suspended.

    Args:
        record: The task's record.
        target: The agent or async handler to run.
        services: The runner's services.
        turn: The turn that spawned the task.
        agent_name: The agent that spawned the task.

    Attributes:
        record: The current record.
        invocation: The task's root invocation.
        agent_name: The task's own agent, or for a handler the agent that spawned it.
        initial_save_done: Set once the first save of the record has succeeded or failed, or will not happen.
        initial_save_error: The exception of that save, if any. The task does not run in that case.
        replay_done: Set once `resume_task` has checked the code against the journal, or cannot do so at once.
    """

    def __init__(
        self,
        record: TaskRecord,
        target: TaskTarget,
        services: Services,
        turn: Turn,
        agent_name: str,
    ) -> None:
        self.record = record
        self.initial_save_done = asyncio.Event()
        self.initial_save_error: Exception | None = None
        self.replay_done = asyncio.Event()
        self._target, self._is_idempotent = target
        self._store = services.sessions.tasks
        self._is_cancel_requested = False
        self._step = NOOP_STEP
        self.invocation = Invocation(services, turn, generate_invocation_id(), record.session, record.parent)
        self.invocation.journal.task_id = record.id
        self.agent_name = agent_name
        if isinstance(self._target, BaseAgent):
            # An invalid tree must raise in the caller, not in the task.
            self.agent_name = get_agent_tree(self._target).root.name
            self.invocation.user_content = Content("user", (Part(str(record.params.get("request") or record.title)),))

    async def save_record(self, **changes: Any) -> None:
        """Apply `changes` to the fields of `record` and store it."""
        self.record = replace(self.record, **changes)
        await self._write_record(self.record)

    def create_launch(self, parent_state: Mapping[str, Any]) -> TaskLaunch:
        """Return what another process needs to run the task on a copy of `parent_state`. Call it in the turn."""
        turn, recorder, parent_step = self.invocation.turn, self.invocation.services.recorder, current_step.get()
        trace_context: dict[str, str] = {}
        ctx = self.invocation.get_readonly_context(self.agent_name, parent_state)
        recorder.call_hooks(recorder.trace_capture_hooks, ctx, (parent_step and parent_step.step.id, trace_context))
        state, config = _copy_session_values(parent_state), asdict(turn.config)
        return TaskLaunch(self.agent_name, state, config, turn.labels, turn.model_call_count, turn.cost, trace_context)

    async def execute_task(self, semaphore: asyncio.Semaphore, parent_state: Mapping[str, Any]) -> None:
        """Store the initial record, run the target on a copy of `parent_state`, and store the final record."""
        launched_by = self._detach_from_turn()

        async def start_target() -> Any:
            try:
                await self.save_record()
            except Exception as error:  # noqa: BLE001 - InProcessTaskBackend.start_task raises it.
                self.initial_save_error = error
                return None
            finally:
                self.initial_save_done.set()
            root = Run(self.invocation, self.agent_name, WorkingState.from_values(parent_state))
            with self._record_task_step(root, launched_by):
                async with semaphore:
                    self.invocation.session = await session_lock.enter_async_context(sessions.open(self.record.session))
                    await self.save_record(status="running")
                    self._open_first_part(root, parent_state)
                    return await self._run_target(root)

        sessions = self.invocation.services.sessions
        async with AsyncExitStack() as session_lock:
            await self._store_outcome(start_target, session_lock)

    async def resume_task(self, semaphore: asyncio.Semaphore) -> None:
        """Continue the task from its journal if it is suspended or interrupted, and store the final record."""
        self._detach_from_turn()
        invocation, turn_id = self.invocation, self.record.turn_id
        sessions = invocation.services.sessions

        async def continue_target() -> Any:
            assert invocation.journal.playback is not None
            invocation.journal.playback.on_live = self.replay_done.set
            if semaphore.locked():
                self.replay_done.set()
            with self._record_task_step(root, None):
                async with semaphore:
                    await self.save_record(status="running")
                    return await self._run_target(root)

        try:
            async with AsyncExitStack() as session_lock:
                invocation.session = await session_lock.enter_async_context(sessions.open(self.record.session))
                # Another process may have continued the task while this one waited for the lock.
                record = await self._store.get_task(self.record.id)
                index = await read_journal_index(sessions, self.record.session, turn_id)
                if record is None or record.status not in ("suspended", "interrupted") or not (index and index.input):
                    return
                requests = (await list_turn_requests(sessions, record.parent, turn_id)).get(record.id, [])
                if record.status == "suspended" and not any(item.resolution for item in requests):
                    return
                root = self._restore_root(index, requests)
                if self._has_unrepeatable_start(index):
                    # The handler may have acted, so the task remains interrupted, and its requests are void.
                    await invocation.journal.discard_requests(invocation.session, turn_id)
                    return
                self.record = record
                await self.save_record(status="pending", error=None, ended_at=None)
                self.initial_save_done.set()
                await self._store_outcome(continue_target, session_lock)
        except Exception:
            logger.warning(
                "The background task %s (%s) was not resumed.", self.record.id, self.record.kind, exc_info=True
            )
        finally:
            self.initial_save_done.set()
            self.replay_done.set()

    async def _write_record(self, record: TaskRecord) -> None:
        await self._store.save_task(record)

    def _open_first_part(self, root: Run, parent_state: Mapping[str, Any]) -> None:
        """Start the journal in the locked sub-session, and give `root` a copy of `parent_state`."""
        session = self.invocation.session
        assert session is not None
        self.invocation.earlier_events = session.events
        self.invocation.journal.open_part(session, self.record.turn_id)
        root.state = WorkingState.from_values(session.state, _copy_session_values(parent_state))
        record_input(root, None)

    def _restore_root(self, index: JournalIndex, requests: Sequence[StoredRequest]) -> Run:
        """Return the Run that replays `index` in the locked sub-session."""
        assert index.input is not None
        restore_invocation(self.invocation, index, index.input)
        return Run(self.invocation, index.input.agent_name, start_playback(self.invocation, index, requests))

    def _has_unrepeatable_start(self, index: JournalIndex) -> bool:
        return HANDLER_KEY in index.started_calls and not self._is_idempotent

    def _detach_from_turn(self) -> int | None:
        """Clear the context that the asyncio task has inherited, and return the id of the step that started it."""
        parent_step = current_step.get()
        current_step.set(None)
        current_task_parent.set(self.record.parent)
        session_lock_owners.set(())
        return parent_step.step.id if parent_step else None

    async def _store_outcome(self, execute: Callable[[], Awaitable[Any]], session_lock: AsyncExitStack) -> None:
        """Await `execute` and store the record that it ends with. `session_lock` holds the task's sub-session."""
        journal = self.invocation.journal
        try:
            result = await execute()
            if self.initial_save_error is not None:
                return
            final_fields: dict[str, Any] = {"status": "completed", "result": result}
        except Suspension:
            # The lock is still held, so that a process that resumes the task reads this status.
            await self.save_record(status="suspended")
            return
        except asyncio.CancelledError:
            final_fields = {"status": "cancelled" if self._is_cancel_requested else "interrupted"}
            if not self._is_cancel_requested:
                logger.warning(
                    "The background task %s (%s) was interrupted, because its runner or event loop stopped. "
                    "To let tasks finish, use `async with runner` or `await runner.tasks.wait(id)`.",
                    self.record.id,
                    self.record.kind,
                )
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and is_interruption(error):
                raise
            final_fields = {"status": "failed", "error": f"{type(error).__name__}: {get_error_message(error)}"}
            if journal.playback is not None and error is journal.playback.error and journal.requests:
                logger.warning(
                    "The background task %s (%s) remains suspended. %s", self.record.id, self.record.kind, error
                )
                await self.save_record(status="suspended", error=final_fields["error"])
                return
            logger.warning(
                "The background task %s (%s) raised %s.", self.record.id, self.record.kind, type(error).__name__
            )
        try:
            with suppress(Exception):  # The final record matters more than the removal of void requests.
                if journal.requests and final_fields["status"] in ("cancelled", "failed"):
                    await journal.discard_requests(self.invocation.session, self.record.turn_id)
                await session_lock.aclose()
            await self.save_record(ended_at=time(), **final_fields)
        except asyncio.CancelledError:
            # The target has finished, and waiters need the final record, so the save is repeated during shutdown.
            await self.save_record(ended_at=time(), **final_fields)

    @contextmanager
    def _record_task_step(self, root: Run, launched_by: int | None) -> Iterator[None]:
        """Run the block in the task step, and cancel it when any process requests that."""
        record, is_resumed = self.record, root.invocation.journal.playback is not None
        cancel_watcher = asyncio.create_task(self._watch_for_cancellation(asyncio.current_task()))
        try:
            with root.record_step(
                record.kind,
                TaskDetail,
                task_id=record.id,
                title=record.title,
                launched_by=launched_by,
                resumed=is_resumed,
                earlier_duration=root.invocation.journal.earlier_duration,
            ) as step:
                step.add_private_values(iterate_argument_values(record.params))
                self._step = step
                yield
        finally:
            cancel_watcher.cancel()

    async def _run_target(self, root: Run) -> Any:
        """Run the agent or handler in an invocation step, and return its result as JSON."""
        target = self._target
        if isinstance(target, BaseAgent):
            execute = partial(run_agent, root, get_agent_tree(target), target)
        else:
            execute = partial(self._run_handler, target, Run(root.invocation, root.agent_name, root.state, HANDLER_KEY))
        try:
            result = await run_invocation(root, "task", partial(run_part, root, execute))
        finally:
            root.state.close()
        return to_json(result.text if isinstance(target, BaseAgent) and result.output is None else result.output)

    async def _run_handler(self, handler: Callable[..., Any], run: Run) -> AgentResult:
        journal, run.is_idempotent = run.invocation.journal, self._is_idempotent
        if journal.playback is not None:
            await recover_call(journal.playback, run, is_committed=False)
        await run.commit_start_if_held()
        try:
            output = to_json(await handler(thaw(self.record.params), TaskContext(run, self)))
            run.check_awaited()
            return AgentResult(output=output)
        except asyncio.CancelledError as error:
            if count_cancel_requests():
                raise
            raise RuntimeError("The task handler awaited a future that was cancelled.") from error
        except BaseException as error:
            if find_suspension(error):
                hold_suspended_call(run)
            raise
        finally:
            if run.state.uncommitted_keys and not journal.is_replaying:
                await run.invocation.append_event(run.agent_name, None, run.state)

    async def _watch_for_cancellation(self, task: asyncio.Task[Any] | None) -> None:
        """Cancel `task` when any process requests it through the task store."""
        limited_logger, failure_count = RateLimitedLogger(logger), 0
        while not self._is_cancel_requested:
            try:
                await self._store.wait_for_cancel(self.record.id)
                self._is_cancel_requested = True
                self._step.update_detail(cancel_requested=True)
            except Exception as error:
                failure_count += 1
                message = "The task %s cannot be cancelled while the task store is unavailable."
                limited_logger.log(None, logging.WARNING, message, self.record.id, exc_info=error)
                await asyncio.sleep(_CANCEL_WATCH_BACKOFF.compute_delay(failure_count))
        if task is not None:
            task.cancel()


def _copy_session_values(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not key.startswith(_UNCOPIED_STATE_PREFIXES)}
