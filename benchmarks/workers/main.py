"""Runs the benchmark's turn in one framework's own environment, and prints its CPU seconds a turn for each round.

The turn: a new session, three scripted model calls and two async tool calls. Content capture is off.
"""

import asyncio
import importlib
import json
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any


def create_stock_provider(endpoint: str) -> Any:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, insecure=True)))
    trace.set_tracer_provider(provider)
    return provider


async def measure_cpu_seconds(turn: Callable[[], Awaitable[str]], flush: Callable[[], object], turns: int) -> float:
    started = time.process_time()
    for _ in range(turns):
        if (reply := await turn()) != "Done.":
            raise RuntimeError(f"The turn answered {reply!r}.")
    flush()
    return (time.process_time() - started) / turns


async def main(framework: str, tracing: str, endpoint: str, rounds: str, turns: str) -> None:
    module = importlib.import_module(f"with_{framework}")
    if tracing == "own":
        turn, flush = module.make_turn_with_builtin_exporter(endpoint)
    elif tracing == "stock":
        provider = create_stock_provider(endpoint)
        turn, flush = module.make_turn(provider), provider.force_flush
    else:
        turn, flush = module.make_turn(None), lambda: None
    print(json.dumps([await measure_cpu_seconds(turn, flush, int(turns)) for _ in range(int(rounds))]))


asyncio.run(main(*sys.argv[1:]))
