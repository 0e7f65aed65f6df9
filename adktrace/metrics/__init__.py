"""Metric definitions, recording, aggregation and Prometheus exposition."""
