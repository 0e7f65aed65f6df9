"""The translator for current and earlier versions of the OpenTelemetry GenAI conventions."""

from adktrace.otlp.span import Span
from adktrace.redaction.sensitive_keys import to_snake_case
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord, parse_model_attributes
from adktrace.semconv.usage import is_embedding_call, parse_usage
from adktrace.semconv.values import parse_text
from adktrace.sidecar.translators.common import (
    create_record,
    extract_tool_name,
    get_first_text,
    translate_run,
    translate_tool_call,
)

_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "embeddings")
_RUN_OPERATIONS = ("invoke_agent", "invoke_workflow", "workflow_run")
# An operation with one of these words may name a model without calling it.
_NON_CALL_WORDS = frozenset(
    {"agent", "assistant", "chain", "chunk", "framework", "loop", "retrieval", "runner", "step", "task", "workflow"}
)
# Libraries without a translator state the kind of a span in these attributes.
_KIND_KEYS = ("gen_ai.span.kind", "lmnr.span.type", "spring.ai.kind")

_PROVIDER_KEYS = ("gen_ai.system", "llm.provider", "llm.system")
_FINISH_REASON_KEYS = ("gen_ai.completion.0.finish_reason", "llm.finish_reason", "gen_ai.response.finish_reason")


def translate_span(span: Span) -> StepRecord | None:
    """Return the step record of `span`, or None if its operation is not a model call, tool call or agent run."""
    get = span.attributes.get
    operation = get(names.OPERATION)
    if operation in _MODEL_OPERATIONS:
        return translate_model_call(span)
    if operation == "execute_tool" or get("mcp.method.name") == "tools/call":
        return translate_tool_call(span, get(names.TOOL_RESULT) or get("output.value"), extract_tool_name(span))
    if operation in _RUN_OPERATIONS:
        name = parse_text(get("gen_ai.workflow.name")) or parse_text(span.name.partition(" ")[2])
        # The span of an agent without a name may be named after its model.
        return translate_run(span, "" if name == get(names.REQUEST_MODEL) else name)
    return None


def translate_unclassified_span(span: Span) -> StepRecord | None:
    """Return the record of a `span` that names a tool or model, and whose operation is absent or in no convention.

    Earlier conventions had no operation, and LiteLLM uses the name of the function, such as `acompletion`.
    """
    attributes = span.attributes
    kind = get_first_text(attributes, _KIND_KEYS).lower()
    operation = get_first_text(attributes, (names.OPERATION, "llm.request.type"))
    if kind in ("tool", "tool_call") or (not operation and names.TOOL in attributes):
        return translate_tool_call(span, attributes.get(names.TOOL_RESULT), span.name)
    if kind == "agent":
        return translate_run(span, parse_text(span.name))
    model = get_first_text(attributes, (names.REQUEST_MODEL, names.RESPONSE_MODEL, "llm.model_name"))
    if not model or not _NON_CALL_WORDS.isdisjoint(to_snake_case(f"{operation} {kind}").split("_")):
        return None
    record = translate_model_call(span, response_model=parse_text(attributes.get("llm.model_name")))
    return record if operation or record.provider or record.input_tokens is not None else None


def translate_model_call(span: Span, model: str = "", response_model: str = "") -> StepRecord:
    """Create a model record for `span`. `model` and `response_model` apply if their attributes are absent."""
    attributes = span.attributes
    record = create_record(span, "model")
    parse_model_attributes(attributes, record)
    parse_usage(attributes, record)
    record.model, record.response_model = record.model or model, record.response_model or response_model
    record.provider = record.provider or get_first_text(attributes, _PROVIDER_KEYS)
    record.finish_reason = (record.finish_reason or get_first_text(attributes, _FINISH_REASON_KEYS)).lower()
    record.deduplication_key = parse_text(attributes.get(names.RESPONSE_ID))
    record.may_be_root = not span.parent_id
    record.completes_earlier_span = attributes.get("logfire.span_type") == "log" or (
        span.start_ns == span.end_ns and record.input_tokens is not None
    )
    if is_embedding_call(attributes):
        record.operation = "embeddings"
    else:
        record.turn_outcome = record.outcome
    return record
