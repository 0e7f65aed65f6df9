"""Builds OTLP spans of the form that TracingMonitor sends, with stock protobuf classes."""

import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from adktrace.otlp.attribute_values import encode_attribute
from adktrace.pricing.cost import calculate_cost
from adktrace.semconv.step_record import parse_step_record

MILLISECOND = 10**6


def encode_key_values(attributes):
    return [KeyValue.FromString(encode_attribute(key, value)) for key, value in attributes.items()]


def build_request(spans, service="shop", scope="adktrace", resource=None):
    request = ExportTraceServiceRequest()
    attributes = encode_key_values({"service.name": service} | (resource or {}))
    by_resource = request.resource_spans.add(resource={"attributes": attributes})
    by_resource.scope_spans.add(scope={"name": scope}, spans=spans)
    return request.SerializeToString()


def decode_spans(request):
    by_resource = ExportTraceServiceRequest.FromString(request).resource_spans
    return [span for resource in by_resource for scope in resource.scope_spans for span in scope.spans]


class TurnSpans:
    """One turn's spans. Times are milliseconds from its start, and `rng` is a seeded random.Random."""

    def __init__(self, rng, user="ada", session=None, agent="clerk", start_ns=None):
        self.rng, self.user, self.agent = rng, user, agent
        self.start_ns = start_ns or time.time_ns()
        self.trace_id, self.root_id = rng.randbytes(16), rng.randbytes(8)
        self.turn_id, self.invocation_id = rng.randbytes(16).hex(), rng.randbytes(16).hex()
        self.session = session or rng.randbytes(16).hex()
        self.spans = []

    def add_plain_span(self, name, attributes=None, start=1, end=2, parent=None):
        """Add a span that is not a step."""
        span = Span(
            trace_id=self.trace_id,
            span_id=self.rng.randbytes(8),
            parent_span_id=self.root_id if parent is None else parent,
            name=name,
            start_time_unix_nano=self.start_ns + round(start * MILLISECOND),
            end_time_unix_nano=self.start_ns + round(end * MILLISECOND),
            attributes=encode_key_values(attributes or {}),
        )
        self.spans.append(span)
        return span

    def add_step(self, kind, name, attributes=None, outcome="ok", **placement):
        common = {
            "adktrace.step": kind,
            "adktrace.outcome": outcome,
            "adktrace.turn.id": self.turn_id,
            "adktrace.invocation.id": self.invocation_id,
            "gen_ai.conversation.id": self.session,
            "gen_ai.agent.name": self.agent,
            "user.id": self.user,
        }
        attributes = common | (attributes or {})
        record = parse_step_record(attributes) if kind == "model" else None
        if record and (cost := calculate_cost(record, self.start_ns)) is not None:
            attributes["adktrace.cost.usd"] = cost / 1e12
        span = self.add_plain_span(name, attributes, **placement)
        if outcome == "error":
            span.status.code = 2
        return span

    def add_model_call(self, input_tokens=100, output_tokens=10, model="gpt-4o", attributes=None, **options):
        usage = {"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": output_tokens}
        reported_usage = {key: value for key, value in usage.items() if value is not None}
        model_attributes = {"gen_ai.request.model": model, "gen_ai.response.finish_reasons": ["stop"]}
        return self.add_step(
            "model", f"chat {model}", model_attributes | reported_usage | (attributes or {}), **options
        )

    def add_tool_call(self, tool="search", attributes=None, **options):
        return self.add_step("tool", f"execute_tool {tool}", {"gen_ai.tool.name": tool} | (attributes or {}), **options)

    def add_permission(self, decision="denied", decided_by="rule", tool="search", **options):
        attributes = {"outcome": decision, "decided_by": decided_by, "resource_kind": "file", "tool": tool}
        attributes = {f"adktrace.permission.{key}": value for key, value in attributes.items()}
        outcome = "denied" if decision == "denied" else "ok"
        return self.add_step("permission", "request_permission file", attributes, outcome, **options)

    def add_artifact(self, operation="save", version=0, name="report.md", **options):
        attributes = {"operation": operation, "name": name, "scope": "session", "version": version, "size": 1000}
        attributes = {f"adktrace.artifact.{key}": value for key, value in attributes.items()}
        return self.add_step("artifact", f"{operation}_artifact", attributes, **options)

    def add_root(self, outcome="ok", end=100, labels=None):
        attributes = {"adktrace.invocation.origin": "turn"}
        attributes |= {f"adktrace.label.{key}": value for key, value in (labels or {}).items()}
        span = self.add_step(
            "invocation", f"invoke_runner {self.agent}", attributes, outcome, start=0, end=end, parent=b""
        )
        span.span_id = self.root_id
        return span

    def add_typical_steps(self):
        """Add eight spans: 3 model calls with 300 input and 30 output tokens, 2 tool calls and 1 saved artifact."""
        for call in range(3):
            self.add_model_call(start=10 + 20 * call, end=20 + 20 * call)
        self.add_tool_call("search", start=21, end=29)
        self.add_tool_call("save", start=41, end=49)
        self.add_artifact(start=42, end=43)
        self.add_step("agent", f"invoke_agent {self.agent}", start=1, end=99)
        self.add_root()
        return self
