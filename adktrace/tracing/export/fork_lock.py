"""Delays a fork while an export thread imports modules or loads certificates.

A child that is forked during either inherits locks whose owner does not exist, and deadlocks when it needs them.
"""

import os
import threading
from contextlib import suppress

_MAX_FORK_DELAY_SECONDS = 5.0


class _ForkLock:
    """A reentrant lock that `os.fork` also acquires."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._acquire_before_fork,
                after_in_parent=self._release_after_fork,
                after_in_child=self._reset_after_fork,
            )

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def _acquire_before_fork(self) -> None:
        # The timeout breaks the deadlock in which the export thread waits for a module that the forking thread imports.
        self._lock.acquire(timeout=_MAX_FORK_DELAY_SECONDS)

    def _release_after_fork(self) -> None:
        with suppress(RuntimeError):  # The acquisition timed out.
            self._lock.release()

    def _reset_after_fork(self) -> None:
        self._lock = threading.RLock()


fork_lock = _ForkLock()
