"""The parsing that all translators share: ids, errors, tool calls and JSON attribute values."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson

from adktrace.core.steps import StepKind
from adktrace.otlp.span import Span
from adktrace.redaction.third_party_spans import scrub_message
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import parse_count, parse_text

Attributes = Mapping[str, Any]

_AGENT_KEYS = (names.AGENT, "agent.name", "agent_name", "adk.agent.name")
_INVOCATION_KEYS = ("gcp.vertex.agent.invocation_id", "gen_ai.agent.call.id", "adk.invocation_id", "adk.invocation.id")
# These keys precede those that `_match_id_key` matches.
_SESSION_KEYS = (
    names.TRANSLATED_SESSION_ID,
    "pydantic_ai.root_conversation_id",
    "session.id",
    names.SESSION_ID,
    "gcp.vertex.agent.session_id",
    "mlflow.trace.session",
)
_USER_KEYS = (
    names.TRANSLATED_USER_ID,
    names.USER_ID,
    "enduser.id",
    "mlflow.trace.user",
    "litellm.end_user.id",
    "metadata.user_api_key_end_user_id",
)
_FALLBACK_USER_KEYS = ("mastra.metadata.resourceId", "llm.user", "gen_ai.request.user")
# An id that has no prefix, a library's prefix, or that of a library's metadata. Under another prefix it may identify
# something else, as `mcp.session.id` and `process.user.id` do. Outside metadata, a thread is the operating system's.
_match_id_key = re.compile(
    r"""(?: (?:(?:gen_ai|adk|app|litellm|langfuse(?:\.trace)?)\.)?(?!thread)
      | (?:\w+\.)*(?:metadata|properties)\.
    )(session|thread|conversation|user)[._]?[iI]d""",
    re.VERBOSE,
).fullmatch
# LangGraph raises these exceptions to wait for a person or to hand off. Some libraries record only their `repr`.
_match_control_flow = re.compile(r"(?:\w+\.)*(?:(GraphInterrupt|NodeInterrupt)|ParentCommand)(?:$|[(:])").match
_CANCELLATION_TYPES = ("CancelledError", "GeneratorExit", "AbortError")
_DEFAULT_ATTRIBUTE_COUNT_LIMIT = 128

_FINISH_REASON_SYNONYMS = {
    "stop": "stop end_turn stop_sequence completed complete eos eos_token",
    "tool_call": "tool_call tool_calls tool_use function_call",
    "length": "max_tokens max_output_tokens model_length model_context_window_exceeded",
    "content_filter": """content_filter content_filtered safety recitation blocklist prohibited_content spii refusal
        guardrail_intervened image_safety""",
    "": "unknown unspecified",
}
# The keys have no underscores, so that `toolUse` matches too.
_FINISH_REASONS = {
    synonym.replace("_", ""): reason for reason, text in _FINISH_REASON_SYNONYMS.items() for synonym in text.split()
}
# The first word, without the quotes and brackets of a JSON list or the class name of an enum member.
_match_finish_reason = re.compile(r"\W*(?:finish_?reason[._])?(\w*)").match

_TOOL_NAME_KEYS = (names.TOOL, "tool.name", "spring.ai.tool.definition.name")
_TOOL_CALL_ID_KEYS = (names.TOOL_CALL_ID, "ai.toolCall.id", "tool.id")
# The response type that Google ADK's retry plugin returns for a tool that raised an exception.
_RETRY_PLUGIN_RESPONSE_TYPE = "ERROR_HANDLED_BY_REFLECT_AND_RETRY_PLUGIN"


def create_record(span: Span, step: StepKind) -> StepRecord:
    """Create a record of the kind `step`, with the agent name, ids and error of `span`."""
    attributes = span.attributes
    record = StepRecord(
        step, agent=get_first_text(attributes, _AGENT_KEYS), invocation_id=get_first_text(attributes, _INVOCATION_KEYS)
    )
    record.session_id, record.user_id = get_session_and_user(attributes)
    if span.failed or attributes.get(names.ERROR_TYPE) or attributes.get("langfuse.observation.level") == "ERROR":
        record_span_error(span, record)
    if record.outcome == "error" or span.exception:
        _record_control_flow(span, record)
    return record


def get_session_and_user(attributes: Attributes) -> tuple[str, str]:
    """Return the session id and the user id in `attributes`. Each is an empty string if it is absent."""
    # A later key replaces an earlier one, so a library's key precedes one without a prefix.
    keys = sorted(filter(_get_id_kind, attributes), key=lambda key: ("." in key, key))
    ids = {_get_id_kind(key): text for key in keys if (text := parse_text(attributes[key]))}
    session_id = get_first_text(attributes, _SESSION_KEYS) or get_first_text(ids, ("session", "thread", "conversation"))
    user_id = (
        get_first_text(attributes, _USER_KEYS) or ids.get("user") or get_first_text(attributes, _FALLBACK_USER_KEYS)
    )
    return parse_quoted_text(session_id), parse_quoted_text(user_id)


@lru_cache(maxsize=4096)
def _get_id_kind(key: str) -> str:
    match = _match_id_key(key)
    return match[1] if match else ""


def record_span_error(span: Span, record: StepRecord) -> None:
    """Set the outcome and error type of `record` from the attributes and last exception of `span`."""
    exception_type = parse_text(span.exception.get("exception.type")).rpartition(".")[2]
    record.error_type = parse_text(span.attributes.get(names.ERROR_TYPE)) or exception_type
    record.outcome = "cancelled" if record.error_type.endswith(_CANCELLATION_TYPES) else "error"


def _record_control_flow(span: Span, record: StepRecord) -> None:
    """Clear the error of `record` if the exception of `span` is an interrupt or a handoff."""
    exception = span.exception
    texts = (
        record.error_type,
        exception.get("exception.type"),
        exception.get("exception.message"),
        span.status_message,
    )
    if match := next(filter(None, (_match_control_flow(parse_text(text)) for text in texts)), None):
        record.outcome, record.error_type = "ok", ""
        if match[1] and record.step == "tool":
            # The tool runs again when the graph resumes, and is counted then.
            record.outcome, record.counted = "skipped", False


def normalize_finish_reason(text: str) -> str:
    """Return the conventions' spelling of the finish reason `text`. An unlisted reason is only made lowercase."""
    match = _match_finish_reason(text.lower().replace("-", "_"))
    reason = match[1] if match else ""
    return _FINISH_REASONS.get(reason.replace("_", ""), reason)


