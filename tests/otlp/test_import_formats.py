import json
import subprocess
from io import StringIO

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

from adktrace.otlp.errors import BadRequestError
from tests.otlp.helpers import parse_spans, read_file
from tests.support.programs import require_program
from tests.support.spans import build_request, decode_spans

START_NS = 1_800_000_000_123_456_000
TRACE_ID, SPAN_ID, PARENT_ID = "0" * 16 + "ab" * 8, "cd" * 8, "0" + "e" * 15
ATTRIBUTES = {
    "text": 'Zoë\'s "note" `x` \\ \x1b {\n  resource: [Object] => undefined\n}\n' * 3,
    "count": 3,
    "ratio": 0.5,
    "is.cached": True,
    "gen_ai.response.finish_reasons": ["stop"],
}

JAEGER_TRACE = {
    "traceID": "ab" * 8,
    "processes": {"p1": {"serviceName": "shop", "tags": None}},
    "spans": [
        {
            "traceID": "ab" * 8,
            "spanID": SPAN_ID,
            "processID": "p1",
            "operationName": "chat",
            "startTime": START_NS // 1000,
            "duration": 7,
            "references": [{"refType": "CHILD_OF", "traceID": "ab" * 8, "spanID": "e" * 15}],
            "tags": [
                {"key": "otel.library.name", "type": "string", "value": "acme"},
                {"key": "error", "type": "bool", "value": True},
                {"key": "seed", "type": "int64", "value": str(2**60 + 1)},
            ],
        }
    ],
}

# Prints an object with the fields and options of the JavaScript exporter.
JAVASCRIPT_PROGRAM = """
const [traceId, id, spanId, attributes] = JSON.parse(process.argv[1]);
class TraceState { _internalState = new Map([['a', 'b']]) }
console.log('listening on {port}');
console.dir({
  resource: {attributes: {'service.name': 'shop'}}, instrumentationScope: {name: 'acme', version: undefined}, traceId,
  parentSpanContext: {traceId, spanId, traceState: new TraceState()}, traceState: 'a=b', name: 'chat', id, kind: 2,
  timestamp: 1800000000123456, duration: 7.25, status: {code: 2, message: 'down'},
  attributes: {...attributes, long: 'x'.repeat(10001), many: Array(101).fill(1)},
  events: [{name: 'retry', attributes: {attempt: 2, list: [1]}, time: [1800000000, 5]}],
  links: [{context: {traceId, spanId, traceState: new TraceState()}, attributes: Object.create(null)}],
}, {depth: 3, colors: true});
"""


def print_python_span():
    """Return the console exporter's output for a span, and the request that the OTLP exporter would send."""
    output = StringIO()
    provider = TracerProvider(resource=Resource({"service.name": "shop"}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=output)))
    parent = SpanContext(
        int(TRACE_ID, 16), int(PARENT_ID, 16), True, TraceFlags(1), TraceState([("a", "b"), ("c", "d")])
    )
    context, links = set_span_in_context(NonRecordingSpan(parent)), [Link(parent, {"why": "retry"})]
    span = provider.get_tracer("acme").start_span("chat", context, SpanKind.CLIENT, ATTRIBUTES, links, START_NS)
    span.record_exception(ValueError("down"), timestamp=START_NS)
    span.set_status(StatusCode.ERROR, "down")
    span.end(START_NS + 7000)
    return output.getvalue(), encode_spans([span]).SerializeToString()


PYTHON_OUTPUT, PYTHON_REQUEST = print_python_span()


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: f"starting {{\n{text}Answer: [1]\n".encode(),
        lambda text: f"no newline{text}".replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"starting\n{text}".replace("\n", " \r").encode(),
        lambda text: json.dumps(json.loads(text)).encode(),
    ],
    ids=["plain", "among other output", "from PowerShell", "trailing spaces and CR", "one line"],
)
def test_python_console_output_equals_otlp_export_except_for_scope(save):
    [expected] = parse_spans(PYTHON_REQUEST)
    expected.scope = ""
    request = read_file(save(PYTHON_OUTPUT))
    assert parse_spans(request) == [expected]
    assert decode_spans(request)[0].kind == decode_spans(PYTHON_REQUEST)[0].kind


