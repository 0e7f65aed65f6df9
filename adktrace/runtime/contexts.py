"""The contexts that callbacks and tools receive. Each is a public wrapper around an internal `Run`."""

from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from functools import wraps
from inspect import CORO_CREATED, getcoroutinestate, isawaitable
from pathlib import Path
from typing import Any, cast

from adktrace.core.content import Content, Part
from adktrace.core.ids import generate_invocation_id
from adktrace.core.immutable import EMPTY
from adktrace.core.monitoring import format_session_key
from adktrace.core.permissions import Access
from adktrace.core.steps import CallbackDetail
from adktrace.runtime.callbacks import Callbacks
from adktrace.runtime.directories import SessionDirectories
from adktrace.runtime.invocation import Invocation, Services
from adktrace.runtime.journal import format_label
from adktrace.runtime.run import Actions, Run, create_unawaited_error
from adktrace.runtime.state import State, WorkingState
from adktrace.runtime.steps import NOOP_STEP, StepRecorder, StepScope
from adktrace.runtime.turn import DEFAULT_CONFIG, Turn
from adktrace.services.artifacts.in_memory import InMemoryArtifactService
from adktrace.services.memory.base import Memory
from adktrace.services.memory.in_memory import InMemoryMemoryService
from adktrace.services.sessions.in_memory import InMemorySessionService
from adktrace.services.types import SessionKey, TaskSpec


def require_await[Method: Callable[..., Coroutine[Any, Any, Any]]](method: Method) -> Method:
    """Decorate a context method so that a missing `await` is an error, not an apparent approval or success."""

    @wraps(method)
    def call_method(ctx: CallbackContext, /, *args: Any, **kwargs: Any) -> _CheckedCoroutine:
        return _CheckedCoroutine(get_run(ctx), method(ctx, *args, **kwargs))

    return cast(Method, call_method)


class _CheckedCoroutine(Coroutine[Any, Any, Any]):
    """A coroutine that raises when tested for truth, and flags its `Run` when discarded before it starts.

    The second check assumes CPython's reference counting, which calls `__del__` as soon as the caller drops the
    object, and therefore before `Run.check_awaited`.
    """

    __slots__ = ("_coroutine", "_run")

    def __init__(self, run: Run, coroutine: Any) -> None:
        self._run = run
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, Any]:
        # The generator keeps this object alive. `await` would otherwise drop it before it starts the coroutine.
        return (yield from self._coroutine.__await__())

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __bool__(self) -> bool:
        self.close()
        raise create_unawaited_error(self._coroutine.__name__)

    def __del__(self) -> None:
        if getcoroutinestate(self._coroutine) == CORO_CREATED:
            self._run.unawaited_method = self._coroutine.__name__


