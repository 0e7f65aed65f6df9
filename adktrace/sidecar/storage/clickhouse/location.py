"""Where the ClickHouse database is: on a server, or in the embedded engine's directory."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

DEFAULT_DATABASE = "adktrace"

_DEFAULT_PORTS = {"http": 8123, "https": 8443}
_TLS_OPTIONS = ("ca_cert", "client_cert", "client_cert_key")
_NAME = re.compile(r"[A-Za-z_][\w-]{0,99}", re.ASCII)
_URL_FORMAT = "http[s]://[USER:PASSWORD@]HOST[:PORT][/DATABASE], with special characters percent-encoded"


@dataclass(frozen=True, slots=True)
class ClickHouseLocation:
    """A database. Neither its string form nor its repr contains credentials."""

    description: str
    database: str
    client_options: dict[str, Any] = field(repr=False)
    directory: Path | None = None
    """The data directory of the embedded engine, or None for a server."""
    cluster: str | None = None
    """The cluster on which a missing database is created as a replicated one."""

    def __str__(self) -> str:
        return self.description

    @classmethod
    def from_directory(cls, directory: Path, database: str = DEFAULT_DATABASE) -> ClickHouseLocation:
        """Return a database of the embedded engine. A process can have only one `directory` open at a time."""
        return cls(str(directory), database, {"interface": "chdb", "path": str(directory)}, directory)

    @classmethod
    def from_url(cls, url: str) -> ClickHouseLocation:
        """Parse the `url` of a server's HTTP interface. Raise ValueError, whose message does not repeat `url`."""
        try:
            parts = urlsplit(url.strip().strip("\"'"))
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
        except ValueError, KeyError:
            raise ValueError(f"expected {_URL_FORMAT}") from None
        # An unescaped "/", "?" or "#" in a password moves the rest of it out of the authority.
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError(f"expected {_URL_FORMAT}")
        options: dict[str, Any] = dict(parse_qsl(parts.query))
        database, cluster = unquote(parts.path.strip("/")) or DEFAULT_DATABASE, options.pop("cluster", None)
        if not options.keys() <= set(_TLS_OPTIONS):
            raise ValueError(f"the only supported URL parameters are cluster, {', '.join(_TLS_OPTIONS)}")
        if options and parts.scheme != "https":
            raise ValueError(f"{', '.join(options)} requires an https:// URL")
        if not all(_NAME.fullmatch(name) for name in (database, cluster) if name):
            raise ValueError("a database or cluster name must consist of ASCII letters, digits, _ and -")
        options |= {
            "interface": parts.scheme,
            "host": parts.hostname,
            "port": port,
            "username": unquote(parts.username or "default"),
            "password": unquote(parts.password or ""),
        }
        description = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{database}"
        return cls(description, database, options, cluster=cluster)
