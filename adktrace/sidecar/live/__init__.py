"""The steps that are currently open, as reported by the processes that run them."""

from adktrace.sidecar.live.steps import LiveSteps, OpenStep

__all__ = ["LiveSteps", "OpenStep"]
