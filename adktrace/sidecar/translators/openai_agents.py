"""The translator for the OpenAI Agents SDK with OpenInference instrumentation.

The root span always succeeds. A failure appears on the agent, on a `turn` (one model step), or on the failed call.
"""

from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.sidecar.translators import openinference
from adktrace.sidecar.translators.common import (
    create_record,
    is_at_attribute_limit,
    record_content_error,
    translate_tool_call,
)


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of the OpenAI Agents `span`, or None if it is not a step."""
    attributes = span.attributes
    kind = attributes.get(openinference.KIND)
    if "tool.name" in attributes:
        return _translate_function_span(span)
    if kind == "TOOL":
        return None  # A handoff.
    if kind == "AGENT" and "agent.name" not in attributes and "graph.node.id" not in attributes:
        root = create_record(span, "invocation")
        root.may_be_root = True
        return root
    if record := openinference.translate_span(span):
        # An agent's span ends when it hands off, which may be long before the run does.
        record.may_be_root = False
        if record.input_tokens and record.output_tokens is None and not is_at_attribute_limit(span):
            record.output_tokens = 0  # For Chat Completions, a count of zero is omitted.
    return record


def _translate_function_span(span: Span) -> StepRecord:
    result = span.attributes.get(openinference.OUTPUT)
    record = translate_tool_call(span, result)
    if span.status_message.startswith(("Function span cancelled", "Tool execution cancelled")):
        record.outcome = "cancelled"
    elif "was manually rejected by user" in span.status_message:
        record.outcome, record.error_type = "denied", ""
    elif span.status_message.startswith("Error running tool (non-fatal)"):
        record.turn_outcome = "ok"  # Overrides the failure of an agent that ran as this tool.
    elif span.failed:
        record.turn_outcome = "error"
    elif type(result) is str and result.startswith(f"Tool '{record.tool}' timed out after "):
        record_content_error(record, "ToolTimeoutError", result)
    return record
