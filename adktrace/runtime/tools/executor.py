"""Executes the tool calls of one model response. Every tool call goes through `execute_tool_call`."""

from asyncio import CancelledError
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from adktrace.core.content import FunctionCall
from adktrace.core.immutable import EMPTY, thaw
from adktrace.core.permissions import ToolAccess
from adktrace.core.steps import StepError, ToolDetail
from adktrace.runtime.agent import AgentRun
from adktrace.runtime.branches import gather_branches
from adktrace.runtime.concurrency import count_cancel_requests, reraise_cancellation
from adktrace.runtime.contexts import ToolContext, run_callbacks
from adktrace.runtime.errors import InvalidArgumentsError, UnknownResultError, UnknownToolError
from adktrace.runtime.run import Run
from adktrace.runtime.step_errors import describe_error_result, get_error_message
from adktrace.runtime.steps import StepScope
from adktrace.runtime.suspension import Suspension, find_suspension
from adktrace.runtime.tools.agent_tools import AgentTool, TransferTool
from adktrace.runtime.tools.base import Tool
from adktrace.runtime.tools.call_recovery import (
    check_calls_match,
    format_call_key,
    hold_interrupted_call,
    hold_suspended_call,
    record_output,
    record_result,
    recover_call,
    restore_output,
)
from adktrace.runtime.tools.result_batch import ResultBatch
from adktrace.runtime.tools.results import ToolResult, to_tool_result


async def execute_tool_calls(
    agent_run: AgentRun, tools: Mapping[str, Tool], calls: Sequence[FunctionCall], is_truncated: bool, model_key: str
) -> ToolResult | None:
    """Execute `calls` concurrently, emit their results as one event, and merge their actions into `agent_run`.

    Args:
        agent_run: The agent whose model made the calls.
        tools: The agent's tools, by name.
        calls: The calls of one model response.
        is_truncated: Whether the response reached its token limit, so that the last call may be incomplete.
        model_key: The step key of the model call.

    Returns:
        The result of the last call that set `skip_summarization`, or None.

    Raises:
        Suspension: A call waits for an approval. The other calls have completed or also wait.
    """
    invocation = agent_run.invocation
    journal, call_event_id = invocation.journal, None
    playback = journal.playback
    if playback is not None and (entry := playback.find_entry("event", model_key)):
        call_event_id = entry.value.id
        check_calls_match(playback, model_key, calls, tools)
    batch = ResultBatch(agent_run, calls, model_key, call_event_id)

    async def collect_result(index: int, schedule_checkpoint: Callable[[], None] | None = None) -> None:
        call = calls[index]
        key = format_call_key(model_key, call.name, index)
        run = Run(invocation, agent_run.agent_name, agent_run.state.create_tool_view(), key, call)
        is_committed = call_event_id is not None and invocation.session is not None
        try:
            result = None if playback is None else await recover_call(playback, run, is_committed)
            if result is None:
                if journal.is_concurrent:
                    await journal.record_begin(key)
                is_incomplete = is_truncated and call is calls[-1]
                result = await execute_tool_call(agent_run, run, tools, call, is_incomplete, batch, schedule_checkpoint)
        except BaseException as error:
            if suspension := find_suspension(error):
                hold_suspended_call(run)
                batch.add_suspension(call.id, suspension, run)
                return
            if run.has_tool_started or run.is_in_doubt:
                batch.mark_interrupted(call.id, was_awaiting_permission=error is run.permission_cancellation)
                hold_interrupted_call(run, isinstance(tools.get(call.name), AgentTool))
            elif key not in journal.held_calls and not journal.is_replaying:
                journal.hold_call(key)
            raise
        batch.add_result(call.id, result, run)

    try:
        await invocation.turn.raise_if_cancelled()
        if len(calls) == 1:
            await collect_result(0)
        else:
            with journal.schedule_checkpoints() as schedule_checkpoint:
                is_recoverable = invocation.session is not None or invocation.commits_call_starts
                collect = partial(collect_result, schedule_checkpoint=schedule_checkpoint if is_recoverable else None)
                await gather_branches(journal, collect, range(len(calls)))
        event = await batch.commit_results()
    except Exception, CancelledError:
        # Completed calls may have had side effects, so the next turn's model needs their results.
        if not journal.is_replaying:
            await batch.commit_partial_results()
        raise
    if invocation.event_sink is not None:
        await invocation.send_event(event)
    if batch.suspensions:
        raise Suspension(
            item for call in calls if call.id in batch.suspensions for item in batch.suspensions[call.id].requests
        )
    return batch.final_result


