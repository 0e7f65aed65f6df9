"""No agent at all: only the SDK, making the spans of adktrace's turn. Tracing on that provider cannot cost less."""

import os
from typing import Any
from unittest.mock import patch

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_span_in_context
from with_adktrace import make_monitored_turn
from workload import REPLY, Turn

from adktrace import TracingMonitor


def make_turn(provider: Any) -> Turn:
    tracer, spans = provider.get_tracer("adktrace"), []

    async def record_spans() -> None:
        recorder, recorded = TracerProvider(), InMemorySpanExporter()
        recorder.add_span_processor(SimpleSpanProcessor(recorded))
        with patch.dict(os.environ, OTEL_TRACES_EXPORTER="none"):
            monitor = TracingMonitor(tracer_provider=recorder)
        await make_monitored_turn([monitor])()
        spans.extend((span.name, dict(span.attributes)) for span in recorded.get_finished_spans())

    async def run_turn() -> str:
        if not spans:
            await record_spans()
        *children, (name, attributes) = spans
        root = tracer.start_span(name, attributes=attributes)
        parent_context = set_span_in_context(root)
        for name, attributes in children:
            tracer.start_span(name, parent_context, attributes=attributes).end()
        root.end()
        return REPLY

    return run_turn
