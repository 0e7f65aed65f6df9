"""The built-in tools. Their docstrings are sent to the model."""

from datetime import UTC, datetime
from typing import Any

from adktrace.runtime.contexts import ToolContext


async def exit_loop(ctx: ToolContext) -> dict[str, Any]:
    """End the loop. Call this only when your instructions say that the work is done."""
    ctx.actions.escalate = True
    return {"exited": True}


async def load_memory(query: str, ctx: ToolContext) -> dict[str, Any]:
    """Search this user's earlier conversations.

    Args:
        query: The words to look for.
        ctx: The context of the tool call.
    """
    return {
        "memories": [
            {
                "text": memory.text,
                "author": memory.author,
                "time": datetime.fromtimestamp(memory.timestamp, UTC).isoformat(),
            }
            for memory in await ctx.search_memory(query)
        ]
    }
