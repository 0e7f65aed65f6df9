"""Panel builders."""

import re

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models.dashboard import DynamicConfigValue, FieldColorModeId, Threshold, ThresholdsMode

from dashboards.variables import PROMETHEUS

COUNT, RATIO, SECONDS, DOLLARS, BYTES = "locale", "percentunit", "s", "currencyUSD", "bytes"

_EMPTY_PANEL_TEXT = "None recorded"
_OUTCOME_LABELS = ("outcome", "result", "status")
_OUTCOME_COLORS = {
    "green": "ok|allowed|accepted|sent|running",
    "red": "error|rejected|refused|expired|lost",
    "orange": "denied|missing|stalled|loop_blocked",
}


def build_stat_panel(
    title: str, description: str, query: str, unit: str = COUNT, red_threshold: float | None = None
) -> stat.Panel:
    """Build a panel that shows one number, in red from `red_threshold` up."""
    steps = [Threshold(None, "text"), *([] if red_threshold is None else [Threshold(red_threshold, "red")])]
    return (
        _apply_common_options(stat.Panel(), title, description, query, unit)
        .with_target(_build_target(query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(style.BigValueGraphMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .no_value("-")
        .span(4)
        .height(4)
    )


def build_ranking_panel(
    title: str, description: str, query: str, unit: str = COUNT, include_zero: bool = False
) -> bargauge.Panel:
    """Build a bar gauge of the ten largest series of `query` over the whole range."""
    legend = _format_legend(query)
    # Grafana cannot look up a label whose name is a variable.
    display_name = (
        "${__field.labels.__values}" if "$" in legend else re.sub(r"{{(\w+)}}", r"${__field.labels.\1}", legend)
    )
    return (
        _apply_common_options(bargauge.Panel(), title, description, query, unit)
        .with_target(_build_target(f"sort_desc(topk(10, ({query}) {'>=' if include_zero else '>'} 0))").instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        # Grafana hides the name of a single bar unless a display name is set.
        .display_name(display_name)
        .orientation(style.VizOrientation.HORIZONTAL)
        .display_mode(style.BarGaugeDisplayMode.BASIC)
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.FIXED).fixed_color("blue"))
    )


def build_bar_chart(title: str, description: str, query: str, unit: str = COUNT) -> timeseries.Panel:
    """Build a stacked bar for each interval. Intervals do not overlap, so the legend can sum them."""
    return (
        _build_time_series(title, description, query, unit, "sum")
        .with_target(_build_target(f"({query}) > 0").range())
        .draw_style(style.GraphDrawStyle.BARS)
        .bar_alignment(style.BarAlignment.BEFORE)
        .fill_opacity(80)
        .show_points(style.VisibilityMode.NEVER)
        .stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
    )


def build_line_chart(title: str, description: str, query: str, unit: str = COUNT) -> timeseries.Panel:
    """Build a line chart of `query`, with exemplars if it is a quantile."""
    exemplars = query.startswith("histogram_quantile")
    if exemplars:
        description += " Estimated from buckets. Each diamond leads to a trace."
    return (
        _build_time_series(title, description, query, unit, "max")
        .with_target(_build_target(query).range().exemplar(exemplars))
        # An isolated sample would be invisible without a point.
        .show_points(style.VisibilityMode.ALWAYS)
        .point_size(4)
    )


def _build_time_series(title: str, description: str, query: str, unit: str, legend_reducer: str) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    panel = (
        _apply_common_options(timeseries.Panel(), title, description, query, unit)
        .interval("1m")
        .max_data_points(120)
        .legend(legend.placement(style.LegendPlacement.BOTTOM).calcs([legend_reducer]))
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING))
    )
    _apply_outcome_colors(panel, query)
    return panel


def _apply_outcome_colors(panel: timeseries.Panel, query: str) -> None:
    """Color each series by its outcome. The default palette starts with green, whatever the series means."""
    labels = _parse_grouping_labels(query)
    if not set(labels).isdisjoint(_OUTCOME_LABELS):
        panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.SHADES).fixed_color("blue"))
        # Shades distinguish the series that share an outcome.
        mode = FieldColorModeId.SHADES if len(labels) > 1 else FieldColorModeId.FIXED
        for color, names in _OUTCOME_COLORS.items():
            # An override matches the whole legend text.
            pattern = " / ".join(f"({names})" if label in _OUTCOME_LABELS else ".*" for label in labels)
            panel.override_by_regexp(f"^{pattern}$", [DynamicConfigValue("color", {"mode": mode, "fixedColor": color})])
    else:
        for color, names in _OUTCOME_COLORS.items():
            if color != "green" and re.search(f'outcome="({names})"', query):
                panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.SHADES).fixed_color(color))


def _apply_common_options[PanelBuilder: (stat.Panel, timeseries.Panel, bargauge.Panel)](
    panel: PanelBuilder, title: str, description: str, query: str, unit: str
) -> PanelBuilder:
    if "$service" in query and "$agent" not in query:
        description += " Covers all agents."
    panel.title(title).description(description).datasource(PROMETHEUS).unit(unit).min(0).span(8).height(8)
    # A query for failures returns nothing on a healthy fleet, which Grafana would report as "No data".
    return panel.no_value(_EMPTY_PANEL_TEXT)


def _build_target(query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id("A").datasource(PROMETHEUS).expr(query).legend_format(_format_legend(query))


def _format_legend(query: str) -> str:
    return " / ".join("{{" + label + "}}" for label in _parse_grouping_labels(query)) or "all"


def _parse_grouping_labels(query: str) -> list[str]:
    outermost = re.search(r"(?:sum|max) by \((.*?)\)", query)
    return [label for label in outermost[1].split(", ") if label != "le"] if outermost else []