class CallbackContext:
    """The context of agent and model callbacks: the fields of ReadonlyContext, writable state and artifacts.

    The runtime creates contexts. In a test, use `ToolContext.allow_all()`.
    """

    __slots__ = ("_run", "_state")

    def __init__(self, run: Run) -> None:
        self._run = run
        self._state: State | None = None

    def __adktrace_run__(self) -> Run:
        """Implement `get_run`. A special method adds no public name to the context."""
        return self._run

    @property
    def state(self) -> State:
        """The writable session state."""
        if self._state is None:
            self._state = State(self._run.state, self._run.get_or_create_write_log())
        return self._state

    @property
    def agent_name(self) -> str:
        """The name of the running agent."""
        return self._run.agent_name

    @property
    def user_content(self) -> Content | None:
        """The message that started the invocation, or None if the system started it."""
        return self._run.invocation.user_content

    @property
    def invocation_id(self) -> str:
        """The id of the invocation. Each agent tool call and background task has its own."""
        return self._run.invocation.id

    @property
    def turn_id(self) -> str:
        """The id of the turn, shared by its agent tool calls and background tasks."""
        return self._run.invocation.turn.id

    @property
    def labels(self) -> Mapping[str, str]:
        """The read-only labels of the turn, shared by its agent tool calls and background tasks."""
        return self._run.invocation.turn.labels

    @property
    def app_name(self) -> str:
        """The runner's application name."""
        return self._run.invocation.session_key.app_name

    @property
    def user_id(self) -> str:
        """The id of the user who owns the session."""
        return self._run.invocation.session_key.user_id

    @property
    def session_id(self) -> str:
        """The id of the session."""
        return self._run.invocation.session_key.session_id

    @property
    def session_key(self) -> str:
        """The escaped ids as "user/session", or "" outside a session."""
        return format_session_key(self.user_id, self.session_id)

    @require_await
    async def save_artifact(self, name: str, part: Part) -> int:
        """Save a new version of an artifact.

        Args:
            name: The artifact name. With the prefix "user:", all sessions of the user share the artifact.
            part: The text or binary data.

        Returns:
            The version number, starting at 0.

        Raises:
            TypeError: `name` is not a str.
        """
        invocation = self._run.invocation
        key = self._run.create_key(format_label("save", str(name)))
        if entry := await invocation.journal.take_entry("save", key):
            return cast(int, entry.value)
        with self._run.record_artifact_step("save", name) as step:
            if (replay := invocation.journal.replay) is None:
                version = await invocation.services.artifacts.save(invocation.owner_key, name, part)
            else:
                version = await replay.save_artifact(name, part, key)
            invocation.journal.entries.append(("save", key, version))
            _record_artifact_metadata(step, version, part)
            return version

    async def load_artifact(self, name: str, version: int | None = None) -> Part | None:
        """Load an artifact.

        Args:
            name: The artifact name.
            version: The version number, or None for the latest version.

        Returns:
            The content, or None if the artifact or version does not exist.

        Raises:
            TypeError: `name` is not a str.
        """
        invocation = self._run.invocation
        artifacts, journal = invocation.services.artifacts, invocation.journal
        key = self._run.create_key(format_label("load", str(name)))
        if (entry := await journal.take_entry("load", key)) and journal.is_replaying:
            artifact = None if entry.value is None else await artifacts.load(invocation.owner_key, name, entry.value)
            return artifact and artifact.part
        with self._run.record_artifact_step("load", name) as step:
            if journal.replay is None:
                artifact = await artifacts.load(invocation.owner_key, name, version)
            else:
                artifact = await journal.replay.load_artifact(name, version, key)
            journal.entries.append(("load", key, artifact and artifact.version))
            if artifact is None:
                step.update_detail(missing=True)
                return None
            _record_artifact_metadata(step, artifact.version, artifact.part)
            return artifact.part


def _record_artifact_metadata(step: StepScope, version: int, part: Part) -> None:
    # `part.size` encodes text, so it is skipped when there are no monitors.
    if step is not NOOP_STEP:
        step.update_detail(version=version, size=part.size, mime_type=part.mime_type)


