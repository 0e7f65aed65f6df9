"""Keeps the export threads from logging while a write to stderr would block."""

import logging
import select
from typing import override

_STDERR_FILE_DESCRIPTOR = 2


class _NonBlockingLogger(logging.LoggerAdapter[logging.Logger]):
    """Discards messages while stderr is full.

    A thread that blocks in a handler holds the handler's lock, for which the application's logging and the
    interpreter's shutdown then wait. Under gevent, it blocks every greenlet.
    """

    @override
    def isEnabledFor(self, level: int) -> bool:
        try:
            is_writable = bool(select.select([], [_STDERR_FILE_DESCRIPTOR], [], 0)[1])
        except OSError:  # stderr is closed, or the platform selects only sockets.
            is_writable = True
        return is_writable and super().isEnabledFor(level)


logger = _NonBlockingLogger(logging.getLogger("adktrace.tracing"))