def parse_quoted_text(value: object) -> str:
    """Return the text `value` without the quotes of a JSON string."""
    text = parse_text(value)
    if text.startswith('"'):
        with suppress(orjson.JSONDecodeError):
            return parse_text(orjson.loads(text))
    return text


def translate_run(span: Span, name: str = "") -> StepRecord:
    """Create an agent record for `span`. `name` is the fallback name. A record without a name is a chain."""
    record = create_record(span, "agent")
    record.agent = record.agent or name
    record.turn_outcome, record.may_be_root = get_failure_outcome(record), True
    return record


def get_failure_outcome(record: StepRecord) -> str:
    """Return the outcome of `record`, or an empty string if it is ok: such a span may succeed in a failed run."""
    return "" if record.outcome == "ok" else record.outcome


def is_at_attribute_limit(span: Span) -> bool:
    """Return whether `span` may have lost attributes to the SDK's default count limit.

    OpenInference writes attributes for each message, so a long history evicts other attributes.
    """
    return len(span.attributes) >= _DEFAULT_ATTRIBUTE_COUNT_LIMIT


def get_first_text(attributes: Attributes, keys: tuple[str, ...]) -> str:
    """Return the first non-empty text among the `keys` of `attributes`, or an empty string."""
    for key in keys:
        if key in attributes and (value := parse_text(attributes[key])):
            return value
    return ""


def get_first_count(attributes: Attributes, keys: tuple[str, ...]) -> int | None:
    """Return the first valid count among the `keys` of `attributes`, or None."""
    for key in keys:
        if key in attributes and (value := parse_count(attributes[key])) is not None:
            return value
    return None


def parse_json_object(value: object) -> dict[str, Any]:
    """Return `value` as a dict, decoding JSON up to twice. Return an empty dict if it is not an object."""
    for _ in range(2):
        if type(value) is str and value.startswith(("{", '"{')):
            try:
                value = orjson.loads(value)
            except orjson.JSONDecodeError:
                break
    return value if type(value) is dict else {}


def extract_bracketed_name(name: str) -> str:
    """Return the text in brackets in a span `name` such as `agent_run [planner] #2`."""
    return parse_text(name.partition("[")[2].rpartition("]")[0])


def parse_scope_version(span: Span) -> tuple[int, int]:
    """Return the major and minor version of the library that created `span`, or (0, 0)."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})", span.scope_version)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def translate_tool_call(span: Span, result: object, name: str = "") -> StepRecord:
    """Create a tool record for `span`, which failed if its status or `result` says so. `name` is the fallback name."""
    record = create_record(span, "tool")
    record.tool = get_first_text(span.attributes, _TOOL_NAME_KEYS) or parse_text(name)
    record.deduplication_key = get_first_text(span.attributes, _TOOL_CALL_ID_KEYS)
    # The substring test avoids parsing most results.
    if type(result) is dict or (type(result) is str and "rror" in result):
        fields = parse_json_object(result)
        error = fields.get("error")
        if fields.get("status") in ("error", "ERROR") or fields.get("response_type") == _RETRY_PLUGIN_RESPONSE_TYPE:
            error = error or fields.get("error_message") or fields.get("error_details")
        if error or fields.get("isError") is True or fields.get("is_error") is True:
            record_content_error(record, "ToolError", error)
    if not span.parent_id and record.counted:
        record.turn_outcome, record.may_be_root = record.outcome, True
    return record


def record_content_error(record: StepRecord, error_type: str, message: object) -> None:
    """Mark `record` as failed, for an error that appears only in span content, which redaction removes."""
    record.outcome = "error"
    record.error_type = record.error_type or error_type
    if type(message) is str:
        record.error_message = scrub_message(message, keep_content=False)


def extract_tool_name(span: Span) -> str:
    """Return the tool in a name such as `execute_tool weather`, for a `span` that ended without its attributes."""
    return span.name.partition(" ")[2].partition(" ")[0].strip("[]")
