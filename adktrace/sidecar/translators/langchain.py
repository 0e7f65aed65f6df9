"""The translators for LangSmith and OpenLLMetry, and the run metadata of LangChain and LangGraph."""

from adktrace.otlp.span import Span
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_text
from adktrace.sidecar.translators import genai
from adktrace.sidecar.translators.common import get_first_text, parse_json_object, translate_run, translate_tool_call

LANGSMITH_KIND = "langsmith.span.kind"
TRACELOOP_KIND = "traceloop.span.kind"

_METADATA_PREFIXES = ("langsmith.metadata.", "traceloop.association.properties.")
_METADATA_KEYS = {
    name: tuple(prefix + name for prefix in _METADATA_PREFIXES)
    for name in ("lc_agent_name", "langgraph_node", "ls_integration", "session_id", "thread_id", "user_id")
}


def translate_langsmith_span(span: Span) -> StepRecord | None:
    """Return the step record of the LangSmith `span`, or None if it is not a step."""
    get = span.attributes.get
    kind = parse_text(get(LANGSMITH_KIND)).lower()
    if kind in ("llm", "embedding"):
        return genai.translate_model_call(span, parse_text(get("langsmith.metadata.ls_model_name")))
    if kind == "tool":
        return translate_tool_call(span, get("gen_ai.completion"), span.name)
    return translate_run(span) if kind == "chain" else None


def translate_traceloop_span(span: Span) -> StepRecord | None:
    """Return the step record of the OpenLLMetry `span`, or None if it is not a step."""
    if record := genai.translate_span(span):
        return record
    get = span.attributes.get
    kind, name = get(TRACELOOP_KIND), parse_text(get("traceloop.entity.name"))
    if kind == "tool":
        return translate_tool_call(span, get("traceloop.entity.output"), name)
    return translate_run(span, name) if kind in ("agent", "workflow") else None


def apply_run_metadata(span: Span, record: StepRecord) -> None:
    """Update `record` from the metadata that LangChain copies from a run to all of its descendants."""
    attributes = span.attributes
    fields = parse_json_object(attributes.get("metadata"))  # OpenInference sends it as one value.
    metadata = {
        name: parse_text(fields.get(name)) or get_first_text(attributes, keys) for name, keys in _METADATA_KEYS.items()
    }
    record.session_id = record.session_id or metadata["session_id"] or metadata["thread_id"]
    record.user_id = record.user_id or metadata["user_id"]
    if metadata["langgraph_node"]:
        # A node is part of a graph's run, and is not an agent.
        record.may_be_root = not span.parent_id
        record.agent = ""
    elif metadata["ls_integration"] == "langgraph" and record.step == "agent":
        record.agent = record.agent or parse_text(span.name)
    record.agent = metadata["lc_agent_name"] or record.agent
    if metadata["ls_integration"] or metadata["langgraph_node"] or span.scope.endswith("langchain"):
        record.may_omit_model_calls = False
