"""Runs coroutines concurrently, and distinguishes failures from cancellations and signals."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterable, Sequence
from traceback import walk_tb
from typing import Any

CANCEL_TIMEOUT_SECONDS = 5


async def gather_fail_fast[Item, T](
    function: Callable[[Item], Coroutine[Any, Any, T]], items: Sequence[Item]
) -> list[T]:
    """Await `function(item)` concurrently for all `items`, and return the results in order.

    The first exception cancels the other calls. It is raised without an ExceptionGroup once they have ended.
    """
    if len(items) == 1:
        return [await function(items[0])]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(function(item)) for item in items]
    except BaseExceptionGroup as errors:
        first_error = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first_error


def is_interruption(error: BaseException) -> bool:
    """Return whether `error` is a KeyboardInterrupt or was raised by a signal handler.

    Such an exception must reach the application, whichever code it interrupted. The check assumes CPython, which
    runs a handler on the interrupted stack, so that the handler's frame appears in the traceback.
    """
    handler_codes = {getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals}
    frames = walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or any(frame.f_code in handler_codes for frame, _ in frames)


def count_cancel_requests() -> int:
    """Return the number of pending cancellation requests of the current task."""
    task = asyncio.current_task()
    return 0 if task is None else task.cancelling()


def reraise_cancellation(error: BaseException, initial_cancel_count: int) -> None:
    """Raise if `error` results from a cancellation of the current task or from a signal.

    Args:
        error: The caught exception. Failing cleanup code may have raised it in place of a CancelledError.
        initial_cancel_count: The value of `count_cancel_requests` before the failed operation.
    """
    if isinstance(error, asyncio.CancelledError) and count_cancel_requests():
        raise error
    if isinstance(error, SystemExit) and is_interruption(error):
        raise error
    if count_cancel_requests() > initial_cancel_count:
        raise asyncio.CancelledError from error


async def drain_asyncio_tasks(tasks: Iterable[asyncio.Task[Any]], timeout: float | None) -> None:
    """Wait up to `timeout` seconds for `tasks`, except the current one, and then cancel those that remain."""
    other_tasks = {task for task in tasks if task is not asyncio.current_task()}
    if not other_tasks:
        return
    try:
        await asyncio.wait(other_tasks, timeout=timeout)
    finally:
        for task in other_tasks:
            task.cancel()
        await asyncio.wait(other_tasks, timeout=CANCEL_TIMEOUT_SECONDS)
