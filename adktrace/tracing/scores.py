"""Exports a score as a span of its own."""

from time import time_ns

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN_CONTEXT, Span, SpanKind

from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.scores import MAX_COMMENT_LENGTH, Score
from adktrace.redaction.sanitize import sanitize_id, sanitize_name, sanitize_text
from adktrace.semconv import attributes as names
from adktrace.semconv.score_event import SCORE_EVENT, SCORE_SPAN, build_score_attributes
from adktrace.tracing.export.exit_hooks import flush_on_loop_shutdown
from adktrace.tracing.pipelines import ExportPipeline


def export_score(pipeline: ExportPipeline, ctx: ReadonlyContext, score: Score, *, capture_content: bool) -> None:
    """Send `score` for the turn of `ctx` to the receivers of `pipeline`, with its comment if `capture_content`."""
    ids = {names.SCORE_TURN_ID: ctx.turn_id, names.USER_ID: ctx.user_id, names.SESSION_ID: ctx.session_id}
    attributes = {key: sanitize_id(id) for key, id in ids.items() if id}
    comment = sanitize_text(score.comment, MAX_COMMENT_LENGTH) if capture_content else ""
    event_attributes = build_score_attributes(Score(sanitize_name(score.name), score.value, comment))
    now_ns, spans = time_ns(), list[Span]()
    if pipeline.provider_tracer is not None:
        spans.append(
            pipeline.provider_tracer.start_span(SCORE_SPAN, Context(), attributes=attributes, start_time=now_ns)
        )
    if pipeline.builtin_tracer is not None:
        builtin_span = pipeline.builtin_tracer.start_span(
            SCORE_SPAN, INVALID_SPAN_CONTEXT, SpanKind.INTERNAL, attributes, (), now_ns
        )
        if spans and spans[0].get_span_context().is_valid:
            builtin_span.replace_ids(spans[0].get_span_context())
        spans.insert(0, builtin_span)
        flush_on_loop_shutdown()
    for span in spans:
        span.add_event(SCORE_EVENT, event_attributes, now_ns)
        span.end(now_ns)
