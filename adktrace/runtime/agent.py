"""The agent base class and the execution of agents.

These definitions are mutually recursive: `agent.run(ctx)` receives a context, and `ctx.run(agent)` runs an agent.
"""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import time
from typing import Any, ClassVar

from adktrace.core.content import Content, Part
from adktrace.core.events import Event
from adktrace.core.model import Usage
from adktrace.core.steps import AgentDetail, InvocationDetail, Origin
from adktrace.runtime.branches import ConcurrentChildren
from adktrace.runtime.callbacks import (
    CALLBACK_OPTIONS,
    CallbackOption,
    Callbacks,
    collect_callbacks,
    merge_callbacks,
    to_reply,
)
from adktrace.runtime.contexts import CallbackContext, ToolContext, get_run, run_callbacks
from adktrace.runtime.journal import format_label, join_key
from adktrace.runtime.run import Run
from adktrace.runtime.steps import NOOP_STEP, StepScope
from adktrace.runtime.turn import RunConfig
from adktrace.runtime.validation import FixedOptions, to_list
from adktrace.services.artifacts.base import ArtifactService
from adktrace.services.journal import CallbackRecord
from adktrace.services.memory.base import MemoryService
from adktrace.services.state_merge import StateConflictError
from adktrace.services.types import SessionService

RESERVED_AUTHORS = ("user", "system")
"""The event authors that are not agents."""


@dataclass(slots=True)
class AgentInternals:
    """The data that the runtime stores on an agent, kept apart from the attributes of user subclasses."""

    callbacks: Callbacks
    tool_agents: Sequence[BaseAgent] = ()
    """The agents that this agent calls as tools."""
    close_callbacks: Sequence[Callable[[], Awaitable[None]]] = ()
    """The functions that `Runner.close` calls."""
    parse_output: Callable[[str], Any] | None = None
    """Validates a reply against the agent's `output_schema`."""
    tool_names: Sequence[str] = ()
    """The names of the agent's tools, except those of its toolsets."""
    tree: AgentTree | None = None
    """The cached tree that has this agent as its root."""


