"""The translator for the observations of the Langfuse SDK."""

from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_text
from adktrace.sidecar.translators.common import get_first_text, translate_run, translate_tool_call
from adktrace.sidecar.translators.genai import translate_model_call

KIND = "langfuse.observation.type"

_MODEL_KEYS = ("langfuse.observation.model.name", "langfuse.observation.model")


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of the Langfuse `span`, or None if it is not a step."""
    get = span.attributes.get
    kind = parse_text(get(KIND)).lower()
    if kind in ("generation", "embedding"):
        return translate_model_call(span, response_model=get_first_text(span.attributes, _MODEL_KEYS))
    if kind == "tool":
        return translate_tool_call(span, get("langfuse.observation.output"), span.name)
    if kind == "agent":
        return translate_run(span, parse_text(span.name))
    # "span" is the default kind, so it is a run only if it is the application's outermost observation.
    is_outermost = not span.parent_id or get("langfuse.internal.is_app_root") is True
    return translate_run(span) if kind == "chain" or (kind == "span" and is_outermost) else None
