"""Parses the URLs of web requests and matches them against rules by scheme, host, port, path and method."""

import fnmatch
import glob
import re
import reprlib
from dataclasses import dataclass
from http import HTTPMethod
from ipaddress import IPv4Network, IPv6Network, ip_network
from urllib.parse import quote, unquote, unquote_to_bytes

from adktrace.core.permissions import WebAccess
from adktrace.core.text import strip_quotes
from adktrace.runtime.permissions.globs import GLOBSTAR, Glob, reject_unsupported_syntax
from adktrace.runtime.permissions.hosts import Host, compile_host_pattern, compile_network_pattern, parse_host

MAX_URL_LENGTH = 65_536
DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}
HTTP_METHODS = frozenset(
    (*HTTPMethod, "QUERY", "PURGE", "PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT")
)

# urlsplit strips tabs and newlines and does not support wildcards, so this pattern splits requests and rules.
_URL_PATTERN = re.compile(
    r"(?:(?P<scheme>[A-Za-z*][A-Za-z0-9+.*-]*)://)?(?:(?P<user>[^/?#]*)@)?"
    r"(?P<host>\[[^\]/?#]*\]|[^:/?#]*)(?::(?P<port>[^/?#]*))?(?P<path>/[^?#]*)?(?P<query>\?[^#]*)?(?P<fragment>#.*)?"
)


@dataclass(frozen=True, slots=True)
class ResolvedUrl:
    """A web request with its URL parsed and normalized.

    Attributes:
        access: The request, with the canonical URL. It includes the query, which the approver needs to see.
        resource: The canonical URL without credentials, query and fragment.
        scheme: The scheme, in lower case.
        host: The canonical host.
        port: The explicit or default port, or None if the scheme has no known default.
        path_variants: The decoded path segments under strict and under lenient parsing.
    """

    access: WebAccess
    resource: str
    scheme: str
    host: Host
    port: int | None
    path_variants: tuple[list[str], ...]


def resolve_url(access: WebAccess) -> ResolvedUrl:
    """Parse and normalize `access`. Raise TypeError or ValueError if its URL or method is invalid."""
    method = "GET" if access.method is None else _parse_method(access.method)
    url = _split_url(access.url)
    scheme = (url["scheme"] or "").lower()
    if not scheme or "*" in scheme:
        raise ValueError("url must have a scheme, as in https://example.com/path.")
    host = parse_host(url["host"])
    port = _parse_port(url["port"]) if url["port"] else DEFAULT_PORTS.get(scheme)
    path = url["path"] or "/"
    port_suffix = "" if port == DEFAULT_PORTS.get(scheme) else f":{port}"
    segments = _remove_dot_segments(path.split("/")[1:])
    canonical_path = "/".join(quote(unquote_to_bytes(segment), "!$&'()*+,;=:@") for segment in segments)
    resource = f"{scheme}://{host.name}{port_suffix}/{canonical_path}"
    path_variants = tuple([_decode_segment(name) for name in variant] for variant in _split_path_variants(path))
    return ResolvedUrl(WebAccess(resource + (url["query"] or ""), method), resource, scheme, host, port, path_variants)


class WebRule:
    """A compiled WebAccess rule.

    `broad` selects the matching of deny and ask rules. `text` is the form of the rule that steps record.
    """

    def __init__(self, rule: WebAccess, *, broad: bool) -> None:
        url = _split_url(rule.url, is_rule=True)
        default_method = "*" if broad else "GET"
        self._method = (
            default_method if rule.method is None else "*" if rule.method == "*" else _parse_method(rule.method)
        )
        self._broad = broad
        self.text = f"{self._method} {url.string}"

        path, port = url["path"] or "/", url["port"]
        network = _parse_network(url)
        if network is None:
            self._host_matcher = compile_host_pattern(url["host"], broad=broad)
        else:
            self._host_matcher, path = compile_network_pattern(network, broad=broad), "/"
        any_host = not url["host"].strip("*")
        self._schemes = _expand_schemes(url["scheme"], broad, any_host)
        self._any_port = port == "*" or (port is None and (broad or (any_host and not url["scheme"])))
        self._port = None if port in (None, "*") else _parse_port(port)
        suffix = [GLOBSTAR] if path.endswith("/") else []
        self._path_globs = [
            Glob([*map(_convert_to_glob, variant), *suffix], broad=broad) for variant in _split_path_variants(path)
        ]

    def is_match(self, url: ResolvedUrl) -> bool:
        """Return whether the rule applies to the method, scheme, port, host and path of `url`."""
        if self._method not in ("*", url.access.method):
            return False
        if self._schemes is not None and url.scheme not in self._schemes:
            return False
        if not self._any_port and url.port != (DEFAULT_PORTS.get(url.scheme) if self._port is None else self._port):
            return False
        if not self._host_matcher(url.host):
            return False
        path_matches = (
            path.is_match(variant) for path, variant in zip(self._path_globs, url.path_variants, strict=True)
        )
        return any(path_matches) if self._broad else all(path_matches)