class BaseAgent(FixedOptions):
    """Base class of all agents. For a custom agent, subclass it and override `run`.

    Concurrent turns share an agent, so it must not store per-turn state.

    Args:
        name: The agent's name, unique within its tree. "user" and "system" are reserved.
        description: The text from which other agents' models decide whether to delegate to this agent.
        sub_agents: The child agents.
        before_agent_callback: One or more functions `(ctx)`. A returned value is the reply, and skips the agent.
        after_agent_callback: One or more functions `(ctx)`. A returned value is appended to the reply.

    Attributes:
        is_workflow: Whether the agent only runs other agents.
        takes_transfers: Whether its sub-agents may transfer to it and to each other.
        disallow_transfer_to_parent: Whether its parent is excluded from its transfer targets.
        disallow_transfer_to_peers: Whether its siblings are excluded from its transfer targets.
        background: Whether delegating to the agent starts a background task.

    Raises:
        ValueError: `name` is empty or reserved.
        TypeError: `run` is not a coroutine function, or a sub-agent or callback is invalid.
    """

    is_workflow = False
    takes_transfers = False
    disallow_transfer_to_parent = False
    disallow_transfer_to_peers = False
    background = False
    _fixed_options: ClassVar[tuple[str, ...]] = CALLBACK_OPTIONS

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        sub_agents: Sequence[BaseAgent] = (),
        before_agent_callback: CallbackOption = None,
        after_agent_callback: CallbackOption = None,
    ) -> None:
        if not isinstance(name, str) or not name or name in RESERVED_AUTHORS:
            raise ValueError(f"An agent name must be a non-empty str other than {RESERVED_AUTHORS}, got {name!r}.")
        if not inspect.iscoroutinefunction(self.run):
            raise TypeError(f"{type(self).__name__}.run must be `async def`, and use `await ctx.emit(...)`, not yield.")
        self.name = name
        self.description = description
        self.sub_agents = tuple(to_list("sub_agents", sub_agents))
        for agent in self.sub_agents:
            if not isinstance(agent, BaseAgent):
                raise TypeError(f"sub_agents of {name!r} must contain agents, got {type(agent).__name__}.")
        self._internals = AgentInternals(
            collect_callbacks(before_agent=before_agent_callback, after_agent=after_agent_callback)
        )
        self._is_initialized = True

    async def run(self, ctx: InvocationContext) -> str | Content | None:
        """Execute the agent. Override this method, and use `ctx.emit` and `ctx.run` in it.

        Args:
            ctx: The context of this run.

        Returns:
            A reply to emit, or None.

        Raises:
            NotImplementedError: The subclass does not override this method.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `async def run(self, ctx)`.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __adktrace_internals__(self) -> AgentInternals:
        """Implement `get_internals`. A special method adds no public name to the agent."""
        return self._internals


def get_internals(agent: BaseAgent) -> AgentInternals:
    """Return the data that the runtime stores on `agent`."""
    return agent.__adktrace_internals__()


class AgentTree:
    """The parent-child relations below `root`. Agents do not reference a parent, so one can be in several trees.

    Attributes:
        root: The root agent.
        tool_indexes: The cache of `ToolRegistry`, by agent. An agent's transfer tool depends on its position in the
            tree and references other agents of it, so a cache on the agent would keep every such tree alive.
    """

    def __init__(self, root: BaseAgent) -> None:
        self.root = root
        self.tool_indexes: dict[BaseAgent, Any] = {}
        self._agents = {root.name: root}
        self._parents: dict[BaseAgent, BaseAgent] = {}
        queue = [root]
        for parent in queue:
            for agent in parent.sub_agents:
                _register_agent(self._agents, agent)
                self._parents.setdefault(agent, parent)
                queue.append(agent)

    def get_agent(self, name: str) -> BaseAgent:
        """Return the agent called `name`, or raise LookupError."""
        if name not in self._agents:
            raise LookupError(f"There is no agent named {name!r}. The agents are: {', '.join(self._agents)}.")
        return self._agents[name]

    def list_transfer_targets(self, agent: BaseAgent) -> list[BaseAgent]:
        """Return the agents to which the model of `agent` may transfer."""
        targets = list(agent.sub_agents)
        parent = self._parents.get(agent)
        if parent is not None and parent.takes_transfers:
            if not agent.disallow_transfer_to_parent:
                targets.append(parent)
            if not agent.disallow_transfer_to_peers:
                targets += [peer for peer in parent.sub_agents if peer is not agent]
        return targets

    def select_starting_agent(self, events: Sequence[Event]) -> BaseAgent:
        """Return the last active agent in `events` if transfers can lead from it to the root, or else the root."""
        if not (self.root.takes_transfers and self.root.sub_agents):
            return self.root
        agent = ancestor = self._agents.get(_find_last_active_agent_name(events), self.root)
        while ancestor is not self.root:
            if not ancestor.takes_transfers or ancestor.disallow_transfer_to_parent:
                return self.root
            ancestor = self._parents[ancestor]
        return agent


def get_agent_tree(root: BaseAgent) -> AgentTree:
    """Return the tree below `root`, building it on first use."""
    internals = get_internals(root)
    if internals.tree is None:
        internals.tree = AgentTree(root)
    return internals.tree


def _find_last_active_agent_name(events: Sequence[Event]) -> str:
    """Return the last transfer target, or else the first agent, of the latest turn that has an agent event."""
    name, turn_id = "", None
    for event in reversed(events):
        if name and event.turn_id != turn_id:
            break
        if event.transfer_to:
            return event.transfer_to
        if event.author not in RESERVED_AUTHORS:
            name, turn_id = event.author, event.turn_id
    return name


def list_reachable_agents(root: BaseAgent) -> list[BaseAgent]:
    """Return `root` and, recursively, all sub-agents and agents that are called as tools."""
    agents, visited = [root], {root}
    for parent in agents:
        for agent in (*parent.sub_agents, *get_internals(parent).tool_agents):
            if agent not in visited:
                visited.add(agent)
                agents.append(agent)
    return agents


def find_background_agents(root: BaseAgent) -> dict[str, BaseAgent]:
    """Return the background agents that are reachable from `root`, by name."""
    agents: dict[str, BaseAgent] = {}
    for agent in list_reachable_agents(root):
        if agent.background:
            _register_agent(agents, agent)
    return agents


def _register_agent(agents: dict[str, BaseAgent], agent: BaseAgent) -> None:
    if agents.setdefault(agent.name, agent) is not agent:
        raise ValueError(f"Two different agents are named {agent.name!r}. Agent names must be unique.")


@dataclass(slots=True)
class AgentResult:
    """The result of running an agent, as returned by `InvocationContext.run`.

    Attributes:
        content: The reply, or None if the agent did not reply.
        output: The validated reply of an agent with an `output_schema`, or None.
        finish_reason: The finish reason of the model response that is the reply.
        escalated: Whether the agent requested to exit the innermost LoopAgent.
    """

    content: Content | None = None
    output: Any = None
    finish_reason: str | None = None
    escalated: bool = False

    @property
    def text(self) -> str:
        """The text of the reply, or "" if there is none."""
        return "" if self.content is None else self.content.text

    def add(self, further: Content) -> None:
        """Append to the reply, separated by a blank line.

        Args:
            further: The content to append.
        """
        existing_parts = () if self.content is None else (*self.content.parts, Part("\n\n"))
        self.content = Content("model", (*existing_parts, *further.parts))


class AgentRun(Run):
    """The execution state of one agent step.

    Attributes:
        tree: The tree in which transfers are resolved.
        agent: The running agent.
        branch: The parallel branch, as a path of agent names.
        callbacks: The callbacks of the plugins and of the agent.
        result: The result so far.
        children: The `ctx.run` calls in progress, or None before the first.
        next_agent: A transfer target that the caller must run next.
        prompt_hash: The label `prompt` of an LlmAgent that has monitors.
    """

    __slots__ = ("agent", "branch", "callbacks", "children", "next_agent", "prompt_hash", "result", "tree")

    def __init__(self, parent: Run, tree: AgentTree, agent: BaseAgent, branch: str) -> None:
        invocation = parent.invocation
        Run.__init__(self, invocation, agent.name, parent.state, parent.create_key(format_label("agent", agent.name)))
        self.tree = tree
        self.agent = agent
        self.branch = branch
        self.callbacks = merge_callbacks(invocation.services.plugin_callbacks, get_internals(agent).callbacks)
        self.result = AgentResult()
        self.children: ConcurrentChildren | None = None
        self.next_agent: BaseAgent | None = None
        self.prompt_hash = ""

    def create_callback_context(self, key: str) -> CallbackContext:
        """Return a context for the agent or model callbacks of the step `key`."""
        return CallbackContext(Run(self.invocation, self.agent_name, self.state, key))

    def record_callbacks(self, ctx: CallbackContext, reply: Content | None = None) -> None:
        """Record the `reply` and the state writes of the callbacks that received `ctx`."""
        run, journal = get_run(ctx), self.invocation.journal
        writes = journal.describe_writes(run.key, run.get_written_values())
        journal.entries.append(("callbacks", run.key, CallbackRecord(reply, writes)))

    def inherit_reply(self, result: AgentResult) -> None:
        """Make the reply of a child's `result`, if it has one, this agent's reply."""
        if result.content is not None:
            self.result = AgentResult(result.content, result.output, result.finish_reason)

    def append_event(self, content: Content | None, key: str | None, **fields: Any) -> Awaitable[Event]:
        """Append an event by this agent, as the step `key`, without sending it to the stream."""
        return self.invocation.append_event(self.agent_name, content, self.state, key, branch=self.branch, **fields)

    async def emit_event(
        self, content: Content | None, key: str, usage: Usage | None = None, finish_reason: str | None = None
    ) -> None:
        """Append an event by this agent and send it to the stream."""
        invocation = self.invocation
        event = await invocation.append_event(
            self.agent_name, content, self.state, key, branch=self.branch, usage=usage, finish_reason=finish_reason
        )
        if invocation.event_sink is not None:
            await invocation.send_event(event)

    async def emit_reply(self, content: Content) -> None:
        """Emit `content` and make it the agent's reply."""
        self.result = AgentResult(content)
        await self.emit_event(content, self.create_key("message"))

    async def emit_partial_event(self, content: Content | None, restarts: bool = False) -> None:
        """Send a partial event to the stream, if there is one."""
        invocation = self.invocation
        if invocation.event_sink is not None:
            ids = next(invocation.event_ids), self.agent_name, invocation.turn.id, invocation.id
            event = Event(*ids, time(), content, partial=True, branch=self.branch, restarts=restarts)
            await invocation.send_event(event)

    async def execute_step(self) -> None:
        """Run the agent and its callbacks in an agent step, and commit the remaining state changes."""
        turn, journal = self.invocation.turn, self.invocation.journal
        await turn.raise_if_cancelled()
        if journal.is_concurrent:
            await journal.record_begin(self.key)
        is_replayed = journal.playback is not None and journal.playback.find_entry("agent", self.key)
        with (
            NOOP_STEP
            if is_replayed
            else self.record_step(self.agent_name, AgentDetail, workflow=self.agent.is_workflow) as step
        ):
            try:
                await self._run_with_callbacks(step)
                await turn.raise_if_cancelled()
            except GeneratorExit:
                raise
            except BaseException:
                # The stream's consumer may have exited, so this event is only stored.
                if self._has_uncommitted_state() and not journal.is_replaying:
                    with suppress(StateConflictError):  # It must not replace a cancellation or the original error.
                        await self.append_event(None, None)
                raise
            if self._has_uncommitted_state():
                await self.emit_event(None, f"{self.key}/state")
            if not is_replayed:
                journal.entries.append(("agent", self.key, None))
            self.result.escalated = self.actions is not None and self.actions.escalate

    def _has_uncommitted_state(self) -> bool:
        return bool(self.state.uncommitted_keys) and self.invocation.session is not None

    async def _run_with_callbacks(self, step: StepScope) -> None:
        callbacks = self.callbacks
        if "before_agent" in callbacks:
            reply = await self._run_agent_callbacks("before_agent")
            if reply is not None:
                step.set_outcome("skipped")
                await self.emit_reply(reply)
                return
            await self.invocation.turn.raise_if_cancelled()
        return_value = await self.agent.run(InvocationContext(self))
        if self.invocation.journal.is_concurrent:
            await self.invocation.journal.record_begin(f"{self.key}/end")
        if isinstance(return_value, (str, Part, Content)):
            await self.emit_reply(to_reply(return_value))
        if self.actions is not None and self.actions.transfer_to_agent:
            await self._transfer_control(self.actions.transfer_to_agent, step)
        if "after_agent" in callbacks:
            reply = await self._run_agent_callbacks("after_agent")
            if reply is not None:
                self.result.add(reply)
                await self.emit_event(reply, f"{self.key}/after_agent")

    async def _run_agent_callbacks(self, point: str) -> Content | None:
        """Run or replay the callbacks of `point`, and return their reply."""
        journal, key = self.invocation.journal, f"{self.key}/{point}"
        playback, ctx = journal.playback, self.create_callback_context(key)
        if entry := await journal.take_entry("callbacks", key):
            record: CallbackRecord = entry.value
            if record.writes and record.writes.temporary_keys and key not in journal.temporary_state:
                # `temp:` values do not survive a crash, so the callbacks must produce them again.
                await run_callbacks(self.callbacks, point, to_reply, ctx)
                journal.describe_writes(key, get_run(ctx).get_written_values())
            else:
                journal.replay_writes(key, entry, self.state)
            return record.reply
        if playback is not None:
            has_passed = (
                playback.has_child_entries(self.key)
                if point == "before_agent"
                else playback.find_entry("agent", self.key)
            )
            if not has_passed:
                await playback.wait_until_live(key)
        reply = await run_callbacks(self.callbacks, point, to_reply, ctx)
        if not journal.is_replaying:
            self.record_callbacks(ctx, reply)
        return reply

    async def _transfer_control(self, target_name: str, step: StepScope) -> None:
        """Run a sub-agent in this step, or leave any other target to the caller, so nesting follows the tree."""
        target: BaseAgent | None = self.tree.get_agent(target_name)
        step.update_detail(transferred_to=target_name)
        while target is not None and target in self.agent.sub_agents:
            child_run = AgentRun(self, self.tree, target, self.branch)
            await child_run.execute_step()
            self.inherit_reply(child_run.result)
            self.get_or_create_actions().escalate |= child_run.result.escalated
            target = child_run.next_agent
        self.next_agent = target


