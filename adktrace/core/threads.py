"""Runs blocking functions in reusable daemon threads, and records each task's thread for live reports.

A thread cannot be interrupted, so a function may hang for ever. ThreadPoolExecutor is unsuitable for that: it joins its
threads at exit, and hung calls use up its size limit. Here a call that finds no idle thread starts one.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

IDLE_TIMEOUT_SECONDS = 30.0

thread_ids_by_task: dict[asyncio.Task[Any] | None, int | None] = {}
"""For each asyncio task that waits on a blocking function, the id of the thread that runs it."""

_idle_workers: dict[_Worker, None] = {}
"""An ordered set. Removal is atomic, so either a caller claims a worker or the worker exits, never both."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)


class _Worker:
    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self.thread = threading.Thread(target=self._run_loop, name="adktrace-tool", daemon=True, context=Context())
        self.thread.start()

    def _run_loop(self) -> None:
        while True:
            try:
                self._execute_call(*self.calls.get(timeout=IDLE_TIMEOUT_SECONDS))
            except Empty:
                if _idle_workers.pop(self, False) is None:
                    return

    def _execute_call(self, function: Callable[[], Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            _idle_workers[self] = None
            return
        try:
            complete_future = partial(future.set_result, function())
        except BaseException as error:  # noqa: BLE001 - The awaiting task raises it.
            complete_future = partial(future.set_exception, error)
        # The worker becomes idle first, so that the caller's next call reuses it.
        _idle_workers[self] = None
        complete_future()


def _call_function[T](function: Callable[[], T]) -> T:
    try:
        return function()
    except StopIteration as error:
        # A future cannot carry StopIteration, and would never complete.
        raise RuntimeError("The function raised StopIteration.") from error


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Call `function` in a daemon thread with a copy of the current context, and return its result."""
    try:
        worker, _ = _idle_workers.popitem()
    except KeyError:
        worker = _Worker()
    task, future = asyncio.current_task(), Future[T]()
    worker.calls.put((partial(copy_context().run, _call_function, function), future))
    thread_ids_by_task[task] = worker.thread.ident
    try:
        return await asyncio.wrap_future(future)
    finally:
        thread_ids_by_task.pop(task, None)
