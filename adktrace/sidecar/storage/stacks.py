"""Separates application frames from library frames in Python, JavaScript and Java stack traces."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from adktrace.semconv.values import parse_text

_MAX_STACK_LENGTH = 100_000
_MAX_FRAME_LENGTH = 1000
_PYTHON_FRAME = re.compile(r'[ |]*File "(?P<file>[^"]*)", line (?P<line>\d+)(?:, in (?P<function>.+))?')
_SCRIPT_FRAME = re.compile(
    r"\s+at (?:async )?(?:(?P<function>[^(]*[^( ]) ?\()?(?P<file>[^(]+?):(?P<line>\d+)(?::\d+)?\)?"
)
_RUNTIME_PATH = re.compile(r"/adktrace/(?:core|models|runtime|services|testing|tracing)/")
_PACKAGE_PATH = re.compile(r"/(?:site-packages|dist-packages|node_modules)/")
_STANDARD_LIBRARY_PATH = re.compile(r"/lib(?:64)?/python3[\w.]*/|/Lib/|^<frozen |^node:")


@dataclass(slots=True)
class _StackEntry:
    """One frame with its source lines, or other text if `location` is empty."""

    text: str
    location: str = ""
    is_library: bool = False


class StackSection(NamedTuple):
    """Consecutive lines of a stack trace."""

    text: str
    library_frame_count: int
    """Zero for application frames and for messages."""
    is_raising_frame: bool


def find_raising_location(stack: str) -> str:
    """Return the innermost application frame of `stack` as `file:line in function`, or "" if there is none."""
    _, raising_frame = _parse_stack(stack)
    return parse_text(raising_frame.location) if raising_frame else ""


def split_stack(stack: str) -> list[StackSection]:
    """Split `stack` into runs of library frames, the innermost application frame, and the remaining text."""
    entries, raising_frame = _parse_stack(stack)
    sections = []
    runs = groupby(entries, lambda entry: (entry.is_library and raising_frame is not None, entry is raising_frame))
    for (is_library, is_raising_frame), run in runs:
        texts = [entry.text for entry in run]
        sections.append(StackSection("".join(texts), len(texts) if is_library else 0, is_raising_frame))
    return sections


def _parse_stack(stack: str) -> tuple[list[_StackEntry], _StackEntry | None]:
    """Return the entries of `stack`, and the innermost application frame among them."""
    entries: list[_StackEntry] = []
    raising_frame, is_called_by_runtime = None, False
    for line in stack[-_MAX_STACK_LENGTH:].splitlines(keepends=True):
        frame_text = line.rstrip()[:_MAX_FRAME_LENGTH]
        frame = _PYTHON_FRAME.fullmatch(frame_text) or _SCRIPT_FRAME.fullmatch(frame_text)
        if frame is None:
            if entries and entries[-1].location and line.startswith("    "):
                entries[-1].text += line
            else:
                entries.append(_StackEntry(line))
            continue
        path = frame["file"].replace("\\", "/")
        is_library = True
        if _RUNTIME_PATH.search(path):
            is_called_by_runtime = "/adktrace/models/" not in path
        elif (is_packaged := bool(_PACKAGE_PATH.search(path))) or not _STANDARD_LIBRARY_PATH.search(path):
            # A package that the runtime calls directly is an installed application.
            is_library, is_called_by_runtime = is_packaged and not is_called_by_runtime, False
        function = f" in {frame['function']}" if frame["function"] else ""
        entries.append(_StackEntry(line, f"{frame['file']}:{frame['line']}{function}", is_library))
        # Python lists the innermost frame last, and the other languages list it first.
        if not is_library and (raising_frame is None or frame.re is _PYTHON_FRAME):
            raising_frame = entries[-1]
    return entries, raising_frame
