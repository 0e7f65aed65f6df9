"""The tools through which one agent delegates to another."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from adktrace.core.content import Content, Part
from adktrace.core.ids import generate_invocation_id
from adktrace.core.model import ToolDeclaration
from adktrace.runtime.agent import BaseAgent, get_agent_tree, run_agent, run_invocation
from adktrace.runtime.contexts import ToolContext, get_run
from adktrace.runtime.errors import InvalidArgumentsError, UnknownResultError
from adktrace.runtime.invocation import Invocation
from adktrace.runtime.run import Run
from adktrace.services.types import AGENT_TASK_KIND, TaskSpec

_BACKGROUND_DESCRIPTION = "It works in the background: you get a task id now, and its result in a later turn."


class AgentTool:
    """A tool that sends a request to an agent. The agent shares the caller's state and artifacts, but not its history.

    Args:
        agent: The agent to call.
        skip_summarization: Whether the result is the calling agent's reply, without a further model call.

    Attributes:
        declaration: The name, description and parameter schema that the model receives.

    Raises:
        TypeError: `agent` is not a BaseAgent.
    """

    def __init__(self, agent: BaseAgent, *, skip_summarization: bool = False) -> None:
        if not isinstance(agent, BaseAgent):
            raise TypeError(f"agent must be a BaseAgent, got {type(agent).__name__}.")
        self.agent = agent
        self._skip_summarization = skip_summarization
        request = {"type": "string", "description": "What to do, with all that is needed: it sees nothing else."}
        self.declaration = ToolDeclaration(
            _format_tool_name(agent),
            _describe_agent(agent) or f"Ask the agent {agent.name}.",
            {"type": "object", "properties": {"request": request}, "required": ["request"]},
        )

    async def run(self, args: Mapping[str, Any], ctx: ToolContext) -> Any:
        """Run the agent, or start it as a task if it is a background agent.

        Args:
            args: The model's arguments, with the key "request".
            ctx: The context of the tool call.

        Returns:
            `{"result": reply}`, or `{"task_id": id, "status": "started"}` for a task.

        Raises:
            ValueError: `args["request"]` is not a string.
        """
        request = args.get("request")
        if not isinstance(request, str):
            raise InvalidArgumentsError("The arguments are invalid: request must be a string.")
        result = await _delegate_request(self.agent, request, ctx)
        if self._skip_summarization:
            ctx.actions.skip_summarization = True
        return result


class TransferTool:
    """The `transfer_to_agent` tool, which offers `targets` to an agent in the tree of `root`."""

    def __init__(self, targets: Sequence[BaseAgent], root: BaseAgent) -> None:
        self._targets = {agent.name: agent for agent in targets}
        self._root = root
        properties: dict[str, Any] = {"agent_name": {"type": "string", "enum": list(self._targets)}}
        if any(agent.background for agent in targets):
            properties["request"] = {"type": "string", "description": "For a background agent: all that it needs."}
        self.declaration = ToolDeclaration(
            "transfer_to_agent",
            "Hand the conversation to another agent when it is better suited to answer. The agents are:\n"
            + "\n".join(f"- {agent.name}: {_describe_agent(agent)}" for agent in targets),
            {"type": "object", "properties": properties, "required": ["agent_name"]},
        )

    async def run(self, args: Mapping[str, Any], ctx: ToolContext) -> Any:
        """Request a transfer to `args["agent_name"]`, or delegate to it if it is a background agent below the root."""
        name = args.get("agent_name")
        target = self._targets.get(name) if isinstance(name, str) else None
        if target is None:
            raise InvalidArgumentsError(f"agent_name must be one of: {', '.join(self._targets)}.")
        if target.background and target is not self._root:
            user_text = "" if ctx.user_content is None else ctx.user_content.text
            return await _delegate_request(target, str(args.get("request") or user_text), ctx)
        ctx.actions.transfer_to_agent = target.name
        return {"transferred_to": target.name}


def _format_tool_name(agent: BaseAgent) -> str:
    return re.sub(r"[^\w-]", "_", agent.name, flags=re.ASCII)


def _describe_agent(agent: BaseAgent) -> str:
    return f"{agent.description} {_BACKGROUND_DESCRIPTION}".strip() if agent.background else agent.description


async def _delegate_request(agent: BaseAgent, request: str, ctx: ToolContext) -> Any:
    """Spawn a task for a background `agent` if tasks are available. Otherwise run it as a nested invocation."""
    if agent.background:
        task_id = await ctx.spawn_task(TaskSpec(AGENT_TASK_KIND, agent.name, {"agent": agent.name, "request": request}))
        if task_id:
            return {"task_id": task_id, "status": "started"}
    caller = get_run(ctx)
    if caller.is_in_doubt and not caller.is_idempotent:
        raise UnknownResultError
    caller.has_nested_invocation = True
    parent, state = caller.invocation, caller.state.create_nested()
    invocation = Invocation(
        services=parent.services,
        turn=parent.turn,
        id=generate_invocation_id(),
        session_key=parent.session_key,
        owner_key=parent.owner_key,
        user_content=Content("user", (Part(request),)),
        task_spawner=parent.task_spawner,
        permission_timer=caller.get_or_create_permission_timer(),
        journal=parent.journal,
        caller_write_log=caller.get_or_create_write_log(),
        commits_call_starts=caller.key in parent.journal.held_calls,
        usages=parent.usages,
        costs=parent.costs,
    )
    root = Run(invocation, agent.name, state, caller.create_key("invocation"))
    result = await run_invocation(root, "agent_tool", partial(run_agent, root, get_agent_tree(agent), agent))
    if caller.tool_call is None or caller.tool_call.name != _format_tool_name(agent):
        await caller.commit_start_if_held()  # Another tool has called this one, and may act next.
    return {"result": result.text if result.output is None else result.output}
