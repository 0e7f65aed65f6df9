"""Writable state. Values are frozen on write, so reads and snapshots do not copy them."""

from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import RLock
from typing import Any, NamedTuple

from adktrace.core.events import Event
from adktrace.core.immutable import EMPTY, freeze, thaw
from adktrace.core.snapshot import ABSENT, LayeredState, materialize_state, merge_states
from adktrace.core.steps import StateChange
from adktrace.runtime.steps import current_step
from adktrace.services.state_merge import SHARED_PREFIXES, StateBase, StateConflictError, get_written_value, merge_write

TEMP_PREFIX = "temp:"

type DiscardedKeySelector = Callable[[StateConflictError], Collection[str]]
"""Returns the keys whose writes a conflict discards. The other writes of the event become uncommitted again."""


@dataclass(slots=True)
class _Observation:
    """The value of a shared key that a context last read or wrote, and the key's refresh count when it was read."""

    base: StateBase
    refresh_count: int


@dataclass(slots=True)
class _EditBuffer:
    value: Any
    observation: _Observation | None
    editor_count: int = 0


@dataclass(slots=True, eq=False)
class _UncommittedWrite:
    """The writes to one key since its last commit. All branches that wrote the key share this object.

    Attributes:
        base: The value before the first of the writes.
        is_conditional: Whether the key is shared and the turn had read it, so that the commit must merge the change.
        is_discarded: Whether a conflict rolled the writes back.
    """

    base: StateBase
    is_conditional: bool
    is_discarded: bool = False


class StateCommit(NamedTuple):
    """The changes for one event: the new `values`, the `bases` to merge with, and the `writes` that it commits."""

    values: dict[str, Any]
    bases: dict[str, StateBase]
    writes: dict[str, _UncommittedWrite]


class WriteLog:
    """The keys that one tool call or callback has written.

    Args:
        parent: The log of the enclosing agent tool call, which also receives the persistent keys.

    Attributes:
        original_values: The value of each key before its first write.
        interleaved_keys: The keys that another step wrote between two writes of this one.
        ignored_keys: The keys whose writes have no effect, because an earlier run of the call has committed them.
    """

    __slots__ = ("_parent", "ignored_keys", "interleaved_keys", "original_values")

    def __init__(self, parent: WriteLog | None) -> None:
        self._parent = parent
        self.original_values: dict[str, Any] = {}
        self.interleaved_keys: tuple[str, ...] = ()
        self.ignored_keys: Collection[str] = ()

    def record_write(self, key: str, layer: StateLayer) -> None:
        """Record that `key` is about to be written to `layer`."""
        if key not in self.original_values:
            self.original_values[key] = layer.get(key)
            if self._parent is not None and not key.startswith(TEMP_PREFIX):
                self._parent.record_write(key, layer)
        elif layer.last_writers.get(key) is not self and key not in self.interleaved_keys:
            self.interleaved_keys += (key,)


