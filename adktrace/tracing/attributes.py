"""Converts a step to its span name and attributes, without content. In-process metrics use the same attributes."""

import os
from collections.abc import Callable
from functools import lru_cache
from math import ceil
from typing import Any

from adktrace.core.labels import REPLAY_LABEL
from adktrace.core.model import GenerationConfig
from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.steps import (
    AgentDetail,
    ArtifactDetail,
    CallbackDetail,
    InvocationDetail,
    ModelDetail,
    PermissionDetail,
    Step,
    TaskDetail,
    ToolDetail,
)
from adktrace.otlp.pod_name import detect_pod_name
from adktrace.redaction.sanitize import remove_url_queries, sanitize_id, sanitize_label, sanitize_name, sanitize_text
from adktrace.semconv import attributes as names
from adktrace.semconv.pending_snapshots import MAX_UNIX_TIME
from adktrace.semconv.step_record import get_usage_details
from adktrace.semconv.values import MAX_TEXT_LENGTH

Attributes = dict[str, Any]

_MAX_LIST_LENGTH = 128
_MIN_SESSION_WAIT_SECONDS = 0.1
_DEFAULT_CONFIG = GenerationConfig()
_SPAN_NAME_PREFIXES = {
    "invocation": "invoke_runner",
    "agent": "invoke_agent",
    "model": "chat",
    "tool": "execute_tool",
    "callback": "callback",
    "permission": "request_permission",
    "task": "run_task",
}


def format_span_name(step: Step) -> str:
    """Return the name of the span for `step`, such as "execute_tool search"."""
    detail = step.detail
    if type(detail) is ArtifactDetail:
        return "list_artifacts" if detail.operation == "list" else f"{detail.operation}_artifact"
    prefix = "invoke_workflow" if type(detail) is AgentDetail and detail.workflow else _SPAN_NAME_PREFIXES[step.kind]
    return f"{prefix} {sanitize_name(step.name)}"


def get_duration_ns(step: Step) -> int:
    """Return `step.duration` in nanoseconds."""
    return round(step.duration * 1e9)


def build_start_attributes(ctx: ReadonlyContext, step: Step) -> Attributes:
    """Return the attributes that are known when `step` starts, which samplers receive. Every value is encodable."""
    attributes = _build_id_attributes(
        ctx.turn_id, ctx.invocation_id, ctx.session_id, ctx.user_id, ctx.agent_name
    ).copy()
    attributes[names.STEP] = step.kind
    if ctx.labels:
        attributes |= _build_label_attributes(tuple(ctx.labels.items()))
    if add_attributes := _START_WRITERS.get(step.kind):
        add_attributes(attributes, ctx, step.name, step.detail)
    return attributes


def build_end_attributes(ctx: ReadonlyContext, step: Step) -> Attributes:
    """Return the attributes that the end of `step` adds to the start attributes, or replaces."""
    attributes: Attributes = {}
    if step.outcome != "ok":
        attributes[names.OUTCOME] = step.outcome
        if step.outcome == "error":
            attributes[names.ERROR_TYPE] = sanitize_name(step.error.type) if step.error else "_OTHER"
        elif step.outcome == "suspended" and step.parent_id is None:
            _add_process(attributes)
    if add_attributes := _END_WRITERS.get(step.kind):
        add_attributes(attributes, ctx, step.name, step.detail)
    if step.state_changes:
        changes = step.state_changes[:_MAX_LIST_LENGTH]
        attributes[names.CHANGED_KEYS] = tuple([sanitize_name(change.key) for change in changes])
    return attributes


@lru_cache(maxsize=1024)
def _build_id_attributes(turn_id: str, invocation_id: str, session_id: str, user_id: str, agent: str) -> Attributes:
    return {
        # It is first, so its absence shows that a span has evicted its oldest attributes.
        names.STEP: "",
        # This reserves the slot on a span that a tool fills to its limit, and most steps need no second write.
        names.OUTCOME: "ok",
        names.TURN_ID: turn_id,
        names.INVOCATION_ID: invocation_id,
        names.SESSION_ID: sanitize_id(session_id),
        names.USER_ID: sanitize_id(user_id),
        names.AGENT: sanitize_name(agent),
    }


@lru_cache(maxsize=1024)
def _build_label_attributes(labels: tuple[tuple[str, str], ...]) -> Attributes:
    attributes: Attributes = {names.LABEL_PREFIX + sanitize_name(k): sanitize_label(k, value) for k, value in labels}
    if names.LABEL_PREFIX + REPLAY_LABEL in attributes:
        attributes[names.METERED] = attributes[names.IMPORTED] = True
    return attributes


def _set_text(attributes: Attributes, key: str, value: str | None) -> None:
    if value:
        attributes[key] = sanitize_name(str(value))


