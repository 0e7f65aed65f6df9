"""Sends the turns of a simulated release."""

import time

from tests.support.spans import TurnSpans, build_request


def send_release(
    sidecar,
    rng,
    version,
    turn_count=60,
    age_seconds=0,
    duration_factor=1,
    service="shop",
    cached_fraction=0.8,
    error_count=0,
):
    """Send and return turns with skewed durations and costs."""
    turns = []
    for index in range(turn_count):
        start_ns = time.time_ns() - (age_seconds + 100 - index) * 10**9
        turn = TurnSpans(rng, start_ns=start_ns)
        tokens = 10 * round(100 * rng.lognormvariate(0, 0.2))
        cache_usage = {"gen_ai.usage.cache_read.input_tokens": round(tokens * cached_fraction)}
        turn.add_model_call(tokens, 10, attributes=cache_usage)
        turn.add_tool_call()
        outcome = "error" if index < error_count else "ok"
        turn.add_root(
            outcome,
            end=1000 * duration_factor * rng.lognormvariate(0, 0.4),
            labels={"version": version, "tenant": f"tenant-{index % 2}"},
        )
        turns.append(turn)
    sidecar.send(build_request([span for turn in turns for span in turn.spans], service=service))
    return turns