class StateLayer(LayeredState):
    """Either the persistent keys or the `temp:` keys. It has a lock because synchronous tools write from threads.

    Attributes:
        uncommitted_writes: The writes that no commit has taken, by key.
        read_defaults: For each shared key that the turn has read, the default that it was read with, or ABSENT.
        last_writers: For each key, the log of the step that last wrote it.
        is_fully_read: Whether the turn has copied all keys, which also reads the absence of every other key.
        refresh_counts: For each key, how often a merge or a conflict has replaced its value.
    """

    __slots__ = (
        "edit_buffers",
        "is_closed",
        "is_fully_read",
        "last_writers",
        "lock",
        "read_defaults",
        "refresh_counts",
        "uncommitted_writes",
    )

    def __init__(self, initial_values: Mapping[str, Any]) -> None:
        LayeredState.__init__(self, initial_values)
        self.edit_buffers: dict[str, _EditBuffer] = {}
        self.uncommitted_writes: dict[str, _UncommittedWrite] = {}
        self.read_defaults: dict[str, Any] = {}
        self.refresh_counts: dict[str, int] = {}
        self.last_writers: dict[str, WriteLog | None] = {}
        self.lock = RLock()
        self.is_closed = self.is_fully_read = False

    def observe_value(self, key: str, default: Any) -> _Observation:
        """Record a read of the shared `key`, whose reader uses `default` if the key is not set."""
        with self.lock:
            value = self.get(key)
            self.read_defaults.setdefault(key, ABSENT)
            if value is ABSENT and default is not None:
                with suppress(TypeError):  # A default need not be JSON.
                    self.read_defaults[key] = freeze(default)
            return _Observation(StateBase(value, self.read_defaults[key]), self.refresh_counts.get(key, 0))

    def refresh_value(self, key: str, value: Any) -> None:
        """Replace the value of `key` with one that no context wrote. The caller must hold `lock`."""
        self.put(key, value)
        self.refresh_counts[key] = self.refresh_counts.get(key, 0) + 1

    def replace_values(self, values: Mapping[str, Any]) -> None:
        """Replace all values with `values`, except those with an uncommitted write. The caller must hold `lock`."""
        read_values = {key: self.get(key) for key in self.read_defaults}
        self._snapshot, self.pending = values, {key: self.get(key) for key in self.uncommitted_writes}
        for key, previous in read_values.items():
            if self.get(key) != previous:
                self.refresh_value(key, self.get(key))

    def take_snapshot(self) -> Mapping[str, Any]:
        """Return an immutable snapshot, which is the same object until the next write."""
        if not self.pending:
            return self._snapshot
        with self.lock:
            return LayeredState.take_snapshot(self)