def _set_integer(attributes: Attributes, key: str, value: object) -> None:
    if type(value) is int and value.bit_length() < 64:
        attributes[key] = value


def _set_float(attributes: Attributes, key: str, value: object) -> None:
    if isinstance(value, (float, int)) and abs(value) < 2**63:
        attributes[key] = float(value)


def _set_server_address(attributes: Attributes, server_address: tuple[str, int]) -> None:
    attributes[names.SERVER_ADDRESS] = sanitize_name(server_address[0])
    _set_integer(attributes, names.SERVER_PORT, server_address[1])


def _add_invocation(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: InvocationDetail) -> None:
    attributes[names.OPERATION] = "invoke_runner"
    attributes[names.ORIGIN] = detail.origin
    if detail.turn_number:
        attributes[names.TURN_NUMBER] = detail.turn_number
    if detail.session_wait >= _MIN_SESSION_WAIT_SECONDS:
        attributes[names.SESSION_WAIT] = detail.session_wait
    attributes[names.APP] = sanitize_name(ctx.app_name)
    if detail.resumed:
        _add_resumption(attributes, detail)


def _add_resumption(attributes: Attributes, detail: InvocationDetail | TaskDetail) -> None:
    attributes[names.RESUMED] = True
    _set_float(attributes, names.EARLIER_DURATION, detail.earlier_duration or None)
    _add_process(attributes)


def _add_process(attributes: Attributes) -> None:
    _set_text(attributes, names.PROCESS, f"{detect_pod_name()}:{os.getpid()}")


def _add_prompt_label(
    attributes: Attributes, ctx: ReadonlyContext, name: str, detail: InvocationDetail | ModelDetail
) -> None:
    if detail.prompt_hash and "prompt" not in ctx.labels:
        attributes[names.PROMPT_LABEL] = detail.prompt_hash


def _add_agent(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: AgentDetail) -> None:
    attributes[names.OPERATION] = "invoke_workflow" if detail.workflow else "invoke_agent"


def _add_transfer(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: AgentDetail) -> None:
    _set_text(attributes, names.TRANSFERRED_TO, detail.transferred_to)


def _add_model_request(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: ModelDetail) -> None:
    attributes[names.OPERATION] = "chat"
    attributes[names.PROVIDER] = sanitize_name(detail.provider)
    attributes[names.REQUEST_MODEL] = sanitize_name(name)
    if detail.server_address:
        _set_server_address(attributes, detail.server_address)
    if detail.config != _DEFAULT_CONFIG:
        _add_generation_config(attributes, detail.config)
    if detail.streamed:
        attributes[names.REQUEST_STREAM] = True
    if detail.attempt > 1:
        attributes[names.ATTEMPT] = detail.attempt
    if detail.fallback:
        attributes[names.FALLBACK] = True


def _add_model_response(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: ModelDetail) -> None:
    _add_prompt_label(attributes, ctx, name, detail)
    if response := detail.response:
        _set_text(attributes, names.RESPONSE_ID, response.id)
        _set_text(attributes, names.RESPONSE_MODEL, response.model)
        _set_text(attributes, names.SERVICE_TIER, response.service_tier)
        if response.finish_reason:
            attributes[names.FINISH_REASONS] = (sanitize_name(response.finish_reason),)
        if response.time_to_first_chunk is not None:
            _set_float(attributes, names.TIME_TO_FIRST_CHUNK, response.time_to_first_chunk)
    if usage := detail.usage:
        _set_integer(attributes, names.INPUT_TOKENS, usage.input_tokens)
        _set_integer(attributes, names.OUTPUT_TOKENS, usage.output_tokens)
        if usage.cache_read_tokens or usage.cache_write_tokens or usage.reasoning_tokens:
            _set_integer(attributes, names.CACHE_READ_TOKENS, usage.cache_read_tokens or None)
            _set_integer(attributes, names.CACHE_WRITE_TOKENS, usage.cache_write_tokens or None)
            _set_integer(attributes, names.REASONING_TOKENS, usage.reasoning_tokens or None)
        if usage_details := get_usage_details(usage):
            attributes.update((names.USAGE_DETAILS[kind], count) for kind, count in usage_details.items())
    if detail.usage_incomplete:
        attributes[names.USAGE_INCOMPLETE] = True
    if detail.cost_usd is not None:
        attributes[names.COST] = detail.cost_usd


def _add_generation_config(attributes: Attributes, config: GenerationConfig) -> None:
    for setting in ("temperature", "top_p", "presence_penalty", "frequency_penalty"):
        _set_float(attributes, f"gen_ai.request.{setting}", getattr(config, setting))
    _set_integer(attributes, "gen_ai.request.max_tokens", config.max_output_tokens)
    _set_integer(attributes, "gen_ai.request.seed", config.seed)
    if config.stop_sequences:
        attributes["gen_ai.request.stop_sequences"] = tuple(
            map(sanitize_name, config.stop_sequences[:_MAX_LIST_LENGTH])
        )


