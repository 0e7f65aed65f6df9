"""Converts a turn's spans and open steps to the debugger's result types."""

import time
from collections.abc import Sequence
from dataclasses import astuple, fields

from adktrace.semconv import attributes as names
from adktrace.semconv.live_report import LOST
from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR, parse_text
from adktrace.sidecar.debugger.analysis import SpanNode, build_span_tree, compute_time_split, find_first_failure
from adktrace.sidecar.debugger.suspensions import summarize_parts
from adktrace.sidecar.live import OpenStep
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.base import TraceReader, TurnWithSpans
from adktrace.sidecar.storage.results.base import to_milliseconds
from adktrace.sidecar.storage.results.turns import SpanError, SpanEvent, TimeSplit, TurnDetail, TurnSpan
from adktrace.sidecar.storage.span_fields import get_changed_keys, get_span_error, get_stack
from adktrace.sidecar.storage.turn_parts import list_own_parts
from adktrace.sidecar.storage.turn_reports import to_turn_summary
from adktrace.sidecar.storage.turn_summary import RUNNING, Turn
from adktrace.sidecar.storage.unfinished_steps import UnfinishedStep


def build_turn_detail(stored_turn: TurnWithSpans, open_steps: Sequence[OpenStep], jaeger_url: str | None) -> TurnDetail:
    """Combine `stored_turn` with those `open_steps` that belong to it, and analyze the resulting tree."""
    turn, spans = stored_turn.turn, [convert_stored_span(parsed) for parsed in stored_turn.spans]
    _remove_recalculated_costs(stored_turn, spans)
    stored_span_ids = {span.span_id for span in spans}
    now_ns = time.time_ns()
    live_steps = [step for step in _list_unended_steps(turn, open_steps, now_ns) if step.span_id not in stored_span_ids]
    nodes = build_span_tree(spans + live_steps)
    failure = find_first_failure(nodes)
    summary = to_turn_summary(turn)
    periods = [(part.start_ns, part.duration_ns or 0) for part in list_own_parts(turn.parts) if turn.is_finalized]
    periods = periods or [(turn.start_ns, turn.duration_ns or 0)]
    if turn.outcome == RUNNING and live_steps:
        start_ns, duration_ns = periods.pop()
        periods.append((start_ns, max(duration_ns, now_ns - start_ns)))
        summary.duration_ms = to_milliseconds(sum(duration_ns for _, duration_ns in periods))
    trace_id = nodes[0].span.trace_id if nodes else None
    return TurnDetail(
        **{field.name: getattr(summary, field.name) for field in fields(summary)},
        spans=spans,
        live_steps=live_steps,
        time_split=None if summary.duration_ms is None else _sum_time_splits(nodes, periods),
        first_failure=failure.span_id if failure else None,
        related_turn_ids=stored_turn.related_turn_ids,
        jaeger_url=f"{jaeger_url.rstrip('/')}/trace/{trace_id}" if jaeger_url and trace_id else None,
        parts=summarize_parts(stored_turn),
    )


def _sum_time_splits(nodes: list[SpanNode], periods: Sequence[tuple[int, int]]) -> TimeSplit:
    """Return the sum of the time splits of `periods`, which are pairs of a start and a duration in nanoseconds."""
    splits = [astuple(compute_time_split(nodes, *period)) for period in periods]
    return TimeSplit(*map(sum, zip(*splits, strict=True)))


def find_turn_span(reader: TraceReader, turn: Turn, span_id: str, open_steps: Sequence[OpenStep]) -> TurnSpan | None:
    """Return the stored span or open step `span_id` of `turn`, without reading its other spans."""
    if parsed := reader.get_span(turn, span_id):
        span = convert_stored_span(parsed)
        if _has_recalculated_cost(parsed) and (stored_turn := reader.get_turn(turn.turn_id)):
            _remove_recalculated_costs(stored_turn, [span])
        return span
    return next(
        (step for step in _list_unended_steps(turn, open_steps, time.time_ns()) if step.span_id == span_id), None
    )