def test_javascript_console_output_is_read():
    argument = json.dumps([TRACE_ID, SPAN_ID, PARENT_ID, ATTRIBUTES])
    command = [require_program("node"), "-e", JAVASCRIPT_PROGRAM, argument]
    request = read_file(subprocess.run(command, capture_output=True, check=True).stdout)
    [span] = parse_spans(request)
    assert (span.trace_id.hex(), span.span_id.hex(), span.parent_id.hex()) == (TRACE_ID, SPAN_ID, PARENT_ID)
    assert (span.service, span.scope, span.trace_state, span.status_message) == ("shop", "acme", "a=b", "down")
    assert (span.start_ns, span.duration_ns, span.failed, decode_spans(request)[0].kind) == (START_NS, 7250, True, 3)
    assert span.attributes == ATTRIBUTES | {"long": "x" * 10_000, "many": [1] * 100}
    assert span.events == [("retry", 1_800_000_000_000_000_005, {"attempt": 2, "list": None})]
    assert span.links == [(span.trace_id, span.parent_id, {})]


def test_protobuf_that_quotes_console_output_is_read_as_protobuf():
    request = build_request([{"name": PYTHON_OUTPUT}])
    assert read_file(request) == request


@pytest.mark.parametrize("document", [JAEGER_TRACE, {"data": [JAEGER_TRACE]}])
def test_jaeger_ids_are_padded_and_tags_become_fields(document):
    [span] = parse_spans(read_file(json.dumps(document).encode()))
    assert (span.trace_id.hex(), span.parent_id.hex(), span.duration_ns) == (TRACE_ID, PARENT_ID, 7000)
    assert (span.service, span.scope, span.failed, span.attributes) == ("shop", "acme", True, {"seed": 2**60 + 1})


def test_grafana_download_of_a_tempo_trace_is_read():
    fields = {"traceId": TRACE_ID, "spanId": SPAN_ID, "parentSpanId": "0" * 16, "startTimeUnixNano": START_NS}
    group = {"instrumentationLibrary": {"name": "acme"}, "spans": [fields]}
    [span] = parse_spans(read_file(json.dumps({"batches": [{"instrumentationLibrarySpans": [group]}]}).encode()))
    assert (span.trace_id.hex(), span.parent_id, span.scope, span.start_ns) == (TRACE_ID, b"", "acme", START_NS)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("log\n" + PYTHON_OUTPUT[:-9], "span at line 2 is truncated"),
        (PYTHON_OUTPUT.replace('    "kind"', 'log\n    "kind"'), "span at line 1 is malformed"),
        (PYTHON_OUTPUT.replace("2027-", "year-"), "console exporter span has an invalid value.*year-"),
        (json.dumps(JAEGER_TRACE).replace("startTime", "start"), "Jaeger trace lacks the key 'startTime'"),
        (PYTHON_OUTPUT.replace('"ERROR"', '"FAILED"'), "status code 'FAILED' is not"),
        (json.dumps(JAEGER_TRACE).replace("CHILD_OF", "PARENT"), "refType 'PARENT' is not"),
        ('{"batches": [1]}', "Tempo trace has an invalid value"),
    ],
    ids=range(7),
)
def test_invalid_file_raises_error_that_names_cause(text, expected_message):
    with pytest.raises(BadRequestError, match=expected_message):
        read_file(text.encode())


@given(st.data(), st.sampled_from([None, True, -1, 1e999, "x", [], [1], {}, {"a": 1}]))
def test_field_of_wrong_type_raises_only_bad_request_error(data, value):
    text = data.draw(st.sampled_from([json.dumps(JAEGER_TRACE), PYTHON_OUTPUT]))
    parent = document = json.loads(text)
    while True:
        key = data.draw(st.sampled_from(list(parent) if type(parent) is dict else range(len(parent))))
        if not (type(parent[key]) in (dict, list) and parent[key] and data.draw(st.booleans())):
            break
        parent = parent[key]
    parent[key] = value
    try:
        request = read_file(json.dumps(document).encode())
    except BadRequestError:
        return
    assert len(decode_spans(request)) <= 1
