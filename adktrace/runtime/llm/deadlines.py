"""Sets the deadlines of model calls with one shared timer, because nearly every call ends long before its deadline."""

import asyncio
import threading
from contextlib import suppress
from contextvars import Context
from weakref import ref


class _DeadlineGroup:
    """Timeouts of `loop` that expire at `earliest_deadline` or later, and get their own timers only at that time."""

    def __init__(self, loop: asyncio.AbstractEventLoop, earliest_deadline: float) -> None:
        self.loop = loop
        self.earliest_deadline = earliest_deadline
        self.deadlines: dict[asyncio.Timeout, float] = {}
        self.is_open = True
        # The loop retains a timer's context. An empty context does not retain requests or spans.
        loop.call_at(earliest_deadline, self._schedule_timeouts, context=Context())

    def _schedule_timeouts(self) -> None:
        self.is_open = False
        for timeout, deadline in self.deadlines.items():
            with suppress(RuntimeError):  # A model sent text from another task after its call had ended.
                timeout.reschedule(deadline)


class _LatestGroup(threading.local):
    reference: ref[_DeadlineGroup] | None = None
    """Weak, so that the loop's timer owns the group, and a closed loop is not retained."""


_latest_group = _LatestGroup()


class Deadline:
    """Expires `timeout`, which the caller enters, once `seconds` have passed since `start_timer`. None is no limit."""

    __slots__ = ("_group", "_seconds", "timeout")

    def __init__(self, seconds: float | None) -> None:
        self.timeout = asyncio.Timeout(None)
        self._seconds = seconds
        self._group: _DeadlineGroup | None = None

    def start_timer(self) -> None:
        """Set the deadline to `seconds` from now."""
        if self._seconds is None:
            return
        if self._group is not None:
            self.stop_timer()
        loop, reference = asyncio.get_running_loop(), _latest_group.reference
        deadline, group = loop.time() + self._seconds, reference() if reference else None
        if group is None or group.loop is not loop or not group.is_open or deadline < group.earliest_deadline:
            group = _DeadlineGroup(loop, deadline)
            _latest_group.reference = ref(group)
        group.deadlines[self.timeout] = deadline
        self._group = group

    def stop_timer(self) -> None:
        """Remove the deadline. This has no effect on a `timeout` that has expired."""
        group, self._group = self._group, None
        if group is not None:
            del group.deadlines[self.timeout]
            if not group.is_open:
                with suppress(RuntimeError):  # `timeout` has expired or exited.
                    self.timeout.reschedule(None)
