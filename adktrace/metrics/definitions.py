"""The definition of every metric."""

import re
from dataclasses import dataclass
from typing import Literal

from adktrace.semconv import values


@dataclass(frozen=True, slots=True, eq=False)
class Metric:
    """The name, type, labels and buckets of one metric. Instances compare by identity."""

    name: str
    type: Literal["counter", "histogram", "gauge"]
    labels: tuple[str, ...]
    help: str
    buckets: tuple[float, ...] = ()
    scale: int = 1
    """Values are integer multiples of 1/scale, so that a sum does not depend on the order of its terms."""
    unbounded_labels: tuple[str, ...] = ()
    """The labels with user-defined values, which have a cardinality limit."""


def to_prometheus_name(key: str) -> str:
    """Return the Prometheus label name of the turn label `key`. An invalid or reserved name gets a prefix."""
    name = re.sub(r"\W", "_", key, flags=re.ASCII)
    return name if name[0].isalpha() and name not in _RESERVED_LABELS else f"label_{name}"


METRICS: dict[str, Metric] = {}

LABEL_VALUE = "KEY"
"""In a metric by turn label, this label is exposed under the name in `label`: `label="tenant",tenant="acme"`."""

_RESERVED_LABELS = ("service", "label", "outcome", "kind", "le", "retired", "job", "instance")
_UNBOUNDED_LABELS = (LABEL_VALUE, "service", "agent", "model", "tool", "finish_reason")
_SHORT_DURATION_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_LONG_DURATION_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 900, 3600)


def _define_metric(
    name: str,
    type: Literal["counter", "histogram", "gauge"],
    labels: str,
    help: str,
    buckets: tuple[float, ...] = (),
    scale: int = 1,
    extra_unbounded_label: str = "",
) -> Metric:
    label_names = tuple(labels.split())
    unbounded_labels = tuple(label for label in label_names if label in (*_UNBOUNDED_LABELS, extra_unbounded_label))
    metric = Metric(f"adktrace_{name}", type, label_names, help, buckets, scale, unbounded_labels)
    METRICS[metric.name] = metric
    return metric


