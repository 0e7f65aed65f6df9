"""Keyed locks and notifications that, unlike asyncio's primitives, work across event loops and threads."""

import asyncio
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from threading import RLock


def _resolve_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _wake_waiter(waiter: asyncio.Future[None]) -> bool:
    """Resolve `waiter` on its event loop. Return False if that loop is closed."""
    try:
        waiter.get_loop().call_soon_threadsafe(_resolve_waiter, waiter)
    except RuntimeError:
        return False
    return True


class KeyedLocks[Key: Hashable]:
    """One FIFO lock per key. An unlocked key uses no memory."""

    def __init__(self) -> None:
        # Reentrant, because the garbage collector may close an abandoned coroutine at any point.
        self._lock = RLock()
        self._queues: dict[Key, deque[asyncio.Future[None]] | None] = {}

    async def acquire(self, key: Key) -> None:
        """Wait until the lock on `key` is free, and acquire it."""
        with self._lock:
            if key not in self._queues:
                self._queues[key] = None
                return
            queue = self._queues[key] = self._queues[key] or deque()
            waiter = asyncio.get_running_loop().create_future()
            queue.append(waiter)
        try:
            await waiter
        except BaseException:
            with self._lock:
                if waiter in queue:
                    queue.remove(waiter)
                elif waiter.done() or not waiter.get_loop().is_closed():
                    self.release(key)  # Ownership had already passed to this waiter.
            raise

    def release(self, key: Key) -> None:
        """Pass the lock on `key` to the next waiter, or free it."""
        with self._lock:
            queue = self._queues[key]
            while queue:
                if _wake_waiter(queue.popleft()):
                    return
            del self._queues[key]


class KeyedNotifier[Key: Hashable]:
    """Notifies the subscribers of a key."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._subscribers: dict[Key, set[asyncio.Future[None]]] = {}

    @contextmanager
    def subscribe_to_key(self, key: Key) -> Iterator[asyncio.Future[None]]:
        """Yield a future that the next notification of `key` resolves.

        Check the condition inside the block and then await the future, so that no notification is missed.
        """
        notification = asyncio.get_running_loop().create_future()
        with self._lock:
            self._subscribers.setdefault(key, set()).add(notification)
        try:
            yield notification
        finally:
            with self._lock:
                self._subscribers[key].remove(notification)
                if not self._subscribers[key]:
                    del self._subscribers[key]

    def list_subscribed_keys(self) -> list[Key]:
        """Return the keys that have at least one subscriber."""
        with self._lock:
            return list(self._subscribers)

    def notify_subscribers(self, key: Key) -> None:
        """Resolve the future of every subscriber of `key`."""
        with self._lock:
            for notification in tuple(self._subscribers.get(key, ())):
                _wake_waiter(notification)
