"""The JSON API. Each route's docstring is its description in the OpenAPI document."""

from base64 import b64encode
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from operator import attrgetter
from typing import Annotated, Any, Literal

import orjson
from fastapi import APIRouter, Path, Query, Response
from fastapi.openapi.utils import get_openapi

from adktrace.otlp.json import protobuf_to_json
from adktrace.sidecar.debugger import write_routes
from adktrace.sidecar.debugger.comparison import compare_groups
from adktrace.sidecar.debugger.export import build_export_request
from adktrace.sidecar.debugger.sources import Sources
from adktrace.sidecar.debugger.suspensions import list_pending_approvals
from adktrace.sidecar.storage import queries
from adktrace.sidecar.storage.results import approvals, groups, steps, turns
from adktrace.sidecar.storage.results.base import Problem
from adktrace.sidecar.storage.results.comparison import Comparison

_JSON_MEDIA_TYPE = "application/json"
_PROTOBUF_MEDIA_TYPE = "application/x-protobuf"

_get_open_step_fields = attrgetter(*(field.name for field in fields(steps.OpenStep)))

# Generated clients use each `operation_id` as a method name, so the ids are part of the public interface.
router = APIRouter(
    prefix="/api",
    responses={"4XX": {"model": Problem, "description": "The request is invalid, or the resource does not exist."}},
)


def _build_json_response(result: object) -> Response:
    # Span attributes can contain bytes, which are encoded as base64.
    body = orjson.dumps(result, lambda data: b64encode(data).decode(), orjson.OPT_UTC_Z)
    return Response(body, media_type=_JSON_MEDIA_TYPE)


@router.get("/turns", operation_id="get_turns", response_model=turns.TurnList)
def list_turns(sources: Sources, params: Annotated[queries.TurnQuery, Query()]) -> Response:
    """List the turns that match the filters, newest first or by `sort`. New turns do not shift later pages."""
    return _build_json_response(sources.reader.list_turns(sources.resolve_filters(params)))


@router.get(
    "/turns/{id:path}/export",
    operation_id="get_export",
    response_class=Response,
    responses={200: {"content": {_JSON_MEDIA_TYPE: {}, _PROTOBUF_MEDIA_TYPE: {}}}},
)
def export_turn(sources: Sources, id: str, format: Literal["json", "protobuf"] = "json") -> Response:
    """Export a turn's spans as one OTLP request, which `POST /v1/traces` and `adktrace import` accept."""
    stored_turn = sources.get_stored_turn(id)
    body, media_type, suffix = build_export_request(stored_turn), _PROTOBUF_MEDIA_TYPE, "pb"
    if format == "json":
        body, media_type, suffix = protobuf_to_json(body), _JSON_MEDIA_TYPE, "json"
    file_name = f"turn-{min(stored_turn.turn.trace_ids, default=b'').hex()}.{suffix}"
    return Response(body, headers={"content-disposition": f'attachment; filename="{file_name}"'}, media_type=media_type)


@router.get("/turns/{id:path}", operation_id="get_turn", response_model=turns.TurnDetail)
def get_turn(sources: Sources, id: str) -> Response:
    """Get one turn with its spans. `id` is a turn, invocation or trace id."""
    return _build_json_response(sources.get_turn_detail(id))


@router.get("/overview", operation_id="get_overview", response_model=turns.Overview)
def get_overview(sources: Sources, params: Annotated[queries.OverviewQuery, Query()]) -> Response:
    """Get the volume, errors, latency and cost by model of the turns that match the filters."""
    return _build_json_response(sources.reader.get_overview(sources.resolve_filters(params)))


@router.get("/breakdown", operation_id="get_breakdown", response_model=groups.Breakdown)
def get_breakdown(sources: Sources, params: Annotated[queries.BreakdownQuery, Query()]) -> Response:
    """Get the turns, errors, latency, tokens and cost for each value of a label, user, agent, model or service."""
    return _build_json_response(sources.reader.get_breakdown(sources.resolve_filters(params)))


@router.get("/compare", operation_id="get_comparison", response_model=Comparison)
def get_comparison(sources: Sources, params: Annotated[queries.ComparisonQuery, Query()]) -> Response:
    """Compare the finished turns that have two values of a label, with a verdict for each measure and score."""
    return _build_json_response(compare_groups(sources.reader, sources.resolve_filters(params)))


