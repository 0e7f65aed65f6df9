"""A zero-copy snapshot of an event log."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import overload

from adktrace.core.events import Event


class EventLogView(Sequence[Event]):
    """The items that the append-only sequence `events` has at construction."""

    __slots__ = ("_events", "_length")

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._length = len(events)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Event]:
        return islice(self._events, self._length)

    def __reversed__(self) -> Iterator[Event]:
        return map(self._events.__getitem__, reversed(range(self._length)))

    @overload
    def __getitem__(self, index: int) -> Event: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Event]: ...

    def __getitem__(self, index: int | slice) -> Event | Sequence[Event]:
        if isinstance(index, slice):
            return list(map(self._events.__getitem__, range(self._length)[index]))
        return self._events[range(self._length)[index]]
