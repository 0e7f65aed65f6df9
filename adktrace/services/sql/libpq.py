"""Translates the libpq parameters of a PostgreSQL URL for asyncpg, which sends unknown names to the server."""

import socket
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode

_DEFAULT_CONNECT_TIMEOUT_SECONDS = 10

# asyncpg does not implement these. Each lists the values that its behaviour satisfies, besides the empty string.
_SUPPORTED_VALUES: dict[str, tuple[str, ...]] = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "load_balance_hosts": ("disable",),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "oauth_ca_file": (),
    "oauth_client_id": (),
    "oauth_client_secret": (),
    "oauth_issuer": (),
    "oauth_scope": (),
    "replication": ("0", "false", "no", "off"),
    "require_auth": (),
    "requirepeer": (),
    "scram_client_key": (),
    "scram_server_key": (),
    "sslcertmode": ("allow",),
    "sslcompression": ("0", "1"),  # Servers since PostgreSQL 14 never compress.
    "sslcrldir": (),
    "sslkeylogfile": (),
    "sslsni": ("1",),
}
# A constant is None on a platform that lacks the option, where libpq also ignores it. macOS names it TCP_KEEPALIVE.
_TCP_OPTIONS: dict[str, int | None] = {
    "keepalives_idle": getattr(socket, "TCP_KEEPIDLE", getattr(socket, "TCP_KEEPALIVE", None)),
    "keepalives_interval": getattr(socket, "TCP_KEEPINTVL", None),
    "keepalives_count": getattr(socket, "TCP_KEEPCNT", None),
    "tcp_user_timeout": getattr(socket, "TCP_USER_TIMEOUT", None),
}
_ARGUMENT_NAMES = {"dbname": "database", "user": "user", "password": "password", "servicefile": "servicefile"}

type SocketOption = tuple[int, int, int]
"""The level, name and value for `setsockopt`."""


class ConnectionSettings(NamedTuple):
    """The `dsn` and keyword `arguments` for `asyncpg.connect`, and the `socket_options` of a TCP connection."""

    dsn: str
    arguments: dict[str, Any]
    socket_options: list[SocketOption]


def translate_parameters(address: str, parameters: Mapping[str, str]) -> ConnectionSettings:
    """Return the settings for a URL with `address` between `://` and its query `parameters`.

    Raises:
        ValueError: A parameter is malformed, or requires a feature that asyncpg lacks. The message omits its value.
    """
    query = dict(parameters)
    for name, values in _SUPPORTED_VALUES.items():
        if query.pop(name, "") not in ("", *values):
            alternative = f", or set it to {' or '.join(values)}" if values else ""
            raise ValueError(f"url sets {name} to a value that asyncpg does not support. Remove it{alternative}.")
    query.pop("client_encoding", None)  # asyncpg requires UTF-8, and all content is stored as bytes.
    if fallback_name := query.pop("fallback_application_name", None):
        query.setdefault("application_name", fallback_name)
    _translate_tls_parameters(query)
    timeout_seconds = _pop_number(query, "connect_timeout", float, _DEFAULT_CONNECT_TIMEOUT_SECONDS)
    # In libpq a parameter overrides the rest of the URL, whereas asyncpg would ignore it.
    arguments: dict[str, Any] = {
        argument: query.pop(name) for name, argument in _ARGUMENT_NAMES.items() if name in query
    }
    arguments |= _pop_server_addresses(address, query) | {"timeout": timeout_seconds if timeout_seconds > 0 else None}
    socket_options = _pop_socket_options(query)
    return ConnectionSettings(f"postgresql://{address}?{urlencode(query, quote_via=quote)}", arguments, socket_options)


def _translate_tls_parameters(query: dict[str, str]) -> None:
    if "ssl" in query:
        mode = query.pop("ssl").lower()
        query["sslmode"] = {"true": "require", "false": "disable"}.get(mode, mode)
    if query.pop("requiressl", "0") != "0":
        query.setdefault("sslmode", "require")
    if query.get("sslrootcert") == "system":
        if query.setdefault("sslmode", "verify-full") != "verify-full":
            raise ValueError("url has sslrootcert=system, which requires sslmode=verify-full.")
        if not (path := ssl.get_default_verify_paths().cafile):
            raise ValueError("url has sslrootcert=system, but the system has no CA file. Set it to a PEM file's path.")
        query["sslrootcert"] = path


def _pop_server_addresses(address: str, query: dict[str, str]) -> dict[str, Any]:
    """Return the `host` and `port` arguments if `query` overrides either part of `address`."""
    if not query.keys() & {"host", "hostaddr", "port"}:
        return {}
    hosts, ports = [], []
    for entry in filter(None, address.rpartition("@")[2].partition("/")[0].split(",")):
        host, _, port = (entry, "", "") if entry.endswith("]") or ":" not in entry else entry.rpartition(":")
        hosts.append(unquote(host.strip("[]")))
        ports.append(port)
    if "host" in query and "port" not in query and not any(ports) and "hostaddr" not in query and not any(hosts):
        return {}  # asyncpg parses this form, including its `host=name:port` extension.
    if "host" in query:
        hosts = query.pop("host").split(",")
    if "hostaddr" in query:
        if any(hosts) and query.get("sslmode") == "verify-full":
            raise ValueError("url has hostaddr, with which asyncpg cannot verify the host name. Remove hostaddr.")
        hosts = query.pop("hostaddr").split(",")
    if "port" in query:
        ports = query.pop("port").split(",")
    if not all(port.isdecimal() for port in ports if port):
        raise ValueError("port in url must be a number, or a comma-separated list of numbers.")
    return {
        "host": hosts if any(hosts) else None,
        "port": [int(port or 5432) for port in ports] if any(ports) else None,
    }


def _pop_socket_options(query: dict[str, str]) -> list[SocketOption]:
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(_pop_number(query, "keepalives", int, 1) != 0))]
    for name, option in _TCP_OPTIONS.items():
        # Zero selects the system's default.
        if (value := _pop_number(query, name, int, 0)) > 0 and option is not None:
            options.append((socket.IPPROTO_TCP, option, value))
    return options


def _pop_number[T: (int, float)](query: dict[str, str], name: str, number_type: type[T], default: T) -> T:
    try:
        return number_type(query.pop(name, default))
    except ValueError:
        raise ValueError(f"{name} in url must be an integer.") from None
