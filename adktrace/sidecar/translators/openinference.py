"""The translator for the OpenInference conventions, independent of the framework."""

from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_text
from adktrace.sidecar.translators import genai
from adktrace.sidecar.translators.common import get_first_text, parse_json_object, translate_run, translate_tool_call

KIND = "openinference.span.kind"
OUTPUT = "output.value"

_MODEL_KEYS = ("llm.model_name", "embedding.model_name", "reranker.model_name")
_PARAMETER_KEYS = ("llm.invocation_parameters", "embedding.invocation_parameters")


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of `span`, or None if it is not a model call, tool call, agent or chain."""
    attributes = span.attributes
    kind = parse_text(attributes.get(KIND)).upper()
    # The LangChain instrumentor gives the kind AGENT to every run that has "agent" in its name.
    if kind == "TOOL" or (kind == "AGENT" and "tool.name" in attributes):
        return translate_tool_call(span, attributes.get(OUTPUT), span.name)
    if kind in ("LLM", "EMBEDDING") or (kind == "RERANKER" and "reranker.model_name" in attributes):
        record = translate_model_call(span)
        # LlamaIndex traces every method of a model class, including private ones that only prepare a request.
        return None if "._prepare" in span.name and record.input_tokens is None else record
    if kind == "AGENT":
        return genai.translate_span(span) or translate_run(
            span, parse_text(attributes.get("graph.node.id") or span.name)
        )
    return genai.translate_span(span) or translate_run(span) if kind == "CHAIN" else None


def translate_model_call(span: Span) -> StepRecord:
    """Create a model record for `span`, whose `llm.model_name` may be that of the request or of the response."""
    attributes = span.attributes
    parameters = next((parse_json_object(attributes[key]) for key in _PARAMETER_KEYS if key in attributes), {})
    return genai.translate_model_call(
        span, parse_text(parameters.get("model")), get_first_text(attributes, _MODEL_KEYS)
    )
