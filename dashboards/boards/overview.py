"""Turns, errors, latency, cost and what is open now."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from adktrace.metrics import definitions
from adktrace.semconv.live_report import LOOP_BLOCKED, LOST, REPORTED_STATUSES, STALLED
from dashboards.layout import build_dashboard
from dashboards.panels import (
    DOLLARS,
    RATIO,
    SECONDS,
    build_bar_chart,
    build_line_chart,
    build_ranking_panel,
    build_stat_panel,
)
from dashboards.variables import RANGE, STEP


def _build_mean_score_query() -> str:
    increase, decrease = (
        STEP.build_increase(definitions.SCORE_CHANGES, "score", direction=direction)
        for direction in ("increase", "decrease")
    )
    return f"({increase} - {decrease}) / ({STEP.build_increase(definitions.SCORES, 'score')} > 0)"


def build_board() -> Dashboard:
    panels = [
        build_stat_panel(
            "Turns",
            "Turns that ended in the range.",
            RANGE.build_increase_or_zero(definitions.INVOCATIONS, origin="turn"),
        ),
        build_stat_panel(
            "Failed turns",
            "The share of turns that ended in an error.",
            RANGE.build_ratio(definitions.INVOCATIONS, {"outcome": "error"}, origin="turn"),
            RATIO,
            red_threshold=0.05,
        ),
        build_stat_panel(
            "Turn duration, p95",
            "19 of 20 turns were quicker than this. Estimated from buckets.",
            RANGE.build_quantile(0.95, definitions.INVOCATION_DURATION, origin="turn"),
            SECONDS,
        ),
        build_stat_panel(
            "Cost",
            "Model calls at list prices, without the unpriced ones.",
            RANGE.build_increase(definitions.MODEL_COST),
            DOLLARS,
        ),
        build_stat_panel(
            "Unpriced calls",
            "Model calls that Cost leaves out, because their price or token counts are unknown.",
            RANGE.build_increase_or_zero(definitions.MODEL_UNPRICED_CALLS),
        ),
        build_stat_panel(
            "Denials",
            "Permission requests that were denied.",
            RANGE.build_increase_or_zero(definitions.PERMISSION_DECISIONS, outcome="denied"),
        ),
        build_bar_chart(
            "Turns by outcome",
            "How turns ended.",
            STEP.build_increase(definitions.INVOCATIONS, "outcome", origin="turn"),
        ),
        build_line_chart(
            "Turn duration by agent, p95",
            "By the agent that the turn started with.",
            STEP.build_quantile(0.95, definitions.INVOCATION_DURATION, "agent", origin="turn"),
            SECONDS,
        ),
        build_bar_chart(
            "Cost by service",
            "Model calls at list prices.",
            STEP.build_increase(definitions.MODEL_COST, "service"),
            DOLLARS,
        ),
        build_ranking_panel(
            "Failed invocations by agent",
            "Turns, agents called as tools and background tasks that ended in an error.",
            RANGE.build_increase(definitions.INVOCATIONS, "agent origin", outcome="error"),
        ),
        build_line_chart(
            "Turn duration by agent, median",
            "By the agent that the turn started with.",
            STEP.build_quantile(0.5, definitions.INVOCATION_DURATION, "agent", origin="turn"),
            SECONDS,
        ),
        build_ranking_panel(
            "Cost by agent",
            "By the agent that called the model.",
            RANGE.build_increase(definitions.MODEL_COST, "agent"),
            DOLLARS,
        ),
        build_stat_panel(
            "Open now",
            "Invocations that have been under way for over a second.",
            RANGE.build_gauge_or_zero(definitions.OPEN_STEPS, step="invocation", status=REPORTED_STATUSES),
        ).height(8),
        build_stat_panel(
            "Stuck now",
            "Invocations that make no progress, or whose process stopped reporting. The debugger has details.",
            RANGE.build_gauge_or_zero(definitions.OPEN_STEPS, step="invocation", status=(STALLED, LOOP_BLOCKED, LOST)),
            red_threshold=1,
        ).height(8),
        build_line_chart(
            "Open steps",
            "Steps of every kind that were open for over a second.",
            STEP.build_peak(definitions.OPEN_STEPS, "status"),
        ),
        build_line_chart(
            "Oldest open step",
            "Its age, by kind of step.",
            STEP.build_peak(definitions.OLDEST_OPEN_STEP, "step", "max"),
            SECONDS,
        ),
        build_bar_chart(
            "Findings",
            "Turns with each kind of finding. The debugger has the evidence.",
            STEP.build_increase(definitions.FINDINGS, "kind"),
        ),
        build_bar_chart(
            "Scored turns", "Turns that received each score.", STEP.build_increase(definitions.SCORES, "score")
        ),
        build_line_chart(
            "Mean score", "The mean of the newest value of each scored turn.", _build_mean_score_query()
        ).min(None),  # type: ignore[arg-type]  # None unsets the minimum, as a score may be negative.
    ]
    return build_dashboard("overview", "Overview", "Are the agents healthy, and what do they cost?", panels)
