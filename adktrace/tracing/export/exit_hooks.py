"""Every hook that flushes the export workers before the process ends. Each has a time limit."""

import asyncio
import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import cache, partial
from time import monotonic
from typing import NoReturn
from weakref import WeakKeyDictionary

from adktrace.tracing.config import get_variable
from adktrace.tracing.export.worker import POLL_INTERVAL_SECONDS, list_workers, stop_workers

EXIT_IDLE_TIMEOUT_SECONDS = 1.5
"""How long exit waits for a receiver that accepts nothing."""
EXIT_TIMEOUT_SECONDS = 10.0
"""How long exit waits for a receiver that continues to accept spans."""
_UNAVAILABLE_IDLE_TIMEOUT_SECONDS = 0.05
_STOP_TIMEOUT_SECONDS = 0.4

_loop_shutdown_hooks: WeakKeyDictionary[asyncio.AbstractEventLoop, AsyncGenerator[None]] = WeakKeyDictionary()
_is_receiver_unavailable = False


def shut_down_export(idle_timeout_seconds: float = EXIT_IDLE_TIMEOUT_SECONDS) -> None:
    """Send the pending items until none is accepted for `idle_timeout_seconds`, then stop every worker."""
    if any(worker.is_started for worker in list_workers()):
        _call_with_timeout(partial(_drain_workers, idle_timeout_seconds), EXIT_TIMEOUT_SECONDS)
        _call_with_timeout(stop_workers, _STOP_TIMEOUT_SECONDS)
    else:
        stop_workers()


def _call_with_timeout(function: Callable[[], object], timeout_seconds: float) -> None:
    # The caller may be a watchdog or a signal handler, while a logging handler or another lock is held indefinitely.
    thread = threading.Thread(target=function, name="adktrace-exit", daemon=True)
    with suppress(RuntimeError):  # The process cannot start another thread.
        thread.start()
        thread.join(timeout_seconds)


def _are_hooks_enabled() -> bool:
    return get_variable("ADKTRACE_EXIT_HOOKS").lower() not in ("false", "0", "no", "off")


# Registered at import, so that it runs after the exit handlers that the application registers later.
atexit.register(shut_down_export)


@cache
def install_exit_hooks() -> None:
    """Wrap the two functions that end a process without `atexit` handlers, unless ADKTRACE_EXIT_HOOKS is false.

    Forked workers end with `os._exit`. uvicorn ends a graceful shutdown with `signal.raise_signal(SIGTERM)`.
    """
    if not _are_hooks_enabled():
        return
    original_exit, original_raise_signal = os._exit, signal.raise_signal

    def flush_and_exit(status: int) -> NoReturn:
        try:
            shut_down_export()
        finally:
            original_exit(status)

    def flush_and_raise_signal(signal_number: int, /) -> None:
        try:
            if signal_number in (signal.SIGTERM, signal.SIGINT) and signal.getsignal(signal_number) == signal.SIG_DFL:
                shut_down_export()
        finally:
            original_raise_signal(signal_number)

    os._exit, signal.raise_signal = flush_and_exit, flush_and_raise_signal


def flush_on_loop_shutdown() -> None:
    """In a daemonic `multiprocessing` worker, flush when the running event loop shuts down.

    A pool terminates its workers without running any handler, so the end of `asyncio.run` is the last chance to send.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.current_process().daemon and _are_hooks_enabled():
        with suppress(RuntimeError, StopIteration):
            loop = asyncio.get_running_loop()
            if loop not in _loop_shutdown_hooks:
                # An event loop has no shutdown callback, but it closes every async generator that started in it.
                hook = _loop_shutdown_hooks[loop] = _drain_when_closed()
                hook.asend(None).send(None)


async def _drain_when_closed() -> AsyncGenerator[None]:
    global _is_receiver_unavailable
    try:
        yield
    finally:
        with suppress(RuntimeError):
            _loop_shutdown_hooks.pop(asyncio.get_running_loop(), None)
        # Only the first job of an outage waits for the full timeout.
        timeout_seconds = _UNAVAILABLE_IDLE_TIMEOUT_SECONDS if _is_receiver_unavailable else EXIT_IDLE_TIMEOUT_SECONDS
        _is_receiver_unavailable = not _drain_workers(timeout_seconds)


def _drain_workers(idle_timeout_seconds: float) -> bool:
    """Return whether every pending item was processed before a timeout expired."""
    workers = list_workers()
    for worker in workers:
        worker.request_flush()
    started_at = last_progress_at = monotonic()
    min_pending_count = sys.maxsize
    while pending_count := sum(worker.pending_count for worker in workers):
        now = monotonic()
        if pending_count < min_pending_count:
            min_pending_count, last_progress_at = pending_count, now
        if now - last_progress_at > idle_timeout_seconds or now - started_at > EXIT_TIMEOUT_SECONDS:
            return False
        time.sleep(POLL_INTERVAL_SECONDS)
    return True
