"""Records tool calls in the journal, and decides how each continues when its turn is resumed.

A call that has no result is in one of two states. A held call has not acted, and runs again. Any other call that was
committed, by the model's event or by a "start" entry, is in doubt, and runs again only if it is idempotent.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from adktrace.core.content import FunctionCall
from adktrace.core.steps import StepError
from adktrace.runtime.agent import AgentRun
from adktrace.runtime.error_records import describe_error, rebuild_error
from adktrace.runtime.journal import format_label, join_key
from adktrace.runtime.playback import Playback, describe_step
from adktrace.runtime.run import Actions, Run
from adktrace.runtime.state import TEMP_PREFIX
from adktrace.runtime.step_errors import describe_error_result
from adktrace.runtime.suspension import Suspension
from adktrace.runtime.tools.base import Tool
from adktrace.runtime.tools.results import ToolResult
from adktrace.services.journal import ToolOutput, ToolRecord

_PYTHON_TYPES: Mapping[str, type | tuple[type, ...]] = {
    "string": str,
    "integer": (int, float),
    "number": (int, float),
    "boolean": bool,
    "array": (list, tuple),
    "object": Mapping,
}


@lru_cache(maxsize=4096)
def format_call_key(model_key: str, tool_name: str, index: int) -> str:
    """Return the step key of the call of `tool_name` at `index` in the response of the model call `model_key`."""
    return join_key(model_key, format_label("tool", tool_name), index)


def hold_guarded_calls(agent_run: AgentRun, model_key: str, calls: Sequence[FunctionCall]) -> None:
    """Hold the `calls` that may suspend, so that a crash before their request is stored leaves none in doubt."""
    invocation = agent_run.invocation
    permissions = invocation.services.permissions
    if permissions is not None and invocation.session is not None:
        for index, call in enumerate(calls):
            if permissions.guards_tool(call.name):
                invocation.journal.hold_call(format_call_key(model_key, call.name, index))


def check_calls_match(
    playback: Playback, model_key: str, calls: Sequence[FunctionCall], tools: Mapping[str, Tool]
) -> None:
    """Raise JournalMismatchError if the tool of an unfinished call is missing or does not take its arguments."""
    attempt = playback.find_entry("model", model_key)
    declarations = {item.name: item for item in attempt.value.request.tools} if attempt else {}
    for index, call in enumerate(calls):
        key, declaration = format_call_key(model_key, call.name, index), declarations.get(call.name)
        if playback.find_entry("tool", key) or (declaration is None and key not in playback.index.held_calls):
            continue
        if call.name not in tools:
            raise playback.create_mismatch(
                f'the step "{describe_step(key)}" calls a tool that the agent does not have.'
            )
        was_accepted = declaration is None or _accepts_arguments(declaration.parameters, call.args)
        if was_accepted and not _accepts_arguments(tools[call.name].declaration.parameters, call.args):
            raise playback.create_mismatch(f'the tool of the step "{describe_step(key)}" has different parameters.')


def _accepts_arguments(schema: Mapping[str, Any], args: Mapping[str, Any]) -> bool:
    is_open = schema.get("additionalProperties") is not False
    properties = schema.get("properties") or {}
    return set(schema.get("required", ())) <= args.keys() and all(
        _accepts_value(properties[name], value) if name in properties else is_open for name, value in args.items()
    )


def _accepts_value(schema: Any, value: Any) -> bool:
    """Return False if `value` violates the top-level "type" or "enum" of `schema`."""
    if not isinstance(schema, Mapping) or value is None:
        return True
    is_type = isinstance(value, _PYTHON_TYPES.get(str(schema.get("type")), object))
    return is_type and ("enum" not in schema or value in schema["enum"])


async def recover_call(playback: Playback, run: Run, is_committed: bool) -> ToolResult | None:
    """Return the recorded result of the call of `run`, or return None once the call can continue.

    Args:
        playback: The recorded parts.
        run: The call.
        is_committed: Whether an earlier part stored the model's event with the call in the session.

    Raises:
        Suspension: The call waits for requests of which none is answered.
    """
    journal, key = run.invocation.journal, run.key
    if entry := await playback.take_entry("tool", key):
        record: ToolRecord = entry.value
        journal.replay_writes(key, entry, run.state)
        run.actions = record.actions and Actions(*record.actions)
        return record.result
    is_held = key in journal.held_calls
    run.is_in_doubt = not is_held and (is_committed or key in playback.index.started_calls)
    if key not in playback.index.reentered_calls:
        await playback.wait_until_live(key)
        requests = [item for step_key, item in journal.requests.items() if step_key.startswith(f"{key}/")]
        if is_held and requests and not any(item.resolution for item in requests):
            raise Suspension(requests)
        if is_held:
            run.get_or_create_write_log().ignored_keys = journal.held_calls[key]
    return None


def record_result(run: Run, result: ToolResult) -> None:
    """Record that the call of `run` completed with `result`."""
    journal = run.invocation.journal
    writes = None if run.write_log is None else journal.describe_writes(run.key, run.get_written_values())
    actions = None if run.actions is None else astuple(run.actions)
    journal.entries.append(("tool", run.key, ToolRecord, result, writes, actions, run.has_tool_started))


def record_output(run: Run, result: ToolResult | None, error: BaseException | None, before: Mapping[str, Any]) -> None:
    """Record the tool's own `result` or `error`, and its writes after `get_written_values` returned `before`."""
    journal = run.invocation.journal
    values = {
        key: value for key, value in run.get_written_values().items() if key not in before or before[key] is not value
    }
    writes = journal.describe_writes(f"{run.key}/output", values)
    actions = None if run.actions is None else astuple(run.actions)
    error_record, run.has_output = None if error is None else describe_error(error), True
    output = ToolOutput(result, error_record, writes, actions, dict(run.key_counts) or None)
    journal.entries.append(("output", run.key, output))


