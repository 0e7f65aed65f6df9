"""Streams a turn's events through a bounded queue from the turn's task to the consumer."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Self

from adktrace.core.events import Event
from adktrace.runtime.errors import StreamTimeoutError
from adktrace.runtime.turn import EventSink, Turn, TurnResult

MAX_UNREAD_EVENTS = 256


class EventStream:
    """An async context manager and iterator over the events of one turn, returned by `Runner.stream`.

    Entering the block starts the turn. Exiting the block before the last event cancels it.

    Args:
        run_turn: Runs the turn and passes each event to its argument.
        turn: The turn, whose `config.stream_timeout` applies.
    """

    def __init__(self, run_turn: Callable[[EventSink], Coroutine[Any, Any, TurnResult]], turn: Turn) -> None:
        self._run_turn = run_turn
        self._turn_task: asyncio.Task[TurnResult] | None = None
        self._queue: asyncio.Queue[Event] = asyncio.Queue(MAX_UNREAD_EVENTS)
        self._turn = turn
        self._timer: asyncio.TimerHandle | None = None
        self._timeout_error: StreamTimeoutError | None = None
        self._blocked_put_count = 0
        self._has_exited = False
        self._is_outcome_delivered = False

    @property
    def result(self) -> TurnResult:
        """The turn's result. Raises RuntimeError until the turn has completed or is suspended."""
        task = self._turn_task
        if task is None or not task.done() or task.cancelled():
            raise RuntimeError("The turn has no result. Iterate over all of its events first.")
        return task.result()

    async def __aenter__(self) -> Self:
        if self._turn_task is not None:
            raise RuntimeError("A stream cannot be entered twice. Call runner.stream(...) for each turn.")
        self._turn_task = asyncio.create_task(self._run_turn(self._put_event), name="adktrace-turn")
        self._turn_task.add_done_callback(lambda _: self._queue.shutdown())
        return self

    async def __aexit__(self, exc_type: object, exc_value: BaseException | None, traceback: object) -> None:
        task, self._has_exited = self._turn_task, True
        assert task is not None
        self._queue.shutdown()
        if task.cancel():
            await asyncio.wait([task])
        turn_error = self._timeout_error if task.cancelled() else task.exception()
        if turn_error is not None and exc_value is None and not self._is_outcome_delivered:
            raise turn_error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._turn_task is None:
            raise RuntimeError("Enter the stream before iterating: async with runner.stream(...) as events: ...")
        with suppress(asyncio.QueueShutDown):
            event = await self._queue.get()
            if self._timer is not None:
                self._restart_timer()
            return event
        if not (self._is_outcome_delivered or self._has_exited):
            self._is_outcome_delivered = True
            if self._timeout_error is not None and self._turn_task.cancelled():
                raise self._timeout_error
            self._turn_task.result()
        raise StopAsyncIteration

    async def _put_event(self, event: Event) -> None:
        try:
            await (self._put_when_read(event) if self._queue.full() else self._queue.put(event))
        except asyncio.QueueShutDown:
            # A tool suppressed the cancellation. The turn must not continue without a consumer.
            raise asyncio.CancelledError from None
        # Yield to the consumer, so that it can display the event or exit before the turn acts on it.
        await asyncio.sleep(0)

    async def _put_when_read(self, event: Event) -> None:
        self._blocked_put_count += 1
        if self._timer is None:
            self._restart_timer()
        try:
            await self._queue.put(event)
        finally:
            self._blocked_put_count -= 1
            if not self._blocked_put_count:
                self._restart_timer()

    def _restart_timer(self) -> None:
        """Cancel the timer, and start another if the turn is blocked on the queue."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        timeout = self._turn.config.stream_timeout
        if self._blocked_put_count and timeout is not None:
            self._timer = asyncio.get_running_loop().call_later(timeout, self._cancel_blocked_turn)

    def _cancel_blocked_turn(self) -> None:
        # An exception from `_put_event` would pass through the model's client, and be retried as a model failure.
        assert self._turn_task is not None
        self._timeout_error = StreamTimeoutError(
            f"The turn was cancelled because its stream had {MAX_UNREAD_EVENTS} unread events and was not read for "
            f"{self._turn.config.stream_timeout:g} s. To wait longer, increase RunConfig(stream_timeout=...)."
        )
        self._turn.tag_error(self._timeout_error)
        self._turn_task.cancel()
