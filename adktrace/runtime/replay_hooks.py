"""The points at which `adktrace.testing.replay_turn` substitutes recorded results for a turn's external calls."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from adktrace.core.content import Part
from adktrace.core.model import Model
from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.permissions import PermissionRequest
from adktrace.runtime.permissions import Decision
from adktrace.services.artifacts.base import Artifact
from adktrace.services.memory.base import Memory


class ReplayHooks(Protocol):
    """Each `key` is a step key. Tools, toolsets and their contexts are `Any`, because they import this module."""

    live_model: bool
    """Whether model calls reach the model, so that a retry must wait for its delay."""

    def wrap_model(self, model: Model, key: str) -> Model:
        """Return the model that serves the attempts of the call `key`."""

    async def run_tool(self, tool: Any, ctx: Any) -> Any:
        """Return or raise what `tool` does for the call of `ctx`."""

    async def list_tools(self, toolset: Any, ctx: ReadonlyContext, key: str) -> Sequence[Any]:
        """Return the tools of `toolset`."""

    async def decide_request(self, request: PermissionRequest, files_directory: Path | None, key: str) -> Decision:
        """Return the decision on `request`, without a prompt."""

    async def save_artifact(self, name: str, part: Part, key: str) -> int:
        """Save `part` in memory, and return its version."""

    async def load_artifact(self, name: str, version: int | None, key: str) -> Artifact | None:
        """Return the artifact that the step read."""

    async def list_artifacts(self, key: str) -> Sequence[str]:
        """Return the names that the step listed."""

    async def search_memory(self, key: str) -> Sequence[Memory]:
        """Return the results of the step's search."""

    async def wait_for_begin(self, key: str) -> None:
        """Wait until the beginning of the step `key` is next in the recorded order."""

    async def wait_for_event(self, key: str) -> None:
        """Wait until the event `key` is next in the recorded order."""
