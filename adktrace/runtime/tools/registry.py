"""Resolves an agent's tools: its static tools, the tools of its toolsets, and the transfer tool."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from adktrace.runtime.agent import AgentRun, BaseAgent
from adktrace.runtime.error_records import describe_error
from adktrace.runtime.tools.agent_tools import AgentTool, TransferTool
from adktrace.runtime.tools.base import Tool, Toolset
from adktrace.runtime.tools.builtin import exit_loop, load_memory
from adktrace.runtime.tools.function import FunctionTool
from adktrace.runtime.validation import to_list


class ToolIndex:
    """The uniquely named `tools` of the agent `agent_name`, with their declarations."""

    __slots__ = ("by_name", "declarations")

    def __init__(self, agent_name: str, tools: Iterable[Tool]) -> None:
        by_name: dict[str, Tool] = {}
        for tool in tools:
            name = tool.declaration.name
            if by_name.setdefault(name, tool) is not tool:
                raise ValueError(f"Agent {agent_name!r} has two tools named {name!r}. Rename one of them.")
        self.by_name: Mapping[str, Tool] = by_name
        self.declarations = tuple([tool.declaration for tool in by_name.values()])


class ToolRegistry:
    """The validated `tools` option of an LlmAgent.

    Attributes:
        toolsets: The toolsets in the option.
        agents: The agents that are called as tools.
        names: The names of the tools that are not in a toolset.
    """

    def __init__(self, agent_name: str, options: Sequence[Any]) -> None:
        options = to_list("tools", options)
        self.toolsets: list[Toolset] = [option for option in options if isinstance(option, Toolset)]
        tools = [_to_tool(option) for option in options if not isinstance(option, Toolset)]
        self._static_tools = tuple(ToolIndex(agent_name, tools).by_name.values())
        self.names = [tool.declaration.name for tool in self._static_tools]
        self.agents = [tool.agent for tool in self._static_tools if isinstance(tool, AgentTool)]

    async def resolve_tools(self, run: AgentRun) -> ToolIndex:
        """Return the tools that are available in `run`. The toolsets are queried on every call."""
        agent, tree = run.agent, run.tree
        index: ToolIndex | None = tree.tool_indexes.get(agent)
        if index is None:
            targets = tree.list_transfer_targets(agent)
            transfer_tools = [TransferTool(targets, tree.root)] if targets else []
            index = tree.tool_indexes[agent] = ToolIndex(agent.name, [*self._static_tools, *transfer_tools])
        if not self.toolsets:
            return index
        tools = list(index.by_name.values())
        for toolset in self.toolsets:
            tools += await _list_tools(toolset, run)
        return ToolIndex(agent.name, tools)


async def _list_tools(toolset: Toolset, run: AgentRun) -> Sequence[Tool]:
    """Query `toolset`, and record its declarations or its error, so that a replay needs no server."""
    journal, key, ctx = run.invocation.journal, run.create_key("toolset"), run.get_readonly_context()
    replay = journal.replay
    try:
        tools = list(await (toolset.get_tools(ctx) if replay is None else replay.list_tools(toolset, ctx, key)))
    except Exception as error:
        journal.entries.append(("toolset", key, describe_error(error)))
        raise
    journal.entries.append(("toolset", key, [tool.declaration for tool in tools]))
    return tools


def _to_tool(option: Any) -> Tool:
    if isinstance(option, BaseAgent):
        return AgentTool(option)
    if isinstance(option, Tool):
        return option
    if callable(option):
        return FunctionTool(option, idempotent=option is exit_loop or option is load_memory)
    raise TypeError(f"tools must contain functions, agents, Tools or Toolsets, got {type(option).__name__}.")
