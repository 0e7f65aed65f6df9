"""Runs concurrent branches so that one that suspends lets the others complete, and a replay knows their number."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from adktrace.runtime.concurrency import gather_fail_fast
from adktrace.runtime.journal import Journal
from adktrace.runtime.suspension import Suspension, find_suspension, merge_suspensions


async def gather_branches[Item, T](
    journal: Journal, function: Callable[[Item], Coroutine[Any, Any, T]], items: Sequence[Item]
) -> list[T]:
    """Call `gather_fail_fast`, but if a branch suspends, let the others complete or suspend before raising that."""
    running_count, journal.is_concurrent = len(items), True

    async def run_branch(item: Item) -> T | Suspension:
        nonlocal running_count
        try:
            return await function(item)
        except BaseException as error:
            if suspension := find_suspension(error):
                return suspension
            raise
        finally:
            running_count -= 1
            if journal.playback is not None and running_count:  # The caller continues the last branch.
                journal.playback.adjust_branch_count(-1)

    if journal.playback is not None and items:
        journal.playback.adjust_branch_count(len(items) - 1)
    results = await gather_fail_fast(run_branch, items)
    if suspension := merge_suspensions([item for item in results if isinstance(item, Suspension)]):
        raise suspension
    return [item for item in results if not isinstance(item, Suspension)]


class ConcurrentChildren:
    """The agents that one agent is running. A custom agent may run several at once, as with `asyncio.gather`."""

    __slots__ = ("_idle", "_journal", "_running_count", "_suspensions")

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._running_count = 0
        self._suspensions: list[Suspension] = []
        self._idle: asyncio.Event | None = None

    async def run_child[T](self, child: Awaitable[T]) -> T:
        """Await `child`. If it suspends, wait for the other children, and raise the suspensions of all of them."""
        playback = self._journal.playback
        if playback is not None and self._running_count:
            playback.adjust_branch_count(1)
        self._running_count += 1
        self._journal.is_concurrent |= self._running_count > 1
        try:
            return await child
        except BaseException as error:
            if (suspension := find_suspension(error)) is None:
                raise
            self._suspensions.append(suspension)
        finally:
            self._running_count -= 1
            if playback is not None and self._running_count:
                playback.adjust_branch_count(-1)
            if self._idle is not None and not self._running_count:
                self._idle.set()
                self._idle = None
        await asyncio.sleep(0)  # The tasks of the other children may not have started.
        while self._running_count:
            self._idle = self._idle or asyncio.Event()
            await self._idle.wait()
        raise Suspension(request for item in self._suspensions for request in item.requests)
