"""The translator for every version of Pydantic AI's instrumentation.

An agent's span repeats the token counts of its model calls, and determines the run's outcome.
"""

from adktrace.otlp.span import Span
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_text
from adktrace.sidecar.translators.common import create_record, parse_scope_version, translate_tool_call
from adktrace.sidecar.translators.genai import translate_model_call

_ATTEMPT_SPANS_VERSION = (2, 55)


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of the Pydantic AI `span`, or None if it is not a step."""
    attributes = span.attributes
    operation = attributes.get(names.OPERATION)
    if operation in ("chat", "embeddings") or "pydantic_ai.model_request.attempt" in attributes:
        return _translate_model_span(span)
    if names.TOOL in attributes:
        return _translate_tool_span(span)
    if operation == "invoke_agent" or (operation is None and "agent_name" in attributes):
        record = create_record(span, "agent")
        record.turn_outcome, record.may_be_root = record.outcome, True
        return record
    return None


def _translate_model_span(span: Span) -> StepRecord:
    record = translate_model_call(span)
    if record.error_type == "FallbackExceptionGroup" and parse_scope_version(span) >= _ATTEMPT_SPANS_VERSION:
        record.counted = False
    if record.input_tokens and names.OUTPUT_TOKENS not in span.attributes:
        record.output_tokens = 0  # A count of zero is omitted.
    return record


def _translate_tool_span(span: Span) -> StepRecord:
    get = span.attributes.get
    record = translate_tool_call(span, get(names.TOOL_RESULT) or get("tool_response"))
    # Older releases record a deferral as an exception.
    deferral = get("pydantic_ai.tool.deferral.name") or record.error_type
    if deferral == "ApprovalRequired":
        record.outcome, record.error_type, record.counted = "skipped", "", False
    elif deferral == "CallDeferred":
        record.outcome, record.error_type, record.timed = "ok", "", False
    elif parse_text(get("logfire.msg")).startswith("running output function"):
        record.counted = False
    return record
