"""A store writer's input queue, bounded in bytes."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from adktrace.otlp.errors import UnavailableError

MAX_QUEUED_BYTES = 32 << 20
MAX_GROUP_BYTES = 4 << 20

_OVERHEAD_BYTES = 4096


@dataclass(slots=True, eq=False)
class WriteRequest:
    """One queued write, and the future for its result."""

    payload: bytes | Callable[[Any], Any]
    """A serialized OTLP request, or a function that the writer calls."""
    future: Future[Any] = field(default_factory=Future)

    @property
    def size_bytes(self) -> int:
        """The size that counts towards the queue and group limits."""
        return _OVERHEAD_BYTES + (len(self.payload) if isinstance(self.payload, bytes) else 0)


class WriteQueue:
    """A thread-safe FIFO queue that yields groups of writes for one commit each."""

    def __init__(self) -> None:
        self._writes: deque[WriteRequest] = deque()
        self._tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._condition = threading.Condition()
        self._bytes_in_use = 0
        self.is_closed = False

    def submit_write(self, payload: bytes | Callable[[Any], Any]) -> Future[Any]:
        """Queue `payload`. Raise UnavailableError if the queue is closed, or is full and `payload` is a request."""
        write = WriteRequest(payload)
        with self._condition:
            self._require_open()
            # One request may exceed the limit, so that small requests cannot starve a large one.
            if isinstance(payload, bytes) and self._bytes_in_use >= MAX_QUEUED_BYTES:
                raise UnavailableError("The sidecar is busy. Try again shortly.")
            self._writes.append(write)
            self._bytes_in_use += write.size_bytes
            self._condition.notify()
        return write.future

    def submit_task[T](self, task: Callable[[], T]) -> Future[T]:
        """Queue the short `task`, which the writer runs between transactions. Raise UnavailableError if closed."""
        future: Future[T] = Future()
        with self._condition:
            self._require_open()
            self._tasks.append((task, future))
            self._condition.notify()
        return future

    def run_tasks(self) -> None:
        """Run the tasks that are queued now, and complete their futures."""
        for _ in range(len(self._tasks)):
            task, future = self._tasks.popleft()
            try:
                future.set_result(task())
            except Exception as error:  # noqa: BLE001 - Every error is passed to the future.
                future.set_exception(error)

    def take_group(self, timeout_seconds: float) -> list[WriteRequest]:
        """Remove and return the next group, waiting up to `timeout_seconds`. Pass it to `release_group` afterwards."""
        with self._condition:
            self._condition.wait_for(lambda: self._writes or self._tasks or self.is_closed, timeout_seconds)
            return [self._writes.popleft() for _ in range(len(self.peek_group()) or 1)] if self._writes else []

    def peek_group(self) -> list[WriteRequest]:
        """Return the next group so far. It is empty if the next write exceeds MAX_GROUP_BYTES and commits alone."""
        group: list[WriteRequest] = []
        size_bytes = 0
        with self._condition:
            for write in self._writes:
                if (size_bytes := size_bytes + write.size_bytes) > MAX_GROUP_BYTES:
                    break
                group.append(write)
        return group

    def release_group(self, group: list[WriteRequest]) -> None:
        """Stop counting the finished `group` towards MAX_QUEUED_BYTES."""
        with self._condition:
            self._bytes_in_use -= sum(write.size_bytes for write in group)

    def close(self) -> None:
        """Reject further writes. Queued writes can still be taken."""
        with self._condition:
            self.is_closed = True
            self._condition.notify()

    def _require_open(self) -> None:
        if self.is_closed:
            raise UnavailableError("The sidecar is stopping.")
