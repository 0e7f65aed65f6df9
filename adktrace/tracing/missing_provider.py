"""Warns when a step creates a span that the OpenTelemetry API discards, because no tracer provider is set."""

import logging
from functools import cache
from types import FrameType

from opentelemetry.trace import NoOpTracer, ProxyTracer

logger = logging.getLogger("adktrace.tracing")

NOOP_START_SPAN_CODE = NoOpTracer.start_span.__code__
"""The API has no hook for a discarded span. This function's call to the current span is the only sign of one."""

_API_PACKAGES = ("opentelemetry", "contextlib")
# The span of an MCP client's request duplicates the tool's span.
_IGNORED_PACKAGES = ("mcp",)


def report_discarded_span(noop_frame: FrameType) -> None:
    """Log the module that called `NoOpTracer.start_span` in `noop_frame`, unless it chose that tracer itself."""
    frame, is_global_tracer = noop_frame, False
    while _get_package(frame) in _API_PACKAGES and frame.f_back is not None:
        is_global_tracer |= isinstance(frame.f_locals.get("self"), ProxyTracer)
        frame = frame.f_back
    if is_global_tracer and _get_package(frame) not in _IGNORED_PACKAGES:
        _log_once(str(frame.f_globals.get("__name__")))


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@cache
def _log_once(module_name: str) -> None:
    logger.warning(
        "The spans that the module %s creates inside a step are discarded, because the application has no tracer "
        "provider. To export them, call opentelemetry.trace.set_tracer_provider with a provider that has an exporter.",
        module_name,
    )
