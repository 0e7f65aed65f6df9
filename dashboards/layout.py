"""The layout and options that all dashboards share."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models.dashboard import (
    Dashboard,
    DashboardCursorSync,
    DashboardLinkType,
    Panel,
    VariableModel,
)

from dashboards import variables

_TAG = "adktrace"


def build_dashboard(
    name: str,
    title: str,
    description: str,
    panels: Sequence[Builder[Panel]],
    extra_variables: Sequence[Builder[VariableModel]] = (),
    refresh: str = "1m",
) -> Dashboard:
    """Build a dashboard whose `panels` fill the grid row by row. `extra_variables` defaults to service and agent."""
    dashboard_links = (
        dashboard.DashboardLink("adktrace").type(DashboardLinkType.DASHBOARDS).tags([_TAG]).keep_time(True)
    ).include_vars(True)
    # The SDK would collapse the links into a menu.
    dashboard_links.build().placement = None  # type: ignore[assignment]
    builder = (
        dashboard.Dashboard(f"adktrace / {title}")
        .uid(f"adktrace-{name}")
        .description(description)
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh(refresh)
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(dashboard_links)
        .variables(
            [
                variables.build_prometheus_variable(),
                *(
                    extra_variables
                    or (
                        variables.build_job_variable(),
                        variables.build_service_variable(),
                        variables.build_agent_variable(),
                    )
                ),
            ]
        )
    )
    for panel_id, panel in enumerate(panels, 1):
        panel.build().id_val = panel_id
        builder.with_panel(panel)
    return builder.build()
