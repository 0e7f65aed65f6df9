"""Decides which scope a request requires, and verifies bearer tokens and the session cookies derived from them."""

import hmac
import re
import secrets
import time
from collections.abc import Iterator
from hashlib import sha256
from typing import Protocol

from adktrace.core.tokens import Tokens, TokenScope

SESSION_COOKIE_SECONDS = 12 * 3600

# Patterns for "METHOD path". The first match applies, and a request that matches none requires the full token.
_ROUTE_SCOPES = (
    (re.compile(r"\w+ /v1/(traces|logs)/*"), TokenScope.INGEST),
    (re.compile(r"POST /api/turns/.+/scores"), TokenScope.INGEST),
    (re.compile(r"(GET|HEAD) /metrics/*"), TokenScope.METRICS),
    (re.compile(r"(GET|HEAD) /(?!v1/).*", re.DOTALL), TokenScope.READ),
)


def get_required_scope(method: str, path: str) -> TokenScope:
    """Return the scope that an HTTP request with `method` and the decoded `path` requires."""
    route = f"{method} {path}"
    return next((scope for pattern, scope in _ROUTE_SCOPES if pattern.fullmatch(route)), TokenScope.FULL)


class AccessDeniedError(Exception):
    """The credentials do not allow `required_scope`. `is_authenticated` means that they are another scope's token."""

    def __init__(self, required_scope: TokenScope, is_authenticated: bool) -> None:
        cause = "The token does not allow this request. " if is_authenticated else ""
        variables = required_scope.format_variables()
        super().__init__(f"{cause}Send the sidecar's {variables} as the header Authorization: Bearer TOKEN.")
        self.is_authenticated = is_authenticated


class RevocationList(Protocol):
    """The ids of revoked sessions. An id need not be retained for more than SESSION_COOKIE_SECONDS."""

    def __contains__(self, session: object, /) -> bool: ...

    def add(self, session: str, /) -> None:
        """Revoke `session`."""


class LocalRevocationList:
    """A RevocationList that lasts as long as this process."""

    def __init__(self) -> None:
        self._sessions: set[str] = set()

    def __contains__(self, session: object) -> bool:
        return session in self._sessions

    def add(self, session: str) -> None:
        """Revoke `session`, and remove the expired sessions."""
        self._sessions = {other for other in self._sessions if not _is_expired(other)} | {session}


class Authenticator:
    """Compares credentials with the current values of `tokens`, in constant time. It is not thread-safe."""

    def __init__(self, tokens: Tokens, revoked_sessions: RevocationList | None = None) -> None:
        self._tokens = tokens
        self._revoked_sessions = revoked_sessions or LocalRevocationList()

    def check_header(self, authorization: str, required_scope: TokenScope) -> None:
        """Raise AccessDeniedError unless the header value `authorization` is a bearer token for `required_scope`."""
        scheme, _, credentials = authorization.strip().partition(" ")
        self._check_token(credentials if scheme.lower() == "bearer" else "", required_scope)

    def create_session_cookie(self, token: str) -> str:
        """Create a cookie value that grants read access until it expires, is revoked, or `token` is replaced.

        The token cannot be derived from the cookie.

        Raises:
            AccessDeniedError: `token` does not allow reading.
        """
        self._check_token(token, TokenScope.READ)
        # The random suffix lets one of two simultaneous sessions be revoked.
        session = f"{int(time.time()) + SESSION_COOKIE_SECONDS}-{secrets.token_hex(8)}"
        return _sign_session(_compute_digest(token.strip()), session)

    def is_valid_session_cookie(self, cookie: str) -> bool:
        """Return whether `cookie` was created with a current token, and is neither expired nor revoked."""
        session, cookie_digest = cookie.partition(".")[0], _compute_digest(cookie)
        is_authentic = any(
            hmac.compare_digest(cookie_digest, _compute_digest(_sign_session(key, session)))
            for key in self._read_digests(*TokenScope.READ.accepted_scopes)
        )
        return is_authentic and not _is_expired(session) and session not in self._revoked_sessions

    def revoke_session_cookie(self, cookie: str) -> None:
        """Add the session of `cookie` to the revocation list."""
        if self.is_valid_session_cookie(cookie):
            self._revoked_sessions.add(cookie.partition(".")[0])

    def _check_token(self, text: str, required_scope: TokenScope) -> None:
        if not self._matches_token(text, *required_scope.accepted_scopes):
            raise AccessDeniedError(required_scope, is_authenticated=self._matches_token(text, *TokenScope))

    def _matches_token(self, text: str, *scopes: TokenScope) -> bool:
        # Comparing digests keeps the token's length from affecting the timing.
        digest = _compute_digest(text.strip())
        return any(hmac.compare_digest(digest, expected) for expected in self._read_digests(*scopes))

    def _read_digests(self, *scopes: TokenScope) -> Iterator[bytes]:
        return (_compute_digest(self._tokens[scope].read_value()) for scope in scopes if scope in self._tokens)


def _sign_session(key: bytes, session: str) -> str:
    # Changing the signed string would invalidate the cookies that browsers already have.
    return f"{session}.{hmac.new(key, _compute_digest(f'read until {session}'), sha256).hexdigest()}"


def _is_expired(session: str) -> bool:
    return int(session.partition("-")[0]) <= time.time()


def _compute_digest(text: str) -> bytes:
    return sha256(text.encode(errors="replace")).digest()
