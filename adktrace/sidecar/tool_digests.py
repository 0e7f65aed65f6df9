"""Digests the arguments and results of third-party tool calls, so that loops are detectable without content.

The digests are keyed. A key is random, belongs to one trace, exists only in memory and expires. Nobody can therefore
test a guessed value against a stored digest, or compare the calls of two traces.
"""

import secrets
from collections import OrderedDict
from contextlib import suppress
from hashlib import blake2b
from threading import Lock
from time import monotonic
from typing import Any

import orjson

from adktrace.otlp.span import Span
from adktrace.semconv import attributes as names
from adktrace.semconv.step_record import StepRecord

_KEY_IDLE_SECONDS = 600
_MAX_KEYS = 50_000

# The attribute keys of the arguments and of the result, in each convention.
_CONTENT_KEYS = (
    (names.TOOL_ARGUMENTS, names.TOOL_RESULT),
    ("input.value", "output.value"),
    ("gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.tool_response"),
    ("adk.tool_call_args", "adk.tool_response"),
    ("ai.toolCall.args", "ai.toolCall.result"),
    ("tool_arguments", "tool_response"),
    ("traceloop.entity.input", "traceloop.entity.output"),
    ("langfuse.observation.input", "langfuse.observation.output"),
    ("mlflow.spanInputs", "mlflow.spanOutputs"),
    ("gen_ai.prompt", "gen_ai.completion"),
)
# Libraries write these instead of a value that they hide or cannot serialize.
_PLACEHOLDERS = ("", "N/A", "__REDACTED__", "[REDACTED]", "<not serializable>", "<not specified>", "<elided>")
_MAX_ENVELOPE_DEPTH = 3


class ToolDigester:
    """Sets the digests of tool records. It is thread-safe."""

    def __init__(self) -> None:
        self._keys: OrderedDict[bytes, tuple[bytes, float]] = OrderedDict()
        self._lock = Lock()

    def add_digests(self, span: Span, record: StepRecord) -> None:
        """Set the digests of `record` if the unscrubbed `span` has the arguments, and the result or an error."""
        attributes = span.attributes
        keys = next((keys for keys in _CONTENT_KEYS if keys[0] in attributes), None)
        if keys is None:
            return
        arguments, result = attributes[keys[0]], attributes.get(keys[1])
        # Google ADK writes "{}" for both values when its content capture is disabled.
        if arguments in _PLACEHOLDERS or arguments == result == "{}":
            return
        if record.outcome == "error" and result is None:
            result = [
                record.error_type,
                record.error_message,
                span.status_message,
                span.exception.get("exception.message"),
            ]
        if result is None or result in _PLACEHOLDERS:
            return
        digest = blake2b(_normalize_value(arguments), key=self._get_or_create_key(span.trace_id), digest_size=8)
        record.arguments_digest = digest.hexdigest()
        digest.update(_normalize_value(result))
        record.result_digest = digest.hexdigest()

    def _get_or_create_key(self, trace_id: bytes) -> bytes:
        now = monotonic()
        with self._lock:
            while self._keys and (
                len(self._keys) > _MAX_KEYS or next(iter(self._keys.values()))[1] < now - _KEY_IDLE_SECONDS
            ):
                self._keys.popitem(last=False)
            key = self._keys.pop(trace_id)[0] if trace_id in self._keys else secrets.token_bytes(16)
            self._keys[trace_id] = key, now
        return key


def _normalize_value(value: Any) -> bytes:
    """Serialize the attribute `value` with sorted keys, and without the fields that identify the individual call."""
    if type(value) is str:
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(value)
    try:
        return orjson.dumps(_remove_call_fields(value, _MAX_ENVELOPE_DEPTH), option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # The value has bytes, or is nested too deeply to be compared.
        return secrets.token_bytes(16)


def _remove_call_fields(value: Any, remaining_depth: int) -> Any:
    if type(value) is not dict or not remaining_depth:
        return value
    if "input_str" in value:  # OpenLLMetry adds the graph's step and checkpoint.
        return value["input_str"]
    if "tool_call_id" in value and "content" in value:  # LangChain's ToolMessage
        return [value["content"], value.get("artifact")]
    if value.keys() == {"id", "name", "response"}:  # Google's FunctionResponse
        return value["response"]
    if value.keys() == {"output", "kwargs"}:  # OpenLLMetry adds the run's tags.
        return _remove_call_fields(value["output"], remaining_depth - 1)
    return {key: _remove_call_fields(item, remaining_depth - 1) for key, item in value.items()}
