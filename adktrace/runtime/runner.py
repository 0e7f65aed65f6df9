"""The runtime's entry point."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from adktrace.core.content import Content, Part
from adktrace.core.ids import generate_id, generate_invocation_id
from adktrace.core.immutable import EMPTY, freeze
from adktrace.core.labels import merge_labels
from adktrace.core.monitoring import Monitor, ReadonlyContext
from adktrace.core.scores import create_score
from adktrace.pricing.prices_file import read_prices_from_environment
from adktrace.runtime.agent import (
    BaseAgent,
    find_background_agents,
    get_agent_tree,
    get_internals,
    list_reachable_agents,
)
from adktrace.runtime.callbacks import Plugin, collect_plugin_callbacks
from adktrace.runtime.contexts import CallbackContext
from adktrace.runtime.directories import SessionDirectories
from adktrace.runtime.invocation import Invocation, Services
from adktrace.runtime.permissions import Permissions
from adktrace.runtime.permissions.pending_poller import PendingRequestPoller
from adktrace.runtime.permissions.session_prompter import Approvals
from adktrace.runtime.run import Run
from adktrace.runtime.state import TEMP_PREFIX, WorkingState
from adktrace.runtime.steps import StepRecorder
from adktrace.runtime.streaming import EventStream
from adktrace.runtime.tasks.backend import WorkerTaskBackend
from adktrace.runtime.tasks.manager import TaskHandler, TaskManager, TaskScheduler
from adktrace.runtime.turn import DEFAULT_CONFIG, EventSink, RunConfig, Turn, TurnResult
from adktrace.runtime.turn_execution import resume_turn, run_turn
from adktrace.runtime.user_deletion import delete_user_data
from adktrace.runtime.validation import FixedOptions, check_service, check_type, to_list
from adktrace.services.artifacts.base import USER_PREFIX, ArtifactService
from adktrace.services.artifacts.in_memory import InMemoryArtifactService
from adktrace.services.journal import require_journal_store
from adktrace.services.memory.base import MemoryService
from adktrace.services.memory.in_memory import InMemoryMemoryService
from adktrace.services.sessions.in_memory import InMemorySessionService
from adktrace.services.task_queue import require_task_queue
from adktrace.services.types import Session, SessionKey, SessionService
lazy from adktrace.runtime.recording.export import export_recording
lazy from adktrace.runtime.recording.turn_recording import TurnRecording

DEFAULT_USER_ID = "user"

Message = str | Content | None


class Runner(FixedOptions):
    """Runs an agent with its services and monitors. One runner serves concurrent users, sessions and turns.

    Args:
        agent: The root agent.
        app_name: The namespace of sessions and artifacts. Defaults to the agent's name.
        monitors: The monitors that receive every step.
        permissions: The permission policy. The default has no rules and no prompter.
        session_service: The session storage. Defaults to in-memory.
        artifact_service: The artifact storage. Defaults to in-memory.
        memory_service: The memory storage. Defaults to in-memory.
        plugins: Callbacks for every agent.
        files_root: The parent of the session directories. Defaults to a temporary directory, or to the user's data
            directory with a durable session service.
        task_kinds: The background task handlers `(params, ctx)`, by task kind.
        max_concurrent_tasks: The maximum number of running background tasks per event loop. 0 disables tasks.
        task_backend: A TemporalTaskBackend, to run tasks in workers. By default, they run in this process.
        labels: Up to 16 pairs of strings that every turn carries, such as `{"region": "eu"}`.

    Attributes:
        approvals: Lists and answers pending permission prompts, and revokes grants.
        tasks: Queries, awaits and cancels background tasks.

    Raises:
        TypeError: An argument has the wrong type, or a monitor, plugin or handler has the wrong signature.
        ValueError: `max_concurrent_tasks` is negative, a task kind is reserved, two agents have the same name, or
            a label or the file in ADKTRACE_PRICES is invalid, or `task_backend` has no session database.
        NotImplementedError: `permissions` has `suspend_for`, and a custom session service stores no journals.
    """

    _fixed_options = (
        *("agent", "app_name", "monitors", "permissions", "plugins", "files_root", "task_kinds"),
        *("session_service", "artifact_service", "memory_service", "max_concurrent_tasks", "task_backend", "labels"),
    )

    def __init__(
        self,
        agent: BaseAgent,
        app_name: str | None = None,
        *,
        monitors: Sequence[Monitor] | None = None,
        permissions: Permissions | None = None,
        session_service: SessionService | None = None,
        artifact_service: ArtifactService | None = None,
        memory_service: MemoryService | None = None,
        plugins: Sequence[Plugin] | None = None,
        files_root: str | os.PathLike[str] | None = None,
        task_kinds: Mapping[str, TaskHandler] | None = None,
        max_concurrent_tasks: int = 16,
        task_backend: WorkerTaskBackend | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(agent, BaseAgent):
            raise TypeError(f"agent must be a BaseAgent, such as LlmAgent(...), got {type(agent).__name__}.")
        if max_concurrent_tasks < 0:
            raise ValueError(f"max_concurrent_tasks must be 0 or more, got {max_concurrent_tasks}.")
        check_type("app_name", app_name, str, "a str")
        check_type("permissions", permissions, Permissions, "a Permissions(allow=[...], prompter=...)")
        check_service("session_service", session_service, "open", "DatabaseSessionService(url)")
        check_service("artifact_service", artifact_service, "load", "ObjectStoreArtifactService(url)")
        check_service("memory_service", memory_service, "search", "DatabaseMemoryService(url)")
        check_service("task_backend", task_backend, "run_worker", "TemporalTaskBackend(address)")
        self._labels = merge_labels(labels)
        self.agent = agent
        self.app_name = agent.name if app_name is None else app_name
        self.session_service: SessionService = session_service or InMemorySessionService()
        self.artifact_service: ArtifactService = artifact_service or InMemoryArtifactService()
        self.memory_service: MemoryService = memory_service or InMemoryMemoryService()
        if permissions is not None and permissions.suspend_for is not None:
            require_journal_store(self.session_service)
        if task_backend is not None:
            require_task_queue(self.session_service)
        self.approvals = Approvals(self.session_service, app_name=self.app_name)
        background_agents = find_background_agents(agent)
        self._scheduler = TaskScheduler(background_agents, max_concurrent_tasks, task_backend)
        self.tasks = TaskManager(self.app_name, self.session_service, self._scheduler)
        for kind, handler in (task_kinds or {}).items():
            self.tasks.register(kind, handler)
        self._task_spawner = self._scheduler if max_concurrent_tasks else None
        self._tree = get_agent_tree(agent)
        self._ask_session_id = generate_id()
        self._services = Services(
            sessions=self.session_service,
            artifacts=self.artifact_service,
            memory=self.memory_service,
            directories=SessionDirectories(files_root, self.session_service),
            recorder=StepRecorder(to_list("monitors", monitors)),
            plugin_callbacks=collect_plugin_callbacks(to_list("plugins", plugins)),
            permissions=Permissions() if permissions is None else permissions,
            background_agent_names=freeze(sorted(background_agents)),
            prices=read_prices_from_environment(),
        )
        self._poller: PendingRequestPoller | None = None
        recorder = self._services.recorder
        if permissions is not None and permissions.suspend_for is not None and recorder.pending_request_hooks:
            self._poller = PendingRequestPoller(require_journal_store(self.session_service), recorder, self.app_name)
        self._start_polling()
        self._is_initialized = True

    @property
    def monitor_errors(self) -> int:
        """The number of exceptions that monitors have raised."""
        return self._services.recorder.error_count

    async def run(
        self,
        message: Message,
        user_id: str = DEFAULT_USER_ID,
        session_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        config: RunConfig | None = None,
        *,
        labels: Mapping[str, str] | None = None,
    ) -> TurnResult:
        """Run one turn. Turns of the same session run sequentially. An exception from the turn has `turn_id`.

        Args:
            message: The user's message, or None for a turn that the system starts.
            user_id: The user who owns the session.
            session_id: The session. An unknown id or None creates a session.
            state: Values to merge into the session state before the agent runs.
            config: The turn's configuration.
            labels: The turn's labels, which are added to the runner's.

        Returns:
            The reply, events and token usage of the turn.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: A label is invalid, or there are more than 16.
            ModelError: A model call failed after all retries and the fallback.
            ModelCallLimitError: The turn exceeded `config.max_model_calls`.
            CostLimitError: The turn reached `config.max_cost_usd`.
            OutputValidationError: The reply does not match the agent's `output_schema`.
            TemplateError: An instruction references a missing state key or artifact.
            McpError: An MCP server could not be started, reached or listed.
            SessionBusyError: The calling turn holds the lock on this session.
            SessionLostError: The process lost the lock on a durable session.
            StateConflictError: A write to a shared state key outside a tool call conflicts with another session's.
        """
        invocation = self._create_invocation(message, user_id, session_id, config, labels)
        return await run_turn(invocation, self._tree, _freeze_state_updates(state))

    def stream(
        self,
        message: Message,
        user_id: str = DEFAULT_USER_ID,
        session_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        config: RunConfig | None = None,
        *,
        labels: Mapping[str, str] | None = None,
    ) -> EventStream:
        """Run one turn and stream its events, including partial text: `async with runner.stream(...) as events`.

        Args:
            message: The user's message, or None for a turn that the system starts.
            user_id: The user who owns the session.
            session_id: The session. An unknown id or None creates a session.
            state: Values to merge into the session state before the agent runs.
            config: The turn's configuration.
            labels: The turn's labels, which are added to the runner's.

        Returns:
            An async context manager and iterator. Iteration raises the same exceptions as `run`, and
            StreamTimeoutError if the turn was cancelled because no event was read for `config.stream_timeout` seconds.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: A label is invalid, or there are more than 16.
        """
        invocation = self._create_invocation(message, user_id, session_id, config, labels)
        state_updates = _freeze_state_updates(state)

        async def run_streamed_turn(event_sink: EventSink) -> TurnResult:
            invocation.event_sink = event_sink
            return await run_turn(invocation, self._tree, state_updates)

        return EventStream(run_streamed_turn, invocation.turn)

    async def resume(
        self, turn_id: str, *, user_id: str = DEFAULT_USER_ID, session_id: str, state: Mapping[str, Any] | None = None
    ) -> TurnResult:
        """Continue a turn that is suspended, failed, was cancelled or lost its process, and its suspended tasks.

        Completed model and tool calls are not repeated. Any number of processes may call this at the same time.

        Args:
            turn_id: The id of the turn.
            user_id: The user who owns the session.
            session_id: The session.
            state: Values for `temp:` keys, which do not survive a crash.

        Returns:
            The result of the entire turn. It is the stored result if the turn has completed, and has the status
            "suspended" if a request is still unanswered.

        Raises:
            KeyError: The session has no journal of this turn.
            ValueError: `state` has a key without the prefix "temp:".
            ConnectionError: A task must continue, and the task backend is unavailable.
            JournalMismatchError: The agent's code has changed so that the journal does not match it.
            NotImplementedError: A custom session service stores no journals. The exceptions of `run` also propagate.
        """
        invocation = self._create_resumed_invocation(turn_id, user_id, session_id)
        return await self._resume_turn_and_tasks(invocation, freeze_temporary_values(state), None)

    def resume_stream(
        self, turn_id: str, *, user_id: str = DEFAULT_USER_ID, session_id: str, state: Mapping[str, Any] | None = None
    ) -> EventStream:
        """Call `resume` and stream the events that it adds: `async with runner.resume_stream(...) as events`.

        Args:
            turn_id: The id of the turn.
            user_id: The user who owns the session.
            session_id: The session.
            state: Values for `temp:` keys, which do not survive a crash.

        Returns:
            An async context manager and iterator, as from `stream`. Iteration raises the exceptions of `resume`.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: `state` has a key without the prefix "temp:".
        """
        invocation = self._create_resumed_invocation(turn_id, user_id, session_id)
        resume = partial(self._resume_turn_and_tasks, invocation, freeze_temporary_values(state))
        return EventStream(resume, invocation.turn)

    async def export_turn(
        self, turn_id: str, *, user_id: str | None = None, session_id: str | None = None
    ) -> TurnRecording:
        """Read a turn from the session service, for `adktrace.testing.replay_turn`. Credentials are masked.

        Args:
            turn_id: The id of the turn, which may have failed, been cancelled or be suspended.
            user_id: The user who owns the session. With `session_id`, it defaults to "user", and otherwise to anyone.
            session_id: The session. Without it, the application's sessions are scanned.

        Returns:
            The recording, which contains the user's conversation and state.

        Raises:
            TypeError: An id is not a str.
            KeyError: There is no such turn, it was stored without a journal, or it ended before its first agent.
            NotImplementedError: A custom session service stores no journals.
        """
        if not isinstance(turn_id, str):
            raise TypeError(f"turn_id must be a str, got {type(turn_id).__name__}.")
        key: SessionKey | None
        if session_id is not None:
            key = self._create_session_key(DEFAULT_USER_ID if user_id is None else user_id, session_id)
        else:
            key = await require_journal_store(self.session_service).find_session(self.app_name, turn_id)
        if key is None or user_id not in (None, key.user_id):
            raise KeyError(
                f"The application {self.app_name!r} has no journal of the turn {turn_id!r}. The turn is not in this "
                "session store, or an earlier adktrace release stored it before journals existed."
            )
        return await export_recording(self.session_service, self.artifact_service, key, turn_id)

    async def ask(self, text: Message) -> str:
        """Run one turn in a single session that belongs to this runner. It raises the same exceptions as `run`.

        Args:
            text: The user's message.

        Returns:
            The text of the reply.
        """
        return (await self.run(text, session_id=self._ask_session_id)).text

    def run_sync(
        self,
        message: Message,
        user_id: str = DEFAULT_USER_ID,
        session_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        config: RunConfig | None = None,
        *,
        labels: Mapping[str, str] | None = None,
    ) -> TurnResult:
        """Call `run` in a new event loop, and wait for the turn's background tasks before the loop closes.

        Args:
            message: The user's message, or None for a turn that the system starts.
            user_id: The user who owns the session.
            session_id: The session. An unknown id or None creates a session.
            state: Values to merge into the session state before the agent runs.
            config: The turn's configuration.
            labels: The turn's labels, which are added to the runner's.

        Returns:
            The reply, events and token usage of the turn.

        Raises:
            RuntimeError: An event loop is running in this thread. The exceptions of `run` also propagate.
        """

        async def run_turn_and_tasks() -> TurnResult:
            try:
                result = await self.run(message, user_id, session_id, state, config, labels=labels)
            except Exception:
                await self._scheduler.drain_tasks(None)
                raise
            await self._scheduler.drain_tasks(None)
            return result

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise RuntimeError("run_sync cannot be called from a running event loop. Use: await runner.run(...)")
        return asyncio.run(run_turn_and_tasks())

    async def get_session(self, *, user_id: str = DEFAULT_USER_ID, session_id: str) -> Session | None:
        """Read a session.

        Args:
            user_id: The user who owns the session.
            session_id: The session.

        Returns:
            The stored state and events, or None if the session does not exist.

        Raises:
            TypeError: An id is not a str.
        """
        return await self.session_service.get(self._create_session_key(user_id, session_id))

    async def add_session_to_memory(self, *, user_id: str = DEFAULT_USER_ID, session_id: str) -> None:
        """Make a session's messages searchable for its user. Repeated calls add no duplicates.

        Args:
            user_id: The user who owns the session.
            session_id: The session.

        Raises:
            KeyError: The session does not exist.
        """
        session = await self.get_session(user_id=user_id, session_id=session_id)
        if session is None:
            raise KeyError(f"User {user_id!r} has no session {session_id!r}.")
        await self.memory_service.add_session(session)

    async def list_artifacts(self, *, user_id: str = DEFAULT_USER_ID, session_id: str = "") -> list[str]:
        """List the artifacts of a session and its user.

        Args:
            user_id: The user who owns the artifacts.
            session_id: The session, or "" for user-scoped artifacts only.

        Returns:
            The sorted artifact names.

        Raises:
            TypeError: An id is not a str.
        """
        return list(await self.artifact_service.list(self._create_session_key(user_id, session_id)))

    async def load_artifact(
        self, name: str, version: int | None = None, *, user_id: str = DEFAULT_USER_ID, session_id: str = ""
    ) -> Part | None:
        """Load an artifact.

        Args:
            name: The artifact name.
            version: The version number, or None for the latest version.
            user_id: The user who owns the artifact.
            session_id: The session. Required unless `name` starts with "user:".

        Returns:
            The content, or None if the artifact or version does not exist.

        Raises:
            ValueError: `session_id` is required and missing.
        """
        artifact = await self.artifact_service.load(self._create_owner_key(name, user_id, session_id), name, version)
        return None if artifact is None else artifact.part

    async def save_artifact(
        self, name: str, part: Part, *, user_id: str = DEFAULT_USER_ID, session_id: str = ""
    ) -> int:
        """Save a new version of an artifact, in a step outside any turn.

        Args:
            name: The artifact name.
            part: The text or binary data.
            user_id: The user who owns the artifact.
            session_id: The session. Required unless `name` starts with "user:".

        Returns:
            The version number, starting at 0.

        Raises:
            ValueError: `session_id` is required and missing.
        """
        run = self._create_standalone_run(self._create_owner_key(name, user_id, session_id))
        return await CallbackContext(run).save_artifact(name, part)

    async def delete_artifact(self, name: str, *, user_id: str = DEFAULT_USER_ID, session_id: str = "") -> bool:
        """Delete all versions of an artifact, in a step outside any turn.

        Args:
            name: The artifact name.
            user_id: The user who owns the artifact.
            session_id: The session. Required unless `name` starts with "user:".

        Returns:
            Whether the artifact existed.

        Raises:
            ValueError: `session_id` is required and missing.
        """
        owner_key = self._create_owner_key(name, user_id, session_id)
        with self._create_standalone_run(owner_key).record_artifact_step("delete", name) as step:
            existed = await self.artifact_service.delete(owner_key, name)
            step.update_detail(missing=not existed)
            return existed

    async def record_score(
        self,
        turn_id: str,
        name: str,
        value: float,
        comment: str | None = None,
        user_id: str = "",
        session_id: str = "",
    ) -> None:
        """Record an evaluation of a turn. A TracingMonitor exports it, and the newest value of each name counts.

        Args:
            turn_id: The `turn_id` of the turn's result or context.
            name: The name of the score, such as "thumbs".
            value: A number, or a bool for 1 and 0.
            comment: An explanation, which is exported only if content is captured.
            user_id: The user who owns the turn. Erasure then finds the score even where the turn is not stored.
            session_id: The session of the turn.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: `turn_id` is empty, `name` is invalid, or `value` is out of range.
        """
        if not isinstance(turn_id, str):
            raise TypeError(f"turn_id must be a str, such as result.turn_id, got {type(turn_id).__name__}.")
        if not turn_id:
            raise ValueError("turn_id must not be empty.")
        app_name, user_id, session_id = self._create_session_key(user_id, session_id)
        ctx = ReadonlyContext("", self.agent.name, turn_id, user_id, session_id, app_name)
        recorder = self._services.recorder
        recorder.call_hooks(recorder.score_hooks, ctx, create_score(name, value, comment))

    async def delete_user(self, user_id: str) -> None:
        """Delete a user's sessions, `user:` state, artifacts, memory, grants, requests, journals, tasks and files.

        It first cancels the user's tasks, denies their prompts and waits for their running turns, in every process.
        If it fails or is cancelled, call it again to delete the remainder.

        Args:
            user_id: The user, who need not exist.

        Raises:
            TypeError: `user_id` is not a str.
            NotImplementedError: A custom service has no `delete_user` method. Nothing is deleted.
            SessionBusyError: The caller is one of the user's turns or tasks.
            TimeoutError: Another connection's open transaction keeps the deleted rows in a SQLite file.
        """
        if not isinstance(user_id, str):
            raise TypeError(f"user_id must be a str, got {type(user_id).__name__}.")
        await delete_user_data(self._services, self.app_name, user_id)

    async def run_worker(self, shutdown_timeout: float = 20.0) -> None:
        """Run the application's tasks from `task_backend` until this call is cancelled, as `adktrace worker` does.

        Args:
            shutdown_timeout: The seconds that running tasks have to end after the cancellation. Those that remain
                are handed over to another worker.

        Raises:
            ValueError: The runner has no `task_backend`, `max_concurrent_tasks` is 0, or `shutdown_timeout` is invalid.
            ConnectionError: The task backend is unavailable at the start, or rejects the worker.
        """
        await self._scheduler.run_worker(self.app_name, self._services, shutdown_timeout)

    async def close(self, timeout: float | None = 30.0) -> None:
        """Wait for background tasks, interrupt those that remain, and close the toolsets.

        The services stay open, because other runners may share them.

        Args:
            timeout: The seconds to wait for background tasks, or None for no limit.
        """
        async with AsyncExitStack() as exit_stack:
            for agent in list_reachable_agents(self.agent):
                for close_callback in get_internals(agent).close_callbacks:
                    exit_stack.push_async_callback(close_callback)
            if self._poller is not None:
                exit_stack.push_async_callback(self._poller.stop_polling)
            await self._scheduler.drain_tasks(timeout)

    async def __aenter__(self) -> Self:
        self._start_polling()
        return self

    async def __aexit__(self, exc_type: object, exc_value: BaseException | None, traceback: object) -> None:
        await (self.close() if exc_value is None or isinstance(exc_value, Exception) else self.close(timeout=0))

    def _start_polling(self) -> None:
        if self._poller is not None:
            self._poller.start_polling()

    def __adktrace_services__(self) -> Services:
        """Return the runner's dependencies, for `replay_turn`. A special method adds no public name to the runner."""
        return self._services

    def _create_session_key(self, user_id: str, session_id: str) -> SessionKey:
        if not (isinstance(user_id, str) and isinstance(session_id, str)):
            raise TypeError(f"user_id and session_id must be str, got {user_id!r} and {session_id!r}. Use str(...).")
        return SessionKey(self.app_name, user_id, session_id)

    def _create_owner_key(self, artifact_name: str, user_id: str, session_id: str) -> SessionKey:
        if not (session_id or artifact_name.startswith(USER_PREFIX)):
            raise ValueError(f"Artifact {artifact_name!r} is session-scoped. Pass session_id=...")
        return self._create_session_key(user_id, session_id)

    def _create_standalone_run(self, session_key: SessionKey) -> Run:
        """Return a Run for recording a step outside any turn."""
        invocation = Invocation(self._services, Turn("", DEFAULT_CONFIG, self._labels), "", session_key, session_key)
        return Run(invocation, self.agent.name, WorkingState.from_values(EMPTY))

    async def _resume_turn_and_tasks(
        self, invocation: Invocation, temporary_values: Mapping[str, Any] | None, event_sink: EventSink | None
    ) -> TurnResult:
        invocation.event_sink = event_sink
        self._start_polling()
        await self._scheduler.resume_tasks(self._services, invocation.session_key, invocation.turn.id)
        return await resume_turn(invocation, self._tree, temporary_values)

    def _create_resumed_invocation(self, turn_id: str, user_id: str, session_id: str) -> Invocation:
        if not isinstance(turn_id, str):
            raise TypeError(f"turn_id must be a str, got {type(turn_id).__name__}.")
        key = self._create_session_key(user_id, session_id)
        return Invocation(self._services, Turn(turn_id, DEFAULT_CONFIG), "", key, key, task_spawner=self._task_spawner)

    def _create_invocation(
        self,
        message: Message,
        user_id: str,
        session_id: str | None,
        config: RunConfig | None,
        labels: Mapping[str, str] | None,
    ) -> Invocation:
        session_key = self._create_session_key(user_id, generate_id() if session_id in (None, "") else session_id)
        check_type("config", config, RunConfig, "a RunConfig(...)")
        self._start_polling()
        return Invocation(
            services=self._services,
            turn=Turn(generate_id(), config or DEFAULT_CONFIG, merge_labels(labels, self._labels)),
            id=generate_invocation_id(),
            session_key=session_key,
            owner_key=session_key,
            user_content=_to_user_content(message),
            task_spawner=self._task_spawner,
        )


def _to_user_content(message: Message) -> Content | None:
    if isinstance(message, str):
        return Content("user", (Part(message),))
    if message is None:
        return None
    if not isinstance(message, Content):
        raise TypeError(
            f"message must be a str, None or Content(role='user', parts=[Part(...)]), got {type(message).__name__}."
        )
    return message if message.role == "user" else Content("user", message.parts)


def freeze_temporary_values(state: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Validate and freeze `state`, which may have only `temp:` keys."""
    values = _freeze_state_updates(state)
    for key in values or ():
        if not key.startswith(TEMP_PREFIX):
            raise ValueError(f'state of a resumed or replayed turn must have only "{TEMP_PREFIX}" keys, got {key!r}.')
    return values


def _freeze_state_updates(state: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if state is None:
        return None
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a mapping with str keys, got {type(state).__name__}.")
    for key in state:
        if not isinstance(key, str):
            raise TypeError(f"state must be a mapping with str keys, got the key {key!r}.")
    return {key: freeze(value, key) for key, value in state.items()}
