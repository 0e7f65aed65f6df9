"""The OTLP/gRPC receiver and the gRPC health service."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from adktrace.core.tokens import TokenScope
from adktrace.otlp.errors import BadRequestError, TooLargeError, UnavailableError
from adktrace.otlp.identification import FORWARDED_HEADER
from adktrace.sidecar.auth import AccessDeniedError, Authenticator
from adktrace.sidecar.receivers.handler import (
    ExportFunction,
    ExportHandler,
    RequestBody,
    create_retry_info,
    create_status,
)
from adktrace.sidecar.receivers.limits import (
    BUSY_MESSAGE,
    MAX_REQUEST_BYTES,
    UPLOAD_TIMEOUT_MESSAGE,
    UPLOAD_TIMEOUT_SECONDS,
    MemoryLimiter,
    Reservation,
    UploadLimiter,
)

logger = logging.getLogger(__name__)

TRACE_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"
LOGS_SERVICE = "opentelemetry.proto.collector.logs.v1.LogsService"

Context = grpc.aio.ServicerContext[Any, Any]

_MAX_CONCURRENT_CALLS = 512
_WATCH_INTERVAL_SECONDS = 0.25
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"\x78\x9c", b"\x78\x01", b"\x78\x5e", b"\x78\xda")
_SERVER_OPTIONS = {
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    # Two sidecars on one port would each receive only some of the spans.
    "grpc.so_reuseport": 0,
    # Messages are delivered compressed, so that `decompress_body` can enforce the size limit.
    "grpc.per_message_decompression": 0,
    # A call that waits for an upload slot may send only this many bytes in advance.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 256 << 10,
    "grpc.http2.min_ping_interval_without_data_ms": 5000,
    "grpc.keepalive_permit_without_calls": 1,
}


class GrpcReceiver:
    """Creates the gRPC `server`. Construct it in the event loop. If `authenticator` is None, no token is required."""

    def __init__(
        self, handler: ExportHandler, authenticator: Authenticator | None, get_health_error: Callable[[], str | None]
    ) -> None:
        self._handler, self._authenticator, self._get_health_error = handler, authenticator, get_health_error
        self._upload_limiter = UploadLimiter()
        # On the wire a unary call is a stream of one message. A stream is read only on demand.
        unary, streaming = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        services: dict[str, Any] = {
            TRACE_SERVICE: {"Export": unary(partial(self._handle_export, handler.export_traces))},
            LOGS_SERVICE: {"Export": unary(partial(self._handle_export, handler.export_logs))},
            "grpc.health.v1.Health": {"Check": unary(self._check_health), "Watch": streaming(self._watch_health)},
        }
        handlers = [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
        self.server = grpc.aio.server(handlers=handlers, options=[*_SERVER_OPTIONS.items()])
        self._call_count = 0

    async def _handle_export(self, export: ExportFunction, _: object, context: Context) -> bytes:
        await self._authenticate_call(context)
        self._call_count += 1
        try:
            if self._call_count > _MAX_CONCURRENT_CALLS:
                raise UnavailableError(BUSY_MESSAGE)
            with Reservation(self._handler.memory_limiter) as reservation:
                return (await export(await self._read_body(context, reservation))).SerializeToString()
        except (BadRequestError, UnavailableError) as error:
            await _abort_call(context, error)
        finally:
            self._call_count -= 1

    async def _read_body(self, context: Context, reservation: Reservation) -> RequestBody:
        try:
            async with self._upload_limiter.acquire_slot(), asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                data = await context.read()
        except TimeoutError:
            raise UnavailableError(UPLOAD_TIMEOUT_MESSAGE) from None
        if not isinstance(data, bytes):
            raise BadRequestError("The call did not contain a complete request message.")
        reservation.reserve_bytes(len(data))
        metadata: Any = context.invocation_metadata() or ()
        is_forwarded = any(key == FORWARDED_HEADER for key, _ in metadata)
        return RequestBody(data, data.startswith(_COMPRESSION_SIGNATURES), is_forwarded=is_forwarded)

    async def _check_health(self, _: object, context: Context) -> bytes:
        status = self._get_health_status(await self._read_service_name(context))
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "The service name is unknown.")
        return bytes(HealthCheckResponse(status=status).SerializeToString())

    async def _watch_health(self, _: object, context: Context) -> AsyncIterator[bytes]:
        service, last_status = await self._read_service_name(context), None
        while True:
            if (status := self._get_health_status(service)) != last_status:
                last_status = status
                yield HealthCheckResponse(status=status).SerializeToString()
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)

    async def _read_service_name(self, context: Context) -> str:
        await self._authenticate_call(context)
        try:
            # It uses a separate limiter, because an overloaded sidecar is still healthy.
            with Reservation(MemoryLimiter()) as reservation:
                return str(
                    HealthCheckRequest.FromString(
                        (await self._read_body(context, reservation)).get_decompressed_data()
                    ).service
                )
        except BadRequestError, UnavailableError, DecodeError:
            await _abort_call(context, BadRequestError("The call did not contain a valid HealthCheckRequest."))

    def _get_health_status(self, service: str) -> Any:
        if service not in ("", TRACE_SERVICE, LOGS_SERVICE):
            return HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse.NOT_SERVING if self._get_health_error() else HealthCheckResponse.SERVING

    async def _authenticate_call(self, context: Context) -> None:
        if self._authenticator is not None:
            metadata: Any = context.invocation_metadata() or ()
            authorization = next((value for key, value in metadata if key == "authorization"), "")
            try:
                self._authenticator.check_header(authorization, TokenScope.INGEST)
            except AccessDeniedError as error:
                logger.warning("Rejected a gRPC call without a valid token.")
                code = grpc.StatusCode.PERMISSION_DENIED if error.is_authenticated else grpc.StatusCode.UNAUTHENTICATED
                await context.abort(code, str(error))


async def _abort_call(context: Context, error: Exception) -> NoReturn:
    trailers: list[tuple[str, bytes]] = []
    if isinstance(error, UnavailableError):
        code = grpc.StatusCode.UNAVAILABLE
        # The Python exporter reads the delay from this trailer. Most others read it from the status.
        trailers.append(("google.rpc.retryinfo-bin", create_retry_info(error).SerializeToString()))
    else:
        is_too_large = isinstance(error, TooLargeError)
        code = grpc.StatusCode.RESOURCE_EXHAUSTED if is_too_large else grpc.StatusCode.INVALID_ARGUMENT
    logger.warning("Rejected a request: %s", str(error))
    trailers.append(("grpc-status-details-bin", create_status(code.value[0], error).SerializeToString()))
    await context.abort(code, str(error), tuple(trailers))