def _has_recalculated_cost(parsed: ParsedSpan) -> bool:
    """Return whether the cost of `parsed` comes from the installed price table, because the span states none."""
    return bool(
        parsed.is_first_party and parsed.record and parsed.record.cost and names.COST not in parsed.span.attributes
    )


def _remove_recalculated_costs(stored_turn: TurnWithSpans, spans: Sequence[TurnSpan]) -> None:
    """Clear the recalculated costs in `spans` if they contradict the turn's total, which has the prices on arrival."""
    records = (parsed.record for parsed in stored_turn.spans)
    if sum(record.cost or 0 for record in records if record and record.counted) != stored_turn.turn.total_usage.cost:
        span_ids = {parsed.span.span_id.hex() for parsed in stored_turn.spans if _has_recalculated_cost(parsed)}
        for span in spans:
            if span.span_id in span_ids:
                span.cost_usd = None


def _list_unended_steps(turn: Turn, open_steps: Sequence[OpenStep], now_ns: int) -> list[TurnSpan]:
    """Return the stored lost steps of `turn`, and its other `open_steps`."""
    lost_steps = {step.span_id: _convert_lost_step(step) for step in turn.lost_steps}
    turn_steps = (step for step in open_steps if step.turn_id == turn.turn_id and step.span_id not in lost_steps)
    return [*lost_steps.values(), *(_convert_open_step(step, now_ns) for step in turn_steps)]


def convert_stored_span(parsed: ParsedSpan) -> TurnSpan:
    """Convert `parsed` to its API form."""
    span, record = parsed.span, parsed.record
    result = TurnSpan(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_id.hex() or None,
        name=span.name,
        step=record.step if record else None,
        outcome=record.outcome if record else "error" if span.failed else "ok",
        start_ns=span.start_ns,
        end_ns=span.end_ns,
        duration_ms=to_milliseconds(span.duration_ns),
        attributes=dict(span.attributes),
        events=[SpanEvent(event.name, event.time_ns, dict(event.attributes)) for event in span.events],
        changed_keys=get_changed_keys(span),
        location=parse_text(span.attributes.get(names.LAST_LOCATION)) or None,
    )
    if result.outcome == "error":
        type_name, message = get_span_error(span, record)
        result.error = SpanError(type_name, message, get_stack(span))
    if record is None:
        return result
    result.counted = record.counted
    if record.step == "task" and span.links:
        result.launched_by = span.links[0].span_id.hex()
    elif record.step == "model" and record.counted and record.outcome != "skipped":
        result.input_tokens, result.output_tokens = record.input_tokens, record.output_tokens
        result.cost_usd = None if record.cost is None else record.cost / PICODOLLARS_PER_DOLLAR
    return result


def _convert_open_step(step: OpenStep, now_ns: int) -> TurnSpan:
    return TurnSpan(
        trace_id=step.trace_id,
        span_id=step.span_id,
        parent_id=step.parent_span_id or None,
        name=step.name,
        step=step.step,
        outcome=LOST if step.status == LOST else RUNNING,
        start_ns=now_ns - round(step.age_seconds * 1e9),
        end_ns=None,
        duration_ms=(step.age_seconds - step.lost_seconds) * 1000,
        attributes={names.AGENT: step.agent, names.INVOCATION_ID: step.invocation_id},
        events=[],
        changed_keys=[],
        status=step.status,
        location=step.location or None,
    )


def _convert_lost_step(step: UnfinishedStep) -> TurnSpan:
    return TurnSpan(
        trace_id=step.trace_id,
        span_id=step.span_id,
        parent_id=step.parent_span_id or None,
        name=step.name,
        step=step.step,
        outcome=LOST,
        start_ns=step.start_ns,
        end_ns=None,
        duration_ms=to_milliseconds(step.end_ns - step.start_ns),
        attributes={names.AGENT: step.agent, names.INVOCATION_ID: step.invocation_id},
        events=[],
        changed_keys=[],
        status=LOST,
        location=step.location or None,
    )
