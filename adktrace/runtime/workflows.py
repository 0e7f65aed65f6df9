"""Agents that run their sub-agents in a fixed pattern."""

import asyncio
from collections.abc import Sequence
from itertools import count
from urllib.parse import quote

from adktrace.runtime.agent import AgentResult, BaseAgent, InvocationContext, get_agent_run, run_agent
from adktrace.runtime.branches import gather_branches
from adktrace.runtime.callbacks import CallbackOption
from adktrace.runtime.journal import format_label
from adktrace.runtime.run import Run


class SequentialAgent(BaseAgent):
    """Runs its sub-agents in order. Each one receives the earlier replies, and the last reply is the result.

    The constructor's parameters and exceptions are those of `BaseAgent`.
    """

    is_workflow = True

    async def run(self, ctx: InvocationContext) -> None:
        """Run the sub-agents in order until one escalates.

        Args:
            ctx: The context of this run.
        """
        ctx.actions.escalate = await _run_sequentially(ctx, self.sub_agents)


class ParallelAgent(BaseAgent):
    """Runs its sub-agents concurrently, with shared state and separate histories, and concatenates their replies.

    The constructor's parameters and exceptions are those of `BaseAgent`.
    """

    is_workflow = True

    async def run(self, ctx: InvocationContext) -> None:
        """Run the sub-agents concurrently. The first exception cancels the other branches and propagates.

        If a branch suspends, the others continue until they complete or suspend.

        Args:
            ctx: The context of this run.
        """
        run = get_agent_run(ctx)

        async def run_branch(agent: BaseAgent) -> AgentResult:
            branch = "/".join(filter(None, (run.branch, quote(self.name, safe=""), quote(agent.name, safe=""))))
            key = run.create_key(format_label("branch", agent.name))
            return await run_agent(
                Run(run.invocation, self.name, run.state.create_branch(), key), run.tree, agent, branch
            )

        for result in await gather_branches(run.invocation.journal, run_branch, self.sub_agents):
            ctx.actions.escalate |= result.escalated
            if result.content is not None:
                run.result.add(result.content)


class LoopAgent(BaseAgent):
    """Runs its sub-agents in order, repeatedly, until one escalates or `max_iterations` is reached.

    Args:
        name: The agent's name, unique within its tree.
        sub_agents: The agents to run in each iteration.
        max_iterations: The maximum number of iterations, or None for no limit.
        description: The text from which other agents' models decide whether to delegate to this agent.
        before_agent_callback: One or more functions `(ctx)`. A returned value is the reply, and skips the loop.
        after_agent_callback: One or more functions `(ctx)`. A returned value is appended to the reply.

    Raises:
        ValueError: `name` is empty or reserved, `sub_agents` is empty, or `max_iterations` is less than 1.
        TypeError: A sub-agent or callback is invalid.
    """

    is_workflow = True

    def __init__(
        self,
        name: str,
        *,
        sub_agents: Sequence[BaseAgent],
        max_iterations: int | None = None,
        description: str = "",
        before_agent_callback: CallbackOption = None,
        after_agent_callback: CallbackOption = None,
    ) -> None:
        super().__init__(
            name,
            description=description,
            sub_agents=sub_agents,
            before_agent_callback=before_agent_callback,
            after_agent_callback=after_agent_callback,
        )
        if not self.sub_agents:
            raise ValueError(f"sub_agents of the LoopAgent {name!r} must not be empty.")
        if max_iterations is not None and max_iterations < 1:
            raise ValueError(
                f"max_iterations of the LoopAgent {name!r} must be 1 or more, or None, got {max_iterations}."
            )
        self.max_iterations = max_iterations

    async def run(self, ctx: InvocationContext) -> None:
        """Run the iterations.

        Args:
            ctx: The context of this run.
        """
        for _ in count() if self.max_iterations is None else range(self.max_iterations):
            if await _run_sequentially(ctx, self.sub_agents):
                return
            # Yield to the event loop. Otherwise a loop of agents that never suspend could not be cancelled.
            await asyncio.sleep(0)


async def _run_sequentially(ctx: InvocationContext, agents: Sequence[BaseAgent]) -> bool:
    """Run `agents` in order until one escalates, and return whether one did."""
    for agent in agents:
        if (await ctx.run(agent)).escalated:
            return True
    return False
