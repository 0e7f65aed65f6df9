"""Parsing of database URLs."""

import os
import re
from urllib.parse import parse_qsl, quote, unquote

from adktrace.services.locations import is_path, normalize_location
from adktrace.services.sql.backend import Backend
from adktrace.services.sql.sqlite import SqliteBackend

_FORMAT_HINT = 'Use a file path, "sqlite:///sessions.db" or "postgresql://user:password@host/database".'
# urlsplit would truncate a password at an unescaped `/`, `?` or `#`.
_URL_PATTERN = re.compile(
    r"(?P<scheme>\w+)(\+\w+)?://((?P<user>[^:/?]*)(:(?P<password>[^@]*))?@)?"
    r"(?P<hosts>[^/?]*)(/(?P<name>[^?]*))?(\?(?P<query>.*))?"
)
_HOST_PATTERN = re.compile(r"(\[[^\]]+\]|[^:\s]*)(:\d+)?")
# The backend manages threads, timeouts and caching itself. Any other option would change the meaning of the URL.
_IGNORED_SQLITE_OPTIONS = {"check_same_thread", "timeout", "cache"}


def create_backend(url: str | os.PathLike[str]) -> Backend:
    """Return the backend for `url` without connecting. Error messages omit `url`, which may contain a password."""
    location = normalize_location(url, "url", _FORMAT_HINT)
    if is_path(location):
        return SqliteBackend(location)
    match = _URL_PATTERN.fullmatch(location)
    if match and "@" in match["hosts"]:
        raise ValueError("The password in url contains an unescaped @. Write it as %40.")
    if not match or not all(map(_HOST_PATTERN.fullmatch, match["hosts"].split(","))):
        raise ValueError(f"url is not a valid database URL. {_FORMAT_HINT} If it is a path, prefix it with ./")
    scheme, name, query = match["scheme"].lower(), unquote(match["name"] or ""), dict(parse_qsl(match["query"] or ""))
    if scheme == "sqlite":
        return _create_sqlite_backend(match["hosts"], name, query)
    if scheme in ("postgres", "postgresql"):
        from adktrace.services.sql.postgres import PostgresBackend  # Requires the database extra.

        user_info = ":".join(
            quote(unquote(part), safe="") for part in match.group("user", "password") if part is not None
        )
        database = quote(name.rstrip("/"))
        return PostgresBackend(f"{user_info and f'{user_info}@'}{match['hosts']}{database and f'/{database}'}", query)
    raise ValueError(f"url has the unsupported scheme {scheme!r}. {_FORMAT_HINT}")


def _create_sqlite_backend(host: str, path: str, query: dict[str, str]) -> SqliteBackend:
    if host:
        raise ValueError('A SQLite url must have three slashes, or four before an absolute path: "sqlite:///x.db".')
    if unsupported := sorted(query.keys() - _IGNORED_SQLITE_OPTIONS):
        raise ValueError(f"url has the unsupported SQLite options {', '.join(unsupported)}. Remove them.")
    return SqliteBackend(path or ":memory:")
