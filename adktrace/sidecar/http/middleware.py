"""Authenticates HTTP requests, and adds security headers to every response."""

from collections.abc import Collection
from functools import lru_cache

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adktrace.core.tokens import TokenScope
from adktrace.otlp.errors import BadRequestError
from adktrace.sidecar.auth import AccessDeniedError, Authenticator, get_required_scope
from adktrace.sidecar.config.addresses import parse_ip_address, split_url
from adktrace.sidecar.http import login
from adktrace.sidecar.receivers.http import create_error_response

_CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' '{login.STYLE_HASH}'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = {
    b"content-security-policy": _CONTENT_SECURITY_POLICY.encode(),
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"no-referrer",
    b"cross-origin-resource-policy": b"same-origin",
    b"cache-control": b"no-store",
}
_READ_ONLY_METHODS = ("GET", "HEAD")


class AuthMiddleware:
    """Requires credentials that `authenticator` accepts. If it is None, checks the Host and Origin headers instead."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator | None, allowed_hosts: Collection[str]) -> None:
        self._app, self._authenticator = app, authenticator
        self._allowed_hosts = frozenset(("localhost", *allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request to the application, unless `_intercept_request` returns a response."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                app_headers = message.get("headers", ())
                names = {name for name, _ in app_headers}
                message["headers"] = [
                    *app_headers,
                    *(header for header in _SECURITY_HEADERS.items() if header[0] not in names),
                ]
            await send(message)

        response = None if scope["path"] == "/healthz" else await self._intercept_request(Request(scope, receive))
        await (response or self._app)(scope, receive, send_with_headers)

    async def _intercept_request(self, request: Request) -> Response | None:
        """Return the response to a login, a logout or a rejected request, or None to pass `request` on."""
        headers, is_read_only = request.headers, request.method in _READ_ONLY_METHODS
        if self._authenticator is None:
            host = headers.get("host", "localhost")
            # This prevents DNS rebinding: a page whose domain resolves to this machine would be same-origin.
            if not _is_allowed_host(host, self._allowed_hosts):
                return _reject_request(
                    request, 403, f"The host {host[:100]!a} is not allowed. Add it with --allow-host."
                )
            if not is_read_only and "origin" in headers and headers["origin"].partition("://")[2] != host:
                return _reject_request(request, 403, "Cross-origin writes are not allowed.")
            return None
        route = request.method, request.scope["path"]
        if route == ("POST", "/login"):
            return await login.handle_login(request, self._authenticator)
        if route == ("POST", "/logout"):
            return login.handle_logout(request, self._authenticator)
        return _authorize_request(request, self._authenticator)


def _authorize_request(request: Request, authenticator: Authenticator) -> Response | None:
    """Return None if the token or session cookie of `request` allows its route, and otherwise the error response."""
    path = request.scope["path"]
    required_scope = get_required_scope(request.method, path)
    try:
        authenticator.check_header(request.headers.get("authorization", ""), required_scope)
    except AccessDeniedError as error:
        if TokenScope.READ in required_scope.accepted_scopes and login.has_valid_session(request, authenticator):
            return None
        if error.is_authenticated:
            return _reject_request(request, 403, str(error))
        if required_scope is TokenScope.READ and not path.startswith("/api/"):
            target = b"?".join(filter(None, (request.scope["raw_path"], request.scope["query_string"])))
            return login.render_form(target.decode("latin-1"))
        return _reject_request(request, 401, str(error), login.CHALLENGE_HEADERS)
    return None


@lru_cache(64)
def _is_allowed_host(host: str, allowed_hosts: frozenset[str]) -> bool:
    url = split_url(host)
    if url is None or url.netloc != host or "@" in host:
        return False
    name = (url.hostname or "").removesuffix(".")
    return name in allowed_hosts or parse_ip_address(name) is not None


def _reject_request(request: Request, status: int, reason: str, headers: dict[str, str] | None = None) -> Response:
    if request.scope["path"].startswith("/v1/"):
        return create_error_response(request.headers, status, BadRequestError(reason), headers)
    return JSONResponse({"detail": reason}, status, headers)
