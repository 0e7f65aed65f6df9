"""Tool failures, permission decisions and the time spent waiting for them."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from adktrace.metrics import definitions
from dashboards.layout import build_dashboard
from dashboards.panels import RATIO, SECONDS, build_bar_chart, build_line_chart, build_ranking_panel, build_stat_panel
from dashboards.variables import RANGE, STEP


def build_board() -> Dashboard:
    decisions = definitions.PERMISSION_DECISIONS
    panels = [
        build_stat_panel(
            "Tool calls", "Calls that ended in the range.", RANGE.build_increase_or_zero(definitions.TOOL_CALLS)
        ),
        build_stat_panel(
            "Failed calls",
            "The tool raised, returned an error, was unknown or got invalid arguments.",
            RANGE.build_increase_or_zero(definitions.TOOL_CALLS, outcome="error"),
            red_threshold=1,
        ),
        build_stat_panel(
            "Permission requests", "Cancelled requests included.", RANGE.build_increase_or_zero(decisions)
        ),
        build_stat_panel("Denials", "Timeouts included.", RANGE.build_increase_or_zero(decisions, outcome="denied")),
        build_stat_panel(
            "Prompts timed out",
            "Nobody answered in time, so the request was denied.",
            RANGE.build_increase_or_zero(decisions, decided_by="timeout"),
            red_threshold=1,
        ),
        build_stat_panel(
            "Time spent waiting",
            "All waits for permission, added up.",
            RANGE.build_sum(definitions.PERMISSION_WAIT),
            SECONDS,
        ),
        build_bar_chart(
            "Calls by outcome",
            "Denied means that a permission was refused.",
            STEP.build_increase(definitions.TOOL_CALLS, "outcome"),
        ),
        build_bar_chart(
            "Failures by tool",
            "Names that the model made up show as unknown.",
            STEP.build_increase(definitions.TOOL_CALLS, "tool", outcome="error"),
        ),
        build_ranking_panel(
            "Failure rate by tool",
            "The share of each tool's calls that failed.",
            RANGE.build_ratio(definitions.TOOL_CALLS, {"outcome": "error"}, "tool"),
            RATIO,
        ),
        build_bar_chart(
            "Decisions by who decided",
            "The answer, and what gave it.",
            STEP.build_increase(decisions, "outcome decided_by"),
        ),
        build_bar_chart(
            "Denials by tool", "The tool that asked.", STEP.build_increase(decisions, "tool", outcome="denied")
        ),
        build_ranking_panel(
            "What was denied",
            "By tool, kind of resource and who decided. The debugger names the resource.",
            RANGE.build_increase(decisions, "tool resource_kind decided_by", outcome="denied"),
        ),
        build_line_chart(
            "Tool duration, p95",
            "Without waits for permission.",
            STEP.build_quantile(0.95, definitions.TOOL_DURATION, "tool"),
            SECONDS,
        ).span(12),
        build_line_chart(
            "Wait for permission, p95",
            "From the request to its decision, by tool.",
            STEP.build_quantile(0.95, definitions.PERMISSION_WAIT, "tool"),
            SECONDS,
        ).span(12),
        build_line_chart(
            "Pending approvals",
            "Unanswered requests of suspended turns and tasks, by tool.",
            STEP.build_shared_gauge(definitions.PENDING_APPROVALS, "tool"),
        ).span(12),
        build_line_chart(
            "Oldest pending approval",
            "The debugger's Permissions page lists the requests.",
            STEP.build_shared_gauge(definitions.OLDEST_PENDING_APPROVAL, "tool", "max"),
            SECONDS,
        ).span(12),
    ]
    return build_dashboard("tools", "Tools and permissions", "Which tools fail, and who allows or denies what?", panels)