class InvocationContext(ToolContext):
    """The context of `BaseAgent.run`: a ToolContext with the services, the event history, `emit` and `run`."""

    __slots__ = ()
    _run: AgentRun

    def __adktrace_run__(self) -> AgentRun:
        """Implement `get_agent_run`."""
        return self._run

    @property
    def agent(self) -> BaseAgent:
        """The running agent."""
        return self._run.agent

    @property
    def session_service(self) -> SessionService:
        """The runner's session service."""
        return self._run.invocation.services.sessions

    @property
    def artifact_service(self) -> ArtifactService:
        """The runner's artifact service."""
        return self._run.invocation.services.artifacts

    @property
    def memory_service(self) -> MemoryService:
        """The runner's memory service."""
        return self._run.invocation.services.memory

    @property
    def config(self) -> RunConfig:
        """The turn's configuration."""
        return self._run.invocation.turn.config

    @property
    def events(self) -> Sequence[Event]:
        """The session's events so far, including those of this invocation."""
        invocation = self._run.invocation
        return (*invocation.earlier_events, *invocation.events)

    async def emit(self, content: str | Part | Content, *, partial: bool = False) -> None:
        """Emit a message. The last complete message is the agent's reply.

        Args:
            content: The message.
            partial: Whether this is a chunk of streamed text, which is sent to the stream and not stored.

        Raises:
            TypeError: `content` has an unsupported type.
        """
        content = to_reply(content.content if isinstance(content, Event) else content)
        await (self._run.emit_partial_event(content) if partial else self._run.emit_reply(content))

    async def run(self, agent: BaseAgent) -> AgentResult:
        """Run another agent in this invocation. Its reply becomes this agent's reply, unless a later one follows.

        Args:
            agent: The agent to run.

        Returns:
            The result of `agent`, or of the last agent that it transferred to.
        """
        run = self._run
        run.children = run.children or ConcurrentChildren(run.invocation.journal)
        result = await run.children.run_child(run_agent(run, run.tree, agent, run.branch))
        run.inherit_reply(result)
        return result


