"""The login form, which exchanges a token for a read-only session cookie, and the logout."""

import logging
import re
from base64 import b64encode
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template
from urllib.parse import parse_qsl

from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from adktrace.sidecar.auth import SESSION_COOKIE_SECONDS, AccessDeniedError, Authenticator

logger = logging.getLogger(__name__)

CHALLENGE_HEADERS = {"www-authenticate": 'Bearer realm="adktrace"'}

_MAX_FORM_BYTES = 32 << 10
_STYLE = files(__package__).joinpath("login.css").read_text("utf-8")
_PAGE = Template(files(__package__).joinpath("login.html").read_text("utf-8"))
STYLE_HASH = f"sha256-{b64encode(sha256(_STYLE.encode()).digest()).decode()}"


def render_form(redirect_target: str, error_message: str = "") -> Response:
    """Return the login page with status 401. A successful login redirects to `redirect_target`."""
    alert = f'<p role="alert">{error_message}</p>' if error_message else ""
    page = _PAGE.substitute(
        style=_STYLE,
        next=escape(_sanitize_redirect(redirect_target)),
        error_message=alert,
        hours=SESSION_COOKIE_SECONDS // 3600,
    )
    return HTMLResponse(page, 401, CHALLENGE_HEADERS)


def has_valid_session(request: Request, authenticator: Authenticator) -> bool:
    """Return whether `request` has a session cookie that `authenticator` accepts."""
    return authenticator.is_valid_session_cookie(request.cookies.get(_get_cookie_name(request), ""))


async def handle_login(request: Request, authenticator: Authenticator) -> Response:
    """Check the token in the submitted form. Redirect with a session cookie, or return the form with an error."""
    fields = await _read_form(request)
    try:
        cookie = authenticator.create_session_cookie(fields.get("token", ""))
    except AccessDeniedError as error:
        logger.warning("Rejected a login with an invalid token.")
        message = "The token does not allow reading traces." if error.is_authenticated else "The token is invalid."
        return render_form(fields.get("next", ""), message)
    response = RedirectResponse(_sanitize_redirect(fields.get("next", "")), 303)
    secure = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
    response.set_cookie(
        _get_cookie_name(request),
        cookie,
        SESSION_COOKIE_SECONDS,
        secure=secure,
        httponly=True,
        samesite="strict",
    )
    return response


def handle_logout(request: Request, authenticator: Authenticator) -> Response:
    """Revoke and delete the session cookie of `request`, and redirect to the login form."""
    response, cookie_name = RedirectResponse("/", 303), _get_cookie_name(request)
    # A request from another site has no cookie, so it cannot end the session.
    if cookie_name in request.cookies:
        authenticator.revoke_session_cookie(request.cookies[cookie_name])
        response.delete_cookie(cookie_name, httponly=True, samesite="strict")
    return response


async def _read_form(request: Request) -> dict[str, str]:
    body = b""
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_FORM_BYTES:
                return {}
    except ClientDisconnect:
        return {}
    return dict(parse_qsl(body.decode(errors="replace")))


def _get_cookie_name(request: Request) -> str:
    # Browsers share cookies between the ports of a host, which may be forwarded to different sidecars.
    port = re.search(r":(\d{1,5})$", request.headers.get("host", ""))
    return f"adktrace_{port[1]}" if port else "adktrace"


def _sanitize_redirect(target: str) -> str:
    """Return `target` if it is a local path, and otherwise `/`. Browsers treat `//` and slash-backslash as a host."""
    return target if re.fullmatch(r"/(?![/\\]|login|logout)[!-~]*", target) else "/"
