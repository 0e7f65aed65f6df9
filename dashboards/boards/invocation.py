"""From a turn's or an invocation's id to its trace in Jaeger."""

from urllib.parse import quote

from grafana_foundation_sdk.builders import dashboard, table, text
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models.dashboard import Dashboard, DynamicConfigValue
from grafana_foundation_sdk.models.text import TextMode

from adktrace.semconv import attributes
from dashboards import variables
from dashboards.layout import build_dashboard
from dashboards.variables import JAEGER

_SHOW_TRACE_URL = (
    "/d/${__dashboard.uid}?${__url_time_range}&${datasource:queryparam}&${jaeger:queryparam}&${service:queryparam}"
    "&${debugger:queryparam}&${jaeger_ui:queryparam}&${id:queryparam}&var-trace=${__value.raw}"
)


def _build_jaeger_search_url(attribute: str) -> str:
    """Return the URL of a search in Jaeger's own UI, which does not depend on the endpoints that Grafana calls."""
    tags = quote(f'{{"{attribute}":"') + "${id:percentencode}" + quote('"}')
    period = "lookback=custom&start=${__from}000&end=${__to}000"
    return f"${{jaeger_ui:raw}}/search?service=${{service:percentencode}}&{period}&tags={tags}"


_GUIDE = f"""\
Choose the service, and paste a turn id or an invocation id into **Id**. Then click a trace id to show it below.

In the debugger: [this id](${{debugger:raw}}/turns/${{id:percentencode}}), \
[the trace below](${{debugger:raw}}/turns/${{trace:percentencode}}).

With Jaeger later than 2.20, the tables cannot search. Search in Jaeger for \
[this turn]({_build_jaeger_search_url(attributes.TURN_ID)}) or \
[this invocation]({_build_jaeger_search_url(attributes.INVOCATION_ID)})."""


class _JaegerQuery(Dataquery, Builder[Dataquery]):
    """The SDK has no builder for Jaeger. Without a `queryType`, `query` is a trace id."""

    def __init__(self, **fields: object) -> None:
        self._fields = fields

    def build(self) -> Dataquery:
        return self

    def to_json(self) -> dict[str, object]:
        return {"refId": "A", "datasource": JAEGER, **self._fields}


def build_board(debugger_url: str = "http://localhost:4318") -> Dashboard:
    guide = text.Panel().title("Find a turn").description("How to use this dashboard.").mode(TextMode.MARKDOWN)
    panels = [
        guide.content(_GUIDE).span(24).height(4),
        # The data source runs only a panel's first query, so each kind of id has a table of its own.
        _build_search_table(
            "Traces of this turn", "One, and one more for each background task.", f"{attributes.TURN_ID}=${{id}}"
        ),
        _build_search_table(
            "Trace of this invocation", "The trace that holds it.", f"{attributes.INVOCATION_ID}=${{id}}"
        ),
        _build_search_table(
            "Failed invocations",
            "Up to 20 in the range, whatever the id.",
            f"{attributes.STEP}=invocation {attributes.OUTCOME}=error",
        ),
        dashboard.Panel()
        .type("traces")
        .title("Trace")
        .description("The trace named in Trace id. Until there is one, the data source reports that the id is empty.")
        .datasource(JAEGER)
        .with_target(_JaegerQuery(query="${trace}"))
        .span(24)
        .height(20),
    ]
    extra_variables = [
        variables.build_jaeger_variable(),
        variables.build_single_service_variable(),
        variables.build_text_variable("id", "Id", "A turn id or an invocation id."),
        variables.build_text_variable("trace", "Trace id", "Set by a click in a table, or by an exemplar."),
        variables.build_text_variable(
            "debugger", "Debugger", "The address of the server or sidecar, without a final slash.", debugger_url
        ),
        variables.build_text_variable(
            "jaeger_ui", "Jaeger UI", "Jaeger's address in a browser, without a final slash.", "http://localhost:16686"
        ),
    ]
    return build_dashboard(
        "invocation", "Invocation", "What happened in one turn?", panels, extra_variables, refresh=""
    )


def _build_search_table(title: str, description: str, tags: str) -> table.Panel:
    links = [
        {"title": "Show below", "url": _SHOW_TRACE_URL},
        {"title": "Open in the debugger", "url": "${debugger:raw}/turns/${__value.raw}", "targetBlank": True},
    ]
    return (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(JAEGER)
        .no_value("No matching trace")
        .with_target(_JaegerQuery(queryType="search", service="${service}", tags=tags, limit=20))
        .override_by_name("Trace ID", [DynamicConfigValue("links", links)])
        .span(8)
        .height(7)
    )
