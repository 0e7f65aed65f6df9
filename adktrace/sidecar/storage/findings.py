"""Detects findings. They depend only on the evidence of a turn and of the previous turn of its session."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice, pairwise

from adktrace.pricing.providers import find_listed_model
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.storage.finding_evidence import ModelCall, TurnEvidence
from adktrace.sidecar.storage.turn_summary import Finding, Turn

_MAX_FINDINGS_PER_KIND = 10
_TRUNCATION_REASONS = ("length", "max_tokens")

_MIN_GROWTH_FACTOR = 4
_MIN_MULTIPLIED_TOKENS = 16_000
_MAX_WINDOW_SHARE = 0.7
_ASSUMED_WINDOW_TOKENS = 128_000
_MIN_GROWN_TOKENS = _MAX_WINDOW_SHARE * 4096
"""No chat model has a limit below 4,096 tokens."""

_MIN_SINGLE_RETRY_NS = 5 * NANOSECONDS_PER_SECOND
"""One failed attempt is routine, unless it takes this long."""

type _Conversations = dict[tuple[str, str], list[ModelCall]]
"""By invocation and agent, the calls in order of time."""


def detect_findings(turn: Turn, evidence: TurnEvidence, previous_evidence: TurnEvidence | None) -> list[Finding]:
    """Return the findings of the ended `turn`, ordered by kind."""
    findings = sorted([*evidence.findings, *_detect_lost_tasks(turn)] if turn.parts else evidence.findings)
    if not has_notable_call(evidence) and not (previous_evidence and has_notable_call(previous_evidence)):
        return _limit_findings(findings)
    conversations = _group_conversations(evidence)
    findings += _detect_retry_storm(turn, conversations)
    previous_calls = _list_latest_calls(previous_evidence) if previous_evidence else ()
    latest_calls = {(evidence.root_invocation, call.agent, call.model): call for call in previous_calls}
    for (invocation, agent), calls in conversations.items():
        if (last_call := calls[-1]).finish_reason in _TRUNCATION_REASONS:
            message = f"The reply of {agent or last_call.model or 'the model'} ended at the output token limit."
            findings.append(Finding("truncated_output", message, last_call.span_id))
        growth = None
        for call in calls:
            if call.input_tokens:
                previous_call = latest_calls.get(key := (invocation, agent, call.model))
                latest_calls[key] = call
                # Concurrent calls do not continue each other.
                if previous_call and previous_call.start_ns + previous_call.duration_ns <= call.start_ns:
                    findings += _detect_cache_miss(previous_call, call)
                    growth = growth or _detect_context_growth(previous_call, call)
        if growth:
            findings.append(growth)
    return _limit_findings(findings)


def reduce_evidence(evidence: TurnEvidence) -> TurnEvidence:
    """Return the least evidence that gives the same findings as `evidence` when it is `previous_evidence`."""
    calls = _list_latest_calls(evidence)
    return TurnEvidence([call._replace(span_id="", invocation="", provider="", finish_reason="") for call in calls])


def _list_latest_calls(evidence: TurnEvidence) -> list[ModelCall]:
    """Return the calls that the session's next turn continues: the last of each agent and model."""
    latest_calls: dict[tuple[str, str], ModelCall] = {}
    for (invocation, agent), calls in _group_conversations(evidence).items():
        if invocation == evidence.root_invocation:
            latest_calls |= {(agent, call.model): call for call in calls if call.input_tokens}
    return list(latest_calls.values())


def has_notable_call(evidence: TurnEvidence) -> bool:
    """Return whether a model call in `evidence` meets a precondition of any detector. This check is the fast path."""
    for call in evidence.model_calls:
        if call.cache_read_tokens or call.outcome != "ok" or call.finish_reason in _TRUNCATION_REASONS:
            return True
    return has_large_call(evidence)


def has_large_call(evidence: TurnEvidence) -> bool:
    """Return whether a model call in `evidence` has enough input tokens for the finding `context_growth`."""
    for call in evidence.model_calls:
        tokens = call.input_tokens or 0
        if tokens >= _MIN_GROWN_TOKENS and tokens >= _get_min_large_tokens(call.provider, call.model):
            return True
    return False


@lru_cache(maxsize=1024)
def _get_min_large_tokens(provider: str, model: str) -> float:
    window = _find_context_window(provider, model) or _ASSUMED_WINDOW_TOKENS
    return min(_MIN_MULTIPLIED_TOKENS, _MAX_WINDOW_SHARE * window)


def _detect_lost_tasks(turn: Turn) -> Iterator[Finding]:
    for step in turn.lost_steps:
        if step.step == "task":
            message = f"The background task {step.name} was interrupted: its process stopped reporting."
            yield Finding("task_failed", message, step.span_id)


