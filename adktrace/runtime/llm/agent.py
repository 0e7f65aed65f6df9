"""The agent that a language model controls."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from adktrace.core.content import Content, FunctionCall, Part
from adktrace.core.ids import generate_id
from adktrace.core.model import GenerationConfig, Model, ModelRequest, ModelResponse
from adktrace.runtime.agent import AgentInternals, AgentResult, AgentRun, BaseAgent, InvocationContext, get_agent_run
from adktrace.runtime.callbacks import CALLBACK_OPTIONS, CallbackOption, collect_callbacks, to_model_response, to_reply
from adktrace.runtime.contexts import CallbackContext, run_callbacks
from adktrace.runtime.error_records import describe_error
from adktrace.runtime.errors import CostLimitError, ModelCallLimitError, OutputValidationError
from adktrace.runtime.history import History
from adktrace.runtime.llm.compaction import Compaction, compact_history
from adktrace.runtime.llm.instructions import Instruction, InstructionProvider
from adktrace.runtime.llm.model_caller import ModelCaller, RetryPolicy, record_model_step, to_model
from adktrace.runtime.llm.output_schema import OutputSchema
from adktrace.runtime.llm.prompt_hash import PromptHasher
from adktrace.runtime.llm.request_records import describe_request
from adktrace.runtime.playback import SUMMARY_KEY_SUFFIX, Playback
from adktrace.runtime.tools.base import Tool, Toolset
from adktrace.runtime.tools.call_recovery import hold_guarded_calls
from adktrace.runtime.tools.executor import execute_tool_calls
from adktrace.runtime.tools.registry import ToolRegistry
from adktrace.runtime.validation import check_type

ToolOption = Callable[..., Any] | Tool | Toolset | BaseAgent

_INCOMPLETE_REPLY_CAUSES = {
    "length": "it was truncated. Increase max_output_tokens.",
    "content_filter": "the model refused the request.",
}


class LlmAgent(BaseAgent):
    """An agent that calls its model and executes the requested tools until the model replies without a tool call.

    Each callback option takes one function or a list, sync or async. The first value other than None is used.

    Args:
        name: The agent's name, unique within its tree. "user" and "system" are reserved.
        model: A model name such as "gemini-2.5-flash", or a Model object.
        instruction: A template with `{key}` placeholders, or a function from a ReadonlyContext to a str.
        description: The text from which other agents' models decide whether to delegate to this agent.
        tools: The functions, Tools, Toolsets and agents that the model can call.
        sub_agents: The agents to which the model can transfer the conversation.
        background: Whether delegating to this agent starts a background task.
        output_key: The state key in which the reply is stored.
        output_schema: A type that pydantic validates the reply against.
        output_retries: The number of times that the model may correct a reply that fails validation.
        generation_config: The sampling parameters and token limit.
        fallback_model: The model to call after all attempts with `model` have failed.
        retry: The retry limits for each model. Defaults to `RetryPolicy()`.
        model_timeout: The seconds to wait for a response or the next streamed chunk, or None for no limit.
        history_window: The number of earlier turns that the model receives, or None for all.
        compaction: The policy for summarizing a long history, or None to disable summaries.
        disallow_transfer_to_parent: Whether to exclude the parent from the transfer targets.
        disallow_transfer_to_peers: Whether to exclude the siblings from the transfer targets.
        before_agent_callback: Called with `(ctx)`. A returned value is the reply, and skips the agent.
        after_agent_callback: Called with `(ctx)`. A returned value is appended to the reply.
        before_model_callback: Called with `(ctx, request)`. A returned value is the response, and skips the model.
        after_model_callback: Called with `(ctx, response)`. A returned value replaces the response.
        before_tool_callback: Called with `(ctx, call)`. A returned value is the result, and skips the tool.
        after_tool_callback: Called with `(ctx, call, result)`. A returned value replaces the result.
        on_model_error_callback: Called with `(ctx, request, error)`. A returned value is the response.
        on_tool_error_callback: Called with `(ctx, call, error)`. A returned value is the result.

    Raises:
        TypeError: An argument has the wrong type, or a function has the wrong signature.
        ValueError: `name` is empty or reserved, a number is out of range, or two tools have the same name.
    """

    takes_transfers = True
    _fixed_options = (
        *CALLBACK_OPTIONS,
        *("model", "instruction", "tools", "output_schema", "fallback_model", "retry", "model_timeout", "compaction"),
    )

    def __init__(
        self,
        name: str,
        model: str | Model,
        instruction: str | InstructionProvider = "",
        *,
        description: str = "",
        tools: Sequence[ToolOption] = (),
        sub_agents: Sequence[BaseAgent] = (),
        background: bool = False,
        output_key: str | None = None,
        output_schema: Any = None,
        output_retries: int = 2,
        generation_config: GenerationConfig | None = None,
        fallback_model: str | Model | None = None,
        retry: RetryPolicy | None = None,
        model_timeout: float | None = 300.0,
        history_window: int | None = None,
        compaction: Compaction | None = None,
        disallow_transfer_to_parent: bool = False,
        disallow_transfer_to_peers: bool = False,
        before_agent_callback: CallbackOption = None,
        after_agent_callback: CallbackOption = None,
        before_model_callback: CallbackOption = None,
        after_model_callback: CallbackOption = None,
        before_tool_callback: CallbackOption = None,
        after_tool_callback: CallbackOption = None,
        on_model_error_callback: CallbackOption = None,
        on_tool_error_callback: CallbackOption = None,
    ) -> None:
        super().__init__(name, description=description, sub_agents=sub_agents)
        if output_retries < 0:
            raise ValueError(f"output_retries must be 0 or more, got {output_retries}.")
        if history_window is not None and history_window < 0:
            raise ValueError(f"history_window must be 0 or more, or None, got {history_window}.")
        if model_timeout is not None and model_timeout <= 0:
            raise ValueError(f"model_timeout must be greater than 0, or None, got {model_timeout}.")
        check_type("output_key", output_key, str, "the name of a state key")
        check_type("generation_config", generation_config, GenerationConfig, "a GenerationConfig(temperature=...)")
        check_type("retry", retry, RetryPolicy, "a RetryPolicy(attempts=...)")
        check_type("compaction", compaction, Compaction, "a Compaction()")
        self.background = background
        self.output_key = output_key
        self.output_retries = output_retries
        self.generation_config = generation_config or GenerationConfig()
        self.history_window = history_window
        self.disallow_transfer_to_parent = disallow_transfer_to_parent
        self.disallow_transfer_to_peers = disallow_transfer_to_peers
        self._instruction = Instruction(instruction)
        self._prompt_hasher = PromptHasher(instruction)
        self._tool_registry = ToolRegistry(name, tools)
        self._output_schema = None if output_schema is None else OutputSchema(output_schema)
        models = [to_model(model), *([] if fallback_model is None else [to_model(fallback_model)])]
        self._model_caller = self._summary_caller = ModelCaller(models, retry or RetryPolicy(), model_timeout)
        self._compaction = compaction
        if compaction is not None and compaction.model is not None:
            self._summary_caller = replace(self._model_caller, models=[to_model(compaction.model)])
        callbacks = collect_callbacks(
            before_agent=before_agent_callback,
            after_agent=after_agent_callback,
            before_model=before_model_callback,
            after_model=after_model_callback,
            before_tool=before_tool_callback,
            after_tool=after_tool_callback,
            on_model_error=on_model_error_callback,
            on_tool_error=on_tool_error_callback,
        )
        close_callbacks = [toolset.close for toolset in self._tool_registry.toolsets]
        self._internals = AgentInternals(callbacks, self._tool_registry.agents, close_callbacks)
        self._internals.tool_names = self._tool_registry.names
        if self._output_schema is not None:
            self._internals.parse_output = self._output_schema.parse_output

    @property
    def model(self) -> Model:
        """The primary model."""
        return self._model_caller.models[0]

    async def run(self, ctx: InvocationContext) -> None:
        """Alternate between model calls and tool calls until there is a reply, a transfer or an escalation.

        Args:
            ctx: The context of this run.

        Raises:
            ModelError: A model call failed after all retries and the fallback.
            ModelCallLimitError: The turn exceeded `RunConfig.max_model_calls`.
            CostLimitError: The turn reached `RunConfig.max_cost_usd`.
            OutputValidationError: The reply does not match `output_schema`.
            TemplateError: The instruction references a missing state key or artifact.
        """
        run = get_agent_run(ctx)
        tools = await self._tool_registry.resolve_tools(run)
        if run.invocation.services.recorder.is_active:
            run.prompt_hash = self._prompt_hasher.get_hash(tools.declarations)
            run.invocation.turn.prompt_hash = run.invocation.turn.prompt_hash or run.prompt_hash
        journal, compaction, retry_count = run.invocation.journal, self._compaction, 0
        schema = None if self._output_schema is None else self._output_schema.json_schema
        permissions, history = run.invocation.services.permissions, None
        can_suspend = permissions is not None and permissions.suspend_for is not None
        while True:
            key = run.create_key("model")
            response = None if journal.playback is None else await _replay_response(journal.playback, run, key)
            is_replayed = response is not None
            if response is None:
                if journal.is_concurrent:
                    await journal.record_begin(key)
                # Not before the loop, because a resumed turn replaces its events when the replay ends.
                history = history or self._get_history(run)
                try:
                    if compaction is not None and not await compact_history(
                        run, history, compaction, self._summary_caller, key + SUMMARY_KEY_SUFFIX
                    ):
                        compaction = None
                    instruction = self._instruction.constant_text
                    if instruction is None:
                        instruction = await self._instruction.render_text(
                            run.create_callback_context(f"{key}/instruction")
                        )
                    messages = history.build_messages()
                    request = ModelRequest(instruction, messages, tools.declarations, self.generation_config, schema)
                    call_model = self._call_model_with_callbacks if run.callbacks else self._call_model
                    response = await call_model(run, request, key, history, messages)
                except Exception as error:
                    journal.entries.append(("error", key, describe_error(error)))
                    raise
            content, calls = _normalize_tool_calls(response)
            if not calls:
                if await self._finalize_reply(ctx, content, response, key, can_retry=retry_count < self.output_retries):
                    return
                retry_count += 1
                continue
            if can_suspend and not is_replayed:
                hold_guarded_calls(run, key, calls)
            await run.emit_event(content, key, usage=response.usage, finish_reason=response.finish_reason)
            result = await execute_tool_calls(run, tools.by_name, calls, response.finish_reason == "length", key)
            if result is not None:
                await self._emit_tool_result(ctx, result["result"] if result.keys() == {"result"} else result)
                return
            if run.actions is not None and (run.actions.escalate or run.actions.transfer_to_agent):
                if content.text:
                    run.result = AgentResult(to_reply(content.text))
                return

    def _get_history(self, run: AgentRun) -> History:
        invocation, key = run.invocation, (self.name, run.branch)
        if key not in invocation.histories:
            invocation.histories[key] = History(
                invocation.earlier_events, invocation.events, self.name, run.branch, self.history_window
            )
        return invocation.histories[key]

    def _call_model(
        self, run: AgentRun, request: ModelRequest, key: str, history: History, messages: Sequence[Content]
    ) -> Awaitable[ModelResponse]:
        record, stream = describe_request(request, history, messages), run.invocation.event_sink is not None
        return self._model_caller.call_model(run, request, key, record, stream, run.prompt_hash)

    async def _call_model_with_callbacks(
        self, run: AgentRun, request: ModelRequest, key: str, history: History, messages: Sequence[Content]
    ) -> ModelResponse:
        ctx = run.create_callback_context(key)
        response = await self._run_model_callbacks(
            run, ctx, request, partial(self._call_model, run, request, key, history, messages)
        )
        run.record_callbacks(ctx)
        return response

    async def _run_model_callbacks(
        self,
        run: AgentRun,
        ctx: CallbackContext,
        request: ModelRequest,
        call_model: Callable[[], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        callbacks = run.callbacks
        override = await run_callbacks(callbacks, "before_model", to_model_response, ctx, request)
        if override is not None:
            # A skipped call counts too. Otherwise a callback that always returns a tool call would loop forever.
            run.invocation.turn.count_model_call()
            response = replace(override, usage=None)
            with record_model_step(run, self.model, request) as step:
                step.update_detail(response=response, cost_usd=0.0, prompt_hash=run.prompt_hash)
                step.set_outcome("skipped")
            return response
        try:
            response = await call_model()
        except ModelCallLimitError, CostLimitError:
            raise
        except Exception as error:
            override = await run_callbacks(callbacks, "on_model_error", to_model_response, ctx, request, error)
            if override is None:
                raise
            return replace(override, usage=None)
        override = await run_callbacks(callbacks, "after_model", to_model_response, ctx, response)
        return response if override is None else replace(override, usage=response.usage)

    async def _emit_tool_result(self, ctx: InvocationContext, value: Any) -> None:
        """Emit the tool result `value` as the reply. If it fails validation there is no retry, and `output` is None."""
        if self.output_key is not None:
            ctx.state[self.output_key] = value
        await ctx.emit(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        if self._output_schema is not None:
            result = get_agent_run(ctx).result
            with suppress(OutputValidationError):
                result.output = self._output_schema.parse_output(result.text)

    async def _finalize_reply(
        self, ctx: InvocationContext, content: Content, response: ModelResponse, key: str, can_retry: bool
    ) -> bool:
        """Emit `content` as the reply, or return False after asking the model to correct a validation error."""
        run, schema = get_agent_run(ctx), self._output_schema
        output, finish_reason = None, response.finish_reason
        if schema is not None:
            try:
                output = schema.parse_output(content.text)
            except OutputValidationError as error:
                await run.emit_event(content, key, usage=response.usage, finish_reason=finish_reason)
                if finish_reason in _INCOMPLETE_REPLY_CAUSES:
                    cause = _INCOMPLETE_REPLY_CAUSES[finish_reason]
                    raise OutputValidationError(f"The reply does not match output_schema: {cause}") from error
                if not can_retry:
                    raise
                correction = Content("user", (Part(f"{error}\nAnswer again, with only JSON that follows the schema."),))
                await run.invocation.append_event(
                    "system", correction, run.state, f"{key}/correction", branch=run.branch
                )
                return False
        if self.output_key is not None:
            ctx.state[self.output_key] = content.text if schema is None else schema.serialize_output(output)
        run.result = AgentResult(content, output, finish_reason)
        await run.emit_event(content, key, usage=response.usage, finish_reason=finish_reason)
        return True


async def _replay_response(playback: Playback, run: AgentRun, key: str) -> ModelResponse | None:
    """Return the response of the model call `key` as its event stored it, or return None once the call can run."""
    entry = await playback.take_entry("event", key)
    if entry is None:
        playback.raise_if_failure_was_handled(key)
        await playback.wait_until_live(key)
        return None
    if callbacks_entry := playback.find_entry("callbacks", key):
        run.invocation.journal.replay_writes(key, callbacks_entry, run.state)
    return ModelResponse(entry.value.content, entry.value.usage, entry.value.finish_reason)


def _normalize_tool_calls(response: ModelResponse) -> tuple[Content, list[FunctionCall]]:
    """Return the content and tool calls of `response`, with unique call ids. A filtered response loses its calls."""
    content = response.content
    calls = content.function_calls
    if calls and response.finish_reason == "content_filter":
        return Content("model", [part for part in content.parts if part.function_call is None]), []
    if content.role == "model" and len({call.id for call in calls if call.id}) == len(calls):
        return content, calls
    parts, used_ids = [], {""}
    for part in content.parts:
        call = part.function_call
        if call is not None and call.id in used_ids:
            part = replace(part, function_call=replace(call, id=f"call_{generate_id()}"))
        elif call is not None:
            used_ids.add(call.id)
        parts.append(part)
    content = Content("model", parts)
    return content, content.function_calls