@router.get("/session", operation_id="get_session", response_model=turns.Session)
def get_session(sources: Sources, params: Annotated[queries.SessionQuery, Query()]) -> Response:
    """Get a session's numbered turns with their messages and cumulative usage."""
    return _build_json_response(sources.get_session(sources.resolve_filters(params)))


@router.get("/session/state", operation_id="get_state_writes", response_model=steps.StateWrites)
def get_state_writes(sources: Sources, params: Annotated[queries.SessionKey, Query()]) -> Response:
    """Get the steps that wrote each state key in a session's newest turns."""
    return _build_json_response(sources.reader.get_state_writes(sources.resolve_filters(params)))


@router.get("/find", operation_id="get_matches", response_model=turns.Matches)
def search_id(sources: Sources, id: str) -> Response:
    """Search by turn, invocation, trace, span, session or user id. A shortened id and a link also match."""
    return _build_json_response(sources.reader.search_id(id))


@router.get("/tools", operation_id="get_tools", response_model=steps.ToolReport)
def get_tool_report(sources: Sources, params: Annotated[queries.StepFilter, Query()]) -> Response:
    """Get each tool's call counts, and its failures grouped by error."""
    return _build_json_response(sources.reader.get_tool_report(sources.resolve_filters(params)))


@router.get("/permissions", operation_id="get_permissions", response_model=steps.PermissionLog)
def list_permission_decisions(sources: Sources, params: Annotated[queries.PermissionQuery, Query()]) -> Response:
    """List permission decisions, each with the user, rule or grant that decided it."""
    return _build_json_response(sources.reader.list_permission_decisions(sources.resolve_filters(params)))


@router.get("/approvals", operation_id="get_approvals", response_model=approvals.PendingApprovalList)
def list_approvals(sources: Sources, params: Annotated[queries.ApprovalQuery, Query()]) -> Response:
    """List the requests of suspended turns and tasks that wait for an answer."""
    return _build_json_response(list_pending_approvals(sources.live_steps.approvals, sources.resolve_filters(params)))


@router.get("/denials", operation_id="get_denials", response_model=steps.DenialReport)
def get_denial_report(sources: Sources, params: Annotated[queries.StepFilter, Query()]) -> Response:
    """Get the trend of each tool's denials. Without `since`, the period is the last day on which turns ran."""
    return _build_json_response(sources.reader.get_denial_report(sources.resolve_filters(params)))


@router.get("/artifacts", operation_id="get_artifacts", response_model=steps.ArtifactList)
def list_artifacts(sources: Sources, params: Annotated[queries.ArtifactSearch, Query()]) -> Response:
    """List the most recently used artifacts."""
    return _build_json_response(sources.reader.list_artifacts(sources.resolve_filters(params)))


@router.get("/artifact", operation_id="get_artifact", response_model=steps.ArtifactHistory)
def get_artifact_history(sources: Sources, params: Annotated[queries.ArtifactQuery, Query()]) -> Response:
    """Get an artifact's versions, with the turns that wrote and read each version."""
    return _build_json_response(sources.get_artifact_history(params))


@router.get("/live", operation_id="get_live", response_model=steps.LiveList)
def list_open_steps(sources: Sources) -> Response:
    """List the steps that are currently open."""
    open_steps = [steps.OpenStep(*_get_open_step_fields(step)) for step in sources.live_steps.list_steps()]
    return _build_json_response(steps.LiveList(open_steps))


@router.get("/sampling", operation_id="get_sampling", response_model=steps.Sampling)
def get_sampling(sources: Sources) -> Response:
    """List the sidecars that forward only a sample of their turns to this server."""
    return _build_json_response(sources.get_sampling())


@router.get("/traces/{trace_id}/delivery", operation_id="get_delivery", response_model=steps.Delivery)
def get_delivery(sources: Sources, trace_id: Annotated[str, Path(pattern="^[0-9a-fA-F]{32}$")]) -> Response:
    """Get whether the trace `trace_id` is stored, and whether forwarding to each destination has processed it."""
    return _build_json_response(sources.reader.get_delivery(bytes.fromhex(trace_id)))


@router.get("/openapi.json", include_in_schema=False)
def get_openapi_document() -> Response:
    """Get the OpenAPI document of these routes."""
    return _build_json_response(_build_openapi_document())


@cache
def _build_openapi_document() -> dict[str, Any]:
    routes = [*router.routes, *write_routes.router.routes]
    document = get_openapi(title="adktrace", version=version("adktrace"), routes=routes)
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document | {"security": [{}, {"token": []}]}