INVOCATIONS = _define_metric("invocations_total", "counter", "service agent origin outcome", "Invocations that ended.")
INVOCATION_DURATION = _define_metric(
    "invocation_duration_seconds",
    "histogram",
    "service agent origin",
    "Duration of invocations.",
    _LONG_DURATION_BUCKETS,
    values.NANOSECONDS_PER_SECOND,
)
MODEL_CALLS = _define_metric(
    "model_calls_total",
    "counter",
    "service agent model outcome finish_reason",
    "Model calls. Each retry counts as one call.",
)
MODEL_TOKENS = _define_metric(
    "model_tokens_total", "counter", "service agent model direction kind", "Tokens. The kinds do not overlap."
)
MODEL_COST = _define_metric(
    "model_cost_usd_total",
    "counter",
    "service agent model",
    "The cost of the priced calls, in US dollars.",
    scale=values.PICODOLLARS_PER_DOLLAR,
)
MODEL_UNPRICED_CALLS = _define_metric(
    "model_unpriced_calls_total", "counter", "service agent model", "Calls whose price or token counts are unknown."
)
MODEL_DURATION = _define_metric(
    "model_duration_seconds",
    "histogram",
    "service model",
    "Duration of model calls.",
    _LONG_DURATION_BUCKETS,
    values.NANOSECONDS_PER_SECOND,
)
MODEL_TIME_TO_FIRST_CHUNK = _define_metric(
    "model_time_to_first_chunk_seconds",
    "histogram",
    "service model",
    "Time to the first chunk of streamed model calls.",
    _SHORT_DURATION_BUCKETS,
    values.NANOSECONDS_PER_SECOND,
)
TOOL_CALLS = _define_metric("tool_calls_total", "counter", "service agent tool outcome", "Tool calls.")
TOOL_DURATION = _define_metric(
    "tool_duration_seconds",
    "histogram",
    "service tool",
    "Duration of tool calls, excluding permission waits.",
    _SHORT_DURATION_BUCKETS,
    values.NANOSECONDS_PER_SECOND,
)
PERMISSION_DECISIONS = _define_metric(
    "permission_decisions_total",
    "counter",
    "service tool resource_kind outcome decided_by",
    "Permission requests that were allowed, denied or cancelled.",
)
PERMISSION_WAIT = _define_metric(
    "permission_wait_seconds",
    "histogram",
    "service tool outcome",
    "Time from a permission request to its decision or cancellation.",
    _SHORT_DURATION_BUCKETS,
    values.NANOSECONDS_PER_SECOND,
)
ARTIFACT_OPERATIONS = _define_metric(
    "artifact_operations_total", "counter", "service agent operation scope outcome", "Operations on artifacts."
)
ARTIFACT_VERSION = _define_metric(
    "artifact_version",
    "histogram",
    "service agent scope",
    "The version numbers that were saved.",
    (0, 1, 2, 5, 10, 20, 50, 100, 500, 1000),
)
ARTIFACT_SIZE = _define_metric(
    "artifact_size_bytes",
    "histogram",
    "service agent scope",
    "The sizes of the versions that were saved.",
    tuple(4**power for power in range(4, 16)),
)
TASKS = _define_metric(
    "tasks_total", "counter", "service kind outcome", "Background tasks that ended.", extra_unbounded_label="kind"
)
TASK_DURATION = _define_metric(
    "task_duration_seconds",
    "histogram",
    "service kind",
    "Duration of background tasks.",
    _LONG_DURATION_BUCKETS,
    values.NANOSECONDS_PER_SECOND,
    extra_unbounded_label="kind",
)
FINDINGS = _define_metric("findings_total", "counter", "service agent kind", "Turns that have a finding of this kind.")
SCORES = _define_metric(
    "scores_total", "counter", "service score", "Turns that have this score.", extra_unbounded_label="score"
)
SCORE_CHANGES = _define_metric(
    "score_changes_total",
    "counter",
    "service score direction",
    "Changes to the sum of the newest values of a score. The sum is `increase` minus `decrease`.",
    scale=10**6,
    extra_unbounded_label="score",
)
LABEL_TURNS = _define_metric(
    "label_turns_total", "counter", "service label KEY outcome", "Turns that ended, by version and each --metric-label."
)
LABEL_TURN_DURATION = _define_metric(
    "label_turn_duration_seconds",
    "histogram",
    "service label KEY",
    "Duration of turns, by label.",
    _LONG_DURATION_BUCKETS,
    values.NANOSECONDS_PER_SECOND,
)
LABEL_MODEL_CALLS = _define_metric("label_model_calls_total", "counter", "service label KEY", "Model calls, by label.")
LABEL_COST = _define_metric(
    "label_cost_usd_total",
    "counter",
    "service label KEY",
    "The cost of the priced calls in US dollars, by label.",
    scale=values.PICODOLLARS_PER_DOLLAR,
)
LABEL_TOKENS = _define_metric(
    "label_tokens_total",
    "counter",
    "service label KEY kind",
    "Tokens, by label. The kinds are input, output, and cache_read, which is a part of input.",
)
LABEL_TOOL_CALLS = _define_metric(
    "label_tool_calls_total",
    "counter",
    "service label KEY outcome",
    "Tool calls, by label. The outcome is error or other.",
)
OPEN_STEPS = _define_metric(
    "open_steps", "gauge", "service step status", "Steps that have been open for over a second."
)
OLDEST_OPEN_STEP = _define_metric(
    "oldest_open_step_seconds", "gauge", "service step status", "The oldest open step's age."
)
PENDING_APPROVALS = _define_metric(
    "pending_approvals",
    "gauge",
    "service tool",
    "Unanswered requests of suspended turns and tasks. Every instance reports all of them: aggregate with max.",
)
OLDEST_PENDING_APPROVAL = _define_metric(
    "oldest_pending_approval_seconds", "gauge", "service tool", "The age of the oldest unanswered request."
)
NEW_TOTALS_SECONDS = 600
NEW_TOTALS = _define_metric(
    "new_totals",
    "gauge",
    "started_at",
    "Present for 10 minutes after the totals start from zero at the Unix time started_at. It increases with them.",
)
SIDECAR_SPANS = _define_metric("sidecar_spans_total", "counter", "result", "Spans that the sidecar received.")
FORWARDED_SPANS = _define_metric(
    "sidecar_forwarded_spans_total", "counter", "destination result", "Spans whose forwarding has finished, by result."
)
FORWARD_BACKLOG = _define_metric(
    "sidecar_forward_backlog_spans", "gauge", "destination", "Stored spans that are not yet forwarded."
)

SERVER_SPANS = _define_metric(
    "server_spans_total", "counter", "result", "Spans that a server replica received since it started, with duplicates."
)
SERVER_RETRIES = _define_metric(
    "server_retried_requests_total", "counter", "", "Trace requests that a server replica told the sender to retry."
)
SERVER_SAMPLED_SIDECARS = _define_metric(
    "server_sampled_sidecars", "gauge", "", "Sidecars that forwarded only a sample within a server's retention period."
)
SERVER_METRICS = (SERVER_SPANS, SERVER_RETRIES, SERVER_SAMPLED_SIDECARS)
"""Only a server has these, and it has no others."""
