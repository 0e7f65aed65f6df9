"""Assembles the ASGI application on the HTTP port."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from fastapi import FastAPI, Request
from prometheus_client.registry import Collector
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.auth import Authenticator, RevocationList
from adktrace.sidecar.config import ServiceSettings
from adktrace.sidecar.debugger.mount import mount_debugger
from adktrace.sidecar.http.metrics import render_metrics
from adktrace.sidecar.http.middleware import AuthMiddleware
from adktrace.sidecar.http.scores import record_score
from adktrace.sidecar.http.users import erase_user
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.live.sampled_sidecars import SampledSidecars
from adktrace.sidecar.receivers.handler import ExportHandler
from adktrace.sidecar.receivers.http import HttpReceiver
from adktrace.sidecar.storage.base import TraceStore


class Components(NamedTuple):
    """The parts that differ between a sidecar and a server."""

    store: TraceStore
    live_steps: LiveSteps
    handler: ExportHandler
    collector: Collector
    revoked_sessions: RevocationList | None = None
    get_forwarding_errors: Callable[[], dict[str, str]] = dict
    sampled_sidecars: SampledSidecars | None = None


def create_app(
    settings: ServiceSettings,
    components: Components,
    authenticator: Authenticator | None,
    get_health_error: Callable[[], str | None],
) -> ASGIApp:
    """Create the application that serves OTLP, /healthz, /metrics, the API and the debugger."""
    # With telemetry enabled, a sidecar inside a traced process would receive spans about its own requests.
    app = FastAPI(
        openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    )
    store, live_steps = components.store, components.live_steps
    scrape_lock = asyncio.Lock()

    @app.api_route("/healthz", methods=["GET", "HEAD"])
    async def get_health() -> Response:
        reason = get_health_error()
        return JSONResponse({"status": "failing", "reason": reason}, 503) if reason else JSONResponse({"status": "ok"})

    @app.api_route("/metrics", methods=["GET", "HEAD"])
    async def get_metrics(request: Request) -> Response:
        async with scrape_lock:
            try:
                return await run_in_threadpool(render_metrics, components.collector, request.headers)
            except UnavailableError as error:
                return JSONResponse({"detail": str(error)}, 503)

    @app.get("/api/forwarding")
    async def get_forwarding_status() -> Response:
        return JSONResponse({"failing": components.get_forwarding_errors()})

    @app.delete("/api/users/{id:path}")
    def delete_user(request: Request) -> Response:
        # The path parameter would omit a trailing newline, and so name another user.
        return erase_user(store, live_steps, request.scope["path"].removeprefix("/api/users/"))

    @app.post("/api/turns/{id:path}/scores")
    async def post_score(request: Request, id: str) -> Response:
        return await record_score(store, request, id)

    mount_debugger(app, store, live_steps, settings, components.sampled_sidecars)
    receiver = HttpReceiver(components.handler)

    async def route_request(scope: Scope, receive: Receive, send: Send) -> None:
        # Exports bypass FastAPI, whose routing costs more than storing a small request.
        await (receiver if scope["path"].startswith("/v1/") else app)(scope, receive, send)

    return AuthMiddleware(route_request, authenticator, settings.allow_host)
