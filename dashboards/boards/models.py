"""Tokens, cost, caching, finish reasons and latency of model calls."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from adktrace.metrics import definitions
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
from dashboards.queries import TRUNCATION_REASONS
from dashboards.variables import RANGE, STEP

_CACHED = {"kind": "cache_read"}


def build_board() -> Dashboard:
    panels = [
        build_stat_panel(
            "Model calls",
            "Each retry is one, and so is a call that a callback answered.",
            RANGE.build_increase_or_zero(definitions.MODEL_CALLS),
        ),
        build_stat_panel(
            "Input tokens", "Cached ones included.", RANGE.build_increase(definitions.MODEL_TOKENS, direction="input")
        ),
        build_stat_panel(
            "Output tokens", "Reasoning included.", RANGE.build_increase(definitions.MODEL_TOKENS, direction="output")
        ),
        build_stat_panel(
            "Cost", "At list prices, without the unpriced calls.", RANGE.build_increase(definitions.MODEL_COST), DOLLARS
        ),
        build_stat_panel(
            "Cache hit rate",
            "The share of input tokens that came from the provider's cache.",
            RANGE.build_ratio(definitions.MODEL_TOKENS, _CACHED, direction="input"),
            RATIO,
        ),
        build_stat_panel(
            "Truncated answers",
            "Answers that were cut off at the limit on output tokens.",
            RANGE.build_increase_or_zero(definitions.MODEL_CALLS, finish_reason=TRUNCATION_REASONS),
            red_threshold=1,
        ),
        build_bar_chart(
            "Tokens by kind",
            "The kinds do not overlap.",
            STEP.build_increase(definitions.MODEL_TOKENS, "direction kind"),
        ),
        build_bar_chart(
            "Cost by model", "At list prices.", STEP.build_increase(definitions.MODEL_COST, "model"), DOLLARS
        ),
        build_ranking_panel(
            "Unpriced calls by model",
            "Calls that no cost includes, because their price or token counts are unknown.",
            RANGE.build_increase(definitions.MODEL_UNPRICED_CALLS, "model"),
        ),
        build_bar_chart(
            "Calls by outcome",
            "Skipped means that a callback answered.",
            STEP.build_increase(definitions.MODEL_CALLS, "outcome"),
        ),
        build_bar_chart(
            "Finish reasons",
            "Why the model stopped, in calls that succeeded.",
            STEP.build_increase(definitions.MODEL_CALLS, "finish_reason", outcome="ok"),
        ),
        build_ranking_panel(
            "Failed calls by model",
            "Each failed attempt.",
            RANGE.build_increase(definitions.MODEL_CALLS, "model", outcome="error"),
        ),
        build_line_chart(
            "Call duration, p95",
            "To the end of the answer.",
            STEP.build_quantile(0.95, definitions.MODEL_DURATION, "model"),
            SECONDS,
        ),
        build_line_chart(
            "Time to first chunk, p95",
            "How long streamed calls took to start answering.",
            STEP.build_quantile(0.95, definitions.MODEL_TIME_TO_FIRST_CHUNK, "model"),
            SECONDS,
        ),
        build_line_chart(
            "Cache hit rate by model",
            "The share of input tokens that came from the provider's cache.",
            STEP.build_ratio(definitions.MODEL_TOKENS, _CACHED, "model", direction="input"),
            RATIO,
        ),
    ]
    return build_dashboard("models", "Models", "What do model calls use, cost and take?", panels)
