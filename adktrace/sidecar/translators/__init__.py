"""Translates the spans of third-party frameworks into step records, one span at a time."""

from collections.abc import Callable

from adktrace.otlp.span import Span
from adktrace.semconv.attributes import INSIDE_MODEL_STEP
from adktrace.semconv.step_record import StepRecord
from adktrace.sidecar.translators import (
    adk_ts,
    genai,
    google_adk,
    langchain,
    langfuse,
    mlflow,
    openai_agents,
    openinference,
    pydantic_ai,
    vercel_ai,
)
from adktrace.sidecar.translators.common import normalize_finish_reason

__all__ = ["is_inside_model_step", "translate_span"]

type _Translator = Callable[[Span], StepRecord | None]

_TRANSLATORS_BY_SCOPE: dict[str, _Translator] = {
    "gcp.vertex.agent": google_adk.translate_span,
    "iqai-adk": adk_ts.translate_span,
    "openinference.instrumentation.google_adk": google_adk.translate_openinference_span,
    "openinference.instrumentation.openai_agents": openai_agents.translate_span,
    "pydantic-ai": pydantic_ai.translate_span,
}
# Each key is the attribute in which a library states the kind of a span.
_TRANSLATORS_BY_KEY: dict[str, _Translator] = {
    vercel_ai.KIND: vercel_ai.translate_span,
    openinference.KIND: openinference.translate_span,
    langchain.LANGSMITH_KIND: langchain.translate_langsmith_span,
    langchain.TRACELOOP_KIND: langchain.translate_traceloop_span,
    langfuse.KIND: langfuse.translate_span,
    mlflow.KIND: mlflow.translate_span,
}
_INSIDE_MODEL_STEP = "=".join(INSIDE_MODEL_STEP)


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of the third-party `span`, or None if it does not describe an agent step."""
    record = _TRANSLATORS_BY_SCOPE.get(span.scope, _translate_by_attributes)(span)
    if record is None or (is_inside_model_step(span) and record.step != "model"):
        return None
    record.finish_reason = record.finish_reason and normalize_finish_reason(record.finish_reason)
    return record


def is_inside_model_step(span: Span) -> bool:
    """Return whether a client library created `span` during a first-party model step, in the same process."""
    return bool(span.trace_state) and _INSIDE_MODEL_STEP in map(str.strip, span.trace_state.split(","))


def _translate_by_attributes(span: Span) -> StepRecord | None:
    translators = [translator for key, translator in _TRANSLATORS_BY_KEY.items() if key in span.attributes]
    for translator in (*translators, genai.translate_span):
        if record := translator(span):
            break
    else:
        # Only a span that no library has classified is identified by its model name.
        if translators or (record := genai.translate_unclassified_span(span)) is None:
            return None
    if record.step == "model":
        record.may_be_root = not (record.agent and span.parent_id)  # A program may call a model without a framework.
    elif record.step == "agent":
        record.may_omit_model_calls = True
    langchain.apply_run_metadata(span, record)
    return record
