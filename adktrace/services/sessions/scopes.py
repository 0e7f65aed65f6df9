"""The app, user and session scopes of stored state, and their merged view."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import is_
from typing import Any

from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY, FrozenDict, FrozenList, freeze
from adktrace.core.snapshot import ABSENT, LayeredState, estimate_size, merge_states

APP_SCOPE, USER_SCOPE, SESSION_SCOPE = range(3)


def strip_temporary_state(event: Event) -> Event:
    """Return `event` in its stored form: with a frozen state change that has no `temp:` keys."""
    delta, removed_keys = event.state_delta, event.state_removed
    if delta is None and not removed_keys:
        return event
    stored_delta = FrozenDict(
        {
            key: value if type(value) in (FrozenDict, FrozenList) else freeze(value, key)
            for key, value in (delta or EMPTY).items()
            if not key.startswith("temp:")
        }
    )
    stored_removed_keys = tuple([key for key in removed_keys if not key.startswith("temp:")]) if removed_keys else ()
    if type(delta) is FrozenDict and stored_delta == delta and stored_removed_keys == removed_keys:
        return event
    return replace(event, state_delta=None if delta is None else stored_delta, state_removed=stored_removed_keys)


def iterate_state_changes(event: Event) -> Iterator[tuple[int, str, Any]]:
    """Yield the scope index, key and new value of each change in `event`.

    The value of a removed key is `ABSENT`. A key that is both removed and set counts as set.
    """
    delta = event.state_delta or EMPTY
    for key in event.state_removed:
        if key not in delta:
            yield get_scope_index(key), key, ABSENT
    for key, value in delta.items():
        yield get_scope_index(key), key, value


def get_scope_index(key: str) -> int:
    """Return the index of the scope that stores the state key `key`."""
    return APP_SCOPE if key.startswith("app:") else USER_SCOPE if key.startswith("user:") else SESSION_SCOPE


class StateScope(LayeredState):
    """The state of one app, user or session.

    Attributes:
        merge_cache: The inputs and result of the last `merge_scopes` call in which this was the largest scope.
    """

    __slots__ = ("merge_cache",)

    def __init__(self) -> None:
        LayeredState.__init__(self)
        self.merge_cache: tuple[list[Mapping[str, Any]], Mapping[str, Any]] = ([], EMPTY)


def merge_scopes(*scopes: StateScope) -> Mapping[str, Any]:
    """Return one view of `scopes`. It is the same object until a scope changes, so it is converted to a dict once."""
    non_empty = [(scope, snapshot) for scope in scopes if (snapshot := scope.take_snapshot()) is not EMPTY]
    if len(non_empty) < 2:
        return non_empty[0][1] if non_empty else EMPTY
    # The largest scope caches the view, so that no session retains a copy of a large shared scope.
    largest = max(non_empty, key=lambda pair: estimate_size(pair[1]))[0]
    snapshots, cached_snapshots = [snapshot for _, snapshot in non_empty], largest.merge_cache[0]
    if len(snapshots) != len(cached_snapshots) or not all(map(is_, snapshots, cached_snapshots, strict=True)):
        largest.merge_cache = snapshots, merge_states(*snapshots)
    return largest.merge_cache[1]
