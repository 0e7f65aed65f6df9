"""Handles the export requests of a server, which also come from sidecars."""

from collections import Counter
from typing import override

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from adktrace.otlp.errors import UnavailableError
from adktrace.otlp.identification import IDENTIFY_SERVER_REQUEST, IDENTIFY_SERVER_RESPONSE
from adktrace.semconv.live_report import LOST_TURN_EVENT_NAME, decode_reports
from adktrace.semconv.sampling_notice import decode_notices
from adktrace.sidecar.live.fleet import FleetLiveSteps
from adktrace.sidecar.live.sampled_sidecars import SampledSidecars
from adktrace.sidecar.parser import PRICED_PREFIX
from adktrace.sidecar.receivers.handler import ExportHandler, RequestBody
from adktrace.sidecar.storage.base import SpanWriter, WriteResult


class ServerExportHandler(ExportHandler):
    """Also accepts lost turns and sampling notices.

    Attributes:
        span_counts: The `accepted` and `rejected` spans since the start. A duplicate counts as accepted.
        retry_count: The trace requests that were answered with a retryable error.
    """

    def __init__(self, writer: SpanWriter, live_steps: FleetLiveSteps, sampled_sidecars: SampledSidecars) -> None:
        super().__init__(writer, live_steps)
        self._fleet_steps, self._sampled_sidecars = live_steps, sampled_sidecars
        self.span_counts = Counter(accepted=0, rejected=0)
        self.retry_count = 0

    @override
    async def export_traces(self, body: RequestBody) -> ExportTraceServiceResponse:
        if body.data == IDENTIFY_SERVER_REQUEST:
            return ExportTraceServiceResponse.FromString(IDENTIFY_SERVER_RESPONSE)
        try:
            return await super().export_traces(body)
        except UnavailableError:
            self.retry_count += 1
            raise

    @override
    async def _write_spans(self, body: RequestBody) -> WriteResult:
        result = await super()._write_spans(body)
        self.span_counts.update(accepted=result.accepted + result.duplicate, rejected=result.rejected)
        return result

    @override
    def _decode_traces(self, body: RequestBody) -> bytes:
        # The sidecar's metrics already include the costs that it decided.
        return (PRICED_PREFIX if body.is_forwarded else b"") + super()._decode_traces(body)

    @override
    def _process_reports(self, request: ExportLogsServiceRequest) -> int:
        notices, lost_turns = decode_notices(request), decode_reports(request, LOST_TURN_EVENT_NAME)
        for notice in notices:
            self._sampled_sidecars.add_notice(notice)
        report_count = super()._process_reports(request)
        self._fleet_steps.record_lost_turns(lost_turns)
        return report_count + len(notices) + len(lost_turns)
