"""Rate limiting for log messages that a persistent failure would repeat."""

import logging
from collections.abc import Hashable
from time import monotonic
from typing import Any


class RateLimitedLogger:
    """Logs at most one message per key and interval.

    The limit belongs to this object. A `logging.Filter` would be shared by every user of the logger, so one runner's
    failure would suppress another's.

    Args:
        logger: The logger that receives the messages.
        interval_seconds: The minimum time between two messages with the same key.
    """

    def __init__(self, logger: logging.Logger | logging.LoggerAdapter[Any], interval_seconds: float = 60.0) -> None:
        self._logger = logger
        self._interval_seconds = interval_seconds
        self._suppress_until: dict[Hashable, float] = {}

    def log(self, key: Hashable, level: int, message: str, *args: object, **kwargs: Any) -> bool:
        """Call `Logger.log` unless `key` was logged within the interval, and return whether it was called.

        `key` must come from a bounded set of values.
        """
        now = monotonic()
        if now < self._suppress_until.get(key, now):
            return False
        self._suppress_until[key] = now + self._interval_seconds
        self._logger.log(level, message, *args, stacklevel=2, **kwargs)
        return True

    def reset(self) -> None:
        """Allow the next message of every key."""
        self._suppress_until.clear()
