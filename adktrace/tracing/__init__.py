"""Monitors that convert steps to spans and metrics. Each imports its libraries on first use."""

lazy from adktrace.tracing.metrics_monitor import MetricsMonitor
lazy from adktrace.tracing.tracing_monitor import TracingMonitor

__all__ = ["MetricsMonitor", "TracingMonitor"]
