"""Conversion of a StepRecord to measurements, shared by MetricsMonitor and the sidecar."""

from collections import defaultdict
from typing import Any

from adktrace.metrics import definitions
from adktrace.semconv.step_record import StepRecord
from adktrace.semconv.values import NANOSECONDS_PER_SECOND, UNKNOWN

SeriesKey = tuple[Any, ...]
"""A Metric, followed by its label values."""


class MetricDelta:
    """Counter increments and histogram samples that are not yet aggregated."""

    __slots__ = ("counts", "samples")

    def __init__(self) -> None:
        self.counts: defaultdict[SeriesKey, int] = defaultdict(int)
        self.samples: defaultdict[SeriesKey, list[tuple[int, bytes]]] = defaultdict(list)
        """For each histogram series, the (value, trace id) pairs."""


def record_step_metrics(
    delta: MetricDelta, record: StepRecord, service: str, duration_ns: int | None, trace_id: bytes = b""
) -> None:
    """Add the step `record` to `delta`, unless it is suspended. For a model step, set `record.cost` first."""
    counts, step, outcome = delta.counts, record.step, record.outcome
    if outcome == "suspended":
        return
    agent = record.agent or UNKNOWN
    duration_key: SeriesKey
    if step == "model":
        model = record.model or record.response_model or UNKNOWN
        counts[definitions.MODEL_CALLS, service, agent, model, outcome, record.finish_reason or UNKNOWN] += 1
        if outcome == "skipped":
            return
        record_usage(delta, record, service)
        if record.time_to_first_chunk is not None:
            first_chunk_ns = round(record.time_to_first_chunk * NANOSECONDS_PER_SECOND)
            delta.samples[definitions.MODEL_TIME_TO_FIRST_CHUNK, service, model].append((first_chunk_ns, trace_id))
        duration_key = (definitions.MODEL_DURATION, service, model)
    elif step == "tool":
        tool = _get_tool_label(record)
        counts[definitions.TOOL_CALLS, service, agent, tool, outcome] += 1
        if duration_ns and record.permission_wait:
            duration_ns = max(0, duration_ns - round(record.permission_wait * NANOSECONDS_PER_SECOND))
        duration_key = (definitions.TOOL_DURATION, service, tool)
    elif step == "invocation":
        counts[definitions.INVOCATIONS, service, agent, record.origin, outcome] += 1
        duration_key = (definitions.INVOCATION_DURATION, service, agent, record.origin)
        duration_ns = record.get_total_duration_ns(duration_ns)
    elif step == "permission" and record.decision:
        tool = _get_tool_label(record)
        counts[
            definitions.PERMISSION_DECISIONS, service, tool, record.resource_kind, record.decision, record.decided_by
        ] += 1
        duration_key = (definitions.PERMISSION_WAIT, service, tool, record.decision)
        duration_ns = record.get_total_duration_ns(duration_ns)
    elif step == "task":
        counts[definitions.TASKS, service, record.task_kind or UNKNOWN, outcome] += 1
        duration_key = (definitions.TASK_DURATION, service, record.task_kind or UNKNOWN)
        duration_ns = record.get_total_duration_ns(duration_ns)
    else:
        if step == "artifact":
            _record_artifact_metrics(delta, record, service, agent, trace_id)
        return
    if duration_ns is not None:
        delta.samples[duration_key].append((duration_ns, trace_id))


def get_artifact_outcome(record: StepRecord) -> str:
    """Return the `outcome` label of the artifact step `record`: "ok", "missing" or "error"."""
    if record.outcome != "ok":
        return "error"
    return "missing" if record.missing else "ok"


def _get_tool_label(record: StepRecord) -> str:
    return UNKNOWN if record.is_unknown_tool else record.tool or UNKNOWN


def record_usage(delta: MetricDelta, record: StepRecord, service: str) -> None:
    """Add the tokens and cost of the model step `record` to `delta`."""
    agent, model = record.agent or UNKNOWN, record.model or record.response_model or UNKNOWN
    counts, tokens = delta.counts, definitions.MODEL_TOKENS
    plain_input, cache_read, cache_write, plain_output, reasoning = record.split_tokens()
    if record.input_tokens is not None:
        counts[tokens, service, agent, model, "input", "plain"] += plain_input
    if cache_read:
        counts[tokens, service, agent, model, "input", "cache_read"] += cache_read
    if cache_write:
        counts[tokens, service, agent, model, "input", "cache_write"] += cache_write
    if record.output_tokens is not None:
        counts[tokens, service, agent, model, "output", "plain"] += plain_output
    if reasoning:
        counts[tokens, service, agent, model, "output", "reasoning"] += reasoning
    if record.cost is None:
        counts[definitions.MODEL_UNPRICED_CALLS, service, agent, model] += 1
    elif record.cost or (record.input_tokens is not None and record.output_tokens is not None):
        counts[definitions.MODEL_COST, service, agent, model] += record.cost


def _record_artifact_metrics(delta: MetricDelta, record: StepRecord, service: str, agent: str, trace_id: bytes) -> None:
    outcome = get_artifact_outcome(record)
    delta.counts[definitions.ARTIFACT_OPERATIONS, service, agent, record.operation, record.scope, outcome] += 1
    if record.operation == "save" and outcome == "ok":
        if record.version is not None:
            delta.samples[definitions.ARTIFACT_VERSION, service, agent, record.scope].append((record.version, trace_id))
        if record.size is not None:
            delta.samples[definitions.ARTIFACT_SIZE, service, agent, record.scope].append((record.size, trace_id))
