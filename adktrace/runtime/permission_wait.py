"""Measures how long a tool call waits for permission prompts."""

from time import perf_counter


class PermissionWaitTimer:
    """Accumulates the time during which at least one prompt is pending.

    Args:
        parent: The timer of the enclosing tool call, which also counts this timer's prompts.
    """

    __slots__ = ("_accumulated_seconds", "_parent", "_pending_count", "_updated_at")

    def __init__(self, parent: PermissionWaitTimer | None) -> None:
        self._parent = parent
        self._pending_count = 0
        self._updated_at = self._accumulated_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        """The total wait, including that of prompts that are still pending."""
        return self._accumulated_seconds + (perf_counter() - self._updated_at if self._pending_count else 0.0)

    def adjust_pending_count(self, delta: int) -> None:
        """Add `delta` to the number of pending prompts."""
        self._accumulated_seconds, self._updated_at = self.elapsed_seconds, perf_counter()
        self._pending_count += delta
        if self._parent is not None:
            self._parent.adjust_pending_count(delta)
