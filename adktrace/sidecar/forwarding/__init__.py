"""Forwards stored spans to other backends."""

from adktrace.sidecar.forwarding.forwarder import run_forwarders

__all__ = ["run_forwarders"]