class ToolContext(CallbackContext):
    """The context of tools and tool callbacks: a CallbackContext with permissions, tasks, memory, files and actions."""

    __slots__ = ()

    @staticmethod
    def allow_all() -> ToolContext:
        """Create a context outside any session, for tests and library code.

        Returns:
            A context with in-memory services that allows every permission request and cannot spawn tasks.
        """
        sessions = InMemorySessionService()
        services = Services(
            sessions=sessions,
            artifacts=InMemoryArtifactService(),
            memory=InMemoryMemoryService(),
            directories=SessionDirectories(None, sessions),
            recorder=StepRecorder(),
            plugin_callbacks={},
            permissions=None,
        )
        session_key = SessionKey("", "", "")
        invocation = Invocation(services, Turn("", DEFAULT_CONFIG), generate_invocation_id(), session_key, session_key)
        return ToolContext(Run(invocation, "", WorkingState.from_values(EMPTY)))

    @property
    def function_call_id(self) -> str:
        """The id of the tool call, or "" outside a tool call."""
        return "" if self._run.tool_call is None else self._run.tool_call.id

    @property
    def actions(self) -> Actions:
        """The writable control flow flags: `transfer_to_agent`, `escalate` and `skip_summarization`."""
        return self._run.get_or_create_actions()

    @property
    def async_agents(self) -> Sequence[str]:
        """The names of the runner's background agents."""
        return self._run.invocation.services.background_agent_names

    @property
    def files_key(self) -> str:
        """The `session_key` of the session that owns `files_dir` and the artifacts."""
        _, user_id, session_id = self._run.invocation.owner_key
        return format_session_key(user_id, session_id)

    @property
    def files_dir(self) -> Path:
        """The session's private directory, created on first access."""
        invocation = self._run.invocation
        return invocation.services.directories.create_directory(invocation.owner_key)

    async def list_artifacts(self) -> list[str]:
        """List the artifacts of the session and the user.

        Returns:
            The sorted artifact names.
        """
        invocation = self._run.invocation
        artifacts, journal, key = invocation.services.artifacts, invocation.journal, self._run.create_key("list")
        with self._run.record_artifact_step("list", ""):
            replay = journal.replay
            names = await (artifacts.list(invocation.owner_key) if replay is None else replay.list_artifacts(key))
            journal.entries.append(("list", key, tuple(names)))
            return list(names)

    async def search_memory(self, query: str, limit: int = 10) -> list[Memory]:
        """Search this user's sessions that were added to memory.

        Args:
            query: The search terms.
            limit: The maximum number of results.

        Returns:
            The matching messages, most relevant first.
        """
        invocation, key = self._run.invocation, self._run.create_key("search")
        if (replay := invocation.journal.replay) is None:
            memories = list(await invocation.services.memory.search(self.app_name, self.user_id, query, limit))
        else:
            memories = list(await replay.search_memory(key))
        invocation.journal.entries.append(("search", key, tuple(memories)))
        return memories

    @require_await
    async def request_permission(self, access: Access, reason: str = "", force_prompt: bool = False) -> bool:
        """Request a decision from the runner's `Permissions`.

        With `suspend_for`, a request that needs a person ends this call, and the tool runs again from its start when
        the turn is resumed. Therefore ask before acting.

        Args:
            access: The file, URL or tool to access.
            reason: The explanation that the prompter displays.
            force_prompt: Whether to prompt even for a path inside `files_dir`.

        Returns:
            Whether the access is allowed.

        Raises:
            TypeError: `access` is not a FileAccess, WebAccess or ToolAccess.
        """
        return await self._run.request_permission(access, str(reason), bool(force_prompt))

    @require_await
    async def spawn_task(self, spec: TaskSpec) -> str:
        """Start a background task.

        Args:
            spec: The kind, title and parameters of the task.

        Returns:
            The task id, or "" if tasks are unavailable: inside another task, or with `max_concurrent_tasks=0`.

        Raises:
            TypeError: `spec` is not a TaskSpec.
            ValueError: `spec` names an unregistered kind or an unknown background agent.
            ConnectionError: The task backend is unavailable. The task is stored, and starts when it is available.
        """
        run = self._run
        spawner = run.invocation.task_spawner
        if spawner is None:
            return ""
        journal, key = run.invocation.journal, run.create_key(format_label("task", str(getattr(spec, "kind", ""))))
        if entry := await journal.take_entry("task", key):
            return cast(str, entry.value)
        await journal.wait_until_live(key)
        task_id = await spawner.spawn_task(spec, run.invocation, run.agent_name, run.state, key)
        journal.entries.append(("task", key, task_id))
        return task_id


def get_run(ctx: CallbackContext) -> Run:
    """Return the internal object behind `ctx`, for runtime code that is called through a public interface."""
    return ctx.__adktrace_run__()


async def run_callbacks[T](
    callbacks: Callbacks, point: str, convert: Callable[[Any], T], ctx: CallbackContext, *args: Any
) -> T | None:
    """Call the functions of `point` with `(ctx, *args)`, each in a step, until one returns a value other than None.

    Returns:
        `convert(value)`, or None if every function returned None.
    """
    run = get_run(ctx)
    for function in callbacks.get(point, ()):
        name = getattr(function, "__qualname__", None) or type(function).__name__
        with run.record_step(point, CallbackDetail, function=name) as step:
            result = function(ctx, *args)
            if result is not None and isawaitable(result):
                result = await result
            run.check_awaited()
            if result is not None:
                step.update_detail(answered=True)
                return convert(result)
    return None
