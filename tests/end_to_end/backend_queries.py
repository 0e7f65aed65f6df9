"""Queries Jaeger for turns and Prometheus for metrics."""

import json
import time

import httpx

from tests.support.programs import wait_until


def wait_until_visible(monitor, sidecar, jaeger, prometheus):
    """Return once Jaeger and Prometheus know of every step that has ended."""
    assert monitor.flush(60)
    stored_by = time.time()
    sidecar.wait_until_forwarded()
    stored = sidecar.read_metric("adktrace_sidecar_spans_total", result="accepted")
    wait_until(lambda: jaeger.read_counter("jaeger_spans_saved_by_svc_total") == stored)
    wait_until(lambda: prometheus.query_sum(f"timestamp(up == 1) and timestamp(up) > {stored_by}"), interval=0.2)


def fetch_turn_spans(jaeger, service, turn_id):
    """The spans of every trace that Jaeger's search finds by the turn's id."""
    query = {"service": service, "tags": json.dumps({"adktrace.turn.id": turn_id})}
    result = httpx.get(f"{jaeger.url}/api/traces", params=query, timeout=60, trust_env=False).raise_for_status()
    return [span for trace in result.json()["data"] for span in jaeger.fetch_spans(trace["traceID"])]


def format_tree(spans, parent=None, indent=""):
    """Return a line for each span, with any outcome but ok. Siblings are in the order of their start."""
    lines = ""
    for span in sorted(spans, key=lambda span: span["startTime"]):
        if next((ref["spanID"] for ref in span["references"] if ref["refType"] == "CHILD_OF"), None) == parent:
            outcome = f" [{span['attributes']['adktrace.outcome']}]".removesuffix(" [ok]")
            lines += f"{indent}{span['operationName']}{outcome}\n{format_tree(spans, span['spanID'], indent + '  ')}"
    return lines


def query_sums(prometheus, selector, *labels):
    """Return the sums above zero, by the values of the labels joined with spaces."""
    rows = prometheus.query(f"sum by ({', '.join(labels)}) (adktrace_{selector}) > 0")
    return {" ".join(result[label] for label in labels): value for result, value in rows}
