"""Spans that are created manually with the OpenTelemetry SDK and have only the documented attributes."""

import time

import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.trace import set_span_in_context

SECOND = 10**9


def send_turn(sidecar, service, processor):
    provider = TracerProvider(resource=Resource({"service.name": service}), shutdown_on_exit=False)
    provider.add_span_processor(processor(OTLPSpanExporter(sidecar.endpoint, insecure=True, timeout=60)))
    start_ns, spans = time.time_ns(), []

    def start_step(kind, name, parent, start, end, attributes=None):
        common = {
            "adktrace.step": kind,
            "adktrace.outcome": "ok",
            "adktrace.turn.id": f"turn-{service}",
            "adktrace.invocation.id": f"invocation-{service}",
            "gen_ai.conversation.id": "monday",
            "gen_ai.agent.name": "writer",
            "user.id": "ada",
        }
        context, attributes = parent and set_span_in_context(parent), common | (attributes or {})
        span = provider.get_tracer("adktrace").start_span(
            name, context, attributes=attributes, start_time=start_ns + start * SECOND
        )
        spans.append((span, start_ns + end * SECOND))
        return span

    root = start_step("invocation", "invoke_runner writer", None, 0, 20, {"adktrace.invocation.origin": "turn"})
    usage = {"input_tokens": 100, "cache_read.input_tokens": 30, "output_tokens": 20, "reasoning.output_tokens": 5}
    usage = {f"gen_ai.usage.{key}": value for key, value in usage.items()}
    start_step("model", "chat gpt-4o", root, 0, 2, {"gen_ai.request.model": "gpt-4o"} | usage)
    tool = start_step("tool", "execute_tool save", root, 2, 12, {"gen_ai.tool.name": "save"})
    decision = {"outcome": "allowed", "decided_by": "user", "resource_kind": "file"}
    for start, end in ((3, 8), (6, 10)):
        attributes = {f"adktrace.permission.{key}": value for key, value in decision.items()}
        start_step("permission", "request_permission file", tool, start, end, attributes)
    artifact = {"operation": "save", "name": "report.md", "scope": "session", "version": 2, "size": 900}
    start_step("artifact", "save_artifact", tool, 10, 11, {f"adktrace.artifact.{k}": v for k, v in artifact.items()})
    start_step("task", "run_task email", root, 12, 16, {"adktrace.task.id": "one"})
    for span, end in reversed(spans):
        span.end(end)
    provider.shutdown()


@pytest.mark.parametrize(
    ("processor", "requesting_tool"), [(BatchSpanProcessor, "save"), (SimpleSpanProcessor, "unknown")]
)
def test_all_metrics_are_derived_from_documented_attributes(sidecar, processor, requesting_tool):
    service = processor.__name__
    send_turn(sidecar, service, processor)
    metrics = sidecar.scrape_metrics()

    def sum_metric(name, **labels):
        return metrics.sum_samples(f"adktrace_{name}", service=service, **labels)

    assert sum_metric("invocations_total", agent="writer", origin="turn", outcome="ok") == 1
    assert sum_metric("invocation_duration_seconds_sum") == 20
    tokens = metrics.sum_by_label("adktrace_model_tokens_total", "kind", service=service)
    assert tokens == {"plain": 85, "cache_read": 30, "reasoning": 5}
    assert sum_metric("tool_duration_seconds_sum", tool="save") == 3
    assert sum_metric("permission_decisions_total", tool=requesting_tool, outcome="allowed", decided_by="user") == 2
    assert sum_metric("permission_wait_seconds_sum") == 9
    assert sum_metric("artifact_operations_total", operation="save", scope="session", outcome="ok") == 1
    assert (sum_metric("artifact_version_sum"), sum_metric("artifact_size_bytes_sum")) == (2, 900)
    assert sum_metric("task_duration_seconds_sum", kind="email") == 4
    turn = sidecar.get(f"/api/turns/invocation-{service}")
    assert (turn["duration_ms"], turn["model_calls"], turn["tool_calls"], len(turn["spans"])) == (20_000, 1, 1, 7)
    assert turn["cost_usd"] == sum_metric("model_cost_usd_total") > 0
