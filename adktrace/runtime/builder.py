"""A fluent interface that builds an agent and its runner."""

import os
from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any, Self

from adktrace.core.model import GenerationConfig, Model
from adktrace.core.monitoring import Monitor
from adktrace.runtime.agent import BaseAgent
from adktrace.runtime.callbacks import Callback, Plugin
from adktrace.runtime.llm.agent import LlmAgent, ToolOption
from adktrace.runtime.llm.compaction import Compaction
from adktrace.runtime.llm.instructions import InstructionProvider
from adktrace.runtime.llm.model_caller import RetryPolicy
from adktrace.runtime.permissions import Permissions
from adktrace.runtime.runner import Runner
from adktrace.runtime.tasks.backend import WorkerTaskBackend
from adktrace.runtime.tasks.manager import TaskHandler
from adktrace.services.artifacts.base import ArtifactService
from adktrace.services.memory.base import MemoryService
from adktrace.services.types import SessionService


class AgentBuilder:
    """Builds a Runner for one LlmAgent. There is a `with_` method for every option of the two classes.

    Args:
        name: The agent's name.
    """

    def __init__(self, name: str) -> None:
        self._options: dict[str, Any] = {"name": name}

    @classmethod
    def create(cls, name: str) -> Self:
        """Create a builder. Equivalent to `AgentBuilder(name)`.

        Args:
            name: The agent's name.

        Returns:
            A builder with no other options set.
        """
        return cls(name)

    def build(self) -> Runner:
        """Construct the agent and its runner.

        Returns:
            The runner. The agent is its `agent` attribute.

        Raises:
            ValueError: No model is set, or an option has an invalid value.
            TypeError: An option has the wrong type.
        """
        options = dict(self._options)
        if "model" not in options:
            raise ValueError(f'Agent {options["name"]!r} requires a model: add .with_model("gemini-2.5-flash")')
        runner_options = {name: options.pop(name) for name in signature(Runner).parameters if name in options}
        return Runner(LlmAgent(**options), **runner_options)

    def with_model(self, value: str | Model) -> Self:
        """Set the agent's model. This option is required.

        Args:
            value: A model name such as "gemini-2.5-flash", or a Model object.

        Returns:
            This builder.
        """
        return self._set_option("model", value)

    def with_instruction(self, value: str | InstructionProvider) -> Self:
        """Set the agent's instruction.

        Args:
            value: A template, or a function from a ReadonlyContext to a str.

        Returns:
            This builder.
        """
        return self._set_option("instruction", value)

    def with_description(self, value: str) -> Self:
        """Set the agent's description.

        Args:
            value: The text from which other agents' models decide whether to delegate to this agent.

        Returns:
            This builder.
        """
        return self._set_option("description", value)

    def with_background(self, value: bool = True) -> Self:
        """Make the agent a background agent.

        Args:
            value: Whether delegating to the agent starts a background task.

        Returns:
            This builder.
        """
        return self._set_option("background", value)

    def with_output_key(self, value: str | None) -> Self:
        """Store the reply in the session state.

        Args:
            value: The state key.

        Returns:
            This builder.
        """
        return self._set_option("output_key", value)

    def with_output_schema(self, value: Any) -> Self:
        """Validate the reply as JSON.

        Args:
            value: A type that pydantic can validate.

        Returns:
            This builder.
        """
        return self._set_option("output_schema", value)

    def with_output_retries(self, value: int) -> Self:
        """Limit the corrections of a reply that fails validation.

        Args:
            value: The maximum number of retries.

        Returns:
            This builder.
        """
        return self._set_option("output_retries", value)

    def with_generation_config(self, value: GenerationConfig | None) -> Self:
        """Set the generation parameters.

        Args:
            value: The sampling parameters and token limit.

        Returns:
            This builder.
        """
        return self._set_option("generation_config", value)

    def with_fallback_model(self, value: str | Model | None) -> Self:
        """Set the model to call after all attempts with the primary model have failed.

        Args:
            value: A model name or a Model object.

        Returns:
            This builder.
        """
        return self._set_option("fallback_model", value)

    def with_retry(self, value: RetryPolicy | None) -> Self:
        """Set the retry policy.

        Args:
            value: The retry limits for each model.

        Returns:
            This builder.
        """
        return self._set_option("retry", value)

    def with_model_timeout(self, value: float | None) -> Self:
        """Set the timeout of model calls.

        Args:
            value: The seconds to wait for a response or the next streamed chunk, or None for no limit.

        Returns:
            This builder.
        """
        return self._set_option("model_timeout", value)

    def with_history_window(self, value: int | None) -> Self:
        """Limit the history that the model receives.

        Args:
            value: The number of earlier turns, or None for all.

        Returns:
            This builder.
        """
        return self._set_option("history_window", value)

    def with_compaction(self, value: Compaction | None) -> Self:
        """Summarize long histories.

        Args:
            value: The compaction policy.

        Returns:
            This builder.
        """
        return self._set_option("compaction", value)

    def with_disallow_transfer_to_parent(self, value: bool = True) -> Self:
        """Restrict transfers to the agent's parent.

        Args:
            value: Whether to exclude the parent from the transfer targets.

        Returns:
            This builder.
        """
        return self._set_option("disallow_transfer_to_parent", value)

    def with_disallow_transfer_to_peers(self, value: bool = True) -> Self:
        """Restrict transfers to the agent's siblings.

        Args:
            value: Whether to exclude the siblings from the transfer targets.

        Returns:
            This builder.
        """
        return self._set_option("disallow_transfer_to_peers", value)

    def with_app_name(self, value: str | None) -> Self:
        """Set the application name.

        Args:
            value: The namespace of sessions and artifacts.

        Returns:
            This builder.
        """
        return self._set_option("app_name", value)

    def with_permissions(self, value: Permissions | None) -> Self:
        """Set the permission policy.

        Args:
            value: The rules and the prompter.

        Returns:
            This builder.
        """
        return self._set_option("permissions", value)

    def with_session_service(self, value: SessionService | None) -> Self:
        """Set the session storage.

        Args:
            value: A session service, or None for in-memory storage.

        Returns:
            This builder.
        """
        return self._set_option("session_service", value)

    def with_artifact_service(self, value: ArtifactService | None) -> Self:
        """Set the artifact storage.

        Args:
            value: An artifact service, or None for in-memory storage.

        Returns:
            This builder.
        """
        return self._set_option("artifact_service", value)

    def with_memory_service(self, value: MemoryService | None) -> Self:
        """Set the memory storage.

        Args:
            value: A memory service, or None for in-memory storage.

        Returns:
            This builder.
        """
        return self._set_option("memory_service", value)

    def with_files_root(self, value: str | os.PathLike[str] | None) -> Self:
        """Set the location of session files.

        Args:
            value: The parent of the session directories.

        Returns:
            This builder.
        """
        return self._set_option("files_root", value)

    def with_task_kinds(self, value: Mapping[str, TaskHandler] | None) -> Self:
        """Set the background task handlers.

        Args:
            value: Functions `(params, ctx)`, by task kind.

        Returns:
            This builder.
        """
        return self._set_option("task_kinds", value)

    def with_max_concurrent_tasks(self, value: int) -> Self:
        """Limit the number of running background tasks.

        Args:
            value: The limit per event loop. 0 disables tasks.

        Returns:
            This builder.
        """
        return self._set_option("max_concurrent_tasks", value)

    def with_task_backend(self, value: WorkerTaskBackend | None) -> Self:
        """Set where background tasks run.

        Args:
            value: A TemporalTaskBackend, or None for this process.

        Returns:
            This builder.
        """
        return self._set_option("task_backend", value)

    def with_labels(self, value: Mapping[str, str] | None) -> Self:
        """Set the labels of every turn.

        Args:
            value: Up to 16 pairs of strings.

        Returns:
            This builder.
        """
        return self._set_option("labels", value)

    def with_tools(self, *values: ToolOption | Sequence[ToolOption]) -> Self:
        """Add tools.

        Args:
            *values: Functions, Tools, Toolsets or agents, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("tools", values)

    def with_sub_agents(self, *values: BaseAgent | Sequence[BaseAgent]) -> Self:
        """Add transfer targets.

        Args:
            *values: Agents, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("sub_agents", values)

    def with_monitors(self, *values: Monitor | Sequence[Monitor]) -> Self:
        """Add monitors.

        Args:
            *values: Monitor instances, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("monitors", values)

    def with_plugins(self, *values: Plugin | Sequence[Plugin]) -> Self:
        """Add plugins.

        Args:
            *values: Plugin instances, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("plugins", values)

    def with_before_agent_callback(self, *values: Callback | Sequence[Callback]) -> Self:
        """Add callbacks that run before the agent.

        Args:
            *values: Functions `(ctx)`, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("before_agent_callback", values)

    def with_after_agent_callback(self, *values: Callback | Sequence[Callback]) -> Self:
        """Add callbacks that run after the agent.

        Args:
            *values: Functions `(ctx)`, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("after_agent_callback", values)

    def with_before_model_callback(self, *values: Callback | Sequence[Callback]) -> Self:
        """Add callbacks that run before each model call.

        Args:
            *values: Functions `(ctx, request)`, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("before_model_callback", values)

    def with_after_model_callback(self, *values: Callback | Sequence[Callback]) -> Self:
        """Add callbacks that run after each model call.

        Args:
            *values: Functions `(ctx, response)`, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("after_model_callback", values)

    def with_before_tool_callback(self, *values: Callback | Sequence[Callback]) -> Self:
        """Add callbacks that run before each tool call.

        Args:
            *values: Functions `(ctx, call)`, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("before_tool_callback", values)

    def with_after_tool_callback(self, *values: Callback | Sequence[Callback]) -> Self:
        """Add callbacks that run after each tool call.

        Args:
            *values: Functions `(ctx, call, result)`, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("after_tool_callback", values)

    def with_on_model_error_callback(self, *values: Callback | Sequence[Callback]) -> Self:
        """Add callbacks that run when a model call fails.

        Args:
            *values: Functions `(ctx, request, error)`, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("on_model_error_callback", values)

    def with_on_tool_error_callback(self, *values: Callback | Sequence[Callback]) -> Self:
        """Add callbacks that run when a tool call raises.

        Args:
            *values: Functions `(ctx, call, error)`, individually or in lists.

        Returns:
            This builder.
        """
        return self._extend_option("on_tool_error_callback", values)

    def _set_option(self, name: str, value: object) -> Self:
        self._options[name] = value
        return self

    def _extend_option(self, name: str, values: Sequence[object]) -> Self:
        items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
        return self._set_option(name, [*self._options.get(name, ()), *items])
