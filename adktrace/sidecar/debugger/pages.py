"""The HTML routes and their template environment. Each page takes the parameters of the API route that it presents."""

from typing import Annotated, Any, get_args, get_origin

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import QueryParams

from adktrace.semconv import attributes
from adktrace.semconv.values import parse_count, parse_text
from adktrace.sidecar.debugger import formatting
from adktrace.sidecar.debugger.api import export_turn
from adktrace.sidecar.debugger.comparison import build_example_filters, compare_groups
from adktrace.sidecar.debugger.conversation import parse_conversation
from adktrace.sidecar.debugger.label_choices import list_group_keys, list_label_filters
from adktrace.sidecar.debugger.replay_command import build_replay_command
from adktrace.sidecar.debugger.sources import NOT_FOUND_HINT, DataSources, Sources
from adktrace.sidecar.debugger.suspensions import list_pending_approvals
from adktrace.sidecar.debugger.text_direction import render_json, render_text
from adktrace.sidecar.debugger.urls import (
    build_artifact_url,
    build_group_url,
    build_session_url,
    build_turn_url,
    build_url,
)
from adktrace.sidecar.debugger.view_models import (
    Waterfall,
    build_state_diffs,
    describe_dropped_attributes,
    find_leaf_steps,
)
from adktrace.sidecar.storage import queries
from adktrace.sidecar.storage.results.base import to_datetime
from adktrace.sidecar.storage.results.turns import Matches
from adktrace.sidecar.storage.stacks import find_raising_location, split_stack
from adktrace.sidecar.storage.turn_summary import FindingKind
from adktrace.sidecar.storage.turn_totals import GROUP_SORT_VALUES

_TEMPLATE_FILTERS = (
    formatting.format_change,
    formatting.format_count,
    formatting.format_duration,
    formatting.format_iso_time,
    formatting.format_measure,
    formatting.format_number,
    formatting.format_percent,
    formatting.format_relative_time,
    formatting.format_size,
    formatting.format_timestamp,
    formatting.format_usd,
    formatting.format_value,
    formatting.shorten_id,
    parse_count,
    parse_text,
    render_json,
    render_text,
    to_datetime,
)
_TEMPLATE_FUNCTIONS = (
    build_artifact_url,
    build_example_filters,
    build_group_url,
    build_replay_command,
    build_session_url,
    build_state_diffs,
    describe_dropped_attributes,
    build_turn_url,
    build_url,
    find_raising_location,
    list_group_keys,
    list_label_filters,
    parse_conversation,
    split_stack,
)
_GROUPS_PER_PAGE = 100
_FILTERED_PAGES: dict[str, tuple[str, type[queries.QueryParams]]] = {
    "/": ("turns", queries.TurnsPageQuery),
    "/breakdown": ("breakdown", queries.BreakdownPageQuery),
    "/compare": ("compare", queries.ComparisonQuery),
    "/tools": ("tools", queries.StepFilter),
    "/permissions": ("permissions", queries.PermissionQuery),
    "/artifacts": ("artifacts", queries.ArtifactSearch),
}

