"""Makes the concurrent steps of a replay proceed in their recorded order."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import monotonic

from adktrace.runtime.turn import current_turn

STALL_TIMEOUT_SECONDS = 5.0
"""How long steps wait without progress, before the code is assumed to have diverged and the order is abandoned."""
LONG_TIMEOUT_SECONDS = 60.0
"""The same limit while a live call runs, or while a step waits for the agent's own timeout."""


def has_concurrent_tasks() -> bool:
    """Return whether the current turn has another task than the current one."""
    turn, tasks = current_turn.get(), asyncio.all_tasks() - {asyncio.current_task()}
    return any(task.get_context().get(current_turn) is turn for task in tasks)


class StepOrder:
    """The `steps` of one part that the replay has not completed, each a journal entry's kind and key."""

    def __init__(self, steps: Iterable[tuple[str, str]]) -> None:
        self._positions = defaultdict[tuple[str, str], deque[int]](deque)
        self._children = defaultdict[str, list[int]](list)
        self._is_pending: list[bool] = []
        for position, (kind, key) in enumerate(steps):
            self._is_pending.append(True)
            self._positions[kind, key].append(position)
            while key:
                self._children[key].append(position)
                key = key.rpartition("/")[0]
        self._first_pending = self._live_call_count = 0
        self._progress = asyncio.Event()
        self._progressed_at = monotonic()

    def observe_entry(self, kind: str, key: str) -> None:
        """Complete the step of a new journal entry, and the steps that cannot follow it."""
        if positions := self._positions.get((kind, key)):
            self._complete_steps([positions.popleft()])
        if kind == "agent":
            self._complete_steps(self._children.get(key, ()))
        elif kind in ("tool", "event"):
            self._complete_steps(self._positions.pop(("output" if kind == "tool" else "callbacks", key), ()))

    def skip_children(self, key: str) -> None:
        """Complete the steps inside the tool call `key`, which does not run."""
        own_positions = {*self._positions["output", key], *self._positions["tool", key]}
        self._complete_steps([position for position in self._children.get(key, ()) if position not in own_positions])

    def abandon_order(self) -> None:
        """Let every step proceed."""
        self._complete_steps(range(self._first_pending, len(self._is_pending)))

    @contextmanager
    def track_live_call(self) -> Iterator[None]:
        """Extend the timeout of the waiting steps during the block."""
        self._live_call_count += 1
        try:
            yield
        finally:
            self._live_call_count -= 1
            self._progressed_at = monotonic()

    async def wait_for_step(self, kind: str, key: str) -> None:
        """Wait until the steps before a recorded step are complete."""
        if positions := self._positions.get((kind, key)):
            await self._wait_for_position(positions[0])

    async def wait_for_end(self) -> None:
        """Wait until all steps are complete."""
        await self._wait_for_position(len(self._is_pending))

    async def _wait_for_position(self, position: int) -> None:
        if self._first_pending < position and not has_concurrent_tasks():
            self._complete_steps(range(self._first_pending, position))
        while self._first_pending < position:
            try:
                await asyncio.wait_for(self._progress.wait(), STALL_TIMEOUT_SECONDS)
            except TimeoutError:
                if self._is_stalled():
                    self.abandon_order()

    def is_stalled_at_end(self) -> bool:
        """Return whether all steps have been complete for longer than the timeout."""
        return self._first_pending == len(self._is_pending) and self._is_stalled()

    def _is_stalled(self) -> bool:
        limit = LONG_TIMEOUT_SECONDS if self._live_call_count else STALL_TIMEOUT_SECONDS
        return monotonic() - self._progressed_at >= limit

    def _complete_steps(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._is_pending[position] = False
        previous = self._first_pending
        while self._first_pending < len(self._is_pending) and not self._is_pending[self._first_pending]:
            self._first_pending += 1
        if self._first_pending > previous:
            self._progress.set()
            self._progress, self._progressed_at = asyncio.Event(), monotonic()
