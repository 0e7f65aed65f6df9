import gzip
import json
import random
from compression import zstd

import pytest
from google.protobuf.json_format import MessageToJson
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from adktrace.otlp import files
from adktrace.otlp.errors import BadRequestError
from adktrace.otlp.json import protobuf_to_json
from adktrace.otlp.requests import split_request
from tests.otlp.helpers import read_file
from tests.support.spans import TurnSpans, build_request, decode_spans

REQUESTS = [build_request(TurnSpans(random.Random(seed), user="Zoë 😀").add_typical_steps().spans) for seed in range(3)]
PROTOBUF = b"".join(REQUESTS)
LINES = b"".join(map(protobuf_to_json, REQUESTS)).decode()
DOCUMENTS = [json.loads(line) for line in LINES.splitlines()]


def compress_each(requests):
    return b"".join(len(frame).to_bytes(4) + frame for frame in map(zstd.compress, requests))


FILES_BY_FORMAT = {
    "protobuf": PROTOBUF,
    "protobuf with lengths": b"".join(len(request).to_bytes(4) + request for request in REQUESTS),
    "zstd protobuf with lengths": compress_each(REQUESTS),
    "zstd JSON with lengths": compress_each(LINES.encode().splitlines()),
    "Jaeger's v3 API": "".join(json.dumps({"result": document}) for document in DOCUMENTS).encode(),
    "Tempo's v2 API": json.dumps([{"trace": document} for document in DOCUMENTS]).encode(),
    "Tempo's v1 API": LINES.replace('"resourceSpans"', '"batches"').encode(),
    "one document": protobuf_to_json(PROTOBUF),
    "lines": LINES.encode(),
    "lines with blanks and CRLF": ("\n \n" + LINES).replace("\n", "\r\n\r\n").encode(),
    "indented documents": "\n".join(json.dumps(document, indent=2) for document in DOCUMENTS).encode(),
    "a list": json.dumps(DOCUMENTS).encode(),
    "between other signals": ('{"resourceMetrics": []}\n' + LINES + '{"resourceLogs": []}').encode(),
    "joined files with BOMs": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
    "base64 ids": MessageToJson(ExportTraceServiceRequest.FromString(PROTOBUF)).encode(),
    "snake_case names": MessageToJson(ExportTraceServiceRequest.FromString(PROTOBUF), True).encode(),
    **{name: LINES.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
@pytest.mark.parametrize("file_format", FILES_BY_FORMAT)
def test_all_file_formats_yield_same_spans(file_format, compress):
    assert decode_spans(read_file(compress(FILES_BY_FORMAT[file_format]))) == decode_spans(PROTOBUF)


@given(st.integers(1, 9000), st.sampled_from(["lines", "indented documents", "utf-16"]))
def test_result_is_independent_of_chunk_length(size, file_format):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK_LENGTH", size)
        assert decode_spans(read_file(FILES_BY_FORMAT[file_format])) == decode_spans(PROTOBUF)


@pytest.mark.parametrize("has_length_prefix", [False, True])
def test_protobuf_with_json_like_length_bytes_is_read_as_protobuf(has_length_prefix):
    for name in range(120):
        for service in range(12, 17):
            request = build_request([{"name": "x" * name}], "s" * service, scope="")
            assert read_file(len(request).to_bytes(4) * has_length_prefix + request) == request


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (LINES.encode()[:-20], "Line 3 is not JSON"),
        (LINES.replace("\n", "\nnoise\n", 1).encode(), "Line 2 is not JSON"),
        (LINES.encode("cp1252", "replace"), "Save it as UTF-8"),
        (PROTOBUF[:-5], "truncated"),
        (gzip.compress(PROTOBUF)[:-20], "gzip"),
        (zstd.compress(PROTOBUF)[:-20], "zstd"),
        (b"trace_id,name\n", "not OTLP"),
        (bytes(4096), "not OTLP"),
        (b"\n\xff\xff\xff\xff\x07", "over the limit"),
        (b'{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(10),
)
def test_invalid_file_raises_error_that_names_cause(data, expected_message):
    with pytest.raises(BadRequestError, match=expected_message):
        read_file(data)


@given(st.sampled_from(list(FILES_BY_FORMAT)), st.integers(0, 3000), st.binary(max_size=6), st.integers(0, 6))
def test_corrupt_file_raises_only_bad_request_error(file_format, offset, inserted, deleted_count):
    data = FILES_BY_FORMAT[file_format]
    try:
        spans = [
            span
            for _, spans in split_request(read_file(data[:offset] + inserted + data[offset + deleted_count :]))
            for span in spans
        ]
    except BadRequestError:
        return
    assert len(spans) <= len(decode_spans(PROTOBUF))