_environment = Environment(
    loader=PackageLoader("adktrace.sidecar.debugger"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters.update({function.__name__: function for function in _TEMPLATE_FILTERS})
_environment.globals.update({function.__name__: function for function in _TEMPLATE_FUNCTIONS}, names=attributes)
_environment.globals.update(finding_kinds=list(get_args(FindingKind)), sort_values=GROUP_SORT_VALUES)

router = APIRouter()
# This route takes the id as a query parameter, because browsers normalize path segments such as `..`.
router.add_api_route("/export", export_turn)


def render_template(sources: DataSources, name: str, status_code: int = 200, **context: object) -> HTMLResponse:
    """Render the template `name` with `context`, in which every value is HTML-escaped."""
    leaf_steps = find_leaf_steps(sources.live_steps.list_steps())
    html = _environment.get_template(f"{name}.html").render(
        context, settings=sources.settings, leaf_steps=leaf_steps, sampling=sources.get_sampling()
    )
    return HTMLResponse(html, status_code)


def render_filter_error(sources: DataSources, path: str, fields: QueryParams, message: str) -> Response | None:
    """Render the filter form of `path` with the submitted `fields` and `message`. Return None if it has no form."""
    if path not in _FILTERED_PAGES:
        return None
    name, params_type = _FILTERED_PAGES[path]
    values: dict[str, Any] = {
        key: list(filter(None, fields.getlist(key))) if get_origin(field.annotation) is list else fields[key]
        for key, field in params_type.model_fields.items()
        if key in fields
    }
    params = params_type.model_construct(None, **values)
    filter_values = sources.reader.get_filter_values()
    return render_template(sources, name, 400, params=params, filter_values=filter_values, filter_error=message)


@router.get("/")
def show_turns(sources: Sources, params: Annotated[queries.TurnsPageQuery, Query()]) -> Response:
    """Show the turn list with its overview, or the setup instructions if no turn is stored."""
    params = sources.resolve_filters(params)
    overview, page = sources.reader.get_overview_and_page(params)
    if not page.turns and not params.to_dict():
        return render_template(sources, "welcome")
    filter_values = sources.reader.get_filter_values()
    return render_template(sources, "turns", params=params, page=page, overview=overview, filter_values=filter_values)


@router.get("/breakdown")
def show_breakdown(sources: Sources, params: Annotated[queries.BreakdownPageQuery, Query()]) -> Response:
    """Show the totals for each value of a label, user, agent, model or service."""
    filter_values = sources.reader.get_filter_values()
    by = params.by or list_group_keys(filter_values.labels)[0]
    params = sources.resolve_filters(params).model_copy(update={"by": by, "limit": params.limit or _GROUPS_PER_PAGE})
    breakdown = sources.reader.get_breakdown(params)
    return render_template(sources, "breakdown", params=params, breakdown=breakdown, filter_values=filter_values)


@router.get("/compare")
def show_comparison(sources: Sources, params: Annotated[queries.ComparisonQuery, Query()]) -> Response:
    """Show two values of a label side by side, by default the two newest versions."""
    params = sources.resolve_filters(params)
    comparison, filter_values = compare_groups(sources.reader, params), sources.reader.get_filter_values()
    return render_template(sources, "compare", params=params, comparison=comparison, filter_values=filter_values)


@router.get("/turns")
@router.get("/turns/{id:path}")
def show_turn(sources: Sources, id: str, params: Annotated[queries.StepChoice, Depends()]) -> Response:
    """Show the turn `id`, with the step that `params` selects."""
    turn = sources.get_turn_detail(id)
    return render_template(sources, "turn", params=params, turn=turn, waterfall=Waterfall(turn, params))


@router.get("/pane")
def show_step_pane(sources: Sources, turn: str, step: str) -> Response:
    """Return the HTML fragment that shows the span `step` on the page of `turn`."""
    return render_template(sources, "pane", span=sources.get_turn_span(turn, step))


@router.get("/session")
def show_session(sources: Sources, params: Annotated[queries.SessionQuery, Query()]) -> Response:
    """Show a session's turns, cost and state changes, or a choice if several users have a session with the id."""
    params = sources.resolve_filters(params)
    if not (params.user or params.anonymous):
        matches = sources.reader.search_id(params.session).sessions
        sessions = [turn for turn in matches if params.service in (None, turn.service)]
        if len({turn.user_id for turn in sessions}) > 1:
            result = Matches([], None, sessions, None)
            return render_template(sources, "search_results", id=params.session, result=result)
    session, state = sources.get_session(params), sources.reader.get_state_writes(params)
    return render_template(sources, "session", params=params, session=session, state=state)


@router.get("/tools")
def show_tools(sources: Sources, params: Annotated[queries.StepFilter, Query()]) -> Response:
    """Show each tool's call counts and failure groups."""
    params = sources.resolve_filters(params)
    report, filter_values = sources.reader.get_tool_report(params), sources.reader.get_filter_values()
    return render_template(sources, "tools", params=params, report=report, filter_values=filter_values)


@router.get("/permissions")
def show_permissions(sources: Sources, params: Annotated[queries.PermissionQuery, Query()]) -> Response:
    """Show the pending approvals, the denial trends and the log of permission decisions."""
    params = sources.resolve_filters(params)
    log, denials = sources.reader.list_permission_decisions(params), sources.reader.get_denial_report(params)
    filter_values = sources.reader.get_filter_values()
    approval_params = queries.ApprovalQuery(service=params.service, tool=params.tool)
    pending = list_pending_approvals(sources.live_steps.approvals, approval_params)
    return render_template(
        sources, "permissions", params=params, pending=pending, log=log, denials=denials, filter_values=filter_values
    )


@router.get("/artifacts")
def show_artifacts(sources: Sources, params: Annotated[queries.ArtifactSearch, Query()]) -> Response:
    """Show the most recently used artifacts."""
    params = sources.resolve_filters(params)
    return render_template(sources, "artifacts", params=params, result=sources.reader.list_artifacts(params))


@router.get("/artifact")
def show_artifact(sources: Sources, params: Annotated[queries.ArtifactQuery, Query()]) -> Response:
    """Show the version history of one artifact."""
    return render_template(sources, "artifact", history=sources.get_artifact_history(params))


@router.get("/live")
def show_open_steps(sources: Sources) -> Response:
    """Show the open steps that have no open child."""
    return render_template(sources, "live")


@router.get("/find")
def show_search_results(sources: Sources, id: str = "") -> Response:
    """Show the turns, sessions and user that match `id`, or redirect to the only match."""
    if not id.strip():
        return RedirectResponse("/", 303)
    result = sources.reader.search_id(id)
    urls = [build_turn_url(turn.turn_id, step=result.span_id) for turn in result.turns]
    urls += [build_session_url(turn) for turn in result.sessions]
    urls += [build_url("/", user=result.user_id)] if result.user_id else []
    if len(urls) == 1:
        return RedirectResponse(urls[0], 303)
    return render_template(sources, "search_results", 200 if urls else 404, id=id, result=result, hint=NOT_FOUND_HINT)