def _split_url(text: object, *, is_rule: bool = False) -> re.Match[str]:
    if not isinstance(text, str):
        raise TypeError(f"url must be a str, got {type(text).__name__}. Convert it with str().")
    if len(text) > MAX_URL_LENGTH:
        raise ValueError(f"url must have at most {MAX_URL_LENGTH} characters, got {len(text)}.")
    text = strip_quotes(text) if is_rule else text.strip(" \t\r\n")
    # HTTP clients parse these characters differently, so the request could reach a host other than the checked one.
    if re.search(r"[\x00-\x1f\x7f]|^[^?#]*\\", text):
        raise ValueError("url must not contain a backslash or a control character. Percent-encode it.")
    url = _URL_PATTERN.fullmatch(text)
    if url is None:
        raise ValueError("url is malformed. Expected a URL such as https://example.com/path.")
    if is_rule:
        reject_unsupported_syntax(text)
        if url["user"] is not None or url["query"] or url["fragment"]:
            raise ValueError("Only scheme, host, port and path are matched. Remove the user name, query or fragment.")
    return url


def _parse_method(method: object) -> str:
    name = method.strip().upper() if isinstance(method, str) else ""
    if name not in HTTP_METHODS:
        raise ValueError(f"method must be one HTTP method, such as GET or POST, got {reprlib.repr(method)}.")
    return name


def _parse_port(text: str) -> int:
    if not re.fullmatch(r"0*[0-9]{1,5}", text) or int(text[-5:]) > 65_535:
        # The message omits `text`: in a malformed URL it can be part of a password.
        raise ValueError("The port must be an integer up to 65535, as in https://example.com:8443 or http://[::1]:80.")
    return int(text[-5:])


def _expand_schemes(pattern: str | None, broad: bool, any_host: bool) -> frozenset[str] | None:
    """Return the schemes that `pattern` matches, or None if it matches every scheme."""
    if pattern in (None, "*"):
        return None if broad else frozenset(DEFAULT_PORTS if pattern else ("http", "https"))
    schemes = frozenset(fnmatch.filter(DEFAULT_PORTS, str(pattern).lower()))
    if not schemes:
        raise ValueError(
            f"The scheme must be one of {', '.join(DEFAULT_PORTS)}, got {pattern!r}. Omit it to deny every scheme."
        )
    # A deny or ask rule for a host's https URL also applies to its http URL.
    return schemes | {"http"} if broad and "https" in schemes and not any_host else schemes


def _parse_network(url: re.Match[str]) -> IPv4Network | IPv6Network | None:
    """Return the network if `url` is in CIDR notation, such as 10.0.0.0/8. In http://10.0.0.1/8, /8 is a path."""
    if not re.fullmatch(r"/[0-9]+", url["path"] or ""):
        return None
    try:
        return ip_network(url["host"].strip("[]") + url["path"], strict=bool(url["scheme"]))
    except ValueError:
        return None


def _split_path_variants(path: str) -> tuple[list[str], list[str]]:
    """Return the segments of `path` as RFC 3986 defines them, and as a lenient server parses them.

    A lenient server decodes percent-encoded separators, even repeatedly, merges slashes and drops ;parameters.
    """
    lenient_path = re.sub(r"(?i)%(?:25)*2e", ".", re.sub(r"(?i)%(?:25)*(?:2f|5c)", "/", path))
    merged_segments = [name for segment in lenient_path.split("/") if (name := segment.partition(";")[0])]
    strict_segments = [name for name in _remove_dot_segments(path.split("/")[1:]) if name]
    return strict_segments, [name for name in _remove_dot_segments(merged_segments) if name]


def _remove_dot_segments(segments: list[str]) -> list[str]:
    output_segments: list[str] = []
    for segment in segments:
        decoded = segment.lower().replace("%2e", ".")
        if decoded == "..":
            del output_segments[-1:]
        elif decoded != ".":
            output_segments.append(segment)
    return output_segments


def _decode_segment(segment: str) -> str:
    return unquote(segment, errors="surrogateescape")


def _convert_to_glob(segment: str) -> str:
    """Convert `segment` to a glob in which only an unencoded * is a wildcard; %2A and brackets are literal."""
    return "*".join(glob.escape(_decode_segment(literal)) for literal in segment.split("*"))
