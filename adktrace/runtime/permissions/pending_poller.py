"""Reports an application's pending requests to monitors. No step shows an answer or a deletion in another process."""

import asyncio
import logging
from contextvars import Context
from math import inf
from time import monotonic, time
from weakref import ref

from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.pending_requests import PendingRequest, PendingSnapshot
from adktrace.runtime.steps import StepRecorder
from adktrace.services.journal import JournalStore

logger = logging.getLogger("adktrace")

FIRST_POLL_DELAY_SECONDS = 1.0
POLL_INTERVAL_SECONDS = 10.0
_MAX_BUSY_SHARE = 0.02
"""A slow query lengthens the interval, so that polling takes at most this share of the time."""


class PendingRequestPoller:
    """Reads the requests of `app_name` from `store` periodically, until it is stopped or garbage collected."""

    def __init__(self, store: JournalStore, recorder: StepRecorder, app_name: str) -> None:
        self._store, self._recorder, self._app_name = store, recorder, app_name
        self._due_at = monotonic() + FIRST_POLL_DELAY_SECONDS
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[None] | None = None
        self._timer_number = 0
        """Identifies the one timer that may start a poll, so that any thread can invalidate it."""

    def start_polling(self) -> None:
        """Poll in the running event loop, unless there is none or another running loop polls."""
        if self._loop is None or not self._loop.is_running():
            try:
                self._loop = asyncio.get_running_loop()
            except RuntimeError:
                return
            self._schedule_poll(self._loop)

    async def stop_polling(self) -> None:
        """Start no further poll, and wait for the one in progress in the running event loop."""
        self._loop, task = None, self._task
        self._timer_number += 1
        if task is not None and task.get_loop() is asyncio.get_running_loop() and task.cancel():
            await asyncio.wait([task])

    def _schedule_poll(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timer_number += 1
        delay_seconds = max(0.0, self._due_at - monotonic())
        # The poll must not inherit the context of the turn that started it.
        loop.call_later(delay_seconds, self._start_poll, ref(self), self._timer_number, context=Context())

    @staticmethod
    def _start_poll(reference: ref[PendingRequestPoller], timer_number: int) -> None:
        if (poller := reference()) is not None:
            poller.start_poll_task(timer_number)

    def start_poll_task(self, timer_number: int) -> None:
        """Start one poll, unless the timer `timer_number` has been invalidated."""
        if timer_number == self._timer_number:
            self._task = asyncio.create_task(self._poll_requests())

    async def _poll_requests(self) -> None:
        started_at, read_at = monotonic(), time()
        try:
            stored_requests = await self._store.list_requests(self._app_name)
        except Exception:
            logger.debug("The pending requests of %r could not be read.", self._app_name, exc_info=True)
        else:
            requests = [
                PendingRequest(request.id, request.turn_id, request.tool_name, request.created_at, expires_at)
                for request in (item.request for item in stored_requests if item.resolution is None)
                if (expires_at := request.expires_at or inf) > read_at
            ]
            ctx, snapshot = ReadonlyContext(app_name=self._app_name), PendingSnapshot(self._app_name, read_at, requests)
            self._recorder.call_hooks(self._recorder.pending_request_hooks, ctx, snapshot)
        interval_seconds = min((monotonic() - started_at) / _MAX_BUSY_SHARE, 6 * POLL_INTERVAL_SECONDS)
        self._due_at = started_at + max(POLL_INTERVAL_SECONDS, interval_seconds)
        if (loop := asyncio.get_running_loop()) is self._loop:
            self._schedule_poll(loop)