def get_agent_run(ctx: InvocationContext) -> AgentRun:
    """Return the internal object behind `ctx`, for the `run` methods of the built-in agents."""
    return ctx.__adktrace_run__()


async def run_agent(parent: Run, tree: AgentTree, agent: BaseAgent, branch: str = "") -> AgentResult:
    """Run `agent` and then each transfer target as children of `parent`, and return the last result."""
    while True:
        run = AgentRun(parent, tree, agent, branch)
        await run.execute_step()
        if run.next_agent is None:
            return run.result
        agent = run.next_agent


async def run_invocation(
    root: Run,
    origin: Origin,
    execute: Callable[[], Awaitable[AgentResult]],
    prepare: Callable[[StepScope], Awaitable[None]] | None = None,
    session_wait: float = 0.0,
) -> AgentResult:
    """Run a turn, an agent tool call or a task in an invocation step.

    Args:
        root: The invocation, its state and the name of its first agent.
        origin: What started the invocation.
        execute: Runs the agent or task handler, after the user message is appended.
        prepare: Receives the step and runs inside it, before the user message is appended.
        session_wait: The seconds that a turn has waited for its session, by which the step is backdated.

    Returns:
        The result of `execute`.
    """
    invocation = root.invocation
    playback, message_key = invocation.journal.playback, join_key(root.key, "user_message")
    with root.record_step(
        root.agent_name,
        InvocationDetail,
        origin=origin,
        session_wait=session_wait,
        turn_number=invocation.turn_number,
        resumed=playback is not None and (invocation.session is not None or playback.is_replaying),
        earlier_duration=invocation.journal.earlier_duration if playback and invocation.session is not None else 0.0,
    ) as step:
        if prepare is not None:
            await prepare(step)
        # A task handler has no message, but its first event commits the inherited state.
        if invocation.user_content is not None or origin == "task":
            await invocation.append_event("user", invocation.user_content, root.state, message_key)
        try:
            result = await execute()
        finally:
            step.update_detail(prompt_hash=invocation.turn.prompt_hash)
        step.update_detail(reply=result.content)
        return result
