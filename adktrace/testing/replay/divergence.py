"""A difference between a recorded turn and its replay."""

import json
from dataclasses import dataclass
from difflib import unified_diff
from typing import Any

_CONTEXT_LINE_COUNT = 5


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first difference between a recorded turn and its replay. `str` formats it as a unified diff.

    Attributes:
        step_name: The path of the step, such as "agent support > model call 1 > tool find_order", or "turn".
        field: "instruction", "messages", "tools", "config" or "output_schema" of a model request, "tool_call",
            "result", "state", "actions", or "step" if only one of the two turns has the step.
        expected: The recorded value, as JSON.
        actual: The replayed value, as JSON.
    """

    step_name: str
    field: str
    expected: Any
    actual: Any

    def __str__(self) -> str:
        expected, actual = _format_lines(self.expected), _format_lines(self.actual)
        lines = unified_diff(expected, actual, "recorded", "replayed", n=_CONTEXT_LINE_COUNT, lineterm="")
        return "\n".join([f"Divergence in {self.field} at {self.step_name}:", *lines])


def _format_lines(value: Any) -> list[str]:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)).split("\n")