class WorkingState:
    """The state of one invocation or parallel branch. `State` is its public interface.

    Attributes:
        uncommitted_keys: The persistent keys written since the last event.
        written_keys: In a tool call, the persistent keys that the call has written.
    """

    __slots__ = ("_is_in_tool_call", "_merge_cache", "_persistent", "_temp", "uncommitted_keys", "written_keys")

    def __init__(
        self,
        persistent: StateLayer,
        temp: StateLayer,
        uncommitted_keys: dict[str, _UncommittedWrite],
        written_keys: set[str] | None = None,
    ) -> None:
        self._persistent = persistent
        self._temp = temp
        self.uncommitted_keys = uncommitted_keys
        self.written_keys = set() if written_keys is None else written_keys
        self._is_in_tool_call = written_keys is not None
        self._merge_cache: tuple[Mapping[str, Any], ...] = (EMPTY, EMPTY, EMPTY)

    @classmethod
    def from_values(cls, stored: Mapping[str, Any], updates: Mapping[str, Any] | None = None) -> WorkingState:
        """Create the initial state of an invocation. `updates` must be frozen, and is not attributed to a step."""
        state = cls(StateLayer(stored), StateLayer(EMPTY), {})
        if updates:
            for key, value in updates.items():
                state._put_value(state.get_layer(key), key, value)
        return state

    def create_branch(self) -> WorkingState:
        """Return a view of the same values for a parallel branch, which commits its own writes."""
        # An agent tool stores no events, so its caller commits the writes of its branches.
        return self if self._is_in_tool_call else WorkingState(self._persistent, self._temp, {})

    def create_tool_view(self) -> WorkingState:
        """Return a view that records the `written_keys` of one tool call, including those of nested calls."""
        if self._is_in_tool_call:
            return self
        view = WorkingState(self._persistent, self._temp, self.uncommitted_keys, set())
        view._merge_cache = self._merge_cache
        return view

    def create_nested(self) -> WorkingState:
        """Return a view for a nested invocation, which reads the caller's `temp:` keys but writes to a copy."""
        temp = StateLayer(self._temp.take_snapshot())
        return WorkingState(self._persistent, temp, self.uncommitted_keys, self.written_keys)

    def close(self) -> None:
        """Reject further writes, including those through branches and nested views."""
        self._persistent.is_closed = True

    def get_layer(self, key: str) -> StateLayer:
        """Return the layer that stores `key`."""
        if not isinstance(key, str):
            raise TypeError(f"A state key must be a str, got {type(key).__name__}: {key!r}.")
        return self._temp if key.startswith(TEMP_PREFIX) else self._persistent

    def get_snapshot(self) -> Mapping[str, Any]:
        """Return a snapshot of all keys, which is the same object until the next write."""
        persistent, temp, cache = self._persistent.take_snapshot(), self._temp.take_snapshot(), self._merge_cache
        if temp is EMPTY:
            return persistent
        if cache[0] is not persistent or cache[1] is not temp:
            cache = self._merge_cache = persistent, temp, merge_states(persistent, temp)
        return cache[2]

    def write_value(self, key: str, value: Any, log: WriteLog | None = None) -> None:
        """Set `key` to the frozen `value`, or delete it if `value` is ABSENT, and record that on the current step."""
        layer = self.get_layer(key)
        if self._persistent.is_closed:
            raise RuntimeError(f'state["{key}"] was written after its turn ended. Use ctx.spawn_task for later work.')
        with layer.lock:
            if log is not None:
                if key in log.ignored_keys:
                    return
                log.record_write(key, layer)
            layer.last_writers[key] = log
            step = current_step.get()
            if step is not None:
                step.record_state_change(_create_change(key, layer.get(key), value))
            self._put_value(layer, key, value)

    def undo_writes(self, log: WriteLog) -> list[str]:
        """Undo the writes in `log`. Return the keys that remain, because another step's write builds on them."""
        layer, retained_keys = self._persistent, []
        with layer.lock:
            for key, original in log.original_values.items():
                write = layer.uncommitted_writes.get(key)
                if key.startswith(TEMP_PREFIX):
                    continue
                if write is None or key in log.interleaved_keys or layer.last_writers[key] is not log:
                    retained_keys.append(key)
                    continue
                layer.put(key, original)
                self.written_keys.discard(key)
                if write.base.value is original:
                    del layer.uncommitted_writes[key]
                    self.uncommitted_keys.pop(key, None)
        return retained_keys

    def replay_write(self, key: str, value: Any) -> None:
        """Repeat a recorded write. If it was never committed, its commit merges it with later changes."""
        layer = self.get_layer(key)
        with layer.lock:
            if key.startswith(SHARED_PREFIXES):
                layer.observe_value(key, None)
            self._put_value(layer, key, value)

    def replay_commit(self, event: Event) -> None:
        """Replace the uncommitted writes with the changes that the stored `event` committed."""
        layer = self._persistent
        with layer.lock:
            self.take_changes()
            for key in (*(event.state_delta or ()), *event.state_removed):
                if (value := get_written_value(event, key)) != layer.get(key):
                    layer.refresh_value(key, value)

    def rebase_values(self, values: Mapping[str, Any], committed_keys: Collection[str] | None) -> None:
        """Load the stored `values`, and drop the uncommitted writes of `committed_keys`, or all if it is None."""
        layer = self._persistent
        with layer.lock:
            for key in list(layer.uncommitted_writes) if committed_keys is None else committed_keys:
                layer.uncommitted_writes.pop(key, None)
                self.uncommitted_keys.pop(key, None)
            layer.replace_values(values)

    def has_conditional_writes(self) -> bool:
        """Return whether the commit of a key in `written_keys` can raise StateConflictError."""
        if not self.written_keys:
            return False
        with self._persistent.lock:
            return any(write.is_conditional for key, write in self.uncommitted_keys.items() if key in self.written_keys)

    def has_shared_changes(self) -> bool:
        """Return whether a `user:` or `app:` key is uncommitted."""
        with self._persistent.lock:
            return any(key.startswith(SHARED_PREFIXES) for key in self.uncommitted_keys)

    def take_changes(self, select_discarded_keys: DiscardedKeySelector | None = None) -> StateCommit:
        """Return the changes since the last call, for the next event to commit.

        Raises:
            StateConflictError: A conflict in another branch discarded a key that this branch also wrote.
        """
        layer, commit, conflicts = self._persistent, StateCommit({}, {}, {}), {}
        with layer.lock:
            for key, write in self.uncommitted_keys.items():
                if write.is_discarded:
                    conflicts[key] = layer.get(key)
                # After a discarded write, the key may have a newer one.
                if latest := layer.uncommitted_writes.pop(key, None):
                    commit.values[key], commit.writes[key] = layer.get(key), latest
                    if latest.is_conditional:
                        commit.bases[key] = latest.base
                elif not key.startswith(SHARED_PREFIXES):  # A shared key that another branch committed is complete.
                    commit.values[key] = layer.get(key)
            self.uncommitted_keys.clear()
            if conflicts:
                error = StateConflictError(conflicts)
                self.roll_back_commit(commit, error, select_discarded_keys)
                raise error
        return commit

    def apply_merged_values(self, commit: StateCommit, stored_event: Event) -> None:
        """Make the merged values in `stored_event` visible, except for keys that were written again after `commit`."""
        layer = self._persistent
        with layer.lock:
            for key in commit.bases:
                merged = get_written_value(stored_event, key)
                if merged is not commit.values[key] and key not in layer.uncommitted_writes:
                    layer.refresh_value(key, merged)

    def roll_back_commit(
        self, commit: StateCommit, error: StateConflictError, select_discarded_keys: DiscardedKeySelector | None
    ) -> None:
        """Discard the selected writes of `commit`, by default all, and load the stored values of `error`."""
        layer = self._persistent
        with layer.lock:
            discarded_keys = commit.writes if select_discarded_keys is None else select_discarded_keys(error)
            for key, write in commit.writes.items():
                # A write made during the commit was computed from this one, and has the same outcome.
                latest = layer.uncommitted_writes.pop(key, write)
                if key in discarded_keys:
                    write.is_discarded = latest.is_discarded = True
                    layer.refresh_value(key, error.stored_values.get(key, write.base.value))
                else:
                    latest.base, latest.is_conditional = write.base, write.is_conditional
                    layer.uncommitted_writes[key] = self.uncommitted_keys[key] = latest

    def _put_value(self, layer: StateLayer, key: str, value: Any) -> None:
        if layer is self._persistent:
            write = layer.uncommitted_writes.get(key)
            if write is None:
                is_read = key in layer.read_defaults or (layer.is_fully_read and key.startswith(SHARED_PREFIXES))
                base = StateBase(layer.get(key), layer.read_defaults.get(key, ABSENT))
                write = layer.uncommitted_writes[key] = _UncommittedWrite(base, is_read)
            # A discarded write stays until `take_changes` reports it.
            if not self.uncommitted_keys.get(key, write).is_discarded:
                self.uncommitted_keys[key] = write
            self.written_keys.add(key)
        layer.put(key, value)