async def execute_tool_call(
    agent_run: AgentRun,
    run: Run,
    tools: Mapping[str, Tool],
    call: FunctionCall,
    is_truncated: bool,
    batch: ResultBatch,
    schedule_checkpoint: Callable[[], None] | None,
) -> ToolResult:
    """Execute `call` in a tool step, with its permission check and callbacks, and return its result."""
    with run.record_step(call.name, ToolDetail, call=call, known=call.name in tools) as step:
        try:
            error = _find_call_error(call, tools, is_truncated)
            if error is None:
                tool = tools[call.name]
                run.is_idempotent = getattr(tool, "idempotent", False) is True
                # Delegation checks this itself, because starting a task or transferring can be repeated.
                if run.is_in_doubt and not (run.is_idempotent or isinstance(tool, AgentTool | TransferTool)):
                    error = UnknownResultError()
            while True:
                result = await _run_with_callbacks(agent_run, run, tools, call, error, step)
                record_result(run, result)
                if schedule_checkpoint is not None:
                    schedule_checkpoint()
                if not (run.state.has_conditional_writes() and run.invocation.session is not None):
                    break
                if not (error := await batch.wait_for_commit(call.id, result, run)):
                    break
                run.actions = None
            step.update_detail(result=result)
        finally:
            if run.permission_timer is not None:
                step.update_detail(permission_wait=run.permission_timer.elapsed_seconds)
    return result


def _find_call_error(call: FunctionCall, tools: Mapping[str, Tool], is_truncated: bool) -> Exception | None:
    """Return the reason why `call` cannot be executed, or None."""
    if call.name not in tools:
        return UnknownToolError(f"There is no tool named {call.name!r}. The tools are: {', '.join(tools) or 'none'}.")
    if is_truncated:
        return InvalidArgumentsError("The response reached its length limit, so this call may be incomplete.")
    if call.malformed_args is not None:
        return InvalidArgumentsError("The arguments are not a JSON object. Call again with valid JSON.")
    return None


def _is_denial(error: BaseException | StepError | None, permission_results: Sequence[bool]) -> bool:
    """Return whether a call that was denied a permission, and ended with `error`, ended because of that denial."""
    if isinstance(error, BaseException):
        # A PermissionError with an errno comes from the operating system.
        return isinstance(error, PermissionError) and error.errno is None
    return error is not None or not permission_results[-1]


async def _run_with_callbacks(
    agent_run: AgentRun,
    run: Run,
    tools: Mapping[str, Tool],
    call: FunctionCall,
    error: BaseException | StepError | None,
    step: StepScope,
) -> ToolResult:
    """Run the tool unless `error` is set, a rule denies it or a callback supplies the result, and set the outcome."""
    ctx, callbacks, permissions = ToolContext(run), agent_run.callbacks, run.invocation.services.permissions
    journal = run.invocation.journal
    # A stored request must be honoured even if its rule has been removed.
    is_guarded = permissions is not None and (
        permissions.guards_tool(call.name) or (journal.requests and f"{run.key}/rule" in journal.requests)
    )
    result: ToolResult | None = None
    if error is None and journal.playback is not None and (output := restore_output(journal.playback, run)):
        result, error = output
    elif error is None and is_guarded:
        reason = f"Call the tool {call.name}"
        if not await run.request_permission(ToolAccess(call.name), reason, key=f"{run.key}/rule"):
            error = run.create_permission_error()
    if error is None and "before_tool" in callbacks and not run.has_output:
        result = await run_callbacks(callbacks, "before_tool", to_tool_result, ctx, call)
        if result is not None:
            step.set_outcome("skipped")
            return result
    if error is None and not run.has_output:
        await run.invocation.turn.raise_if_cancelled()
        if run.key in journal.held_calls:
            await run.commit_start_if_held()
        elif run.invocation.commits_call_starts and not run.is_idempotent:
            await journal.start_call(run.key)
        elif run.invocation.session is None:
            # No event commits a call inside an agent tool. This entry precedes any that lets the agent continue.
            journal.entries.append(("start", run.key, None))
        earlier_writes = run.get_written_values() if callbacks else EMPTY
        initial_cancel_count, run.has_tool_started = count_cancel_requests(), True
        try:
            tool, replay = tools[call.name], journal.replay
            result = to_tool_result(await (tool.run(call.args, ctx) if replay is None else replay.run_tool(tool, ctx)))
            run.check_awaited()
            if run.actions is not None and run.actions.transfer_to_agent:
                # An unknown transfer target fails this call instead of the turn.
                agent_run.tree.get_agent(run.actions.transfer_to_agent)
            if result.get("error"):
                error = describe_error_result(result["error"])
        except (Exception, SystemExit, CancelledError) as tool_error:  # noqa: BLE001 - The model receives the error.
            # Calling sys.exit or awaiting a cancelled future fails the call. The turn's cancellation propagates.
            reraise_cancellation(tool_error, initial_cancel_count)
            if journal.playback is not None and journal.playback.error is not None:
                raise journal.playback.error from None
            error, run.actions, run.unawaited_method = tool_error, None, ""
        if callbacks or isinstance(error, BaseException):
            record_output(run, result, error if isinstance(error, BaseException) else None, earlier_writes)
    if False in run.permission_results and _is_denial(error, run.permission_results):
        step.set_outcome("denied")
    elif error is not None:
        step.set_outcome("error", error)
    if isinstance(error, BaseException):
        result = await run_callbacks(callbacks, "on_tool_error", to_tool_result, ctx, call, error)
        if result is None:
            result = to_tool_result({"error": f"{type(error).__name__}: {get_error_message(error)}"})
    assert result is not None
    if "after_tool" in callbacks:
        mutable_result: Any = thaw(result)
        replacement = await run_callbacks(callbacks, "after_tool", to_tool_result, ctx, call, mutable_result)
        return to_tool_result(mutable_result) if replacement is None else replacement
    return result
