"""The translator for Google's Agent Development Kit, with native or OpenInference instrumentation.

ADK may report a model call twice: as `call_llm`, and as its child `generate_content`, the inner span. Before 2.3, only
`call_llm` has the reasoning and cached token counts, and a call that raised has attributes only on `generate_content`.
From 2.3 on, `generate_content` has all attributes. OpenInference creates only `call_llm`.
"""

import re

from adktrace.otlp.span import Span
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_count, parse_text
from adktrace.sidecar.translators import genai, openinference
from adktrace.sidecar.translators.common import (
    create_record,
    extract_bracketed_name,
    extract_tool_name,
    get_failure_outcome,
    is_at_attribute_limit,
    parse_json_object,
    parse_scope_version,
    record_content_error,
    record_span_error,
    translate_tool_call,
)
from adktrace.sidecar.translators.genai import translate_model_call
from adktrace.sidecar.translators.openinference import OUTPUT

_INNER_SPAN_VERSION = (1, 24)
_COMPLETE_INNER_SPAN_VERSION = (2, 3)
_TIMED_INNER_SPAN_VERSION = (2, 8)

_REQUEST_KEY = "gcp.vertex.agent.llm_request"
_RESPONSE_KEY = "gcp.vertex.agent.llm_response"
# The Gemini API does not accept labels, so with it the name appears only in the instruction.
_search_agent_name = re.compile(r'"adk_agent_name": ?"(\w{1,200})"|Your internal name is \\"(\w{1,200})\\"').search


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of the native ADK `span`, or None if it is not a step."""
    kind = span.name.partition(" ")[0]
    if kind == "generate_content":
        return _translate_generate_content(span)
    if kind == "call_llm":
        return _translate_call_llm(span)
    get = span.attributes.get
    if kind == "execute_tool":
        return _translate_tool_span(span, get("gcp.vertex.agent.tool_response") or get(names.TOOL_RESULT))
    return _translate_run_span(span, kind)


def translate_openinference_span(span: Span) -> StepRecord | None:
    """Return the step record of the OpenInference ADK `span`, or None if it is not a step."""
    kind = span.name.partition(" ")[0]
    if kind == "call_llm":
        return _translate_openinference_call(span)
    get = span.attributes.get
    if kind == "execute_tool":
        return _translate_tool_span(
            span, parse_json_object(get(OUTPUT)).get("response") or get("gcp.vertex.agent.tool_response")
        )
    record = _translate_run_span(span, kind)
    if record and kind == "invocation" and record.outcome == "ok" and (last_event := parse_json_object(get(OUTPUT))):
        record.turn_outcome = "error" if last_event.get("error_code") and not last_event.get("content") else "ok"
    return record


def _translate_run_span(span: Span, kind: str) -> StepRecord | None:
    if kind == "invocation":
        record = create_record(span, "invocation")
        record.turn_outcome, record.may_be_root = get_failure_outcome(record), True
    elif kind == "invoke_workflow":
        is_nested = span.attributes.get("gen_ai.workflow.nested") is True
        record = create_record(span, "agent" if is_nested else "invocation")
        record.agent = parse_text(span.attributes.get("gen_ai.workflow.name"))
        record.turn_outcome, record.may_be_root = record.outcome, not is_nested
    elif kind in ("invoke_agent", "agent_run", "invoke_node"):
        record = create_record(span, "agent")
        record.agent = record.agent or extract_bracketed_name(span.name)
        record.turn_outcome, record.may_be_root = get_failure_outcome(record), not span.parent_id
    elif span.attributes.get("gen_ai.compaction.summarizer_type") == "LlmEventSummarizer":
        # The summarizer's model call is billed, and has no separate span. The run continues whatever its outcome.
        record = translate_model_call(span)
        record.turn_outcome = "" if span.parent_id else record.outcome
    else:
        return genai.translate_span(span)
    return record


def _translate_tool_span(span: Span, result: object) -> StepRecord | None:
    if span.name == "execute_tool (merged)":
        return None
    record = translate_tool_call(span, result, extract_tool_name(span))
    record.is_unknown_tool = span.attributes.get("gen_ai.tool.description") == "Tool not found"
    if record.error_message.startswith("This tool call requires confirmation"):
        # The call has another span, in the trace that contains the confirmation response.
        record.outcome, record.error_type, record.error_message, record.counted = "skipped", "", "", False
    elif record.error_message == "This tool call is rejected.":
        record.outcome, record.error_type, record.error_message = "denied", "", ""
    return record


def _translate_generate_content(span: Span) -> StepRecord:
    record, version = translate_model_call(span), parse_scope_version(span)
    if record.outcome == "ok":
        record.timed = version >= _TIMED_INNER_SPAN_VERSION
        if version >= _COMPLETE_INNER_SPAN_VERSION and _has_error_code(span, record):
            record_content_error(record, record.finish_reason.upper() or "NoAnswer", None)
            record.is_empty_response = True
    elif span.failed and names.ERROR_TYPE not in span.attributes:
        # Only ADK for Python sets error.type. In the other languages, the root span succeeds although the model raised.
        record.is_empty_response = version >= _COMPLETE_INNER_SPAN_VERSION
    record.turn_outcome = ""  # A callback may still return a response for a failed call.
    return record


def _translate_call_llm(span: Span) -> StepRecord:
    record, version = _translate_model_span(span), parse_scope_version(span)
    # If the response is complete, a callback raised the exception, and the inner span succeeded.
    model_raised = span.failed and not (record.finish_reason and record.input_tokens is not None)
    if version >= _COMPLETE_INNER_SPAN_VERSION or (model_raised and version >= _INNER_SPAN_VERSION):
        record.counted = False
    elif version >= _INNER_SPAN_VERSION and record.outcome == "ok" and record.input_tokens is None:
        # Either the model reports no tokens, or it raised and a callback responded. The inner span is counted.
        record.counted = False
    return record


def _translate_openinference_call(span: Span) -> StepRecord:
    record, attributes = _translate_model_span(span), span.attributes
    if span.exception:
        # A stream's first chunk may have set the status to OK, which is final.
        record_span_error(span, record)
        record.turn_outcome = record.outcome
    elif names.ERROR_TYPE in attributes and not span.failed:
        record.turn_outcome = "ok"  # The call raised, and a callback returned a response.
    elif names.RESPONSE_MODEL in attributes and names.OPERATION not in attributes and not is_at_attribute_limit(span):
        record.outcome, record.counted = "skipped", False
    return record


def extract_agent_name(request: object) -> str:
    """Return the agent name in the JSON model `request`, or an empty string."""
    match = _search_agent_name(request) if type(request) is str else None
    return match[1] or match[2] if match else ""


def _has_error_code(span: Span, record: StepRecord) -> bool:
    """Infer whether the response had an error code, which `span` does not record.

    ADK sets one on an empty response whose finish reason is not `stop`.
    """
    attributes = span.attributes
    if record.finish_reason == "stop":
        return False
    if names.INPUT_MESSAGES in attributes and names.OUTPUT_MESSAGES not in attributes:
        return names.RESPONSE_MODEL in attributes  # Otherwise the caller stopped before any response.
    has_only_reasoning = record.input_tokens is not None and (record.output_tokens or 0) <= record.reasoning_tokens
    return bool(record.finish_reason) and has_only_reasoning


def _translate_model_span(span: Span) -> StepRecord:
    attributes = span.attributes
    record = openinference.translate_model_call(span)
    record.agent = record.agent or extract_agent_name(attributes.get(_REQUEST_KEY) or attributes.get("input.value"))
    if record.provider == "gcp.vertex.agent":
        record.provider = ""  # This names the framework, not a provider.
    response = parse_json_object(attributes.get(_RESPONSE_KEY)) or parse_json_object(attributes.get(OUTPUT))
    _record_usage(span, record, parse_json_object(response.get("usage_metadata")))
    record.finish_reason = record.finish_reason or parse_text(response.get("finish_reason")).lower()
    if response.get("error_code") and not response.get("content"):
        record_content_error(record, parse_text(response["error_code"]), response.get("error_message"))
    # The span stays open during the tool calls and agent transfers that the model requested.
    record.timed = span.failed or (bool(response) and not _has_function_call(response.get("content")))
    record.turn_outcome, record.turn_outcome_ns = record.outcome, span.start_ns
    may_be_callback_response = (
        response and record.outcome == "ok" and record.input_tokens is None and not record.finish_reason
    )
    if names.REQUEST_MODEL not in attributes and (may_be_callback_response or not is_at_attribute_limit(span)):
        if not span.failed:
            record.outcome, record.counted = "skipped", False
        elif names.ERROR_TYPE in attributes or record.error_type == "LlmCallsLimitExceededError":
            # Versions that set error.type set the request attributes before a call, so no call was made.
            record.counted = False
    return record


def _record_usage(span: Span, record: StepRecord, usage: dict[str, object]) -> None:
    """Add token counts from `usage`. Before 2.3, attributes omit cached tokens and output excludes reasoning."""
    get = span.attributes.get
    record.cache_read_tokens = record.cache_read_tokens or parse_count(usage.get("cached_content_token_count")) or 0
    if "gen_ai.usage.reasoning.output_tokens" in span.attributes:
        return
    reasoning_tokens = parse_count(usage.get("thoughts_token_count")) or parse_count(
        get("gen_ai.usage.experimental.reasoning_tokens")
    )
    if reasoning_tokens:
        record.reasoning_tokens = reasoning_tokens
        visible_tokens = parse_count(usage.get("candidates_token_count") if usage else get(names.OUTPUT_TOKENS)) or 0
        # Through LiteLLM, the visible count already includes them.
        includes_reasoning = parse_count(usage.get("total_token_count")) == (record.input_tokens or 0) + visible_tokens
        record.output_tokens = visible_tokens if includes_reasoning else visible_tokens + reasoning_tokens


def _has_function_call(content: object) -> bool:
    parts = parse_json_object(content).get("parts")
    return type(parts) is list and any(type(part) is dict and "function_call" in part for part in parts)