def _limit_findings(findings: list[Finding]) -> list[Finding]:
    if not findings:
        return findings
    findings.sort(key=lambda finding: finding.kind)
    groups = groupby(findings, lambda finding: finding.kind)
    return [finding for _, group in groups for finding in islice(group, _MAX_FINDINGS_PER_KIND)]


def _group_conversations(evidence: TurnEvidence) -> _Conversations:
    calls = sorted(evidence.model_calls, key=lambda call: call[:3])
    # Among calls that have a prompt hash, one without it summarizes the history.
    hashed_invocations = {call.invocation for call in calls if call.prompt_hash}
    conversations: _Conversations = defaultdict(list)
    for call in calls:
        if call.prompt_hash or not call.invocation or call.invocation not in hashed_invocations:
            conversations[call.invocation, call.agent].append(call)
    return conversations


def _detect_cache_miss(previous_call: ModelCall, call: ModelCall) -> Iterator[Finding]:
    cached_tokens, input_tokens = previous_call.cache_read_tokens, call.input_tokens or 0
    # A much shorter request, such as one after compaction, cannot contain the cached prefix.
    if call.cache_read_tokens or call.outcome != "ok" or not 0 < cached_tokens <= 2 * input_tokens:
        return
    if not (previous_call.prompt_hash and call.prompt_hash):
        cause = "The calls have no prompt hash to compare."
    elif previous_call.prompt_hash == call.prompt_hash:
        cause = "The prompt hash is unchanged."
    else:
        cause = f"The prompt hash changed from {previous_call.prompt_hash} to {call.prompt_hash}."
    interval = _format_seconds(call.start_ns - previous_call.start_ns)
    message = (
        f"A call to {call.model} read none of its {input_tokens:,} input tokens from the cache. "
        f"The previous call, {interval} earlier, read {cached_tokens:,}. {cause}"
    )
    yield Finding("cache_miss", message, call.span_id)


def _detect_context_growth(previous_call: ModelCall, call: ModelCall) -> Finding | None:
    before, after = previous_call.input_tokens or 1, call.input_tokens or 0
    if after <= before or after < _MIN_GROWN_TOKENS:
        return None
    window = _find_context_window(call.provider, call.model)
    if after >= max(_MIN_GROWTH_FACTOR * before, _MIN_MULTIPLIED_TOKENS):
        significance = f"{after / before:,.1f} times as many in one step"
    elif after < _MAX_WINDOW_SHARE * (window or _ASSUMED_WINDOW_TOKENS):
        return None
    elif window:
        significance = f"{after / window:.0%} of the model's limit of {window:,}"
    else:
        significance = f"and many models are limited to {_ASSUMED_WINDOW_TOKENS:,}"
    message = f"The input of {call.model} grew from {before:,} to {after:,} tokens, {significance}."
    return Finding("context_growth", message, call.span_id)


@lru_cache(maxsize=1024)
def _find_context_window(provider: str, model: str) -> int | None:
    match = find_listed_model(provider, "", model, "") or find_listed_model("", "", model, "")
    return match[1].context_window if match else None


def _detect_retry_storm(turn: Turn, conversations: _Conversations) -> Iterator[Finding]:
    failures = sorted(failure for calls in conversations.values() for failure in _list_retried_failures(calls))
    if not failures or not turn.duration_ns:
        return
    # Parallel agents retry at the same time, and a background task may retry after the turn has ended.
    retry_ns, failure_count, position_ns, turn_end_ns = 0, 0, turn.start_ns, turn.start_ns + turn.duration_ns
    for start_ns, end_ns, _ in failures:
        if start_ns < turn_end_ns:
            failure_count += 1
            retry_ns += max(0, min(end_ns, turn_end_ns) - max(start_ns, position_ns))
            position_ns = max(position_ns, end_ns)
    if 2 * retry_ns > turn.duration_ns and (failure_count > 1 or retry_ns >= _MIN_SINGLE_RETRY_NS):
        message = (
            f"{failure_count:,} failed model {'call' if failure_count == 1 else 'calls'} and the retry delays took "
            f"{_format_seconds(retry_ns)} of the turn's {_format_seconds(turn.duration_ns)}."
        )
        yield Finding("retry_storm", message, failures[0][2])


def _list_retried_failures(calls: Sequence[ModelCall]) -> Iterator[tuple[int, int, str]]:
    """Yield the start, the end including the retry delay, and the span id of each failure in a series of attempts."""
    for call, next_call in pairwise(calls):
        if call.outcome == "error" and call.start_ns + call.duration_ns <= next_call.start_ns:
            yield call.start_ns, next_call.start_ns, call.span_id
            if next_call is calls[-1] and next_call.outcome == "error":
                yield next_call.start_ns, next_call.start_ns + next_call.duration_ns, next_call.span_id


def _format_seconds(duration_ns: int) -> str:
    seconds = duration_ns / NANOSECONDS_PER_SECOND
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
