"""Turns, errors, latency, cost and caching by version, or by another label that the sidecars expose."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from adktrace.metrics import definitions
from adktrace.metrics.definitions import LABEL_VALUE
from dashboards import variables
from dashboards.layout import build_dashboard
from dashboards.panels import COUNT, DOLLARS, RATIO, SECONDS, build_bar_chart, build_line_chart, build_ranking_panel
from dashboards.queries import QueryBuilder
from dashboards.variables import LABELS_RANGE as RANGE
from dashboards.variables import LABELS_STEP as STEP

_BY = f"service {LABEL_VALUE}"


def _build_quotient(numerator: str, denominator: str) -> str:
    # A release without errors has no series of them, and must show zero.
    return f"({numerator} or 0 * {denominator}) / ({denominator} > 0)"


def _build_measures(queries: QueryBuilder) -> list[tuple[str, str, str, str]]:
    """Return the title, description, query and unit of each measure."""

    def build_increase(metric: definitions.Metric, **labels: str) -> str:
        return queries.build_increase(metric, _BY, **labels)

    turns, tool_calls = build_increase(definitions.LABEL_TURNS), build_increase(definitions.LABEL_TOOL_CALLS)
    cached_tokens, input_tokens = (
        build_increase(definitions.LABEL_TOKENS, kind=kind) for kind in ("cache_read", "input")
    )
    return [
        (
            "Failed turns",
            "The share of turns that ended in an error.",
            _build_quotient(build_increase(definitions.LABEL_TURNS, outcome="error"), turns),
            RATIO,
        ),
        (
            "Turn duration, p95",
            "19 of 20 turns were quicker than this.",
            queries.build_quantile(0.95, definitions.LABEL_TURN_DURATION, _BY),
            SECONDS,
        ),
        (
            "Cost per turn",
            "Without the unpriced calls.",
            _build_quotient(build_increase(definitions.LABEL_COST), turns),
            DOLLARS,
        ),
        (
            "Model calls per turn",
            "Each retry is one.",
            _build_quotient(build_increase(definitions.LABEL_MODEL_CALLS), turns),
            COUNT,
        ),
        (
            "Cache hit rate",
            "The share of input tokens that came from the provider's cache.",
            _build_quotient(cached_tokens, input_tokens),
            RATIO,
        ),
        (
            "Failed tool calls",
            "The share of tool calls that ended in an error.",
            _build_quotient(build_increase(definitions.LABEL_TOOL_CALLS, outcome="error"), tool_calls),
            RATIO,
        ),
    ]


def build_board() -> Dashboard:
    panels = [
        build_ranking_panel(
            "Turns",
            "The sample sizes. The debugger's Compare page shows whether a difference is significant.",
            RANGE.build_increase(definitions.LABEL_TURNS, _BY),
        ),
        build_bar_chart(
            "Turns over time", "The progress of a rollout.", STEP.build_increase(definitions.LABEL_TURNS, _BY)
        ),
        build_ranking_panel(
            "Cost", "Without the unpriced calls.", RANGE.build_increase(definitions.LABEL_COST, _BY), DOLLARS
        ),
        *(build_ranking_panel(*measure, include_zero=True) for measure in _build_measures(RANGE)),
        *(build_line_chart(f"{title} over time", *arguments) for title, *arguments in _build_measures(STEP)),
    ]
    extra_variables = [
        variables.build_job_variable(),
        variables.build_service_variable(),
        variables.build_turn_label_variable(),
    ]
    return build_dashboard("releases", "Releases", "Did the release hurt, and whom?", panels, extra_variables)
