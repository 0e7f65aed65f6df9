"""The choices that the pages offer for filtering and grouping by label."""

from collections.abc import Mapping, Sequence

from adktrace.sidecar.storage.filter_syntax import BUILT_IN_GROUP_KEYS

_BUILT_IN_LABELS = ("version", "environment", "prompt")
_MAX_OFFERED_KEYS = 20


def list_label_filters(values_by_key: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the suggestions for the label filter."""
    return [f"{key}:{value}" for key in _rank_keys(values_by_key) for value in values_by_key[key]]


def list_group_keys(values_by_key: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the values of `by` for a breakdown. The first is the page's default."""
    keys = (f"label:{key}" if key in BUILT_IN_GROUP_KEYS else key for key in _rank_keys(values_by_key))
    return [*keys, *BUILT_IN_GROUP_KEYS]


def _rank_keys(values_by_key: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the application's own keys, those with the most values first, and then the built-in ones."""
    keys = sorted(values_by_key, key=lambda key: (key in _BUILT_IN_LABELS, -len(values_by_key[key]), key))
    return keys[:_MAX_OFFERED_KEYS]
