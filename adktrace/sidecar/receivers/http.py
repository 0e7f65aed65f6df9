"""The OTLP/HTTP receiver, for protobuf and JSON."""

import asyncio
import logging
from io import BytesIO
from math import ceil

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from adktrace.otlp.errors import BadRequestError, TooLargeError, UnavailableError
from adktrace.otlp.identification import FORWARDED_HEADER
from adktrace.sidecar.receivers.handler import ExportHandler, RequestBody, create_status
from adktrace.sidecar.receivers.limits import (
    MAX_REQUEST_BYTES,
    UPLOAD_TIMEOUT_MESSAGE,
    UPLOAD_TIMEOUT_SECONDS,
    Reservation,
)

logger = logging.getLogger(__name__)

JSON = "application/json"
PROTOBUF = "application/x-protobuf"

# A cross-origin request with one of these types requires a CORS preflight, which the sidecar never approves.
_MEDIA_TYPES = (PROTOBUF, JSON, "application/protobuf")
_IS_COMPRESSED = {"": False, "identity": False, "gzip": True, "x-gzip": True, "deflate": True, "zstd": True}
_STATUS_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.UNIMPLEMENTED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}


class HttpReceiver:
    """An ASGI application for the paths under /v1/."""

    def __init__(self, handler: ExportHandler) -> None:
        self._memory_limiter = handler.memory_limiter
        self._exports = {"/v1/traces": handler.export_traces, "/v1/logs": handler.export_logs}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one request. An error is returned as an OTLP Status message."""
        headers = Headers(scope=scope)
        try:
            response = await self._handle_request(scope, headers, receive)
        except ConnectionResetError:
            return
        except BadRequestError as error:
            response = create_error_response(headers, 413 if isinstance(error, TooLargeError) else 400, error)
        except UnavailableError as error:
            response = create_error_response(headers, 503, error, {"retry-after": str(ceil(error.retry_after))})
        except asyncio.CancelledError:
            # uvicorn would respond with 500, which clients do not retry.
            response = create_error_response(
                headers, 503, UnavailableError("The sidecar is stopping."), {"retry-after": "1"}
            )
        await response(scope, receive, send)

    async def _handle_request(self, scope: Scope, headers: Headers, receive: Receive) -> Response:
        export = self._exports.get(scope["path"].rstrip("/"))
        media_type = _get_media_type(headers)
        is_compressed = _IS_COMPRESSED.get(headers.get("content-encoding", "").strip().lower())
        if export is None:
            return create_error_response(headers, 404, BadRequestError("The path must be /v1/traces or /v1/logs."))
        if scope["method"] != "POST":
            return create_error_response(headers, 405, BadRequestError("The method must be POST."), {"allow": "POST"})
        if media_type not in _MEDIA_TYPES:
            return create_error_response(headers, 415, BadRequestError(f"Content-Type must be {PROTOBUF} or {JSON}."))
        if is_compressed is None:
            return create_error_response(
                headers, 415, BadRequestError("Content-Encoding must be gzip, deflate, zstd or absent.")
            )
        if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            raise TooLargeError
        with Reservation(self._memory_limiter) as reservation:
            data = await _read_body(receive, reservation)
            body = RequestBody(data, is_compressed, media_type == JSON, FORWARDED_HEADER in headers)
            return _create_response(headers, 200, await export(body))


def create_error_response(
    request_headers: Headers, status: int, error: Exception, headers: dict[str, str] | None = None
) -> Response:
    """Create an OTLP error response: a Status message for `error`, encoded as `request_headers` specify."""
    if status not in (404, 405):
        logger.warning("Rejected a request: %s", str(error))
    return _create_response(
        request_headers, status, create_status(_STATUS_CODES.get(status, code_pb2.INVALID_ARGUMENT), error), headers
    )


def _create_response(
    request_headers: Headers, status: int, message: Message, headers: dict[str, str] | None = None
) -> Response:
    if _get_media_type(request_headers).endswith("protobuf"):
        return Response(message.SerializeToString(), status, headers, PROTOBUF)
    return Response(MessageToJson(message, indent=None), status, headers, JSON)


def _get_media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


async def _read_body(receive: Receive, reservation: Reservation) -> bytes:
    body = BytesIO()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            while (message := await receive())["type"] == "http.request":
                reservation.reserve_bytes(len(message["body"]))
                body.write(message["body"])
                if not message.get("more_body"):
                    return body.getvalue()
    except TimeoutError:
        raise UnavailableError(UPLOAD_TIMEOUT_MESSAGE) from None
    raise ConnectionResetError
