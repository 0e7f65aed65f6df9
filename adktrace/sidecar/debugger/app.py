"""The debugger's ASGI application: its routers, static files and error responses."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.config import ServiceSettings
from adktrace.sidecar.debugger import api, pages
from adktrace.sidecar.debugger.sources import DataSources
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.live.sampled_sidecars import SampledSidecars
from adktrace.sidecar.storage.base import TraceReader
from adktrace.sidecar.storage.results.steps import SAMPLING_HEADER

_VALIDATION_MESSAGES = {"extra_forbidden": "this path has no such parameter", "missing": "a value is required"}


def _describe_violation(detail: Mapping[str, str]) -> str:
    return _VALIDATION_MESSAGES.get(detail["type"], detail["msg"]).rstrip(".")


def _get_parameter_name(location: Sequence[str | int]) -> str:
    # The location of one value of a repeated parameter ends in its index.
    return next(part for part in reversed(location) if isinstance(part, str))


def create_debugger_app(
    reader: TraceReader,
    live_steps: LiveSteps,
    settings: ServiceSettings,
    sampled_sidecars: SampledSidecars | None = None,
) -> FastAPI:
    """Return an application that serves the API and the pages from `reader` and `live_steps`."""
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.sources = sources = DataSources(reader, live_steps, settings, sampled_sidecars)
    app.include_router(api.router)
    app.include_router(pages.router)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))

    if sampled_sidecars is not None:

        @app.middleware("http")
        async def add_sampling_header(
            request: Request, call_next: Callable[[Request], Awaitable[Response]]
        ) -> Response:
            response = await call_next(request)
            if sidecars := sampled_sidecars.list_sidecars():
                response.headers[SAMPLING_HEADER] = str(len(sidecars))
            return response

    def build_error_response(
        request: Request, status_code: int, message: str, headers: Mapping[str, str] | None = None
    ) -> Response:
        if request.scope["path"].startswith("/api/") or request.method != "GET":
            return JSONResponse({"detail": message}, status_code, headers)
        return pages.render_template(sources, "error", status_code, message=message, is_not_found=status_code == 404)

    @app.exception_handler(HTTPException)
    def handle_http_error(request: Request, error: HTTPException) -> Response:
        return build_error_response(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(UnavailableError)
    def handle_storage_error(request: Request, error: UnavailableError) -> Response:
        return build_error_response(request, 503, str(error))

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        messages = (
            f"Invalid parameter {_get_parameter_name(detail['loc'])!r:.100}: {_describe_violation(detail)}."
            for detail in error.errors()
        )
        message = " ".join(messages).replace("Value error, ", "")
        form = pages.render_filter_error(sources, request.scope["path"], request.query_params, message)
        return form or build_error_response(request, 400, message)

    return app
