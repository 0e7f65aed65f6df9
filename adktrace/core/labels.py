"""Labels: the key-value pairs by which turns are grouped and filtered."""

import re
from collections.abc import Mapping

from adktrace.core.immutable import EMPTY, freeze

REPLAY_LABEL = "adktrace.replay"
"""Marks a replay, which metrics and totals exclude. The value is the id of the original turn."""
MAX_LABEL_COUNT = 16
MAX_LABEL_VALUE_LENGTH = 256
LABEL_KEY_PATTERN = re.compile(r"\w[\w.-]{0,63}")
"""A key has no ":" or "=", which separate it from the value in filters and flags."""


def merge_labels(labels: Mapping[str, str] | None, defaults: Mapping[str, str] = EMPTY) -> Mapping[str, str]:
    """Validate `labels`, and return them as a frozen dict that also has the other keys of `defaults`."""
    if labels is None:
        return defaults
    if not isinstance(labels, Mapping):
        raise TypeError(f'labels must be a mapping, such as {{"tenant": "acme"}}, got {type(labels).__name__}.')
    merged = {**defaults, **labels}
    if len(merged) > MAX_LABEL_COUNT:
        raise ValueError(f"A turn has at most {MAX_LABEL_COUNT} labels, including the runner's, got {len(merged)}.")
    for key, value in labels.items():
        if not isinstance(key, str):
            raise TypeError(f"A label key must be a str, got {key!r}.")
        if not LABEL_KEY_PATTERN.fullmatch(key):
            raise ValueError(f"A label key must be 1 to 64 letters, digits, '_', '.' or '-', got {key!r:.80}.")
        if not isinstance(value, str):
            raise TypeError(f"The label {key!r} must be a str, got {type(value).__name__}. Use str(...).")
        if len(value) > MAX_LABEL_VALUE_LENGTH:
            raise ValueError(f"The label {key!r} has {len(value)} characters. The limit is {MAX_LABEL_VALUE_LENGTH}.")
    frozen: Mapping[str, str] = freeze({freeze(key): value for key, value in merged.items()})
    return frozen
