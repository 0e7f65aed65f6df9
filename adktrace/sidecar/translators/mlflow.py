"""The translator for MLflow Tracing, which encodes every attribute value as JSON."""

import re

from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_text
from adktrace.sidecar.translators.common import parse_quoted_text, translate_run, translate_tool_call
from adktrace.sidecar.translators.genai import translate_model_call

KIND = "mlflow.spanType"

_OUTPUTS = "mlflow.spanOutputs"
_search_finish_reason = re.compile(r'"(?:finish|stop)_reason": ?"(\w{1,40})"').search


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of the MLflow `span`, or None if it is not a step."""
    get = span.attributes.get
    kind = parse_quoted_text(get(KIND)).upper()
    if kind in ("LLM", "CHAT_MODEL", "EMBEDDING"):
        record = translate_model_call(span, parse_quoted_text(get("model")), parse_quoted_text(get("mlflow.llm.model")))
        record.provider = record.provider or parse_quoted_text(get("mlflow.llm.provider"))
        if type(outputs := get(_OUTPUTS)) is str and (match := _search_finish_reason(outputs)):
            record.finish_reason = record.finish_reason or match[1]
        return record
    if kind == "TOOL":
        return translate_tool_call(span, get(_OUTPUTS), span.name)
    if kind == "AGENT":
        return translate_run(span, parse_text(span.name))
    # UNKNOWN is the default kind, so it is a run only if it is the root span.
    return translate_run(span) if kind in ("CHAIN", "WORKFLOW") or (kind == "UNKNOWN" and not span.parent_id) else None
