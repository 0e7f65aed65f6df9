"""The translator for the `ai.*` spans of the Vercel AI SDK. Its `OpenTelemetry` integration follows the conventions.

A function's span, such as `ai.generateText`, is a run. It repeats the token counts of its children, such as
`ai.generateText.doGenerate`, which are the model calls.
"""

from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_seconds, parse_text
from adktrace.sidecar.translators.common import translate_run, translate_tool_call
from adktrace.sidecar.translators.genai import translate_model_call

KIND = "ai.operationId"

_RUN_OPERATIONS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of the AI SDK `span`, or None if it is not a step."""
    get = span.attributes.get
    operation = parse_text(get(KIND))
    if operation in _RUN_OPERATIONS:
        return translate_run(span, parse_text(get("ai.telemetry.functionId")))
    if operation == "ai.toolCall":
        return translate_tool_call(span, get("ai.toolCall.result"), parse_text(get("ai.toolCall.name")))
    if ".do" not in operation:
        return None
    record = translate_model_call(span, parse_text(get("ai.model.id")), parse_text(get("ai.response.model")))
    record.provider = record.provider or parse_text(get("ai.model.provider"))
    record.finish_reason = record.finish_reason or parse_text(get("ai.response.finishReason"))
    if isinstance(milliseconds := get("ai.response.msToFirstChunk"), int | float):
        record.time_to_first_chunk = parse_seconds(milliseconds / 1000)
    return record
