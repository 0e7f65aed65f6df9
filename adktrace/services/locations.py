"""Validation of the path or URL of a store."""

import os
import re

from adktrace.core.text import strip_quotes

# Also matches a URL without a slash or scheme, a connection string, a NAME=value line and an unexpanded variable.
_NON_PATH = re.compile(r"[\w+.-]{2,}:|\w:[^/\\]*@|.*://|\$|%\w+%|(host|dbname|user|server)\s*=|\w+=\w+:", re.IGNORECASE)


def normalize_location(location: object, parameter_name: str, hint: str) -> str:
    """Return `location` as a str without surrounding whitespace, quotes or a byte order mark.

    Raises:
        ValueError: `location` is empty, or is not a str or path. The message names `parameter_name` and ends with
            `hint`.
    """
    if not isinstance(location, str | os.PathLike):
        raise ValueError(f"{parameter_name} must be a non-empty str or path, got {type(location).__name__}. {hint}")
    if not (text := strip_quotes(os.fsdecode(location))):
        raise ValueError(f"{parameter_name} must be a non-empty str or path, got an empty string. {hint}")
    return text


def is_path(location: str) -> bool:
    """Return whether `location` is a file system path. A malformed URL is not, so it never becomes a file name."""
    return not _NON_PATH.match(location)
