"""The agent runtime. It reports steps to monitors and has no dependency on telemetry libraries."""