def _add_tool_call(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: ToolDetail) -> None:
    attributes[names.OPERATION] = "execute_tool"
    attributes[names.TOOL] = sanitize_name(name)
    attributes[names.TOOL_CALL_ID] = sanitize_name(detail.call.id)
    if not detail.known:
        attributes[names.TOOL_UNKNOWN] = True


def _add_tool_result(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: ToolDetail) -> None:
    if detail.permission_wait:
        attributes[names.TOOL_PERMISSION_WAIT] = detail.permission_wait
    if detail.mcp_protocol_version is not None:
        attributes[names.MCP_METHOD] = "tools/call"
        _set_text(attributes, names.MCP_PROTOCOL_VERSION, detail.mcp_protocol_version)
        attributes[names.NETWORK_TRANSPORT] = "tcp" if detail.server_address else "pipe"
        if detail.server_address:
            _set_server_address(attributes, detail.server_address)


def _add_callback(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: CallbackDetail) -> None:
    attributes[names.CALLBACK_FUNCTION] = sanitize_name(detail.function)
    if detail.answered:
        attributes[names.CALLBACK_ANSWERED] = True


def _add_permission(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: PermissionDetail) -> None:
    resource = sanitize_text(str(detail.resource), MAX_TEXT_LENGTH)
    if detail.resource_kind == "web":
        resource = resource.partition("?")[0].partition("#")[0]
    attributes[names.PERMISSION_RESOURCE_KIND] = detail.resource_kind
    attributes[names.PERMISSION_RESOURCE] = resource
    attributes[names.PERMISSION_REASON] = remove_url_queries(sanitize_name(str(detail.reason)))
    attributes[names.PERMISSION_FORCED] = bool(detail.forced)
    if detail.allowed is not None:
        attributes[names.PERMISSION_OUTCOME] = "allowed" if detail.allowed else "denied"
    _set_text(attributes, names.PERMISSION_DECIDED_BY, detail.decided_by)
    _set_text(attributes, names.PERMISSION_MODE, detail.mode)
    _set_text(attributes, names.PERMISSION_TOOL, detail.tool)
    _set_text(attributes, names.PERMISSION_RULE, detail.rule)
    _set_text(attributes, names.PERMISSION_APPROVER, detail.approver)
    if detail.request_id is not None:
        _set_text(attributes, names.PERMISSION_REQUEST_ID, detail.request_id)
        _set_float(attributes, names.PERMISSION_APPROVAL_WAIT, detail.approval_wait)
        if detail.allowed is None and detail.expires_at is not None:
            attributes[names.APP] = sanitize_name(ctx.app_name)
            attributes[names.PERMISSION_EXPIRES_AT] = ceil(min(detail.expires_at, MAX_UNIX_TIME))


def _add_artifact(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: ArtifactDetail) -> None:
    attributes[names.ARTIFACT_OPERATION] = detail.operation
    attributes[names.ARTIFACT_SCOPE] = detail.scope
    attributes[names.APP] = sanitize_name(ctx.app_name)
    _set_text(attributes, names.ARTIFACT_NAME, name)
    _set_text(attributes, names.ARTIFACT_MIME_TYPE, detail.mime_type)
    _set_integer(attributes, names.ARTIFACT_VERSION, detail.version)
    _set_integer(attributes, names.ARTIFACT_SIZE, detail.size)
    if detail.owner_session_id not in ("", ctx.session_id):
        attributes[names.ARTIFACT_SESSION] = sanitize_id(detail.owner_session_id)
    if detail.missing:
        attributes[names.ARTIFACT_MISSING] = True


def _add_task(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: TaskDetail) -> None:
    attributes[names.TASK_ID] = sanitize_name(detail.task_id)
    attributes[names.TASK_KIND] = sanitize_name(name)
    if detail.resumed:
        _add_resumption(attributes, detail)


def _add_task_result(attributes: Attributes, ctx: ReadonlyContext, name: str, detail: TaskDetail) -> None:
    if detail.cancel_requested:
        attributes[names.TASK_CANCEL_REQUESTED] = True


_WritersByKind = dict[str, Callable[[Attributes, ReadonlyContext, str, Any], None]]
_START_WRITERS: _WritersByKind = {
    "invocation": _add_invocation,
    "agent": _add_agent,
    "model": _add_model_request,
    "tool": _add_tool_call,
    "task": _add_task,
}
_END_WRITERS: _WritersByKind = {
    "invocation": _add_prompt_label,
    "agent": _add_transfer,
    "model": _add_model_response,
    "tool": _add_tool_result,
    "callback": _add_callback,
    "permission": _add_permission,
    "artifact": _add_artifact,
    "task": _add_task_result,
}
