"""The dashboards' variables, and the queries that follow them."""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import VariableHide, VariableOption, VariableRefresh, VariableSort

from adktrace.metrics import definitions
from dashboards.queries import QueryBuilder

PROMETHEUS = DataSourceRef("prometheus", "${datasource}")
JAEGER = DataSourceRef("jaeger", "${jaeger}")

_UP = 'up{job=~"$job"}'
_AGENTS, _SIDECARS = {"service": "$service", "agent": "$agent"}, {"instance": "$instance"}

RANGE, STEP = QueryBuilder("$__range", _UP, _AGENTS), QueryBuilder("$__interval", _UP, _AGENTS)
SIDECARS_RANGE, SIDECARS_STEP = QueryBuilder("$__range", _UP, _SIDECARS), QueryBuilder("$__interval", _UP, _SIDECARS)
_LABELS = {"service": "$service", "label": "$label"}
LABELS_RANGE, LABELS_STEP = QueryBuilder("$__range", _UP, _LABELS), QueryBuilder("$__interval", _UP, _LABELS)

_ALL = VariableOption(text="All", value="$__all")
_WITH_AGENT = (
    definitions.INVOCATIONS,
    definitions.MODEL_CALLS,
    definitions.TOOL_CALLS,
    definitions.ARTIFACT_OPERATIONS,
)


def build_prometheus_variable() -> dashboard.DatasourceVariable:
    return dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")


def build_jaeger_variable() -> dashboard.DatasourceVariable:
    return dashboard.DatasourceVariable("jaeger").label("Jaeger").type("jaeger")


def build_job_variable() -> dashboard.QueryVariable:
    """Build the hidden variable that limits `up` to our jobs. Its All value is the list, not a wildcard."""
    return _enable_multi_select(_build_label_variable("job", *_WITH_AGENT, definitions.SIDECAR_SPANS)).hide(
        VariableHide.HIDE_VARIABLE
    )


def build_single_service_variable() -> dashboard.QueryVariable:
    return _build_label_variable("service", *_WITH_AGENT, definitions.OPEN_STEPS)


def build_service_variable() -> dashboard.QueryVariable:
    return _enable_multi_select(build_single_service_variable()).all_value(".*")


def build_agent_variable() -> dashboard.QueryVariable:
    return _enable_multi_select(
        _build_label_variable("agent", *_WITH_AGENT, extra_matchers=', service=~"$service"')
    ).all_value(".*")


def build_instance_variable() -> dashboard.QueryVariable:
    return _enable_multi_select(_build_label_variable("instance", definitions.SIDECAR_SPANS)).all_value(".*")


def build_turn_label_variable() -> dashboard.QueryVariable:
    """Build the variable that selects `version` or one of the sidecars' --metric-label keys."""
    variable = _build_label_variable("label", definitions.LABEL_TURNS)
    return variable.current(VariableOption(text="version", value="version"))


def build_text_variable(name: str, label: str, description: str, default: str = "") -> dashboard.TextBoxVariable:
    box = dashboard.TextBoxVariable(name).label(label).description(description)
    return box.default_value(default).current(VariableOption(text=default, value=default))


def _build_label_variable(
    label: str, *metrics: definitions.Metric, extra_matchers: str = ""
) -> dashboard.QueryVariable:
    names = "|".join(metric.name for metric in metrics)
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(PROMETHEUS)
        .query(f'label_values({{__name__=~"{names}"{extra_matchers}}}, {label})')
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
    )


def _enable_multi_select(variable: dashboard.QueryVariable) -> dashboard.QueryVariable:
    return variable.multi(True).include_all(True).current(_ALL)
