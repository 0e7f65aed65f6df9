"""Host normalization, and matching of hosts against patterns and IP networks."""

import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

import idna

from adktrace.runtime.permissions.globs import GLOBSTAR, Glob, compile_name_pattern

MAX_HOST_LENGTH = 253
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0")

_HOST_NAME_PATTERN = re.compile(r"[a-z0-9_*-]+(\.[a-z0-9_*-]+)*")
_NUMERIC_LABEL_PATTERN = re.compile(r"[0-9]+|0x[0-9a-f]*")


@dataclass(frozen=True, slots=True)
class Host:
    """A host in canonical form. `address` is set if the host is an IP address literal."""

    name: str
    address: IPv4Address | IPv6Address | None = None

    @property
    def is_loopback(self) -> bool:
        """Whether the host is a localhost name, a loopback address or the unspecified address."""
        if self.address is None:
            return self.name.rpartition(".")[2] == "localhost"
        return self.address.is_loopback or self.address.is_unspecified


HostMatcher = Callable[[Host], bool]


def parse_host(text: str) -> Host:
    """Parse the host component `text` of a URL into canonical form, or raise ValueError."""
    if text.startswith("["):
        if not text.endswith("]") or "%" in text:
            raise ValueError("An IPv6 address must be in brackets and have no zone id, as in [::1].")
        address = IPv6Address(text[1:-1])
        mapped = address.ipv4_mapped
        return Host(f"[{address}]", address) if mapped is None else Host(str(mapped), mapped)
    name = _normalize_host_name(text)
    if "*" in name:
        raise ValueError("The host of a requested URL must not contain *. Wildcards are valid only in rules.")
    if not _NUMERIC_LABEL_PATTERN.fullmatch(name.rpartition(".")[2]):
        return Host(name)
    try:
        # Resolvers also accept 2130706433, 0x7f.1 and 0177.0.0.1 as IPv4 addresses.
        ipv4_address = IPv4Address(socket.inet_aton(name))
    except OSError:
        raise ValueError("The host is not a valid IPv4 address. Write four octets from 0 to 255.") from None
    return Host(str(ipv4_address), ipv4_address)


def compile_host_pattern(pattern: str, *, broad: bool) -> HostMatcher:
    """Return a predicate for the host `pattern`. If `broad` is true, one loopback host matches all of them."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+){0,2}\.?", pattern):
        raise ValueError(
            f"The IPv4 address {pattern!r} is incomplete. Write four octets, or a range such as 10.0.0.0/8."
        )
    matcher = (
        _compile_wildcard_pattern(_normalize_host_name(pattern), broad)
        if "*" in pattern
        else _compile_exact_pattern(parse_host(pattern))
    )
    return _add_loopback_aliases(matcher) if broad else matcher


def compile_network_pattern(network: IPv4Network | IPv6Network, *, broad: bool) -> HostMatcher:
    """Return a predicate for the addresses in `network`. If `broad` is true, one loopback host matches all of them."""

    def is_in_network(host: Host) -> bool:
        return host.address is not None and host.address in network

    return _add_loopback_aliases(is_in_network) if broad else is_in_network


def _add_loopback_aliases(matcher: HostMatcher) -> HostMatcher:
    if any(matcher(parse_host(alias)) for alias in LOOPBACK_HOSTS):
        return lambda host: host.is_loopback or matcher(host)
    return matcher


def _compile_exact_pattern(expected: Host) -> HostMatcher:
    return lambda host: host.name == expected.name


def _compile_wildcard_pattern(pattern: str, broad: bool) -> HostMatcher:
    if not pattern.strip("*"):
        return lambda host: True
    name_matcher = compile_name_pattern(pattern)
    if re.fullmatch(r"[0-9*.]+", pattern) and pattern.strip("*."):
        # 10.* matches IPv4 addresses only, not 10.example.com.
        return lambda host: isinstance(host.address, IPv4Address) and bool(name_matcher(host.name))
    if broad:
        # The leading dot makes *.example.com match example.com itself.
        return lambda host: bool(name_matcher(host.name) or name_matcher(f".{host.name}"))
    first_label, *other_labels = pattern.split(".")
    matches_subdomains = not first_label.strip("*")
    if "*" in "".join((other_labels if matches_subdomains else [first_label, *other_labels])[-2:]):
        raise ValueError(
            f"The host {pattern!r} would also allow unrelated domains. Write example.com or *.example.com."
        )
    labels = Glob(["*", GLOBSTAR, *other_labels] if matches_subdomains else [first_label, *other_labels], broad=False)
    return lambda host: labels.is_match(host.name.split("."))


def _normalize_host_name(text: str) -> str:
    if len(text) > MAX_HOST_LENGTH + 1:
        raise ValueError(f"The host must have at most {MAX_HOST_LENGTH} characters, got {len(text)}.")
    if not text.isascii():
        labels = idna.uts46_remap(text, std3_rules=False).split(".")
        text = ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    name = text.lower().removesuffix(".")
    if not _HOST_NAME_PATTERN.fullmatch(name):
        raise ValueError("The host is missing or malformed. Expected a URL such as https://example.com/path.")
    return name
