"""Exponential backoff with jitter, for every retry loop."""

from dataclasses import dataclass
from random import SystemRandom

# The global generator belongs to the application, which may have seeded it.
_random = SystemRandom()
_MIN_JITTER_FACTOR = 0.75
_MAX_EXPONENT = 64


@dataclass(frozen=True, slots=True)
class Backoff:
    """A delay that doubles with each consecutive failure.

    Attributes:
        initial_seconds: The delay after the first failure.
        max_seconds: The upper bound of the delay.
    """

    initial_seconds: float
    max_seconds: float

    def compute_delay(self, failure_count: int) -> float:
        """Return the seconds to wait after `failure_count` consecutive failures, reduced by up to 25% at random."""
        delay_seconds = min(self.max_seconds, self.initial_seconds * 2.0 ** min(failure_count - 1, _MAX_EXPONENT))
        return delay_seconds * _random.uniform(_MIN_JITTER_FACTOR, 1.0)
