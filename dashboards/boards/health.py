"""What the sidecars take in and pass on."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from adktrace.metrics import definitions
from dashboards import variables
from dashboards.layout import build_dashboard
from dashboards.panels import SECONDS, build_bar_chart, build_line_chart, build_stat_panel
from dashboards.queries import FORWARDING_LOSS_RESULTS
from dashboards.variables import SIDECARS_RANGE as RANGE
from dashboards.variables import SIDECARS_STEP as STEP


def build_board() -> Dashboard:
    up = RANGE.build_sidecar_up()
    panels = [
        build_stat_panel("Sidecars up", "Sidecars that answered their latest scrape.", f"sum({up})"),
        build_stat_panel(
            "Sidecars down", "Sidecars that did not answer their latest scrape.", f"sum(1 - {up})", red_threshold=1
        ),
        build_stat_panel(
            "Spans accepted",
            "Stored and counted.",
            RANGE.build_increase_or_zero(definitions.SIDECAR_SPANS, result="accepted"),
        ),
        build_stat_panel(
            "Spans rejected",
            "They had no valid trace id or span id.",
            RANGE.build_increase_or_zero(definitions.SIDECAR_SPANS, result="rejected"),
            red_threshold=1,
        ),
        build_stat_panel(
            "Backlog now",
            "Stored spans that wait to be forwarded.",
            RANGE.build_gauge(definitions.FORWARD_BACKLOG),
            red_threshold=10_000,
        ),
        build_stat_panel(
            "Lost in forwarding",
            "Spans that a destination rejected permanently, or that retention deleted before they were sent.",
            RANGE.build_increase_or_zero(definitions.FORWARDED_SPANS, result=FORWARDING_LOSS_RESULTS),
            red_threshold=1,
        ),
        build_bar_chart(
            "Spans by result",
            "A duplicate is a retry, and counts only here.",
            STEP.build_increase(definitions.SIDECAR_SPANS, "result"),
        ),
        build_bar_chart(
            "Spans by sidecar",
            "Accepted spans.",
            STEP.build_increase(definitions.SIDECAR_SPANS, "instance", result="accepted"),
        ),
        build_bar_chart(
            "Forwarded spans",
            "What became of each span.",
            STEP.build_increase(definitions.FORWARDED_SPANS, "destination result"),
        ),
        build_line_chart(
            "Backlog",
            "Stored spans that waited to be forwarded.",
            STEP.build_peak(definitions.FORWARD_BACKLOG, "destination"),
        ),
        build_line_chart(
            "Scrape duration",
            "It grows with the number of series, and when a sidecar is short of CPU.",
            f"max by (instance) (scrape_duration_seconds and {up})",
            SECONDS,
        ),
        build_line_chart(
            "Series served",
            "What each sidecar costs Prometheus. The sidecar's --max-label-values bounds it.",
            f"max by (instance) (scrape_samples_scraped and {up})",
        ),
        build_line_chart(
            "Server: spans per second",
            "Received by all replicas of adktrace server, with duplicates.",
            f"sum by (result) (rate({definitions.SERVER_SPANS.name}[5m]))",
        ),
        build_line_chart(
            "Server: retried requests per second",
            "The server could not store them, usually because ClickHouse was unavailable.",
            f"sum by (instance) (rate({definitions.SERVER_RETRIES.name}[5m]))",
        ),
        build_line_chart(
            "Server: sidecars that sample",
            "Unless this is zero, the server's totals omit turns.",
            f"max({definitions.SERVER_SAMPLED_SIDECARS.name})",
        ),
    ]
    extra_variables = [variables.build_job_variable(), variables.build_instance_variable()]
    return build_dashboard(
        "health", "Sidecar health", "Are spans arriving, and being passed on?", panels, extra_variables
    )
