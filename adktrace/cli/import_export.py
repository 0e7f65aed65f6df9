"""The `import` and `export` commands, which move turns between a sidecar and files."""

import gzip
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, cast

import typer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from adktrace.cli.client import ResponseError, SidecarClient, build_turn_path
from adktrace.cli.options import Filters
from adktrace.cli.output import CommandError, escape_text, print_error, print_lines, show_progress
from adktrace.cli.step_table import TABLE_FORMATS, StepTable, check_format_is_available
from adktrace.core.tokens import TokenScope
from adktrace.otlp.attribute_values import encode_attribute
from adktrace.otlp.errors import BadRequestError
from adktrace.otlp.files import read_requests
from adktrace.otlp.messages import ShallowSpan
from adktrace.otlp.requests import Source, join_request, split_request
from adktrace.semconv.attributes import IMPORTED, METERED
from adktrace.sidecar.debugger.formatting import format_count
from adktrace.sidecar.storage.results.turns import TurnDetail

_FORMATS_BY_SUFFIX = {
    ".csv": "csv",
    ".parquet": "parquet",
    **dict.fromkeys((".pb", ".binpb", ".bin", ".proto", ".protobuf"), "protobuf"),
}
_MAX_MEMORY_BUFFER_BYTES = 16 << 20
_BATCH_SIZE_BYTES = 1 << 20
_RETRY_TIMEOUT_SECONDS = 30
_RETRY_INTERVAL_SECONDS = 1
# Appending these bytes to a serialized span adds the attributes that exclude it from the metrics.
_IMPORT_FIELDS = [
    ShallowSpan(attributes=[encode_attribute(key, True)]).SerializeToString() for key in (METERED, IMPORTED)
]


def export_turns(
    client: SidecarClient, ids: list[str], filters: Filters, output_path: Path | None, export_format: str | None
) -> None:
    """Write the turns selected by `ids` or `filters` to `output_path`, or to standard output if it is None.

    The suffix of `output_path` selects gzip compression, and the format if `export_format` is None.
    """
    file_name = output_path.name.lower() if output_path else ""
    export_format = export_format or _FORMATS_BY_SUFFIX.get(Path(file_name.removesuffix(".gz")).suffix, "json")
    # Without a selection, a table has all turns. OTLP files contain content, so they require one.
    if (ids and filters) or not (ids or filters or export_format in TABLE_FORMATS):
        raise CommandError("Pass either turn ids or filters, such as --session ID or --since 1h.")
    check_format_is_available(export_format)
    if export_format in ("protobuf", "parquet") and output_path is None and sys.stdout.isatty():
        raise CommandError(f"Cannot write --format {export_format} to a terminal. Pass --output FILE.")
    turn_ids = list(dict.fromkeys(turn_id for id in ids for turn_id in client.find_turn_ids(id)))
    turn_ids = turn_ids or list(client.iterate_turn_ids(filters))[::-1]
    if not turn_ids:
        raise CommandError("No turn matches the filters, so nothing was written.")
    # The download is buffered, so that a failure neither leaves a partial file nor overwrites an existing one.
    with SpooledTemporaryFile(_MAX_MEMORY_BUFFER_BYTES) as buffer:
        if export_format in TABLE_FORMATS:
            with closing(StepTable()) as table:
                turn_count = _export_each_turn(
                    turn_ids, lambda id: table.add_turn(client.fetch_result(TurnDetail, build_turn_path(id)))
                )
                table.write(export_format, buffer)
        else:
            turn_count = _export_each_turn(turn_ids, lambda id: buffer.write(_download_turn(client, id, export_format)))
        buffer.seek(0)
        if export_format == "csv" and output_path is None and sys.stdout.isatty():
            for line in buffer:
                print_lines(line.decode("utf-8-sig").rstrip("\r\n"))
        else:
            _write_output(buffer, output_path, compress=Path(file_name).suffix == ".gz")
    if output_path is not None:
        typer.echo(escape_text(f"Wrote {format_count(turn_count, 'turn')} to {output_path}").plain, err=True)


def _export_each_turn(turn_ids: list[str], export_turn: Callable[[str], object]) -> int:
    """Call `export_turn` for each of `turn_ids`, and return the number of turns that were still stored."""
    exported_count = 0
    with show_progress("Exporting", len(turn_ids)) as update_progress:
        for processed_count, turn_id in enumerate(turn_ids, 1):
            try:
                export_turn(turn_id)
                exported_count += 1
            except ResponseError as error:
                # Retention deletes the oldest turns during a long export.
                if error.response.status_code != 404:
                    raise
            update_progress(processed_count)
    return exported_count


def _download_turn(client: SidecarClient, turn_id: str, export_format: str) -> bytes:
    """Return an OTLP request that can be concatenated with others: protobuf merges, and JSON is one line."""
    path = f"{build_turn_path(turn_id)}/export"
    if export_format == "protobuf":
        return client.send_request("GET", path, params={"format": "protobuf"}).content
    # ASCII is unchanged by PowerShell's `>`, and contains no terminal control characters.
    return json.dumps(client.fetch_json(path), separators=(",", ":")).encode() + b"\n"


