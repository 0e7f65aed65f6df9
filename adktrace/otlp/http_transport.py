"""OTLP as protobuf over HTTP/1.1."""

import codecs
import gzip
import string
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from urllib.parse import quote
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request, UnknownHandler

from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from adktrace.otlp.export_errors import ExportError, classify_http_error
from adktrace.otlp.tls import create_ssl_context
from adktrace.otlp.transport import MAX_RESPONSE_BYTES, USER_AGENT, Endpoint

_PROTOBUF_MEDIA_TYPE = "application/x-protobuf"


class HttpTransport:
    """Sends each request to `endpoint` on a new connection."""

    def __init__(self, endpoint: Endpoint) -> None:
        # The first connection would otherwise import this codec, outside the caller's fork lock.
        codecs.lookup("idna")
        scheme = "https" if endpoint.tls else "http"
        self._url = f"{scheme}://{endpoint.address}{quote(endpoint.path, safe=string.punctuation)}"
        self._endpoint = endpoint
        # There is no redirect handler, because a redirect would send the credentials to another host, without the body.
        self._opener = OpenerDirector()
        self._opener.add_handler(HTTPHandler())
        self._opener.add_handler(UnknownHandler())
        if not endpoint.is_loopback:
            self._opener.add_handler(ProxyHandler())
        if endpoint.tls:
            self._opener.add_handler(HTTPSHandler(context=create_ssl_context(endpoint.tls)))

    def send(self, request: bytes, timeout_seconds: float) -> bytes:
        """Return the serialized response to `request`, or raise ExportError."""
        headers = {"user-agent": USER_AGENT, **self._endpoint.read_headers(), "content-type": _PROTOBUF_MEDIA_TYPE}
        if self._endpoint.use_gzip:
            request, headers["content-encoding"] = gzip.compress(request, 1), "gzip"
        http_request = Request(self._url, request, headers)
        try:
            with self._opener.open(http_request, timeout=timeout_seconds) as response:
                response_body = response.read(MAX_RESPONSE_BYTES)
        except (OSError, HTTPException) as error:
            raise ExportError("transient", str(error) or type(error).__name__) from None
        return _parse_response(response, response_body)

    def close(self) -> None:
        """Do nothing, because no connection outlives its request."""


def _parse_response(response: HTTPResponse, body: bytes) -> bytes:
    media_type = response.headers.get_content_type()
    if 200 <= response.status < 300:
        # Web interfaces, including Jaeger's, serve their index page at every path.
        if media_type == "text/html" and body.lstrip().startswith(b"<"):
            raise ExportError("unsupported", f"HTTP {response.status} with a web page")
        return body if media_type == _PROTOBUF_MEDIA_TYPE else b""
    detail = "" if media_type == "text/html" else body.decode(errors="replace")
    if media_type == _PROTOBUF_MEDIA_TYPE:
        with suppress(DecodeError):
            detail = Status.FromString(body).message
    raise classify_http_error(
        response.status,
        response.headers.get("retry-after", ""),
        detail,
        is_otlp_response=not body or media_type in (_PROTOBUF_MEDIA_TYPE, "application/json"),
    )
