"""Converts a trace from Tempo's v1 API or Grafana's download, which is OTLP with earlier field names."""

from collections.abc import Iterator

from adktrace.otlp.import_formats.builder import JsonObject


def convert_trace(trace: JsonObject) -> Iterator[JsonObject]:
    """Yield one request for each batch of `trace`."""
    for batch in trace["batches"] or ():
        groups = batch.get("scopeSpans") or batch.get("instrumentationLibrarySpans") or []
        for group in groups:
            group.setdefault("scope", group.get("instrumentationLibrary"))
            for span in group.get("spans") or ():
                # Grafana may write zeros as the parent of a root span.
                if span.get("parentSpanId") == "0" * 16:
                    del span["parentSpanId"]
        yield {"resourceSpans": [batch | {"scopeSpans": groups}]}
