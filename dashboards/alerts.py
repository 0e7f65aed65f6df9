"""The alert rules. Each has a section of its name in docs/runbooks.md."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from adktrace.core.steps import DecidedBy
from adktrace.metrics import definitions
from adktrace.semconv.live_report import LOOP_BLOCKED, LOST, STALLED
from dashboards.queries import FORWARDING_LOSS_RESULTS, TRUNCATION_REASONS, LabelValues, QueryBuilder

_RECENT, _LAST_HOUR = QueryBuilder("10m"), QueryBuilder("1h")
_SERVICE = "{{ $labels.service }}"
_SIDECAR = "The sidecar at {{ $labels.instance }}"
_COUNT, _PERCENTAGE = '{{ printf "%.0f" $value }}', "{{ $value | humanizePercentage }}"
_DENYING_DECIDERS = tuple(decider for decider in get_args(DecidedBy) if decider not in ("timeout", "cancelled"))


class Alert(NamedTuple):
    name: str
    severity: Literal["critical", "warning"]
    expression: str
    summary: str
    pending_duration: str = "0m"


def _build_ratio_condition(
    limit: float,
    metric: definitions.Metric,
    numerator_labels: Mapping[str, LabelValues],
    by: str,
    **labels: LabelValues,
) -> str:
    # A minimum count keeps a single failure of a low-traffic service from exceeding the ratio.
    has_enough_events = f"{_RECENT.build_increase(metric, by, **labels, **numerator_labels)} >= 3"
    return f"{_RECENT.build_ratio(metric, numerator_labels, by, **labels)} > {limit} and {has_enough_events}"


_AGENTS = (
    Alert(
        "AdktraceTurnsFailing",
        "critical",
        _build_ratio_condition(0.05, definitions.INVOCATIONS, {"outcome": "error"}, "service", origin="turn"),
        f"{_PERCENTAGE} of the turns of {_SERVICE} failed in the last 10 minutes.",
        pending_duration="2m",
    ),
    Alert(
        "AdktraceToolFailing",
        "warning",
        _build_ratio_condition(0.25, definitions.TOOL_CALLS, {"outcome": "error"}, "service tool"),
        f"{_PERCENTAGE} of the calls to {{{{ $labels.tool }}}} in {_SERVICE} failed in the last 10 minutes.",
        pending_duration="2m",
    ),
    Alert(
        "AdktracePermissionDenied",
        "warning",
        _RECENT.build_increase(
            definitions.PERMISSION_DECISIONS, "service tool decided_by", outcome="denied", decided_by=_DENYING_DECIDERS
        )
        + " > 0",
        f"Requests of {{{{ $labels.tool }}}} in {_SERVICE} denied in the last 10 minutes: {_COUNT}.",
    ),
    Alert(
        "AdktracePromptTimedOut",
        "warning",
        f"{_RECENT.build_increase(definitions.PERMISSION_DECISIONS, 'service tool', decided_by='timeout')} > 0",
        f"Prompts of {{{{ $labels.tool }}}} in {_SERVICE} left unanswered in the last 10 minutes: {_COUNT}.",
    ),
    Alert(
        "AdktraceApprovalOverdue",
        "warning",
        f"{_RECENT.build_shared_gauge(definitions.OLDEST_PENDING_APPROVAL, 'service tool', 'max')} > 4 * 3600",
        f"A request of {{{{ $labels.tool }}}} in {_SERVICE} has waited {{{{ $value | humanizeDuration }}}}.",
        pending_duration="5m",
    ),
    Alert(
        "AdktraceApprovalBacklog",
        "warning",
        f"{_RECENT.build_shared_gauge(definitions.PENDING_APPROVALS, 'service')} > 50",
        f"{_COUNT} requests in {_SERVICE} are waiting for an answer.",
        pending_duration="15m",
    ),
    Alert(
        "AdktraceTurnStalled",
        "warning",
        f"{_RECENT.build_gauge(definitions.OPEN_STEPS, 'service instance', status=(STALLED, LOOP_BLOCKED))} > 0",
        f"{_SIDECAR} sees steps of {_SERVICE} that make no progress.",
        pending_duration="5m",
    ),
    Alert(
        "AdktraceTurnLost",
        "warning",
        f"{_RECENT.build_gauge(definitions.OPEN_STEPS, 'service instance', status=LOST)} > 0",
        f"{_SIDECAR} stopped receiving reports from a process of {_SERVICE} in the middle of a turn.",
        pending_duration="1m",
    ),
    Alert(
        "AdktraceCostBurn",
        "warning",
        f"{_LAST_HOUR.build_increase(definitions.MODEL_COST, 'service')} > 10",
        f'{_SERVICE} spent {{{{ printf "%.2f" $value }}}} US dollars on models in the last hour.',
    ),
    Alert(
        "AdktraceAnswersTruncated",
        "warning",
        _build_ratio_condition(0.05, definitions.MODEL_CALLS, {"finish_reason": TRUNCATION_REASONS}, "service model"),
        f"{_PERCENTAGE} of the answers of {{{{ $labels.model }}}} in {_SERVICE} were cut off in the last 10 minutes.",
        pending_duration="2m",
    ),
    Alert(
        "AdktraceFindings",
        "warning",
        f"{_RECENT.build_increase(definitions.FINDINGS, 'service kind')} >= 3"
        f" or {_RECENT.build_increase(definitions.FINDINGS, 'service kind', kind='tool_loop')} > 0",
        f"Turns of {_SERVICE} with the finding {{{{ $labels.kind }}}} in the last 10 minutes: {_COUNT}.",
    ),
    Alert(
        "AdktraceArtifactRewriteLoop",
        "warning",
        f"{_RECENT.build_count_above(50, definitions.ARTIFACT_VERSION, 'service agent')} >= 20",
        f"{{{{ $labels.agent }}}} in {_SERVICE} saved {_COUNT} versions above number 50 in the last 10 minutes.",
    ),
)

_BACKLOG = _RECENT.build_gauge(definitions.FORWARD_BACKLOG, "instance destination")
_FORWARDED = _RECENT.build_increase(definitions.FORWARDED_SPANS, "instance destination", result="sent")

_SIDECARS = (
    Alert(
        "AdktraceSpansRejected",
        "warning",
        f"{_RECENT.build_increase(definitions.SIDECAR_SPANS, 'instance', result='rejected')} > 0",
        f"{_SIDECAR} rejected spans in the last 10 minutes: {_COUNT}.",
    ),
    Alert(
        "AdktraceForwardingBacklog",
        "warning",
        f"{_BACKLOG} > 10000 or ({_BACKLOG} > 0 unless {_FORWARDED} > 0)",
        f"{_SIDECAR} has had spans waiting for {{{{ $labels.destination }}}} for 10 minutes.",
        pending_duration="10m",
    ),
    Alert(
        "AdktraceForwardingLostSpans",
        "warning",
        _RECENT.build_increase(definitions.FORWARDED_SPANS, "instance destination", result=FORWARDING_LOSS_RESULTS)
        + " > 0",
        f"{_SIDECAR} dropped spans for {{{{ $labels.destination }}}} in the last 10 minutes: {_COUNT}.",
    ),
    Alert(
        "AdktraceSidecarDown",
        "critical",
        f"max by (instance) {_RECENT.build_sidecar_up()} == 0",
        f"{_SIDECAR} fails its scrapes.",
        pending_duration="2m",
    ),
)


def build_rule_groups() -> dict[str, object]:
    groups = {"adktrace-agents": _AGENTS, "adktrace-sidecars": _SIDECARS}
    return {"groups": [{"name": name, "rules": list(map(_build_rule, alerts))} for name, alerts in groups.items()]}


def _build_rule(alert: Alert) -> dict[str, object]:
    return {
        "alert": alert.name,
        "for": alert.pending_duration,
        "labels": {"severity": alert.severity},
        "annotations": {"summary": alert.summary, "runbook": f"docs/runbooks.md#{alert.name.lower()}"},
        "expr": alert.expression,
    }
