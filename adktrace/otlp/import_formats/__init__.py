"""Converts the JSON documents of other tracing tools to OTLP/JSON requests."""

from collections.abc import Iterator
from typing import Any

from adktrace.otlp.errors import BadRequestError
from adktrace.otlp.import_formats import console, jaeger, tempo


def convert_document(document: Any) -> Iterator[Any]:
    """Yield the requests in `document`, or `document` itself if it has no other format. Raise BadRequestError."""
    match document:
        case {"result": {**request}} | {"trace": {**request}}:
            # The envelopes of Jaeger's v3 API and Tempo's v2 API.
            yield request
            return
        case {"batches": _}:
            description, requests = "Tempo trace", tempo.convert_trace(document)
        case {"data": [*traces]}:
            description, requests = "Jaeger trace", jaeger.convert_traces(traces)
        case {"traceID": _, "spans": _}:
            description, requests = "Jaeger trace", jaeger.convert_traces([document])
        case {"context": {"span_id": _}}:
            description, requests = "console exporter span", console.convert_python_span(document)
        case {"traceId": _, "id": _}:
            description, requests = "console exporter span", console.convert_javascript_span(document)
        case _:
            yield document
            return
    try:
        yield from requests
    except KeyError as error:
        raise BadRequestError(f"A {description} lacks the key {error.args[0]!r:.100}.") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise BadRequestError(f"A {description} has an invalid value: {error!s:.200}.") from None
