"""Mounts the debugger in the sidecar's HTTP application."""

from fastapi import FastAPI
from starlette.concurrency import run_in_threadpool
from starlette.routing import Match, Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from adktrace.sidecar.config import ServiceSettings
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.live.sampled_sidecars import SampledSidecars
from adktrace.sidecar.storage.base import TraceReader
lazy from adktrace.sidecar.debugger.app import create_debugger_app


def mount_debugger(
    app: FastAPI,
    reader: TraceReader,
    live_steps: LiveSteps,
    settings: ServiceSettings,
    sampled_sidecars: SampledSidecars | None,
) -> None:
    """Serve the debugger at every path for which `app` has no route.

    The debugger is imported by its first request, in a worker thread, so that it does not delay startup or ingest.
    """
    debugger_app: ASGIApp | None = None

    def load_debugger() -> ASGIApp:
        return create_debugger_app(reader, live_steps, settings, sampled_sidecars)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal debugger_app
        if debugger_app is None:
            debugger_app = await run_in_threadpool(load_debugger)
        await debugger_app(_strip_trailing_slash(scope), receive, send)

    app.routes.append(_FallbackMount(app.router, handle_request))


class _FallbackMount(Mount):
    """A mount at `/` that excludes the paths of the other routes of `router`.

    A plain Mount matches every path, which would turn their 405 responses and trailing-slash redirects into 404.
    """

    def __init__(self, router: Router, app: ASGIApp) -> None:
        super().__init__("", app)
        self._router = router

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        scope = _strip_trailing_slash(scope)
        has_route = any(route.matches(scope)[0] is not Match.NONE for route in self._router.routes if route is not self)
        return Match.NONE if has_route else Match.FULL, {}


def _strip_trailing_slash(scope: Scope) -> Scope:
    return {**scope, "path": scope["path"].rstrip("/") or "/"}
