"""Replacement of a third-party tool call's arguments in the error text of its span."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import orjson

from adktrace.core.steps import PrivateValue
from adktrace.redaction.credentials import TRUNCATION_MARKER
from adktrace.redaction.private_values import replace_private_values
from adktrace.redaction.third_party_spans import is_stack_structure
from adktrace.semconv import attributes as names

# Matching takes time proportional to this length for each string in the arguments.
MAX_TOTAL_LENGTH = 8192
_MAX_RECORDED_TRACES = 256
_MAX_RECORDED_ARGUMENTS = 32

_is_arguments_key = re.compile(r"(?:^|\.)tool[._]?(?:[cC]all[._])?(?:args|arguments)$").search
_TOOL_NAME_KEYS = (names.TOOL, "tool.name")
_KIND_KEYS = ("langfuse.observation.type", "langsmith.span.kind", "mlflow.spanType", "traceloop.span.kind")
# On a tool's span, these keys have its arguments.
_is_input_key = re.compile(r"(?:input\.value|gen_ai\.prompt|(?:.*\.)?(?:input|spanInputs))").fullmatch


class FailedToolArguments:
    """The arguments of the latest failed tool calls, by trace. An error may propagate to the spans above its tool."""

    def __init__(self) -> None:
        self._arguments_by_trace: OrderedDict[bytes, list[PrivateValue]] = OrderedDict()

    def add_arguments(self, trace_id: bytes, arguments: Sequence[PrivateValue]) -> None:
        """Record `arguments` for `trace_id`, except those that exceed `MAX_TOTAL_LENGTH`."""
        recorded = self.get_arguments(trace_id)
        added = [item for item in arguments if item not in recorded and len(str(item.value)) <= MAX_TOTAL_LENGTH]
        if added:
            self._arguments_by_trace[trace_id] = (added + recorded)[:_MAX_RECORDED_ARGUMENTS]
            if len(self._arguments_by_trace) > _MAX_RECORDED_TRACES:
                self._arguments_by_trace.popitem(last=False)

    def get_arguments(self, trace_id: bytes) -> list[PrivateValue]:
        """Return the recorded arguments of `trace_id`."""
        return self._arguments_by_trace.get(trace_id, [])


def find_tool_arguments(attributes: Mapping[str, Any], is_exempt: Callable[[str], object]) -> list[PrivateValue]:
    """Return the tool call arguments in the span `attributes`, except under a key for which `is_exempt` is true."""
    is_tool = any(key in attributes for key in _TOOL_NAME_KEYS) or any(
        attributes.get(key) in ("tool", "TOOL", '"TOOL"') for key in _KIND_KEYS
    )
    arguments = []
    for key, value in attributes.items():
        if (_is_arguments_key(key) or (is_tool and _is_input_key(key))) and not is_exempt(key):
            fields = value
            with suppress(orjson.JSONDecodeError):
                fields = orjson.loads(value)
            items = fields.items() if type(fields) is dict else [("", fields)]
            arguments += [PrivateValue("argument", name, item) for name, item in items]
    return arguments


def replace_tool_arguments(texts: Sequence[str], arguments: Sequence[PrivateValue]) -> list[str]:
    """Return the messages and stack traces `texts` with a marker in place of each of `arguments`.

    Frames are unchanged. The other distinct lines are omitted once their length exceeds `MAX_TOTAL_LENGTH`.
    """
    lines = [line for line in dict.fromkeys("\n".join(texts).split("\n")) if line and not is_stack_structure(line)]
    line_count = sum(length <= MAX_TOTAL_LENGTH for length in accumulate(map(len, lines)))
    replacements = dict.fromkeys(lines, TRUNCATION_MARKER)
    replacements.update(zip(lines, replace_private_values(lines[:line_count], arguments), strict=False))
    return ["\n".join(replacements.get(line, line) for line in text.split("\n")) for text in texts]
