"""Parsers for paths."""

from pathlib import Path


def parse_path(text: str) -> Path:
    """Return the absolute path for `text`, with a leading `~` expanded."""
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("The home directory does not exist. Use an absolute path.") from None


def parse_readable_file(text: str) -> Path:
    """Return the absolute path for `text`, or raise ValueError if the file cannot be opened for reading."""
    path = parse_path(text)
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"The file is not readable: {error.strerror}.") from None
    return path
