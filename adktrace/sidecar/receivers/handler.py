"""Transport-independent handling of an export request whose body has been received."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from google.protobuf.message import DecodeError, Message
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from adktrace.otlp.decompression import decompress_data
from adktrace.otlp.errors import BadRequestError, TooLargeError, UnavailableError
from adktrace.otlp.identification import IDENTIFY_REQUEST, IDENTIFY_RESPONSE
from adktrace.otlp.json import json_to_protobuf
from adktrace.semconv.live_report import decode_reports
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.receivers.limits import MAX_REQUEST_BYTES, MemoryLimiter
from adktrace.sidecar.receivers.scores import convert_score_logs
from adktrace.sidecar.storage.base import SpanWriter, WriteResult

logger = logging.getLogger(__name__)

_MAX_LOGS_BYTES = 8 << 20


class RequestBody(NamedTuple):
    """A request's body as it was received, with its encoding."""

    data: bytes
    is_compressed: bool = False
    is_json: bool = False
    is_forwarded: bool = False
    """Whether a sidecar sent it."""

    def get_decompressed_data(self) -> bytes:
        """Return `data`, decompressed if necessary. Raise BadRequestError if that fails."""
        return decompress_data(self.data, MAX_REQUEST_BYTES) if self.is_compressed else self.data


ExportFunction = Callable[[RequestBody], Awaitable[Message]]


class ExportHandler:
    """Passes spans to `writer` and live reports to `live_steps`.

    The export methods raise only BadRequestError or UnavailableError.
    """

    def __init__(self, writer: SpanWriter, live_steps: LiveSteps) -> None:
        self.memory_limiter = MemoryLimiter()
        self._writer, self._live_steps = writer, live_steps
        # Decoding expands a body. One thread per signal limits that memory to one body at a time.
        self._trace_executor = ThreadPoolExecutor(1, "decode-traces")
        self._log_executor = ThreadPoolExecutor(1, "decode-logs")

    async def export_traces(self, body: RequestBody) -> ExportTraceServiceResponse:
        """Store the spans in `body`, and return once they are durable."""
        if body.data == IDENTIFY_REQUEST:
            return ExportTraceServiceResponse.FromString(IDENTIFY_RESPONSE)
        try:
            rejected_count = (await self._write_spans(body)).rejected
        except Exception as error:  # noqa: BLE001 - `_classify_error` logs an unexpected error.
            raise _classify_error(error) from None
        response = ExportTraceServiceResponse()
        if rejected_count:
            response.partial_success.rejected_spans = rejected_count
            response.partial_success.error_message = (
                "A span needs a nonzero trace id of 16 bytes and span id of 8 bytes. In JSON, ids are hexadecimal."
            )
            logger.warning("Rejected %d spans without valid ids in one request.", rejected_count)
        return response

    async def export_logs(self, body: RequestBody) -> ExportLogsServiceResponse:
        """Process the live reports in `body`, and store its scores. The response rejects all other log records."""
        try:
            score_request, rejected_count = await asyncio.wrap_future(self._log_executor.submit(self._read_logs, body))
            if score_request:
                await asyncio.wrap_future(self._writer.write_request(score_request))
        except Exception as error:  # noqa: BLE001 - `_classify_error` logs an unexpected error.
            raise _classify_error(error) from None
        response = ExportLogsServiceResponse()
        if rejected_count:
            response.partial_success.rejected_log_records = rejected_count
            response.partial_success.error_message = (
                "The sidecar does not store logs. It accepts only live reports, and gen_ai.evaluation.result events "
                "that have a name, a value, and a trace id or adktrace.turn.id."
            )
        return response

    def close(self) -> None:
        """Cancel the requests that are waiting to be decoded."""
        for executor in (self._trace_executor, self._log_executor):
            executor.shutdown(wait=False, cancel_futures=True)

    async def _write_spans(self, body: RequestBody) -> WriteResult:
        if body.is_compressed or body.is_json:
            write_future = await asyncio.wrap_future(self._trace_executor.submit(self._decode_and_write, body))
        else:
            write_future = self._decode_and_write(body)
        return await asyncio.wrap_future(write_future)

    def _decode_and_write(self, body: RequestBody) -> Future[WriteResult]:
        return self._writer.write_request(self._decode_traces(body))

    def _decode_traces(self, body: RequestBody) -> bytes:
        return _decode_body(body, ExportTraceServiceRequest)

    def _read_logs(self, body: RequestBody) -> tuple[bytes, int]:
        """Process the live reports in `body`. Return a trace request of its scores, and the number of other records."""
        data = _decode_body(body, ExportLogsServiceRequest)
        if len(data) > _MAX_LOGS_BYTES:
            raise TooLargeError("8 MiB for logs")
        try:
            request = ExportLogsServiceRequest.FromString(data)
        except DecodeError:
            raise BadRequestError("The body is not an OTLP logs request in protobuf encoding.") from None
        report_count = self._process_reports(request)
        scopes = (scope for resource in request.resource_logs for scope in resource.scope_logs)
        other_count = sum(len(scope.log_records) for scope in scopes) - report_count
        score_request, score_count = convert_score_logs(request) if other_count else (b"", 0)
        return score_request, other_count - score_count

    def _process_reports(self, request: ExportLogsServiceRequest) -> int:
        """Process the reports in `request`, and return their number."""
        reports = decode_reports(request)
        for report in reports:
            self._live_steps.add_report(report)
        return len(reports)


def create_retry_info(error: UnavailableError) -> RetryInfo:
    """Create a RetryInfo message with the delay of `error`."""
    info = RetryInfo()
    info.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
    return info


def create_status(code: int, error: Exception) -> Status:
    """Create a Status message with the gRPC status `code`, and the message and retry delay of `error`."""
    status = Status(code=code, message=str(error))
    if isinstance(error, UnavailableError):
        status.details.add().Pack(create_retry_info(error))
    return status


def _decode_body(body: RequestBody, request_type: type[Message]) -> bytes:
    return (
        json_to_protobuf(body.get_decompressed_data(), request_type) if body.is_json else body.get_decompressed_data()
    )


def _classify_error(error: Exception) -> Exception:
    if isinstance(error, BadRequestError | UnavailableError):
        return error
    # The client still has the spans, and the failure may be transient.
    logger.error("A request failed unexpectedly.", exc_info=error)
    return UnavailableError("The sidecar failed to handle the request. See its log for the cause.", retry_after=5)
