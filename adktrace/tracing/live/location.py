"""Finds the source location at which user code is waiting, from another thread."""

import sysconfig
from asyncio import Task, capture_call_graph
from functools import lru_cache
from os import sep
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from adktrace.redaction.sanitize import sanitize_name

_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{sep}"
_MODELS_PREFIX = f"{_PACKAGE_PREFIX}models{sep}"
# The demo's tools are in this package, and are user code to the runtime.
_CLI_PREFIX = f"{_PACKAGE_PREFIX}cli{sep}"
_STANDARD_LIBRARY_PREFIXES = (sysconfig.get_path("stdlib") + sep, "<frozen ")


@lru_cache(maxsize=1024)
def classify_file(file_name: str) -> Literal["runtime", "models", "library", "stdlib", "user"]:
    """Return whose code `file_name` contains. Every adktrace package except `models` and `cli` is "runtime"."""
    if file_name.startswith(_MODELS_PREFIX):
        return "models"
    if file_name.startswith(_PACKAGE_PREFIX) and not file_name.startswith(_CLI_PREFIX):
        return "runtime"
    if f"{sep}site-packages{sep}" in file_name or f"{sep}dist-packages{sep}" in file_name:
        return "library"
    return "stdlib" if file_name.startswith(_STANDARD_LIBRARY_PREFIXES) else "user"


def get_task_frames(task: Task[Any]) -> list[FrameType]:
    """Return the frames of the coroutines that `task` awaits, outermost first."""
    try:
        graph = capture_call_graph(task)
    except RuntimeError:
        # The graph includes the task's waiters, which the loop's thread may modify, and which may form a cycle.
        return task.get_stack()
    return [entry.frame for entry in reversed(graph.call_stack) if entry.frame] if graph else []


def get_thread_frames(frame: FrameType | None) -> list[FrameType]:
    """Return `frame` and its callers, outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def format_user_location(frames: list[FrameType]) -> str:
    """Return the file, line and function of the innermost user frame in `frames`, or "" if there is none.

    A library frame that the runtime called directly also counts, because an application may be in site-packages.
    """
    user_frame, caller_category = None, ""
    for frame in frames:
        category = classify_file(frame.f_code.co_filename)
        if category == "user" or (category == "library" and caller_category == "runtime"):
            user_frame = frame
        if category != "stdlib":
            caller_category = category
    if user_frame is None:
        return ""
    return sanitize_name(f"{user_frame.f_code.co_filename}:{user_frame.f_lineno} in {user_frame.f_code.co_name}")
