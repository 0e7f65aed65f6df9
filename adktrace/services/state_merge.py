"""The three-way merge of concurrent writes to `user:` and `app:` keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY, FrozenDict, freeze
from adktrace.core.snapshot import ABSENT

SHARED_PREFIXES = ("app:", "user:")


class StateConflictError(RuntimeError):
    """A write to a `user:` or `app:` key was based on a stale read, and does not commute with the concurrent change.

    Args:
        stored_values: The current value of each conflicting key.

    Attributes:
        keys: The conflicting keys.
    """

    def __init__(self, stored_values: Mapping[str, Any]) -> None:
        # The values are omitted from `args`, which appears in logs.
        super().__init__(dict.fromkeys(stored_values))
        self.keys = tuple(stored_values)
        self.stored_values = stored_values

    def __str__(self) -> str:
        names = ", ".join(f'state["{key}"]' for key in self.keys)
        return (
            f"Another session changed {names} after this turn read it, and the changes cannot be merged. "
            "The write was not stored. Retry to use the current value."
        )


class StateBase(NamedTuple):
    """The value from which a write was computed, and the default that the reader used if `value` is ABSENT."""

    value: Any
    default: Any = ABSENT


@runtime_checkable
class MergingSession(Protocol):
    """The optional extension of LockedSession. Without it, the last write to a shared key takes precedence."""

    async def merge_and_append(self, event: Event, bases: Mapping[str, StateBase]) -> Event:
        """Atomically append `merge_event(event, bases, stored_values)`, and return that event."""


class _MergeError(Exception):
    """Two changes do not commute."""


def get_written_value(event: Event, key: str) -> Any:
    """Return the value that `event` writes to `key`, or ABSENT if it removes the key."""
    return (event.state_delta or EMPTY).get(key, ABSENT)


def split_changes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the Event fields `state_delta` and `state_removed` for `values`, in which ABSENT marks a removal."""
    delta = FrozenDict({key: value for key, value in values.items() if value is not ABSENT})
    removed_keys = tuple([key for key, value in values.items() if value is ABSENT])
    return {"state_delta": delta or None, "state_removed": removed_keys}


def merge_event(event: Event, bases: Mapping[str, StateBase], stored_values: Mapping[str, Any]) -> Event:
    """Return `event` with its change of each key in `bases` applied to the key's value in `stored_values`.

    Raises:
        StateConflictError: At least one change cannot be merged.
    """
    merged_values, conflicts = {}, {}
    for key, base in bases.items():
        written = get_written_value(event, key)
        try:
            if (merged := merge_write(key, base, written, stored_values[key])) is not written:
                merged_values[key] = merged
        except StateConflictError:
            conflicts[key] = stored_values[key]
    if conflicts:
        raise StateConflictError(conflicts)
    if not merged_values:
        return event
    values = {**dict.fromkeys(event.state_removed, ABSENT), **(event.state_delta or EMPTY), **merged_values}
    return replace(event, **split_changes(values))


def merge_write(key: str, base: StateBase, written: Any, stored: Any) -> Any:
    """Apply the change from `base` to `written` to the value `stored`, or raise StateConflictError for `key`."""
    if _is_equal(base.value, stored):
        return written
    original = base.value
    if original is ABSENT and (isinstance(base.default, list | dict) or _is_equal(base.default, stored)):
        original = base.default
    try:
        merged = _merge_values(original, written, stored)
    except _MergeError:
        raise StateConflictError({key: stored}) from None
    return merged if merged is written or merged is ABSENT else freeze(merged, key)


def _merge_values(original: Any, written: Any, stored: Any) -> Any:
    if _is_equal(original, stored):
        return written
    if _is_equal(original, written) or (written is ABSENT and stored is ABSENT):
        return stored
    if isinstance(written, dict) and isinstance(stored, dict):
        original = {} if original is ABSENT else original
        if isinstance(original, dict):
            return {
                key: merged
                for key in stored | written
                if (merged := _merge_values(*(side.get(key, ABSENT) for side in (original, written, stored))))
                is not ABSENT
            }
    if isinstance(written, list) and isinstance(stored, list):
        original = [] if original is ABSENT else original
        if isinstance(original, list) and _is_equal(original, written[: len(original)]):
            # A subsequence instead of a prefix: an earlier merge may have inserted items before this turn's own.
            stored_items = iter(stored)
            if all(any(_is_equal(item, other) for other in stored_items) for item in original):
                return [*stored, *written[len(original) :]]
    # Equal results also conflict: two increments of one counter write the same number.
    raise _MergeError


def _is_equal(left: Any, right: Any) -> bool:
    """Compare two JSON values. Unlike `==`, this distinguishes True, 1 and 1.0."""
    if left is right:
        return True
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_is_equal(item, right[key]) for key, item in left.items())
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_is_equal, left, right, strict=True))
    return type(left) is type(right) and left == right