def _create_change(key: str, before: Any, after: Any) -> StateChange:
    added, removed = before is ABSENT, after is ABSENT
    return StateChange(key, None if added else before, None if removed else after, added, removed)


class State(MutableMapping[str, Any]):
    """The session's state as a mutable mapping, available as `ctx.state`.

    It includes the shared `app:` and `user:` keys and the invocation's `temp:` keys. Keys are strings and values are
    JSON. A value is copied and frozen on write; use `edit` to modify a list or dict in place.

    If another session changes a shared key between this turn's read and its write, the changes are merged where they
    commute. Otherwise the write fails with StateConflictError.
    """

    __slots__ = ("_log", "_observations", "_state")

    def __init__(self, state: WorkingState, log: WriteLog | None = None) -> None:
        self._log = log
        self._state = state
        self._observations: dict[str, _Observation] = {}

    def __getitem__(self, key: str) -> Any:
        value = self._read_value(key)
        if value is ABSENT:
            raise KeyError(key)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        """Read a value.

        Args:
            key: The state key.
            default: The result if `key` is not set.

        Returns:
            The frozen value, or `default`.

        Raises:
            TypeError: `key` is not a str.
        """
        value = self._read_value(key, default)
        return default if value is ABSENT else value

    def set(self, key: str, value: Any) -> None:
        """Write a value. Equivalent to `state[key] = value`.

        Args:
            key: The state key.
            value: A JSON value. A frozen copy is stored.

        Raises:
            TypeError: `key` is not a str, or `value` is not JSON.
            RuntimeError: The turn has ended.
        """
        self._write_value(key, freeze(value, key))

    __setitem__ = set

    def setdefault(self, key: str, default: Any = None) -> Any:
        """Write `default` unless `key` is set.

        Args:
            key: The state key.
            default: The JSON value to write.

        Returns:
            The stored, frozen value. Returning `default` itself would silently discard mutations of it.

        Raises:
            TypeError: `key` is not a str, or `default` is not JSON.
            RuntimeError: `key` is not set and the turn has ended.
        """
        with self._state.get_layer(key).lock:
            if self._read_value(key, default) is ABSENT:
                self[key] = default
            return self[key]

    def __delitem__(self, key: str) -> None:
        if self._state.get_layer(key).get(key) is ABSENT:
            raise KeyError(key)
        self._write_value(key, ABSENT)

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.get_snapshot())

    def __len__(self) -> int:
        return len(self._state.get_snapshot())

    def __repr__(self) -> str:
        return f"State({dict(self._state.get_snapshot())!r})"

    @contextmanager
    def edit(self, key: str, default: Any = ABSENT) -> Iterator[Any]:
        """Modify a list or dict in a `with` block. The value is written if the block exits without an exception.

        Concurrent blocks for one key share one copy, so concurrent tool calls keep each other's changes.

        Args:
            key: The state key.
            default: The initial value if `key` is not set.

        Yields:
            A mutable copy of the value.

        Raises:
            KeyError: `key` is not set and there is no `default`.
            TypeError: The value is not a list or dict, or is not JSON at the end of the block.
            RuntimeError: The turn has ended.
        """
        layer = self._state.get_layer(key)
        with layer.lock:
            edit_buffer = layer.edit_buffers.get(key) or _EditBuffer(
                self._copy_container(key, default), self._observations.get(key)
            )
            layer.edit_buffers[key] = edit_buffer
            edit_buffer.editor_count += 1
        try:
            yield edit_buffer.value
            with layer.lock:
                if edit_buffer.observation is not None:
                    self._observations[key] = edit_buffer.observation
                self[key] = edit_buffer.value
        finally:
            with layer.lock:
                edit_buffer.editor_count -= 1
                if not edit_buffer.editor_count:
                    del layer.edit_buffers[key]

    def to_dict(self) -> dict[str, Any]:
        """Copy the state.

        Returns:
            A deep, mutable copy of all keys and values.
        """
        layer = self._state.get_layer("")
        with layer.lock:
            layer.is_fully_read = True
            snapshot = materialize_state(self._state.get_snapshot())
            for key in snapshot:
                self._read_value(key)
        values: dict[str, Any] = thaw(snapshot)
        return values

    def _read_value(self, key: str, default: Any = None) -> Any:
        """Return the value of `key` or ABSENT, and record the read if the key is shared."""
        layer = self._state.get_layer(key)
        if not key.startswith(SHARED_PREFIXES):
            return layer.get(key)
        observation = self._observations[key] = layer.observe_value(key, default)
        return observation.base.value

    def _write_value(self, key: str, value: Any) -> None:
        """Write the frozen `value`. If the key was refreshed after this context read it, merge the two changes."""
        layer = self._state.get_layer(key)
        observation = self._observations.get(key)
        if observation is None:
            self._state.write_value(key, value, self._log)
            return
        with layer.lock:
            is_stale = observation.refresh_count != layer.refresh_counts.get(key, 0)
            merged = merge_write(key, observation.base, value, layer.get(key)) if is_stale else value
            self._state.write_value(key, merged, self._log)
            observation.base = StateBase(value)

    def _copy_container(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is ABSENT:
            raise KeyError(f'state["{key}"] is not set. Pass an initial value: state.edit("{key}", default=[])')
        if not isinstance(value, dict | list):
            raise TypeError(
                f'state.edit requires a list or dict, got {type(value).__name__}. Assign instead: state["{key}"] = ...'
            )
        return thaw(value)
