"""Builds the turn and session results from the data that a backend fetched."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.queries import SessionQuery
from adktrace.sidecar.storage.results.base import to_datetime, to_milliseconds
from adktrace.sidecar.storage.results.steps import StateWrite, StateWrites
from adktrace.sidecar.storage.results.turns import (
    FindingSummary,
    ScoreSummary,
    Session,
    SessionTurn,
    TurnSummary,
    Usage,
)
from adktrace.sidecar.storage.span_fields import get_changed_keys
from adktrace.sidecar.storage.turn_summary import LOST, ModelUsage, Turn

# State keys are not indexed, so they are read from a bounded number of spans.
MAX_STATE_TURNS = 50
_MAX_STATE_SPANS = 2000


def to_turn_summary(turn: Turn) -> TurnSummary:
    """Convert `turn` to its API form."""
    # A later part reports a lost call again.
    lost_call_count = sum(step.step == "tool" for step in turn.lost_steps) if turn.outcome == LOST else 0
    return TurnSummary(
        *get_usage_values(turn.total_usage),
        turn_id=turn.turn_id,
        started_at=to_datetime(turn.start_ns),
        duration_ms=to_milliseconds(turn.duration_ns),
        outcome=turn.outcome,
        service=turn.service,
        agent=turn.agent or None,
        user_id=turn.user_id or None,
        session_id=turn.session_id or None,
        invocation_ids=sorted(turn.invocation_ids),
        trace_ids=sorted(trace_id.hex() for trace_id in turn.trace_ids),
        tools=sorted(turn.tools),
        tool_calls=turn.tool_calls + lost_call_count,
        tool_errors=turn.tool_errors,
        denials=turn.denials,
        models=to_usage_by_model(turn.usage),
        labels=dict(sorted(turn.labels.items())),
        findings=[FindingSummary(*finding) for finding in turn.findings],
        scores=[ScoreSummary(name, score.value, score.comment or None) for name, score in sorted(turn.scores.items())],
    )


def build_session(
    params: SessionQuery,
    page: Iterable[Turn],
    *,
    turn_count: int,
    preceding_usage: Mapping[str, ModelUsage],
    session_usage: Mapping[str, ModelUsage],
) -> Session:
    """Number the turns of `page`, oldest first, and accumulate their usage on top of `preceding_usage`."""
    cumulative_usage = sum_usage(preceding_usage)
    session_turns = []
    for number, turn in enumerate(page, params.after + 1):
        cumulative_usage += turn.total_usage
        session_turns.append(SessionTurn(number, to_turn_summary(turn), to_usage(cumulative_usage)))
    page_end = params.after + params.limit
    return Session(
        session_id=params.session,
        turn_count=turn_count,
        usage=to_usage(sum_usage(session_usage)),
        models=to_usage_by_model(session_usage),
        turns=session_turns,
        next=page_end if page_end < turn_count else None,
        partial=False,
    )


def collect_state_writes(
    turns: Sequence[Turn], load_spans: Callable[[Turn], Iterable[ParsedSpan]], has_older_turns: bool
) -> StateWrites:
    """Return the state writes of `turns`, which are ordered oldest first. The newest turns are read first."""
    unread_turns = list(turns)
    writes: defaultdict[str, list[StateWrite]] = defaultdict(list)
    span_count = 0
    while unread_turns and span_count < _MAX_STATE_SPANS:
        turn = unread_turns.pop()
        spans = sorted((parsed.span for parsed in load_spans(turn)), key=lambda span: -span.end_ns)
        span_count += len(spans)
        for span in spans:
            for key in get_changed_keys(span):
                writes[key].append(StateWrite(turn.turn_id, span.span_id.hex(), to_datetime(span.end_ns), span.name))
    return StateWrites({key: writes[key] for key in sorted(writes)}, bool(unread_turns) or has_older_turns)


def sum_usage(usage_by_model: Mapping[str, ModelUsage]) -> ModelUsage:
    """Return the sum over all models of `usage_by_model`."""
    return sum(usage_by_model.values(), ModelUsage())


def to_usage(usage: ModelUsage) -> Usage:
    """Convert `usage` to its API form."""
    return Usage(*get_usage_values(usage))


def to_usage_by_model(usage: Mapping[str, ModelUsage]) -> dict[str, Usage]:
    """Convert `usage` to its API form, ordered by descending cost."""
    return {model: to_usage(usage[model]) for model in sorted(usage, key=lambda model: (-usage[model].cost, model))}


def get_usage_values(usage: ModelUsage) -> tuple[int, int | None, int | None, float | None, int, float, int, int]:
    """Return the values of the fields of Usage, in order."""
    input_tokens, output_tokens = usage.tokens
    partial_sums = (usage.cost / PICODOLLARS_PER_DOLLAR, usage.input_tokens, usage.output_tokens)
    return usage.calls, input_tokens, output_tokens, usage.cost_usd, usage.unpriced_calls, *partial_sums
