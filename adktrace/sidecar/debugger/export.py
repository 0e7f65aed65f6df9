"""Serializes a turn as an OTLP request."""

from itertools import groupby
from operator import attrgetter

from adktrace.otlp.attribute_values import encode_attribute
from adktrace.otlp.messages import ShallowResource, ShallowScope, ShallowSpan
from adktrace.otlp.requests import Source, join_request
from adktrace.semconv import attributes as names
from adktrace.semconv.live_report import LOST
from adktrace.sidecar.storage.base import TurnWithSpans
from adktrace.sidecar.storage.turn_summary import Turn
from adktrace.sidecar.storage.unfinished_steps import UnfinishedStep

_NAME_ATTRIBUTES = {"tool": names.TOOL, "model": names.REQUEST_MODEL, "task": names.TASK_KIND}


def build_export_request(stored_turn: TurnWithSpans) -> bytes:
    """Return the spans, scores and lost steps of `stored_turn` as a serialized ExportTraceServiceRequest."""
    turn, spans_by_source = stored_turn.turn, groupby(stored_turn.spans, attrgetter("source"))
    groups = [(source, [parsed.raw for parsed in spans]) for source, spans in spans_by_source]
    stored_ids = {parsed.span.span_id.hex() for parsed in stored_turn.spans}
    groups += [
        (parsed.source, [parsed.raw])
        for parsed in stored_turn.score_spans
        if parsed.span.span_id.hex() not in stored_ids
    ]
    if lost_spans := [_encode_lost_step(turn, step) for step in turn.lost_steps if step.span_id not in stored_ids]:
        resource = ShallowResource(attributes=[encode_attribute("service.name", turn.service)]).SerializeToString()
        scope = ShallowScope(name=names.SCOPE).SerializeToString()
        groups.append((Source(resource, b"", scope, b"", turn.service, names.SCOPE, ""), lost_spans))
    return join_request(groups)


def _encode_lost_step(turn: Turn, step: UnfinishedStep) -> bytes:
    """Return `step` as a span that ends at its last report."""
    attributes = {
        names.STEP: step.step,
        names.OUTCOME: LOST,
        # Metrics count only the steps that have ended.
        names.METERED: True,
        names.TURN_ID: turn.turn_id,
        names.INVOCATION_ID: step.invocation_id,
        names.SESSION_ID: turn.session_id,
        names.USER_ID: turn.user_id,
        names.AGENT: step.agent,
        names.ORIGIN: step.origin,
        names.LAST_LOCATION: step.location,
    }
    if step.origin == "turn" and any(part.span_id == step.span_id for part in turn.list_parts()[1:]):
        attributes[names.RESUMED] = True
    if step.step in _NAME_ATTRIBUTES:
        attributes[_NAME_ATTRIBUTES[step.step]] = step.name
    span = ShallowSpan(
        trace_id=bytes.fromhex(step.trace_id),
        span_id=bytes.fromhex(step.span_id),
        parent_span_id=bytes.fromhex(step.parent_span_id),
        name=f"{step.step} {step.name}",
        start_time_unix_nano=step.start_ns,
        end_time_unix_nano=step.end_ns,
        attributes=[encode_attribute(key, value) for key, value in attributes.items() if value],
    )
    return bytes(span.SerializeToString())
