"""Layered state snapshots, which do not copy the whole state on each write."""

from collections.abc import Iterator, Mapping
from typing import Any

from adktrace.core.immutable import EMPTY, FrozenDict

ABSENT = sentinel("ABSENT")
"""The value of a missing or removed key."""


class Snapshot(Mapping[str, Any]):
    """An immutable stack of frozen dicts and plain dicts of changes. The last layer that has a key takes precedence."""

    __slots__ = ("_merged", "layers")

    def __init__(self, *layers: Mapping[str, Any]) -> None:
        self.layers = layers
        self._merged: FrozenDict | None = None

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of `key`, or `default`, without merging the layers."""
        for layer in reversed(self.layers):
            if key in layer:
                return default if layer[key] is ABSENT else layer[key]
        return default

    def __getitem__(self, key: str) -> Any:
        value = self.get(key, ABSENT)
        if value is ABSENT:
            raise KeyError(key)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self.merge_layers())

    def __len__(self) -> int:
        return len(self.merge_layers())

    def merge_layers(self) -> FrozenDict:
        """Return the layers merged into one dict, which is cached."""
        if self._merged is None:
            merged = FrozenDict()
            for layer in self.layers:
                dict.update(merged, layer)
                for key in () if type(layer) is FrozenDict else layer:
                    if layer[key] is ABSENT:
                        dict.pop(merged, key)
            self._merged = merged
        return self._merged


def materialize_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `state` as a dict, because JSON encoders read a dict's storage and bypass Mapping methods."""
    return state.merge_layers() if type(state) is Snapshot else state


def merge_states(*states: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a combined view of `states` without copying them."""
    non_empty_states = [state for state in states if state is not EMPTY]
    if len(non_empty_states) < 2:
        return non_empty_states[0] if non_empty_states else EMPTY
    return Snapshot(*[layer for state in non_empty_states for layer in get_layers(state)])


def estimate_size(state: Mapping[str, Any]) -> int:
    """Return an upper bound on the key count of `state`. Unlike `len`, it does not merge the layers."""
    return sum(map(len, get_layers(state)))


def get_layers(state: Mapping[str, Any]) -> tuple[Mapping[str, Any], ...]:
    """Return the layers from which `Snapshot` rebuilds `state`."""
    return state.layers if type(state) is Snapshot else (state,)


class LayeredState:
    """Frozen values by key. The caller must serialize `put` and `take_snapshot`; `get` needs no lock."""

    __slots__ = ("_snapshot", "pending")

    def __init__(self, initial_state: Mapping[str, Any] = EMPTY) -> None:
        self._snapshot = initial_state
        self.pending: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        """Return the value of `key`, or `ABSENT`."""
        pending = self.pending
        return pending[key] if key in pending else self._snapshot.get(key, ABSENT)

    def put(self, key: str, value: Any) -> None:
        """Set `key` to the frozen `value`. `ABSENT` removes the key."""
        self.pending[key] = value

    def take_snapshot(self) -> Mapping[str, Any]:
        """Return an immutable view of the current values. It is the same object until the next `put`."""
        if self.pending:
            *base_layers, delta = get_layers(self._snapshot)
            if type(delta) is FrozenDict:
                base_layers, delta = [*base_layers, delta], {}
            delta = {**delta, **self.pending}
            snapshot = Snapshot(*base_layers, delta)
            # A snapshot copies the delta and a merge copies every key. This threshold minimizes the total cost.
            should_merge = len(delta) ** 2 > sum(map(len, base_layers))
            self._snapshot, self.pending = (snapshot.merge_layers() or EMPTY) if should_merge else snapshot, {}
        return self._snapshot
