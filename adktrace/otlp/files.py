"""Reads trace files one OTLP request at a time, in the formats that exporters, collectors and backends write."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from functools import partial
from io import BufferedReader, TextIOWrapper
from typing import IO, Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from adktrace.otlp.decompression import decompress_data, is_zstd
from adktrace.otlp.errors import BadRequestError
from adktrace.otlp.import_formats import convert_document
from adktrace.otlp.import_formats.console_output import is_console_output, read_printed_objects
from adktrace.otlp.json import create_decoder, document_to_protobuf, json_to_protobuf

MAX_REQUEST_SIZE = 256 << 20

_CHUNK_LENGTH = 1 << 20
_DETECTION_BYTES = 1 << 20
_RESOURCE_SPANS_TAG = b"\n"
# Protobuf starts with a newline, and its second byte may be a bracket. Unlike JSON, it then has control characters.
_JSON_PREFIX = re.compile(r'\s*(\[\s*\]|(\[\s*)?(\{\s*(["}]|$)|$))[^\x00-\x08\x0e-\x1f]*', re.ASCII)
# Concatenated files may each start with a byte order mark.
_DOCUMENT_START = re.compile(r"[^\s\ufeff]")
_TOO_LARGE_MESSAGE = f"A request is over the limit of {MAX_REQUEST_SIZE >> 20} MiB. Write one request per line."
_NOT_OTLP_MESSAGE = "The file is not OTLP as JSON or protobuf, JSON from Jaeger or Tempo, or console exporter output."
_TRUNCATED_MESSAGE = "The file is truncated, or is not OTLP as JSON or protobuf."


def read_requests(file: BufferedReader) -> Iterator[bytes]:
    """Yield each request in `file` as serialized protobuf. Raise BadRequestError if the file is invalid."""
    source: Any = file
    if file.peek(2).startswith(b"\x1f\x8b"):
        source = gzip.GzipFile(fileobj=file)
    elif is_zstd(file.peek(4)):
        source = zstd.ZstdFile(file)
    reader = BufferedReader(source, _DETECTION_BYTES)
    try:
        yield from _read_decompressed_requests(reader)
    except UnicodeError:
        raise BadRequestError("The file's encoding is neither UTF-8 nor UTF-16. Save it as UTF-8.") from None
    except gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError:
        raise BadRequestError("The file's gzip or zstd data is corrupt or truncated.") from None
    finally:
        # The caller owns `file`, which the reader would otherwise close.
        reader.detach()


def _read_decompressed_requests(file: BufferedReader) -> Iterator[bytes]:
    prefix = file.peek()
    encoding = json.detect_encoding(prefix)
    text = prefix.decode(encoding, "replace")
    if is_console_output(text):
        yield from _read_text_requests(file, encoding, partial(read_printed_objects, max_length=MAX_REQUEST_SIZE))
    elif _JSON_PREFIX.fullmatch(text):
        yield from _read_text_requests(file, encoding, _read_json_documents)
    else:
        yield from _read_protobuf_requests(file)


def _read_protobuf_requests(file: IO[bytes]) -> Iterator[bytes]:
    """Read ResourceSpans fields, or requests with the four-byte length prefix of the Collector's file exporter."""
    while first_byte := file.read(1):
        if first_byte == _RESOURCE_SPANS_TAG:
            field_header, size = _read_field_header(file)
        elif first_byte < _RESOURCE_SPANS_TAG:
            field_header, size = b"", int.from_bytes(first_byte + file.read(3))
        else:
            raise BadRequestError(_NOT_OTLP_MESSAGE)
        if size > MAX_REQUEST_SIZE:
            raise BadRequestError(_TOO_LARGE_MESSAGE)
        if len(body := file.read(size)) < size:
            raise BadRequestError(_TRUNCATED_MESSAGE)
        if not (field_header or size):
            raise BadRequestError(_NOT_OTLP_MESSAGE)
        if not field_header and is_zstd(body):
            # With `compression: zstd`, the file exporter compresses each request, in either encoding.
            body = decompress_data(body, MAX_REQUEST_SIZE)
            body = json_to_protobuf(body, ExportTraceServiceRequest) if body.startswith(b"{") else body
        yield field_header + body


def _read_field_header(file: IO[bytes]) -> tuple[bytes, int]:
    """Read the varint after a ResourceSpans tag. Return the bytes of the tag and varint, and the varint's value."""
    field_header, size = _RESOURCE_SPANS_TAG, 0
    for shift in range(0, 35, 7):
        field_header += (byte := file.read(1))
        size |= (int.from_bytes(byte) & 0x7F) << shift
        if byte and byte < b"\x80":
            return field_header, size
    raise BadRequestError(_TRUNCATED_MESSAGE)


def _read_text_requests(
    file: BufferedReader, encoding: str, read_documents: Callable[[IO[str]], Iterator[Any]]
) -> Iterator[bytes]:
    text_file = TextIOWrapper(file, encoding)
    try:
        for value in read_documents(text_file):
            for document in value if type(value) is list else [value]:
                for request in convert_document(document):
                    yield document_to_protobuf(request, ExportTraceServiceRequest, allow_base64_ids=True)
    finally:
        # The caller owns `file`, which the wrapper would otherwise close.
        text_file.detach()


def _read_json_documents(file: IO[str]) -> Iterator[Any]:
    """Yield the consecutive JSON documents in `file`, each of which may span several lines."""
    decode, buffer, line_offset = create_decoder().raw_decode, "", 0
    while True:
        # Doubling the buffer keeps the total cost of the failed attempts to parse a long document linear.
        chunk = file.read(max(_CHUNK_LENGTH, min(len(buffer), MAX_REQUEST_SIZE + 1 - len(buffer))))
        buffer, position = buffer + chunk, 0
        try:
            while match := _DOCUMENT_START.search(buffer, position):
                position = match.start()
                document, position = decode(buffer, position)
                yield document
            position = len(buffer)
        except json.JSONDecodeError as error:
            is_incomplete = error.msg.startswith("Unterminated") or len(buffer) - error.pos < 32
            if not (chunk and is_incomplete):
                line_number = line_offset + error.lineno
                raise BadRequestError(f"Line {line_number} is not JSON: {error.msg.removesuffix(' at')}.") from None
        except ValueError, RecursionError:
            raise BadRequestError("The JSON is nested too deeply, or has a number with too many digits.") from None
        if not chunk:
            return
        buffer, line_offset = buffer[position:], line_offset + buffer.count("\n", 0, position)
        if len(buffer) > MAX_REQUEST_SIZE:
            raise BadRequestError(_TOO_LARGE_MESSAGE)