def _write_output(buffer: IO[bytes], output_path: Path | None, compress: bool) -> None:
    open_file = gzip.open if compress else open
    with nullcontext(sys.stdout.buffer) if output_path is None else open_file(output_path.expanduser(), "wb") as file:
        shutil.copyfileobj(buffer, file)
        file.flush()


def import_files(client: SidecarClient, paths: list[str], update_metrics: bool) -> bool:
    """Upload the trace files at `paths`, where `-` is standard input. Return whether every span was imported."""
    # The ingest token cannot read the API. The first upload checks it.
    if TokenScope.INGEST not in client.tokens:
        client.check_access()
    succeeded = True
    for path in paths:
        if error_message := _import_file(client, path, update_metrics):
            print_error(error_message)
            succeeded = False
    return succeeded


def _import_file(client: SidecarClient, path: str, update_metrics: bool) -> str | None:
    """Upload the spans in `path` up to the first error, and return the error message, if any."""
    uploader, cause = _SpanUploader(client), None
    label = "standard input" if path == "-" else path
    try:
        with closing(uploader):
            for source, span in _read_spans(path):
                added_fields = [] if update_metrics else [field for field in _IMPORT_FIELDS if field not in span]
                uploader.add_span(source, b"".join([span, *added_fields]))
    except BadRequestError as error:
        cause = str(error)
    except OSError as error:
        cause = f"{error.strerror}."
    if uploader.accepted_count:
        suffix = "" if update_metrics else " The metrics are unchanged."
        print_lines(f"Imported {format_count(uploader.accepted_count, 'span')} from {label}.{suffix}")
    if uploader.rejected_count:
        rejected_spans = format_count(uploader.rejected_count, "span")
        cause = cause or f"It contains {rejected_spans} without valid ids. {uploader.rejection_message}"
    elif not uploader.accepted_count:
        cause = cause or "It contains no OTLP spans. OTLP/JSON has them under the key resourceSpans."
    return cause and f"Cannot import {'all of ' if uploader.accepted_count else ''}{label}. {cause}"


def _read_spans(path: str) -> Iterator[tuple[Source, bytes]]:
    """Yield each serialized span in `path` with its resource and scope, and show the progress."""
    stream = nullcontext(cast(BufferedReader, sys.stdin.buffer)) if path == "-" else Path(path).expanduser().open("rb")
    with (
        stream as file,
        show_progress(f"Importing {Path(path).name}", os.fstat(file.fileno()).st_size or None) as update_progress,
    ):
        start_offset = 0
        for request in read_requests(file):
            # One request can be the entire file, so progress is interpolated between its offsets.
            end_offset, span_bytes = file.tell() if file.seekable() else 0, 0
            for source, spans in split_request(request):
                for span in spans:
                    yield source, span
                    if (span_bytes := span_bytes + len(span)) % _BATCH_SIZE_BYTES < len(span):
                        update_progress(start_offset + (end_offset - start_offset) * span_bytes // len(request))
            update_progress(start_offset := end_offset)


@dataclass(slots=True)
class _SpanUploader:
    """Posts spans in batches of about _BATCH_SIZE_BYTES, and counts the results."""

    client: SidecarClient
    accepted_count: int = 0
    rejected_count: int = 0
    rejection_message: str = ""
    _batch: list[tuple[Source, list[bytes]]] = field(default_factory=list)
    _batch_size_bytes: int = 0

    def add_span(self, source: Source, span: bytes) -> None:
        if not self._batch or self._batch[-1][0] != source:
            self._batch.append((source, []))
            self._batch_size_bytes += len(source.resource) + len(source.scope)
        self._batch[-1][1].append(span)
        self._batch_size_bytes += len(span)
        if self._batch_size_bytes >= _BATCH_SIZE_BYTES:
            self._send_batch()

    def close(self) -> None:
        self._send_batch()

    def _send_batch(self) -> None:
        batch, self._batch, self._batch_size_bytes = self._batch, [], 0
        if batch:
            result = ExportTraceServiceResponse.FromString(self._post_request(join_request(batch))).partial_success
            self.accepted_count += sum(len(spans) for _, spans in batch) - result.rejected_spans
            self.rejected_count += result.rejected_spans
            self.rejection_message = result.error_message or self.rejection_message

    def _post_request(self, request: bytes) -> bytes:
        """Return the response body. Retry while the sidecar returns 503, for up to _RETRY_TIMEOUT_SECONDS."""
        deadline, headers = time.monotonic() + _RETRY_TIMEOUT_SECONDS, {"content-type": "application/x-protobuf"}
        while True:
            try:
                return self.client.send_request("POST", "/v1/traces", content=request, headers=headers).content
            except ResponseError as error:
                if error.response.status_code in (400, 413):
                    raise BadRequestError(str(error)) from None
                if error.response.status_code != 503 or time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_INTERVAL_SECONDS)
