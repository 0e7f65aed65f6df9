"""Artifact versions, sizes and misses, and background tasks."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from adktrace.metrics import definitions
from dashboards.layout import build_dashboard
from dashboards.panels import BYTES, SECONDS, build_bar_chart, build_line_chart, build_ranking_panel, build_stat_panel
from dashboards.variables import RANGE, STEP


def build_board() -> Dashboard:
    operations = definitions.ARTIFACT_OPERATIONS
    panels = [
        build_stat_panel(
            "Versions saved",
            "Saves that succeeded.",
            RANGE.build_increase_or_zero(operations, operation="save", outcome="ok"),
        ),
        build_stat_panel(
            "Bytes saved", "The sizes of those versions, added up.", RANGE.build_sum(definitions.ARTIFACT_SIZE), BYTES
        ),
        build_stat_panel(
            "Misses",
            "The artifact or version did not exist.",
            RANGE.build_increase_or_zero(operations, outcome="missing"),
        ),
        build_stat_panel(
            "Failed operations",
            "The artifact service raised, or the operation was cancelled.",
            RANGE.build_increase_or_zero(operations, outcome="error"),
            red_threshold=1,
        ),
        build_stat_panel(
            "Tasks", "Background tasks that ended in the range.", RANGE.build_increase_or_zero(definitions.TASKS)
        ),
        build_stat_panel(
            "Failed tasks",
            "Tasks that ended in an error.",
            RANGE.build_increase_or_zero(definitions.TASKS, outcome="error"),
            red_threshold=1,
        ),
        build_bar_chart(
            "Operations", "What was asked, and how it ended.", STEP.build_increase(operations, "operation outcome")
        ),
        build_line_chart(
            "Version saved, p95",
            "Versions count from 0. A steep climb is an artifact that is rewritten in a loop.",
            STEP.build_quantile(0.95, definitions.ARTIFACT_VERSION, "agent"),
        ),
        build_line_chart(
            "Size saved, p95",
            "The size of one version.",
            STEP.build_quantile(0.95, definitions.ARTIFACT_SIZE, "agent"),
            BYTES,
        ),
        build_ranking_panel(
            "Misses by agent",
            "Who asked for what did not exist, and in which scope.",
            RANGE.build_increase(operations, "agent scope", outcome="missing"),
        ),
        build_bar_chart(
            "Tasks by kind", "How tasks of each kind ended.", STEP.build_increase(definitions.TASKS, "kind outcome")
        ),
        build_line_chart(
            "Task duration, p95",
            "How long tasks ran.",
            STEP.build_quantile(0.95, definitions.TASK_DURATION, "kind"),
            SECONDS,
        ),
    ]
    return build_dashboard(
        "artifacts", "Artifacts and tasks", "What do agents save, miss and run in the background?", panels
    )
