"""The name under which the server shows a process."""

import socket

from opentelemetry.sdk.resources import OTELResourceDetector

from adktrace.semconv.values import parse_text


def detect_pod_name() -> str:
    """Return `k8s.pod.name` or `host.name` from OTEL_RESOURCE_ATTRIBUTES, or else the host name."""
    attributes = OTELResourceDetector().detect().attributes
    return parse_text(attributes.get("k8s.pod.name") or attributes.get("host.name") or socket.gethostname())
