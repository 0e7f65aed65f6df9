"""Seeded turns for the stock OpenTelemetry exporter, with independently computed expected metrics."""

import threading
import time
from collections import Counter
from random import Random

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext

from adktrace.otlp.attribute_values import decode_attribute
from tests.support.spans import TurnSpans

RESOURCE = Resource({"service.name": "shop"})
SCOPE = InstrumentationScope("adktrace")


class LoadThread(threading.Thread):
    """Exports continuously. A batch is retried until it is acknowledged, and never resent afterwards."""

    def __init__(self, endpoint, seed):
        super().__init__(daemon=True)
        self._rng, self._finishing = Random(seed), threading.Event()
        self._exporter = OTLPSpanExporter(endpoint, insecure=True, timeout=2)
        self.acknowledged = []
        self.expected = Counter()
        """By metric name and label values."""

    def finish(self):
        self._finishing.set()
        self.join(120)
        self._exporter.shutdown()

    def run(self):
        pending = []
        while pending or not self._finishing.is_set():
            while len(pending) < 200 and not self._finishing.is_set():
                pending += self._generate_turn()
            self._rng.shuffle(pending)
            size = self._rng.randint(1, 150)
            batch, pending = pending[:size], pending[size:]
            while self._exporter.export([_to_readable_span(span) for span in batch]) != SpanExportResult.SUCCESS:
                time.sleep(0.05)
            self.acknowledged += [span.span_id for span in batch]

    def _generate_turn(self):
        rng, expected, turn = self._rng, self.expected, TurnSpans(self._rng)
        for _ in range(rng.randint(1, 3)):
            tokens = {"input": rng.randint(1, 5000), "output": rng.randint(1, 500)}
            turn.add_model_call(*tokens.values())
            expected.update({("model_tokens_total", direction): count for direction, count in tokens.items()})
            expected.update([("model_calls_total", "ok"), ("model_duration_seconds_count", "gpt-4o")])
        for outcome in rng.choices(["ok", "error", "denied"], k=rng.randint(0, 3)):
            decision = "denied" if outcome == "denied" else "allowed"
            turn.add_permission(decision)
            turn.add_tool_call(outcome=outcome)
            expected.update([("tool_calls_total", outcome), ("tool_duration_seconds_count", "search")])
            expected.update([("permission_decisions_total", decision), ("permission_wait_seconds_count", decision)])
        version, outcome = rng.randint(1, 9), rng.choice(["ok", "error", "cancelled"])
        turn.add_artifact(version=version)
        turn.add_root(outcome)
        expected.update({("artifact_version_sum", "session"): version, ("artifact_size_bytes_sum", "session"): 1000})
        expected.update([("artifact_operations_total", "save"), ("artifact_version_count", "session")])
        expected.update([("invocations_total", outcome), ("invocation_duration_seconds_count", "turn")])
        return turn.spans


def _to_readable_span(span):
    def build_context(span_id):
        return SpanContext(int.from_bytes(span.trace_id), int.from_bytes(span_id), is_remote=False)

    return ReadableSpan(
        span.name,
        build_context(span.span_id),
        build_context(span.parent_span_id) if span.parent_span_id else None,
        RESOURCE,
        dict(decode_attribute(attribute.SerializeToString()) for attribute in span.attributes),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
        instrumentation_scope=SCOPE,
    )