def restore_output(playback: Playback, run: Run) -> tuple[ToolResult | None, Exception | StepError | None] | None:
    """Return the tool's result and error if the call of `run` stopped in a callback after its tool, or else None."""
    journal, entry = run.invocation.journal, playback.find_entry("output", run.key)
    if entry is None or run.key not in journal.held_calls:
        return None
    output: ToolOutput = entry.value
    run.has_tool_started = run.has_output = True
    run.actions, run.key_counts = output.actions and Actions(*output.actions), dict(output.key_counts or ())
    for name, value in journal.get_temporary_writes(f"{run.key}/output").items():
        run.state.replay_write(name, value)
    if output.error is not None:
        return output.result, rebuild_error(output.error)
    message = output.result and output.result.get("error")
    return output.result, describe_error_result(message) if message else None


def hold_interrupted_call(run: Run, is_agent_tool: bool) -> None:
    """Let a resume continue the started call of `run` if the journal has its tool's result or its agent's steps."""
    journal = run.invocation.journal
    is_recorded = run.has_output or (is_agent_tool and run.has_nested_invocation)
    if is_recorded and not (run.is_in_doubt or journal.is_replaying or run.key in journal.held_calls):
        journal.hold_call(run.key)


def hold_suspended_call(run: Run) -> None:
    """Record that the call of `run` is suspended, and undo its state writes, which it repeats when it runs again.

    The writes remain if the call has run an agent or its tool has ended, because neither runs again. A call that is in
    doubt remains in doubt.
    """
    journal, is_in_doubt = run.invocation.journal, run.is_in_doubt and not run.is_idempotent
    written_keys = () if journal.playback is None else journal.playback.index.held_calls.get(run.key, ())
    if run.write_log is not None:
        if run.has_output and not is_in_doubt:
            written_keys = (*written_keys, *[k for k in run.write_log.original_values if not k.startswith(TEMP_PREFIX)])
        elif not run.has_nested_invocation:
            written_keys = (*written_keys, *run.state.undo_writes(run.write_log))
    if not is_in_doubt:
        journal.hold_call(run.key, written_keys)
