"""The settings of a sidecar and a server, read from command-line flags and environment variables."""

from adktrace.sidecar.config.addresses import Address
from adktrace.sidecar.config.settings import (
    ClientSettings,
    ServerSettings,
    ServiceSettings,
    SidecarSettings,
    validate_settings,
)

__all__ = ["Address", "ClientSettings", "ServerSettings", "ServiceSettings", "SidecarSettings", "validate_settings"]
