"""The protocols of tools and toolsets."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from adktrace.core.model import ToolDeclaration
from adktrace.core.monitoring import ReadonlyContext
from adktrace.runtime.contexts import ToolContext


@runtime_checkable
class Tool(Protocol):
    """An operation that a model can call.

    If it has an attribute `idempotent` that is True, a resumed turn may repeat a call that was interrupted.
    """

    @property
    def declaration(self) -> ToolDeclaration:
        """The name, description and parameter schema. The runtime reads it repeatedly, so build it once."""

    async def run(self, args: Mapping[str, Any], ctx: ToolContext) -> Any:
        """Execute one call. The runtime calls this inside the tool step, after applying the `ToolAccess` rules.

        Args:
            args: The model's arguments, frozen and not validated.
            ctx: The context of the call.

        Returns:
            The result. The model receives a value that is not a mapping as `{"result": value}`. A mapping with a
            truthy "error" fails the call.

        Raises:
            Exception: Any exception fails the call, and is reported to the model.
        """


@runtime_checkable
class Toolset(Protocol):
    """A source of tools that is queried at run time."""

    async def get_tools(self, ctx: ReadonlyContext) -> Sequence[Tool]:
        """List the tools. This is called each time an agent starts, possibly concurrently or on a new event loop.

        Args:
            ctx: The context of the agent.

        Returns:
            The tools that are available to the agent.
        """

    async def close(self) -> None:
        """Release resources. `Runner.close` calls this, and the toolset may be used again afterwards."""
