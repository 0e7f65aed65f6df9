"""The translator for ADK-TS, the `@iqai/adk` package.

An agent catches every exception, so its span and the root span always succeed. The last model call to start determines
the turn's outcome: it failed, or the agent abandoned it. Up to 0.5.9, each call overwrites the token counts on its
agent's span, so those are ignored.
"""

from adktrace.otlp.span import Span
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_text
from adktrace.sidecar.translators.common import (
    create_record,
    extract_bracketed_name,
    extract_tool_name,
    get_failure_outcome,
    parse_json_object,
    record_content_error,
    translate_tool_call,
)
from adktrace.sidecar.translators.genai import translate_model_call
from adktrace.sidecar.translators.google_adk import extract_agent_name


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of the ADK-TS `span`, or None if it is not a step."""
    kind = span.name.partition(" ")[0]
    get = span.attributes.get
    if kind in ("llm_generate", "llm_stream"):
        return _translate_model_span(span)
    if kind == "execute_tool":
        result = get("adk.tool_response") or get(names.TOOL_RESULT) or get("adk.tool.response")
        record = translate_tool_call(span, result, extract_tool_name(span))
        # An exception in a tool ends its agent.
        record.turn_outcome, record.turn_outcome_ns = "error" if span.failed else "", span.start_ns
    elif kind in ("agent_run", "agent_run_live"):
        record = create_record(span, "agent")
        record.agent = record.agent or extract_bracketed_name(span.name)
        _record_response_error(get("adk.llm_response"), record)
        record.turn_outcome, record.may_be_root = get_failure_outcome(record), not span.parent_id
    elif kind == "invocation":
        record = create_record(span, "invocation")
        record.turn_outcome, record.may_be_root = get_failure_outcome(record), True
    else:
        return None
    return record


def _translate_model_span(span: Span) -> StepRecord:
    attributes = span.attributes
    record = translate_model_call(span)
    request = attributes.get("adk.llm_request") or attributes.get("adk.llm.request")
    record.agent = record.agent or extract_agent_name(request)
    record.model = record.model or extract_bracketed_name(span.name)
    if record.provider == "iqai-adk":
        record.provider = ""
    response = attributes.get("adk.llm.response")
    _record_response_error(response, record)
    # The span stays open while tools run, so it measures the model only if no tool can have been called.
    record.timed = (
        span.failed or _is_key_absent(response, '"functionCall"') or _is_key_absent(request, '"functionDeclarations"')
    )
    record.never_reports_tokens = is_early_release = attributes.get(names.OPERATION) == "generate"
    is_abandoned = is_early_release and "adk.response_count" not in attributes
    record.turn_outcome, record.turn_outcome_ns = "error" if is_abandoned else record.outcome, span.start_ns
    return record


def _record_response_error(response: object, record: StepRecord) -> None:
    if type(response) is str and '"errorCode"' in response:
        fields = parse_json_object(response)
        if fields.get("errorCode") and not fields.get("content"):
            record_content_error(record, parse_text(fields["errorCode"]), fields.get("errorMessage"))


def _is_key_absent(json_text: object, key: str) -> bool:
    return type(json_text) is str and json_text != "{}" and key not in json_text
