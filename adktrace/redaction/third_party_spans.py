"""Content removal and credential masking for the names, error messages and stack traces of third-party spans."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from adktrace.redaction.attribute_keys import KeyKind, classify_key
from adktrace.redaction.credentials import mask_and_truncate, mask_credentials
from adktrace.redaction.error_messages import OMITTED, remove_quoted_input
from adktrace.redaction.sanitize import remove_url_queries
from adktrace.redaction.sql import is_sql, remove_sql_literals

MAX_MESSAGE_LENGTH = 1024
MAX_STACK_LINES = 400
_MAX_CACHED_LENGTH = 200
# A name may have only the start of a value, so this many leading characters are compared.
_CONTENT_PREFIX_LENGTH = 16

_GROUP_MARGIN = re.compile(r" *[|+] ")
_is_frame = re.compile(r"""\s+(?:File ".*", line \d|at \S.*[\d)]$)""").match
_HEADINGS = ("Traceback (", "Exception Group Traceback (", "During handling of", "The above exception")
_JAVA_CAUSE_PREFIX = "Caused by: "
_TRACEBACK_HEADING = "Traceback (most recent call last):\n"
_has_sql_values = re.compile(r"'|\b(?:where|values)\b", re.IGNORECASE).search


def scrub_name(name: str, keep_content: bool) -> str:
    """Scrub the span or event `name` like a message. Some database clients name a span after its statement."""
    if not keep_content and is_sql(name) and _has_sql_values(name):
        name = remove_sql_literals(name)
    return scrub_message(name, keep_content)


def remove_content_from_name(
    name: str, attributes: Iterable[tuple[str, Any]], is_exempt: Callable[[str], object]
) -> str:
    """Truncate the span `name` where it starts to repeat a phrase from one of the span's content `attributes`."""
    if len(name) < _CONTENT_PREFIX_LENGTH or name.count(" ") < 2:
        return name
    for key, value in attributes:
        # Logfire's message is the name itself, with its placeholders filled in.
        if type(value) is str and len(value) >= _CONTENT_PREFIX_LENGTH and key != "logfire.msg":
            prefix = value.lstrip('"')[:_CONTENT_PREFIX_LENGTH]
            is_repeated = " " in prefix and prefix in name
            if is_repeated and classify_key(key) in (KeyKind.PAYLOAD, KeyKind.CONTENT) and not is_exempt(key):
                name = name.partition(prefix)[0] + OMITTED
    return name


def scrub_message(text: str, keep_content: bool) -> str:
    """Mask the credentials in `text`. Unless `keep_content` is True, also truncate it.

    The truncated text has no quoted input, URL queries or source lines of a traceback.
    """
    if keep_content:
        return mask_credentials(text)
    message, heading, frames = text.partition(_TRACEBACK_HEADING)
    if heading:
        return _scrub_text(message + "\n".join(_select_stack_lines(heading + frames) or [heading + frames]))
    scrubbed = _scrub_text_cached(text) if len(text) <= _MAX_CACHED_LENGTH else _scrub_text(text)
    return text if scrubbed == text else scrubbed


def _scrub_text(text: str) -> str:
    return remove_url_queries(remove_quoted_input(mask_and_truncate(text, MAX_MESSAGE_LENGTH)))


# Span names repeat, so short strings are cached.
_scrub_text_cached = lru_cache(maxsize=2048)(_scrub_text)


def scrub_stack(stack: str) -> str:
    """Return the frames of `stack` and the first line of each exception. Source lines may contain a prompt."""
    return "\n".join(scrub_message(line, keep_content=False) for line in _select_stack_lines(stack) or [stack])


def is_stack_structure(line: str) -> bool:
    """Return whether `line` is a frame or heading of a stack trace, unlike the text of an exception."""
    body = _remove_margin(line)
    return body.startswith(_HEADINGS) or _is_frame(body) is not None


def _remove_margin(line: str) -> str:
    margin = _GROUP_MARGIN.match(line)
    return line[margin.end() :] if margin else line


def _select_stack_lines(stack: str) -> list[str]:
    """Return the headings, frames and first exception lines of `stack`, or an empty list if it has no frames."""
    retained_lines: list[str] = []
    exception_is_next, has_frames = True, False
    for line in stack.splitlines():
        body = _remove_margin(line)
        if body.startswith((*_HEADINGS, _JAVA_CAUSE_PREFIX)):
            retained_lines.append(line)
        elif _is_frame(body[:MAX_MESSAGE_LENGTH]):
            retained_lines.append(line)
            # Python names the exception after its frames, and other languages before.
            exception_is_next, has_frames = body.lstrip().startswith("File"), True
        elif exception_is_next and body[:1].strip():
            retained_lines.append(line)
            exception_is_next = False
    return retained_lines[-MAX_STACK_LINES:] if has_frames else []
