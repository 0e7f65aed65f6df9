import logging

import pytest

from adktrace.core.backoff import Backoff
from adktrace.core.rate_limited_logging import RateLimitedLogger


@pytest.mark.parametrize(("failure_count", "expected"), [(1, 0.5), (2, 1), (3, 2), (5, 5), (10_000, 5)])
def test_backoff_doubles_up_to_the_maximum(failure_count, expected):
    delays = {Backoff(0.5, 5).compute_delay(failure_count) for _ in range(50)}
    assert len(delays) > 1
    assert all(0.75 * expected <= delay <= expected for delay in delays)


def test_logger_limits_each_key_separately(caplog, monkeypatch):
    logger = RateLimitedLogger(logging.getLogger("adktrace"), interval_seconds=60)
    for now, key in [(0, "a"), (1, "a"), (2, "b"), (60, "a")]:
        monkeypatch.setattr("adktrace.core.rate_limited_logging.monotonic", lambda now=now: now)
        logger.log(key, logging.WARNING, "%s at %d", key, now)
    assert caplog.messages == ["a at 0", "b at 2", "a at 60"]
