"""Normalization of text from outside the program."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


def strip_quotes(text: str) -> str:
    """Return the setting `text` without a byte order mark, surrounding whitespace and one pair of quotes."""
    # Docker's env files keep the quotes that a shell would remove, and a file's first line may keep its BOM.
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.removeprefix("\ufeff").strip(), flags=re.DOTALL).strip()


def parse_server_address(url: str) -> tuple[str, int] | None:
    """Return the host and port of `url`, or None if it is not an absolute http or https URL."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        pass
    return None


def replace_surrogates(text: str) -> str:
    """Return `text` with U+FFFD in place of each lone surrogate, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def read_text_file(path: Path) -> str:
    """Return the UTF-8 content of the PEM or token file at `path`, without a byte order mark and with LF newlines."""
    return path.read_text("utf-8-sig", errors="replace")


def replace_surrogates_in_json(value: Any) -> Any:
    """Return a mutable copy of the JSON `value` with `replace_surrogates` applied to every string and key."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if isinstance(value, dict):
        return {replace_surrogates_in_json(key): replace_surrogates_in_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_surrogates_in_json(item) for item in value]
    return value
